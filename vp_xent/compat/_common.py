"""The adapters share these helpers. They pass a bad argument on, for the library to report."""

from typing import Any

from torch import Tensor
from torch.distributed import ProcessGroup

from vp_xent import options
from vp_xent.distributed import collectives
from vp_xent.distributed.shard import VocabShard, process_group


def equal_shard(local: Any, dim: int, group: ProcessGroup | None) -> VocabShard | None:
    """Return the shard for ranks that each hold as many classes as `local` has along `dim`."""
    group = process_group(group)
    if group is None:
        return None
    rows = local.shape[dim] if isinstance(local, Tensor) and local.dim() else 0
    return VocabShard.split(max(rows, 1) * collectives.size(group), group)


def like_tokens(labels: Any, hidden: Any) -> Any:
    """Reshape `labels` to `hidden.shape[:-1]`, if one of the two has been flattened."""
    if not isinstance(labels, Tensor) or not isinstance(hidden, Tensor):
        return labels
    tokens = hidden.shape[:-1]
    flattened = 1 in (labels.dim(), len(tokens)) and labels.numel() == tokens.numel()
    return labels.reshape(tokens) if flattened else labels


def scale_of(name: str, value: object, loss: Tensor) -> Tensor:
    """Return a loss scale, a number or a one-element tensor, as a 0-d tensor like `loss`."""
    if not isinstance(value, Tensor):
        return loss.new_full((), options.number(name, value, *options.COUNTS))
    if value.numel() != 1:
        raise ValueError(f"{name} must be one number, got a tensor of {list(value.shape)}")
    return value.detach().reshape(()).to(loss)
