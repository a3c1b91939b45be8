"""The same as ``dfq-mm test``."""

import sys

from dfq_mm.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["test", *sys.argv[1:]]))
