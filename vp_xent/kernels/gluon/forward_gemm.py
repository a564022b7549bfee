"""The first product on Hopper's pipeline, which hides most of the epilogue behind the next tile."""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from vp_xent.kernels.api import Tokens, VocabBlock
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
from vp_xent.kernels.triton import gemm as portable
from vp_xent.kernels.triton.epilogue import EpilogueArgs, finish, live_slots, of_slots
from vp_xent.kernels.triton.gemm import GROUP_M
from vp_xent.kernels.triton.launcher import launch
from vp_xent.kernels.triton.tiling import gpu_of, suits_tma, tile_at
from vp_xent.sizes import ceil_div

DEPTH_FIRST = gl.constexpr("")


@gluon.jit
def _work(
    half: gl.constexpr,
    task: EpilogueArgs,
    e: tma.tensor_descriptor,
    ring: gl.tuple,
    outs: gl.shared_memory_descriptor,
    tiles: gl.tuple,
    start: gl.tensor,
    n: gl.tensor,
    V: gl.tensor,
    H: gl.tensor,
) -> None:
    stage, lap = 0, 0
    for index in range(gl.program_id(0), tiles[0] * tiles[1], gl.num_programs(0)):
        i, j = tile_at(index, tiles[0], tiles[1], GROUP_M)
        row = i * BLOCK_M + half * HALF
        rows = of_slots(task, row + gl.arange(0, HALF, gl.SliceLayout(1, SUMS)), n)
        u, stage, lap = pipeline.multiply(half, ring, stage, lap, H, DEPTH_FIRST)
        columns = gl.arange(0, BLOCK_N, gl.SliceLayout(0, SUMS))
        place = e, outs.index(half), row, j * BLOCK_N
        finish(u, task, rows, columns, j, start, n, V, pipeline.store, place, MAY_BRANCH=True)
    tma.store_wait(0)


@gluon.jit(do_not_specialize=["first_slot", "start", "n", "V"])
def _gluon_forward_gemm_kernel(
    x: tma.tensor_descriptor,
    w: tma.tensor_descriptor,
    e: tma.tensor_descriptor,
    task: EpilogueArgs,
    first_slot: gl.tensor,
    start: gl.tensor,
    n: gl.tensor,
    V: gl.tensor,
    H: gl.tensor,
) -> None:
    tiles = gl.cdiv(live_slots(task, first_slot, n), BLOCK_M), gl.cdiv(V, BLOCK_N)
    ring, outs = pipeline.ring_for(x, w), pipeline.buffers(x if e is None else e, 2)
    shared = ring, outs, tiles, start, n, V, H
    gl.warp_specialize(
        [
            (_work, (UPPER, task, e) + shared),
            (_work, (LOWER, task, e) + shared),
            (pipeline.load, (x, w, ring, tiles, H, GROUP_M, DEPTH_FIRST)),
        ],
        pipeline.WARPS,
        pipeline.REGISTERS,
    )


def exp_product(
    x: Tensor,
    classes: VocabBlock,
    tokens: Tokens,
    e: Tensor | None,
    task: EpilogueArgs,
    **options: object,
) -> None:
    weight = classes.weight
    if x.itemsize != 2 or not suits_tma(weight):
        portable.exp_product(x, classes, tokens, e, task, **options)
        return
    (width, depth), n = weight.shape, tokens.size
    tiles = ceil_div(n, BLOCK_M.value) * ceil_div(width, BLOCK_N.value)
    launch(
        _gluon_forward_gemm_kernel,
        min(tiles, gpu_of(x.device).multiprocessors),
        tiled(x, HALF, BLOCK_K),
        tiled(weight, BLOCK_N, BLOCK_K),
        None if e is None else tiled(e, HALF, BLOCK_N),
        *(task, tokens.first, classes.start, n, width, depth),
        **pipeline.LAUNCH,
        **options,
    )
