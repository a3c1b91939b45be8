"""The same as ``dfq-mm benchmark``."""

import sys

from dfq_mm.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["benchmark", *sys.argv[1:]]))
