"""``python -m dfq_mm`` is the ``dfq-mm`` command."""

import sys

from dfq_mm.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
