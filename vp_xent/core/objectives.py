"""The arithmetic on whole tokens: from `TokenResults` to a call's results, and back to a `StatGrads`."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from vp_xent.config import STATS
from vp_xent.core.batch import Scoring
from vp_xent.core.forward import TokenResults
from vp_xent.kernels.api import Tokens

# No log-sum-exp is taken to be larger, where a bound is needed before any is known. Four times
# beyond it, a streamed float16 dW with a z-loss overflows, which shows.
_LARGEST_LSE = 2.0**16


class StatGrads(NamedTuple):
    """The upstream gradient of each of a slot's scores: [n], or one number for all."""

    loss: Tensor
    lse: Tensor | None = None
    entropy: Tensor | None = None
    surprise: Tensor | None = None
    candidates: Tensor | None = None  # [n, K]


def objective(step: Scoring, tokens: Tokens) -> "Loss | Stats":
    return Stats(step, tokens) if step.call.reduction == STATS else Loss(step, tokens)


def is_plain(step: Scoring) -> bool:
    """Whether the result is the sum of the cross-entropies as they are, over the divisor."""
    call, targets = step.call, step.targets
    weighted = targets.token_weight is not None or targets.class_weight is not None
    return not (call.detailed or weighted or call.reduction == "none")


def total_class_weight(step: Scoring) -> Tensor | float:
    return step.call.vocab_size if step.class_weight is None else step.class_weight.sum()


def label_weights(step: Scoring, tokens: Tokens) -> Tensor | None:
    if step.class_weight is None:
        return None
    return step.class_weight[tokens.labels.clamp(0, step.call.vocab_size - 1)]


class Loss:
    """token_weight * ((1 - s) * class_weight[label] * loss + s / V * surprise + z * lse**2)"""

    def __init__(self, step: Scoring, tokens: Tokens) -> None:
        self._step, self._tokens, call = step, tokens, step.call
        given = step.targets.token_weight
        self._token_weight = None if given is None else step.by_slot(given.to(step.wide), tokens)
        self._label_weight = label_weights(step, tokens)
        self._on_label = 1 - call.label_smoothing if call.label_smoothing else None
        self._spread, self._z_loss = call.label_smoothing / call.vocab_size, call.z_loss

    def divisor(self) -> Tensor:
        """Infinite in the place of 0, which gives a zero result and zero gradients."""
        step, normalizer = self._step, self._step.targets.normalizer
        if step.call.reduction != "mean":
            return step.empty().fill_(1)
        weights = None if self._token_weight is None else self._token_weight.abs()
        count = self._tokens.at_least_one
        if normalizer is not None:
            divisor = normalizer.to(step.wide)
        elif weights is None and self._label_weight is None and count is not None:
            return count.to(step.wide)
        else:
            divisor = _times(self._tokens.labels >= 0, weights, self._label_weight)
            divisor = _or_blank(divisor, self._tokens).sum()
        return torch.where(divisor == 0, torch.inf, divisor)

    def results(self, scores: TokenResults, divisor: Tensor) -> list[Tensor]:
        if is_plain(self._step):
            return [self._step.kernels.total(scores.scales, divisor)]
        losses = bare = scores.loss
        losses = _times(losses, self._label_weight, self._on_label)
        if self._spread:
            losses = losses + self._spread * scores.surprise(total_class_weight(self._step))
        if self._z_loss:
            losses = losses + self._z_loss * scores.lse.square()
        losses = _times(losses, self._token_weight)
        if losses is not bare:
            losses = _or_blank(losses, self._tokens)
        if self._step.call.reduction == "none":
            return [_by_position(self._step, losses / divisor, self._tokens)]
        return [losses.sum() / divisor]

    def pull(
        self, scores: TokenResults, grad_outputs: Sequence[Tensor | None], divisor: Tensor
    ) -> StatGrads:
        each = _times(
            _upstream(self._step, grad_outputs[0], self._tokens) / divisor, self._token_weight
        )
        return StatGrads(
            loss=_times(each, self._label_weight, self._on_label),
            lse=2 * self._z_loss * each * scores.lse if self._z_loss else None,
            surprise=self._spread * each if self._spread else None,
        )

    def bound(self, divisor: Tensor) -> Tensor:
        """On the gradient of each slot's logits, for an upstream of 1 and before any is known."""
        step, each = self._step, _times(1 / divisor, self._token_weight)
        others = 2 * (self._spread * total_class_weight(step) + self._z_loss * _LARGEST_LSE)
        return _times(each, self._label_weight).abs() + each.abs() * others


class Stats:
    """The fields of `TokenStats` that were asked for, in their order."""

    def __init__(self, step: Scoring, tokens: Tokens) -> None:
        self._step, self._tokens = step, tokens

    def divisor(self) -> Tensor:
        return self._step.empty().fill_(1)

    def results(self, scores: TokenResults, divisor: Tensor) -> list[Tensor]:
        step, tokens = self._step, self._tokens

        def placed(values: Tensor) -> Tensor:
            return _by_position(step, _or_blank(values, tokens) / divisor, tokens)

        results = [placed(-scores.loss), placed(scores.lse)]
        if step.call.entropy:
            results.append(placed(scores.entropy))
        if tokens.named is not None:
            results.append(placed(scores.logprobs(scores.picked, tokens.named, tokens)[:, 1:]))
        if scores.top_logits is not None and scores.top_ids is not None:
            ids = torch.where((tokens.labels >= 0)[:, None] & (divisor == 1), scores.top_ids, -1)
            logprobs = scores.logprobs(scores.top_logits, ids, tokens)
            # The label's has a rounding of its own, which must not put it out of order.
            results += [_by_position(step, ids, tokens), placed(logprobs.cummin(1).values)]
        return results

    def pull(
        self, scores: TokenResults, grad_outputs: Sequence[Tensor | None], divisor: Tensor
    ) -> StatGrads:
        step, tokens = self._step, self._tokens
        each = [
            None if up is None else step.by_slot(up, tokens) / divisor for up in grad_outputs[1:]
        ]
        return StatGrads(
            loss=-_upstream(step, grad_outputs[0], tokens) / divisor,
            lse=each[0],
            entropy=each[1] if step.call.entropy else None,
            candidates=None if tokens.named is None else each[1 + step.call.entropy],
        )


def _upstream(step: Scoring, grad_output: Tensor | None, tokens: Tokens) -> Tensor:
    if grad_output is None:
        return step.empty().zero_()
    return step.by_slot(grad_output, tokens) if grad_output.dim() else grad_output


def _times(values: Tensor, *factors: Tensor | float | None) -> Tensor:
    for factor in factors:
        values = values if factor is None else values * factor
    return values


def _or_blank(values: Tensor, tokens: Tokens) -> Tensor:
    """Zeros for the blank slots, by selection: theirs may be NaN."""
    blank = tokens.labels < 0
    return values.masked_fill(blank if values.dim() == 1 else blank[:, None], 0)


def _by_position(step: Scoring, values: Tensor, tokens: Tokens) -> Tensor:
    """The inverse of `Scoring.by_slot`."""
    placed = values.new_empty(step.targets.target.shape + values.shape[1:])
    placed.view(values.shape).index_copy_(0, tokens.positions, values)
    return placed
