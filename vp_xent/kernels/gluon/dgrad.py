"""dX for a narrow shard, where the passes around a plain product would take a tenth of its time.

The epilogue applies each row's factor, and stores the row where it is bound. Two spare warps
meanwhile make the operand of dW, which is bound by memory while the product is not.
"""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from vp_xent.kernels.api import RowGather, Tokens
from vp_xent.kernels.cublas import gemm_over_classes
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
from vp_xent.kernels.triton.launcher import kind_of, launch
from vp_xent.kernels.triton.rows import gather, gather_block, scale, strides_of
from vp_xent.kernels.triton.tiling import gpu_of, suits_tma, tile_at
from vp_xent.sizes import ceil_div, round_up

DEPTH_FIRST, GROUP_M = gl.constexpr("b"), gl.constexpr(8)
_RUN = gl.constexpr(1024)  # of a row, that the spare warps take at a time
_SPARE = gl.constexpr(gl.BlockedLayout([8], [32], [2], [0]))
_PASSES = 1000  # those passes take as long as a product over this many classes
# With fewer classes the spare warps would finish last. With more, the passes hardly count.
WIDTHS = range(6144, 65537)
_BLAS_WASTE = 1.03  # what is left of cuBLAS's own last wave

_met: set[object] = set()


@gluon.jit
def _work(
    half: gl.constexpr,
    positions_ptr: gl.tensor,
    labels_ptr: gl.tensor,
    ring: gl.tuple,
    factor_ptr: gl.tensor,
    out_ptr: gl.tensor,
    tiles: gl.tuple,
    n: gl.tensor,
    V: gl.tensor,
    H: gl.tensor,
) -> None:
    stage, lap = 0, 0
    for index in range(gl.program_id(0), tiles[0] * tiles[1], gl.num_programs(0)):
        i, j = tile_at(index, tiles[0], tiles[1], GROUP_M)
        slots = i * BLOCK_M + half * HALF + gl.arange(0, HALF, gl.SliceLayout(1, SUMS))
        factor, rows, scored = gl.load(factor_ptr + slots, slots < n), slots.to(gl.int64), slots < n
        if positions_ptr is not None:
            rows = gl.load(positions_ptr + slots, slots < n)
            scored = gl.load(labels_ptr + slots, slots < n, -1) >= 0
        dx, stage, lap = pipeline.multiply(half, ring, stage, lap, V, DEPTH_FIRST)
        dx = gl.where(scored[:, None], dx * factor[:, None], 0.0).to(out_ptr.dtype.element_ty)
        h = j * BLOCK_N + gl.arange(0, BLOCK_N, gl.SliceLayout(0, SUMS))[None, :]
        gl.store(out_ptr + rows[:, None] * H + h, dx, (slots < n)[:, None] & (h < H))


@gluon.jit
def _meanwhile(job: RowGather, strides: gl.tuple, n: gl.tensor, H: gl.tensor) -> None:
    if job is not None:
        for slot in range(gl.program_id(0), n, gl.num_programs(0)):
            for first in range(0, H, _RUN):
                h = first + gl.arange(0, _RUN, _SPARE)
                gather_block(gl.cast(slot, gl.int64), h, job, strides, n, H)


@gluon.jit(do_not_specialize=["n", "V"])
def _gluon_dgrad_kernel(
    e: tma.tensor_descriptor,
    w: tma.tensor_descriptor,
    factor_ptr: gl.tensor,
    out_ptr: gl.tensor,
    positions_ptr: gl.tensor,
    labels_ptr: gl.tensor,
    job: RowGather,
    strides: gl.tuple,
    n: gl.tensor,
    V: gl.tensor,
    H: gl.tensor,
) -> None:
    tiles, ring = (gl.cdiv(n, BLOCK_M), gl.cdiv(H, BLOCK_N)), pipeline.ring_for(e, w)
    shared = ring, factor_ptr, out_ptr, tiles, n, V, H
    gl.warp_specialize(
        [
            (_work, (UPPER, positions_ptr, labels_ptr) + shared),
            (_work, (LOWER, positions_ptr, labels_ptr) + shared),
            (_meanwhile, (job, strides, n, H)),
            (pipeline.load, (e, w, ring, tiles, V, GROUP_M, DEPTH_FIRST)),
        ],
        [4, 2, 1],
        [232, 40, 40],
    )


def has_fused_dgrad(e: Tensor, weight: Tensor) -> bool:
    serves = e.itemsize == 2 and weight.shape[1] % 8 == 0 and suits_tma(weight)
    return serves and e.shape[1] in WIDTHS


def fused_dgrad(
    e: Tensor,
    weight: Tensor,
    factor: Tensor,
    meanwhile: RowGather | None,
    out: Tensor,
    tokens: Tokens | None,
) -> None:
    arguments = e, weight, factor, meanwhile, out, tokens
    better, worse = (fused, apart) if _fills_its_waves(e, weight) else (apart, fused)
    kind = e.device, tokens is None, kind_of(e, weight.shape[1], meanwhile, out)
    if kind not in _met:
        _met.add(kind)
        worse(*arguments)  # so that no later count of tokens has anything left to compile
    better(*arguments)


def _fills_its_waves(e: Tensor, weight: Tensor) -> bool:
    """There is one shape of tile here, where cuBLAS finds one that suits the count of tokens."""
    (n, width), hidden_size = e.shape, weight.shape[1]
    tiles = ceil_div(n, BLOCK_M.value) * ceil_div(hidden_size, BLOCK_N.value)
    paid_for = round_up(tiles, gpu_of(e.device).multiprocessors) * BLOCK_M.value * BLOCK_N.value
    return bool(paid_for <= n * hidden_size * (_BLAS_WASTE + _PASSES / width))


def apart(
    e: Tensor,
    weight: Tensor,
    factor: Tensor,
    meanwhile: RowGather | None,
    out: Tensor,
    tokens: Tokens | None,
) -> None:
    dx = out if tokens is None else factor.new_empty(e.shape[0], weight.shape[1])
    gemm_over_classes(e, weight, dx, scratch=2**20)  # what suits TMA needs none
    scale(dx, factor, out, tokens)
    if meanwhile is not None:
        gather(meanwhile)


def fused(
    e: Tensor,
    weight: Tensor,
    factor: Tensor,
    meanwhile: RowGather | None,
    out: Tensor,
    tokens: Tokens | None,
) -> None:
    launch(
        _gluon_dgrad_kernel,
        gpu_of(e.device).multiprocessors,
        *(tiled(e, HALF, BLOCK_K), tiled(weight, BLOCK_K, BLOCK_N), factor, out),
        *((None, None) if tokens is None else (tokens.positions, tokens.labels)),
        *((None, None) if meanwhile is None else (meanwhile, strides_of(meanwhile))),
        *(*e.shape, weight.shape[1]),
        **pipeline.LAUNCH,
    )
