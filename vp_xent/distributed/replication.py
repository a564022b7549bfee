"""Raise where PyTorch takes a plain tensor of one rank's rows for a replica.

DDP and FSDP would make those rows equal on all ranks, and `torch.distributed.checkpoint` would save
only one rank's. The modules have their own defences, in the rank check and in `state_dict`. These
checks are for a parameter that the user has sharded by hand, and for copies of a sharded weight.
"""

import weakref
from collections import defaultdict
from collections.abc import Iterator
from functools import cache, wraps
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup, get_process_group_ranks
from torch.distributed._composable_state import _module_state_mapping
from torch.nn.parallel import DistributedDataParallel
from torch.utils.weak import WeakIdKeyDictionary

_SAMPLE_SIZE = 1024
# Samples of two unrelated shards differ by 1.4 times their norm, and drifted replicas by far less.
_REPLICA_TOLERANCE = 0.5

_shard_lengths: set[int] = set()  # how many rows this rank holds, in each shard made so far
_sharded_by_hand = WeakIdKeyDictionary()  # Its keys are the parameters that came with a shard.
_ddp_of = WeakIdKeyDictionary()  # Maps a parameter to a weak reference to the DDP that holds it.


def watch_for_shards(rows: int) -> None:
    """Check later saves for matrices with this many `rows`, and keep track of later DDPs."""
    _shard_lengths.add(rows)
    _install()


@cache
def _install() -> None:
    nn.modules.module.register_module_module_registration_hook(_record_ddp)
    _extend_save_planner()


def require_not_replicated(parameter: Tensor, group: ProcessGroup) -> None:
    """Raise if DDP or FSDP keeps `parameter` equal on two of the ranks that it is sharded over.

    Equal rows alone would prove nothing, since a user may draw all shards from one seed.
    """
    for wrapper, ranks in _wrappers_of(parameter):
        if len(shared := sorted({*ranks} & {*get_process_group_ranks(group)})) > 1:
            raise ValueError(
                f"a {list(parameter.shape)} parameter is sharded over ranks {shared}, but "
                f"{wrapper} keeps it equal on them. Run {wrapper} over the data-parallel ranks only"
            )
    _sharded_by_hand[parameter] = None


def _record_ddp(parent: nn.Module, *_: object) -> None:
    """Run whenever a module gets a submodule, which DDP does in its constructor."""
    if isinstance(parent, DistributedDataParallel):
        for parameter in getattr(parent, "_module_parameters", ()):
            _ddp_of[parameter] = weakref.ref(parent)


def _wrappers_of(parameter: Tensor) -> Iterator[tuple[str, list[int]]]:
    """Yield the name and the ranks of each data-parallel wrapper that manages `parameter`."""
    if parameter in _ddp_of and (ddp := _ddp_of[parameter]()) is not None:
        yield "DDP", get_process_group_ranks(ddp.process_group)
    if parameter in _sharded_by_hand:  # FSDP makes new parameters, so one search is enough.
        return
    for state in [reference() for reference in _module_state_mapping.values()]:
        groups = getattr(state, "_fsdp_param_groups", None)  # torch 2.11 has only one group.
        for group in [getattr(state, "_fsdp_param_group", None)] if groups is None else groups:
            for each in getattr(group, "fsdp_params", ()):
                if getattr(each, "_unsharded_param", None) is parameter:
                    yield "FSDP", each.mesh_info.mesh.mesh.flatten().tolist()


class _Sample(NamedTuple):
    """Describes a matrix that one rank is about to save."""

    shape: torch.Size
    values: Tensor  # float64, on the CPU
    tolerance: float  # for the distance from a replica's values, relative to their norm

    @classmethod
    def of(cls, matrix: Tensor) -> "_Sample":
        at = torch.arange(0, matrix.numel(), matrix.numel() // _SAMPLE_SIZE | 1, device="cpu")
        values = matrix[torch.unravel_index(at, matrix.shape)] if len(at) else at
        is_known = any(each.data_ptr() == matrix.data_ptr() for each in [*_sharded_by_hand])
        return cls(matrix.shape, values.cpu().double(), 0 if is_known else _REPLICA_TOLERANCE)

    def differs_from(self, other: "_Sample") -> bool:
        if self.shape != other.shape:
            return True
        return bool((self.values - other.values).norm() > self.tolerance * self.values.norm())


def _extend_save_planner() -> None:
    """Have each rank's plan carry a sample of every matrix that could be a shard.

    The coordinator gets all plans before anything is written, and drops the items that several
    ranks share. It now compares their samples first, and PyTorch passes its error to all ranks.
    """
    from torch.distributed.checkpoint.default_planner import DefaultSavePlanner  # slow to import

    base: Any = DefaultSavePlanner
    plain_local_plan, plain_global_plan = base.create_local_plan, base.create_global_plan

    @wraps(plain_local_plan)
    def create_local_plan(self: Any) -> Any:
        plan = plain_local_plan(self)
        for item in filter(_has_a_shards_length, plan.items):
            part = self.resolve_data(item)  # This is the whole tensor, or a DTensor's local part.
            if type(part) in (Tensor, nn.Parameter) and part.layout == torch.strided:
                vars(item)["_vp_xent_sample"] = _Sample.of(part.detach())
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
                    "torch.distributed.checkpoint would save only one rank's. Use vp_xent's "
                    "modules, make it a DTensor over those ranks, or save a file for each rank"
                )
        return plain_global_plan(self, all_plans)

    base.create_local_plan, base.create_global_plan = create_local_plan, create_global_plan


def _has_a_shards_length(item: Any) -> bool:
    """Say whether a plan's item belongs to a matrix of floats with as many rows as a shard."""
    if (tensor := item.tensor_data) is None or len(tensor.size) != 2:
        return False
    dtype = tensor.properties.dtype
    return dtype.is_floating_point and dtype.itemsize > 1 and tensor.size[0] in _shard_lengths
