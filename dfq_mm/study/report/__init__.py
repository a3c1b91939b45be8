"""Tables and figures from finished runs, as one page and as files for a paper."""
