"""The kernels on each token's few numbers: from the tiles' sums to the loss, and back."""

import triton
import triton.language as tl
from torch import Tensor

from vp_xent.config import ROW_ALIGNMENT, ceil_div, round_up
from vp_xent.kernels import api
from vp_xent.kernels.api import Epilogue, StoredLogits, TileStats, Tokens
from vp_xent.kernels.triton.common import (
    ENTROPY_SUM,
    INF,
    LOG2_SCALE,
    LOG2E,
    LOGIT_SUM,
    LOSS,
    LOWEST,
    MAX_LOGIT,
    MIN_LOGPROB,
    NUM_ROW_STATS,
    OFFSET,
    RESCALE_THRESHOLD,
    ROW_MAX,
    ROW_SCALE,
    SQUARE_SUM,
    SUM_EXP,
    TARGET_GRAD,
    TARGET_LOGIT,
    load_or,
    program_rows,
    rows_per_program,
)
from vp_xent.kernels.triton.epilogue import softcap_grad
from vp_xent.kernels.triton.launcher import gemm_config, gpu_of, launch
from vp_xent.kernels.triton.rows import FIX_DLOGITS_BLOCK_M, _fix_dlogits_kernel

_REDUCED_ROWS = rows_per_program(32)
# The columns of `extra_stats`.
_LOGPROB, _LSE, _ENTROPY = map(tl.constexpr, (api.LOGPROB, api.LSE, api.ENTROPY))
_LOG_SUM_SQ_PROB, _IS_TOP1 = tl.constexpr(api.LOG_SUM_SQ_PROB), tl.constexpr(api.IS_TOP1)
_TOTAL_LOGIT_SUM, _PICKED = tl.constexpr(api.TOTAL_LOGIT_SUM), tl.constexpr(api.PICKED)
_MAX, _LOG_SUM = tl.constexpr(api.MAX), tl.constexpr(api.LOG_SUM)


@triton.jit
def _merge_sum_exp(
    row_max: tl.tensor, sum_exp: tl.tensor, maxima: tl.tensor, sums: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Merge more pairs, [pairs, rows], into a running (row_max, sum_exp)."""
    new_max = tl.maximum(row_max, tl.max(maxima, 0))
    more = tl.sum(sums * tl.exp(maxima - new_max[None, :]), 0)
    return new_max, sum_exp * tl.exp(row_max - new_max) + more


@triton.jit
def _shift_entropy_sum(entropy_sum: tl.tensor, sum_exp: tl.tensor, shift: tl.tensor) -> tl.tensor:
    """Restate an `entropy_sum` against a new maximum. `shift` is the old maximum less the new."""
    return (entropy_sum + sum_exp * tl.maximum(shift, MIN_LOGPROB)) * tl.exp(shift)


@triton.jit(do_not_specialize=["stride_tiles", "num_tiles", "n"])
def _reduce_tiles_kernel(
    tiles: TileStats,
    partial_stats_ptr: tl.tensor,
    stride_stats: tl.tensor,
    stride_tiles: tl.tensor,
    num_tiles: tl.tensor,
    n: tl.tensor,
    BLOCK_M: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    """Merge the tiles' sums, [num_tiles, n], into this rank's `partial_stats`, [n, 3 or more]."""
    rows = program_rows(BLOCK_M)
    stats_ptr, in_rows = partial_stats_ptr + rows * stride_stats, rows < n
    row_max = tl.load(stats_ptr + ROW_MAX, in_rows, 0.0)
    sum_exp = tl.load(stats_ptr + SUM_EXP, in_rows, 0.0)
    if tiles.entropy_sum is not None:
        entropy_sum = tl.load(stats_ptr + ENTROPY_SUM, in_rows, 0.0)
    if tiles.logit_sum is not None:
        logit_sum = tl.load(stats_ptr + LOGIT_SUM, in_rows, 0.0)
    if tiles.square_sum is not None:
        square_sum = tl.load(stats_ptr + SQUARE_SUM, in_rows, 0.0)
    if tiles.max_logit is not None:
        max_logit = tl.load(stats_ptr + MAX_LOGIT, in_rows, 0.0)

    for first in range(0, num_tiles, TILES):
        tile = (first + tl.arange(0, TILES)).to(tl.int64)[:, None]
        at, mask = tile * stride_tiles + rows[None, :], (tile < num_tiles) & in_rows[None, :]
        maxima = tl.load(tiles.tile_max + at, mask, LOWEST)
        sums = tl.load(tiles.sum_exp + at, mask, 0.0)
        new_max, new_sum = _merge_sum_exp(row_max, sum_exp, maxima, sums)
        shift, shifts = row_max - new_max, maxima - new_max[None, :]
        if tiles.entropy_sum is not None:
            more = _shift_entropy_sum(tl.load(tiles.entropy_sum + at, mask, 0.0), sums, shifts)
            entropy_sum = _shift_entropy_sum(entropy_sum, sum_exp, shift) + tl.sum(more, 0)
        if tiles.logit_sum is not None:
            logit_sum += tl.sum(tl.load(tiles.logit_sum + at, mask, 0.0), 0)
        if tiles.square_sum is not None:
            more = tl.load(tiles.square_sum + at, mask, 0.0) * tl.exp(2 * shifts)
            square_sum = square_sum * tl.exp(2 * shift) + tl.sum(more, 0)
        if tiles.max_logit is not None:
            more = tl.load(tiles.max_logit + at, mask, LOWEST)
            max_logit = tl.maximum(max_logit, tl.max(more, 0))
        row_max, sum_exp = new_max, new_sum

    tl.debug_barrier()  # Every thread that shares a row must have read its old sums.
    tl.store(stats_ptr + ROW_MAX, row_max, in_rows)
    tl.store(stats_ptr + SUM_EXP, sum_exp, in_rows)
    if tiles.entropy_sum is not None:
        tl.store(stats_ptr + ENTROPY_SUM, entropy_sum, in_rows)
    if tiles.logit_sum is not None:
        tl.store(stats_ptr + LOGIT_SUM, logit_sum, in_rows)
    if tiles.square_sum is not None:
        tl.store(stats_ptr + SQUARE_SUM, square_sum, in_rows)
    if tiles.max_logit is not None:
        tl.store(stats_ptr + MAX_LOGIT, max_logit, in_rows)


def reduce_tiles(tiles: TileStats, partial_stats: Tensor) -> None:
    num_tiles, n = tiles.sum_exp.shape
    launch(
        _reduce_tiles_kernel,
        ceil_div(n, _REDUCED_ROWS),
        *(tiles, partial_stats, partial_stats.stride(0), n, num_tiles, n),
        BLOCK_M=_REDUCED_ROWS,
        TILES=128,
        num_warps=8,
    )


@triton.jit(
    do_not_specialize=["num_ranks", "n", "stride_tiles", "num_tiles", "vocab_start", "V"],
)
def _finalize_lse_kernel(
    labels_ptr: tl.tensor,
    logit_scale_ptr: tl.tensor,
    softcap_scale: tl.tensor,
    row_stats_ptr: tl.tensor,
    extra_ptr: tl.tensor,
    stride_extra: tl.tensor,
    all_stats_ptr: tl.tensor,
    num_ranks: tl.tensor,
    n: tl.tensor,
    stride_stats: tl.tensor,
    tiles: TileStats,
    max_estimate_ptr: tl.tensor,
    tile_max_ptr: tl.tensor,
    num_tiles: tl.tensor,
    stride_tiles: tl.tensor,
    exp_logits_ptr: tl.tensor,
    stride_m: tl.tensor,
    padded_V: tl.tensor,
    vocab_start: tl.tensor,
    V: tl.tensor,
    REDUCES: tl.constexpr,
    FP16_SHIFT: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Merge all ranks' `partial_stats`, [num_ranks, n, 3 or more], into `row_stats`, [n, 5].

    With `REDUCES` the `tiles` are reduced first, and with `exp_logits_ptr` those are fixed up
    after. Each of the three steps needs only this program's rows.
    """
    if REDUCES:
        _reduce_tiles_kernel(
            tiles, all_stats_ptr, stride_stats, stride_tiles, num_tiles, n, BLOCK_M, 128
        )
        tl.debug_barrier()

    rows = program_rows(BLOCK_M)
    in_rows = rows < n
    row_max = tl.full((BLOCK_M,), LOWEST, tl.float32)
    sum_exp, z_target = tl.zeros((BLOCK_M,), tl.float32), tl.zeros((BLOCK_M,), tl.float32)
    for first in range(0, num_ranks, 8):
        ptrs, mask = _eight_ranks(all_stats_ptr, stride_stats, first, num_ranks, rows, n)
        maxima, sums = tl.load(ptrs + ROW_MAX, mask, LOWEST), tl.load(ptrs + SUM_EXP, mask, 0.0)
        row_max, sum_exp = _merge_sum_exp(row_max, sum_exp, maxima, sums)
        z_target += tl.sum(tl.load(ptrs + TARGET_LOGIT, mask, 0.0), 0)

    # loss = softplus(gap) and miss = sigmoid(gap), where gap = log(sum over the others) - z_target.
    log_sum = tl.log(sum_exp)
    gap = (row_max - z_target) + log_sum
    gap = tl.where(z_target == INF, z_target - z_target, gap)  # The softmax is NaN there, not 1.
    small = tl.exp(-tl.abs(gap))
    grown = 1.0 + small  # In Kahan's log1p, the quotient undoes the rounding of this sum.
    log1p = tl.where(grown == 1.0, small, tl.log(grown) * (small / (grown - 1.0)))
    loss, miss = tl.maximum(gap, 0.0) + log1p, tl.where(gap > 0, 1.0, small) / grown

    # This test is stricter than a tile's, so a row that passes has one offset in all its tiles.
    estimate = load_or(max_estimate_ptr, rows, in_rows, LOWEST)
    in_range = (row_max - estimate) + log_sum < RESCALE_THRESHOLD - 1
    stored_sum = tl.where(in_range, sum_exp * tl.exp(row_max - estimate), 2.0**FP16_SHIFT)
    logit_scale = load_or(logit_scale_ptr, rows, in_rows, 1.0)
    target_grad = softcap_grad(-stored_sum, z_target, logit_scale, softcap_scale)
    row_scale = tl.where(sum_exp == 0, miss, miss / stored_sum)

    valid = tl.load(labels_ptr + rows, in_rows, -1) >= 0
    out_ptr = row_stats_ptr + rows * NUM_ROW_STATS
    tl.store(out_ptr + OFFSET, tl.where(in_range, estimate, row_max), in_rows)
    tl.store(out_ptr + LOG2_SCALE, tl.where(in_range, 0.0, FP16_SHIFT - log_sum * LOG2E), in_rows)
    tl.store(out_ptr + TARGET_GRAD, target_grad, in_rows)
    tl.store(out_ptr + ROW_SCALE, tl.where(valid, row_scale, 0.0), in_rows)
    tl.store(out_ptr + LOSS, tl.where(valid, loss, 0.0), in_rows)

    if extra_ptr is not None:
        _finalize_extra_stats(
            extra_ptr + rows * stride_extra, all_stats_ptr, stride_stats, num_ranks, rows, n,
            row_max, sum_exp, z_target, loss,
        )  # fmt: skip
    if exp_logits_ptr is not None:
        tl.debug_barrier()
        _fix_dlogits_kernel(
            exp_logits_ptr, labels_ptr, None, None, row_stats_ptr, None, None, None, None,
            tile_max_ptr, max_estimate_ptr, None, stride_m, padded_V, stride_tiles, NUM_ROW_STATS,
            1, vocab_start, n, V, False, FP16_SHIFT, BLOCK_N, BLOCK_M, 4,
        )  # fmt: skip


@triton.jit
def _eight_ranks(
    all_stats_ptr: tl.tensor,
    stride_stats: tl.tensor,
    first: tl.tensor,
    num_ranks: tl.tensor,
    rows: tl.tensor,
    n: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """Return pointers to the `partial_stats` of the ranks from `first`, [8, rows], and a mask."""
    rank = (first + tl.arange(0, 8)).to(tl.int64)[:, None]
    ptrs = all_stats_ptr + (rank * n + rows[None, :]) * stride_stats
    return ptrs, (rank < num_ranks) & (rows < n)[None, :]


@triton.jit
def _finalize_extra_stats(
    out_ptr: tl.tensor,
    all_stats_ptr: tl.tensor,
    stride_stats: tl.tensor,
    num_ranks: tl.tensor,
    rows: tl.tensor,
    n: tl.tensor,
    row_max: tl.tensor,
    sum_exp: tl.tensor,
    z_target: tl.tensor,
    loss: tl.tensor,
) -> None:
    """Fill these rows of `extra_stats`. The target now joins the sums that had left it out."""
    top = tl.maximum(row_max, z_target)
    exp_target = tl.exp(z_target - top)
    entropy_sum = exp_target * tl.maximum(z_target - top, MIN_LOGPROB)
    logit_sum, square_sum, max_logit = tl.zeros_like(top), exp_target * exp_target, row_max
    for first in range(0, num_ranks, 8):
        ptrs, mask = _eight_ranks(all_stats_ptr, stride_stats, first, num_ranks, rows, n)
        shifts = tl.load(ptrs + ROW_MAX, mask, LOWEST) - top[None, :]
        sums, more = tl.load(ptrs + SUM_EXP, mask, 0.0), tl.load(ptrs + ENTROPY_SUM, mask, 0.0)
        entropy_sum += tl.sum(_shift_entropy_sum(more, sums, shifts), 0)
        logit_sum += tl.sum(tl.load(ptrs + LOGIT_SUM, mask, 0.0), 0)
        square_sum += tl.sum(tl.load(ptrs + SQUARE_SUM, mask, 0.0) * tl.exp(2 * shifts), 0)
        max_logit = tl.maximum(max_logit, tl.max(tl.load(ptrs + MAX_LOGIT, mask, LOWEST), 0))

    # If the target is the maximum, then lse - max is the loss, which keeps its relative accuracy.
    total = sum_exp * tl.exp(row_max - top) + exp_target
    log_sum = tl.where(z_target == top, loss, tl.log(total))
    entropy, in_rows = log_sum - entropy_sum / total, rows < n
    tl.store(out_ptr + _LOGPROB, -loss, in_rows)
    tl.store(out_ptr + _LSE, top + log_sum, in_rows)
    tl.store(out_ptr + _ENTROPY, tl.where(entropy < 0, 0.0, entropy), in_rows)
    tl.store(out_ptr + _LOG_SUM_SQ_PROB, tl.log(square_sum) - 2 * log_sum, in_rows)
    # Both maxima come from the GEMM, so a class whose row equals the target's is an exact tie.
    tl.store(out_ptr + _IS_TOP1, ((max_logit > row_max) & (loss == loss)).to(tl.float32), in_rows)
    tl.store(out_ptr + _TOTAL_LOGIT_SUM, logit_sum, in_rows)
    tl.store(out_ptr + _MAX, top, in_rows)
    tl.store(out_ptr + _LOG_SUM, log_sum, in_rows)
    tl.store(out_ptr + _PICKED, z_target, in_rows)


def finalize_lse(
    all_stats: Tensor,
    tokens: Tokens,
    epilogue: Epilogue,
    row_stats: Tensor,
    extra_stats: Tensor | None = None,
    stored: StoredLogits | None = None,
    tiles: TileStats | None = None,
) -> None:
    stored = stored or StoredLogits(fp16_shift=0)
    exp_logits, block_m, block_n = stored.exp_logits, 128 if tiles is None else _REDUCED_ROWS, 0
    maxima = stored.tile_maxima if tiles is None else tiles.tile_max
    width = 0 if exp_logits is None else exp_logits.shape[1]
    # A rank with an empty shard has no `exp_logits`, but must add in the same order as the others.
    if exp_logits is not None or (extra_stats is None and len(all_stats) > 1):
        block_m = FIX_DLOGITS_BLOCK_M
    if exp_logits is not None:
        block_n = gemm_config(gpu_of(exp_logits.device).major, exp_logits.dtype).block_n
    launch(
        _finalize_lse_kernel,
        ceil_div(tokens.size, block_m),
        *(tokens.labels, tokens.logit_scale, epilogue.softcap_scale, row_stats),
        *(extra_stats, 0 if extra_stats is None else extra_stats.stride(0)),
        *(all_stats, *all_stats.shape, tiles, stored.max_estimate),
        *((None, 0, 0) if maxima is None else (maxima, *maxima.shape)),
        *(exp_logits, 0 if exp_logits is None else exp_logits.stride(0)),
        *(round_up(width, ROW_ALIGNMENT), stored.vocab_start, width),
        REDUCES=tiles is not None,
        FP16_SHIFT=stored.fp16_shift,
        BLOCK_M=block_m,
        BLOCK_N=block_n,
        num_warps=8,
    )


@triton.jit(do_not_specialize=["n"])
def _sum_losses_kernel(
    row_stats_ptr: tl.tensor,
    divisor_ptr: tl.tensor,
    out_ptr: tl.tensor,
    n: tl.tensor,
    BLOCK_M: tl.constexpr,
) -> None:
    """Write the sum of the `n` losses over the divisor. One program adds them all, in float64."""
    sums = tl.zeros((BLOCK_M,), tl.float64)
    for first in range(0, n, BLOCK_M):
        rows = first + program_rows(BLOCK_M)
        sums += tl.load(row_stats_ptr + rows * NUM_ROW_STATS + LOSS, rows < n, 0.0).to(tl.float64)
    tl.store(out_ptr, (tl.sum(sums, 0) / tl.load(divisor_ptr).to(tl.float64)).to(tl.float32))


def sum_losses(row_stats: Tensor, divisor: Tensor) -> Tensor:
    out, n = row_stats.new_empty(()), row_stats.shape[0]
    launch(_sum_losses_kernel, 1, row_stats, divisor, out, n, BLOCK_M=8192, num_warps=16)
    return out


@triton.jit(do_not_specialize=["n"], do_not_specialize_on_alignment=["grad_output_ptr"])
def _row_scales_kernel(
    row_stats_ptr: tl.tensor,
    grad_output_ptr: tl.tensor,
    divisor_ptr: tl.tensor,
    out_ptr: tl.tensor,
    n: tl.tensor,
    BLOCK_M: tl.constexpr,
) -> None:
    """Write each row's ROW_SCALE times `grad_output / divisor` to `out`, [n]."""
    rows = program_rows(BLOCK_M)
    grad = tl.div_rn(tl.load(grad_output_ptr), tl.load(divisor_ptr))
    row_scale = tl.load(row_stats_ptr + rows * NUM_ROW_STATS + ROW_SCALE, rows < n)
    tl.store(out_ptr + rows, row_scale * grad, rows < n)


def row_scales(row_stats: Tensor, grad_output: Tensor, divisor: Tensor) -> Tensor:
    n = row_stats.shape[0]
    out = row_stats.new_empty(n)
    launch(
        _row_scales_kernel, ceil_div(n, 512), row_stats, grad_output, divisor, out, n, BLOCK_M=512
    )
    return out
