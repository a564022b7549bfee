"""Clip the gradients of a model in which some parameters are sharded and the others replicated."""

import math
import warnings
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

from vp_xent import options, validation
from vp_xent.config import acc_dtype_of
from vp_xent.distributed import collectives, dtensor, rank_check, tags
from vp_xent.distributed.shard import process_group
from vp_xent.distributed.signatures import signature_of
from vp_xent.ops.library import operator


class ClipConfig(NamedTuple):
    function: str
    max_norm: float
    num_replicated: int
    host_sync: bool
    group: str


@torch.no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    *,
    sharded: Tensor | Iterable[Tensor] = (),
    group: ProcessGroup | DeviceMesh | None = None,
    host_sync: bool = True,
) -> Tensor:
    """Scale all gradients by one factor, in place, so that their 2-norm is at most `max_norm`.

    Where anything is sharded, every rank must call this. It sends two small all-gathers.

    Args:
        parameters: a parameter listed twice counts once, and one without a gradient is skipped.
        max_norm: a number from 0 up. With `math.inf`, the norm is only measured.
        sharded: those of `parameters` that are sharded over `group`. A sharded module's need not be
            listed, and a DTensor on a 1-D mesh of the group's ranks goes by its placement. Any
            other parameter must have the same gradient on every rank, and counts once.
        group: a process group or a 1-D mesh. `None` is that of the sharded modules among
            `parameters`, or else one device.
        host_sync: with a group, wait for the device once, to raise the same error on every rank.

    Returns:
        The norm before clipping, in float32 (float64 for float64 gradients), with the same bits on
        every rank. It is not finite on any rank if a gradient is not finite on one.
    """
    group = process_group(group)
    params: dict[int, Tensor] = {}
    try:
        params, shards = _by_identity("parameters", parameters), _by_identity("sharded", sharded)
        owned = {key: tags.shard_of(each) or tags.noted_shard(each) for key, each in params.items()}
        groups = {key: shard.group for key, shard in owned.items() if shard is not None}
        if group is None:
            group = next(iter(groups.values()), None)
        if group is not None and not shards and isinstance(sharded, Iterator):
            # Every shard would pass for a replica, and all ranks agree on too small a norm.
            raise ValueError("sharded is an empty iterator, as one that is used up is: pass a list")
        for key, own in groups.items():
            if own is not None and group is not None:
                dtensor.require_same_ranks("a module is sharded over a group", own, group, "group")
            shards[key] = params[key]
        _check_gradients(params, shards)
        dtensors = {key: each for key, each in params.items() if dtensor.is_dtensor(each)}
        shards = {key: each for key, each in shards.items() if key not in dtensors}
        shards |= {key: each for key, each in dtensors.items() if _is_sharded(each, group)}
        config = ClipConfig(
            function="clip_grad_norm_",
            max_norm=options.number("max_norm", max_norm, 0, math.inf),
            num_replicated=len(params) - len(shards),
            host_sync=options.flag("host_sync", host_sync),
            group=collectives.name_of(group),
        )
    except (TypeError, ValueError) as error:
        rank_check.raise_on_all_ranks(error, group, host_sync, *params.values())
    if not params and isinstance(parameters, Iterator):
        warnings.warn("parameters is a used-up iterator: nothing is clipped", stacklevel=3)

    if group is None:
        device = next((each.device for each in params.values()), torch.device("cpu"))
    else:
        device = collectives.device_for(group, *params.values())
    acc_dtype = torch.float32
    if any(each.dtype == torch.float64 for each in params.values()):
        acc_dtype = torch.float64
    replicated = [each for key, each in params.items() if key not in shards]
    norms = torch.stack([_norm(part, device, acc_dtype) for part in (replicated, shards.values())])
    total = all_gather_norm(norms, config)
    if max_norm < math.inf:
        plain = [each for key, each in params.items() if key not in dtensors]
        for same_kind in plain, list(dtensors.values()):  # A foreach operator cannot mix them.
            torch.nn.utils.clip_grads_with_norm_(same_kind, max_norm, total)
    return total


def _by_identity(name: str, given: Tensor | Iterable[Tensor]) -> dict[int, Tensor]:
    tensors = list(given) if isinstance(given, Iterable) and not torch.is_tensor(given) else [given]
    for each in tensors:
        if not isinstance(each, Tensor):
            raise TypeError(f"{name} must be a tensor or tensors, got {type(each).__name__}")
    return {id(each): each for each in tensors if isinstance(each, Tensor)}


def _check_gradients(params: dict[int, Tensor], shards: dict[int, Tensor]) -> None:
    for key, each in shards.items():
        if key not in params:
            raise ValueError(f"sharded holds a {list(each.shape)} tensor that parameters does not")
    for each in params.values():
        if each.grad is not None:
            validation.require_tensor(
                "each gradient in parameters", dtensor.local(each.grad), validation.FLOATS
            )


def _is_sharded(parameter: Any, group: ProcessGroup | None) -> bool:
    """Say whether a DTensor's gradient is sharded over the ranks."""
    if group is None or parameter.device_mesh.ndim != 1:
        raise ValueError(
            "a DTensor in parameters must be on a 1-D mesh, whose group is passed as group. "
            "Under FSDP, use torch.nn.utils.clip_grad_norm_"
        )
    dtensor.require_ranks("a DTensor in parameters", parameter, group, "group")
    (placement,) = (parameter if parameter.grad is None else parameter.grad).placements
    if placement.is_partial():
        raise ValueError("a gradient in parameters is placed Partial(): redistribute it first")
    return not placement.is_replicate()


def _norm(parameters: Iterable[Tensor], device: torch.device, acc_dtype: torch.dtype) -> Tensor:
    gradients = [dtensor.local(each.grad) for each in parameters if each.grad is not None]
    norms = [
        norm.to(device, acc_dtype) for gradient in gradients for norm in _partial_norms(gradient)
    ]
    norm: Tensor = torch.linalg.vector_norm(
        torch.stack([torch.zeros((), dtype=acc_dtype, device=device), *norms])
    )
    return norm


def _partial_norms(gradient: Tensor) -> list[Tensor]:
    """Return norms of pieces of `gradient`. On a CPU, float32 would be 1e-3 off for a large one."""
    if not gradient.is_cpu:
        return [torch.linalg.vector_norm(gradient, dtype=acc_dtype_of(gradient.dtype))]
    pieces = gradient.flatten().split(2**22)  # Each piece is copied to float64.
    return [torch.linalg.vector_norm(piece, dtype=torch.float64) for piece in pieces]


@operator(lambda norms, _: norms.new_empty(()))
def all_gather_norm(norms: Tensor, config: ClipConfig) -> Tensor:
    """Return the global norm. `norms`, [2], are of the replicated and of the sharded gradients."""
    if (group := collectives.resolve(config.group)) is not None:
        signature = signature_of(config, (("the norm's dtype", norms.dtype),))
        header = rank_check.Header(signature, group, norms.device, config.host_sync)
        if header.waits:  # This lets a fault in backward raise before the optimizer's step.
            rank_check.read_deferred_stamps(group)
        header.send()
        header.wait()
        norms = header.nan_if_invalid(norms)
    replicated, sharded = collectives.all_gather(norms, group).unbind(1)
    # The replicas' norms are equal, unless one has overflowed. Their maximum shows that to all.
    total: Tensor = torch.linalg.vector_norm(torch.cat([replicated.amax(0, keepdim=True), sharded]))
    return total
