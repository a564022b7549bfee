import os
import sys

import torch

from vp_xent.cli import main

status = main()
if "RANK" in os.environ and not torch.cuda.device_count():
    # A gloo thread that drops its last tensor as Python shuts down aborts the process. DTensor's
    # caches keep the group, and so its threads, alive until then. So a CPU rank skips the shutdown.
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)
sys.exit(status)
