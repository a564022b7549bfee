"""Make a chunk's `dlogits` from two heads. From there on, a distillation's step is the loss's.

    two GEMMs    both heads' logits in acc_dtype, for a *strip* of the chunk's tokens
    all-gather   each head's (row_max, sum_exp)
    sweep        read both logits, and write `dlogits` and the terms of the divergence
    all-gather   the sums of those terms; then fix up each row's pivot

The gradient of the forward KL needs only the two log-sum-exps. Any other gradient also needs a sum
from the sweep, which therefore runs twice, with an all-gather in between. `kernels/divergence.py`
has the formulas.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from vp_xent.config import Targets, spans
from vp_xent.core.accumulators import fp16_scale_for
from vp_xent.core.batch import Batch
from vp_xent.core.forward import SoftmaxStats
from vp_xent.core.head import Head
from vp_xent.core.objectives import Loss, Results
from vp_xent.distributed import collectives
from vp_xent.distributed.rank_check import Header
from vp_xent.kernels import api
from vp_xent.kernels.api import DlogitsCoefs, LogitPair, Sweep, Tokens, VocabBlock, cut
from vp_xent.kernels.logit_math import merge_sum_exp, softcap_grad

_VALUE_SUMS, _GRAD_SUMS = slice(0, api.GRAD_SUM), slice(api.GRAD_SUM, api.NUM_SWEEP_SUMS)
_ALL_COLUMNS = slice(0, api.NUM_PAIR_STATS)
_ALL_SUMS, _LSE_PARTS = slice(0, api.NUM_SWEEP_SUMS), slice(api.STUDENT_MAX, api.TEACHER_SUM + 1)


class Distillation(Loss):
    """Computes each token's divergence and cross-entropy. `Loss` weights and reduces their mix.

    The `extra` of its `SoftmaxStats` are the `pair_stats` of `kernels/api.py`.
    """

    def allocate_stats(self) -> SoftmaxStats:
        empty, n = self.batch.empty, self.batch.num_tokens
        return SoftmaxStats(empty(n, api.NUM_ROW_STATS), empty(n, api.NUM_PAIR_STATS))

    def forward_chunk(
        self, head: Head, tokens: Tokens, header: Header, out: Tensor, stats: SoftmaxStats
    ) -> tuple[Tokens, None]:
        """Fill the chunk's rows of `stats`, and `out`, [n, saved classes], with its `dlogits`."""
        batch, config, all_classes = self.batch, self.config, slice(0, self.batch.local_vocab)
        blocks = head.block(all_classes), head.teacher.block(all_classes)
        pair_stats = stats.chunk(tokens.rows).column(_ALL_COLUMNS).zero_()
        pair_stats[:, api.GRAD_SCALE] = 1
        lse_parts = pair_stats[:, _LSE_PARTS].unflatten(1, (2, 2))  # each head's (row_max, sum_exp)
        lse_parts[..., api.ROW_MAX] = torch.finfo(batch.acc_dtype).min
        pivots = batch.empty(tokens.size, 1, dtype=torch.int64).fill_(-1)
        sweeps_once = not (config.requires_grad and (config.beta or config.hard_weight))
        last_sums = _ALL_SUMS if sweeps_once else _GRAD_SUMS

        for rows in spans(0, tokens.size, head.plan.strip_size):
            if not (strip := tokens.chunk(rows.start, rows.stop).valid_part(header.num_valid)).size:
                break
            pair = _both_logits(head, blocks, strip, lse_parts[rows][: strip.size])
            # The host waits for the count of valid tokens only now, while the GPU runs the GEMMs.
            header.wait()
            if not (strip := strip.valid_part(header.num_valid)).size:
                break
            rows = slice(rows.start, rows.start + strip.size)
            own = pair_stats[rows]
            _all_gather_lse(batch, lse_parts[rows])

            if not sweeps_once:
                sums = _sweep(batch, pair, strip, own, Sweep(values=True))
                own[:, _VALUE_SUMS] = _sum_over_ranks(batch, sums[:, _VALUE_SUMS])
            if head.fp16_shift and config.requires_grad:  # Each row must fill float16's range.
                sums = _sweep(batch, pair, strip, own, Sweep(grads=True))
                size = _sum_over_ranks(batch, sums[:, api.GRAD_ABS_SUM]).clamp(min=1e-37)
                own[:, api.GRAD_SCALE] = fp16_scale_for(size)
            sweep = Sweep(values=sweeps_once, grads=config.requires_grad)
            if head.saved_cols.stop:
                sweep = sweep._replace(dlogits=out[rows], pivots=pivots[rows])
            own[:, last_sums] = _sweep(batch, pair, strip, own, sweep)[:, last_sums]
            del pair

        if not (tokens := tokens.valid_part(header.num_valid)).size:
            return tokens, None
        stats, valid = stats.chunk(tokens.rows), slice(0, tokens.size)
        pair_stats[valid, last_sums] = _sum_over_ranks(batch, pair_stats[valid, last_sums])
        if head.saved_cols.stop:
            _fix_pivots(batch, tokens, blocks[0], stats, pivots[valid], out[valid])
        stats.row_stats[:, api.LOSS] = self._losses(stats)
        stats.row_stats[:, api.ROW_SCALE] = stats.column(api.GRAD_SCALE)
        stats.row_stats.masked_fill_(tokens.labels[:, None] < 0, 0)
        return tokens, None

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
        """Repeat both GEMMs and the last sweep for a block of classes. Forward has all the sums."""
        batch, first, width = self.batch, block.start - self.batch.vocab_start, len(block.weight)
        blocks = block, head.teacher.block(slice(first, first + width))
        pivots = batch.empty(tokens.size, 1, dtype=torch.int64).fill_(-1)
        # A block has fewer classes than forward's strips had, so the same memory holds more tokens.
        # A token takes at most 8 * classes + 4 * (H + the teacher's H) bytes, which is 8 * cols.
        cols = max(width, head.plan.block_cols) + (head.hidden_size + head.teacher.hidden_size) // 2
        for rows in spans(0, tokens.size, head.plan.strip_size * max(batch.local_vocab // cols, 1)):
            strip = tokens.chunk(rows.start, rows.stop)
            sweep = Sweep(grads=True, dlogits=out[rows], pivots=pivots[rows])
            pair = _both_logits(head, blocks, strip, None)
            _sweep(batch, pair, strip, stats.column(_ALL_COLUMNS)[rows], sweep)
            del pair
        _fix_pivots(batch, tokens, block, stats, pivots, out)

    def results(self, stats: SoftmaxStats, divisor: Tensor) -> Results:
        one_or_nan = divisor.clamp(1, 1)  # These fields are not divided, but a fault spoils them.

        def placed(values: Tensor) -> Tensor:
            return self.batch.uncompact(self._zero_ignored(values) * one_or_nan)

        fields = {"divergence": placed(stats.column(api.DIVERGENCE))}
        if self.config.hard_weight:
            fields["cross_entropy"] = placed(_cross_entropy(stats))
        if self.config.entropy:
            entropy = stats.column(api.STUDENT_SUM).log() - stats.column(api.MEAN_SHIFTED)
            fields["entropy"] = placed(entropy)
        return super().results(stats, divisor)._replace(**fields)

    def row_scale_bound(self, divisor: Tensor) -> None:
        return None

    def _losses(self, stats: SoftmaxStats) -> Tensor:
        """Mix the two terms. One whose weight is 0 is left out, since it may be infinite."""
        weight, divergence = self.config.hard_weight, stats.column(api.DIVERGENCE)
        if weight in (0, 1):
            return _cross_entropy(stats) if weight else divergence
        return (1 - weight) * divergence + weight * _cross_entropy(stats)


def require_teacher(targets: Targets) -> None:
    """Raise before a kernel could read a teacher whose memory FSDP has released."""
    for tensor in targets.teacher_hidden, targets.teacher_weight, targets.teacher_bias:
        if tensor is not None and tensor.numel() and not tensor.untyped_storage().size():
            raise RuntimeError(
                "the teacher's memory was freed, but its logits have to be computed or recomputed: "
                "keep the teacher unsharded until after backward, or pass a clone of its head"
            )


def _both_logits(
    head: Head, blocks: tuple[VocabBlock, VocabBlock], strip: Tokens, partial_stats: Tensor | None
) -> LogitPair:
    """Run both GEMMs, and add each head's (row_max, sum_exp) to any `partial_stats`, [n, 2, 2]."""
    batch, config, backend = head.batch, head.batch.config, head.batch.backend
    logits, width = [batch.empty(strip.size, 0)] * 2, len(blocks[0].weight)
    no_target = torch.full_like(strip.labels, -1)  # These sums leave out no class.
    for index, each in enumerate((head, head.teacher) if width else ()):
        backend.gather_rows(x := each.row_gather(strip))
        logit_scale = cut(each.batch.tokens.logit_scale, strip.rows)
        tokens = strip._replace(labels=no_target, logit_scale=logit_scale)
        tiles = backend.forward_gemm(x.out, blocks[index], tokens)
        if partial_stats is not None:
            backend.reduce_tiles(tiles, partial_stats[:, index])
        assert tiles.logits is not None
        logits[index] = tiles.logits.flatten(1)
    return LogitPair(
        student=logits[0],
        teacher=logits[1],
        width=width,
        start=blocks[0].start,
        epilogue=batch.epilogue,
        beta=config.beta,
        hard_weight=config.hard_weight,
        temperature=config.temperature,
    )


def _sweep(batch: Batch, pair: LogitPair, strip: Tokens, stats: Tensor, sweep: Sweep) -> Tensor:
    if not pair.width:
        return stats.new_zeros(strip.size, api.NUM_SWEEP_SUMS)
    return batch.backend.sweep_logits(pair, strip, stats, sweep)


def _all_gather_lse(batch: Batch, lse_parts: Tensor) -> None:
    """Replace this rank's pairs, [n, 2, 2], with those of all ranks merged."""
    if batch.group is not None:
        maxima, sums = collectives.all_gather(lse_parts, batch.group).unbind(-1)
        lse_parts[..., api.ROW_MAX], lse_parts[..., api.SUM_EXP] = merge_sum_exp(maxima, sums)


def _sum_over_ranks(batch: Batch, sums: Tensor) -> Tensor:
    """All-gather and add, so that every rank adds in the same order and gets the same bits."""
    return sums if batch.group is None else collectives.all_gather(sums, batch.group).sum(0)


def _fix_pivots(
    batch: Batch, tokens: Tokens, block: VocabBlock, stats: SoftmaxStats, ids: Tensor, out: Tensor
) -> None:
    """Write minus the sum of each row's other gradients at its pivot, and zero the ignored rows."""
    grads = -stats.column(api.GRAD_SUM) / stats.column(api.GRAD_SCALE)
    grads = softcap_grad(grads, stats.column(api.STUDENT_MAX), tokens.logit_scale, batch.epilogue)
    coefs = DlogitsCoefs(stats.row_stats, ids=ids, id_grads=grads[:, None])
    batch.backend.fix_dlogits(out, block, tokens, coefs)


def _cross_entropy(stats: SoftmaxStats) -> Tensor:
    """Return softplus(log(sum over the others) - the target's logit), as the plain loss does."""
    gap = stats.column(api.HARD_SUM).log() - stats.column(api.HARD_TARGET)
    return -F.logsigmoid(-gap)
