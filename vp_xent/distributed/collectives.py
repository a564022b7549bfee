"""All of the library's collectives go through this module. A group of `None` is one device."""

import math
from typing import cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import _resolve_process_group
from torch.distributed import ProcessGroup, Work

TEXT_BYTES = 16384

# torch 2.13 renamed these collectives, and warns of the old names.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


def name_of(group: ProcessGroup | None) -> str:
    """Return what stands for `group` among an operator's arguments. `resolve` undoes this."""
    return "" if group is None else group.group_name


def resolve(name: str) -> ProcessGroup | None:
    # PyTorch's own collective operators find their groups this way.
    return _resolve_process_group(name) if name else None  # type: ignore[arg-type]


def require(name: str) -> ProcessGroup:
    """Return the group of a call that is known to have one."""
    return cast(ProcessGroup, resolve(name))


def rank(group: ProcessGroup | None) -> int:
    return 0 if group is None else group.rank()


def size(group: ProcessGroup | None) -> int:
    return 1 if group is None else group.size()


def device_types(group: ProcessGroup) -> tuple[str, ...]:
    """Return the kinds of device whose tensors `group` can send."""
    return tuple(pair.split(":")[0] for pair in dist.get_backend_config(group).split(","))


def device_for(group: ProcessGroup, *hints: object) -> torch.device:
    """Return a device that `group` can send from, if possible that of a tensor among `hints`."""
    devices = [hint.device for hint in hints if isinstance(hint, Tensor)]
    if devices and torch.compiler.is_compiling():  # Dynamo cannot query the group.
        return devices[0]
    supported = device_types(group)
    for device in devices:
        if device.type in supported:
            return device
    return torch.device("cpu" if "cpu" in supported else supported[0])


def all_gather(local: Tensor, group: ProcessGroup | None) -> Tensor:
    """Return every rank's `local`, [...], stacked in rank order as [ranks, ...].

    NCCL leaves the output of an aborted collective as it was, so it starts as NaN, or as 0.
    """
    own = local.unsqueeze(0)
    if group is None:
        return own
    gathered = local.new_full(
        (group.size(), *local.shape), math.nan if local.is_floating_point() else 0
    )
    _all_gather(gathered, own.contiguous(), group)
    return gathered


def all_gather_async(local: Tensor, group: ProcessGroup, out: Tensor | None) -> tuple[Tensor, Work]:
    """Start `all_gather` of a floating-point tensor, into `out` if that is given."""
    out = local.new_empty(group.size(), *local.shape) if out is None else out
    return out, _all_gather(out.fill_(math.nan), local[None].contiguous(), group, async_op=True)


def all_gather_text(text: str, group: ProcessGroup, device: torch.device) -> list[str]:
    """Wait for every rank's `text`, which must be ASCII and at most `TEXT_BYTES` long."""
    padded = torch.frombuffer(bytearray(text.ljust(TEXT_BYTES), "ascii"), dtype=torch.uint8)
    rows = all_gather(padded.to(device), group).cpu()
    return [row.numpy().tobytes().decode().rstrip() for row in rows]


def all_reduce_async(partial: Tensor, group: ProcessGroup) -> Work:
    """Start to sum `partial` over the ranks in place. gloo corrupts a non-contiguous tensor."""
    work: Work = dist.all_reduce(partial, group=group, async_op=True)
    return work


def reduce_scatter_async(partial: Tensor, out: Tensor, group: ProcessGroup) -> Work:
    """Start to sum `partial`, [ranks * n, ...], over the ranks. Each gets n rows in `out`."""
    return cast(Work, _reduce_scatter(out, partial, group=group, async_op=True))
