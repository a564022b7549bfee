"""The main loop of a product on Hopper: one warp loads, and two warpgroups multiply.

Each warpgroup owns half the rows of a 128 x 256 tile. They share the loads of the right operand,
but never wait for each other. So they drift apart, by up to `STAGES` steps, until one has the
tensor cores to itself while the other is in its epilogue.

    loader    | load | load | load | load | load | load | load | load |
    upper       | multiply ......... | epilogue | multiply ..........
    lower            | multiply ............... | epilogue | multiply
"""

from functools import cache

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from vp_xent.kernels.triton.common import triton_type
from vp_xent.kernels.triton.releases import tma_copies
from vp_xent.kernels.triton.tiling import LARGEST, tile_at

tma_load, tma_store = tma_copies()

BLOCK_M, BLOCK_N, BLOCK_K = map(gl.constexpr, LARGEST[:3])
HALF, STAGES = gl.constexpr(LARGEST.rows // 2), gl.constexpr(LARGEST.stages)
SUMS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, BLOCK_N.value, 16]))
# Three warpgroups start with 168 registers a thread, and the loader's hands most of them on.
LAUNCH = {"num_warps": 4, "maxnreg": 168}
WARPS, REGISTERS = gl.constexpr([4, 1]), gl.constexpr([240, 24])  # of LOWER and the loader
UPPER, LOWER = gl.constexpr(0), gl.constexpr(1)


def tiled(matrix: Tensor, rows: gl.constexpr, columns: gl.constexpr) -> TensorDescriptor:
    block = [rows.value, columns.value]
    return TensorDescriptor.from_tensor(matrix, block, _layout(matrix.dtype, *block))


@cache
def _layout(dtype: torch.dtype, *block: int) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout.get_default_for(list(block), triton_type(dtype))


@gluon.jit
def barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    made = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(COUNT):
        mbarrier.init(made.index(index), count=ARRIVALS)
    return made


@gluon.jit
def buffers(matrix: tma.tensor_descriptor, COUNT: gl.constexpr) -> gl.shared_memory_descriptor:
    shape: gl.constexpr = [COUNT, matrix.block_shape[0], matrix.block_shape[1]]
    return gl.allocate_shared_memory(matrix.dtype, shape, matrix.layout)


@gluon.jit
def ring_for(a: tma.tensor_descriptor, b: tma.tensor_descriptor) -> gl.tuple:
    """For each stage: two halves of a tile of `a`, a tile of `b`, and a barrier either way."""
    full, free = barriers(STAGES, 1), barriers(STAGES, 2)
    return buffers(a, 2 * STAGES), buffers(b, STAGES), full, free


@gluon.jit
def load(
    a: tma.tensor_descriptor,
    b: tma.tensor_descriptor,
    ring: gl.tuple,
    tiles: gl.tuple,
    depth: gl.tensor,
    GROUP_M: gl.constexpr,
    DEPTH_FIRST: gl.constexpr,
) -> None:
    """The loader's part in a product.

    `DEPTH_FIRST` names the operands whose rows are summed over: "" is `a @ b.T`, "b" is `a @ b`,
    and "ab" is `a.T @ b`. Each warpgroup must call `multiply` for these tiles, in this order.
    """
    left, right, full, free = ring
    stage, lap = 0, 0
    for index in range(gl.program_id(0), tiles[0] * tiles[1], gl.num_programs(0)):
        i, j = tile_at(index, tiles[0], tiles[1], GROUP_M)
        for k in range(0, depth, BLOCK_K):
            mbarrier.wait(free.index(stage), lap ^ 1)
            barrier = full.index(stage)
            mbarrier.expect(barrier, 2 * a.block_type.nbytes + b.block_type.nbytes)
            _fetch(a, i * BLOCK_M, k, barrier, left.index(2 * stage), DEPTH_FIRST == "ab")
            _fetch(
                a, i * BLOCK_M + HALF, k, barrier, left.index(2 * stage + 1), DEPTH_FIRST == "ab"
            )
            _fetch(b, j * BLOCK_N, k, barrier, right.index(stage), DEPTH_FIRST != "")
            stage, lap = _next(stage, lap)


@gluon.jit
def _fetch(
    matrix: tma.tensor_descriptor,
    outer: gl.tensor,
    k: gl.tensor,
    full: gl.shared_memory_descriptor,
    tile: gl.shared_memory_descriptor,
    DEPTH_FIRST: gl.constexpr,
) -> None:
    if DEPTH_FIRST:
        tma_load(matrix, [k, outer], full, tile)
    else:
        tma_load(matrix, [outer, k], full, tile)


@gluon.jit
def _next(stage: gl.tensor, lap: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    wraps = stage == STAGES - 1
    return gl.where(wraps, 0, stage + 1), lap ^ wraps.to(gl.int32)


@gluon.jit
def multiply(
    half: gl.constexpr,
    ring: gl.tuple,
    stage: gl.tensor,
    lap: gl.tensor,
    depth: gl.tensor,
    DEPTH_FIRST: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """This warpgroup's half of the next tile, and the next `stage` and `lap`. Both start at 0."""
    left, right, full, free = ring
    sums, before = gl.zeros((HALF, BLOCK_N), gl.float32, SUMS), 0
    for k in range(0, depth, BLOCK_K):
        a, b = left.index(2 * stage + half), right.index(stage)
        mbarrier.wait(full.index(stage), lap)
        if DEPTH_FIRST == "ab":
            a = a.permute((1, 0))
        if DEPTH_FIRST == "":
            b = b.permute((1, 0))
        queued = hopper.warpgroup_mma(a, b, sums, is_async=True)
        sums = hopper.warpgroup_mma_wait(1, deps=(queued,))  # that is, for the step before
        mbarrier.arrive(free.index(before), count=1, pred=k > 0)
        before = stage
        stage, lap = _next(stage, lap)
    sums = hopper.warpgroup_mma_wait(0, deps=(sums,))
    mbarrier.arrive(free.index(before), count=1)
    return sums, stage, lap


@gluon.jit
def store(
    values: gl.tensor,
    matrix: tma.tensor_descriptor,
    buffer: gl.shared_memory_descriptor,
    row: gl.tensor,
    column: gl.tensor,
) -> None:
    """Send half a tile on its way. Call `tma.store_wait(0)` before the program ends."""
    if matrix is not None:
        tma.store_wait(0)  # until the one before has left `buffer`
        buffer.store(values)
        hopper.fence_async_shared()
        tma_store(matrix, [row, column], buffer)
