"""The first product, fused with its epilogue: logits exist only in float32 registers.

The kernel is persistent. One program on each multiprocessor walks the tiles, and its loads run
ahead into the next tile while it finishes the last. It reads the number of scored tokens from
device memory, so it can be queued before the host knows that number.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from vp_xent.kernels.api import Tokens, VocabBlock
from vp_xent.kernels.triton.common import INTERPRETED
from vp_xent.kernels.triton.epilogue import EpilogueArgs, finish, live_slots, of_slots
from vp_xent.kernels.triton.launcher import launch
from vp_xent.kernels.triton.releases import fence_before_dot
from vp_xent.kernels.triton.tiling import Gpu, gpu_of, suits_tma, tile_at, tiling_for
from vp_xent.sizes import ceil_div, pitch

GROUP_M = tl.constexpr(16)  # row tiles walked side by side, whose part of x then stays in L2


@triton.jit
def _load(
    matrix: tl.tensor,
    down: tl.tensor,
    across: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    TMA: tl.constexpr,
) -> tl.tensor:
    """A tile of an operand, with zeros beyond its edges."""
    if TMA:
        tile = matrix.load([row, column])
    else:
        rows = (row + tl.arange(0, BLOCK_M))[:, None]
        columns = (column + tl.arange(0, BLOCK_N))[None, :]
        address = matrix + rows.to(tl.int64) * down + columns.to(tl.int64) * across
        tile = tl.load(address, (rows < height) & (columns < width), 0.0)
    if INTERPRETED:  # it has no bfloat16 arithmetic
        tile = tile.to(tl.float32)
    return tile


@triton.jit
def _store(
    tile: tl.tensor,
    e: tl.tensor,
    down: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
) -> None:
    if e is not None:
        if isinstance(e, tl.tensor_descriptor):
            e.store([row, column], tile)
        else:  # `width` takes in the rows' padding, which lets the stores be vectors
            rows = (row + tl.arange(0, tile.shape[0]))[:, None]
            columns = (column + tl.arange(0, tile.shape[1]))[None, :]
            address = e + rows.to(tl.int64) * down + columns
            tl.store(address, tile, (rows < height) & (columns < width))


@triton.jit
def _nearest_tf32(tile: tl.tensor) -> tl.tensor:
    """Tensor cores truncate float32, which would shrink every logit but the label's."""
    rounded = (tile.to(tl.int32, bitcast=True) + 0x1000).to(tl.float32, bitcast=True)
    return tl.where(tl.abs(tile) < 3e38, rounded, tile)


@triton.jit(do_not_specialize=["first_slot", "start", "n", "V"])
def _forward_gemm_kernel(
    x: tl.tensor,
    w: tl.tensor,
    e: tl.tensor,
    task: EpilogueArgs,
    x_down: tl.tensor,
    w_down: tl.tensor,
    w_across: tl.tensor,
    e_down: tl.tensor,
    e_width: tl.tensor,
    first_slot: tl.tensor,
    start: tl.tensor,
    n: tl.tensor,
    V: tl.tensor,
    H: tl.tensor,
    PRECISION: tl.constexpr,
    TMA: tl.constexpr,
    ASYNC_MMA: tl.constexpr,
    FLATTEN: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    row_tiles, column_tiles = tl.cdiv(live_slots(task, first_slot, n), BLOCK_M), tl.cdiv(V, BLOCK_N)
    programs = tl.num_programs(0)
    # The epilogue counts tiles for itself. Sharing the loop's index would tie it to the loads.
    finished = tl.program_id(0) - programs
    for index in tl.range(tl.program_id(0), row_tiles * column_tiles, programs, flatten=FLATTEN):
        i, j = tile_at(index, row_tiles, column_tiles, GROUP_M)
        u = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for k in range(tl.cdiv(H, BLOCK_K)):
            a = _load(x, x_down, 1, n, H, i * BLOCK_M, k * BLOCK_K, BLOCK_M, BLOCK_K, TMA)
            b = _load(w, w_down, w_across, V, H, j * BLOCK_N, k * BLOCK_K, BLOCK_N, BLOCK_K, TMA)
            if PRECISION == "tf32":
                a, b = _nearest_tf32(a), _nearest_tf32(b)
            fence_before_dot(ASYNC_MMA and not TMA)
            u = tl.dot(a, b.T, u, input_precision=PRECISION)

        finished += programs
        i, j = tile_at(finished, row_tiles, column_tiles, GROUP_M)
        rows, columns = (
            of_slots(task, i * BLOCK_M + tl.arange(0, BLOCK_M), n),
            tl.arange(0, BLOCK_N),
        )
        place = e, e_down, n, e_width, i * BLOCK_M, j * BLOCK_N
        # Triton 3.6 would wait for the product inside a branch, and only there.
        finish(u, task, rows, columns, j, start, n, V, _store, place, MAY_BRANCH=False)


def exp_product(
    x: Tensor,
    classes: VocabBlock,
    tokens: Tokens,
    e: Tensor | None,
    task: EpilogueArgs,
    **options: object,
) -> None:
    weight = classes.weight
    (width, depth), n = weight.shape, tokens.size
    card, tiling = gpu_of(x.device), tiling_for(x.device, x.dtype)
    tma = card.has_tma and suits_tma(weight)  # x and e are laid out to suit

    def tiled(matrix: Tensor | None, *shape: int) -> object:
        if tma and matrix is not None:
            return TensorDescriptor.from_tensor(matrix, list(shape))
        return matrix

    tiles = ceil_div(n, tiling.rows) * ceil_div(width, tiling.columns)
    launch(
        _forward_gemm_kernel,
        min(tiles, card.multiprocessors),
        tiled(x, tiling.rows, tiling.depth),
        tiled(weight, tiling.columns, tiling.depth),
        tiled(e, tiling.rows, tiling.columns),
        task,
        x.stride(0),
        *weight.stride(),
        0 if e is None else e.stride(0),
        pitch(width),
        tokens.first,
        classes.start,
        n,
        width,
        depth,
        PRECISION=_precision(x.dtype, card),
        TMA=tma,
        ASYNC_MMA=card.has_tma,
        FLATTEN=(task.top_k or 0) <= 1,  # else the epilogue has a loop of its own
        BLOCK_M=tiling.rows,
        BLOCK_N=tiling.columns,
        BLOCK_K=tiling.depth,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
        **options,
    )


def _precision(dtype: torch.dtype, card: Gpu) -> str:
    """How to multiply. Six products of bfloat16 parts keep all of float32's bits.

    On tensor cores they are six times as fast as Triton's own float32 product. Three of TF32 parts
    come as close to float64.
    """
    if dtype != torch.float32 or INTERPRETED:
        return "ieee"
    if torch.backends.cuda.matmul.fp32_precision == "tf32":
        return "tf32"
    return "tf32x3" if card.has_tensor_memory else "bf16x6"  # that memory cannot hold six sums
