"""The bias's gradient, and the block-scaled accumulator's kernels that need no Gluon."""

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from vp_xent.config import FP16_SHIFT, ROW_ALIGNMENT, SCALE_BLOCK, ceil_div, round_up
from vp_xent.kernels.triton.common import INTERPRETED, rows_per_program
from vp_xent.kernels.triton.launcher import LARGEST_TILES, launch

_FP16_SHIFT = tl.constexpr(FP16_SHIFT)


@triton.jit(do_not_specialize=["n", "V"])
def _bias_grad_kernel(
    dlogits_ptr: tl.tensor,
    row_scale_ptr: tl.tensor,
    labels_ptr: tl.tensor,
    out_ptr: tl.tensor,
    stride_m: tl.tensor,
    padded_V: tl.tensor,
    n: tl.tensor,
    V: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Add `row_scale @ dlogits` to `out`, [V], in float32 and in a fixed order."""
    cols = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for first in range(0, n, BLOCK_M):
        rows = (first + tl.arange(0, BLOCK_M)).to(tl.int64)[:, None]
        valid = tl.load(labels_ptr + rows, rows < n, -1) >= 0
        row_scale = tl.where(valid, tl.load(row_scale_ptr + rows, rows < n, 0.0), 0.0)
        mask = (rows < n) & (cols < padded_V)[None, :]  # Reading the padding allows vector loads.
        dlogits = tl.load(dlogits_ptr + rows * stride_m + cols[None, :], mask, 0.0)
        acc += dlogits.to(tl.float32) * row_scale
    tl.store(out_ptr + cols, tl.load(out_ptr + cols, cols < V) + tl.sum(acc, 0), cols < V)


def bias_grad(dlogits: Tensor, row_scale: Tensor, labels: Tensor, out: Tensor) -> None:
    (n, width), block_n = dlogits.shape, rows_per_program(64)
    launch(
        _bias_grad_kernel,
        ceil_div(width, block_n),
        *(dlogits, row_scale, labels, out),
        *(dlogits.stride(0), round_up(width, ROW_ALIGNMENT), n, width),
        BLOCK_M=256,
        BLOCK_N=block_n,
        num_warps=8,
    )


@triton.jit
def block_scaled(total: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Split each float32 row into float16 values that peak at 2**14 to 2**15, and a power of 2."""
    peak = tl.max(tl.abs(total), 1).to(tl.int32, bitcast=True)
    exponent = tl.maximum((peak >> 23) - _FP16_SHIFT, 1)  # biased
    inverse = ((254 - exponent) << 23).to(tl.float32, bitcast=True)
    return (total * inverse[:, None]).to(tl.float16), (exponent << 23).to(tl.float32, bitcast=True)


@triton.jit(do_not_specialize=["n", "V", "add"])
def _wgrad_kernel(
    dlogits: tl.tensor_descriptor,
    x: tl.tensor_descriptor,
    out: tl.tensor_descriptor,
    scales_ptr: tl.tensor,
    n: tl.tensor,
    V: tl.tensor,
    H: tl.tensor,
    add: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Write or add one tile of `dlogits.T @ x` to the block-scaled accumulator `out`, [V, H]."""
    num_pid_n = tl.cdiv(H, BLOCK_N)
    pid_m, pid_n = tl.program_id(0) // num_pid_n, tl.program_id(0) % num_pid_n
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for k in range(0, n, BLOCK_K):
        a, b = dlogits.load([k, pid_m * BLOCK_M]), x.load([k, pid_n * BLOCK_N])
        if INTERPRETED:  # The interpreter has no bfloat16 arithmetic.
            a, b = a.to(tl.float32), b.to(tl.float32)
        acc = tl.dot(a.T, b, acc)

    rows = pid_m * BLOCK_M + tl.arange(0, BLOCK_M)
    scale_ptr = scales_ptr + rows.to(tl.int64) * num_pid_n + pid_n
    if add:
        before = out.load([pid_m * BLOCK_M, pid_n * BLOCK_N]).to(tl.float32)
        acc += before * tl.load(scale_ptr, rows < V, 0.0)[:, None]
    values, scale = block_scaled(acc)
    out.store([pid_m * BLOCK_M, pid_n * BLOCK_N], values)
    tl.store(scale_ptr, scale, rows < V)


def wgrad_block_scaled(
    dlogits: Tensor, x: Tensor, acc: Tensor, scales: Tensor, *, add: bool, shares_sms: bool
) -> None:
    """Launch a program for each tile, which always yields SMs to a collective."""
    block_m, block_k = LARGEST_TILES.block_m, LARGEST_TILES.block_k
    launch(
        _wgrad_kernel,
        ceil_div(len(acc), block_m) * scales.shape[1],
        TensorDescriptor.from_tensor(dlogits, [block_k, block_m]),
        TensorDescriptor.from_tensor(x, [block_k, SCALE_BLOCK]),
        TensorDescriptor.from_tensor(acc, [block_m, SCALE_BLOCK]),
        *(scales, len(x), *acc.shape, int(add)),
        BLOCK_M=block_m,
        BLOCK_N=SCALE_BLOCK,
        BLOCK_K=block_k,
        num_warps=LARGEST_TILES.num_warps,
        num_stages=LARGEST_TILES.num_stages,
    )


@triton.jit(do_not_specialize=["V"])
def _add_block_scaled_kernel(
    acc_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    out_ptr: tl.tensor,
    stride_m: tl.tensor,
    stride_n: tl.tensor,
    V: tl.tensor,
    H: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Add one tile of the accumulator, [V, H], times its rows' scales, to the float32 `out`."""
    num_pid_n = tl.cdiv(H, BLOCK_N)
    pid_m, pid_n = tl.program_id(0) // num_pid_n, tl.program_id(0) % num_pid_n
    rows = (pid_m.to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M))[:, None]
    cols = (pid_n.to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N))[None, :]
    mask, out_ptrs = (rows < V) & (cols < H), out_ptr + rows * stride_m + cols * stride_n
    scale = tl.load(scales_ptr + rows * num_pid_n + pid_n, rows < V)
    sums = tl.load(acc_ptr + rows * H + cols, mask).to(tl.float32) * scale
    tl.store(out_ptrs, tl.load(out_ptrs, mask) + sums, mask)


def add_block_scaled(acc: Tensor, scales: Tensor, out: Tensor) -> None:
    block_m = rows_per_program(16)
    launch(
        _add_block_scaled_kernel,
        ceil_div(len(acc), block_m) * scales.shape[1],
        *(acc, scales, out, *out.stride(), *acc.shape),
        BLOCK_M=block_m,
        BLOCK_N=SCALE_BLOCK,
    )
