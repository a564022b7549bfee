"""This module replaces `unsloth_zoo.fused_losses`."""

from typing import Any

import torch
from torch import Tensor, nn

from vp_xent import cross_entropy, linear_cross_entropy, lora, options, validation
from vp_xent.compat._common import like_tokens, scale_of

__all__ = ["compute_fused_ce_loss", "unsloth_fused_ce_loss"]


def unsloth_fused_ce_loss(
    trainer: object,
    hidden_states: Tensor,
    lm_head_weight: Tensor,
    lm_head_bias: Tensor | None,
    labels: Tensor,
    mask: Tensor | None = None,
    n_items: float | Tensor | None = None,
    scaling: float | Tensor | torch.amp.GradScaler | None = None,
    target_gb: float | None = None,
    torch_compile: bool = True,
    overwrite: bool = False,
    shift_labels: bool = True,
    lm_head_module: nn.Module | None = None,
    **kwargs: Any,
) -> Tensor:
    """Return the unscaled mean loss. `trainer`, `torch_compile` and `overwrite` change nothing.

    Args:
        hidden_states: `[..., H]`, for an `lm_head_weight` of `[V, H]` and `labels` of `[...]`.
        mask: shaped like `labels`. A 0 ignores that label.
        n_items: the divisor, in place of the number of valid tokens.
        scaling: multiplies the gradients, once: a `grad_output` that is above 1, or equals
            `scaling`, holds the scale already. A `GradScaler` is left to its own `scale(loss)`.
        target_gb: the memory budget, in GiB.
        lm_head_module: the head. Unless it is a plain `nn.Linear`, it takes the place of the weight
            and the bias: a LoRA is fused, and any other head computes its own logits.
        kwargs: `logit_scale_multiply`, `logit_scale_divide` and `logit_softcapping`, applied in
            that order, where 0 and `None` mean off; `ignore_index`; `label_smoothing`.
    """
    budget = None if target_gb is None else 2**30 * options.number("target_gb", target_gb, 0, 1e9)
    head = _operands(hidden_states, lm_head_weight, lm_head_bias, lm_head_module)
    loss = _loss(*head, labels, mask, n_items, shift_labels, budget, **kwargs)
    if scaling is None or hasattr(scaling, "get_scale"):
        return loss
    scaled: Tensor = _ScaleGradient.apply(loss, scale_of("scaling", scaling, loss))
    return scaled


def compute_fused_ce_loss(
    hidden_states: Tensor,
    lm_head_weight: Tensor,
    lm_head_bias: Tensor | None,
    labels: Tensor,
    n_items: float | Tensor | None = None,
    scaling: float | Tensor | None = None,
    shift_labels: bool = True,
    **kwargs: Any,
) -> tuple[Tensor, tuple[Tensor]]:
    """Return `(loss * scaling, (loss.detach(),))`. The arguments are `unsloth_fused_ce_loss`'s."""
    head = _operands(hidden_states, lm_head_weight, lm_head_bias, None)
    loss = _loss(*head, labels, None, n_items, shift_labels, None, **kwargs)
    return loss if scaling is None else loss * scale_of("scaling", scaling, loss), (loss.detach(),)


def _operands(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, module: Any
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Return the head's hidden states, weight and bias; or its logits and no weight."""
    validation.require_tensor("hidden_states", hidden, validation.FLOATS)
    if module is not None and not isinstance(module, nn.Module):
        raise TypeError(f"lm_head_module must be a module or None, got {type(module).__name__}")
    # Under quantization-aware training, Unsloth passes operands that are fake-quantized already.
    prepared = isinstance(module, nn.Linear) and hasattr(module, "weight_fake_quantizer")
    if module is None or prepared or type(module).forward is nn.Linear.forward:
        validation.require_tensor("lm_head_weight", weight, validation.FLOATS)
        return hidden.to(weight), weight, bias
    if isinstance(weight, Tensor) and weight.dtype in validation.FLOATS and not weight.is_meta:
        hidden = hidden.to(weight.device, weight.dtype)
    if lora.is_lora(module) and not lora.is_intercepted(module) and not lora.why_unfusable(module):
        return lora.operands(module, hidden)
    return module(hidden), None, None


def _loss(
    hidden: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    labels: Tensor,
    mask: Tensor | None,
    n_items: float | Tensor | None,
    shift: bool,
    budget: float | None,
    /,
    *,
    logit_scale_multiply: float | None = None,
    logit_scale_divide: float | None = None,
    logit_softcapping: float | None = None,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    n_chunks: int | None = None,  # This is ignored, since the memory budget decides it.
    **unsupported: Any,
) -> Tensor:
    if names := [name for name, value in unsupported.items() if value is not None]:
        raise TypeError(f"{', '.join(names)} is not supported: see vp_xent.linear_cross_entropy")
    validation.require_tensor("labels", labels, validation.INTEGERS)
    # Unsloth moves everything to the head, which in a model split by layers may be on another GPU.
    labels = labels.to(hidden.device)
    if mask is not None:
        validation.require_constant("mask", mask, mask, labels.shape, "like labels")
        ignored = options.integer("ignore_index", ignore_index)
        labels = labels.long().masked_fill(mask.to(hidden.device) == 0, ignored)
    if isinstance(n_items, Tensor) and n_items.numel():  # DataParallel passes copies of it
        n_items = n_items.flatten()[0].to(hidden.device)
    multiply = options.factor("logit_scale_multiply", logit_scale_multiply or 1)
    divide = options.factor("logit_scale_divide", logit_scale_divide or 1)
    labels = labels if shift else like_tokens(labels, hidden)
    shared: dict[str, Any] = {
        "shift": shift,
        "normalizer": n_items,
        "ignore_index": ignore_index,
        "label_smoothing": label_smoothing,
        "logit_scale": multiply / divide,
        "softcap": logit_softcapping or None,
    }
    if weight is None:
        return cross_entropy(hidden, labels, **shared)
    return linear_cross_entropy(hidden, weight, labels, bias=bias, memory_budget=budget, **shared)


class _ScaleGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: Tensor, scale: Tensor) -> Tensor:
        ctx.save_for_backward(scale)
        return loss.clone()  # a view could not be changed in place, as in `loss /= steps`

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        (scale,) = ctx.saved_tensors
        already_scaled = (grad_output.abs() > 1) | (grad_output == scale)
        return torch.where(already_scaled, grad_output, grad_output * scale), None
