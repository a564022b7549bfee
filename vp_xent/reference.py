"""Define the results densely, on one device, sharing no arithmetic with the rest of the library.

These functions work in float32, or in float64 for float64 inputs, whether or not autocast is on.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from vp_xent.config import DistillationLoss, Teacher, TokenStats

__all__ = [
    "linear_cross_entropy",
    "linear_distillation_loss",
    "linear_token_loss",
    "linear_token_stats",
]


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    *,
    bias: Tensor | None = None,
    sequence_dim: int = -1,
    reduction: str = "mean",
    ignore_index: int = -100,
    shift: bool = False,
    normalizer: float | Tensor | None = None,
    token_weight: Tensor | None = None,
    class_weight: Tensor | None = None,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    temperature: float | Tensor = 1.0,
) -> Tensor:
    """Compute `vp_xent.linear_cross_entropy` from the whole weight, `[V, H]`, and all logits."""
    valid, labels = _labels(target, ignore_index, shift, sequence_dim)
    z = _logits(hidden, weight, bias, valid, logit_scale, softcap, temperature)
    per_token = _token_weights(token_weight, valid, shift, sequence_dim).to(z.dtype)
    per_class = z.new_ones(len(weight)) if class_weight is None else class_weight.to(z.dtype)

    options = {"ignore_index": ignore_index, "label_smoothing": label_smoothing}
    losses = F.cross_entropy(z, labels, per_class, reduction="none", **options)  # type: ignore[arg-type]
    if z_loss:
        losses = losses + z_loss * z.logsumexp(1).square()
    count = (per_token.abs() * per_class[labels]).sum()
    return _reduce(per_token * losses, valid, reduction, normalizer, count)


def linear_token_stats(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    *,
    entropy: bool = False,
    top_k: int = 0,
    candidates: Tensor | None = None,
    is_top1: bool = False,
    mean_logit: bool = False,
    log_sum_sq_prob: bool = False,
    bias: Tensor | None = None,
    sequence_dim: int = -1,
    ignore_index: int = -100,
    shift: bool = False,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    temperature: float | Tensor = 1.0,
) -> TokenStats:
    """Compute `vp_xent.linear_token_stats` from the whole weight, `[V, H]`, and all logits."""
    valid, labels = _labels(target, ignore_index, shift, sequence_dim)
    z = _logits(hidden, weight, bias, valid, logit_scale, softcap, temperature)
    logprobs = z.log_softmax(1)

    def at(ids: Tensor) -> Tensor:
        return _scatter(
            logprobs.gather(1, ids.clamp(min=0)).masked_fill(ids == -1, -torch.inf), valid
        )

    surprise = -logprobs.masked_fill(logprobs.isneginf(), 0)
    best = z.argsort(dim=1, descending=True, stable=True)[:, :top_k]
    is_label = torch.arange(len(weight), device=z.device) == labels[:, None]
    wins = ((z.gather(1, labels[:, None]) > z) | is_label).all(1)
    squares = (2 * logprobs.detach()).logsumexp(1)
    return TokenStats(
        logprob=at(labels[:, None])[..., 0],
        lse=_scatter(z.logsumexp(1), valid),
        entropy=_scatter((logprobs.exp() * surprise).sum(1), valid) if entropy else None,
        candidate_logprobs=None if candidates is None else at(candidates.long()[valid]),
        top_ids=_scatter(best + 1, valid) - 1 if top_k else None,
        top_logprobs=at(best).detach() if top_k else None,
        is_top1=_scatter(wins, valid) if is_top1 else None,
        mean_logit=_scatter(z.detach().mean(1), valid) if mean_logit else None,
        log_sum_sq_prob=_scatter(squares, valid) if log_sum_sq_prob else None,
    )


def linear_token_loss(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    function: Callable[..., Tensor],
    *tensors: Tensor,
    normalizer: float | Tensor | None = None,
    sequence_dim: int = -1,
    ignore_index: int = -100,
    shift: bool = False,
    **options: Any,
) -> tuple[Tensor, TokenStats]:
    """Compute `vp_xent.linear_token_loss`. The `options` are those of `linear_token_stats`."""
    options |= {"sequence_dim": sequence_dim, "ignore_index": ignore_index, "shift": shift}
    stats = linear_token_stats(hidden, weight, target, **options)
    valid, labels = _labels(target, ignore_index, shift, sequence_dim)
    fields = {name: each[valid] for name, each in stats._asdict().items() if each is not None}
    others = [
        x.to(valid.device).expand(valid.shape + x.shape[valid.dim() :])[valid] for x in tensors
    ]

    def one_token(own: dict[str, Any], *others: Tensor) -> Tensor:
        return function(TokenStats._make(map(own.get, TokenStats._fields)), *others)

    total = fields["logprob"][:0].sum()  # Without a valid token, the gradients are zeros.
    if len(labels):
        with torch.autocast(hidden.device.type, enabled=False):
            total = torch.vmap(one_token)(fields, *others).to(total.dtype).sum()
    divisor = float(len(labels) if normalizer is None else normalizer)
    detached: list[Any] = [None if each is None else each.detach() for each in stats]
    return total * (1 / divisor if divisor else 0), TokenStats(*detached)


def linear_distillation_loss(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    teacher: Teacher,
    *,
    beta: float = 0.0,
    temperature: float = 1.0,
    hard_weight: float = 0.0,
    entropy: bool = False,
    vocab_size: int | None = None,
    bias: Tensor | None = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    sequence_dim: int = -1,
    reduction: str = "mean",
    ignore_index: int = -100,
    shift: bool = False,
    normalizer: float | Tensor | None = None,
    token_weight: Tensor | None = None,
) -> DistillationLoss:
    """Compute `vp_xent.linear_distillation_loss` from both whole weights, and all logits."""
    if vocab_size is None and len(weight) != len(teacher.weight):
        raise ValueError("the heads have different numbers of rows: pass vocab_size")
    valid, labels = _labels(target, ignore_index, shift, sequence_dim)

    def logits_of(head: Teacher) -> Tensor:
        bias = None if head.bias is None else head.bias[:vocab_size]
        operands = head.hidden, head.weight[:vocab_size], bias
        return _logits(*operands, valid, head.logit_scale, head.softcap, 1.0)

    z = logits_of(Teacher(hidden, weight, bias, logit_scale, softcap))
    log_s = (z / temperature).log_softmax(1)
    log_t = (logits_of(teacher).detach() / (teacher.temperature or temperature)).log_softmax(1)
    log_t = log_t.to(z.dtype)
    if 0 < beta < 1:
        masked = log_s.isneginf() & log_t.isneginf()  # There logaddexp's gradient would be NaN.
        of_s = log_s.masked_fill(masked, 0) + math.log1p(-beta)
        log_m = torch.logaddexp(log_t + math.log(beta), of_s)
        divergence = beta * _kl(log_t, log_m) + (1 - beta) * _kl(log_s, log_m)
    else:
        divergence = _kl(log_s, log_t) if beta else _kl(log_t, log_s)

    cross_entropy = -z.log_softmax(1).gather(1, labels[:, None])[:, 0]
    terms = (1 - hard_weight, divergence), (hard_weight, cross_entropy)
    per_token = _token_weights(token_weight, valid, shift, sequence_dim).to(z.dtype)
    losses = per_token * sum(part * term for part, term in terms if part)
    return DistillationLoss(
        loss=_reduce(losses, valid, reduction, normalizer, per_token.abs().sum()),
        divergence=_scatter(divergence.detach(), valid),
        cross_entropy=_scatter(cross_entropy.detach(), valid) if hard_weight else None,
        entropy=_scatter(-_kl(log_s.detach(), z.new_zeros(())), valid) if entropy else None,
    )


def _kl(log_p: Tensor, log_q: Tensor) -> Tensor:
    """Return each row's sum of p * log(p / q), to which a class with p = 0 adds nothing."""
    log_ratio = torch.where(log_p.isneginf(), 0, log_p - log_q)
    return (log_p.exp() * log_ratio).sum(1)


def _token_weights(given: Tensor | None, valid: Tensor, shift: bool, dim: int) -> Tensor:
    return valid[valid] if given is None else (given.roll(-1, dim) if shift else given)[valid]


def _reduce(
    losses: Tensor, valid: Tensor, reduction: str, normalizer: float | Tensor | None, count: Tensor
) -> Tensor:
    """Reduce the valid tokens' losses. A mean divides by `normalizer`, or else by `count`."""
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', got {reduction!r}")
    if normalizer is not None and reduction != "mean":
        raise ValueError(f"normalizer needs reduction='mean', got reduction={reduction!r}")
    if reduction != "mean":
        return losses.sum() if reduction == "sum" else _scatter(losses, valid)
    divisor = float(count if normalizer is None else normalizer)
    return losses.sum() * (1 / divisor if divisor else 0)


def _labels(target: Tensor, ignore_index: int, shift: bool, dim: int) -> tuple[Tensor, Tensor]:
    """Return the mask of valid tokens, shaped like `target`, and their labels, [num_valid]."""
    target = target.long()
    if shift and target.numel():
        target = target.roll(-1, dim)
        target.select(dim, -1).fill_(ignore_index)
    return target != ignore_index, target[target != ignore_index]


def _logits(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    valid: Tensor,
    logit_scale: float,
    softcap: float | None,
    temperature: float | Tensor,
) -> Tensor:
    acc_dtype = torch.promote_types(hidden.dtype, torch.float32)
    with torch.autocast(hidden.device.type, enabled=False):
        z = hidden[valid].to(acc_dtype) @ weight.to(acc_dtype).T
    z = logit_scale * (z if bias is None else z + bias.to(acc_dtype))
    if softcap is not None:
        z = softcap * torch.tanh(z / softcap)
    if isinstance(temperature, Tensor):
        temperature = temperature.to(z).expand(valid.shape)[valid][:, None]
    return z / temperature


def _scatter(values: Tensor, valid: Tensor) -> Tensor:
    """Scatter the valid tokens' values, [num_valid, ...], to their positions among zeros."""
    placed = values.new_zeros(valid.numel(), *values.shape[1:])
    placed[valid.flatten()] = values
    return placed.view(valid.shape + values.shape[1:])
