import sys

from intelgemm._cli import main

sys.exit(main())
