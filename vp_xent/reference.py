"""The definitions: dense, on one device, and sharing no arithmetic with the rest.

They work in float32, or in float64 for float64 inputs, whether or not autocast is on.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from vp_xent.config import TokenStats

__all__ = ["linear_cross_entropy", "linear_token_stats"]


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
    """What `vp_xent.linear_cross_entropy` computes, from the whole weight and all the logits."""
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', got {reduction!r}")
    if normalizer is not None and reduction != "mean":
        raise ValueError(f"normalizer needs reduction='mean', got reduction={reduction!r}")
    scored, labels = _labels(target, ignore_index, shift, sequence_dim)
    z = _logits(hidden, weight, bias, scored, logit_scale, softcap, temperature)
    if token_weight is not None and shift:
        token_weight = token_weight.roll(-1, sequence_dim)
    per_token = z.new_ones(len(z)) if token_weight is None else token_weight[scored].to(z.dtype)
    per_class = z.new_ones(len(weight)) if class_weight is None else class_weight.to(z.dtype)

    alike = {"ignore_index": ignore_index, "label_smoothing": label_smoothing}
    losses = F.cross_entropy(z, labels, per_class, reduction="none", **alike)  # type: ignore[arg-type]
    if z_loss:
        losses = losses + z_loss * z.logsumexp(1).square()
    losses = per_token * losses
    if reduction != "mean":
        return losses.sum() if reduction == "sum" else _placed(losses, scored)
    if normalizer is None:
        normalizer = (per_token.abs() * per_class[labels]).sum()
    return losses.sum() * (1 / float(normalizer) if normalizer else 0)


def linear_token_stats(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    *,
    entropy: bool = False,
    top_k: int = 0,
    candidates: Tensor | None = None,
    bias: Tensor | None = None,
    sequence_dim: int = -1,
    ignore_index: int = -100,
    shift: bool = False,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    temperature: float | Tensor = 1.0,
) -> TokenStats:
    """What `vp_xent.linear_token_stats` computes, from the whole weight and all the logits."""
    scored, labels = _labels(target, ignore_index, shift, sequence_dim)
    z = _logits(hidden, weight, bias, scored, logit_scale, softcap, temperature)
    logprobs = z.log_softmax(1)

    def at(ids: Tensor) -> Tensor:
        return _placed(logprobs.gather(1, ids.long()), scored)

    surprise = -logprobs.masked_fill(logprobs.isneginf(), 0)
    best = z.argsort(dim=1, descending=True, stable=True)[:, :top_k]
    return TokenStats(
        logprob=at(labels[:, None])[..., 0],
        lse=_placed(z.logsumexp(1), scored),
        entropy=_placed((logprobs.exp() * surprise).sum(1), scored) if entropy else None,
        candidate_logprobs=None if candidates is None else at(candidates.long()[scored]),
        top_ids=_placed(best + 1, scored) - 1 if top_k else None,
        top_logprobs=at(best).detach() if top_k else None,
    )


def _labels(target: Tensor, ignore_index: int, shift: bool, dim: int) -> tuple[Tensor, Tensor]:
    """Which tokens are scored, and their labels."""
    target = target.long()
    if shift and target.numel():
        target = target.roll(-1, dim)
        target.select(dim, -1).fill_(ignore_index)
    return target != ignore_index, target[target != ignore_index]


def _logits(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    scored: Tensor,
    logit_scale: float,
    softcap: float | None,
    temperature: float | Tensor,
) -> Tensor:
    wide = torch.promote_types(hidden.dtype, torch.float32)
    with torch.autocast(hidden.device.type, enabled=False):
        z = hidden[scored].to(wide) @ weight.to(wide).T
    z = logit_scale * (z if bias is None else z + bias.to(wide))
    if softcap is not None:
        z = softcap * torch.tanh(z / softcap)
    if isinstance(temperature, Tensor):
        temperature = temperature.to(z).expand(scored.shape)[scored][:, None]
    return z / temperature


def _placed(values: Tensor, scored: Tensor) -> Tensor:
    """The scored tokens' values in their places, and zeros in the others."""
    placed = values.new_zeros(scored.numel(), *values.shape[1:])
    placed[scored.flatten()] = values
    return placed.view(scored.shape + values.shape[1:])
