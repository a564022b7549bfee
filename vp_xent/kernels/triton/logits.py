"""The passes over logits that already exist. Each program loads one tile, and loops over nothing.

The loss's tiles end in the first product's own epilogue, which holds the options' arithmetic.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from vp_xent.kernels import api
from vp_xent.kernels.api import Rows, TileStats, Tokens
from vp_xent.kernels.passes import Logits, Passes, Softmax
from vp_xent.kernels.triton import lse
from vp_xent.kernels.triton.algebra import activate
from vp_xent.kernels.triton.common import (
    AUX_SUM,
    GATHERED,
    INF,
    INTERPRETED,
    LOG2E,
    LOWEST,
    NUM_ROW_STATS,
    ROW_MAX,
    SUM_EXP,
    TARGET_GRAD,
    narrow,
    per_program,
)
from vp_xent.kernels.triton.epilogue import EpilogueArgs, finish, of_slots
from vp_xent.kernels.triton.launcher import launch
from vp_xent.sizes import ceil_div
from vp_xent.tables import Table

# A tile's rows and its most columns. With 64 logits for each thread, its reductions cost little.
HEIGHT, WIDEST = per_program(1), 1024 if INTERPRETED else 8192
_PER_WARP = 32 * 64


@triton.jit
def _own_tile(across: tl.tensor, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr) -> tuple[Any, ...]:
    """This program's slots, its tile's number in their rows, and the columns within the tile."""
    slots = (tl.program_id(0) // across).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    return slots, tl.program_id(0) % across, tl.arange(0, BLOCK_N)


@triton.jit
def _address(table: tl.tuple, slots: tl.tensor, columns: tl.tensor, n: tl.tensor) -> tl.tensor:
    """Of `columns`, [1 or BLOCK_M, any], in the rows of `slots`."""
    values_ptr, rows_ptr, down, along = table
    rows = tl.load(rows_ptr + slots, slots < n, 0)
    return values_ptr + rows[:, None] * down + columns.to(tl.int64) * along


@triton.jit
def _discard(values: tl.tensor) -> None:
    pass


@triton.jit(do_not_specialize=["start", "n", "across"])
def _read(
    logits: tl.tuple,
    task: EpilogueArgs,
    shares_ptr: tl.tensor,
    start: tl.tensor,
    V: tl.tensor,
    padded: tl.tensor,
    n: tl.tensor,
    across: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    slots, j, columns = _own_tile(across, BLOCK_M, BLOCK_N)
    _, labels, gain, reference = of_slots(task, slots, n)
    label, first, tile = labels[:, None], j * BLOCK_N, (columns, j, start, n, V)
    at = (first + columns)[None, :]
    u = tl.load(_address(logits, slots, at, n), (label >= 0) & (at < padded)).to(tl.float32)
    if tl.max(((labels >= start + first) & (labels - start - first < BLOCK_N)).to(tl.int32), 0):
        finish(u, task, (slots, labels, gain, reference), *tile, _discard, (), True)
    elif tl.max(labels, 0) >= 0:
        # Given a label that is plainly elsewhere, the compiler drops a fifth of the instructions.
        elsewhere = tl.zeros_like(labels) + (start + first - 1)
        finish(u, task, (slots, elsewhere, gain, reference), *tile, _discard, (), True)

    if j == 0:  # the shares, with sums that are empty until the tiles are merged in
        held = (label >= start) & (label - start < V)
        picked = tl.load(_address(logits, slots, label - start, n), held, 0.0).to(tl.float32)
        picked = tl.where(held, activate(picked, gain[:, None], task.softcap_scale), 0.0)
        share_ptr, inside = shares_ptr + slots[:, None] * (GATHERED + 1), slots[:, None] < n
        tl.store(share_ptr + ROW_MAX, LOWEST, inside)
        tl.store(share_ptr + SUM_EXP, 0.0, inside)
        tl.store(share_ptr + AUX_SUM, 0.0, inside)
        tl.store(share_ptr + GATHERED, picked, inside)


@triton.jit
def _store_gradient(
    e: tl.tensor,
    address: tl.tensor,
    inside: tl.tensor,
    counts: tl.tensor,
    is_label: tl.tensor,
    entry: tl.tensor,
    factor: tl.tensor,
) -> None:
    gradient = tl.where(counts, tl.where(is_label, entry, e) * factor, 0.0)
    tl.store(address, narrow(gradient, address.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["start", "n", "across"])
def _differentiate(
    logits: tl.tuple,
    out: tl.tuple,
    task: EpilogueArgs,
    entries_ptr: tl.tensor,
    factor_ptr: tl.tensor,
    start: tl.tensor,
    V: tl.tensor,
    padded: tl.tensor,
    n: tl.tensor,
    across: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    slots, j, columns = _own_tile(across, BLOCK_M, BLOCK_N)
    rows = of_slots(task, slots, n)
    _, labels, _, _ = rows
    label, at = labels[:, None], (j * BLOCK_N + columns)[None, :]
    slot, counts = slots[:, None], (label >= 0) & (at < V)
    u = tl.load(_address(logits, slots, at, n), (label >= 0) & (at < padded)).to(tl.float32)
    if entries_ptr is None:
        entry = tl.load(task.scales + slot * NUM_ROW_STATS + TARGET_GRAD, slot < n)
    else:
        entry = tl.load(entries_ptr + slot, slot < n)
    factor, inside = tl.load(factor_ptr + slot, slot < n), (slot < n) & (at < padded)
    place = _address(out, slots, at, n), inside, counts, at == label - start, entry, factor
    finish(u, task, rows, columns, j, start, n, V, _store_gradient, place, True)


@triton.jit
def _logprobs(
    logits: tl.tuple,
    norms_ptr: tl.tensor,
    slots: tl.tensor,
    at: tl.tensor,
    held: tl.tensor,
    n: tl.tensor,
) -> tl.tensor:
    z = tl.load(_address(logits, slots, at, n), held).to(tl.float32)
    norm_ptr, inside = norms_ptr + 2 * slots[:, None], slots[:, None] < n
    return (z - tl.load(norm_ptr, inside)) - tl.load(norm_ptr + 1, inside)


@triton.jit(do_not_specialize=["n", "across"])
def _weigh(
    logits: tl.tuple,
    grad_output: tl.tuple,
    norms_ptr: tl.tensor,
    parts_ptr: tl.tensor,
    V: tl.tensor,
    padded: tl.tensor,
    n: tl.tensor,
    across: tl.tensor,
    LOG: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    slots, j, columns = _own_tile(across, BLOCK_M, BLOCK_N)
    at = (j * BLOCK_N + columns)[None, :]
    held = (slots[:, None] < n) & (at < padded)
    pulls = tl.load(_address(grad_output, slots, at, n), held).to(tl.float32)
    if not LOG:
        pulls *= tl.exp2(_logprobs(logits, norms_ptr, slots, at, held, n) * LOG2E)
    tl.store(parts_ptr + slots * across + j, tl.sum(tl.where(at < V, pulls, 0.0), 1), slots < n)


@triton.jit(do_not_specialize=["n", "across"])
def _normalise(
    logits: tl.tuple,
    out: tl.tuple,
    grad_output: tl.tuple,
    norms_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    V: tl.tensor,
    padded: tl.tensor,
    n: tl.tensor,
    across: tl.tensor,
    LOG: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    slots, j, columns = _own_tile(across, BLOCK_M, BLOCK_N)
    at, inside = (j * BLOCK_N + columns)[None, :], slots[:, None] < n
    held, real = inside & (at < padded), columns[None, :] < V - j * BLOCK_N
    logprobs = _logprobs(logits, norms_ptr, slots, at, held, n)
    if sums_ptr is None:
        values = tl.where(real, logprobs, -INF)
        if not LOG:
            values = tl.exp2(values * LOG2E)
    else:
        pulls = tl.load(_address(grad_output, slots, at, n), held).to(tl.float32)
        p, total = tl.exp2(logprobs * LOG2E), tl.load(sums_ptr + slots[:, None], inside)
        values = tl.where(real, pulls - p * total if LOG else (pulls - total) * p, 0.0)
    address = _address(out, slots, at, n)
    tl.store(address, narrow(values, address.dtype.element_ty), held)


class TritonPasses(Passes):
    def read(self, logits: Logits, tokens: Tokens) -> Tensor:
        values, grid = logits.table.values, _Grid(logits)
        tiles = TileStats.allocate(values, grid.across, tokens.size, logits.form)
        partial_stats = values.new_empty(tokens.size, api.GATHERED + 1, dtype=torch.float32)
        task = _task(logits, tokens, None, *tiles[:3])
        arguments = _lowered(logits.table), task, partial_stats, logits.start
        grid.launch(_read, *arguments, enable_fp_fusion=False)  # both passes must round z alike
        lse.merge(tiles, logits.form, partial_stats)
        return partial_stats

    def differentiate(
        self, logits: Logits, tokens: Tokens, rows: Rows, factor: Tensor, out: Table
    ) -> None:
        _Grid(logits).launch(
            _differentiate,
            *(_lowered(logits.table), _lowered(out)),
            _task(logits, tokens)._replace(scales=rows.scales, mix=rows.mix),
            *(rows.overrides and rows.overrides[1], factor),
            logits.start,
            enable_fp_fusion=False,
        )

    def weigh(self, logits: Logits, softmax: Softmax, grad_output: Table) -> Tensor:
        grid, tables = _Grid(logits), (_lowered(logits.table), _lowered(grad_output))
        parts = softmax.norms.new_empty(grid.n, grid.across)
        grid.launch(_weigh, *tables, softmax.norms, parts, LOG=softmax.log)
        return parts.sum(1)

    def normalise(
        self, logits: Logits, softmax: Softmax, out: Table, pull: tuple[Table, Tensor] | None = None
    ) -> None:
        grad_output, total = (None, None) if pull is None else (_lowered(pull[0]), pull[1])
        _Grid(logits).launch(
            _normalise,
            *(_lowered(logits.table), _lowered(out), grad_output, softmax.norms, total),
            LOG=softmax.log,
        )


class _Grid:
    """Tiles that cover the padding too. Even a shard with no columns has one for each row.

    Padding is loaded and discarded: a mask that ends at an odd class would rule out wide loads.
    """

    def __init__(self, logits: Logits) -> None:
        self.n = logits.table.rows.shape[0]
        self.widths = logits.width, logits.table.values.shape[1]  # without padding, and with it
        padded = max(self.widths[1], 1)
        self.columns = min(max(triton.next_power_of_2(padded), 64), WIDEST)
        self.across = ceil_div(padded, self.columns)
        # Without wide loads each logit takes an address too, and 64 would not fit in registers.
        down, along = logits.table.values.stride()
        wide = along == 1 and down % 16 == padded % 16 == 0
        self.warps = max(self.columns * (1 if wide else 2) // _PER_WARP, 1)

    def launch(self, kernel: Any, *arguments: object, **named: object) -> None:
        named |= {"BLOCK_M": HEIGHT, "BLOCK_N": self.columns, "num_warps": self.warps}
        programs = ceil_div(self.n, HEIGHT) * self.across
        launch(kernel, programs, *arguments, *self.widths, self.n, self.across, **named)


def _lowered(table: Table) -> tuple[object, ...]:
    return *table, *table.values.stride()


def _task(logits: Logits, tokens: Tokens, *others: Tensor | None) -> EpilogueArgs:
    """E stays in float32 registers, and so needs no headroom."""
    constants = map(tl.constexpr, (logits.form.moment, tl.float32, 0))
    vectors = tokens.labels, tokens.gain, None, logits.class_weight
    return EpilogueArgs(None, *vectors, logits.form.softcap_scale, *constants, *others)
