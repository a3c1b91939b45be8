"""The manual's pages, and the shell commands in them."""

import re

from tests.runs import ROOT

PAGES = [
    ROOT / "README.md",
    ROOT / "CHANGELOG.md",
    ROOT / "CONTRIBUTING.md",
    *sorted(ROOT.glob("docs/**/*.md")),
    *sorted(ROOT.glob("configs/**/*.md")),
]


def page_name(page):
    return page.relative_to(ROOT).as_posix()


def commands(page):
    """The lines of a page's shell blocks, in order, with continuations joined."""
    blocks = re.findall(r"```(?:bash|sh|shell|console)\n(.*?)```", page.read_text("utf-8"), re.S)
    lines = (line.strip() for block in blocks for line in block.replace("\\\n", " ").splitlines())
    return [line for line in lines if line and not line.startswith("#")]
