"""One read of the hidden states makes their operand, their reference and the labels' logits."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vp_xent.kernels import api
from vp_xent.kernels.api import RowGather, Tokens, VocabBlock
from vp_xent.kernels.triton.algebra import activate
from vp_xent.kernels.triton.common import (
    AUX_SUM,
    GATHERED,
    INF,
    INTERPRETED,
    LOWEST,
    ROW_MAX,
    SUM_EXP,
    load_or,
    narrow,
    per_program,
    program_rows,
    triton_type,
)
from vp_xent.kernels.triton.launcher import launch
from vp_xent.kernels.triton.releases import fence_before_dot
from vp_xent.kernels.triton.tiling import gpu_of
from vp_xent.sizes import ceil_div

_NUM_SAMPLED = tl.constexpr(api.NUM_SAMPLED)


@triton.jit
def _operand(address: tl.tensor, mask: tl.tensor, OPERAND: tl.constexpr) -> tl.tensor:
    values = tl.load(address, mask, 0.0)
    if values.dtype != OPERAND:
        values = narrow(values.to(tl.float32), OPERAND)
    return values


@triton.jit(do_not_specialize=["start", "n", "V"])
def _prologue_kernel(
    table_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    w_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    gain_ptr: tl.tensor,
    picks_ptr: tl.tensor,
    shares_ptr: tl.tensor,
    x_ptr: tl.tensor,
    reference_ptr: tl.tensor,
    softcap_scale: tl.tensor,
    table_down: tl.tensor,
    table_across: tl.tensor,
    w_down: tl.tensor,
    w_across: tl.tensor,
    x_down: tl.tensor,
    picks: tl.tensor,
    start: tl.tensor,
    n: tl.tensor,
    V: tl.tensor,
    H: tl.tensor,
    OPERAND: tl.constexpr,
    SLACK: tl.constexpr,
    PAIRS: tl.constexpr,
    BLOCK_K: tl.constexpr,
    STAGES: tl.constexpr,
    ASYNC_MMA: tl.constexpr,
) -> None:
    """With `x_ptr`, for each slot and its label. Without, for each slot and each other pick."""
    slots, pick = program_rows(PAIRS), 0
    if x_ptr is None:
        slots, pick = slots // (picks - 1), 1 + slots % (picks - 1)
    inside = slots < n
    pick_id = tl.load(picks_ptr + slots * picks + pick, inside, -1)
    own, scored, probes = pick_id - start, pick_id >= 0, tl.arange(0, _NUM_SAMPLED)
    held, rows = (own >= 0) & (own < V), tl.load(rows_ptr + slots, scored, 0)

    terms = tl.zeros((PAIRS, BLOCK_K), tl.float32)
    probed, sizes = (
        tl.zeros((PAIRS, _NUM_SAMPLED), tl.float32),
        tl.zeros((PAIRS, _NUM_SAMPLED), tl.float32),
    )
    for first in tl.range(0, H, BLOCK_K, num_stages=STAGES):
        h = first + tl.arange(0, BLOCK_K)[None, :]
        x_at, w_at = table_ptr + h.to(tl.int64) * table_across, w_ptr + h.to(tl.int64) * w_across
        x = _operand(x_at + rows[:, None] * table_down, scored[:, None] & (h < H), OPERAND)
        w = _operand(w_at + own[:, None] * w_down, held[:, None] & (h < H), OPERAND)
        terms += x.to(tl.float32) * w.to(tl.float32)
        if x_ptr is not None:
            tl.store(x_ptr + slots[:, None] * x_down + h, x, inside[:, None] & (h < H))
        if reference_ptr is not None:
            few = probes.to(tl.int64)[:, None]
            w = _operand(w_at + few * w_down, (few < V) & (h < H), OPERAND)
            if INTERPRETED:  # it has no bfloat16 arithmetic
                x, w = x.to(tl.float32), w.to(tl.float32)
            fence_before_dot(ASYNC_MMA)
            probed, sizes = tl.dot(x, w.T, probed), tl.dot(tl.abs(x), tl.abs(w).T, sizes)

    gain, share_ptr = load_or(gain_ptr, slots, scored, 1.0), shares_ptr + slots * (GATHERED + picks)
    z = activate(tl.sum(terms, 1) + load_or(bias_ptr, own, held, 0.0), gain, softcap_scale)
    tl.store(share_ptr + GATHERED + pick, tl.where(held, z, 0.0), inside)
    if x_ptr is not None:
        tl.store(share_ptr + ROW_MAX, LOWEST, inside)
        tl.store(share_ptr + SUM_EXP, 0.0, inside)
        tl.store(share_ptr + AUX_SUM, 0.0, inside)
    if reference_ptr is not None:
        u = (probed - SLACK * sizes) + load_or(bias_ptr, probes, probes < V, 0.0)[None, :]
        z = activate(u, gain[:, None], softcap_scale)
        counts = (probes[None, :] != own[:, None]) & (probes < V)[None, :] & (tl.abs(z) < INF)
        tl.store(reference_ptr + slots, tl.max(tl.where(counts, z, LOWEST), 1), inside)


def begin(job: RowGather, classes: VocabBlock, tokens: Tokens, reference: Tensor | None) -> Tensor:
    table, rows, x, weight, n = job.table, job.rows, job.out, classes.weight, tokens.size
    ids, each = tokens.labels if tokens.named is None else tokens.named, per_program(64)
    picks, sizes = ids.numel() // n, (*table.stride(), *weight.stride(), x.stride(0))
    partial_stats = x.new_empty(n, GATHERED.value + picks, dtype=torch.float32)
    for pairs, outputs in (n, (x, reference)), (n * (picks - 1), (None, None)):
        if pairs:
            launch(
                _prologue_kernel,
                ceil_div(pairs, each),
                *(table, rows, weight, classes.bias, tokens.gain, ids, partial_stats, *outputs),
                classes.form.softcap_scale,
                *(*sizes, picks, classes.start, n, *weight.shape),
                OPERAND=triton_type(x.dtype),
                SLACK=api.slack(x.dtype),
                PAIRS=each,
                BLOCK_K=256 // max(table.itemsize, weight.itemsize),
                STAGES=4 if gpu_of(x.device).is_roomy else 2,
                ASYNC_MMA=gpu_of(x.device).has_tma,
                num_warps=8,
            )
    return partial_stats
