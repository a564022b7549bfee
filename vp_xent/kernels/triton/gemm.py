"""The forward GEMM, fused with its epilogue, so that logits exist only in float32 registers."""

from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from vp_xent.config import FP16_SHIFT, ROW_ALIGNMENT, ceil_div, round_up
from vp_xent.kernels.api import DlogitsCoefs, TileStats, Tokens, VocabBlock, as_shifted_logits
from vp_xent.kernels.triton.common import INTERPRETED, TL_DTYPES, grouped_tile
from vp_xent.kernels.triton.epilogue import EpilogueArgs, epilogue, load_row_inputs
from vp_xent.kernels.triton.launcher import (
    gemm_config,
    gpu_of,
    launch,
    persistent_programs,
    suits_tma,
)
from vp_xent.kernels.triton.releases import OMITS_FENCE, fence_before_dot

GROUP_M = tl.constexpr(16)


@triton.jit(do_not_specialize=["first_row", "vocab_start", "n", "V"])
def _forward_gemm_kernel(
    x: tl.tensor,
    w: tl.tensor,
    out: tl.tensor,
    args: EpilogueArgs,
    stride_xm: tl.tensor,
    stride_wn: tl.tensor,
    stride_wk: tl.tensor,
    stride_om: tl.tensor,
    padded_V: tl.tensor,
    first_row: tl.tensor,
    vocab_start: tl.tensor,
    n: tl.tensor,
    V: tl.tensor,
    H: tl.tensor,
    PRECISION: tl.constexpr,
    TMA: tl.constexpr,
    FENCE: tl.constexpr,
    FLATTEN: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Compute `x @ w.T` from [n, H] and [V, H], and hand each tile to the epilogue.

    The kernel is persistent: each SM walks many tiles, and loads ahead into the next. It reads the
    number of valid rows from device memory, so the host can queue it before knowing that number.
    The matrices are TMA descriptors or pointers, and `out`, [n, V], may be None.
    """
    num_valid = tl.minimum(tl.maximum(tl.load(args.num_valid) - first_row, 0), n).to(tl.int32)
    num_pid_m, num_pid_n = tl.cdiv(num_valid, BLOCK_M), tl.cdiv(V, BLOCK_N)
    programs = tl.num_programs(0)
    # The epilogue counts tiles for itself. Sharing the loop's index would tie it to the loads.
    finished = tl.program_id(0) - programs
    for tile in tl.range(tl.program_id(0), num_pid_m * num_pid_n, programs, flatten=FLATTEN):
        pid_m, pid_n = grouped_tile(tile, num_pid_m, num_pid_n, GROUP_M)
        acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for step in range(tl.cdiv(H, BLOCK_K)):
            k = step * BLOCK_K
            a = _load_tile(x, stride_xm, 1, n, H, pid_m * BLOCK_M, k, BLOCK_M, BLOCK_K, TMA)
            b = _load_tile(w, stride_wn, stride_wk, V, H, pid_n * BLOCK_N, k, BLOCK_N, BLOCK_K, TMA)
            if PRECISION == "tf32":
                a, b = _round_to_tf32(a), _round_to_tf32(b)
            if FENCE:
                fence_before_dot()
            acc = tl.dot(a, b.T, acc, input_precision=PRECISION)

        finished += programs
        pid_m, pid_n = grouped_tile(finished, num_pid_m, num_pid_n, GROUP_M)
        rows = load_row_inputs(args, pid_m * BLOCK_M + tl.arange(0, BLOCK_M), n)
        cols = tl.arange(0, BLOCK_N)
        where = out, stride_om, n, padded_V, pid_m * BLOCK_M, pid_n * BLOCK_N
        # With a branch in the epilogue, Triton 3.6 would wait for the MMA only inside that branch.
        epilogue(acc, args, rows, cols, pid_n, vocab_start, n, V, _store_tile, where, False)


@triton.jit
def _load_tile(
    matrix: tl.tensor,
    stride_m: tl.tensor,
    stride_k: tl.tensor,
    M: tl.tensor,
    K: tl.tensor,
    m: tl.tensor,
    k: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
    TMA: tl.constexpr,
) -> tl.tensor:
    """Load the tile at (m, k) of an [M, K] operand, with zeros beyond its edges."""
    if TMA:
        tile = matrix.load([m, k])
    else:
        rows, cols = (m + tl.arange(0, BLOCK_M))[:, None], (k + tl.arange(0, BLOCK_K))[None, :]
        ptrs = matrix + rows.to(tl.int64) * stride_m + cols.to(tl.int64) * stride_k
        tile = tl.load(ptrs, (rows < M) & (cols < K), 0.0)
    if INTERPRETED:  # The interpreter has no bfloat16 arithmetic.
        tile = tile.to(tl.float32)
    return tile


@triton.jit
def _store_tile(
    tile: tl.tensor,
    out: tl.tensor,
    stride_m: tl.tensor,
    n: tl.tensor,
    padded_V: tl.tensor,
    row: tl.tensor,
    col: tl.tensor,
) -> None:
    """Store `tile` at (row, col) of `out`. Writing the rows' padding too allows vector stores."""
    if out is not None:
        if isinstance(out, tl.tensor_descriptor):
            out.store([row, col], tile)
        else:
            rows = (row + tl.arange(0, tile.shape[0]))[:, None]
            cols = (col + tl.arange(0, tile.shape[1]))[None, :]
            tl.store(
                out + rows.to(tl.int64) * stride_m + cols, tile, (rows < n) & (cols < padded_V)
            )


@triton.jit
def _round_to_tf32(tile: tl.tensor) -> tl.tensor:
    """Round to nearest. Tensor cores truncate, which would shrink every logit but the target's."""
    rounded = (tile.to(tl.int32, bitcast=True) + 0x1000).to(tl.float32, bitcast=True)
    return tl.where(tl.abs(tile) < 3e38, rounded, tile)


def launch_gemm(
    x: Tensor, block: VocabBlock, tokens: Tokens, out: Tensor | None, args: EpilogueArgs, **how: Any
) -> None:
    """Multiply `x`, [n, H], with the block's weight. The epilogue writes `out`, [n, V], if any."""
    weight, gpu = block.weight, gpu_of(x.device)
    (width, hidden_size), n, config = weight.shape, tokens.size, gemm_config(gpu.major, x.dtype)
    block_m, block_n, block_k = config.block_m, config.block_n, config.block_k
    tma = gpu.major >= 9 and suits_tma(weight)  # x and `out` always suit TMA.
    describe, tiles = TensorDescriptor.from_tensor, ceil_div(n, block_m) * ceil_div(width, block_n)
    launch(
        _forward_gemm_kernel,
        persistent_programs(tiles, gpu, block.shares_sms),
        describe(x, [block_m, block_k]) if tma else x,
        describe(weight, [block_n, block_k]) if tma else weight,
        describe(out, [block_m, block_n]) if tma and out is not None else out,
        args,
        *(x.stride(0), *weight.stride(), 0 if out is None else out.stride(0)),
        *(round_up(width, ROW_ALIGNMENT), tokens.first_row, block.start, n, width, hidden_size),
        PRECISION="ieee" if x.itemsize == 2 or INTERPRETED else _float32_precision(gpu.major),
        TMA=tma,
        FENCE=OMITS_FENCE and gpu.major >= 9 and not tma,
        # A flattened loop keeps its loads in shared memory, where float32 logits do not also fit.
        FLATTEN=args.logits is None,
        BLOCK_M=block_m,
        BLOCK_N=block_n,
        BLOCK_K=block_k,
        num_warps=config.num_warps,
        num_stages=config.num_stages,
        **how,
    )


def _float32_precision(major: int) -> str:
    """Say how to multiply float32 on tensor cores, which are six times as fast as plain FMAs.

    Six GEMMs on bfloat16 parts keep all its bits, and three on TF32 parts are as accurate.
    """
    if torch.backends.cuda.matmul.fp32_precision == "tf32":
        return "tf32"
    return "tf32x3" if major in (10, 11) else "bf16x6"  # Tensor memory cannot hold six results.


def forward_gemm(
    x: Tensor,
    block: VocabBlock,
    tokens: Tokens,
    max_estimate: Tensor | None = None,
    exp_logits: Tensor | None = None,
    launcher: Callable[..., None] = launch_gemm,
) -> TileStats:
    """Implement `Backend.forward_gemm`. The Gluon backend passes its own `launcher`."""
    block_n = gemm_config(gpu_of(x.device).major, x.dtype).block_n
    num_tiles = ceil_div(block.weight.shape[0], block_n)
    tiles = TileStats.allocate(x, num_tiles, tokens.size, block_n, block.epilogue)
    if exp_logits is not None and block.epilogue.stores_shifted:
        exp_logits = as_shifted_logits(exp_logits)
    outputs = tiles._asdict()
    args = _epilogue_args(x, block, tokens, exp_logits, max_estimate=max_estimate, **outputs)
    launcher(x, block, tokens, exp_logits, args)
    return tiles


def recompute_dlogits(
    x: Tensor,
    block: VocabBlock,
    tokens: Tokens,
    coefs: DlogitsCoefs,
    out: Tensor,
    launcher: Callable[..., None] = launch_gemm,
) -> None:
    """Implement `Backend.recompute_dlogits` with the same kernel and the other epilogue."""
    args = _epilogue_args(
        x, block, tokens, out, row_stats=coefs.row_stats, abc=coefs.abc, center=coefs.center
    )
    # In a fused `u * logit_scale - offset`, a huge logit would not round as the offset did.
    launcher(x, block, tokens, out, args, enable_fp_fusion=False)


def _epilogue_args(
    x: Tensor, block: VocabBlock, tokens: Tokens, out: Tensor | None, **others: Tensor | None
) -> EpilogueArgs:
    return EpilogueArgs(
        STORES_SHIFTED=_constexpr(block.epilogue.stores_shifted),
        OUT_DTYPE=_constexpr_dtype((x if out is None else out).dtype),
        FP16_SHIFT=_constexpr(FP16_SHIFT * (x.dtype == torch.float16)),
        labels=tokens.labels,
        logit_scale=tokens.logit_scale,
        class_weight=block.class_weight,
        softcap_scale=block.epilogue.softcap_scale,
        bias=block.bias,
        num_valid=tokens.num_valid,
        SMALL_CAP=_constexpr(block.epilogue.small_cap),
        **others,
    )


_constexpr = lru_cache(typed=True)(tl.constexpr)
_constexpr_dtype = cache(lambda dtype: tl.constexpr(TL_DTYPES[dtype]))
