"""The main loop that the three GEMMs share: one warp loads by TMA, and two warpgroups multiply.

Each warpgroup owns half the rows of a 128 x 256 tile. They share the loads of the right operand,
but never wait for each other. So they drift apart, by up to `STAGES` steps, until one has the
tensor cores to itself while the other is in its epilogue.

    producer  | load | load | load | load | load | load | load | load |
    upper       | MMA .............. | epilogue | MMA ...............
    lower            | MMA .................... | epilogue | MMA ....

`LAYOUT` says how the operands lie: "NT" is `a @ b.T`, "NN" is `a @ b`, and "TN" is `a.T @ b`.
"""

from functools import cache

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from vp_xent.kernels.triton.common import TL_DTYPES, grouped_tile
from vp_xent.kernels.triton.launcher import LARGEST_TILES
from vp_xent.kernels.triton.releases import tma_copies

tma_load, tma_store = tma_copies()

BLOCK_M, HALF_M = gl.constexpr(LARGEST_TILES.block_m), gl.constexpr(LARGEST_TILES.block_m // 2)
BLOCK_N, BLOCK_K = gl.constexpr(LARGEST_TILES.block_n), gl.constexpr(LARGEST_TILES.block_k)
STAGES = gl.constexpr(LARGEST_TILES.num_stages)
ACC = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, BLOCK_N.value, 16]))
UPPER, LOWER = gl.constexpr(0), gl.constexpr(1)
# Three warpgroups start with 168 registers for each thread, and the producer's gives most back.
LAUNCH_OPTIONS = {"num_warps": 4, "maxnreg": 168}
WARPS, REGISTERS = gl.constexpr([4, 1]), gl.constexpr([240, 24])  # of LOWER and of the producer


def descriptor(matrix: Tensor, rows: gl.constexpr, cols: gl.constexpr) -> TensorDescriptor:
    """Return a TMA descriptor for tiles of [rows, cols] of `matrix`."""
    block = [rows.value, cols.value]
    return TensorDescriptor.from_tensor(matrix, block, _smem_layout(matrix.dtype, *block))


@cache
def _smem_layout(dtype: torch.dtype, *block: int) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout.get_default_for(list(block), TL_DTYPES[dtype])


@gluon.jit
def allocate_barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    """Return `COUNT` initialised mbarriers."""
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(COUNT):
        mbarrier.init(barriers.index(index), count=ARRIVALS)
    return barriers


@gluon.jit
def allocate_tiles(
    matrix: tma.tensor_descriptor, COUNT: gl.constexpr
) -> gl.shared_memory_descriptor:
    """Return shared memory for `COUNT` tiles of `matrix`."""
    shape: gl.constexpr = [COUNT, matrix.block_shape[0], matrix.block_shape[1]]
    return gl.allocate_shared_memory(matrix.dtype, shape, matrix.layout)


@gluon.jit
def allocate_pipeline(a: tma.tensor_descriptor, b: tma.tensor_descriptor) -> gl.tuple:
    """Give each stage two half tiles of `a`, a tile of `b`, and a full and an empty barrier."""
    full, empty = allocate_barriers(STAGES, 1), allocate_barriers(STAGES, 2)
    return allocate_tiles(a, 2 * STAGES), allocate_tiles(b, STAGES), full, empty


@gluon.jit
def producer(
    a: tma.tensor_descriptor,
    b: tma.tensor_descriptor,
    pipe: gl.tuple,
    grid: gl.tuple,
    K: gl.tensor,
    GROUP_M: gl.constexpr,
    LAYOUT: gl.constexpr,
) -> None:
    """Load the operands of this program's tiles. Each warpgroup must call `mma_loop` for each."""
    a_tiles, b_tiles, full, empty = pipe
    num_pid_m, num_pid_n = grid
    stage, phase = 0, 0
    for tile in range(gl.program_id(0), num_pid_m * num_pid_n, gl.num_programs(0)):
        pid_m, pid_n = grouped_tile(tile, num_pid_m, num_pid_n, GROUP_M)
        for k in range(0, K, BLOCK_K):
            mbarrier.wait(empty.index(stage), phase ^ 1)
            barrier, m = full.index(stage), pid_m * BLOCK_M
            mbarrier.expect(barrier, 2 * a.block_type.nbytes + b.block_type.nbytes)
            _load(a, m, k, barrier, a_tiles.index(2 * stage), LAYOUT == "TN")
            _load(a, m + HALF_M, k, barrier, a_tiles.index(2 * stage + 1), LAYOUT == "TN")
            _load(b, pid_n * BLOCK_N, k, barrier, b_tiles.index(stage), LAYOUT != "NT")
            stage, phase = _advance(stage, phase)


@gluon.jit
def mma_loop(
    half: gl.constexpr,
    pipe: gl.tuple,
    stage: gl.tensor,
    phase: gl.tensor,
    K: gl.tensor,
    LAYOUT: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """Return this warpgroup's half of the next tile, [HALF_M, BLOCK_N], and the new state."""
    a_tiles, b_tiles, full, empty = pipe
    acc, previous = gl.zeros((HALF_M, BLOCK_N), gl.float32, ACC), 0
    for k in range(0, K, BLOCK_K):
        a, b = a_tiles.index(2 * stage + half), b_tiles.index(stage)
        mbarrier.wait(full.index(stage), phase)
        if LAYOUT == "TN":
            a = a.permute((1, 0))
        if LAYOUT == "NT":
            b = b.permute((1, 0))
        queued = hopper.warpgroup_mma(a, b, acc, is_async=True)
        acc = hopper.warpgroup_mma_wait(1, deps=(queued,))  # This waits for the previous step.
        mbarrier.arrive(empty.index(previous), count=1, pred=k > 0)
        previous = stage
        stage, phase = _advance(stage, phase)
    acc = hopper.warpgroup_mma_wait(0, deps=(acc,))
    mbarrier.arrive(empty.index(previous), count=1)
    return acc, stage, phase


@gluon.jit
def store(
    values: gl.tensor,
    matrix: tma.tensor_descriptor,
    smem: gl.shared_memory_descriptor,
    row: gl.tensor,
    col: gl.tensor,
) -> None:
    """Start the store of half a tile. Call `tma.store_wait(0)` before the program ends."""
    if matrix is not None:
        if values.shape[1] == smem.shape[1]:
            _store_through(values, matrix, smem, row, col)
        else:  # Shared memory has room for only half as many columns in float32.
            left, right = gl.split(values.reshape(HALF_M, 2, BLOCK_N // 2).permute(0, 2, 1))
            _store_through(left, matrix, smem, row, col)
            _store_through(right, matrix, smem, row, col + BLOCK_N // 2)


@gluon.jit
def _store_through(
    values: gl.tensor,
    matrix: tma.tensor_descriptor,
    smem: gl.shared_memory_descriptor,
    row: gl.tensor,
    col: gl.tensor,
) -> None:
    tma.store_wait(0)  # The previous tile must have left `smem`.
    smem.store(values)
    hopper.fence_async_shared()
    tma_store(matrix, [row, col], smem)


@gluon.jit
def _load(
    matrix: tma.tensor_descriptor,
    outer: gl.tensor,
    k: gl.tensor,
    full: gl.shared_memory_descriptor,
    tile: gl.shared_memory_descriptor,
    K_FIRST: gl.constexpr,
) -> None:
    """Start the load of one tile. `K_FIRST` says that the matrix's rows are summed over."""
    if K_FIRST:
        tma_load(matrix, [k, outer], full, tile)
    else:
        tma_load(matrix, [outer, k], full, tile)


@gluon.jit
def _advance(stage: gl.tensor, phase: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """Return the next stage. The barriers' phase flips when the stages wrap round."""
    wraps = stage == STAGES - 1
    return gl.where(wraps, 0, stage + 1), phase ^ wraps.to(gl.int32)
