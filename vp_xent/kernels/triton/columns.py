"""The bias's gradient: one read of E, summed in float32 and in a fixed order."""

import triton
import triton.language as tl
from torch import Tensor

from vp_xent.kernels.triton.common import per_program
from vp_xent.kernels.triton.launcher import launch
from vp_xent.sizes import ceil_div, pitch


@triton.jit(do_not_specialize=["n", "V"])
def _bias_grad_kernel(
    e_ptr: tl.tensor,
    factor_ptr: tl.tensor,
    labels_ptr: tl.tensor,
    out_ptr: tl.tensor,
    e_down: tl.tensor,
    e_width: tl.tensor,
    n: tl.tensor,
    V: tl.tensor,
    SLOTS: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    columns = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    sums = tl.zeros((SLOTS, BLOCK_N), tl.float32)
    for first in range(0, n, SLOTS):
        slots = (first + tl.arange(0, SLOTS)).to(tl.int64)[:, None]
        scored = tl.load(labels_ptr + slots, slots < n, -1) >= 0
        factor = tl.where(scored, tl.load(factor_ptr + slots, slots < n, 0.0), 0.0)
        within = (slots < n) & (columns < e_width)[None, :]  # on into the padding, as vectors
        values = tl.load(e_ptr + slots * e_down + columns[None, :], within, 0.0)
        sums += values.to(tl.float32) * factor
    total = tl.load(out_ptr + columns, columns < V) + tl.sum(sums, 0)
    tl.store(out_ptr + columns, total, columns < V)


def bias_grad(e: Tensor, factor: Tensor, labels: Tensor, out: Tensor) -> None:
    (n, width), columns = e.shape, per_program(64)
    sizes = e.stride(0), pitch(width), n, width
    launch(
        _bias_grad_kernel,
        ceil_div(width, columns),
        e,
        factor,
        labels,
        out,
        *sizes,
        SLOTS=256,
        BLOCK_N=columns,
        num_warps=8,
    )
