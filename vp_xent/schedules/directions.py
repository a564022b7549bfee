"""From a `StatGrads` on a token's scores to the gradient of its logits, as a row of E and a factor.

With p the softmax and H the entropy, and the pulls named after their scores, that gradient is

    p[v] * (loss + lse + surprise * sum(class_weight) - sum(candidates) - entropy * (log p[v] + H))
    - surprise * class_weight[v]
    - loss at the label, + each candidate's pull at its class.

The first two lines are a `mix` of E. The picks' entries come whole from their own logits, so that
where the terms cancel, as for a confident label or a student near its teacher, they do in float32.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from vp_xent.core.batch import Scoring
from vp_xent.core.forward import TokenResults
from vp_xent.core.objectives import (
    StatGrads,
    is_plain,
    label_weights,
    objective,
    total_class_weight,
)
from vp_xent.kernels.api import MIN_LOGPROB, OFFSET, ROW_SCALE, Rows, Tokens
from vp_xent.kernels.logit_math import sloped

_LARGEST_ENTRY = 2.0**64  # in a row that keeps its scale


def rows_for(
    step: Scoring,
    tokens: Tokens,
    scores: TokenResults,
    grad_outputs: Sequence[Tensor | None],
    divisor: Tensor,
) -> tuple[Rows, Tensor]:
    """What E is to become, and the factor that makes its rows the gradient of the product."""
    rows = Rows(scores.scales)
    if is_plain(step) and grad_outputs[0] is not None:
        factor = step.kernels.factors(scores.scales, grad_outputs[0], divisor)
    else:
        pull = objective(step, tokens).pull(scores, grad_outputs, divisor)
        if all(other is None for other in pull[1:]):
            factor = scores.scales[:, ROW_SCALE] * pull.loss
        else:
            rows, factor = _factored(step, scores, _gradient(step, tokens, scores, pull))
    return rows, chained(step, tokens, factor)


def chained(step: Scoring, tokens: Tokens, gradient: Tensor) -> Tensor:
    """From the logits back to the product, but for the slope, which is part of E."""
    return (
        gradient if tokens.gain is None else gradient * tokens.gain * (step.form.softcap_scale or 1)
    )


class _Gradient(NamedTuple):
    """Of each token's logits, at its true size."""

    mix: Tensor  # [n, 3]
    reach: Tensor  # [n]: a bound on what that mix gives
    ids: Tensor  # [n, picks]
    entries: Tensor  # at those ids


def _gradient(step: Scoring, tokens: Tokens, scores: TokenResults, pull: StatGrads) -> _Gradient:
    zeros = torch.zeros_like(scores.loss)
    unit, miss = scores.scales[:, ROW_SCALE], -torch.expm1(-scores.loss)  # p is unit * E
    ids = tokens.labels[:, None] if pull.candidates is None else tokens.picks
    z = scores.picked[:, : ids.shape[1]]
    logprobs = scores.logprobs(z, ids, tokens)
    p = logprobs.exp()

    # The loss is the lse less the label's logit, and a candidate's log-probability is its logit
    # less the lse. A candidate that is the label joins the loss, whose entry there is exact.
    on_picks = torch.zeros_like(z)
    if pull.candidates is not None:
        ids, on_picks = _merge_repeats(ids, F.pad(pull.candidates, (1, 0)))
    on_loss, on_lse = pull.loss - on_picks[:, 0], -on_picks[:, 1:].sum(1)
    if pull.lse is not None:
        on_lse += pull.lse
    if pull.surprise is not None:
        on_lse += pull.surprise * total_class_weight(step)
    entries = on_picks.addcmul_(p, on_loss[:, None])
    entries[:, 0] = -on_loss * miss
    entries.addcmul_(p, on_lse[:, None])
    a, b, c, reach = unit * (on_loss + on_lse), zeros, zeros, miss * (on_loss + on_lse).abs()

    if pull.surprise is not None:
        c, weights = zeros - pull.surprise, label_weights(step, tokens)
        entries[:, 0] += c if weights is None else c * weights
        reach += c.abs() * (1 if step.class_weight is None else step.class_weight.max())
    if pull.entropy is not None:
        entropy, b = scores.entropy, -unit * pull.entropy
        at_offset = scores.relative(scores.scales[:, OFFSET, None])[:, 0]  # log p there
        a += b * (at_offset.clamp(min=MIN_LOGPROB) + entropy)
        entries -= p * pull.entropy[:, None] * (logprobs.clamp(min=MIN_LOGPROB) + entropy[:, None])
        reach += pull.entropy.abs() * (2 * entropy + miss)

    gain = None if tokens.gain is None else tokens.gain[:, None]
    return _Gradient(torch.stack([a, b, c], 1), reach, ids, sloped(entries, z, gain, step.form))


def _factored(step: Scoring, scores: TokenResults, gradient: _Gradient) -> tuple[Rows, Tensor]:
    """Take out of each row a factor that leaves it within the range of E's dtype."""
    mix, reach, ids, entries = gradient
    largest, a = entries.abs().amax(1), mix[:, 0]
    factor = torch.maximum(largest, reach) / 2**step.lift
    if step.probes:  # with `a` for its factor, a row needs no mending
        factor = torch.where(largest <= a.abs() * _LARGEST_ENTRY, a, factor)
    a.masked_fill_(factor == 0, 1)  # nor does one that counts for nothing
    divisor = factor.masked_fill(factor == 0, 1)[:, None]
    return Rows(scores.scales, mix / divisor, (ids, (entries / divisor).contiguous())), factor


def _merge_repeats(ids: Tensor, pulls: Tensor) -> tuple[Tensor, Tensor]:
    """In each row, give an id's first place the sum of its pulls, and its others -1 and 0."""
    ids, order = ids.sort(dim=1, stable=True)
    pulls, distance = pulls.gather(1, order), 1
    while distance < ids.shape[1]:  # a scan by doubling: unlike scatter_add, in a fixed order
        same = ids[:, :-distance] == ids[:, distance:]
        pulls[:, :-distance] += torch.where(same, pulls[:, distance:], 0)
        distance *= 2
    repeat = F.pad(ids[:, 1:] == ids[:, :-1], (1, 0))
    ids, pulls = ids.masked_fill(repeat, -1), pulls.masked_fill(repeat, 0)
    return ids.scatter(1, order, ids), pulls.scatter(1, order, pulls)
