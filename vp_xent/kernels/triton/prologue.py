"""The two kernels that run before the forward GEMM: the compaction and the prologue."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vp_xent.config import ceil_div
from vp_xent.kernels import api
from vp_xent.kernels.api import RowGather, Tokens, VocabBlock
from vp_xent.kernels.triton.common import (
    CANDIDATES,
    INF,
    INTERPRETED,
    LOWEST,
    TARGET_LOGIT,
    TL_DTYPES,
    downcast,
    load_or,
    mix,
    program_rows,
    rows_per_program,
    store_empty_sums,
)
from vp_xent.kernels.triton.epilogue import to_logits
from vp_xent.kernels.triton.launcher import LARGE_SMEM, gpu_of, launch
from vp_xent.kernels.triton.releases import OMITS_FENCE, fence_before_dot

_NUM_SAMPLED, _BLOCK_M = tl.constexpr(api.NUM_SAMPLED), rows_per_program(64)


@triton.jit(do_not_specialize=["n", "ignore_index"], do_not_specialize_on_alignment=["target_ptr"])
def _compact_tokens_kernel(
    target_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    labels_ptr: tl.tensor,
    header_ptr: tl.tensor,
    mean_divisor_ptr: tl.tensor,
    n: tl.tensor,
    ignore_index: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Give each of the `n` tokens its compacted row, and summarize the labels in the header.

    Valid tokens fill the rows from the front and ignored ones from the back, so their count is not
    needed in advance. One program is enough, since a token takes only 8 bytes here.
    """
    count = tl.zeros((), tl.int32)
    lowest, highest = tl.zeros((BLOCK,), tl.int64), tl.zeros((BLOCK,), tl.int64)
    checksum = tl.zeros((BLOCK,), tl.int64)
    for first in range(0, n, BLOCK):
        position = first + tl.arange(0, BLOCK)
        mask = position < n
        label = tl.load(target_ptr + position, mask, 0)
        valid = mask & (label != ignore_index)
        so_far = count + tl.cumsum(valid.to(tl.int32), 0)
        row = tl.where(valid, so_far - 1, n - 1 - (position - so_far))
        tl.store(positions_ptr + row, position, mask)
        tl.store(labels_ptr + row, tl.where(valid, tl.maximum(label, 0), -1), mask)

        count = tl.max(so_far, 0)
        lowest = tl.minimum(lowest, tl.where(valid, label, 0))
        highest = tl.maximum(highest, tl.where(valid, label, 0))
        checksum += tl.where(mask, mix(label, position), 0)
    tl.store(mean_divisor_ptr, tl.maximum(count, 1).to(tl.float32))
    tl.store(header_ptr, count)
    tl.store(header_ptr + 1, tl.min(lowest, 0))
    tl.store(header_ptr + 2, tl.max(highest, 0))
    tl.store(header_ptr + 3, tl.sum(checksum, 0))


def compact_tokens(target: Tensor, ignore_index: int, header: Tensor) -> Tokens:
    n = target.shape[0]
    positions, labels = target.new_empty(n), target.new_empty(n)
    divisor = target.new_empty((), dtype=torch.float32)
    args = target, positions, labels, header, divisor, n, ignore_index
    launch(_compact_tokens_kernel, 1, *args, BLOCK=2048, num_warps=16)
    return Tokens(positions, labels, num_valid=header, size=n, mean_divisor=divisor)


@triton.jit(do_not_specialize=["vocab_start", "n", "V"])
def _prologue_kernel(
    x_ptr: tl.tensor,
    max_estimate_ptr: tl.tensor,
    hidden_ptr: tl.tensor,
    hidden_rows_ptr: tl.tensor,
    w_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    logit_scale_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    partial_stats_ptr: tl.tensor,
    softcap_scale: tl.tensor,
    stride_hm: tl.tensor,
    stride_hk: tl.tensor,
    stride_wn: tl.tensor,
    stride_wk: tl.tensor,
    stride_xm: tl.tensor,
    num_ids: tl.tensor,
    vocab_start: tl.tensor,
    n: tl.tensor,
    V: tl.tensor,
    H: tl.tensor,
    EXTRA: tl.constexpr,
    DTYPE: tl.constexpr,
    SLACK: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
    STAGES: tl.constexpr,
    FENCE: tl.constexpr,
) -> None:
    """In one read of the hidden states, write `x`, each target's logit and `max_estimate`.

    A second launch, without `x_ptr`, computes the candidates' logits: one for each lane.
    """
    rows, k = program_rows(BLOCK_M), 0
    if x_ptr is None:
        rows, k = rows // (num_ids - 1), 1 + rows % (num_ids - 1)
    in_rows = rows < n
    class_id = tl.load(ids_ptr + rows * num_ids + k, in_rows, -1)
    col, valid, sample = class_id - vocab_start, class_id >= 0, tl.arange(0, _NUM_SAMPLED)
    is_local, hidden_rows = (col >= 0) & (col < V), tl.load(hidden_rows_ptr + rows, valid, 0)

    terms = tl.zeros((BLOCK_M, BLOCK_K), tl.float32)
    sampled = tl.zeros((BLOCK_M, _NUM_SAMPLED), tl.float32)
    sampled_abs = tl.zeros((BLOCK_M, _NUM_SAMPLED), tl.float32)
    for first in tl.range(0, H, BLOCK_K, num_stages=STAGES):
        h = first + tl.arange(0, BLOCK_K)[None, :]
        h_ptrs, w_ptrs = hidden_ptr + h.to(tl.int64) * stride_hk, w_ptr + h.to(tl.int64) * stride_wk
        x = _load_as(h_ptrs + hidden_rows[:, None] * stride_hm, valid[:, None] & (h < H), DTYPE)
        w = _load_as(w_ptrs + col[:, None] * stride_wn, is_local[:, None] & (h < H), DTYPE)
        terms += x.to(tl.float32) * w.to(tl.float32)
        if x_ptr is not None:
            tl.store(x_ptr + rows[:, None] * stride_xm + h, x, in_rows[:, None] & (h < H))
        if max_estimate_ptr is not None:
            sample_64 = sample.to(tl.int64)[:, None]
            w = _load_as(w_ptrs + sample_64 * stride_wn, (sample_64 < V) & (h < H), DTYPE)
            if INTERPRETED:  # The interpreter has no bfloat16 arithmetic.
                x, w = x.to(tl.float32), w.to(tl.float32)
            if FENCE:
                fence_before_dot()
            sampled = tl.dot(x, w.T, sampled)
            sampled_abs = tl.dot(tl.abs(x), tl.abs(w).T, sampled_abs)

    logit_scale = load_or(logit_scale_ptr, rows, valid, 1.0)
    stats_ptr = partial_stats_ptr + rows * (CANDIDATES + num_ids - 1 if EXTRA else TARGET_LOGIT + 1)
    u = tl.sum(terms, 1) + load_or(bias_ptr, col, is_local, 0.0)
    z = tl.where(is_local, to_logits(u, logit_scale, softcap_scale), 0.0)
    if x_ptr is None:
        tl.store(stats_ptr + CANDIDATES + k - 1, z, in_rows)
    else:
        tl.store(stats_ptr + TARGET_LOGIT, z, in_rows)
        store_empty_sums(stats_ptr, in_rows, EXTRA)
    if max_estimate_ptr is not None:
        # This dot rounds differently from the GEMM. Among huge logits that alone could lift the
        # estimate so far that all exponentials underflow, so a bound on the rounding is taken off.
        u = (sampled - SLACK * sampled_abs) + load_or(bias_ptr, sample, sample < V, 0.0)[None, :]
        z = to_logits(u, logit_scale[:, None], softcap_scale)
        counts = (sample[None, :] != col[:, None]) & (sample < V)[None, :] & (tl.abs(z) < INF)
        tl.store(max_estimate_ptr + rows, tl.max(tl.where(counts, z, LOWEST), 1), in_rows)


@triton.jit
def _load_as(ptrs: tl.tensor, mask: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Load values, and cast them as autocast would."""
    values = tl.load(ptrs, mask, 0.0)
    if values.dtype != DTYPE:
        values = downcast(values.to(tl.float32), DTYPE)
    return values


def prologue(
    gather: RowGather, block: VocabBlock, tokens: Tokens, max_estimate: Tensor | None
) -> Tensor:
    hidden, x, weight, n = gather.source, gather.out, block.weight, tokens.size
    ids = tokens.labels if tokens.picked_ids is None else tokens.picked_ids
    num_ids, major, extra = ids.numel() // n, gpu_of(x.device).major, block.epilogue.extra
    partial_stats = x.new_empty(n, api.num_partial_stats(extra, num_ids - 1), dtype=torch.float32)
    stages = 4 if major in LARGE_SMEM else 2
    if OMITS_FENCE and major > 9:
        # From Blackwell on, Triton cannot pipeline `fence_before_dot` beside unaligned loads. A
        # single stage uses no `cp.async`, and so needs no fence.
        stages = 1
    for lanes, x_out, estimate_out in (n, x, max_estimate), (n * (num_ids - 1), None, None):
        if lanes:
            launch(
                _prologue_kernel,
                ceil_div(lanes, _BLOCK_M),
                *(x_out, estimate_out, hidden, gather.rows, weight, block.bias, tokens.logit_scale),
                *(ids, partial_stats, block.epilogue.softcap_scale),
                *(*hidden.stride(), *weight.stride(), x.stride(0)),
                *(num_ids, block.start, n, *weight.shape),
                EXTRA=extra,
                DTYPE=TL_DTYPES[x.dtype],
                SLACK=2**-8 if x.dtype == torch.float32 else 2**-14,  # float32 may run as TF32.
                BLOCK_M=_BLOCK_M,
                BLOCK_K=256 // max(hidden.itemsize, weight.itemsize),
                STAGES=stages,
                FENCE=OMITS_FENCE and major == 9,
                num_warps=8,
            )
    return partial_stats
