"""Raise where PyTorch would take a plain tensor of one rank's rows for a replica.

DDP and FSDP would overwrite those rows with another rank's, and `torch.distributed.checkpoint`
would save only one rank's. The modules present their own weights and optimizer state as DTensors,
so this matters most for a parameter that the user has sharded by hand, and for master copies.
"""

import gc
from collections import defaultdict
from collections.abc import Iterator
from functools import cache, wraps
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup, get_process_group_ranks
from torch.nn.parallel import DistributedDataParallel

_SAMPLE_SIZE = 1024
# Samples of two shards differ by about 1.4 times their norm, and those of replicas by roundings.
_REPLICA_TOLERANCE = 0.5
_shard_lengths: set[int] = set()  # how many rows this rank holds, in each shard made so far


def require_no_data_parallel(parameter: Tensor, group: ProcessGroup) -> None:
    """Raise if DDP or FSDP keeps `parameter` equal on two of the ranks that it is sharded over.

    Equal rows alone would prove nothing, since a user may draw all shards from one seed.
    """
    for wrapper, ranks in _data_parallel_ranks(parameter) if group.size() > 1 else ():
        if len(shared := sorted({*ranks} & {*get_process_group_ranks(group)})) > 1:
            raise ValueError(
                f"{wrapper} treats a sharded {list(parameter.shape)} parameter as one replica on "
                f"ranks {shared}, and has overwritten its rows. Run {wrapper} over the "
                "data-parallel ranks only, or have it ignore this parameter"
            )


def _data_parallel_ranks(parameter: Tensor) -> Iterator[tuple[str, list[int]]]:
    """Yield each wrapper that manages `parameter`. Nothing leads from a parameter to those."""
    for each in gc.get_objects():  # This takes about 0.1 s, once for each parameter.
        if issubclass(type(each), DistributedDataParallel):
            if any(own is parameter for own in getattr(each, "_module_parameters", ())):
                yield "DDP", get_process_group_ranks(each.process_group)
        elif type(each).__name__ == "FSDPParam" and vars(each).get("_unsharded_param") is parameter:
            yield "FSDP", each.mesh_info.mesh.mesh.flatten().tolist()


def guard_checkpoints(rows: int) -> None:
    """Make `torch.distributed.checkpoint` raise before it drops a rank's tensor of so many rows."""
    _shard_lengths.add(rows)
    _extend_save_planner()


class _Sample(NamedTuple):
    shape: torch.Size
    values: Tensor  # float64, on the CPU


@cache
def _extend_save_planner() -> None:
    """Send a sample of each plain tensor that could be a shard along with the rank's plan.

    The coordinator gets all plans before anything is written, and passes an error on to all ranks.
    """
    from torch.distributed.checkpoint.default_planner import DefaultSavePlanner  # slow to import

    base: Any = DefaultSavePlanner
    plain_local_plan, plain_global_plan = base.create_local_plan, base.create_global_plan

    @wraps(plain_local_plan)
    def create_local_plan(self: Any) -> Any:
        plan = plain_local_plan(self)
        for item in plan.items:
            if _could_be_a_shard(value := self.state_dict.get(item.index.fqn)):
                step = value.numel() // _SAMPLE_SIZE | 1
                values = value.detach().flatten()[::step].to("cpu", torch.float64, copy=True)
                vars(item)["_vp_xent_sample"] = _Sample(value.shape, values)  # `item` is frozen.
        return plan

    @wraps(plain_global_plan)
    def create_global_plan(self: Any, all_plans: list[Any]) -> Any:
        samples = defaultdict(list)
        for item in (item for plan in all_plans for item in plan.items):
            if sample := vars(item).pop("_vp_xent_sample", None):
                samples[item.index.fqn].append(sample)
        for key, (first, *others) in samples.items():
            if any(_differ(first, other) for other in others):
                raise ValueError(
                    f"{key} holds different rows on different ranks, but it is a plain tensor, of "
                    "which torch.distributed.checkpoint would save only one. Use vp_xent's "
                    "modules, make it a DTensor, or save a file for each rank"
                )
        return plain_global_plan(self, all_plans)

    base.create_local_plan, base.create_global_plan = create_local_plan, create_global_plan


def _could_be_a_shard(value: Any) -> bool:
    is_plain = type(value) in (Tensor, torch.nn.Parameter) and value.layout == torch.strided
    is_matrix_or_bias = is_plain and value.is_floating_point() and value.dim() in (1, 2)
    return is_matrix_or_bias and not value.is_meta and len(value) in _shard_lengths


def _differ(a: _Sample, b: _Sample) -> bool:
    if a.shape != b.shape:
        return True
    return bool((a.values - b.values).norm() > _REPLICA_TOLERANCE * a.values.norm())
