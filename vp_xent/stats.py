"""The result of `linear_token_stats`."""

from typing import NamedTuple

from torch import Tensor


class TokenStats(NamedTuple):
    """What was not asked for is None. An ignored token has 0 in each, and -1 for its ids."""

    logprob: Tensor
    """Of each token's label; shaped like `target`."""
    lse: Tensor
    """The log of the sum of exp(logits); shaped like `target`."""
    entropy: Tensor | None
    """In nats; shaped like `target`."""
    candidate_logprobs: Tensor | None
    """Shaped like `candidates`."""
    top_ids: Tensor | None
    """`[..., top_k]`, int64: the likeliest classes, best first. Ties go to the lower id."""
    top_logprobs: Tensor | None
    """Of `top_ids`. It has no gradient: for that, pass the ids as `candidates`."""
