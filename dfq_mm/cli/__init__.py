"""The ``dfq-mm`` command: parses arguments and prints."""
