"""Prints a result file, by default this checkout's newest run, as markdown tables."""

import os
import sys
from pathlib import Path

from photofinish.cli.commands import main

if __name__ == "__main__":
    os.environ.setdefault("PHOTOFINISH_HOME", str(Path(__file__).parent))
    sys.exit(main(["report", *sys.argv[1:]]))
