"""Entry point for `python -m deep_forest_cli`."""

import sys

from deep_forest_cli.main import main

if __name__ == "__main__":
    sys.exit(main())
