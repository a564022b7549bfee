"""This module replaces the fused linear cross-entropy and JSD of `liger_kernel` 0.8.7."""

from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor, nn

from vp_xent import (
    Teacher,
    TokenStats,
    linear_cross_entropy,
    linear_distillation_loss,
    linear_token_loss,
    linear_token_stats,
    options,
)

__all__ = [
    "CrossEntropyOutput",
    "LigerFusedLinearCrossEntropyFunction",
    "LigerFusedLinearCrossEntropyLoss",
    "LigerFusedLinearJSD",
    "liger_fused_linear_cross_entropy",
]


@dataclass
class CrossEntropyOutput:
    """Holds the loss, and each further result that was asked for. Those have no gradient."""

    loss: Tensor
    z_loss: Tensor | None = None
    token_accuracy: Tensor | None = None
    predicted_tokens: Tensor | None = None


class LigerFusedLinearCrossEntropyLoss(nn.Module):
    """Calls `liger_fused_linear_cross_entropy` with its options, but takes the weight first."""

    def __init__(
        self,
        ce_weight: Tensor | None = None,
        ignore_index: int = -100,
        lse_square_scale: float = 0.0,
        label_smoothing: float = 0.0,
        reduction: str = "mean",
        softcap: float | None = None,
        return_z_loss: bool = False,
        accum_dtype: torch.dtype | None = None,
        use_token_scaling: bool = False,
        return_token_accuracy: bool = False,
        return_predicted_tokens: bool = False,
    ) -> None:
        super().__init__()
        _check_supported(ce_weight, lse_square_scale, reduction, accum_dtype)
        self.ce_weight, self.ignore_index, self.reduction = ce_weight, ignore_index, reduction
        self.lse_square_scale, self.label_smoothing = lse_square_scale, label_smoothing
        self.softcap, self.accum_dtype = softcap, accum_dtype
        self.return_z_loss, self.use_token_scaling = return_z_loss, use_token_scaling
        self.return_token_accuracy = return_token_accuracy
        self.return_predicted_tokens = return_predicted_tokens

    def forward(
        self, lin_weight: Tensor, _input: Tensor, target: Tensor, bias: Tensor | None = None
    ) -> Tensor | CrossEntropyOutput:
        """Return the loss for `lin_weight`, [V, H], `_input`, [N, H], and `target`, [N]."""
        return liger_fused_linear_cross_entropy(
            *(_input, lin_weight, target, bias, self.ce_weight, self.ignore_index),
            *(self.lse_square_scale, self.label_smoothing, self.reduction, self.softcap),
            *(self.return_z_loss, self.accum_dtype, self.use_token_scaling),
            *(self.return_token_accuracy, self.return_predicted_tokens),
        )


class LigerFusedLinearCrossEntropyFunction:
    """Offers the `apply` of Liger's autograd function."""

    @staticmethod
    def apply(*arguments: Any) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
        """Return the four fields of `CrossEntropyOutput`.

        The first 15 arguments are those of `liger_fused_linear_cross_entropy`. Liger's last three
        only choose among its own kernels and chunk sizes.
        """
        if len(arguments) > 18:
            raise TypeError(f"apply takes at most 18 arguments, got {len(arguments)}")
        out = liger_fused_linear_cross_entropy(*arguments[:15])
        out = CrossEntropyOutput(out) if isinstance(out, Tensor) else out
        return out.loss, out.z_loss, out.token_accuracy, out.predicted_tokens


def liger_fused_linear_cross_entropy(
    input: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    ce_weight: Tensor | None = None,
    ignore_index: int = -100,
    lse_square_scale: float = 0.0,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
    softcap: float | None = None,
    return_z_loss: bool = False,
    accum_dtype: torch.dtype | None = None,
    use_token_scaling: bool = False,
    return_token_accuracy: bool = False,
    return_predicted_tokens: bool = False,
    chunk_mem_const: int = 1,
) -> Tensor | CrossEntropyOutput:
    """Return the loss, or a `CrossEntropyOutput` if a `return_` flag is set.

    `use_token_scaling` weights each token's loss by the detached probability of its label.
    `accum_dtype` and `chunk_mem_const` change nothing.
    """
    _check_supported(ce_weight, lse_square_scale, reduction, accum_dtype)
    head: dict[str, Any] = {"bias": bias, "ignore_index": ignore_index, "softcap": softcap}
    of_loss: dict[str, Any] = {"class_weight": ce_weight, "label_smoothing": label_smoothing}
    of_loss |= {"z_loss": lse_square_scale, "reduction": reduction}
    returns_more = return_z_loss or return_token_accuracy or return_predicted_tokens
    if not (returns_more or use_token_scaling):
        return linear_cross_entropy(input, weight, target, **head, **of_loss)

    wanted: dict[str, Any] = {"is_top1": bool(return_token_accuracy)}
    wanted["top_k"] = int(bool(return_predicted_tokens))
    z_weight = options.number("lse_square_scale", lse_square_scale, *options.Z_LOSSES)

    def scaled(stats: TokenStats, values: Tensor) -> Tensor:
        return values * stats.logprob.detach().exp() if use_token_scaling else values

    def token_loss(stats: TokenStats) -> Tensor:
        return scaled(
            stats, z_weight * stats.lse**2 - stats.logprob if z_weight else -stats.logprob
        )

    if ce_weight is not None or label_smoothing:  # The statistics take a GEMM of their own.
        with torch.no_grad():
            stats = linear_token_stats(input, weight, target, **head, **wanted)
        if use_token_scaling:
            of_loss["token_weight"] = stats.logprob.exp()
            if reduction == "mean":  # Liger's divisor leaves out the scaling.
                of_loss["normalizer"] = _mean_divisor(target, ignore_index, ce_weight)
        loss = linear_cross_entropy(input, weight, target, **head, **of_loss)
    elif options.one_of("reduction", reduction, ("mean", "sum", "none")) == "none":
        loss = token_loss(stats := linear_token_stats(input, weight, target, **head, **wanted))
    else:
        normalizer = 1 if reduction == "sum" else None
        loss, stats = linear_token_loss(
            input, weight, target, token_loss, normalizer=normalizer, **head, **wanted
        )
    if not returns_more:
        return loss

    out, count = CrossEntropyOutput(loss), _mean_divisor(target, ignore_index).clamp(min=1)
    if return_z_loss:
        z_loss = scaled(stats, z_weight * stats.lse.detach() ** 2)
        z_loss = z_loss if reduction == "none" else z_loss.sum()
        out.z_loss = (z_loss / count if reduction == "mean" else z_loss).to(input.dtype)
    if return_token_accuracy:
        correct = cast(Tensor, stats.is_top1).float()
        out.token_accuracy = correct if reduction == "none" else correct.sum() / count
    if return_predicted_tokens:
        out.predicted_tokens = cast(Tensor, stats.top_ids)[..., 0]
    return out


class LigerFusedLinearJSD(nn.Module):
    """Returns the mean of the generalised Jensen-Shannon divergence over the scored tokens."""

    def __init__(
        self,
        jsd_beta: float = 0.5,
        ignore_index: int = -100,
        temperature: float = 1.0,
        accum_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        _check_supported(None, 0, "mean", accum_dtype)
        self.jsd_beta, self.ignore_index = jsd_beta, ignore_index
        self.temperature, self.accum_dtype = temperature, accum_dtype

    def forward(
        self,
        student_input: Tensor,
        student_weight: Tensor,
        teacher_input: Tensor,
        teacher_weight: Tensor,
        shift_labels: Tensor | None = None,
    ) -> Tensor:
        """Take [N, H] and [V, H] for each head. The labels, [N], only say which tokens count."""
        if shift_labels is None:
            target = student_input.new_zeros(student_input.shape[:-1], dtype=torch.int64)
        else:
            target = torch.where(shift_labels == self.ignore_index, -100, 0)
        inputs = student_input, student_weight, target, Teacher(teacher_input, teacher_weight)
        return linear_distillation_loss(
            *inputs, beta=self.jsd_beta, temperature=self.temperature
        ).loss


def _mean_divisor(target: Tensor, ignore_index: int, ce_weight: Tensor | None = None) -> Tensor:
    labels = target.long()
    valid = labels != ignore_index
    if not isinstance(ce_weight, Tensor):  # The loss reports anything else but None.
        return valid.sum()
    return (ce_weight.detach().double()[labels.clamp(0, len(ce_weight) - 1)] * valid).sum()


def _check_supported(
    ce_weight: Tensor | None, lse_square_scale: float, reduction: str, accum_dtype: object
) -> None:
    if accum_dtype not in (None, torch.bfloat16, torch.float16, torch.float32):
        raise ValueError(
            f"accum_dtype must be None or a float of at most 32 bits, got {accum_dtype}"
        )
    if ce_weight is not None and lse_square_scale and reduction == "mean":
        raise ValueError(
            "ce_weight with lse_square_scale is not supported for reduction='mean', where "
            "Liger gives the two terms different divisors: use reduction='sum', and divide"
        )
