"""Run the command line as `python -m shapemc`."""

import sys

from shapemc.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
