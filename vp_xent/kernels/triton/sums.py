"""The arithmetic on each token: from tile sums to a rank's share, and from shares to the loss."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vp_xent.kernels.interface import Tiles, Tokens
from vp_xent.kernels.triton.common import (
    ENTRY,
    FACTOR,
    INF,
    LIFT,
    LOG2E,
    LOWEST,
    OFFSET,
    PICKED,
    SCALE,
    SHARE,
    TOP,
    TOTAL,
    WINDOW,
    as_operand,
    load_reference,
    own_slots,
    per_program,
)
from vp_xent.sizes import ceil_div


@triton.jit(do_not_specialize=["start", "n", "V"])
def _begin(
    x_ptr: tl.tensor,
    w_ptr: tl.tensor,
    labels_ptr: tl.tensor,
    shares_ptr: tl.tensor,
    x_down: tl.tensor,
    w_down: tl.tensor,
    w_across: tl.tensor,
    start: tl.tensor,
    n: tl.tensor,
    V: tl.tensor,
    H: tl.tensor,
    SLOTS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    slots = own_slots(SLOTS)
    row = tl.load(labels_ptr + slots, slots < n, -1)[:, None] - start
    terms = tl.zeros((SLOTS, DEPTH), tl.float32)
    for first in range(0, H, DEPTH):
        h = first + tl.arange(0, DEPTH)[None, :]
        wanted = (row >= 0) & (row < V) & (h < H)
        x = tl.load(x_ptr + slots[:, None] * x_down + h, wanted, 0.0)
        w = tl.load(w_ptr + row * w_down + h.to(tl.int64) * w_across, wanted, 0.0)
        terms += x.to(tl.float32) * as_operand(w, x.dtype)
    share_ptr = shares_ptr + slots * SHARE
    tl.store(share_ptr + TOP, LOWEST, slots < n)
    tl.store(share_ptr + TOTAL, 0.0, slots < n)
    tl.store(share_ptr + PICKED, tl.sum(terms, 1), slots < n)


def begin(x: Tensor, weight: Tensor, labels: Tensor, start: int) -> Tensor:
    n, slots = len(x), per_program(8)
    shares = x.new_empty(n, SHARE.value, dtype=torch.float32)
    strides = (x.stride(0), *weight.stride())
    _begin[(ceil_div(n, slots),)](
        x, weight, labels, shares, *strides, start, n, *weight.shape, SLOTS=slots, DEPTH=512
    )
    return shares


@triton.jit
def _add_up(
    top: tl.tensor, total: tl.tensor, tops: tl.tensor, totals: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Add pairs, [pairs, slots], to a running (top, total)."""
    new = tl.maximum(top, tl.max(tops, 0))
    return new, total * tl.exp(top - new) + tl.sum(totals * tl.exp(tops - new[None, :]), 0)


@triton.jit(do_not_specialize=["tiles", "n"])
def _merge(
    offsets_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    shares_ptr: tl.tensor,
    tiles: tl.tensor,
    n: tl.tensor,
    SLOTS: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    slots = own_slots(SLOTS)
    share_ptr = shares_ptr + slots * SHARE
    top = tl.load(share_ptr + TOP, slots < n, 0.0)
    total = tl.load(share_ptr + TOTAL, slots < n, 0.0)
    for first in range(0, tiles, TILES):
        tile = (first + tl.arange(0, TILES)).to(tl.int64)[:, None]
        at, inside = tile * n + slots[None, :], (tile < tiles) & (slots < n)[None, :]
        offsets, sums = (
            tl.load(offsets_ptr + at, inside, LOWEST),
            tl.load(sums_ptr + at, inside, 0.0),
        )
        top, total = _add_up(top, total, offsets, sums)
    tl.store(share_ptr + TOP, top, slots < n)
    tl.store(share_ptr + TOTAL, total, slots < n)


def merge(tiles: Tiles, shares: Tensor) -> None:
    slots = per_program(32)
    _merge[(ceil_div(len(shares), slots),)](
        *tiles, shares, *tiles.sums.shape, SLOTS=slots, TILES=128, num_warps=8
    )


@triton.jit
def _log1p(value: tl.tensor) -> tl.tensor:
    """Kahan's form: the quotient undoes the rounding of 1 + value."""
    grown = 1.0 + value
    return tl.where(grown == 1.0, value, tl.log(grown) * (value / (grown - 1.0)))


@triton.jit(do_not_specialize=["ranks", "n"])
def _conclude(
    shares_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    labels_ptr: tl.tensor,
    reference_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    losses_ptr: tl.tensor,
    ranks: tl.tensor,
    n: tl.tensor,
    HEADROOM: tl.constexpr,
    SLOTS: tl.constexpr,
    RANKS: tl.constexpr,
) -> None:
    slots = own_slots(SLOTS)
    inside = slots < n
    top = tl.full((SLOTS,), LOWEST, tl.float32)
    total = tl.zeros((SLOTS,), tl.float32)
    picked = tl.zeros((SLOTS,), tl.float32)
    for first in range(0, ranks, RANKS):
        rank = (first + tl.arange(0, RANKS)).to(tl.int64)[:, None]
        share_ptr = shares_ptr + (rank * n + slots[None, :]) * SHARE
        sent = (rank < ranks) & inside[None, :]
        tops, totals = tl.load(share_ptr + TOP, sent, LOWEST), tl.load(share_ptr + TOTAL, sent, 0.0)
        top, total = _add_up(top, total, tops, totals)
        picked += tl.sum(tl.load(share_ptr + PICKED, sent, 0.0), 0)

    log_total = tl.log(total)
    gap = (top - picked) + log_total
    gap = tl.where(picked == INF, picked - picked, gap)  # softmax is NaN there, not certain
    small = tl.exp(-tl.abs(gap))
    loss = tl.maximum(gap, 0.0) + _log1p(small)
    miss = tl.where(gap > 0, 1.0, small) / (1.0 + small)

    reference = load_reference(reference_ptr, slots, inside)
    stays = (top - reference) + log_total < WINDOW - 1  # stricter than a tile's own test
    others = tl.where(stays, total * tl.exp(top - reference), 2.0**HEADROOM)
    factor = tl.where(total == 0, miss, miss / others)

    scored = tl.load(labels_ptr + slots, inside, -1) >= 0
    scale_ptr = scales_ptr + slots * SCALE
    tl.store(scale_ptr + OFFSET, tl.where(stays, reference, top), inside)
    tl.store(scale_ptr + LIFT, tl.where(stays, 0.0, HEADROOM - log_total * LOG2E), inside)
    tl.store(scale_ptr + ENTRY, -others, inside)
    tl.store(scale_ptr + FACTOR, tl.where(scored, factor, 0.0), inside)
    positions = tl.load(positions_ptr + slots, inside, 0)
    tl.store(losses_ptr + positions, tl.where(scored, loss, 0.0), inside)


def conclude(
    shares: Tensor,
    tokens: Tokens,
    reference: Tensor | None,
    lift: int,
    scales: Tensor,
    losses: Tensor,
) -> None:
    (ranks, n, _), slots = shares.shape, 128
    tensors = (shares, tokens.positions, tokens.labels, reference, scales, losses)
    _conclude[(ceil_div(n, slots),)](*tensors, ranks, n, HEADROOM=lift, SLOTS=slots, RANKS=8)
