"""`python -m moec`."""

import sys

from moec.cli import main

if __name__ == "__main__":
    sys.exit(main())
