"""This module replaces the fused loss of `liger_kernel.transformers`, as of release 0.8.5."""

import torch
from torch import Tensor, nn

from vp_xent import linear_cross_entropy

__all__ = ["LigerFusedLinearCrossEntropyLoss"]

# This maps each unsupported flag to the field of `TokenStats` from which a caller can compute it.
_UNSUPPORTED = {
    "return_z_loss": "lse",
    "use_token_scaling": "logprob",
    "return_token_accuracy": "top_ids",
    "return_predicted_tokens": "top_ids",
}


class LigerFusedLinearCrossEntropyLoss(nn.Module):
    """Calls `linear_cross_entropy`, but takes the weight first. An unsupported option raises."""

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
        self.ce_weight, self.ignore_index, self.reduction = ce_weight, ignore_index, reduction
        self.lse_square_scale, self.label_smoothing = lse_square_scale, label_smoothing
        self.softcap, self.accum_dtype = softcap, accum_dtype
        self.return_z_loss, self.use_token_scaling = return_z_loss, use_token_scaling
        self.return_token_accuracy = return_token_accuracy
        self.return_predicted_tokens = return_predicted_tokens
        self._check_supported()

    def forward(
        self, lin_weight: Tensor, _input: Tensor, target: Tensor, bias: Tensor | None = None
    ) -> Tensor:
        """Return the loss for `lin_weight`, [V, H], `_input`, [N, H], and `target`, [N]."""
        self._check_supported()  # The attributes may have changed since `__init__`.
        return linear_cross_entropy(
            _input,
            lin_weight,
            target,
            bias=bias,
            class_weight=self.ce_weight,
            ignore_index=self.ignore_index,
            z_loss=self.lse_square_scale,
            label_smoothing=self.label_smoothing,
            reduction=self.reduction,
            softcap=self.softcap,
        )

    def _check_supported(self) -> None:
        for flag, field in _UNSUPPORTED.items():
            if getattr(self, flag):
                raise ValueError(
                    f"{flag}=True is not supported: compute it from {field} of linear_token_stats"
                )
        if self.accum_dtype not in (None, torch.bfloat16, torch.float16, torch.float32):
            raise ValueError(
                f"accum_dtype must be None or a float of at most 32 bits, got {self.accum_dtype}"
            )
        if self.ce_weight is not None and self.lse_square_scale and self.reduction == "mean":
            raise ValueError(
                "ce_weight with lse_square_scale is not supported for reduction='mean', where "
                "Liger gives the two terms different divisors: use reduction='sum', and divide"
            )
