"""The arithmetic on whole tokens: from the softmax's statistics to results, and back to `dlogits`.

Let p be a token's softmax, S its entropy, and g the gradients of its statistics (`StatGrads`). The
gradient of its logits is then

    p[v] * (g.loss + g.lse + g.smoothing * sum(class_weight) - sum(g.candidates))
    - p[v] * g.entropy * (log p[v] + S) - g.smoothing * class_weight[v]
    - g.loss at the target, + each of g.candidates at its class.

The first two lines are the `abc` of `DlogitsCoefs`. The picked ids' entries are computed whole from
their own logits. Where the terms cancel, as for a confident target, they then do so in float32.
"""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from vp_xent.config import TOKEN_LOSS
from vp_xent.core import forward, token_function
from vp_xent.core.batch import Batch
from vp_xent.core.forward import SoftmaxStats
from vp_xent.core.head import Head
from vp_xent.distributed.rank_check import Header
from vp_xent.kernels import api
from vp_xent.kernels.api import (
    MIN_LOGPROB,
    ROW_SCALE,
    DlogitsCoefs,
    StoredLogits,
    Tokens,
    VocabBlock,
    cut,
)
from vp_xent.kernels.logit_math import softcap_grad

# Where a bound is needed before any log-sum-exp is known, none is taken to be larger than this.
# At four times that, a float16 dW with a z-loss overflows, which shows.
_MAX_LSE = 2.0**16
_MAX_ID_GRAD = 2.0**64  # relative to `a`, in a row that is not rescaled
# The entropy's gradient may be taken from log(exp_logits) if that adds a relative error of at most
# half a rounding to a batch's gradient.
_MAX_LOG_ERROR = 0.5


class Results(NamedTuple):
    """Holds a call's results, or their gradients.

    `loss` is 0-d or like `target`. `TokenStats` and `DistillationLoss` give the other shapes.
    """

    loss: Tensor | None = None
    logprob: Tensor | None = None
    lse: Tensor | None = None
    entropy: Tensor | None = None
    candidate_logprobs: Tensor | None = None
    top_ids: Tensor | None = None
    top_logprobs: Tensor | None = None
    is_top1: Tensor | None = None
    mean_logit: Tensor | None = None
    log_sum_sq_prob: Tensor | None = None
    divergence: Tensor | None = None
    cross_entropy: Tensor | None = None


class StatGrads(NamedTuple):
    """Holds the gradient of each of a row's statistics: [n], or one number for all rows."""

    loss: Tensor  # of the plain cross-entropy
    lse: Tensor | None = None
    entropy: Tensor | None = None
    smoothing: Tensor | None = None  # of `SoftmaxStats.smoothing_loss`
    candidates: Tensor | None = None  # [n, K], of their log-probabilities


class Objective(ABC):
    """Says what a call computes from each token's softmax. A schedule takes it as a value."""

    is_plain = False
    """Whether the result is just the sum of the cross-entropies over the divisor."""

    def __init__(self, batch: Batch) -> None:
        self.batch, self.config = batch, batch.config

    @abstractmethod
    def divisor(self) -> Tensor:
        """Return the 0-d tensor that divides all results and gradients. NaN there spoils them."""

    def allocate_stats(self) -> SoftmaxStats:
        return SoftmaxStats.allocate(self.batch)

    def forward_chunk(
        self, head: Head, tokens: Tokens, header: Header, out: Tensor, stats: SoftmaxStats
    ) -> tuple[Tokens, StoredLogits | None]:
        """Run `core.forward.forward_chunk`. Only distillation, with two heads, has another."""
        return forward.forward_chunk(head, tokens, header, out, stats)

    def recompute_dlogits(
        self,
        head: Head,
        tokens: Tokens,
        stats: SoftmaxStats,
        coefs: DlogitsCoefs,
        x: Tensor,
        block: VocabBlock,
        out: Tensor,
    ) -> None:
        """Write to `out`, [n, V], the `dlogits` of a block that was not saved. `x` is [n, H]."""
        self.batch.backend.recompute_dlogits(x, block, tokens, coefs, out)
        self.batch.backend.fix_dlogits(out, block, tokens, coefs)

    def after_forward(self, tokens: Tokens, stats: SoftmaxStats, waited: bool) -> None:
        """See a chunk's `stats`. Unless the host has `waited`, it may hold ignored rows."""
        return

    @abstractmethod
    def results(self, stats: SoftmaxStats, divisor: Tensor) -> Results:
        """Return the call's results from the `stats` of all its tokens."""

    @abstractmethod
    def stat_grads(
        self, tokens: Tokens, stats: SoftmaxStats, grads: Results, divisor: Tensor
    ) -> StatGrads:
        """Return the gradients of a chunk's `stats`, given those of the whole call's results."""

    def row_scale_bound(self, divisor: Tensor) -> Tensor | None:
        """Bound each row's gradient, [N], before forward has run, if that can be done."""
        return None

    def dlogits(
        self,
        tokens: Tokens,
        stats: SoftmaxStats,
        grads: Results,
        divisor: Tensor,
        head: Head | None = None,
    ) -> tuple[DlogitsCoefs, Tensor]:
        """Return what a chunk's `dlogits` are to be, and their `row_scale`, [n].

        `head` says how the exponentials are stored. It is None for logits that already exist.
        """
        coefs = DlogitsCoefs(stats.row_stats)
        if self.is_plain and grads.loss is not None:
            row_scale = self.batch.backend.row_scales(stats.row_stats, grads.loss, divisor)
        else:
            g = self.stat_grads(tokens, stats, grads, divisor)
            if g.lse is g.entropy is g.smoothing is g.candidates is None:
                row_scale = stats.row_stats[:, ROW_SCALE] * g.loss
            else:
                coefs, row_scale = _general_dlogits(self.batch, head, tokens, stats, g)
        return coefs, self._chain(tokens, row_scale)

    def _chain(self, tokens: Tokens, grad: Tensor) -> Tensor:
        """Go from the logits back to the GEMM's result. `dlogits` hold the softcap's slope."""
        if tokens.logit_scale is None:
            return grad
        return grad * tokens.logit_scale * (self.batch.epilogue.softcap_scale or 1)

    def _grad_of(self, grad: Tensor | None, tokens: Tokens) -> Tensor:
        if grad is None:
            return self.batch.empty().zero_()
        return self.batch.compact(grad, tokens) if grad.dim() else grad

    def _zero_ignored(self, values: Tensor) -> Tensor:
        """Select zeros for the ignored rows, whose own values may be NaN."""
        ignored = self.batch.tokens.labels < 0
        return values.masked_fill(ignored if values.dim() == 1 else ignored[:, None], 0)


class Loss(Objective):
    """Computes the cross-entropy with its weights, label smoothing `s` and z-loss.

    loss = token_weight * ((1 - s) * class_weight * ce + s / vocab_size * smoothing + z_loss * lse²)
    """

    def __init__(self, batch: Batch) -> None:
        super().__init__(batch)
        config = batch.config
        given, self._token_weight, self._label_weight = batch.targets.token_weight, None, None
        if given is not None:
            self._token_weight = batch.compact(given.to(batch.acc_dtype), batch.tokens)
        if batch.class_weight is not None:
            self._label_weight = _label_weights(batch, batch.tokens)
        self._on_label = 1 - config.label_smoothing if config.label_smoothing else None
        self._on_all = config.label_smoothing / config.vocab_size
        self._is_weighted = given is not None or batch.class_weight is not None
        self.is_plain = not (
            self._is_weighted or config.has_extra_stats or config.reduction == "none"
        )

    def divisor(self) -> Tensor:
        batch, tokens = self.batch, self.batch.tokens
        if self.config.reduction not in ("mean", TOKEN_LOSS):
            return batch.empty().fill_(1)
        if batch.targets.normalizer is not None:
            divisor = batch.targets.normalizer.to(batch.acc_dtype)
        elif not self._is_weighted and tokens.mean_divisor is not None:
            return tokens.mean_divisor.to(batch.acc_dtype)
        else:
            weights = None if self._token_weight is None else self._token_weight.abs()
            weights = _times(tokens.labels >= 0, weights, self._label_weight)
            divisor = self._zero_ignored(weights).sum()
        return torch.where(divisor == 0, torch.inf, divisor)  # which gives a zero loss and gradient

    def results(self, stats: SoftmaxStats, divisor: Tensor) -> Results:
        if self.is_plain:
            return Results(loss=self.batch.backend.sum_losses(stats.row_stats, divisor))
        losses = cross_entropy = stats.loss
        losses = _times(losses, self._label_weight, self._on_label)
        if self._on_all:
            losses = losses + self._on_all * stats.smoothing_loss(_total_class_weight(self.batch))
        if self.config.z_loss:
            losses = losses + self.config.z_loss * stats.column(api.LSE).square()
        losses = _times(losses, self._token_weight)
        if losses is not cross_entropy:
            losses = self._zero_ignored(losses)
        if self.config.reduction == "none":
            return Results(loss=self.batch.uncompact(losses / divisor))
        return Results(loss=losses.sum() / divisor)

    def stat_grads(
        self, tokens: Tokens, stats: SoftmaxStats, grads: Results, divisor: Tensor
    ) -> StatGrads:
        grad, z_loss = self._grad_of(grads.loss, tokens) / divisor, self.config.z_loss
        grad = _times(grad, cut(self._token_weight, tokens.rows))
        return StatGrads(
            loss=_times(grad, cut(self._label_weight, tokens.rows), self._on_label),
            lse=2 * z_loss * grad * stats.column(api.LSE) if z_loss else None,
            smoothing=self._on_all * grad if self._on_all else None,
        )

    def row_scale_bound(self, divisor: Tensor) -> Tensor | None:
        grad = _times(1 / divisor, self._token_weight)
        others = 2 * (
            self._on_all * _total_class_weight(self.batch) + self.config.z_loss * _MAX_LSE
        )
        bound = _times(grad, self._label_weight).abs() + grad.abs() * others
        return self._chain(self.batch.tokens, bound)


class Stats(Objective):
    """Computes the fields of `TokenStats` that were asked for."""

    def divisor(self) -> Tensor:
        return self.batch.empty().fill_(1)

    def results(self, stats: SoftmaxStats, divisor: Tensor) -> Results:
        batch, tokens = self.batch, self.batch.tokens
        ignored = tokens.labels[:, None] < 0

        def placed(values: Tensor) -> Tensor:
            return batch.uncompact(values.masked_fill(ignored, 0).div_(divisor))

        fields = self._scalar_fields(placed(stats.column(slice(0, api.MAX))))
        fields |= {name: placed(each) for name, each in self._logprob_fields(tokens, stats).items()}
        if stats.top_ids is not None:  # The divisor is NaN after a fault, and an id cannot be.
            fields["top_ids"] = batch.uncompact(
                stats.top_ids.masked_fill(ignored | (divisor != 1), -1)
            )
        return Results(**fields)

    def stat_grads(
        self, tokens: Tokens, stats: SoftmaxStats, grads: Results, divisor: Tensor
    ) -> StatGrads:
        def of_chunk(grad: Tensor | None) -> Tensor | None:
            return None if grad is None else self.batch.compact(grad, tokens) / divisor

        return StatGrads(
            loss=-self._grad_of(grads.logprob, tokens) / divisor,
            lse=of_chunk(grads.lse),
            entropy=of_chunk(grads.entropy),
            candidates=of_chunk(grads.candidate_logprobs),
        )

    def _scalar_fields(self, table: Tensor) -> dict[str, Tensor]:
        """Copy the fields with one value for each token out of `extra_stats`, [..., columns]."""
        config, copy = self.config, torch.select_copy
        fields = {"logprob": copy(table, -1, api.LOGPROB), "lse": copy(table, -1, api.LSE)}
        if config.entropy:
            fields["entropy"] = copy(table, -1, api.ENTROPY)
        if config.is_top1:
            fields["is_top1"] = table[..., api.IS_TOP1] == 1
        if config.mean_logit:
            fields["mean_logit"] = table[..., api.TOTAL_LOGIT_SUM] / config.vocab_size
        if config.log_sum_sq_prob:
            fields["log_sum_sq_prob"] = copy(table, -1, api.LOG_SUM_SQ_PROB)
        return fields

    def _logprob_fields(self, tokens: Tokens, stats: SoftmaxStats) -> dict[str, Tensor]:
        """Return the log-probabilities of the candidates and of the top k, by compacted row."""
        fields = {}
        if tokens.picked_ids is not None:
            fields["candidate_logprobs"] = stats.picked_logprobs(tokens)[:, 1:]
        if stats.top_logits is not None and stats.top_ids is not None:
            # The target's log-probability is rounded differently, but must not be out of order.
            logprobs = stats.logprobs(stats.top_logits, stats.top_ids, tokens)
            fields["top_logprobs"] = logprobs.cummin(1).values
        return fields


class TokenLoss(Stats):
    """Computes the mean of the caller's function of each token's statistics, and those too."""

    def divisor(self) -> Tensor:
        return Loss(self.batch).divisor()

    def after_forward(self, tokens: Tokens, stats: SoftmaxStats, waited: bool) -> None:
        fields = self.fields_by_row(tokens, stats)
        token_function.find(self.config).run(self.batch, tokens, fields, waited)

    def fields_by_row(self, tokens: Tokens, stats: SoftmaxStats) -> dict[str, Tensor]:
        fields = self._scalar_fields(stats.column(slice(None))) | self._logprob_fields(
            tokens, stats
        )
        return fields if stats.top_ids is None else fields | {"top_ids": stats.top_ids}

    def results(self, stats: SoftmaxStats, divisor: Tensor) -> Results:
        losses = token_function.find(self.config).losses
        total = self.batch.empty().zero_() if losses is None else losses.sum()
        one_or_nan = divisor.clamp(1, 1)  # The statistics are not divided, but a fault spoils them.
        return super().results(stats, one_or_nan)._replace(loss=total / divisor)

    def stat_grads(
        self, tokens: Tokens, stats: SoftmaxStats, grads: Results, divisor: Tensor
    ) -> StatGrads:
        scale = self._grad_of(grads.loss, tokens) / divisor
        function = token_function.find(self.config)
        g = {name: scale * cut(each, tokens.rows) for name, each in function.grads.items()}
        return StatGrads(
            loss=-g.get("logprob", 0 * scale),
            lse=g.get("lse"),
            entropy=g.get("entropy"),
            candidates=g.get("candidate_logprobs"),
        )


def _general_dlogits(
    batch: Batch, head: Head | None, tokens: Tokens, stats: SoftmaxStats, g: StatGrads
) -> tuple[DlogitsCoefs, Tensor]:
    """Apply the formula at the top of this file, and split it into `dlogits` and `row_scale`.

    The gradient is first written as `exp_logits * (a + b * (z - center)) + c * class_weight`, with
    `id_grads` at the picked ids. Each row is then divided by its `row_scale`.
    """
    zeros = torch.zeros_like(stats.loss)
    to_p, miss = stats.row_stats[:, ROW_SCALE], -torch.expm1(-stats.loss)  # p = to_p * exp_logits
    ids = tokens.labels[:, None] if g.candidates is None else tokens.ids
    z = stats.picked_logits[:, : ids.shape[1]]
    logprobs = stats.picked_logprobs(tokens)[:, : ids.shape[1]]
    p = logprobs.exp()

    # loss = lse - z[target], and a candidate's log-probability is z[candidate] - lse. A candidate
    # that is the target joins the loss, whose entry there is exact.
    g_ids = torch.zeros_like(z)
    if g.candidates is not None:
        ids, g_ids = _merge_repeated_ids(ids, F.pad(g.candidates, (1, 0)).masked_fill_(ids < 0, 0))
    g_loss, g_lse = g.loss - g_ids[:, 0], -g_ids[:, 1:].sum(1)
    if g.lse is not None:
        g_lse += g.lse
    if g.smoothing is not None:
        g_lse += g.smoothing * _total_class_weight(batch)
    id_grads = g_ids.addcmul_(p, g_loss[:, None])
    id_grads[:, 0] = -g_loss * miss
    id_grads.addcmul_(p, g_lse[:, None])
    a, b, c = to_p * (g_loss + g_lse), zeros, zeros
    bound = miss * (g_loss + g_lse).abs()  # on the entries of all other classes

    center = needs_logits = None
    if g.smoothing is not None:
        c, is_uniform = zeros - g.smoothing, batch.class_weight is None
        id_grads[:, 0] += c if is_uniform else c * _label_weights(batch, tokens)
        bound += c.abs() * (1 if batch.class_weight is None else batch.class_weight.max())
    if g.entropy is not None:  # log p = (z - center) - LOG_SUM
        entropy, center = stats.column(api.ENTROPY), stats.column(api.MAX).clone()
        b = -to_p * g.entropy
        a += b * (entropy - stats.column(api.LOG_SUM))
        id_grads -= p * g.entropy[:, None] * (logprobs.clamp(min=MIN_LOGPROB) + entropy[:, None])
        bound += g.entropy.abs() * (2 * entropy + miss)
        if not batch.epilogue.stores_shifted:
            needs_logits = _needs_logits(batch, tokens, g.entropy * miss, id_grads[:, 0])
    logit_scale = None if tokens.logit_scale is None else tokens.logit_scale[:, None]
    id_grads = softcap_grad(id_grads, z, logit_scale, batch.epilogue)

    # Take a scale out of each row that leaves it within the range of its dtype. `fix_dlogits` skips
    # a row with a = 1 and b = 0, so `a` itself is the best scale, and a row of zeros gets a = 1.
    largest = id_grads.abs().amax(1)
    row_scale = torch.maximum(largest, bound) / 2 ** (0 if head is None else head.fp16_shift)
    if head is not None and head.uses_max_estimate:
        row_scale = torch.where((b == 0) & (largest <= a.abs() * _MAX_ID_GRAD), a, row_scale)
    is_zero = row_scale == 0
    nonzero_scale = row_scale.masked_fill(is_zero, 1)[:, None]
    abc = torch.stack([a.masked_fill(is_zero, 1), b, c], 1) / nonzero_scale
    id_grads = (id_grads / nonzero_scale).contiguous()
    return DlogitsCoefs(stats.row_stats, abc, ids, id_grads, center, needs_logits), row_scale


def _needs_logits(batch: Batch, tokens: Tokens, errors: Tensor, target_grads: Tensor) -> Tensor:
    """Say, on the device, whether an entropy's gradient needs better logits than log(exp_logits).

    That log is off by one rounding. So row i of the gradient is off by at most `errors[i]`
    roundings in the 2-norm, while its own 2-norm is at least `abs(target_grads[i])`. Under a
    softcap the stored values include the slope of the tanh, so their log is of no use at all.
    """
    rows = torch.stack([errors, target_grads]).double().masked_fill_(tokens.labels < 0, 0)
    error, gradient = rows.square_().sum(1).sqrt_().unbind()
    return ~(error <= gradient * (_MAX_LOG_ERROR if batch.config.softcap is None else 0))


def _merge_repeated_ids(ids: Tensor, grads: Tensor) -> tuple[Tensor, Tensor]:
    """In each row, give an id's first place the sum of its `grads`, and its others -1 and 0."""
    ids, order = ids.sort(dim=1, stable=True)
    grads, distance = grads.gather(1, order), 1
    while distance < ids.shape[1]:  # Unlike scatter_add, a scan by doubling adds in a fixed order.
        same = ids[:, :-distance] == ids[:, distance:]
        grads[:, :-distance] += torch.where(same, grads[:, distance:], 0)
        distance *= 2
    repeat = F.pad(ids[:, 1:] == ids[:, :-1], (1, 0))
    ids, grads = ids.masked_fill(repeat, -1), grads.masked_fill(repeat, 0)
    return ids.scatter(1, order, ids), grads.scatter(1, order, grads)


def _total_class_weight(batch: Batch) -> Tensor | float:
    return batch.config.vocab_size if batch.class_weight is None else batch.class_weight.sum()


def _label_weights(batch: Batch, tokens: Tokens) -> Tensor:
    assert batch.class_weight is not None
    return batch.class_weight[tokens.labels.clamp(0, batch.config.vocab_size - 1)]


def _times(values: Tensor, *factors: Tensor | float | None) -> Tensor:
    for factor in factors:
        values = values if factor is None else values * factor
    return values
