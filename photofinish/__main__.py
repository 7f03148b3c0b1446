import sys

from photofinish.cli import main

sys.exit(main())
