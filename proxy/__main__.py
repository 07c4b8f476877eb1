import sys

from tapster.cli.main import main

sys.exit(main())
