import sys

from tapster.proxy.cli import main

sys.exit(main())
