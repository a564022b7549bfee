"""The arithmetic of distillation, and the torch backend's sweep over both heads' logits.

Take one token, with the student's softmax s, the teacher's t, and `log_ratio = log(s / t)`. Each
divergence is made of KL(t | m) and KL(s | m), for a mixture m, and has this gradient in the
student's logits:

    beta = 0        m = s                           s - t
    beta = 1        m = t                           s * (log(s / m) - KL(s | m))
    in between      m = beta * t + (1 - beta) * s   the same, times 1 - beta

Three things keep a small result accurate.

- `log_ratio` comes from the logits, and `s - t` is `t * expm1(log_ratio)` where the two are close.
- KL(p | q) is the sum of `p * log(p / q) - p + q`. No term of that is negative, so none cancels.
- Where the student is confident, the gradient of its likeliest class, the *pivot*, is a small
  difference of large terms. But a row's gradient adds up to 0, so the pivot gets minus the sum of
  the others, as the target does in the plain loss.
"""

import math

import torch
from torch import Tensor

from vp_xent.kernels import api
from vp_xent.kernels.api import MIN_LOGPROB, LogitPair, Sweep, Tokens
from vp_xent.kernels.logit_math import softcap_grad


def sweep_rows(pair: LogitPair, tokens: Tokens, stats: Tensor, sweep: Sweep) -> Tensor:
    """Implement `Backend.sweep_logits` for a few rows, with temporaries of their size."""
    column = stats[:, :, None].unbind(1)
    sums = stats.new_zeros(len(stats), api.NUM_SWEEP_SUMS)
    z, beta = pair.student[:, : pair.width], pair.beta
    # a and b are the two heads' logits, less their maxima.
    a, b = z - column[api.STUDENT_MAX], pair.teacher[:, : pair.width] - column[api.TEACHER_MAX]
    s_sum, t_sum = column[api.STUDENT_SUM], column[api.TEACHER_SUM]
    s, t = a.exp().div_(s_sum), b.exp().div_(t_sum)
    # A class that both heads mask has a ratio of 1.
    log_ratio = (a - b).masked_fill_(a == b, 0).sub_((s_sum / t_sum).log())
    del b
    if 0 < beta < 1:
        log_m_s, log_m_t = _log_mixture_ratios(log_ratio, beta)
    else:
        log_m_s = -log_ratio

    is_target = tokens.labels[:, None] == pair.start + torch.arange(pair.width, device=z.device)
    hard = a * pair.temperature if pair.hard_weight else None  # the logits at temperature 1
    if sweep.values:
        if 0 < beta < 1:
            m = beta * t + (1 - beta) * s
            from_t = _kl_terms(t, m, log_m_t).sum(1)
            sums[:, api.STUDENT_KL] = from_s = _kl_terms(s, m, log_m_s).sum(1)
            sums[:, api.DIVERGENCE] = beta * from_t + (1 - beta) * from_s
            del m
        elif beta:
            sums[:, api.DIVERGENCE] = sums[:, api.STUDENT_KL] = _kl_terms(s, t, log_m_s).sum(1)
        else:
            sums[:, api.DIVERGENCE] = _kl_terms(t, s, log_ratio).sum(1)
        sums[:, api.MEAN_SHIFTED] = a.clamp(min=MIN_LOGPROB).mul_(s).sum(1)
        if hard is not None:
            sums[:, api.HARD_SUM] = hard.exp().masked_fill_(is_target, 0).sum(1)
            sums[:, api.HARD_TARGET] = hard.masked_fill(~is_target, 0).sum(1)
    if not sweep.grads:
        return sums

    if beta:
        grad = log_m_s.clamp_(max=-MIN_LOGPROB).add_(column[api.STUDENT_KL]).mul_(s)
        grad *= beta - 1 if beta < 1 else -1
    else:
        grad = torch.where(log_ratio.abs() < 1, log_ratio.expm1().mul_(t), s - t)
    pivot_logits, pivot_sum = a, s_sum
    if hard is not None:
        hard_sum = column[api.HARD_SUM] + column[api.HARD_TARGET].exp()
        ce_grad = hard.exp().div_(hard_sum).sub_(is_target.to(z.dtype))
        ce_grad *= pair.hard_weight * pair.temperature
        grad = ce_grad.add_(grad, alpha=1 - pair.hard_weight) if pair.hard_weight < 1 else ce_grad
        if pair.temperature > 1:
            pivot_logits, pivot_sum = hard, hard_sum
    is_pivot = (pivot_logits > api.PIVOT_LOGIT) & (pivot_sum < api.PIVOT_SUM)
    grad.masked_fill_(is_pivot, 0)
    sums[:, api.GRAD_SUM], sums[:, api.GRAD_ABS_SUM] = grad.sum(1), grad.abs().sum(1)
    if sweep.dlogits is not None and sweep.pivots is not None:
        logit_scale = None if tokens.logit_scale is None else tokens.logit_scale[:, None]
        grad = softcap_grad(grad.div_(column[api.GRAD_SCALE]), z, logit_scale, pair.epilogue)
        sweep.dlogits.copy_(grad[:, : sweep.dlogits.shape[1]])
        has_pivot, col = is_pivot.max(1, keepdim=True)
        sweep.pivots.copy_(torch.where(has_pivot, pair.start + col, -1))
    return sums


def _kl_terms(p: Tensor, q: Tensor, log_q_p: Tensor) -> Tensor:
    """Return `p * log(p / q) - p + q`, given `log_q_p = log(q / p)`, which may be infinite."""
    near = log_q_p.expm1().sub_(log_q_p).mul_(p)
    terms = torch.where(log_q_p < 1, near, q - p - p * log_q_p.clamp(max=-MIN_LOGPROB))
    return terms.masked_fill_(log_q_p == -torch.inf, torch.inf)  # even if p has underflowed


def _log_mixture_ratios(log_ratio: Tensor, beta: float) -> tuple[Tensor, Tensor]:
    """Return `log(m / s)` and `log(m / t)`.

    The head that gives m most of its mass is the leader. Its ratio may be close to 1, so it is
    computed first, with log1p. The other ratio follows from it without cancellation.
    """
    t_leads = log_ratio < math.log(beta / (1 - beta))
    other = torch.full_like(log_ratio, beta).masked_fill_(t_leads, 1 - beta)
    own = torch.full_like(log_ratio, 1 - beta).masked_fill_(t_leads, beta)
    x = torch.where(t_leads, log_ratio, -log_ratio)
    change = x.expm1().mul_(other)
    log_m_leader = torch.where(change > -0.5, change.log1p(), own.addcmul_(other, x.exp()).log_())
    return torch.where(t_leads, log_m_leader - x, log_m_leader), torch.where(
        t_leads, log_m_leader, log_m_leader - x
    )
