"""The two ends of a plain loss: from the tokens' losses to the result, and back again."""

import triton
import triton.language as tl
from torch import Tensor

from vp_xent.kernels.triton.common import LOSS, NUM_ROW_STATS, ROW_SCALE, program_rows
from vp_xent.kernels.triton.launcher import launch
from vp_xent.sizes import ceil_div


@triton.jit(do_not_specialize=["n"])
def _sum_losses_kernel(
    scales_ptr: tl.tensor,
    divisor_ptr: tl.tensor,
    out_ptr: tl.tensor,
    n: tl.tensor,
    SLOTS: tl.constexpr,
) -> None:
    sums = tl.zeros((SLOTS,), tl.float64)  # a single program adds them, so the runs can be long
    for first in range(0, n, SLOTS):
        slots = first + program_rows(SLOTS)
        sums += tl.load(scales_ptr + slots * NUM_ROW_STATS + LOSS, slots < n, 0.0).to(tl.float64)
    tl.store(out_ptr, (tl.sum(sums, 0) / tl.load(divisor_ptr).to(tl.float64)).to(tl.float32))


def total(scales: Tensor, divisor: Tensor) -> Tensor:
    out = scales.new_empty(())
    launch(_sum_losses_kernel, 1, scales, divisor, out, scales.shape[0], SLOTS=8192, num_warps=16)
    return out


@triton.jit(do_not_specialize=["n"], do_not_specialize_on_alignment=["upstream_ptr"])
def _row_scales_kernel(
    scales_ptr: tl.tensor,
    upstream_ptr: tl.tensor,
    divisor_ptr: tl.tensor,
    out_ptr: tl.tensor,
    n: tl.tensor,
    SLOTS: tl.constexpr,
) -> None:
    slots, pull = program_rows(SLOTS), tl.div_rn(tl.load(upstream_ptr), tl.load(divisor_ptr))
    factor = tl.load(scales_ptr + slots * NUM_ROW_STATS + ROW_SCALE, slots < n)
    tl.store(out_ptr + slots, factor * pull, slots < n)


def factors(scales: Tensor, grad_output: Tensor, divisor: Tensor) -> Tensor:
    n, slots = scales.shape[0], 512
    out = scales.new_empty((n,))
    launch(
        _row_scales_kernel, ceil_div(n, slots), scales, grad_output, divisor, out, n, SLOTS=slots
    )
    return out
