"""One chunk of tokens forward: the GEMM, the all-gather, and the log-sum-exp."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from vp_xent.core import topk
from vp_xent.core.batch import Batch
from vp_xent.core.head import Head
from vp_xent.distributed import collectives
from vp_xent.distributed.rank_check import Header
from vp_xent.kernels.api import (
    AUX_SUM,
    GATHERED,
    LOSS,
    NUM_ROW_STATS,
    ROW_MAX,
    SUM_EXP,
    StoredLogits,
    TileStats,
    Tokens,
    cut,
)
from vp_xent.kernels.logit_math import merge_aux_sums, merge_sum_exp

# The columns of `SoftmaxStats.extra`. From GATHERED on it holds the gathered ids' logits. The
# log-sum-exp is _MAX + _LOG_SUM; kept apart, these take no rounding from the size of the logits.
_MAX, _LOG_SUM, _AUX = range(GATHERED)


def forward_chunk(
    head: Head, tokens: Tokens, header: Header, exp_logits: Tensor, stats: "SoftmaxStats"
) -> tuple[Tokens, StoredLogits | None]:
    """Fill the chunk's rows of `stats`, and its `exp_logits`, [n, saved classes].

    Return the tokens that the host now knows to be valid. The plain loss's `exp_logits` are turned
    into `dlogits` here. Those of other objectives are left, and how they are stored is returned
    too.
    """
    batch, backend, blocks = head.batch, head.batch.backend, head.recomputed_blocks
    saves = head.saved_cols.stop > 0

    # The prologue gathers x, takes each target's logit, and estimates each row's maximum.
    gather = head.gather(tokens)
    max_estimate = batch.empty(tokens.size) if saves and head.uses_max_estimate else None
    all_classes = head.block(slice(0, batch.local_vocab), cast=False)
    partial_stats, x = backend.prologue(gather, all_classes, tokens, max_estimate), gather.out

    # The GEMM's epilogue stores exp(logits - offset), and sums it over each tile of classes.
    top_k = topk.empty_list(batch, tokens.size) if batch.epilogue.top_k else None
    tiles = tile_offsets = None
    for cols in [head.saved_cols] * saves + blocks:
        if cols is head.saved_cols:
            out = cut(exp_logits, slice(0, tokens.size))
            tiles = backend.forward_gemm(x, head.block(cols), tokens, max_estimate, out)
            tile_offsets = tiles.offsets
        else:
            tiles = backend.forward_gemm(x, head.block(cols), tokens)
        if top_k is not None and tiles.top_k is not None:
            top_k = topk.extend(top_k, tiles.top_k, head.plan.scratch)
        if blocks or top_k is not None or batch.group is not None:  # else `finalize_lse` does this
            backend.reduce_tiles(tiles, batch.epilogue, partial_stats)
            tiles = None

    # The host waits for the count of valid tokens only now, while the GPU runs the GEMM.
    header.wait()
    tokens = tokens.chunk(0, max(header.num_valid - tokens.first_row, 0))
    if not tokens.size:
        return tokens, None

    valid, fixes_now = slice(0, tokens.size), saves and stats.extra is None
    stored = StoredLogits(
        fp16_shift=head.fp16_shift,
        max_estimate=cut(max_estimate, valid),
        tile_offsets=tile_offsets,
        exp_logits=cut(exp_logits, valid) if fixes_now else None,
        vocab_start=batch.vocab_start,
    )
    message, stats = cut(partial_stats, valid), stats.chunk(tokens.rows)
    if top_k is not None:
        message = torch.cat([message, topk.as_floats(top_k, tokens.size)], 1)
    all_stats = all_gather_stats(batch, tokens, message, stats, stored, tiles)
    if stats.top_logits is not None and stats.top_ids is not None:
        lists = topk.from_floats(all_stats[..., partial_stats.shape[1] :])
        best = topk.merge(lists, head.plan.scratch)
        stats.top_logits[:], stats.top_ids[:] = topk.true_logits(best)[0], best.ids[0]
    return tokens, stored if saves and not fixes_now else None


def all_gather_stats(
    batch: Batch,
    tokens: Tokens,
    partial_stats: Tensor,
    out: "SoftmaxStats",
    stored: StoredLogits | None = None,
    tiles: TileStats | None = None,
) -> Tensor:
    """All-gather each rank's partial max and sum-exp, [n, 4 or more], and combine them in `out`.

    Return what was gathered. `Backend.finalize_lse` explains the last two arguments.
    """
    if batch.group is None:
        all_stats = partial_stats.unsqueeze(0)
    else:
        all_stats = collectives.all_gather(partial_stats, batch.group)
    batch.backend.finalize_lse(all_stats, tokens, batch.epilogue, out.row_stats, stored, tiles)
    if out.extra is not None:
        _finalize_extra_stats(batch, all_stats[..., : out.extra.shape[1]], out.loss, out.extra)
    return all_stats


def _finalize_extra_stats(batch: Batch, all_stats: Tensor, loss: Tensor, out: Tensor) -> None:
    out[:, GATHERED:] = all_stats[..., GATHERED:].sum(0)
    # The ranks' sums leave out the target, which now joins them as one more pair (logit, 1).
    maxima = torch.cat([all_stats[..., ROW_MAX], out[None, :, GATHERED]])
    sums = F.pad(all_stats[..., SUM_EXP], (0, 0, 0, 1), value=1)
    row_max, sum_exp = merge_sum_exp(maxima, sums)
    out[:, _MAX] = row_max
    out[:, _LOG_SUM] = torch.where(maxima[-1] == row_max, loss, sum_exp.log())
    if batch.epilogue.aux_sum:
        aux_sums = F.pad(all_stats[..., AUX_SUM], (0, 0, 0, 1))
        aux_sum = merge_aux_sums(maxima, sums, aux_sums, row_max, batch.epilogue)
        out[:, _AUX] = aux_sum / sum_exp if batch.epilogue.aux_sum == "entropy" else aux_sum


class SoftmaxStats(NamedTuple):
    """Holds what forward learns of each compacted row's softmax over the whole vocabulary.

    An ignored row's loss is 0, and its other values may be anything.
    """

    row_stats: Tensor  # [N, NUM_ROW_STATS]
    extra: Tensor | None = None  # [N, 4 + K], if the config `has_extra_stats`
    top_logits: Tensor | None = None  # [N, top_k]
    top_ids: Tensor | None = None

    @classmethod
    def allocate(cls, batch: Batch) -> "SoftmaxStats":
        n, top_k, has_extra = batch.num_tokens, batch.epilogue.top_k, batch.config.has_extra_stats
        return cls(
            row_stats=batch.empty(n, NUM_ROW_STATS),
            extra=batch.empty(n, GATHERED + batch.tokens.ids.shape[1]) if has_extra else None,
            top_logits=batch.empty(n, top_k) if top_k else None,
            top_ids=batch.empty(n, top_k, dtype=torch.int64) if top_k else None,
        )

    def chunk(self, span: slice) -> "SoftmaxStats":
        if span.start == 0 and span.stop >= self.row_stats.shape[0]:
            return self
        return SoftmaxStats(
            self.row_stats[span],
            cut(self.extra, span),
            cut(self.top_logits, span),
            cut(self.top_ids, span),
        )

    @property
    def loss(self) -> Tensor:
        return self.row_stats[:, LOSS]

    @property
    def lse(self) -> Tensor:
        return self._extra(_MAX) + self._extra(_LOG_SUM)

    @property
    def entropy(self) -> Tensor:
        return (self._extra(_LOG_SUM) - self._extra(_AUX)).clamp_(min=0)

    @property
    def gathered_logits(self) -> Tensor:
        """Return the logits of the target and the candidates, [n, 1 + K]."""
        return self._extra(slice(GATHERED, None))

    def smoothing_loss(self, total_weight: Tensor | float) -> Tensor:
        """Return minus the sum over all classes of class_weight * logprob."""
        above_max = self._extra(_AUX) - total_weight * self._extra(_MAX)
        return total_weight * self._extra(_LOG_SUM) - above_max

    def minus_lse(self, logits: Tensor) -> Tensor:
        """Return `logits - lse` for [n, k] logits."""
        return (logits - self._extra(_MAX)[:, None]).sub_(self._extra(_LOG_SUM)[:, None])

    def logprobs(self, logits: Tensor, ids: Tensor, tokens: Tokens) -> Tensor:
        """Return those of the classes `ids`, [n, k]. The target's is as accurate as the loss."""
        others = self.minus_lse(logits).clamp_(max=0)
        return torch.where(ids == tokens.labels[:, None], -self.loss[:, None], others)

    def _extra(self, column: int | slice) -> Tensor:
        assert self.extra is not None
        return self.extra[:, column]
