"""Under torchrun with `FAULT PHASE`, kill or stall the last rank in the middle of that phase."""

import os
import signal
import sys
import time
from datetime import timedelta
from unittest import mock

import torch.distributed as dist

from tests.subjects import Subject
from vp_xent.cli.ranks import joined
from vp_xent.core import forward, schedules

TIMEOUT = 3


def main(fault, phase):
    def fail(*_):
        print(f"fault at {time.time()}", flush=True)
        if fault == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(600)

    with joined() as world:
        subject = Subject("loss", world.group)
        subject.step(*subject.batch())  # which compiles, without haste
        subject = Subject("loss", dist.new_group(timeout=timedelta(seconds=TIMEOUT)))
        if world.rank == world.size - 1:
            steps = {
                "forward": (forward, "all_gather_stats"),
                "backward": (schedules, "backward_chunk"),
            }
            mock.patch.object(*steps[phase], fail).start()
        else:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)  # it must fail without torchrun's help
        print("finished with", [each.sum().item() for each in subject.step(*subject.batch())])


if __name__ == "__main__":
    main(*sys.argv[1:])
