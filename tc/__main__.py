"""`python -m tc`."""

import sys

from tc.cli import main

if __name__ == "__main__":
    sys.exit(main())
