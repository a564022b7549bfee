"""The definition of the loss: dense, on one device, and sharing no arithmetic with the rest."""

import torch
import torch.nn.functional as F
from torch import Tensor

__all__ = ["linear_cross_entropy"]


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    *,
    reduction: str = "mean",
    ignore_index: int = -100,
) -> Tensor:
    """What `vp_xent.linear_cross_entropy` computes, from the whole weight and all the logits.

    Works in float32, or in float64 for float64 inputs, whether or not autocast is on.
    """
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', got {reduction!r}")
    wide = torch.promote_types(hidden.dtype, torch.float32)
    target = target.long()
    scored = target != ignore_index
    with torch.autocast(hidden.device.type, enabled=False):
        logits = hidden[scored].to(wide) @ weight.to(wide).T
        losses = F.cross_entropy(
            logits, target[scored], ignore_index=ignore_index, reduction="none"
        )
    if reduction == "none":
        return losses.new_zeros(target.shape).masked_scatter(scored, losses)
    return losses.sum() / (max(len(losses), 1) if reduction == "mean" else 1)
