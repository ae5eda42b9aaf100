"""Lets a launcher start an installed package: `composer -n 2 -m composer_ext train prune`."""

import sys

from composer_ext.cli import main

sys.exit(main())
