import sys

from pytest_devmem.cli import main

sys.exit(main())
