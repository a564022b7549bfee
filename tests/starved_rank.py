"""Run `python -m vp_xent` with gloo's worker threads at the lowest priority, on a busy core."""

import os
import runpy
from pathlib import Path

import torch.distributed as dist

join = dist.init_process_group


def join_and_starve(*arguments, **options):
    join(*arguments, **options)
    dist.barrier()  # By now the threads have their names.
    cores = sorted(os.sched_getaffinity(0))
    for thread in Path("/proc/self/task").iterdir():
        os.sched_setaffinity(int(thread.name), {cores[dist.get_rank() % len(cores)]})
        if "runloop" in (thread / "comm").read_text():
            os.sched_setscheduler(int(thread.name), os.SCHED_IDLE, os.sched_param(0))


if __name__ == "__main__":
    dist.init_process_group = join_and_starve
    runpy.run_module("vp_xent", run_name="__main__")
