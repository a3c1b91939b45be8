"""The same as ``dfq-mm train``."""

import sys

from dfq_mm.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
