"""dgrad for a narrow shard, where the passes around a cuBLAS GEMM would take a tenth of its time.

The epilogue applies `row_scale`, and stores each row at its token's position. Meanwhile two spare
warps make wgrad's operand, which is bound by memory while the GEMM is not.
"""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from vp_xent.config import ceil_div, round_up
from vp_xent.kernels.api import RowGather, Tokens
from vp_xent.kernels.gluon import pipeline
from vp_xent.kernels.gluon.pipeline import ACC, BLOCK_K, BLOCK_M, BLOCK_N, HALF_M, LOWER, UPPER
from vp_xent.kernels.triton.common import grouped_tile
from vp_xent.kernels.triton.launcher import gpu_of, launch, specialization_of, suits_tma
from vp_xent.kernels.triton.rows import dgrad as with_cublas
from vp_xent.kernels.triton.rows import gather_tile

LAYOUT, GROUP_M = gl.constexpr("NN"), gl.constexpr(8)
_GATHER_BLOCK = gl.constexpr(1024)  # the columns that the spare warps copy at a time
_GATHER_LAYOUT = gl.constexpr(gl.BlockedLayout([8], [32], [2], [0]))
# With fewer classes the spare warps would finish last. With more, the passes hardly count.
WIDTHS = range(6144, 65537)
_PASSES = 1000  # Those passes take as long as a GEMM over this many classes.
_CUBLAS_WASTE = 1.03  # This much of cuBLAS's own last wave is idle.

_warmed_up: set[object] = set()


@gluon.jit(do_not_specialize=["n", "V"])
def _gluon_dgrad_kernel(
    dlogits: tma.tensor_descriptor,
    w: tma.tensor_descriptor,
    row_scale_ptr: gl.tensor,
    out_ptr: gl.tensor,
    positions_ptr: gl.tensor,
    labels_ptr: gl.tensor,
    gather: RowGather,
    strides: gl.tuple,
    n: gl.tensor,
    V: gl.tensor,
    H: gl.tensor,
) -> None:
    """Write `row_scale[:, None] * (dlogits @ w)`, from [n, V] and [V, H], and do the `gather`."""
    grid, pipe = (gl.cdiv(n, BLOCK_M), gl.cdiv(H, BLOCK_N)), pipeline.allocate_pipeline(dlogits, w)
    shared = pipe, row_scale_ptr, out_ptr, grid, n, V, H
    gl.warp_specialize(
        [
            (_consumer, (UPPER, positions_ptr, labels_ptr) + shared),
            (_consumer, (LOWER, positions_ptr, labels_ptr) + shared),
            (_spare_warps, (gather, strides, n, H)),
            (pipeline.producer, (dlogits, w, pipe, grid, V, GROUP_M, LAYOUT)),
        ],
        [4, 2, 1],
        [232, 40, 40],
    )


@gluon.jit
def _consumer(
    half: gl.constexpr,
    positions_ptr: gl.tensor,
    labels_ptr: gl.tensor,
    pipe: gl.tuple,
    row_scale_ptr: gl.tensor,
    out_ptr: gl.tensor,
    grid: gl.tuple,
    n: gl.tensor,
    V: gl.tensor,
    H: gl.tensor,
) -> None:
    """Multiply one half of each tile, and store its scaled rows at their positions."""
    num_pid_m, num_pid_n = grid
    stage, phase = 0, 0
    for tile in range(gl.program_id(0), num_pid_m * num_pid_n, gl.num_programs(0)):
        pid_m, pid_n = grouped_tile(tile, num_pid_m, num_pid_n, GROUP_M)
        rows = pid_m * BLOCK_M + half * HALF_M + gl.arange(0, HALF_M, gl.SliceLayout(1, ACC))
        row_scale = gl.load(row_scale_ptr + rows, rows < n)
        out_rows, valid = rows.to(gl.int64), rows < n
        if positions_ptr is not None:
            out_rows = gl.load(positions_ptr + rows, rows < n)
            valid = gl.load(labels_ptr + rows, rows < n, -1) >= 0
        dx, stage, phase = pipeline.mma_loop(half, pipe, stage, phase, V, LAYOUT)
        dx = gl.where(valid[:, None], dx * row_scale[:, None], 0.0).to(out_ptr.dtype.element_ty)
        h = pid_n * BLOCK_N + gl.arange(0, BLOCK_N, gl.SliceLayout(0, ACC))[None, :]
        gl.store(out_ptr + out_rows[:, None] * H + h, dx, (rows < n)[:, None] & (h < H))


@gluon.jit
def _spare_warps(gather: RowGather, strides: gl.tuple, n: gl.tensor, H: gl.tensor) -> None:
    """Do this program's part of `gather`, one row at a time."""
    if gather is not None:
        for row in range(gl.program_id(0), n, gl.num_programs(0)):
            for first in range(0, H, _GATHER_BLOCK):
                h = first + gl.arange(0, _GATHER_BLOCK, _GATHER_LAYOUT)
                gather_tile(gl.cast(row, gl.int64), h, gather, strides, n, H)


def dgrad(
    dlogits: Tensor,
    weight: Tensor,
    row_scale: Tensor,
    gather: RowGather | None,
    scratch: int,
    out: Tensor,
    tokens: Tokens | None,
) -> None:
    """Run the Gluon kernel on a narrow shard whose tiles fill their last wave, and else cuBLAS."""
    args = dlogits, weight, row_scale, gather, scratch, out, tokens
    serves = dlogits.shape[1] in WIDTHS and dlogits.itemsize == 2 and weight.shape[1] % 8 == 0
    if not (serves and suits_tma(weight)):
        with_cublas(*args)
        return
    in_gluon = _fills_its_waves(dlogits, weight)
    kind = out.device, tokens is None, specialization_of(dlogits, weight.shape[1], gather, out)
    if kind not in _warmed_up:  # Then no later count of tokens has anything left to compile.
        _warmed_up.add(kind)
        (with_cublas if in_gluon else with_gluon)(*args)
    (with_gluon if in_gluon else with_cublas)(*args)


def _fills_its_waves(dlogits: Tensor, weight: Tensor) -> bool:
    """Compare with cuBLAS, which picks a tile to suit n, where this kernel has only one."""
    (n, width), hidden_size = dlogits.shape, weight.shape[1]
    tiles = ceil_div(n, BLOCK_M.value) * ceil_div(hidden_size, BLOCK_N.value)
    paid_for = round_up(tiles, gpu_of(weight.device).num_sms) * BLOCK_M.value * BLOCK_N.value
    return bool(paid_for <= n * hidden_size * (_CUBLAS_WASTE + _PASSES / width))


def with_gluon(
    dlogits: Tensor,
    weight: Tensor,
    row_scale: Tensor,
    gather: RowGather | None,
    scratch: int,
    out: Tensor,
    tokens: Tokens | None,
) -> None:
    launch(
        _gluon_dgrad_kernel,
        gpu_of(out.device).num_sms,
        pipeline.descriptor(dlogits, HALF_M, BLOCK_K),
        pipeline.descriptor(weight, BLOCK_K, BLOCK_N),
        *(row_scale, out),
        *((None, None) if tokens is None else (tokens.positions, tokens.labels)),
        gather,
        None if gather is None else (*gather.source.stride(), gather.out.stride(0)),
        *(*dlogits.shape, weight.shape[1]),
        **pipeline.LAUNCH_OPTIONS,
    )
