"""A chunk's dW, added to packed sums as the tiles leave the tensor cores."""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from vp_xent.kernels.gluon import pipeline
from vp_xent.kernels.gluon.pipeline import (
    BLOCK_K,
    BLOCK_M,
    BLOCK_N,
    HALF,
    LOWER,
    SUMS,
    UPPER,
    tiled,
)
from vp_xent.kernels.triton.launcher import launch
from vp_xent.kernels.triton.tiling import gpu_of, tile_at
from vp_xent.kernels.triton.wgrad import block_scaled
from vp_xent.sizes import SCALE_BLOCK, ceil_div

DEPTH_FIRST, GROUP_M = gl.constexpr("ab"), gl.constexpr(4)
assert BLOCK_N.value == SCALE_BLOCK, "a row of a tile has one unit"


@gluon.jit
def _work(
    half: gl.constexpr,
    ring: gl.tuple,
    sums: tma.tensor_descriptor,
    outs: gl.shared_memory_descriptor,
    arrivals: gl.shared_memory_descriptor,
    units_ptr: gl.tensor,
    tiles: gl.tuple,
    n: gl.tensor,
    V: gl.tensor,
    add: gl.tensor,
) -> None:
    buffer, arrived = outs.index(half), arrivals.index(half)
    stage, lap, parity = 0, 0, 0
    for index in range(gl.program_id(0), tiles[0] * tiles[1], gl.num_programs(0)):
        i, j = tile_at(index, tiles[0], tiles[1], GROUP_M)
        row = i * BLOCK_M + half * HALF
        rows = row + gl.arange(0, HALF, gl.SliceLayout(1, SUMS))
        unit_ptr = units_ptr + rows.to(gl.int64) * tiles[1] + j
        unit = gl.load(unit_ptr, rows < V, 0.0)
        if add:  # the sums so far arrive during the product, in the buffer by which they leave
            tma.store_wait(0)
            mbarrier.expect(arrived, sums.block_type.nbytes)
            pipeline.tma_load(sums, [row, j * BLOCK_N], arrived, buffer)
        total, stage, lap = pipeline.multiply(half, ring, stage, lap, n, DEPTH_FIRST)
        if add:
            mbarrier.wait(arrived, parity)
            parity ^= 1
            total += buffer.load(SUMS).to(gl.float32) * unit[:, None]

        values, unit = block_scaled(total)
        pipeline.store(values, sums, buffer, row, j * BLOCK_N)
        gl.store(unit_ptr, unit, rows < V)
    tma.store_wait(0)


@gluon.jit(do_not_specialize=["n", "V", "add"])
def _gluon_wgrad_kernel(
    e: tma.tensor_descriptor,
    x: tma.tensor_descriptor,
    sums: tma.tensor_descriptor,
    units_ptr: gl.tensor,
    n: gl.tensor,
    V: gl.tensor,
    H: gl.tensor,
    add: gl.tensor,
) -> None:
    tiles = gl.cdiv(V, BLOCK_M), gl.cdiv(H, BLOCK_N)
    ring, outs = pipeline.ring_for(e, x), pipeline.buffers(sums, 2)
    shared = ring, sums, outs, pipeline.barriers(2, 1), units_ptr, tiles, n, V, add
    gl.warp_specialize(
        [
            (_work, (UPPER,) + shared),
            (_work, (LOWER,) + shared),
            (pipeline.load, (e, x, ring, tiles, n, GROUP_M, DEPTH_FIRST)),
        ],
        pipeline.WARPS,
        pipeline.REGISTERS,
    )


def wgrad_block_scaled(
    e: Tensor, x: Tensor, sums: Tensor, units: Tensor, *, add: bool, yields: bool
) -> None:
    """Programs that stay to the end are a little faster, but would leave NCCL nowhere to run."""
    tiles = ceil_div(len(sums), BLOCK_M.value) * units.shape[1]
    launch(
        _gluon_wgrad_kernel,
        tiles if yields else min(tiles, gpu_of(x.device).multiprocessors),
        *(tiled(e, BLOCK_K, HALF), tiled(x, BLOCK_K, BLOCK_N), tiled(sums, HALF, BLOCK_N), units),
        *(len(x), *sums.shape, add),
        **pipeline.LAUNCH,
    )
