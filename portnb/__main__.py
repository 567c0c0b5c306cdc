"""`python -m portnb`."""

import sys

from portnb.cli import main

if __name__ == "__main__":
    sys.exit(main())
