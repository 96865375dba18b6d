import sys

from intelgemm._tools.cli import main

sys.exit(main())
