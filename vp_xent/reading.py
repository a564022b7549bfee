"""A small tensor's way to the host, without waiting for the work that is queued after it."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# Pinned memory and an event that no reading is using. To make them anew takes 0.2 ms.
_idle: defaultdict[tuple[object, ...], list[tuple[Tensor, torch.Event]]] = defaultdict(list)


def may_wait(device: torch.device, host_sync: bool = True) -> bool:
    """Whatever the caller allows, nothing waits while a CUDA graph is captured."""
    return host_sync and not (device.type == "cuda" and torch.cuda.is_current_stream_capturing())


def start_reading(values: Tensor) -> Callable[[], Any]:
    """Queue the copy. Call the result once, to wait for it and get `values.tolist()`."""
    if not values.is_cuda:
        return values.tolist
    idle = _idle[values.device, values.dtype, values.shape]
    try:
        pinned, copied = idle.pop()
    except IndexError:
        with torch.inference_mode(False):  # it outlives the caller's mode
            pinned = torch.empty(values.shape, dtype=values.dtype, device="cpu", pin_memory=True)
        copied = torch.Event(values.device)
    pinned.copy_(values, non_blocking=True)
    copied.record(torch.accelerator.current_stream(values.device.index))

    def finish() -> Any:
        copied.synchronize()
        result = pinned.tolist()
        idle.append((pinned, copied))
        return result

    return finish
