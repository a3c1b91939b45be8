"""``python -m dfq_mm`` is the ``dfq-mm`` command."""

import os
import sys

if __name__ == "__main__":
    # Python puts the working directory first, where a user's statistics.py would replace its own.
    if sys.path[0] == os.getcwd():
        sys.path.append(sys.path.pop(0))
    from dfq_mm.cli.main import main

    sys.exit(main())
