"""This module replaces the cross-entropy of `megatron.core.tensor_parallel`."""

import sys

from torch import Tensor
from torch.distributed import ProcessGroup

from vp_xent import cross_entropy, options, validation
from vp_xent.compat._common import equal_shard
from vp_xent.distributed import rank_check

__all__ = ["vocab_parallel_cross_entropy"]


def vocab_parallel_cross_entropy(
    vocab_parallel_logits: Tensor,
    target: Tensor,
    label_smoothing: float = 0.0,
    tp_group: ProcessGroup | None = None,
    batch_invariant_tp_shards: int | None = None,
) -> Tensor:
    """Return each token's loss, `[S, B]`, from logits of `[S, B, V / tp]` in equal shards.

    `label_smoothing` is the share of the V - 1 other classes, on all ranks. Without `tp_group` the
    group is Megatron's tensor-parallel one if that is set up, and else this device alone.
    `batch_invariant_tp_shards` is not supported, and must be None.
    """
    logits, group = vocab_parallel_logits, _megatrons_group() if tp_group is None else tp_group
    shard = equal_shard(logits, -1, group)
    try:
        if batch_invariant_tp_shards is not None:
            raise ValueError(
                "batch_invariant_tp_shards is not supported: the loss's bits depend on the sharding"
            )
        validation.check_logits(logits, -1, shard)
        classes = logits.shape[-1] if shard is None else shard.vocab_size
        others = (classes - 1) / classes  # PyTorch's smoothing gives the label a part too
        smoothing = options.number("label_smoothing", label_smoothing, 0, others)
    except (TypeError, ValueError) as error:
        rank_check.raise_on_all_ranks(error, group, True, logits, target)
    smoothing = smoothing and smoothing / others
    return cross_entropy(logits, target, shard=shard, reduction="none", label_smoothing=smoothing)


def _megatrons_group() -> ProcessGroup | None:
    state = sys.modules.get("megatron.core.parallel_state")  # It cannot be set up unless imported.
    return None if state is None else state.get_tensor_model_parallel_group(check_initialized=False)
