"""The forward GEMM on Hopper, which overlaps one warpgroup's epilogue with the other's MMA."""

from typing import Any

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from vp_xent.config import ceil_div
from vp_xent.kernels.api import Tokens, VocabBlock
from vp_xent.kernels.gluon import pipeline
from vp_xent.kernels.gluon.pipeline import ACC, BLOCK_K, BLOCK_M, BLOCK_N, HALF_M, LOWER, UPPER
from vp_xent.kernels.triton import gemm
from vp_xent.kernels.triton.common import grouped_tile
from vp_xent.kernels.triton.epilogue import EpilogueArgs, epilogue, load_row_inputs
from vp_xent.kernels.triton.gemm import GROUP_M
from vp_xent.kernels.triton.launcher import gpu_of, launch, persistent_programs, suits_tma

LAYOUT = gl.constexpr("NT")
_HALF_N, _YES = gl.constexpr(BLOCK_N.value // 2), gl.constexpr(True)


@gluon.jit(do_not_specialize=["first_row", "vocab_start", "n", "V"])
def _gluon_forward_gemm_kernel(
    x: tma.tensor_descriptor,
    w: tma.tensor_descriptor,
    out: tma.tensor_descriptor,
    args: EpilogueArgs,
    first_row: gl.tensor,
    vocab_start: gl.tensor,
    n: gl.tensor,
    V: gl.tensor,
    H: gl.tensor,
) -> None:
    """Compute `x @ w.T` from [n, H] and [V, H], for the valid rows only. `out` may be None."""
    num_valid = gl.minimum(gl.maximum(gl.load(args.num_valid) - first_row, 0), n).to(gl.int32)
    grid = gl.cdiv(num_valid, BLOCK_M), gl.cdiv(V, BLOCK_N)
    pipe = pipeline.allocate_pipeline(x, w)
    out_smem = pipeline.allocate_tiles(x if out is None else out, 2)
    shared = pipe, out_smem, grid, vocab_start, n, V, H
    gl.warp_specialize(
        [
            (_consumer, (UPPER, args, out) + shared),
            (_consumer, (LOWER, args, out) + shared),
            (pipeline.producer, (x, w, pipe, grid, H, GROUP_M, LAYOUT)),
        ],
        pipeline.WARPS,
        pipeline.REGISTERS,
    )


@gluon.jit
def _consumer(
    half: gl.constexpr,
    args: EpilogueArgs,
    out: tma.tensor_descriptor,
    pipe: gl.tuple,
    out_smem: gl.shared_memory_descriptor,
    grid: gl.tuple,
    vocab_start: gl.tensor,
    n: gl.tensor,
    V: gl.tensor,
    H: gl.tensor,
) -> None:
    """Multiply one half of each tile, and run the epilogue on it."""
    num_pid_m, num_pid_n = grid
    stage, phase = 0, 0
    for tile in range(gl.program_id(0), num_pid_m * num_pid_n, gl.num_programs(0)):
        pid_m, pid_n = grouped_tile(tile, num_pid_m, num_pid_n, GROUP_M)
        row = pid_m * BLOCK_M + half * HALF_M
        # These loads come before the MMA, so that they have arrived when it ends.
        rows = load_row_inputs(args, row + gl.arange(0, HALF_M, gl.SliceLayout(1, ACC)), n)
        acc, stage, phase = pipeline.mma_loop(half, pipe, stage, phase, H, LAYOUT)
        cols = gl.arange(0, BLOCK_N, gl.SliceLayout(0, ACC))
        where = out, out_smem.index(half), row, pid_n * BLOCK_N
        epilogue(acc, args, rows, cols, pid_n, vocab_start, n, V, pipeline.store, where, True)
    tma.store_wait(0)


def launch_gemm(
    x: Tensor, block: VocabBlock, tokens: Tokens, out: Tensor | None, args: EpilogueArgs, **how: Any
) -> None:
    """Launch the Gluon kernel for 16-bit operands that TMA can load, and else the portable one."""
    weight = block.weight
    if x.itemsize != 2 or not suits_tma(weight):
        gemm.launch_gemm(x, block, tokens, out, args, **how)
        return
    (width, hidden_size), n = weight.shape, tokens.size
    tiles = ceil_div(n, BLOCK_M.value) * ceil_div(width, BLOCK_N.value)
    out_cols = BLOCK_N
    if out is None and args.logits is not None:  # TMA stores these faster than the threads do.
        out, out_cols = args.logits.flatten(1), _HALF_N
        args = args._replace(logits=None, STORES_LOGITS=_YES)
    launch(
        _gluon_forward_gemm_kernel,
        persistent_programs(tiles, gpu_of(x.device), block.shares_sms),
        pipeline.descriptor(x, HALF_M, BLOCK_K),
        pipeline.descriptor(weight, BLOCK_N, BLOCK_K),
        None if out is None else pipeline.descriptor(out, HALF_M, out_cols),
        *(args, tokens.first_row, block.start, n, width, hidden_size),
        **pipeline.LAUNCH_OPTIONS,
        **how,
    )
