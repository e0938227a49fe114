"""The same as `clsched serve`."""

import sys

from clsched.cli import main

if __name__ == "__main__":
    main(["serve", *sys.argv[1:]])
