"""This module replaces the cross-entropy of `popxl_addons.ops`, for torch tensors."""

from typing import Any

import torch
from torch import Tensor

import vp_xent
from vp_xent.compat._common import scale_of

__all__ = ["cross_entropy", "cross_entropy_with_grad"]

_NO_LABEL = -(2**63)


def cross_entropy(
    x: Tensor, labels: Tensor, ignore_index: int | None = None, reduction: str = "mean"
) -> Tensor:
    """Return the loss of logits `x`, [..., V], and `labels`, [...]. By default none is ignored."""
    ignored = _NO_LABEL if ignore_index is None else ignore_index
    return vp_xent.cross_entropy(x, labels, ignore_index=ignored, reduction=reduction)


def cross_entropy_with_grad(
    x: Tensor,
    labels: Tensor,
    loss_scaling: float | Tensor = 1,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> tuple[Tensor, Tensor]:
    """Return the unscaled loss, and `loss_scaling` times its gradient, [..., V], both detached."""
    with torch.inference_mode(False), torch.enable_grad():
        x = _detached(x)
        if isinstance(x, Tensor) and x.is_floating_point():
            x.requires_grad_()
        loss = cross_entropy(x, _detached(labels), ignore_index, reduction)
        grad_output = scale_of("loss_scaling", loss_scaling, loss).expand_as(loss)
        return loss.detach(), torch.autograd.grad(loss, x, grad_output)[0]


def _detached(value: Any) -> Any:
    """Detach a tensor, or copy it if it comes from inference mode, since autograd must save it."""
    if not isinstance(value, Tensor):
        return value
    return value.clone() if value.is_inference() else value.detach()
