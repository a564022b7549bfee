"""Raise where PyTorch takes a plain tensor of one rank's rows for a replica.

DDP and FSDP would make those rows equal on all ranks, and `torch.distributed.checkpoint` would save
only one rank's. The modules have their own defences, in the rank check and in `state_dict`. These
checks are for a parameter that the user has sharded by hand, and for copies of a sharded weight.
They look for the wrapper itself, since equal rows may also come from equal seeds.
"""

from collections import defaultdict
from functools import cache, wraps
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup, get_process_group_ranks
from torch.distributed._composable_state import _module_state_mapping
from torch.nn.parallel import DistributedDataParallel

_SAMPLE_SIZE = 1024
# Samples of two unrelated shards differ by 1.4 times their norm, and drifted replicas by far less.
_REPLICA_TOLERANCE = 0.5

# These hold no reference to a tensor, since even a weak one would make `swap_tensors` fail.
_shard_lengths: set[int] = set()  # how many rows this rank holds, in each shard made so far
_hand_sharded_shapes: set[torch.Size] = set()
# For each DDP, this maps the id of each parameter to its version before DDP's broadcast.
_versions_in: WeakKeyDictionary[DistributedDataParallel, dict[int, int]] = WeakKeyDictionary()


def add_shard(rows: int) -> None:
    """Check later saves for matrices with this many `rows`, and keep track of later DDPs."""
    _shard_lengths.add(rows)
    _extend_pytorch()


def add_hand_sharded(parameter: Tensor, group: ProcessGroup) -> None:
    """Raise if FSDP has gathered `parameter` from its shard's ranks. Else remember its shape."""
    for state in [reference() for reference in _module_state_mapping.values()]:
        units = getattr(state, "_fsdp_param_groups", None)  # torch 2.11 has only one.
        for unit in [getattr(state, "_fsdp_param_group", None)] if units is None else units:
            for each in getattr(unit, "fsdp_params", ()):
                if getattr(each, "_unsharded_param", None) is parameter:
                    ranks = each.mesh_info.mesh.mesh.flatten().tolist()
                    _require_other_ranks(parameter, group, "FSDP", ranks, "ignored_params")
    _hand_sharded_shapes.add(parameter.shape)


def require_no_ddp_over(group: ProcessGroup, parameter: Tensor) -> None:
    """Raise if DDP averages the gradient of `parameter` over `group`, or has overwritten it."""
    for ddp, versions in _versions_in.items():
        if (version := versions.get(id(parameter))) is None:
            continue
        # A frozen parameter is wrong only if nothing has written to it since DDP's broadcast.
        if parameter.requires_grad or _version_of(parameter) == version + 1:
            ranks = get_process_group_ranks(ddp.process_group)
            option = "the module's _ddp_params_and_buffers_to_ignore"
            _require_other_ranks(parameter, group, "DDP", ranks, option)


def _require_other_ranks(
    parameter: Tensor, group: ProcessGroup, wrapper: str, ranks: list[int], option: str
) -> None:
    if len(shared := sorted({*ranks} & {*get_process_group_ranks(group)})) > 1:
        raise ValueError(
            f"a {list(parameter.shape)} parameter is sharded over ranks {shared}, but {wrapper} "
            f"takes it for a replica on them. Run {wrapper} over other ranks, or list the "
            f"parameter in {option}"
        )


def _record_ddp(parent: nn.Module, *_: object) -> None:
    """Run whenever a module gets a submodule. DDP gets its own just before it broadcasts."""
    if isinstance(parent, DistributedDataParallel) and parent not in _versions_in:
        parameters = getattr(parent, "_module_parameters", ())
        _versions_in[parent] = {id(each): _version_of(each) for each in parameters}


def _version_of(parameter: Tensor) -> int:
    return 0 if parameter.is_inference() else parameter._version  # An inference tensor has none.


class _Sample:
    """Holds evenly spaced values of a matrix that one rank is about to save."""

    def __init__(self, matrix: Tensor) -> None:
        step = matrix.numel() // _SAMPLE_SIZE | 1  # An even step might stay in one column.
        at = torch.arange(0, matrix.numel(), step, device="cpu")
        values = matrix[torch.unravel_index(at, matrix.shape)] if len(at) else at
        self.values = values.cpu().double().nan_to_num(0, 0, 0)  # Padding may hold anything.
        self.shape = matrix.shape
        self.tolerance = 0 if matrix.shape in _hand_sharded_shapes else _REPLICA_TOLERANCE

    def __setstate__(self, state: dict[str, Any]) -> None:
        _extend_pytorch()  # The coordinator may have no shard, as on a pipeline's first stage.
        vars(self).update(state)

    def differs_from(self, other: "_Sample") -> bool:
        if self.shape != other.shape:
            return True
        return bool((self.values - other.values).norm() > self.tolerance * self.values.norm())


def _sample_of(value: Any) -> _Sample | None:
    """Sample this rank's part of a state dict's entry, if that has as many rows as a shard."""
    if not (isinstance(value, Tensor) and value.dim() == 2 and value.size(0) in _shard_lengths):
        return None
    part = value.to_local() if hasattr(value, "to_local") else value
    is_plain = type(part) in (Tensor, nn.Parameter) and part.layout == torch.strided
    is_float = part.is_floating_point() and part.itemsize > 1
    return _Sample(part.detach()) if is_plain and is_float else None


@cache
def _extend_pytorch() -> None:
    """Record each new DDP, and have each rank's plan for a save carry its samples.

    The coordinator gets all plans before anything is written, and drops the items that several
    ranks share. It first compares their samples, and PyTorch passes its error to all ranks.
    """
    from torch.distributed.checkpoint.default_planner import DefaultSavePlanner  # slow to import

    nn.modules.module.register_module_module_registration_hook(_record_ddp)
    base: Any = DefaultSavePlanner
    plain_local_plan, plain_global_plan = base.create_local_plan, base.create_global_plan

    @wraps(plain_local_plan)
    def create_local_plan(self: Any) -> Any:
        plan = plain_local_plan(self)
        for item in plan.items:
            if sample := _sample_of(self.state_dict.get(item.index.fqn)):
                vars(item)["_vp_xent_sample"] = sample  # The item is a frozen dataclass.
        return plan

    @wraps(plain_global_plan)
    def create_global_plan(self: Any, all_plans: list[Any]) -> Any:
        samples = defaultdict(list)
        for item in (item for plan in all_plans for item in plan.items):
            if sample := vars(item).pop("_vp_xent_sample", None):
                samples[item.index].append(sample)
        for index, (first, *others) in samples.items():
            if any(map(first.differs_from, others)):
                raise ValueError(
                    f"{index.fqn} holds different rows on different ranks, and "
                    "torch.distributed.checkpoint would save only one rank's. If they are shards, "
                    "use vp_xent's modules or a DTensor. Otherwise give each rank its own key"
                )
        return plain_global_plan(self, all_plans)

    base.create_local_plan, base.create_global_plan = create_local_plan, create_global_plan
