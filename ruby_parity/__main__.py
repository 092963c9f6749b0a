"""The entry point of `python -m ruby_parity`."""

import sys

from ruby_parity.cli import main

if __name__ == "__main__":
    sys.exit(main())
