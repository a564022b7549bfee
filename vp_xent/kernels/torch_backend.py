"""The backend in plain PyTorch, for any device and dtype. `api.Backend` defines each method."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from vp_xent.config import FP16_SHIFT, SCALE_BLOCK, SWEEP_COPIES, acc_dtype_of, ceil_div, spans
from vp_xent.kernels import api, cublas, divergence, drift
from vp_xent.kernels.api import (
    ENTROPY_SUM,
    LOGIT_SUM,
    MAX_LOGIT,
    ROW_MAX,
    SQUARE_SUM,
    SUM_EXP,
    TARGET_LOGIT,
    DlogitsCoefs,
    Epilogue,
    IndexedRows,
    LogitPair,
    Logits,
    RowGather,
    StoredLogits,
    Sweep,
    TileStats,
    Tokens,
    VocabBlock,
    cut,
)
from vp_xent.kernels.checksums import summarize_ids
from vp_xent.kernels.logit_math import (
    above_offset,
    dlogits_of,
    entropy_factor,
    merge_entropy_sums,
    merge_sum_exp,
    row_absmax,
    softcap_grad,
    to_logits_,
)

_BLOCK_N = 512


class TorchBackend(api.Backend):
    """Works in strips of rows, so that its temporaries stay within `scratch` bytes."""

    name, skips_ignored_rows = "torch", False
    write_sketch = staticmethod(drift.write_sketch)
    write_stamp = staticmethod(drift.write_stamp)
    judge_stamp = staticmethod(drift.judge_stamp)

    def __init__(self, scratch: int) -> None:
        self._scratch = scratch

    def compact_tokens(self, target: Tensor, ignore_index: int, header: Tensor) -> Tokens:
        valid = target != ignore_index
        positions = torch.argsort(~valid, stable=True)
        labels = torch.where(valid, target.clamp(min=0), -1)[positions]
        header[:4] = summarize_ids(target, valid)
        divisor = header[0].clamp(min=1)
        return Tokens(positions, labels, num_valid=header, size=len(target), mean_divisor=divisor)

    def prologue(
        self, gather: RowGather, block: VocabBlock, tokens: Tokens, max_estimate: Tensor | None
    ) -> Tensor:
        self.gather_rows(gather)
        x, weight, acc_dtype = gather.out, block.weight, acc_dtype_of(gather.out.dtype)
        if max_estimate is not None:  # The sample is a whole tile, so it rounds as it will later.
            epilogue = Epilogue(block.epilogue.softcap_scale)
            sample = block._replace(weight=weight[:_BLOCK_N].to(x.dtype), epilogue=epilogue)
            max_estimate[:] = self.forward_gemm(x, sample, tokens).tile_max[0]
        partial_stats = _empty_sums(x, tokens, block.epilogue)
        if not len(weight):
            return partial_stats
        is_local, cols = _locate(tokens.ids, block.start, len(weight))
        u = partial_stats.new_empty(cols.shape)
        for strip in self._strips(x):
            for k, col in enumerate(cols[strip].T):
                u[strip, k] = weight[col].to(x.dtype).to(acc_dtype).mul_(x[strip]).sum(1)
        if block.bias is not None:
            u += block.bias[cols]
        z = to_logits_(u, _logit_scale(tokens), block.epilogue).masked_fill_(~is_local, 0)
        partial_stats[:, TARGET_LOGIT], partial_stats[:, api.CANDIDATES :] = z[:, 0], z[:, 1:]
        return partial_stats

    def forward_gemm(
        self,
        x: Tensor,
        block: VocabBlock,
        tokens: Tokens,
        max_estimate: Tensor | None = None,
        exp_logits: Tensor | None = None,
    ) -> TileStats:
        epilogue, num_tiles = block.epilogue, ceil_div(len(block.weight), _BLOCK_N)
        tiles = TileStats.allocate(x, num_tiles, len(x), _BLOCK_N, epilogue)
        floor = _or_lowest(max_estimate, tiles.tile_max[0])
        for strip, cols, z in self._logit_tiles(x, block, tokens):
            at = cols.start // _BLOCK_N, strip
            if tiles.logit_sum is not None:
                tiles.logit_sum[at] = _weighted_sum(z, cut(block.class_weight, cols))
            if tiles.max_logit is not None:
                tiles.max_logit[at] = z.amax(1)
            if tiles.logits is not None:
                tiles.logits[strip, at[0]] = F.pad(z, (0, _BLOCK_N - z.shape[1]), value=-torch.inf)

            _put_(z, tokens.labels[strip, None], block.start + cols.start, -torch.inf)
            tiles.tile_max[at] = tile_max = torch.maximum(z.amax(1), floor[strip])
            shifted = z - tile_max[:, None]
            exps = shifted.exp()
            tiles.sum_exp[at] = exps.sum(1)
            if tiles.entropy_sum is not None:
                tiles.entropy_sum[at] = shifted.clamp(min=api.MIN_LOGPROB).mul_(exps).sum(1)
            if tiles.square_sum is not None:
                tiles.square_sum[at] = exps.square().sum(1)

            if exp_logits is not None and epilogue.stores_shifted:
                api.as_shifted_logits(exp_logits)[strip, cols] = shifted
            elif exp_logits is not None:
                scale = above_offset(tile_max, cut(max_estimate, strip)).exp_()
                exps *= scale[:, None] * 2 ** (FP16_SHIFT * (x.dtype == torch.float16))
                logit_scale = _logit_scale(tokens, strip)
                exp_logits[strip, cols] = softcap_grad(exps, z, logit_scale, epilogue)
        return tiles

    def reduce_tiles(self, tiles: TileStats, partial_stats: Tensor) -> None:
        for strip in self._strips(tiles.sum_exp.T):
            _reduce_strip(tiles, strip, partial_stats[strip])

    def finalize_lse(
        self,
        all_stats: Tensor,
        tokens: Tokens,
        epilogue: Epilogue,
        row_stats: Tensor,
        extra_stats: Tensor | None = None,
        stored: StoredLogits | None = None,
        tiles: TileStats | None = None,
    ) -> None:
        stored = stored or StoredLogits(fp16_shift=0)
        fp16_shift, max_estimate = stored.fp16_shift, stored.max_estimate
        if tiles is not None:  # This backend's tiles have no rows beyond the valid ones.
            self.reduce_tiles(tiles, all_stats[0])
        row_max, sum_exp = merge_sum_exp(all_stats[..., ROW_MAX], all_stats[..., SUM_EXP])
        z_target, log_sum = all_stats[..., TARGET_LOGIT].sum(0), sum_exp.log()
        gap = torch.where(z_target == torch.inf, torch.nan, (row_max - z_target) + log_sum)
        loss, miss = gap.clamp(min=0) + gap.abs().neg().exp().log1p(), gap.sigmoid()

        estimate = _or_lowest(max_estimate, row_max)
        in_range = (row_max - estimate) + log_sum < api.RESCALE_THRESHOLD - 1
        stored_sum = torch.where(in_range, sum_exp * (row_max - estimate).exp(), 2**fp16_shift)
        row_stats[:, api.OFFSET] = torch.where(in_range, estimate, row_max)
        row_stats[:, api.LOG2_SCALE] = torch.where(in_range, 0, fp16_shift - log_sum * api.LOG2E)
        row_stats[:, api.TARGET_GRAD] = softcap_grad(
            -stored_sum, z_target, tokens.logit_scale, epilogue
        )
        row_stats[:, api.ROW_SCALE] = torch.where(sum_exp == 0, miss, miss / stored_sum)
        row_stats[:, api.LOSS] = loss
        row_stats.masked_fill_(tokens.labels[:, None] < 0, 0)
        if extra_stats is not None:
            _finalize_extra_stats(all_stats, z_target, loss, extra_stats)
        if stored.exp_logits is not None:
            block = VocabBlock(stored.exp_logits.T, stored.vocab_start, epilogue)
            self.fix_dlogits(stored.exp_logits, block, tokens, DlogitsCoefs(row_stats), stored)

    def fix_dlogits(
        self,
        dlogits: Tensor,
        block: VocabBlock,
        tokens: Tokens,
        coefs: DlogitsCoefs,
        stored: StoredLogits | None = None,
    ) -> None:
        if stored is not None and stored.tile_maxima is not None:
            # This rescales every row, since to pick those that need it would take a wait.
            for strip in spans(0, len(dlogits), self._block_m(dlogits.dtype)):
                maxima, logit_scale = stored.tile_maxima[:, strip], _logit_scale(tokens, strip)
                estimate, own = cut(stored.max_estimate, strip), coefs.chunk(strip)
                _rescale_(dlogits[strip], maxima, estimate, block, logit_scale, own)
        ids, grads = tokens.labels[:, None] if coefs.ids is None else coefs.ids, _id_grads(coefs)
        for k in range(ids.shape[1]):
            _put_(dlogits, ids[:, k, None], block.start, grads[:, k, None].to(dlogits.dtype))
        dlogits.masked_fill_(tokens.labels[:, None] < 0, 0)

    def sum_losses(self, row_stats: Tensor, divisor: Tensor) -> Tensor:
        return row_stats[:, api.LOSS].sum() / divisor

    def row_scales(self, row_stats: Tensor, grad_output: Tensor, divisor: Tensor) -> Tensor:
        return row_stats[:, api.ROW_SCALE] * (grad_output / divisor)

    def recompute_dlogits(
        self, x: Tensor, block: VocabBlock, tokens: Tokens, coefs: DlogitsCoefs, out: Tensor
    ) -> None:
        if out.is_cpu and not tokens.num_valid[0]:  # Elsewhere, reading the count would wait.
            return
        for strip, cols, z in self._logit_tiles(x, block, tokens):
            weights, logit_scale = cut(block.class_weight, cols), _logit_scale(tokens, strip)
            out[strip, cols] = dlogits_of(
                z, weights, logit_scale, coefs.chunk(strip), block.epilogue
            )

    def dgrad(
        self,
        dlogits: Tensor,
        weight: Tensor,
        row_scale: Tensor,
        gather: RowGather | None,
        scratch: int,
        out: Tensor,
        tokens: Tokens | None,
    ) -> None:
        dx = out if tokens is None else row_scale.new_empty(len(dlogits), weight.shape[1])
        cublas.dgrad(dlogits, weight, dx, scratch)
        self.scale_rows(dx, row_scale, out, tokens)
        if gather is not None:
            self.gather_rows(gather)

    def gather_rows(self, gather: RowGather) -> None:
        for strip in self._strips(gather.out):
            values = gather.source[gather.rows[strip]].to(gather.out.dtype)
            if gather.row_scale is not None:
                values = values * gather.row_scale[strip, None]
            gather.out[strip] = values.masked_fill_(gather.labels[strip, None] < 0, 0)

    def scale_rows(
        self, source: Tensor, scale: Tensor | None, out: Tensor, tokens: Tokens | None = None
    ) -> None:
        for strip in self._strips(source):
            values = source[strip]
            if scale is not None and scale.dim() == 2:
                blocks = torch.arange(out.shape[1], device=out.device) // SCALE_BLOCK
                values = values * scale[strip, blocks]
            elif scale is not None:
                values = values * scale[strip, None]
            if tokens is None:
                out[strip] = values
            else:
                ignored = tokens.labels[strip, None] < 0
                out[tokens.positions[strip]] = values.to(out.dtype).masked_fill(ignored, 0)

    def wgrad_block_scaled(
        self,
        dlogits: Tensor,
        x: Tensor,
        acc: Tensor,
        scales: Tensor,
        *,
        add: bool,
        shares_sms: bool,
    ) -> None:
        for strip, dw in cublas.gemm_in_strips(dlogits.T, x, self._scratch):
            for index, cols in enumerate(spans(0, x.shape[1], SCALE_BLOCK)):
                total, scale = dw[:, cols], scales[strip, index, None]
                if add:
                    total.addcmul_(acc[strip, cols], scale)
                exponent = (row_absmax(total).abs_().view(torch.int32) >> 23) - FP16_SHIFT
                scale[:, 0] = (exponent.clamp(min=1) << 23).view(torch.float32)
                acc[strip, cols] = total.div_(scale)

    def add_block_scaled(self, acc: Tensor, scales: Tensor, out: Tensor) -> None:
        for strip in self._strips(acc):
            for index, cols in enumerate(spans(0, acc.shape[1], SCALE_BLOCK)):
                out[strip, cols].addcmul_(acc[strip, cols], scales[strip, index, None])

    def bias_grad(self, dlogits: Tensor, row_scale: Tensor, labels: Tensor, out: Tensor) -> None:
        row_scale = row_scale.masked_fill(labels < 0, 0)[:, None]
        for strip in spans(0, len(dlogits), self._block_m(dlogits.dtype)):
            for cols in spans(0, dlogits.shape[1], _BLOCK_N):
                out[cols] += (dlogits[strip, cols] * row_scale[strip]).sum(0)

    def sweep_logits(self, pair: LogitPair, tokens: Tokens, stats: Tensor, sweep: Sweep) -> Tensor:
        sums, row_bytes = [], SWEEP_COPIES * pair.width * stats.itemsize
        for rows in spans(0, tokens.size, self._scratch // row_bytes):
            part = pair._replace(student=pair.student[rows], teacher=pair.teacher[rows])
            own = sweep._replace(dlogits=cut(sweep.dlogits, rows), pivots=cut(sweep.pivots, rows))
            strip = tokens.chunk(rows.start, rows.stop)
            sums.append(divergence.sweep_rows(part, strip, stats[rows], own))
        return torch.cat(sums)

    def logits_stats(self, logits: Logits, tokens: Tokens) -> Tensor:
        stats = _empty_sums(logits.values.matrix, tokens, logits.epilogue)
        for strip, z in _logit_strips(logits, tokens) if logits.width else ():
            labels = tokens.labels[strip, None]
            is_local, col = _locate(labels, logits.start, logits.width)
            stats[strip, TARGET_LOGIT] = z.gather(1, col).masked_fill_(~is_local, 0)[:, 0]
            if logits.epilogue.logit_sum:
                stats[strip, LOGIT_SUM] = _weighted_sum(z, logits.class_weight)
            _put_(z, labels, logits.start, -torch.inf)
            stats[strip, ROW_MAX] = row_max = z.amax(1).clamp_(min=torch.finfo(z.dtype).min)
            stats[strip, SUM_EXP] = z.sub_(row_max[:, None]).exp_().sum(1)
        return stats

    def logits_grad(
        self,
        logits: Logits,
        tokens: Tokens,
        coefs: DlogitsCoefs,
        row_scale: Tensor,
        out: IndexedRows,
    ) -> None:
        for strip, z in _logit_strips(logits, tokens):
            own, labels = coefs.chunk(strip), tokens.labels[strip, None]
            grad = dlogits_of(
                z, logits.class_weight, _logit_scale(tokens, strip), own, logits.epilogue
            )
            if logits.width:
                _put_(grad, labels, logits.start, _id_grads(own))
            _write(out, strip, grad.mul_(row_scale[strip, None]).masked_fill_(labels < 0, 0))

    def softmax_grad_sum(
        self, logits: Logits, lse: Tensor, log: bool, grad_output: IndexedRows
    ) -> Tensor:
        sums = lse.new_empty(len(lse))
        for strip, z in _logit_strips(logits):
            grad = _read(grad_output, strip, logits.width)
            if not log:
                grad *= z.sub_(lse[strip, :1]).sub_(lse[strip, 1:]).exp_()
            sums[strip] = grad.sum(1)
        return sums

    def softmax(
        self,
        logits: Logits,
        lse: Tensor,
        log: bool,
        out: IndexedRows,
        grad_output: IndexedRows | None = None,
        grad_sum: Tensor | None = None,
    ) -> None:
        for strip, z in _logit_strips(logits):
            logprobs = z.sub_(lse[strip, :1]).sub_(lse[strip, 1:])
            if grad_output is None or grad_sum is None:
                _write(out, strip, logprobs if log else logprobs.exp_(), -torch.inf if log else 0)
                continue
            p, total = logprobs.exp_(), grad_sum[strip, None]
            grad = _read(grad_output, strip, logits.width)
            _write(out, strip, grad.sub_(p.mul_(total)) if log else grad.sub_(total).mul_(p))

    def _strips(self, matrix: Tensor) -> list[slice]:
        """Return strips of rows, of which five copies in acc_dtype fit in the scratch space."""
        row_bytes = 5 * matrix.shape[1] * acc_dtype_of(matrix.dtype).itemsize
        return spans(0, len(matrix), self._scratch // max(row_bytes, 1))

    def _block_m(self, dtype: torch.dtype) -> int:
        """Return the height of a tile, of which eight copies fit in the scratch space."""
        return self._scratch // (8 * _BLOCK_N * acc_dtype_of(dtype).itemsize)

    def _logit_tiles(
        self, x: Tensor, block: VocabBlock, tokens: Tokens
    ) -> Iterator[tuple[slice, slice, Tensor]]:
        """Yield the rows, the columns and the logits of each tile. All share one buffer.

        BLAS rounds by shape, so a recomputation must cut alike: it relies on the forward's sums.
        """
        weight, block_m = block.weight, self._block_m(x.dtype)
        size = min(block_m, len(x)) * min(_BLOCK_N, len(weight))
        buffer = x.new_empty(size, dtype=acc_dtype_of(x.dtype))
        for strip in spans(0, len(x), block_m):
            for cols in spans(0, len(weight), _BLOCK_N):
                height, width = strip.stop - strip.start, cols.stop - cols.start
                u = buffer[: height * width].view(height, width)
                cublas.gemm(x[strip], weight[cols].T, u, self._scratch)
                if block.bias is not None:
                    u += block.bias[cols]
                yield strip, cols, to_logits_(u, _logit_scale(tokens, strip), block.epilogue)


def _empty_sums(like: Tensor, tokens: Tokens, epilogue: Epilogue) -> Tensor:
    width = api.num_partial_stats(epilogue.extra, tokens.ids.shape[1] - 1)
    partial_stats = like.new_zeros(tokens.size, width, dtype=acc_dtype_of(like.dtype))
    for column in (ROW_MAX, MAX_LOGIT) if epilogue.extra else (ROW_MAX,):
        partial_stats[:, column] = torch.finfo(partial_stats.dtype).min
    return partial_stats


def _reduce_strip(tiles: TileStats, strip: slice, stats: Tensor) -> None:
    """Merge the tiles' sums into `stats`, which are this strip of `partial_stats`."""

    def joined(column: int, of_tiles: Tensor) -> Tensor:
        return torch.cat([stats[None, :, column], of_tiles[:, strip]])

    maxima, sums = joined(ROW_MAX, tiles.tile_max), joined(SUM_EXP, tiles.sum_exp)
    stats[:, ROW_MAX], stats[:, SUM_EXP] = merge_sum_exp(maxima, sums)
    shifts = maxima.sub_(stats[:, ROW_MAX])
    if tiles.entropy_sum is not None:
        entropy_sums = joined(ENTROPY_SUM, tiles.entropy_sum)
        stats[:, ENTROPY_SUM] = merge_entropy_sums(shifts, sums, entropy_sums)
    if tiles.logit_sum is not None:
        stats[:, LOGIT_SUM] += tiles.logit_sum[:, strip].sum(0)
    if tiles.square_sum is not None:
        stats[:, SQUARE_SUM] = (2 * shifts).exp_().mul_(joined(SQUARE_SUM, tiles.square_sum)).sum(0)
    if tiles.max_logit is not None:
        stats[:, MAX_LOGIT] = joined(MAX_LOGIT, tiles.max_logit).amax(0)


def _finalize_extra_stats(all_stats: Tensor, z_target: Tensor, loss: Tensor, out: Tensor) -> None:
    """Fill `extra_stats`. The target joins the ranks' sums, which had left it out, as one more."""

    def with_target(column: int, value: float) -> Tensor:
        return F.pad(all_stats[..., column], (0, 0, 0, 1), value=value)

    maxima, sums = torch.cat([all_stats[..., ROW_MAX], z_target[None]]), with_target(SUM_EXP, 1)
    top, total = merge_sum_exp(maxima, sums)
    # If the target is the maximum, then lse - max is the loss, which keeps its relative accuracy.
    log_sum, shifts = torch.where(z_target == top, loss, total.log()), maxima - top
    entropy_sum = merge_entropy_sums(shifts, sums, with_target(ENTROPY_SUM, 0))
    square_sum = (2 * shifts).exp_().mul_(with_target(SQUARE_SUM, 1)).sum(0)
    is_top1 = all_stats[..., MAX_LOGIT].amax(0) > all_stats[..., ROW_MAX].amax(0)
    out[:, api.LOGPROB], out[:, api.LSE] = -loss, top + log_sum
    out[:, api.ENTROPY] = (log_sum - entropy_sum / total).clamp_(min=0)
    out[:, api.LOG_SUM_SQ_PROB] = square_sum.log() - 2 * log_sum
    out[:, api.IS_TOP1] = is_top1 & ~loss.isnan()
    out[:, api.TOTAL_LOGIT_SUM] = all_stats[..., LOGIT_SUM].sum(0)
    out[:, api.MAX], out[:, api.LOG_SUM], out[:, api.PICKED] = top, log_sum, z_target


def _rescale_(
    stored: Tensor,
    tile_maxima: Tensor,
    max_estimate: Tensor | None,
    block: VocabBlock,
    logit_scale: Tensor | None,
    coefs: DlogitsCoefs,
) -> None:
    """Turn what the forward GEMM stored into `dlogits`, except at the picked ids."""
    fp16_shift = FP16_SHIFT * (stored.dtype == torch.float16)
    scale = (coefs.row_stats[:, api.LOG2_SCALE, None] - fp16_shift).exp2()
    for index, cols in enumerate(spans(0, stored.shape[1], _BLOCK_N)):
        tile, tile_max = stored[:, cols], tile_maxima[index, :, None]
        if block.epilogue.stores_shifted:
            z, weights = api.as_shifted_logits(tile) + tile_max, cut(block.class_weight, cols)
            tile.copy_(dlogits_of(z, weights, logit_scale, coefs, block.epilogue))
            continue
        above = above_offset(tile_max[:, 0], max_estimate)[:, None]
        change = ((tile_max - coefs.row_stats[:, api.OFFSET, None]) - above).exp() * scale
        if coefs.center is not None:
            z = tile.to(change.dtype).mul(0.5**fp16_shift).log_().add_(tile_max - above)
            tile.copy_(entropy_factor(z, coefs).mul_(tile * change))
        else:
            tile.mul_(change if coefs.abc is None else change * coefs.abc[:, :1])


def _logit_strips(logits: Logits, tokens: Tokens | None = None) -> Iterator[tuple[slice, Tensor]]:
    """Yield copies of a few rows in acc_dtype: few enough for a CPU's cache, or to fill a GPU."""
    elements = 2**18 if logits.values.matrix.is_cpu else 2**22
    for strip in spans(0, len(logits.values.rows), elements // max(logits.width, 1)):
        u, scale = _read(logits.values, strip, logits.width), tokens and _logit_scale(tokens, strip)
        yield strip, to_logits_(u, scale, logits.epilogue)


def _read(source: IndexedRows, strip: slice, width: int) -> Tensor:
    return source.matrix[source.rows[strip], :width].to(acc_dtype_of(source.matrix.dtype))


def _write(out: IndexedRows, strip: slice, values: Tensor, padding: float = 0) -> None:
    rows, width = out.rows[strip], values.shape[1]
    out.matrix[rows, :width] = values.to(out.matrix.dtype)
    if width < out.matrix.shape[1]:
        out.matrix[:, width:].index_fill_(0, rows, padding)


def _locate(ids: Tensor, start: int, width: int) -> tuple[Tensor, Tensor]:
    """Return whether each id is among `width` classes from `start`, and its column or any other."""
    col = (ids - start).clamp(0, width - 1)
    return col == ids - start, col


def _put_(tile: Tensor, ids: Tensor, start: int, value: Tensor | float) -> None:
    """Write `value` in each row at its id, [n, 1], if `tile` has that class."""
    is_local, col = _locate(ids, start, tile.shape[1])
    rows = torch.arange(len(tile), device=tile.device)[:, None]
    tile[rows, col] = torch.where(is_local, value, tile[rows, col])


def _weighted_sum(z: Tensor, class_weight: Tensor | None) -> Tensor:
    return (z if class_weight is None else z * class_weight).sum(1)


def _id_grads(coefs: DlogitsCoefs) -> Tensor:
    return coefs.row_stats[:, api.TARGET_GRAD, None] if coefs.id_grads is None else coefs.id_grads


def _logit_scale(tokens: Tokens, strip: slice = slice(None)) -> Tensor | None:
    return None if tokens.logit_scale is None else tokens.logit_scale[strip, None]


def _or_lowest(values: Tensor | None, like: Tensor) -> Tensor:
    return torch.full_like(like, torch.finfo(like.dtype).min) if values is None else values
