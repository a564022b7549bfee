"""This module replaces verl's `linear_cross_entropy` and `FusedLinearForPPO`."""

from typing import Any, cast

from torch import Tensor, nn
from torch.distributed import ProcessGroup

from vp_xent import linear_token_stats, options
from vp_xent.compat._common import equal_shard, like_tokens
from vp_xent.distributed import rank_check, tags

__all__ = ["FusedLinearForPPO", "linear_cross_entropy"]


class FusedLinearForPPO(nn.Module):
    """Returns log-probabilities and entropies. `chunk_size` and `impl_backend` change nothing."""

    def __init__(self, chunk_size: int = 512, impl_backend: str = "torch") -> None:
        super().__init__()
        self.chunk_size = chunk_size
        self.impl_backend = options.one_of("impl_backend", impl_backend, ("torch", "liger"))

    def forward(
        self,
        hidden_states: Tensor,
        vocab_weights: Tensor,
        input_ids: Tensor,
        temperature: float = 1.0,
    ) -> tuple[Tensor, Tensor]:
        """Take [..., H], [V, H] and the labels, [...]. Both results are shaped like the labels."""
        inputs = hidden_states, vocab_weights, input_ids
        stats = linear_token_stats(*inputs, entropy=True, temperature=temperature, **self._options)
        return stats.logprob, cast(Tensor, stats.entropy)

    @property
    def _options(self) -> dict[str, Any]:
        return {}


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
    return logprobs_and_entropy(hidden, weight, labels, temperature, reduction, dist_process_group)


def logprobs_and_entropy(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    temperature: float,
    reduction: str,
    dist_process_group: ProcessGroup | None,
    **others: Any,
) -> tuple[Tensor, Tensor]:
    """Do the work of `linear_cross_entropy`, with further options of `linear_token_stats`."""
    shard = equal_shard(weight, 0, dist_process_group)
    if shard is not None:
        shard = tags.shard_of(weight) or shard
    try:
        reduction = reduction.lower() if isinstance(reduction, str) else reduction
        options.one_of("reduction", reduction, ("none", "sum", "mean"))
    except (TypeError, ValueError) as error:
        group, host_sync = None if shard is None else shard.group, others.get("host_sync")
        rank_check.raise_on_all_ranks(error, group, host_sync, weight, hidden)
    stats = linear_token_stats(
        hidden,
        weight,
        like_tokens(labels, hidden),
        entropy=True,
        shard=shard,
        hidden_mode="replicated" if dist_process_group is None else "partial",
        temperature=temperature,
        **others,
    )
    logprobs, entropy = stats.logprob.flatten(), cast(Tensor, stats.entropy).flatten()
    if reduction != "none":
        logprobs = logprobs.sum() / (max(len(logprobs), 1) if reduction == "mean" else 1)
    return logprobs, entropy
