"""What happens to a tile of logits while it is in registers. All kernels share this epilogue."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from vp_xent.kernels.triton.common import (
    INF,
    INTERPRETED,
    LOG2_SCALE,
    LOG2E,
    LOWEST,
    MIN_LOGPROB,
    NUM_ROW_STATS,
    OFFSET,
    RESCALE_THRESHOLD,
    downcast,
    load_or,
)


class EpilogueArgs(NamedTuple):
    """Bundles the epilogue's arguments: tensors on the host, and pointers on the device."""

    STORES_SHIFTED: Any
    OUT_DTYPE: Any  # of the stored tile
    FP16_SHIFT: Any
    labels: Any
    logit_scale: Any
    class_weight: Any
    softcap_scale: Any
    bias: Any = None
    num_valid: Any = None
    SMALL_CAP: Any = None  # See `Epilogue`.
    STORES_LOGITS: Any = None  # `store` gets the logits themselves, and `logits` is None.
    # Forward reads the first of these, and writes the others: see `TileStats`.
    max_estimate: Any = None
    tile_max: Any = None
    sum_exp: Any = None
    entropy_sum: Any = None
    logit_sum: Any = None
    square_sum: Any = None
    max_logit: Any = None
    logits: Any = None
    # Backward reads these instead: see `DlogitsCoefs`.
    row_stats: Any = None
    abc: Any = None
    center: Any = None


@triton.jit
def load_row_inputs(args: EpilogueArgs, rows: tl.tensor, n: tl.tensor) -> tuple[tl.tensor, ...]:
    """Return the rows with their label, logit_scale and max_estimate, for `epilogue`."""
    label = tl.load(args.labels + rows, rows < n, -1).to(tl.int32)
    logit_scale = load_or(args.logit_scale, rows, rows < n, 1.0)
    return rows, label, logit_scale, load_or(args.max_estimate, rows, rows < n, LOWEST)


@triton.jit
def epilogue(
    acc: tl.tensor,
    args: EpilogueArgs,
    row_inputs: tl.tuple,
    cols: tl.tensor,
    pid_n: tl.tensor,
    vocab_start: tl.tensor,
    n: tl.tensor,
    V: tl.tensor,
    store: tl.constexpr,
    store_args: tl.tuple,
    MAY_BRANCH: tl.constexpr,
) -> None:
    """Turn `acc`, [BLOCK_M, BLOCK_N], into logits, and call `store(tile, *store_args)`.

    In forward that tile is `exp_logits`, and each row's maximum and sums go to `args`. In backward
    it is `dlogits`. `cols` is `arange(BLOCK_N)` in the layout of `acc`.
    """
    rows, label, logit_scale, max_estimate = row_inputs
    first, in_rows, logit_scale = pid_n * acc.shape[1], rows < n, logit_scale[:, None]
    if args.bias is not None:
        acc += tl.load(args.bias + first + cols, cols < V - first, 0.0)[None, :]
    class_weight = load_or(args.class_weight, first + cols, cols < V - first, 1.0)[None, :]
    if args.SMALL_CAP:
        z = tl.fma(_falling_sigmoid(acc, args.softcap_scale), -2.0 * logit_scale, logit_scale)
    else:
        z = to_logits(acc, logit_scale, args.softcap_scale)

    if args.row_stats is not None:
        rows_64 = rows.to(tl.int64)[:, None]
        grad = dlogits_of(z, class_weight, args.row_stats, args.abc, args.center, rows_64, n)
        grad = softcap_grad(grad, z, logit_scale, args.softcap_scale)
        store(downcast(grad, args.OUT_DTYPE), *store_args)
    else:
        # In an MMA accumulator, a thread's columns differ from its neighbours' only in bits 1 and
        # 2. With those bits on the other side, each comparison is of one register with a constant.
        static_col, lane_col = cols[None, :] & ~6, cols[None, :] & 6
        not_target = static_col != (label - vocab_start - first)[:, None] - lane_col
        in_vocab = static_col < V - first - lane_col
        at = pid_n.to(tl.int64) * n + rows
        if args.logit_sum is not None:
            weighted = tl.sum(tl.where(in_vocab, z * class_weight, 0.0), 1)
            tl.store(args.logit_sum + at, weighted, in_rows)
        if not MAY_BRANCH:
            z = tl.where(in_vocab, z, -INF)
        elif V - first < acc.shape[1]:
            z = tl.where(static_col < V - first - lane_col, z, -INF)
        if args.max_logit is not None:
            tl.store(args.max_logit + at, tl.max(z, 1), in_rows)
        if args.STORES_LOGITS:
            store(z, *store_args)
        elif args.logits is not None:
            tile_index = rows.to(tl.int64) * ((V + acc.shape[1] - 1) // acc.shape[1]) + pid_n
            tile_ptrs = args.logits + tile_index * acc.shape[1]
            tl.store(tile_ptrs[:, None] + cols[None, :], z, in_rows[:, None])
        z = tl.where(not_target, z, -INF)

        # exps = exp(z - offset) * 2**FP16_SHIFT is stored, but the sums are those of exp(shifted).
        tile_max = tl.maximum(tl.max(z, 1), max_estimate)
        log2_scale = above_offset(tile_max, max_estimate) * LOG2E + args.FP16_SHIFT
        shifted, unscale = z - tile_max[:, None], tl.exp2(-log2_scale)
        exps = tl.exp2(tl.fma(shifted, LOG2E, log2_scale[:, None]))
        if args.STORES_SHIFTED:
            tile = downcast(shifted, args.OUT_DTYPE)
        else:
            tile = downcast(softcap_grad(exps, z, logit_scale, args.softcap_scale), args.OUT_DTYPE)
        sum_exp = tl.sum(exps, 1) * unscale
        if args.entropy_sum is not None:
            entropy_sum = tl.sum(exps * tl.maximum(shifted, MIN_LOGPROB), 1) * unscale
            tl.store(args.entropy_sum + at, entropy_sum, in_rows)
        if args.square_sum is not None:
            tl.store(args.square_sum + at, tl.sum(exps * exps, 1) * unscale * unscale, in_rows)
        if not args.STORES_LOGITS:
            store(tile, *store_args)
        tl.store(args.tile_max + at, tile_max, in_rows)
        tl.store(args.sum_exp + at, sum_exp, in_rows)


@triton.jit
def above_offset(tile_max: tl.tensor, max_estimate: tl.tensor) -> tl.tensor:
    """Return `tile_max - offset`, where the offset is the estimate unless that is far too low."""
    return tl.where(tile_max - max_estimate > RESCALE_THRESHOLD, 0.0, tile_max - max_estimate)


@triton.jit
def to_logits(u: tl.tensor, logit_scale: tl.tensor, softcap_scale: tl.tensor) -> tl.tensor:
    """Turn a GEMM's result, with its bias added, into logits."""
    if softcap_scale is not None:
        u = _tanh(u * softcap_scale)
    return u * logit_scale


@triton.jit
def softcap_grad(
    grad: tl.tensor, z: tl.tensor, logit_scale: tl.tensor, softcap_scale: tl.tensor
) -> tl.tensor:
    """Multiply `grad` by 1 - tanh**2 at the logits `z`, in a form that is exactly 0 at the cap."""
    if softcap_scale is not None:
        room, inverse = tl.maximum(logit_scale - tl.abs(z), 0.0), 1.0 / logit_scale
        grad *= room * tl.fma(room, -inverse * inverse, 2.0 * inverse)
    return grad


@triton.jit
def dlogits_of(
    z: tl.tensor,
    class_weight: tl.tensor,
    row_stats_ptr: tl.tensor,
    abc_ptr: tl.tensor,
    center_ptr: tl.tensor,
    rows: tl.tensor,
    n: tl.tensor,
) -> tl.tensor:
    """Return what `DlogitsCoefs` defines for the logits `z`, before the softcap's slope."""
    stats_ptr = row_stats_ptr + rows * NUM_ROW_STATS
    shifted = z - tl.load(stats_ptr + OFFSET, rows < n, 0.0)
    grad = tl.exp2(tl.fma(shifted, LOG2E, tl.load(stats_ptr + LOG2_SCALE, rows < n, 0.0)))
    if center_ptr is not None:
        grad *= entropy_factor(z, abc_ptr, center_ptr, rows, n)
    elif abc_ptr is not None:
        a, c = tl.load(abc_ptr + rows * 3, rows < n), tl.load(abc_ptr + rows * 3 + 2, rows < n)
        grad = tl.fma(grad, a, c * class_weight)
    return grad


@triton.jit
def entropy_factor(
    z: tl.tensor, abc_ptr: tl.tensor, center_ptr: tl.tensor, rows: tl.tensor, n: tl.tensor
) -> tl.tensor:
    """Return the `a + b * (z - center)` of `DlogitsCoefs`."""
    a, b = tl.load(abc_ptr + rows * 3, rows < n), tl.load(abc_ptr + rows * 3 + 1, rows < n)
    return tl.fma(tl.maximum(z - tl.load(center_ptr + rows, rows < n), MIN_LOGPROB), b, a)


@triton.jit
def _tanh(u: tl.tensor) -> tl.tensor:
    """Compute tanh to float32's precision. The hardware's has 11 bits, too few under a cap."""
    far = tl.fma(_falling_sigmoid(u, 1.0), -2.0, 1.0)
    s = u * u  # Near 0 that difference cancels, so the Taylor series takes over.
    near = tl.fma(tl.fma(tl.fma(s, 62 / 2835, -17 / 315), s, 2 / 15), s, -1 / 3)
    return tl.where(s < 1 / 16, tl.fma(near * s, u, u), far)


@triton.jit
def _falling_sigmoid(u: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """Return `(1 - tanh(scale * u)) / 2`, to within about 1e-7."""
    denominator = tl.exp2(u * (scale * (2 * LOG2E))) + 1.0
    if INTERPRETED:
        inverse = 1.0 / denominator
    else:  # This takes one instruction, where a division takes five.
        code: tl.constexpr = "rcp.approx.ftz.f32 $0, $1;"
        inverse = tl.inline_asm_elementwise(code, "=f,f", [denominator], tl.float32, True, 1)
    return inverse
