"""The kernels on logits that already exist. Each program loads one tile, and has no loop.

The loss's tiles go through the forward GEMM's epilogue, which holds the options' arithmetic. In
each kernel, `logits`, `out` and `grad_output` are (pointer, row indices, stride_m, stride_n), and
`padded_V` counts the columns with the shard's padding.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from vp_xent.config import ceil_div
from vp_xent.kernels.api import (
    DlogitsCoefs,
    IndexedRows,
    Logits,
    TileStats,
    Tokens,
    num_partial_stats,
)
from vp_xent.kernels.triton.common import (
    CANDIDATES,
    INF,
    INTERPRETED,
    LOG2E,
    NUM_ROW_STATS,
    TARGET_GRAD,
    TARGET_LOGIT,
    downcast,
    rows_per_program,
    store_empty_sums,
)
from vp_xent.kernels.triton.epilogue import EpilogueArgs, epilogue, load_row_inputs, to_logits
from vp_xent.kernels.triton.launcher import launch
from vp_xent.kernels.triton.lse import reduce_tiles

TILE_ROWS, MAX_TILE_COLS = rows_per_program(1), 1024 if INTERPRETED else 8192
_PER_WARP = 32 * 64  # With 64 logits for each thread, a tile's reductions cost little.


@triton.jit(do_not_specialize=["vocab_start", "n", "num_pid_n"])
def _logits_stats_kernel(
    logits: tl.tuple,
    args: EpilogueArgs,
    partial_stats_ptr: tl.tensor,
    vocab_start: tl.tensor,
    V: tl.tensor,
    padded_V: tl.tensor,
    n: tl.tensor,
    num_pid_n: tl.tensor,
    EXTRA: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Write a tile's sums. A row's first tile also starts its `partial_stats`, [n, 3 or 7]."""
    rows, pid_n, cols = _program_tile(num_pid_n, BLOCK_M, BLOCK_N)
    _, labels, logit_scale, estimate = load_row_inputs(args, rows, n)
    label, first, tile = labels[:, None], pid_n * BLOCK_N, (cols, pid_n, vocab_start, n, V)
    at = (first + cols)[None, :]
    u = tl.load(_pointers(logits, rows, at, n), (label >= 0) & (at < padded_V)).to(tl.float32)
    has_target = (labels >= vocab_start + first) & (labels - vocab_start - first < BLOCK_N)
    if tl.max(has_target.to(tl.int32), 0):
        epilogue(u, args, (rows, labels, logit_scale, estimate), *tile, _discard, (), True)
    elif tl.max(labels, 0) >= 0:
        # Given a label that is plainly elsewhere, the compiler drops a fifth of the instructions.
        elsewhere = tl.zeros_like(labels) + (vocab_start + first - 1)
        epilogue(u, args, (rows, elsewhere, logit_scale, estimate), *tile, _discard, (), True)

    if pid_n == 0:
        is_local = (label >= vocab_start) & (label - vocab_start < V)
        z = tl.load(_pointers(logits, rows, label - vocab_start, n), is_local, 0.0).to(tl.float32)
        z = tl.where(is_local, to_logits(z, logit_scale[:, None], args.softcap_scale), 0.0)
        stats_ptr = partial_stats_ptr + rows[:, None] * (CANDIDATES if EXTRA else TARGET_LOGIT + 1)
        tl.store(stats_ptr + TARGET_LOGIT, z, rows[:, None] < n)
        store_empty_sums(stats_ptr, rows[:, None] < n, EXTRA)


def logits_stats(logits: Logits, tokens: Tokens) -> Tensor:
    matrix, grid, extra = logits.values.matrix, _Grid(logits), logits.epilogue.extra
    tiles = TileStats.allocate(matrix, grid.num_pid_n, tokens.size, 0, logits.epilogue)
    partial_stats = matrix.new_empty(tokens.size, num_partial_stats(extra), dtype=torch.float32)
    args = _epilogue_args(logits, tokens, **tiles._asdict()), partial_stats, logits.start
    # Without fused multiply-adds, forward and backward round the logits alike.
    grid.launch(_logits_stats_kernel, *args, EXTRA=extra, enable_fp_fusion=False)
    reduce_tiles(tiles, partial_stats)
    return partial_stats


@triton.jit(do_not_specialize=["vocab_start", "n", "num_pid_n"])
def _logits_grad_kernel(
    logits: tl.tuple,
    out: tl.tuple,
    args: EpilogueArgs,
    id_grads_ptr: tl.tensor,
    row_scale_ptr: tl.tensor,
    vocab_start: tl.tensor,
    V: tl.tensor,
    padded_V: tl.tensor,
    n: tl.tensor,
    num_pid_n: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Write a tile of the loss's gradient, with zeros in ignored rows and in the padding."""
    rows, pid_n, cols = _program_tile(num_pid_n, BLOCK_M, BLOCK_N)
    row_inputs = load_row_inputs(args, rows, n)
    _, labels, _, _ = row_inputs
    label, at = labels[:, None], (pid_n * BLOCK_N + cols)[None, :]
    row, counts = rows[:, None], (label >= 0) & (at < V)
    u = tl.load(_pointers(logits, rows, at, n), (label >= 0) & (at < padded_V)).to(tl.float32)
    if id_grads_ptr is None:
        target_grad = tl.load(args.row_stats + row * NUM_ROW_STATS + TARGET_GRAD, row < n)
    else:
        target_grad = tl.load(id_grads_ptr + row, row < n)
    row_scale, mask = tl.load(row_scale_ptr + row, row < n), (row < n) & (at < padded_V)
    is_target = at == label - vocab_start
    where = _pointers(out, rows, at, n), mask, counts, is_target, target_grad, row_scale
    epilogue(u, args, row_inputs, cols, pid_n, vocab_start, n, V, _store_grad, where, True)


@triton.jit
def _store_grad(
    dlogits: tl.tensor,
    ptrs: tl.tensor,
    mask: tl.tensor,
    counts: tl.tensor,
    is_target: tl.tensor,
    target_grad: tl.tensor,
    row_scale: tl.tensor,
) -> None:
    """Put the target's gradient into a tile of `dlogits`, and store it times `row_scale`."""
    grad = tl.where(counts, tl.where(is_target, target_grad, dlogits) * row_scale, 0.0)
    tl.store(ptrs, downcast(grad, ptrs.dtype.element_ty), mask)


def logits_grad(
    logits: Logits, tokens: Tokens, coefs: DlogitsCoefs, row_scale: Tensor, out: IndexedRows
) -> None:
    _Grid(logits).launch(
        _logits_grad_kernel,
        _with_strides(out),
        _epilogue_args(logits, tokens, row_stats=coefs.row_stats, abc=coefs.abc),
        *(coefs.id_grads, row_scale, logits.start),
        enable_fp_fusion=False,
    )


@triton.jit(do_not_specialize=["n", "num_pid_n"])
def _softmax_grad_sum_kernel(
    logits: tl.tuple,
    grad_output: tl.tuple,
    lse_ptr: tl.tensor,
    tile_sums_ptr: tl.tensor,
    V: tl.tensor,
    padded_V: tl.tensor,
    n: tl.tensor,
    num_pid_n: tl.tensor,
    LOG: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Write a tile's part of `softmax_grad_sum` to `tile_sums`, [n, num_pid_n]."""
    rows, pid_n, cols = _program_tile(num_pid_n, BLOCK_M, BLOCK_N)
    at = (pid_n * BLOCK_N + cols)[None, :]
    mask = (rows[:, None] < n) & (at < padded_V)
    grad = tl.load(_pointers(grad_output, rows, at, n), mask).to(tl.float32)
    if not LOG:
        grad *= tl.exp2(_load_logprobs(logits, lse_ptr, rows, at, mask, n) * LOG2E)
    total = tl.sum(tl.where(at < V, grad, 0.0), 1)
    tl.store(tile_sums_ptr + rows * num_pid_n + pid_n, total, rows < n)


def softmax_grad_sum(logits: Logits, lse: Tensor, log: bool, grad_output: IndexedRows) -> Tensor:
    grid = _Grid(logits)
    tile_sums = lse.new_empty(len(lse), grid.num_pid_n)
    grid.launch(_softmax_grad_sum_kernel, _with_strides(grad_output), lse, tile_sums, LOG=log)
    return tile_sums.sum(1)


@triton.jit(do_not_specialize=["n", "num_pid_n"])
def _softmax_kernel(
    logits: tl.tuple,
    out: tl.tuple,
    grad_output: tl.tuple,
    lse_ptr: tl.tensor,
    grad_sum_ptr: tl.tensor,
    V: tl.tensor,
    padded_V: tl.tensor,
    n: tl.tensor,
    num_pid_n: tl.tensor,
    LOG: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Write a tile of the softmax or its log; or of their gradient, given `grad_sum`, [n]."""
    rows, pid_n, cols = _program_tile(num_pid_n, BLOCK_M, BLOCK_N)
    at, in_rows = (pid_n * BLOCK_N + cols)[None, :], rows[:, None] < n
    mask, in_vocab = in_rows & (at < padded_V), cols[None, :] < V - pid_n * BLOCK_N
    logprobs = _load_logprobs(logits, lse_ptr, rows, at, mask, n)
    if grad_sum_ptr is None:
        values = tl.where(in_vocab, logprobs, -INF)
        if not LOG:
            values = tl.exp2(values * LOG2E)
    else:
        grad = tl.load(_pointers(grad_output, rows, at, n), mask).to(tl.float32)
        p, total = tl.exp2(logprobs * LOG2E), tl.load(grad_sum_ptr + rows[:, None], in_rows)
        values = tl.where(in_vocab, grad - p * total if LOG else (grad - total) * p, 0.0)
    ptrs = _pointers(out, rows, at, n)
    tl.store(ptrs, downcast(values, ptrs.dtype.element_ty), mask)


def softmax(
    logits: Logits,
    lse: Tensor,
    log: bool,
    out: IndexedRows,
    grad_output: IndexedRows | None = None,
    grad_sum: Tensor | None = None,
) -> None:
    grad = None if grad_output is None else _with_strides(grad_output)
    _Grid(logits).launch(_softmax_kernel, _with_strides(out), grad, lse, grad_sum, LOG=log)


@triton.jit
def _program_tile(
    num_pid_n: tl.tensor, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Return this program's rows, its tile's number in those rows, and the tile's own columns."""
    rows = (tl.program_id(0) // num_pid_n).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    return rows, tl.program_id(0) % num_pid_n, tl.arange(0, BLOCK_N)


@triton.jit
def _pointers(indexed: tl.tuple, rows: tl.tensor, cols: tl.tensor, n: tl.tensor) -> tl.tensor:
    """Return the addresses of `cols`, [1 or BLOCK_M, any], in these compacted rows."""
    base, indices_ptr, stride_m, stride_n = indexed
    indices = tl.load(indices_ptr + rows, rows < n, 0)
    return base + indices[:, None] * stride_m + cols.to(tl.int64) * stride_n


@triton.jit
def _load_logprobs(
    logits: tl.tuple,
    lse_ptr: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    mask: tl.tensor,
    n: tl.tensor,
) -> tl.tensor:
    """Load a tile of logits, and subtract the two parts of its rows' log-sum-exp in turn."""
    z = tl.load(_pointers(logits, rows, cols, n), mask).to(tl.float32)
    ptrs, in_rows = lse_ptr + 2 * rows[:, None], rows[:, None] < n
    return (z - tl.load(ptrs, in_rows)) - tl.load(ptrs + 1, in_rows)


@triton.jit
def _discard(tile: tl.tensor) -> None:
    """Stand in for the epilogue's store, since forward keeps no exponentials here."""


class _Grid:
    """Covers the logits with tiles. Even a shard with no columns has one for each row.

    Padding is loaded and discarded: a mask that ended at an odd class would rule out vector loads.
    """

    def __init__(self, logits: Logits) -> None:
        self._logits, matrix = logits, logits.values.matrix
        padded = max(matrix.shape[1], 1)
        self._block_n = min(max(triton.next_power_of_2(padded), 64), MAX_TILE_COLS)
        self.num_pid_n = ceil_div(padded, self._block_n)
        # Without vector loads each logit takes an address too, and 64 would not fit in registers.
        is_vectorized = matrix.stride(1) == 1 and matrix.stride(0) % 16 == padded % 16 == 0
        self._num_warps = max(self._block_n * (1 if is_vectorized else 2) // _PER_WARP, 1)

    def launch(self, kernel: Any, *args: object, **constants: object) -> None:
        """Launch `kernel` with the logits before `args`, and the sizes after them."""
        values, n = self._logits.values, self._logits.values.rows.shape[0]
        launch(
            kernel,
            ceil_div(n, TILE_ROWS) * self.num_pid_n,
            *(_with_strides(values), *args),
            *(self._logits.width, values.matrix.shape[1], n, self.num_pid_n),
            BLOCK_M=TILE_ROWS,
            BLOCK_N=self._block_n,
            num_warps=self._num_warps,
            **constants,
        )


def _with_strides(indexed: IndexedRows) -> tuple[object, ...]:
    return indexed.matrix, indexed.rows, *indexed.matrix.stride()


def _epilogue_args(logits: Logits, tokens: Tokens, /, **others: Tensor | None) -> EpilogueArgs:
    return EpilogueArgs(
        STORES_SHIFTED=tl.constexpr(False),
        OUT_DTYPE=tl.constexpr(tl.float32),  # The tile stays in registers.
        FP16_SHIFT=tl.constexpr(0),
        labels=tokens.labels,
        logit_scale=tokens.logit_scale,
        class_weight=logits.class_weight,
        softcap_scale=logits.epilogue.softcap_scale,
        **others,
    )
