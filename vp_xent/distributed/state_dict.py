"""Save and load sharded parameters and their optimizer state.

A state dict holds them as DTensors, since `torch.distributed.checkpoint` takes a plain tensor for
a replica and keeps only one rank's.
"""

from functools import cache, wraps
from typing import Any

from torch import Tensor
from torch.distributed import get_process_group_ranks
from torch.distributed.device_mesh import DeviceMesh
from torch.optim import Optimizer

from vp_xent.distributed import dtensor, tags
from vp_xent.distributed.shard import VocabShard

_SCHEDULE_SCALARS = "step", "mu_product", "eta", "mu"  # No gradient enters these, in torch.optim.
_RANK_KEY = "rows of rank "


def as_shard(key: str, local: Tensor, shard: VocabShard) -> Tensor:
    """Wrap `local`, [local rows, ...], as a DTensor, [V, ...], without a copy or a collective."""
    if shard.group is None:
        return local
    if dtensor.is_dtensor(local):
        raise ValueError(
            f"{key} is sharded by a process group and again by FSDP, which a state dict cannot "
            "describe: give this module a DeviceMesh as its group"
        )
    device_types = shard._device_types or ()
    device_type = device_types[0] if local.is_meta else local.device.type
    mesh = DeviceMesh.from_group(shard.group, device_type)
    return dtensor.from_rows(local, mesh, shard.vocab_size)


def placed_like(key: str, saved: Tensor, parameter: Any, shard: VocabShard) -> Tensor:
    """Return `saved`, a whole tensor or a DTensor, sharded like the DTensor `parameter`."""
    from torch.distributed.tensor import DTensor, distribute_tensor

    mesh, placements = parameter.device_mesh, parameter.placements
    if mesh.ndim == 1:
        return dtensor.from_rows(own_rows(key, saved, shard), mesh, shard.vocab_size)
    if isinstance(saved, DTensor):  # FSDP has sharded the parameter again.
        if (saved.device_mesh, saved.placements) == (mesh, placements):
            return saved
        saved = saved.full_tensor()
    return distribute_tensor(saved, mesh, placements, src_data_rank=None)


def own_rows(key: str, saved: Tensor, shard: VocabShard) -> Tensor:
    """Return this rank's rows of `saved`, [V, ...], which is a whole tensor or a DTensor."""
    from torch.distributed.tensor import DTensor, Shard

    if saved.dim() == 0 or len(saved) != shard.vocab_size:
        raise ValueError(
            f"{key} must be a DTensor or a whole tensor of {shard.vocab_size} rows, "
            f"got {list(saved.shape)}"
        )
    if isinstance(saved, DTensor):
        same_sharding = (
            shard.group is not None
            and saved.placements == (Shard(0),)
            and saved.device_mesh.mesh.tolist() == get_process_group_ranks(shard.group)
        )
        if same_sharding and list(saved.device_mesh.get_coordinate() or ()) != [shard._rank]:
            raise ValueError(
                f"{key} holds another rank's rows: load the file that this rank saved, "
                "or use torch.distributed.checkpoint"
            )
        if same_sharding:
            return saved.to_local()
        saved = saved.full_tensor()
    own = saved[shard.start : shard.stop]
    return own if len(own) == len(saved) else own.clone()  # `assign=True` would keep the whole


@cache
def extend_optimizers() -> None:
    """Make every optimizer save and load the state of a tagged parameter as sharded.

    PyTorch has state-dict hooks only for a single optimizer, and does not announce a new one. So
    this wraps two methods of the base class. `load_state_dict` ends in `__setstate__`.
    """
    base: Any = Optimizer
    plain_state_dict, plain_setstate = base.state_dict, base.__setstate__

    @wraps(plain_state_dict)
    def state_dict(self: Optimizer) -> dict[str, Any]:
        saved: dict[str, Any] = plain_state_dict(self)
        for saved_group, group in zip(saved["param_groups"], self.param_groups, strict=False):
            for index, parameter in zip(saved_group["params"], group["params"], strict=False):
                if (shard := _plain_shard(parameter)) and saved["state"].get(index):
                    saved["state"][index] = {
                        name: _saved_entry(name, value, parameter, shard)
                        for name, value in saved["state"][index].items()
                    }
        return saved

    @wraps(plain_setstate)
    def setstate(self: Optimizer, attributes: dict[str, Any]) -> None:
        _load_in_place(attributes.get("state", {}))
        if isinstance(inner := getattr(self, "optim", None), Optimizer):
            _load_in_place(inner.state)  # ZeroRedundancyOptimizer has filled it directly
        plain_setstate(self, attributes)

    base.state_dict, base.__setstate__ = state_dict, setstate


def _load_in_place(state: dict[Any, Any]) -> None:
    for parameter, entries in state.items():
        if entries and (shard := _plain_shard(parameter)):
            state[parameter] = {
                name: _loaded_entry(name, value, parameter, shard)
                for name, value in entries.items()
            }


def _plain_shard(parameter: object) -> VocabShard | None:
    """Return the shard of a parameter that is no DTensor. A DTensor's state needs no wrapping."""
    return None if dtensor.is_dtensor(parameter) else tags.shard_of(parameter)


def _saved_entry(name: str, value: Any, parameter: Tensor, shard: VocabShard) -> Any:
    """Describe one entry of a parameter's optimizer state so that a checkpoint keeps all of it."""
    if isinstance(value, Tensor) and value.shape == parameter.shape:
        return as_shard(name, value, shard)
    if name in _SCHEDULE_SCALARS or isinstance(value, int | str | None) or len(shard._bounds) == 2:
        return value
    # Any other, such as Adafactor's column variances, belongs to this rank's rows alone. Under a
    # key of its own it resumes on the same ranks, and is reported missing on any others.
    return {_rank_key(shard): value}


def _loaded_entry(name: str, value: Any, parameter: Tensor, shard: VocabShard) -> Any:
    """Undo `_saved_entry`. A moment may also be whole, or a plain tensor of this rank's rows."""
    if isinstance(value, dict) and any(str(key).startswith(_RANK_KEY) for key in value):
        if _rank_key(shard) not in value:
            raise ValueError(
                f"the optimizer's {name} is for the {', '.join(value)}, and cannot be resharded "
                f"for the {_rank_key(shard)}: resume on the ranks that saved it"
            )
        return value[_rank_key(shard)]
    if isinstance(value, Tensor):
        whole = value.shape == (shard.vocab_size, *parameter.shape[1:])
        if whole or dtensor.is_dtensor(value):
            return own_rows(f"the optimizer's {name}", value, shard)
    return value


def _rank_key(shard: VocabShard) -> str:
    return f"{_RANK_KEY}{shard._rank} of {len(shard._bounds) - 1}"
