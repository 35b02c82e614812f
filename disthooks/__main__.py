import sys

from disthooks.cli import main

sys.exit(main())
