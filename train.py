"""Run a recipe: `composer [-n N] train.py yamls/prune.yaml key=value ...`"""

import sys

from composer_ext.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
