"""Gradient clipping for a model of which some parameters are sharded and the others replicated."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from vp_xent import agreement, checks, collectives, options
from vp_xent.kernels.interface import wide_type
from vp_xent.shard import check_group


@torch.no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    *,
    sharded: Tensor | Iterable[Tensor] = (),
    group: ProcessGroup | None = None,
    host_sync: bool = True,
) -> Tensor:
    """Scale all gradients alike, in place, so that their 2-norm is at most `max_norm`.

    With a `group`, every rank must call this. It sends two small all-gathers.

    Args:
        parameters: one that is listed twice counts once, and one without a gradient not at all.
        max_norm: not negative. `math.inf` only measures.
        sharded: those of `parameters` that are split over `group`, and whose parts add up. Each of
            the others is taken to have the same gradient on every rank, and counts once.
        group: `None` is one device.
        host_sync: with a group, wait for the device once, to raise the same error on every rank.

    Returns:
        The norm before clipping, in float32 (float64 for float64 gradients), with the same bits on
        every rank. It is not finite on any rank if a gradient is not finite on one.
    """
    check_group(group)
    everyone: dict[int, Tensor] = {}
    try:
        everyone, split = _by_identity("parameters", parameters), _by_identity("sharded", sharded)
        _check_gradients(everyone, split)
        statement = {
            "max_norm": options.number("max_norm", max_norm, 0, math.inf),
            "the number of replicated parameters": len(everyone) - len(split),
        }
        options.flag("host_sync", host_sync)
    except (TypeError, ValueError) as error:
        agreement.refuse(error, group, host_sync, *everyone.values())

    if group is None:
        device = next((each.device for each in everyone.values()), torch.device("cpu"))
    else:
        device = collectives.device_for(group, *everyone.values())
    wide = torch.float32
    if any(each.dtype == torch.float64 for each in everyone.values()):
        wide = torch.float64
    record = agreement.declare(statement | {"the norm's dtype": wide}, group, device, host_sync)
    replicated = [each for key, each in everyone.items() if key not in split]
    norms = torch.stack([_norm(part, device, wide) for part in (replicated, split.values())])
    if record is not None:
        record.wait()
        norms = record.poison(norms)
    norms = collectives.all_gather(norms, group)
    # Replicas are equal, unless one has overflowed. Their maximum shows that to all.
    total: Tensor = torch.linalg.vector_norm(torch.cat([norms[:, :1].amax(0), norms[:, 1]]))
    if max_norm < math.inf:
        torch.nn.utils.clip_grads_with_norm_(everyone.values(), max_norm, total)
    return total


def _by_identity(name: str, given: Tensor | Iterable[Tensor]) -> dict[int, Tensor]:
    tensors = list(given) if isinstance(given, Iterable) and not torch.is_tensor(given) else [given]
    for each in tensors:
        if not isinstance(each, Tensor):
            raise TypeError(f"{name} must be a tensor or tensors, got {type(each).__name__}")
    return {id(each): each for each in tensors if isinstance(each, Tensor)}


def _check_gradients(everyone: dict[int, Tensor], split: dict[int, Tensor]) -> None:
    for key, each in split.items():
        if key not in everyone:
            raise ValueError(f"sharded holds a {list(each.shape)} tensor that parameters does not")
    for each in everyone.values():
        if checks.is_dtensor(each):
            raise TypeError(
                "parameters must be plain tensors, got a DTensor: "
                "torch.nn.utils.clip_grad_norm_ knows how those are split"
            )
        if each.grad is not None:
            checks.floating("each gradient in parameters", each.grad)


def _norm(parameters: Iterable[Tensor], device: torch.device, wide: torch.dtype) -> Tensor:
    """16-bit gradients are measured in float32: their norm may overflow, and would be rounded."""
    gradients = [each.grad for each in parameters if each.grad is not None]
    norms = [torch.linalg.vector_norm(g, dtype=wide_type(g.dtype)).to(device) for g in gradients]
    norm: Tensor = torch.linalg.vector_norm(
        torch.stack([torch.zeros((), dtype=wide, device=device), *norms]).to(wide)
    )
    return norm
