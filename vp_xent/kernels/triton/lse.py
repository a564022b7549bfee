"""The arithmetic on each token: from tile sums to a rank's share, and from shares to the loss."""

import triton
import triton.language as tl
from torch import Tensor

from vp_xent.kernels.api import Form, TileStats, Tokens
from vp_xent.kernels.triton.algebra import sloped
from vp_xent.kernels.triton.common import (
    AUX_SUM,
    GATHERED,
    INF,
    LOG2_SCALE,
    LOG2E,
    LOSS,
    LOWEST,
    MIN_LOGPROB,
    NUM_ROW_STATS,
    OFFSET,
    RESCALE_THRESHOLD,
    ROW_MAX,
    ROW_SCALE,
    SUM_EXP,
    TARGET_GRAD,
    load_or,
    per_program,
    program_rows,
)
from vp_xent.kernels.triton.launcher import launch
from vp_xent.sizes import ceil_div


@triton.jit
def _add_up(
    top: tl.tensor, total: tl.tensor, tops: tl.tensor, totals: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Add pairs, [pairs, slots], to a running (top, total)."""
    new = tl.maximum(top, tl.max(tops, 0))
    return new, total * tl.exp(top - new) + tl.sum(totals * tl.exp(tops - new[None, :]), 0)


@triton.jit
def _moved(moment: tl.tensor, total: tl.tensor, drop: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """A moment against a new top, which its own is `drop` below."""
    if KIND == "entropy":
        moment = (moment + total * tl.maximum(drop, MIN_LOGPROB)) * tl.exp(drop)
    return moment


@triton.jit(do_not_specialize=["tiles", "n"])
def _reduce_tiles_kernel(
    offsets_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    moments_ptr: tl.tensor,
    shares_ptr: tl.tensor,
    shares_down: tl.tensor,
    tiles: tl.tensor,
    n: tl.tensor,
    KIND: tl.constexpr,
    SLOTS: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    slots = program_rows(SLOTS)
    share_ptr = shares_ptr + slots * shares_down
    top = tl.load(share_ptr + ROW_MAX, slots < n, 0.0)
    total = tl.load(share_ptr + SUM_EXP, slots < n, 0.0)
    moment = tl.load(share_ptr + AUX_SUM, slots < n, 0.0)
    for first in range(0, tiles, TILES):
        tile = (first + tl.arange(0, TILES)).to(tl.int64)[:, None]
        at, inside = tile * n + slots[None, :], (tile < tiles) & (slots < n)[None, :]
        offsets = tl.load(offsets_ptr + at, inside, LOWEST)
        sums = tl.load(sums_ptr + at, inside, 0.0)
        new_top, new_total = _add_up(top, total, offsets, sums)
        if moments_ptr is not None:
            moments = tl.load(moments_ptr + at, inside, 0.0)
            moments = _moved(moments, sums, offsets - new_top[None, :], KIND)
            moment = _moved(moment, total, top - new_top, KIND) + tl.sum(moments, 0)
        top, total = new_top, new_total
    tl.store(share_ptr + ROW_MAX, top, slots < n)
    tl.store(share_ptr + SUM_EXP, total, slots < n)
    tl.store(share_ptr + AUX_SUM, moment, slots < n)


def merge(tiles: TileStats, form: Form, partial_stats: Tensor) -> None:
    (count, n), slots = tiles.sums.shape, per_program(32)
    tensors = tiles.offsets, tiles.sums, tiles.moments, partial_stats
    launch(
        _reduce_tiles_kernel,
        ceil_div(n, slots),
        *tensors,
        partial_stats.stride(0),
        count,
        n,
        KIND=form.moment,
        SLOTS=slots,
        TILES=128,
        num_warps=8,
    )


@triton.jit
def _log1p(value: tl.tensor) -> tl.tensor:
    """Kahan's form: the quotient undoes the rounding of 1 + value."""
    grown = 1.0 + value
    return tl.where(grown == 1.0, value, tl.log(grown) * (value / (grown - 1.0)))


@triton.jit(do_not_specialize=["ranks", "n"])
def _finalize_lse_kernel(
    shares_ptr: tl.tensor,
    labels_ptr: tl.tensor,
    gain_ptr: tl.tensor,
    reference_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    softcap_scale: tl.tensor,
    ranks: tl.tensor,
    n: tl.tensor,
    shares_down: tl.tensor,
    FP16_SHIFT: tl.constexpr,
    SLOTS: tl.constexpr,
    RANKS: tl.constexpr,
) -> None:
    slots = program_rows(SLOTS)
    inside = slots < n
    top = tl.full((SLOTS,), LOWEST, tl.float32)
    total = tl.zeros((SLOTS,), tl.float32)
    picked = tl.zeros((SLOTS,), tl.float32)
    for first in range(0, ranks, RANKS):
        rank = (first + tl.arange(0, RANKS)).to(tl.int64)[:, None]
        share_ptr = shares_ptr + (rank * n + slots[None, :]) * shares_down
        sent = (rank < ranks) & inside[None, :]
        tops, totals = (
            tl.load(share_ptr + ROW_MAX, sent, LOWEST),
            tl.load(share_ptr + SUM_EXP, sent, 0.0),
        )
        top, total = _add_up(top, total, tops, totals)
        picked += tl.sum(tl.load(share_ptr + GATHERED, sent, 0.0), 0)

    log_total = tl.log(total)
    gap = (top - picked) + log_total
    gap = tl.where(picked == INF, picked - picked, gap)  # softmax is NaN there, not certain
    small = tl.exp(-tl.abs(gap))
    loss = tl.maximum(gap, 0.0) + _log1p(small)
    miss = tl.where(gap > 0, 1.0, small) / (1.0 + small)

    reference = load_or(reference_ptr, slots, inside, LOWEST)
    stays = (top - reference) + log_total < RESCALE_THRESHOLD - 1  # stricter than a tile's own test
    others = tl.where(stays, total * tl.exp(top - reference), 2.0**FP16_SHIFT)
    entry = sloped(-others, picked, load_or(gain_ptr, slots, inside, 1.0), softcap_scale)
    factor = tl.where(total == 0, miss, miss / others)

    scored = tl.load(labels_ptr + slots, inside, -1) >= 0
    scale_ptr = scales_ptr + slots * NUM_ROW_STATS
    tl.store(scale_ptr + OFFSET, tl.where(stays, reference, top), inside)
    tl.store(scale_ptr + LOG2_SCALE, tl.where(stays, 0.0, FP16_SHIFT - log_total * LOG2E), inside)
    tl.store(scale_ptr + TARGET_GRAD, entry, inside)
    tl.store(scale_ptr + ROW_SCALE, tl.where(scored, factor, 0.0), inside)
    tl.store(scale_ptr + LOSS, tl.where(scored, loss, 0.0), inside)


def finalize_lse(
    partial_stats: Tensor,
    tokens: Tokens,
    form: Form,
    reference: Tensor | None,
    lift: int,
    scales: Tensor,
) -> None:
    tensors, slots = (partial_stats, tokens.labels, tokens.gain, reference, scales), 128
    launch(
        _finalize_lse_kernel,
        ceil_div(tokens.size, slots),
        *tensors,
        form.softcap_scale,
        *partial_stats.shape,
        FP16_SHIFT=lift,
        SLOTS=slots,
        RANKS=8,
    )
