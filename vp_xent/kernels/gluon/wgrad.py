"""A chunk's wgrad on Hopper, added to the block-scaled accumulator as each tile is finished."""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from vp_xent.config import SCALE_BLOCK, ceil_div
from vp_xent.kernels.gluon import pipeline
from vp_xent.kernels.gluon.pipeline import ACC, BLOCK_K, BLOCK_M, BLOCK_N, HALF_M, LOWER, UPPER
from vp_xent.kernels.triton.common import grouped_tile
from vp_xent.kernels.triton.launcher import gpu_of, launch
from vp_xent.kernels.triton.wgrad import block_scaled

LAYOUT, GROUP_M = gl.constexpr("TN"), gl.constexpr(4)
assert BLOCK_N.value == SCALE_BLOCK, "each row of a tile has one scale"


@gluon.jit(do_not_specialize=["n", "V", "add"])
def _gluon_wgrad_kernel(
    dlogits: tma.tensor_descriptor,
    x: tma.tensor_descriptor,
    out: tma.tensor_descriptor,
    scales_ptr: gl.tensor,
    n: gl.tensor,
    V: gl.tensor,
    H: gl.tensor,
    add: gl.tensor,
) -> None:
    """Write or add `dlogits.T @ x`, from [n, V] and [n, H], to the accumulator `out`, [V, H]."""
    grid = gl.cdiv(V, BLOCK_M), gl.cdiv(H, BLOCK_N)
    pipe, out_smem = pipeline.allocate_pipeline(dlogits, x), pipeline.allocate_tiles(out, 2)
    shared = pipe, out, out_smem, pipeline.allocate_barriers(2, 1), scales_ptr, grid, n, V, add
    gl.warp_specialize(
        [
            (_consumer, (UPPER,) + shared),
            (_consumer, (LOWER,) + shared),
            (pipeline.producer, (dlogits, x, pipe, grid, n, GROUP_M, LAYOUT)),
        ],
        pipeline.WARPS,
        pipeline.REGISTERS,
    )


@gluon.jit
def _consumer(
    half: gl.constexpr,
    pipe: gl.tuple,
    out: tma.tensor_descriptor,
    out_smem: gl.shared_memory_descriptor,
    barriers: gl.shared_memory_descriptor,
    scales_ptr: gl.tensor,
    grid: gl.tuple,
    n: gl.tensor,
    V: gl.tensor,
    add: gl.tensor,
) -> None:
    """Multiply one half of each tile, add it to the accumulator, and store new scales."""
    num_pid_m, num_pid_n = grid
    smem, arrived = out_smem.index(half), barriers.index(half)
    stage, phase, out_phase = 0, 0, 0
    for tile in range(gl.program_id(0), num_pid_m * num_pid_n, gl.num_programs(0)):
        pid_m, pid_n = grouped_tile(tile, num_pid_m, num_pid_n, GROUP_M)
        row = pid_m * BLOCK_M + half * HALF_M
        rows = row + gl.arange(0, HALF_M, gl.SliceLayout(1, ACC))
        scale_ptr = scales_ptr + rows.to(gl.int64) * num_pid_n + pid_n
        scale = gl.load(scale_ptr, rows < V, 0.0)
        if add:  # The old values arrive during the MMA, in the buffer by which the new ones leave.
            tma.store_wait(0)
            mbarrier.expect(arrived, out.block_type.nbytes)
            pipeline.tma_load(out, [row, pid_n * BLOCK_N], arrived, smem)
        acc, stage, phase = pipeline.mma_loop(half, pipe, stage, phase, n, LAYOUT)
        if add:
            mbarrier.wait(arrived, out_phase)
            out_phase ^= 1
            acc += smem.load(ACC).to(gl.float32) * scale[:, None]

        values, scale = block_scaled(acc)
        pipeline.store(values, out, smem, row, pid_n * BLOCK_N)
        gl.store(scale_ptr, scale, rows < V)
    tma.store_wait(0)


def wgrad_block_scaled(
    dlogits: Tensor, x: Tensor, acc: Tensor, scales: Tensor, *, add: bool, shares_sms: bool
) -> None:
    """Launch persistent programs, unless NCCL needs the SMs that they would never give up."""
    tiles = ceil_div(len(acc), BLOCK_M.value) * scales.shape[1]
    launch(
        _gluon_wgrad_kernel,
        tiles if shares_sms else min(tiles, gpu_of(x.device).num_sms),
        pipeline.descriptor(dlogits, BLOCK_K, HALF_M),
        pipeline.descriptor(x, BLOCK_K, BLOCK_N),
        pipeline.descriptor(acc, HALF_M, BLOCK_N),
        *(scales, len(x), *acc.shape, add),
        **pipeline.LAUNCH_OPTIONS,
    )
