"""This module replaces `verl.utils.kernel.linear_cross_entropy`."""

from typing import cast

from torch import Tensor
from torch.distributed import ProcessGroup

from vp_xent import linear_token_stats, options
from vp_xent.compat._common import equal_shard, like_tokens
from vp_xent.distributed import rank_check, tags

__all__ = ["linear_cross_entropy"]


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    temperature: float = 1.0,
    reduction: str = "none",
    dist_process_group: ProcessGroup | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the labels' log-probabilities and the entropies, both [N]. Only the first is reduced.

    With a group, `weight` is one of its equal shards, and the gradient of `hidden` is this rank's
    partial one, for the caller to sum. A sharded module's weight brings its own shard.
    """
    shard = equal_shard(weight, 0, dist_process_group)
    if shard is not None:
        shard = tags.shard_of(weight) or shard
    try:
        reduction = reduction.lower() if isinstance(reduction, str) else reduction
        options.one_of("reduction", reduction, ("none", "sum", "mean"))
    except (TypeError, ValueError) as error:
        rank_check.raise_on_all_ranks(
            error, None if shard is None else shard.group, True, weight, hidden
        )
    stats = linear_token_stats(
        hidden,
        weight,
        like_tokens(labels, hidden),
        entropy=True,
        shard=shard,
        hidden_mode="replicated" if dist_process_group is None else "partial",
        temperature=temperature,
    )
    logprobs, entropy = stats.logprob.flatten(), cast(Tensor, stats.entropy).flatten()
    if reduction != "none":
        logprobs = logprobs.sum() / (max(len(logprobs), 1) if reduction == "mean" else 1)
    return logprobs, entropy
