"""A sharded parameter in a state dict. There it is a DTensor, so a checkpoint knows what it is."""

from typing import Any

from torch import Tensor
from torch.distributed import get_process_group_ranks
from torch.distributed.device_mesh import DeviceMesh

from vp_xent import dtensors
from vp_xent.shard import VocabShard


def as_shard(key: str, local: Tensor, shard: VocabShard) -> Tensor:
    """`local` as this rank's part of the whole, sharing its memory. Sends nothing."""
    if shard.group is None:
        return local
    if dtensors.is_dtensor(local):
        raise ValueError(
            f"{key} is cut by a process group and again by FSDP, which a state dict cannot "
            "describe: give this module a DeviceMesh as its group"
        )
    served = shard._device_types or ()
    device_type = served[0] if local.is_meta else local.device.type
    mesh = DeviceMesh.from_group(shard.group, device_type)
    return dtensors.from_rows(local, mesh, shard.vocab_size)


def placed_like(key: str, saved: Tensor, parameter: Any, shard: VocabShard) -> Tensor:
    """`saved`, which is the whole tensor or a DTensor, cut as the DTensor `parameter` is."""
    from torch.distributed.tensor import DTensor, distribute_tensor

    mesh, placements = parameter.device_mesh, parameter.placements
    if mesh.ndim == 1:
        return dtensors.from_rows(own_rows(key, saved, shard), mesh, shard.vocab_size)
    if isinstance(saved, DTensor):  # FSDP has cut the parameter again
        if (saved.device_mesh, saved.placements) == (mesh, placements):
            return saved
        saved = saved.full_tensor()
    return distribute_tensor(saved, mesh, placements, src_data_rank=None)


def own_rows(key: str, saved: Tensor, shard: VocabShard) -> Tensor:
    """This rank's rows of `saved`, which is the whole tensor or a DTensor."""
    from torch.distributed.tensor import DTensor, Shard

    if saved.dim() == 0 or len(saved) != shard.vocab_size:
        raise ValueError(
            f"{key} must be a DTensor or a whole tensor of {shard.vocab_size} rows, "
            f"got {list(saved.shape)}"
        )
    if isinstance(saved, DTensor):
        same_cut = (
            shard.group is not None
            and saved.placements == (Shard(0),)
            and saved.device_mesh.mesh.tolist() == get_process_group_ranks(shard.group)
        )
        if same_cut and list(saved.device_mesh.get_coordinate() or ()) != [shard._rank]:
            raise ValueError(
                f"{key} holds another rank's rows: load the file that this rank saved, "
                "or use torch.distributed.checkpoint"
            )
        if same_cut:
            return saved.to_local()
        saved = saved.full_tensor()
    own = saved[shard.start : shard.stop]
    return own if len(own) == len(saved) else own.clone()  # `assign=True` would keep the whole
