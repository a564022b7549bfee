"""The sweep over a student's and a teacher's logits. `kernels.divergence` has the arithmetic."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from vp_xent.config import ROW_ALIGNMENT, ceil_div, round_up
from vp_xent.kernels import api
from vp_xent.kernels.api import LogitPair, Sweep, Tokens
from vp_xent.kernels.triton.common import (
    INF,
    INTERPRETED,
    LOG2E,
    MIN_LOGPROB,
    downcast,
    fast_log2,
    load_or,
    rows_per_program,
)
from vp_xent.kernels.triton.epilogue import softcap_grad
from vp_xent.kernels.triton.launcher import launch

_DIVERGENCE, _STUDENT_KL = tl.constexpr(api.DIVERGENCE), tl.constexpr(api.STUDENT_KL)
_MEAN_SHIFTED, _HARD_SUM = tl.constexpr(api.MEAN_SHIFTED), tl.constexpr(api.HARD_SUM)
_HARD_TARGET, _GRAD_SUM = tl.constexpr(api.HARD_TARGET), tl.constexpr(api.GRAD_SUM)
_GRAD_ABS_SUM, _GRAD_SCALE = tl.constexpr(api.GRAD_ABS_SUM), tl.constexpr(api.GRAD_SCALE)
_STUDENT_MAX, _STUDENT_SUM = tl.constexpr(api.STUDENT_MAX), tl.constexpr(api.STUDENT_SUM)
_TEACHER_MAX, _TEACHER_SUM = tl.constexpr(api.TEACHER_MAX), tl.constexpr(api.TEACHER_SUM)
_NUM_SUMS, _NUM_STATS = tl.constexpr(api.NUM_SWEEP_SUMS), tl.constexpr(api.NUM_PAIR_STATS)
_PIVOT_LOGIT, _PIVOT_SUM = tl.constexpr(api.PIVOT_LOGIT), tl.constexpr(api.PIVOT_SUM)
_NEAR = tl.constexpr(0.25)  # Within this of 0, the series in `_exp_beyond_linear` holds.
_BLOCK_M, _BLOCK_N = rows_per_program(1), 512 if INTERPRETED else 2048


@triton.jit(do_not_specialize=["vocab_start", "n", "V"])
def _sweep_logits_kernel(
    student_ptr: tl.tensor,
    teacher_ptr: tl.tensor,
    stats_ptr: tl.tensor,
    labels_ptr: tl.tensor,
    logit_scale_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    dlogits_ptr: tl.tensor,
    pivots_ptr: tl.tensor,
    softcap_scale: tl.tensor,
    beta: tl.tensor,
    one_minus_beta: tl.tensor,
    log_odds: tl.tensor,
    hard_weight: tl.tensor,
    soft_weight: tl.tensor,
    temperature: tl.tensor,
    stride_sm: tl.tensor,
    stride_tm: tl.tensor,
    stride_om: tl.tensor,
    padded_V: tl.tensor,
    stored_V: tl.tensor,
    vocab_start: tl.tensor,
    n: tl.tensor,
    V: tl.tensor,
    KIND: tl.constexpr,
    HARD: tl.constexpr,
    VALUES: tl.constexpr,
    GRADS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Read one tile of both heads' logits, [n, V]. Write its sums, [n, tiles, 7], and `dlogits`.

    The logits' padding is -inf, which adds nothing to any sum. `KIND` is "forward", "reverse" or
    "mixture", and `HARD` adds the cross-entropy against the label.
    """
    num_pid_n = tl.cdiv(padded_V, BLOCK_N)
    pid_m, pid_n = tl.program_id(0) // num_pid_n, tl.program_id(0) % num_pid_n
    rows = (pid_m.to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M))[:, None]
    cols = (pid_n * BLOCK_N + tl.arange(0, BLOCK_N))[None, :]
    label = tl.load(labels_ptr + rows, rows < n, -1)
    valid = label >= 0
    z = tl.load(student_ptr + rows * stride_sm + cols, valid & (cols < padded_V), -INF)
    b = tl.load(teacher_ptr + rows * stride_tm + cols, valid & (cols < padded_V), -INF)
    stats_ptr += rows * _NUM_STATS
    sums_ptr += (rows * num_pid_n + pid_n) * _NUM_SUMS

    # a and b become the two heads' logits, less their maxima.
    a = z - tl.load(stats_ptr + _STUDENT_MAX, valid, 0.0)
    b -= tl.load(stats_ptr + _TEACHER_MAX, valid, 0.0)
    s_sum = tl.load(stats_ptr + _STUDENT_SUM, valid, 1.0)
    t_sum = tl.load(stats_ptr + _TEACHER_SUM, valid, 1.0)
    s, t = _exp_over(a, s_sum), _exp_over(b, t_sum)
    # A class that both heads mask has a ratio of 1.
    log_ratio = tl.where(a == b, 0.0, a - b) - _log1p(
        (s_sum - t_sum) / t_sum, tl.log(s_sum / t_sum)
    )
    log_m_s = -log_ratio
    if KIND == "mixture":
        log_m_s, log_m_t = _log_mixture_ratios(log_ratio, beta, one_minus_beta, log_odds)
    if HARD:  # These are the student's logits at temperature 1.
        target_col = (label - vocab_start).to(tl.int32)
        hard, is_target = a * temperature, cols == tl.where(target_col < V, target_col, -1)

    if VALUES:
        if KIND == "forward":
            divergence = _kl(t, s, log_ratio, True)
        elif KIND == "reverse":
            divergence = _kl(s, t, log_m_s, True)
            tl.store(sums_ptr + _STUDENT_KL, divergence, valid)
        else:
            m = beta * t + one_minus_beta * s
            from_s, from_t = _kl(s, m, log_m_s, False), _kl(t, m, log_m_t, False)
            divergence = beta * from_t + one_minus_beta * from_s
            tl.store(sums_ptr + _STUDENT_KL, from_s, valid)
        tl.store(sums_ptr + _DIVERGENCE, divergence, valid)
        tl.store(sums_ptr + _MEAN_SHIFTED, _row_sum(s * tl.maximum(a, MIN_LOGPROB)), valid)
        if HARD:
            others = tl.where(is_target, 0.0, tl.exp2(hard * LOG2E))
            tl.store(sums_ptr + _HARD_SUM, _row_sum(others), valid)
            tl.store(sums_ptr + _HARD_TARGET, _row_sum(tl.where(is_target, hard, 0.0)), valid)

    if GRADS:
        if KIND == "forward":
            near = t * (log_ratio + _exp_beyond_linear(log_ratio))
            grad = tl.where(tl.abs(log_ratio) < _NEAR, near, s - t)
        else:
            kl = tl.load(stats_ptr + _STUDENT_KL, valid, 0.0)
            grad = -s * (tl.minimum(log_m_s, -MIN_LOGPROB) + kl)
            if KIND == "mixture":
                grad *= one_minus_beta
        pivot_logits, pivot_sum = a, s_sum
        if HARD:
            hard_sum = tl.load(stats_ptr + _HARD_SUM, valid, 1.0)
            hard_sum += tl.exp(tl.load(stats_ptr + _HARD_TARGET, valid, 0.0))
            ce_grad = _exp_over(hard, hard_sum) - is_target.to(tl.float32)
            grad = tl.where(soft_weight > 0, soft_weight * grad, 0.0)
            grad += hard_weight * temperature * ce_grad
            pivot_logits, pivot_sum = (
                tl.minimum(a, hard),
                tl.where(temperature > 1, hard_sum, s_sum),
            )
        is_pivot = (pivot_logits > _PIVOT_LOGIT) & (pivot_sum < _PIVOT_SUM)
        grad = tl.where(is_pivot, 0.0, grad)
        tl.store(sums_ptr + _GRAD_SUM, _row_sum(grad), valid)
        if dlogits_ptr is None:
            tl.store(sums_ptr + _GRAD_ABS_SUM, _row_sum(tl.abs(grad)), valid)
        else:
            grad *= 1.0 / tl.load(stats_ptr + _GRAD_SCALE, valid, 1.0)
            grad = softcap_grad(grad, z, load_or(logit_scale_ptr, rows, valid, 1.0), softcap_scale)
            grad = downcast(grad, dlogits_ptr.dtype.element_ty)
            tl.store(dlogits_ptr + rows * stride_om + cols, grad, valid & (cols < stored_V))
            pivot = tl.max(tl.where(is_pivot, cols, -1), 1, keep_dims=True)
            tl.store(pivots_ptr + rows, pivot + vocab_start, pivot >= 0)


@triton.jit
def _row_sum(values: tl.tensor) -> tl.tensor:
    return tl.sum(values, 1, keep_dims=True)


@triton.jit
def _exp_over(x: tl.tensor, total: tl.tensor) -> tl.tensor:
    """Return `exp(x) / total` for one `total` in each row, in two instructions for each x."""
    return tl.exp2(tl.fma(x, LOG2E, -fast_log2(total)))


@triton.jit
def _kl(p: tl.tensor, q: tl.tensor, log_q_p: tl.tensor, Q_MAY_BE_0: tl.constexpr) -> tl.tensor:
    """Sum `p * log(p / q) - p + q`, given `log_q_p = log(q / p)`, which may be infinite."""
    far = q - p - p * tl.minimum(log_q_p, -MIN_LOGPROB)
    if Q_MAY_BE_0:  # The term is infinite even if p has underflowed.
        far = tl.where(log_q_p == -INF, INF, far)
    return _row_sum(tl.where(tl.abs(log_q_p) < _NEAR, p * _exp_beyond_linear(log_q_p), far))


@triton.jit
def _log_mixture_ratios(
    log_ratio: tl.tensor, beta: tl.tensor, one_minus_beta: tl.tensor, log_odds: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Return `log(m / s)` and `log(m / t)`.

    The head that gives m most of its mass is the leader. Its ratio may be close to 1, so it is
    computed first, with log1p. The other ratio follows from it without cancellation.
    """
    t_leads = log_ratio < log_odds
    other, own = tl.where(t_leads, one_minus_beta, beta), tl.where(t_leads, beta, one_minus_beta)
    x = tl.where(t_leads, log_ratio, -log_ratio)
    exp = tl.exp2(x * LOG2E)
    expm1 = tl.where(tl.abs(x) < _NEAR, x + _exp_beyond_linear(x), exp - 1.0)
    log_m_leader = _log1p(other * expm1, fast_log2(own + other * exp) * (1 / LOG2E))
    return tl.where(t_leads, log_m_leader - x, log_m_leader), tl.where(
        t_leads, log_m_leader, log_m_leader - x
    )


@triton.jit
def _exp_beyond_linear(x: tl.tensor) -> tl.tensor:
    """Return `exp(x) - 1 - x` for a small x."""
    return x * x * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x * (1 / 120 + x * (1 / 720)))))


@triton.jit
def _log1p(x: tl.tensor, far: tl.tensor) -> tl.tensor:
    """Return `log(1 + x)`: by its series for a small x, and otherwise `far`, which equals it."""
    series = 1 / 2 - x * (1 / 3 - x * (1 / 4 - x * (1 / 5 - x * (1 / 6 - x * (1 / 7)))))
    return tl.where(tl.abs(x) < 1 / 8, x - x * x * series, far)


def sweep_logits(pair: LogitPair, tokens: Tokens, stats: Tensor, sweep: Sweep) -> Tensor:
    n, padded, out = tokens.size, round_up(pair.width, ROW_ALIGNMENT), sweep.dlogits
    num_tiles, beta = ceil_div(padded, _BLOCK_N), pair.beta
    sums = torch.zeros(n, num_tiles, api.NUM_SWEEP_SUMS, dtype=stats.dtype, device=stats.device)
    launch(
        _sweep_logits_kernel,
        ceil_div(n, _BLOCK_M) * num_tiles,
        *(pair.student, pair.teacher, stats, tokens.labels, tokens.logit_scale, sums),
        *(out, sweep.pivots, pair.epilogue.softcap_scale),
        *(beta, 1 - beta, math.log(beta / (1 - beta)) if 0 < beta < 1 else 0.0),
        *(pair.hard_weight, 1 - pair.hard_weight, pair.temperature),
        *(pair.student.stride(0), pair.teacher.stride(0), 0 if out is None else out.stride(0)),
        *(padded, 0 if out is None else round_up(out.shape[1], ROW_ALIGNMENT), pair.start, n),
        pair.width,
        KIND="forward" if beta == 0 else "reverse" if beta == 1 else "mixture",
        HARD=pair.hard_weight > 0,
        VALUES=sweep.values,
        GRADS=sweep.grads,
        BLOCK_M=_BLOCK_M,
        BLOCK_N=_BLOCK_N,
        num_warps=4,
    )
    return sums.sum(1)
