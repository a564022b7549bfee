"""Join the other ranks that torchrun started."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import NamedTuple

import torch
import torch.distributed as dist
from tqdm import tqdm


class World(NamedTuple):
    """Holds this process's device and its place among the ranks."""

    device: torch.device
    group: dist.ProcessGroup | None  # None outside torchrun
    rank: int = 0
    size: int = 1
    shares_gpus: bool = False

    def describe(self) -> str:
        where = torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else "the CPU"
        over = "" if self.group is None else f" over {dist.get_backend(self.group)}"
        return f"{self.size} on {where}{over}" + ", sharing GPUs (slow)" * self.shares_gpus

    def say(self, line: str) -> None:
        """Print on the first rank only, above any progress bar."""
        if self.rank == 0:
            with tqdm.external_write_mode():
                print(line, flush=True)


@contextmanager
def joined(timeout: timedelta = timedelta(minutes=5)) -> Iterator[World]:
    """Join the default process group: over NCCL if there is a GPU, and otherwise over gloo."""
    gpus = torch.cuda.device_count()
    device = torch.device("cpu")
    if gpus:
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % gpus)
        torch.cuda.set_device(device)
    if "RANK" not in os.environ:
        yield World(device, None)
        return

    shares_gpus = 0 < gpus < int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if shares_gpus:
        # NCCL rejects two ranks on one GPU unless it takes them for two hosts. It then sends
        # through sockets, which gives the right results at a small part of the speed.
        os.environ["NCCL_HOSTID"] = f"{socket.gethostname()}-{os.environ['RANK']}"
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        os.environ.setdefault("NCCL_IB_DISABLE", "1")
    # On a fault, torchrun's choice aborts the collectives before it ends the process. For that
    # moment a step would go on with whatever their buffers hold, and could be saved.
    os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "3"
    dist.init_process_group("nccl" if gpus else "gloo", timeout=timeout)
    yield World(device, dist.group.WORLD, dist.get_rank(), dist.get_world_size(), shares_gpus)
    dist.destroy_process_group()  # not after an exception: it could wait for the other ranks
