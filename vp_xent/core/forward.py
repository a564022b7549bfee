"""One chunk of tokens forward: the GEMM, the all-gather, and the log-sum-exp."""

from typing import NamedTuple

import torch
from torch import Tensor

from vp_xent.core import topk
from vp_xent.core.batch import Batch
from vp_xent.core.head import Head
from vp_xent.distributed import collectives
from vp_xent.distributed.rank_check import Header
from vp_xent.kernels import api
from vp_xent.kernels.api import StoredLogits, TileStats, Tokens, cut


def forward_chunk(
    head: Head, tokens: Tokens, header: Header, exp_logits: Tensor, stats: "SoftmaxStats"
) -> tuple[Tokens, StoredLogits | None]:
    """Fill the chunk's rows of `stats`, and its `exp_logits`, [n, saved classes].

    Return the tokens that the host now knows to be valid, and the `StoredLogits` with which
    `fix_dlogits` can later turn `exp_logits` into `dlogits`. Those are None if no class is saved,
    and for the plain loss, whose `exp_logits` are fixed up here.
    """
    batch, backend, num_saved = head.batch, head.batch.backend, head.saved_cols.stop

    # The prologue gathers x, takes each target's logit, and estimates each row's maximum.
    gather = head.row_gather(tokens)
    max_estimate = batch.empty(tokens.size) if num_saved and head.uses_max_estimate else None
    all_classes = head.block(slice(0, batch.local_vocab), cast=False)
    partial_stats, x = backend.prologue(gather, all_classes, tokens, max_estimate), gather.out

    # The GEMM's epilogue stores exp(logits - offset), and sums it over each tile of classes.
    blocks, k = head.forward_blocks(), batch.config.top_k
    tiles, top_k, maxima = None, None, []
    for cols in blocks:
        block = head.block(cols)
        if cols.start < num_saved:
            out = cut(exp_logits, slice(0, tokens.size))
            out = out if cols == head.saved_cols else out[:, cols]
            tiles = backend.forward_gemm(x, block, tokens, max_estimate, out)
            maxima.append(tiles.tile_max)
        else:
            tiles = backend.forward_gemm(x, block, tokens)
        if k:
            top_k = topk.extend(top_k, tiles, block, k, head.plan.top_k_bytes)
        if len(blocks) > 1 or batch.group is not None:  # Otherwise `finalize_lse` does this.
            backend.reduce_tiles(tiles, partial_stats)
            tiles = None
        del block

    # The host waits for the count of valid tokens only now, while the GPU runs the GEMM.
    header.wait()
    tokens = tokens.valid_part(header.num_valid)
    if not tokens.size:
        return tokens, None

    valid, fixes_now = slice(0, tokens.size), num_saved > 0 and stats.extra is None
    stored = StoredLogits(
        fp16_shift=head.fp16_shift,
        max_estimate=cut(max_estimate, valid),
        tile_maxima=torch.cat(maxima) if len(maxima) > 1 else maxima[0] if maxima else None,
        exp_logits=cut(exp_logits, valid) if fixes_now else None,
        vocab_start=batch.vocab_start,
    )
    message, stats = cut(partial_stats, valid), stats.chunk(tokens.rows)
    if k and batch.group is not None:
        message = torch.cat([message, topk.as_message(top_k, batch, tokens.size)], 1)
    all_stats = all_gather_stats(batch, tokens, message, stats, stored, tiles)
    if k and batch.group is not None:
        top_k = topk.merge_messages(all_stats[..., -2 * k :], batch, head.plan.top_k_bytes)
    if top_k is not None and stats.top_logits is not None and stats.top_ids is not None:
        stats.top_logits.copy_(cut(top_k.logits, valid))
        stats.top_ids.copy_(cut(top_k.ids, valid))
    return tokens, stored if num_saved and not fixes_now else None


def all_gather_stats(
    batch: Batch,
    tokens: Tokens,
    partial_stats: Tensor,
    out: "SoftmaxStats",
    stored: StoredLogits | None = None,
    tiles: TileStats | None = None,
) -> Tensor:
    """All-gather each rank's partial max and sum-exp, [n, 3 or more], and combine them in `out`.

    Return what was gathered. `Backend.finalize_lse` explains the last two arguments.
    """
    if batch.group is None:
        all_stats = partial_stats.unsqueeze(0)
    else:
        all_stats = collectives.all_gather(partial_stats, batch.group)
    batch.backend.finalize_lse(
        all_stats, tokens, batch.epilogue, out.row_stats, out.extra, stored, tiles
    )
    if tokens.picked_ids is not None:
        candidates = slice(api.CANDIDATES, api.CANDIDATES + tokens.picked_ids.shape[1] - 1)
        out.picked_logits[:, 1:] = all_stats[..., candidates].sum(0)
    return all_stats


class SoftmaxStats(NamedTuple):
    """Holds what forward learns of each compacted row's softmax over the whole vocabulary.

    An ignored row's loss is 0, and its other values may be anything.
    """

    row_stats: Tensor  # [N, NUM_ROW_STATS]
    # These are the `extra_stats`, [N, 9 + K], or a distillation's `pair_stats`, [N, 12].
    extra: Tensor | None = None
    top_logits: Tensor | None = None  # [N, top_k]
    top_ids: Tensor | None = None

    @classmethod
    def allocate(cls, batch: Batch) -> "SoftmaxStats":
        n, top_k, has_extra = batch.num_tokens, batch.config.top_k, batch.epilogue.extra
        return cls(
            row_stats=batch.empty(n, api.NUM_ROW_STATS),
            extra=batch.empty(n, api.PICKED + batch.tokens.ids.shape[1]) if has_extra else None,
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

    def column(self, index: int | slice) -> Tensor:
        """Return one or more columns of `extra`."""
        assert self.extra is not None
        return self.extra[:, index]

    @property
    def loss(self) -> Tensor:
        return self.row_stats[:, api.LOSS]

    @property
    def picked_logits(self) -> Tensor:
        """Return the logits of the target and the candidates, [n, 1 + K]."""
        return self.column(slice(api.PICKED, None))

    def smoothing_loss(self, total_weight: Tensor | float) -> Tensor:
        """Return minus the sum over all classes of class_weight * logprob."""
        above_max = self.column(api.TOTAL_LOGIT_SUM) - total_weight * self.column(api.MAX)
        return total_weight * self.column(api.LOG_SUM) - above_max

    def logprobs(self, logits: Tensor, ids: Tensor, tokens: Tokens) -> Tensor:
        """Return the log-probabilities of `ids`, [n, k]. The target's is as exact as the loss."""
        logprob, row_max, log_sum = (self.column(slice(at, at + 1)) for at in _FOR_LOGPROBS)
        others = (logits - row_max).sub_(log_sum).clamp_(max=0)
        return torch.where(ids == tokens.labels[:, None], logprob, others)

    def picked_logprobs(self, tokens: Tokens) -> Tensor:
        """Return the target's and candidates' log-probabilities, [n, 1 + K]. Padding has -inf."""
        logprobs = self.logprobs(self.picked_logits, tokens.ids, tokens)
        return logprobs.masked_fill_(tokens.ids < 0, -torch.inf)


_FOR_LOGPROBS = api.LOGPROB, api.MAX, api.LOG_SUM
