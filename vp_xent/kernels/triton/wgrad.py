"""The wgrad GEMM into the block-scaled accumulator, for a Hopper GPU on which Gluon fails."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from vp_xent.kernels.api import fp16_shift
from vp_xent.kernels.triton.common import INTERPRETED
from vp_xent.kernels.triton.launcher import launch
from vp_xent.kernels.triton.tiling import LARGEST
from vp_xent.sizes import SCALE_BLOCK, ceil_div

_FP16_SHIFT = tl.constexpr(fp16_shift(torch.float16))


@triton.jit
def block_scaled(total: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Split each float32 row into float16 values that peak at 2**14 to 2**15, and a power of 2."""
    peak = tl.max(tl.abs(total), 1).to(tl.int32, bitcast=True)
    exponent = tl.maximum((peak >> 23) - _FP16_SHIFT, 1)  # biased
    inverse = ((254 - exponent) << 23).to(tl.float32, bitcast=True)
    return (total * inverse[:, None]).to(tl.float16), (exponent << 23).to(tl.float32, bitcast=True)


@triton.jit(do_not_specialize=["n", "V", "add"])
def _wgrad_kernel(
    e: tl.tensor_descriptor,
    x: tl.tensor_descriptor,
    sums: tl.tensor_descriptor,
    units_ptr: tl.tensor,
    n: tl.tensor,
    V: tl.tensor,
    H: tl.tensor,
    add: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Compute one [BLOCK_M, BLOCK_N] tile of `e.T @ x`, and add it to `sums` or overwrite them."""
    num_pid_n = tl.cdiv(H, BLOCK_N)
    pid_m, pid_n = tl.program_id(0) // num_pid_n, tl.program_id(0) % num_pid_n
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for k in range(0, n, BLOCK_K):
        a, b = e.load([k, pid_m * BLOCK_M]), x.load([k, pid_n * BLOCK_N])
        if INTERPRETED:  # The interpreter has no bfloat16 arithmetic.
            a, b = a.to(tl.float32), b.to(tl.float32)
        acc = tl.dot(a.T, b, acc)

    rows = pid_m * BLOCK_M + tl.arange(0, BLOCK_M)
    unit_ptr = units_ptr + rows.to(tl.int64) * num_pid_n + pid_n
    if add:
        before = sums.load([pid_m * BLOCK_M, pid_n * BLOCK_N]).to(tl.float32)
        acc += before * tl.load(unit_ptr, rows < V, 0.0)[:, None]
    values, unit = block_scaled(acc)
    sums.store([pid_m * BLOCK_M, pid_n * BLOCK_N], values)
    tl.store(unit_ptr, unit, rows < V)


def wgrad_block_scaled(
    e: Tensor, x: Tensor, sums: Tensor, units: Tensor, *, add: bool, yields: bool
) -> None:
    """Each program computes one tile, so the kernel always yields to a collective."""
    block_m, block_k = LARGEST.rows, LARGEST.depth
    launch(
        _wgrad_kernel,
        ceil_div(len(sums), block_m) * units.shape[1],
        TensorDescriptor.from_tensor(e, [block_k, block_m]),
        TensorDescriptor.from_tensor(x, [block_k, SCALE_BLOCK]),
        TensorDescriptor.from_tensor(sums, [block_m, SCALE_BLOCK]),
        *(units, len(x), *sums.shape, int(add)),
        BLOCK_M=block_m,
        BLOCK_N=SCALE_BLOCK,
        BLOCK_K=block_k,
        num_warps=LARGEST.warps,
        num_stages=LARGEST.stages,
    )
