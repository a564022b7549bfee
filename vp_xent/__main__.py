import sys

from vp_xent.cli import main

sys.exit(main())
