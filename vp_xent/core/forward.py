"""What forward learns of each slot, once the ranks have pooled their shares."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from vp_xent.core import topk
from vp_xent.core.batch import Scoring
from vp_xent.distributed import collectives
from vp_xent.kernels.api import (
    AUX_SUM,
    GATHERED,
    LOSS,
    NUM_ROW_STATS,
    ROW_MAX,
    SUM_EXP,
    Tokens,
    TopK,
    cut,
)
from vp_xent.kernels.logit_math import add_up, add_up_moments

# Columns of `details`, which goes on with the picks' logits, as `partial_stats` does. The log-sum-exp is
# PEAK + EXCESS; kept apart, they take no rounding from the size of the logits.
_PEAK, _EXCESS, _MOMENT = range(GATHERED)


class TokenResults(NamedTuple):
    """By slot. A blank slot's loss is 0, and the rest may be anything."""

    scales: Tensor
    details: Tensor | None = None  # of a `detailed` call
    top_logits: Tensor | None = None
    top_ids: Tensor | None = None

    @classmethod
    def allocate(cls, step: Scoring, tokens: Tokens) -> "TokenResults":
        n, top_k = step.tokens, step.form.top_k
        return cls(
            step.empty(n, NUM_ROW_STATS),
            step.empty(n, GATHERED + tokens.picks.shape[1]) if step.call.detailed else None,
            step.empty(n, top_k) if top_k else None,
            step.empty(n, top_k, dtype=torch.int64) if top_k else None,
        )

    def blank_from(self, slot: int) -> None:
        """For the slots that no chunk has filled."""
        if slot < self.scales.shape[0]:
            self.scales[slot:].zero_()

    def part(self, span: slice) -> "TokenResults":
        if (scales := cut(self.scales, span)) is self.scales:
            return self
        return TokenResults(scales, *(cut(field, span) for field in self[1:]))

    @property
    def loss(self) -> Tensor:
        return self.scales[:, LOSS]

    @property
    def lse(self) -> Tensor:
        return self._column(_PEAK) + self._column(_EXCESS)

    @property
    def entropy(self) -> Tensor:
        return (self._column(_EXCESS) - self._column(_MOMENT)).clamp_(min=0)

    @property
    def picked(self) -> Tensor:
        """The picks' logits, [n, picks]."""
        return self._column(slice(GATHERED, None))

    def surprise(self, total_weight: Tensor | float) -> Tensor:
        """Minus the sum over all classes of class_weight * logprob."""
        above_peak = self._column(_MOMENT) - total_weight * self._column(_PEAK)
        return total_weight * self._column(_EXCESS) - above_peak

    def relative(self, logits: Tensor) -> Tensor:
        """`logits - lse`, for [n, k] of them."""
        return (logits - self._column(_PEAK)[:, None]).sub_(self._column(_EXCESS)[:, None])

    def logprobs(self, logits: Tensor, ids: Tensor, tokens: Tokens) -> Tensor:
        """Of the classes `ids`, [n, k]. The label's is as accurate as the loss."""
        others = self.relative(logits).clamp_(max=0)
        return torch.where(ids == tokens.labels[:, None], -self.loss[:, None], others)

    def _column(self, index: int | slice) -> Tensor:
        if self.details is None:
            raise RuntimeError("only a detailed call keeps more than the loss")
        return self.details[:, index]


def pool(
    step: Scoring,
    tokens: Tokens,
    partial_stats: Tensor,
    leaders: TopK | None,
    reference: Tensor | None,
    out: TokenResults,
) -> None:
    """Fill `out` from this rank's findings and the others'. Sends one all-gather."""
    columns = partial_stats.shape[1]
    if leaders is not None:
        partial_stats = torch.cat([partial_stats, topk.packed(leaders, tokens.size)], 1)
    partial_stats = collectives.all_gather(partial_stats, step.group)
    step.kernels.finalize_lse(partial_stats, tokens, step.form, reference, step.lift, out.scales)
    if out.details is not None:
        _detail(step, partial_stats[..., :columns], out.loss, out.details)
    if out.top_logits is not None and out.top_ids is not None:
        best = topk.best(topk.unpacked(partial_stats[..., columns:]), step.scratch)
        out.top_logits[:], out.top_ids[:] = topk.logits_of(best)[0], best.ids[0]


def _detail(step: Scoring, partial_stats: Tensor, loss: Tensor, details: Tensor) -> None:
    details[:, GATHERED:] = partial_stats[..., GATHERED:].sum(0)
    # The label joins the ranks' sums as one more, of a single term.
    tops = torch.cat([partial_stats[..., ROW_MAX], details[None, :, GATHERED]])
    totals = F.pad(partial_stats[..., SUM_EXP], (0, 0, 0, 1), value=1)
    peak, total = add_up(tops, totals)
    details[:, _PEAK] = peak
    details[:, _EXCESS] = torch.where(tops[-1] == peak, loss, total.log())
    if step.form.moment:
        moments = F.pad(partial_stats[..., AUX_SUM], (0, 0, 0, 1))
        moment = add_up_moments(tops, totals, moments, peak, step.form)
        details[:, _MOMENT] = moment / total if step.form.moment == "entropy" else moment
