"""From a `Pull` on a token's scores to the gradient of its logits, as a row of E and a factor.

With p the softmax and H the entropy, and the pulls named after their scores, that gradient is

    p[v] * (loss + lse + surprise * sum(class_weight) - sum(candidates) - entropy * (log p[v] + H))
    - surprise * class_weight[v]
    - loss at the label, + each candidate's pull at its class.

The first two lines are a `mix` of E. The picks' entries come whole from their own logits, so that
where the terms cancel, as for a confident label or a student near its teacher, they do in float32.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from vp_xent.kernels.algebra import sloped
from vp_xent.kernels.interface import FACTOR, FLOOR, OFFSET, Rows, Tokens
from vp_xent.schedules.objectives import Pull, label_weights, total_class_weight
from vp_xent.schedules.scores import Scores
from vp_xent.schedules.step import Step

_LARGEST_ENTRY = 2.0**64  # in a row that keeps its scale


def rows_for(step: Step, tokens: Tokens, scores: Scores, pull: Pull) -> tuple[Rows, Tensor]:
    """What E is to become, and the factor that makes its rows the gradient of the product."""
    if all(other is None for other in pull[1:]):
        rows, factor = Rows(scores.scales), scores.scales[:, FACTOR] * pull.loss
    else:
        rows, factor = _mixed(step, tokens, scores, pull)
    return rows, chained(step, tokens, factor)


def chained(step: Step, tokens: Tokens, gradient: Tensor) -> Tensor:
    """From the logits back to the product, but for the slope, which is part of E."""
    return gradient if tokens.gain is None else gradient * tokens.gain * (step.form.squash or 1)


def _mixed(step: Step, tokens: Tokens, scores: Scores, pull: Pull) -> tuple[Rows, Tensor]:
    zeros = torch.zeros_like(scores.loss)
    unit, miss = scores.scales[:, FACTOR], -torch.expm1(-scores.loss)  # p is unit * E
    loss, lse = pull.loss + zeros, zeros if pull.lse is None else pull.lse
    ids = tokens.picks if pull.candidates is not None else tokens.labels[:, None]
    z = scores.picked[:, : ids.shape[1]]
    logprobs = scores.logprobs(z, ids, tokens)
    p, entries = logprobs.exp(), torch.zeros_like(z)

    if pull.candidates is not None:
        ids, entries = _merge_repeats(ids, F.pad(pull.candidates, (1, 0)))
        loss, lse = loss - entries[:, 0], lse - entries[:, 1:].sum(1)
        entries[:, 1:] += p[:, 1:] * loss[:, None]
    entries[:, 0] = -loss * miss
    b = c = reach = zeros  # `reach` bounds the entries that are no picks
    if pull.surprise is not None:
        weights, heaviest = label_weights(step, tokens), step.class_weight
        c, lse = zeros - pull.surprise, lse + pull.surprise * total_class_weight(step)
        entries[:, 0] += c if weights is None else c * weights
        reach = c.abs() * (1 if heaviest is None else heaviest.abs().max())
    entries += p * lse[:, None]
    a, reach = unit * (loss + lse), reach + (loss + lse).abs() * miss
    if pull.entropy is not None:
        entropy, b = scores.entropy, -unit * pull.entropy
        entries -= p * pull.entropy[:, None] * (logprobs.clamp(min=FLOOR) + entropy[:, None])
        at_offset = scores.relative(scores.scales[:, OFFSET, None])[:, 0].clamp(min=FLOOR)
        a, reach = a + b * (at_offset + entropy), reach + pull.entropy.abs() * (2 * entropy + miss)

    entries = sloped(entries, z, None if tokens.gain is None else tokens.gain[:, None], step.form)
    largest = entries.abs().amax(1)
    factor = torch.maximum(largest, reach) / 2**step.lift
    if step.probes:  # with `a` for its factor, a row needs no mending
        factor = torch.where(largest <= a.abs() * _LARGEST_ENTRY, a, factor)
    divisor = factor.masked_fill(factor == 0, 1)[:, None]
    mix = torch.stack([a.masked_fill(factor == 0, 1), b, c], 1) / divisor
    return Rows(scores.scales, mix, (ids, (entries / divisor).contiguous())), factor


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
