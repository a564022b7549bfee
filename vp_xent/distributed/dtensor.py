"""Check the placements of DTensor arguments, so that all later code sees only local tensors.

Gradients find their way back through `to_local`, with the placements of their inputs. DTensor's own
module is slow to import, so it is imported only where a DTensor or a mesh has been passed.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup, get_process_group_ranks
from torch.distributed.device_mesh import DeviceMesh

from vp_xent.config import ceil_div
from vp_xent.distributed.shard import VocabShard

_FSDP = (
    "A weight under FSDP is whole, or sharded for tensor parallelism alone, only inside its "
    "module's forward: compute the loss there"
)


class Hidden(NamedTuple):
    local: Tensor
    mode: str
    shard_dim: int | None = None  # A DTensor is sharded along this dimension of the tokens.
    length: int | None = None  # This is that dimension's global size.


def is_dtensor(value: object) -> bool:
    return isinstance(value, Tensor) and hasattr(value, "device_mesh")


def local(value: Any) -> Any:
    return value.to_local() if is_dtensor(value) else value


def own_rows(name: str, value: Any, shard: VocabShard | None) -> Any:
    """Return the local shard of a weight, a bias or a gradient buffer. Others pass unchanged."""
    if not is_dtensor(value):
        return value
    if value.device_mesh.ndim != 1 or not value.placements[0].is_shard(0):
        raise ValueError(
            f"{name} must be placed Shard(0) on a 1-D mesh, got {value.placements}. {_FSDP}"
        )
    if shard is None or shard.group is None:
        raise ValueError(
            f"{name} is a DTensor, so shard is needed. For tensor parallelism, pass "
            f"VocabShard.split({value.shape[0]}, mesh). {_FSDP}"
        )
    require_ranks(name, value, shard.group, "shard's group")
    if value.shape[0] != shard._bounds[-1]:
        raise ValueError(f"{name} has {value.shape[0]} rows, but shard has {shard._bounds[-1]}")
    return value.to_local()


def local_hidden(hidden: Any, mode: str, shard: VocabShard | None) -> Hidden:
    """Return the local `hidden`, [..., H], and the `hidden_mode` that its placement implies.

    An uneven slice of a DTensor is padded to the size of the first rank's.
    """
    if not is_dtensor(hidden):
        return Hidden(hidden, mode)
    (placement, *others), tokens = hidden.placements, hidden.dim() - 1
    sliced = placement.is_shard() and not placement.is_shard(tokens)
    if others or not (sliced or placement.is_replicate()):
        raise ValueError(
            "hidden must be placed Replicate(), or Shard(d) on a dimension of the tokens, on a "
            f"1-D mesh, got {hidden.placements}"
        )
    if shard is None or shard.group is None:
        raise ValueError("hidden is a DTensor, so shard is needed, on the ranks of its mesh")
    require_ranks("hidden", hidden, shard.group, "shard's group")
    if mode not in ("replicated", "sequence" if sliced else "replicated"):
        raise ValueError(
            f"hidden is placed {placement!r}, which is its mode: leave out hidden_mode={mode!r}"
        )
    if not sliced:
        return Hidden(hidden.to_local(), mode)

    own, shard_dim = hidden.to_local(), placement.dim
    length = hidden.shape[shard_dim]
    piece = ceil_div(length, len(shard._bounds) - 1)
    return Hidden(padded(own, shard_dim, piece, 0), "sequence", shard_dim, length)


def padded(values: Tensor, dim: int, length: int, fill: int) -> Tensor:
    if values.shape[dim] == length:
        return values
    shape = list(values.shape)
    shape[dim] = length - shape[dim]
    return torch.cat([values, values.new_full(shape, fill)], dim)


def from_rows(rows: Tensor, mesh: DeviceMesh, total: int) -> Tensor:
    """Wrap `rows` as this rank's shard of a DTensor of `total` rows, without a copy or traffic."""
    from torch.distributed.tensor import DTensor, Shard

    row = rows.shape[1:]
    shape = torch.Size((total, *row))
    return DTensor.from_local(rows, mesh, [Shard(0)], shape=shape, stride=(*row, 1))


def first_row(parameter: Any, shard: VocabShard) -> int:
    """Return the global index of this rank's first row, which FSDP may have sharded again."""
    if not is_dtensor(parameter):
        return shard.start
    own = shard.stop - shard.start
    mesh, placements = parameter.device_mesh, parameter.placements
    for dim, placement in enumerate(placements[: len(placements) - (shard.group is not None)]):
        if not placement.is_replicate():
            if placement.dim != 0:
                raise ValueError(f"FSDP must shard this module by rows, got {placements}")
            return shard.start + min(mesh.get_local_rank(dim) * ceil_div(own, mesh.size(dim)), own)
    return shard.start


def require_ranks(name: str, value: Any, group: ProcessGroup, called: str) -> None:
    """Check that the 1-D mesh of `value` has the ranks of `group`, in the same order."""
    require_same_ranks(f"{name} is on a mesh", value.device_mesh.get_group(), group, called)


def require_same_ranks(what: str, theirs: ProcessGroup, group: ProcessGroup, called: str) -> None:
    if theirs.group_name == group.group_name:
        return
    ranks, wanted = get_process_group_ranks(theirs), get_process_group_ranks(group)
    if ranks != wanted:
        raise ValueError(f"{what} of ranks {ranks}, but {called} has ranks {wanted}")
