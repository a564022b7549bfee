"""Express a PEFT LoRA layer as one GEMM's operands, so that the fused loss trains its adapters.

    hidden @ W.T + s * A(hidden) @ B.T  =  [hidden, s * A(hidden)] @ [W, B].T

PEFT is never imported here: if one of its layers exists, it is loaded already.
"""

import sys
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules import module as base

from vp_xent.config import ROW_ALIGNMENT
from vp_xent.distributed.dtensor import is_dtensor
from vp_xent.validation import FLOATS


def is_lora(layer: object) -> bool:
    """Return whether `layer` is PEFT's LoRA `Linear`, with that class's `forward`."""
    if (peft := sys.modules.get("peft.tuners.lora.layer")) is None:
        return False
    return isinstance(layer, peft.Linear) and type(layer).forward is peft.Linear.forward


def why_unfusable(layer: Any) -> str:
    """Return why `operands` would differ from the LoRA layer's `forward`, or "" if they agree.

    Hooks on `layer` itself are left to the caller, who may compute the loss inside them.
    """
    if layer.disable_adapters and layer.merged:
        return "the adapter on its head is merged and disabled"
    names = _active_adapters(layer)
    for name in names:
        if name in layer.lora_variant:
            return f"its head has a variant of LoRA, {type(layer.lora_variant[name]).__name__}"
    for part in layer.base_layer, *[layer.lora_B[name] for name in names]:
        if reason := why_not_linear(part):
            return reason
        if is_intercepted(part):
            return "a part of the LoRA on its head is sharded, offloaded or hooked by itself"
    return ""


def why_not_linear(layer: nn.Module) -> str:
    """Return why `layer` is no `nn.Linear` with dense floating-point parameters, or "" if it is."""
    if (kind := type(layer)).forward is not nn.Linear.forward:
        return f"its head is a {kind.__module__}.{kind.__name__}, not an nn.Linear"
    for parameter in layer._parameters.values():
        dense = type(parameter) in (nn.Parameter, Tensor) or is_dtensor(parameter)
        if parameter is not None and (not dense or parameter.dtype not in FLOATS):
            return "the weight of its head is quantized, or a tensor subclass"
    return ""


def operands(layer: Any, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return the hidden states, weight and bias whose `F.linear` equals `layer(hidden)`.

    They are `[..., H + r]`, `[V, H + r]` and `[V]`, where r is the sum of the active adapters'
    ranks, padded with zeros for the tuned kernels. With an active adapter the weight is a copy.
    """
    states, weights, bias = [hidden], [layer.base_layer.weight], layer.base_layer.bias
    adapter_input = hidden
    for name in _active_adapters(layer):
        down, up, scale = layer.lora_A[name], layer.lora_B[name], layer.scaling[name]
        adapter_input = layer._cast_input_dtype(adapter_input, down.weight.dtype)
        states.append((scale * down(layer.lora_dropout[name](adapter_input))).to(hidden.dtype))
        weights.append(up.weight.to(weights[0].dtype))
        if up.bias is not None:
            bias = (scale * up.bias + (0 if bias is None else bias)).to(weights[0].dtype)
    if len(states) == 1:
        return hidden, weights[0], bias
    padding = -sum([each.shape[1] for each in weights]) % ROW_ALIGNMENT
    states[-1], weights[-1] = F.pad(states[-1], (0, padding)), F.pad(weights[-1], (0, padding))
    return torch.cat(states, -1), torch.cat(weights, -1), bias


def is_intercepted(module: nn.Module) -> bool:
    """Return whether calling `module` runs a hook, or another `forward` than its class's."""
    return count_hooks(module) > 0 or "forward" in module.__dict__


def count_hooks(module: nn.Module) -> int:
    """Return the number of forward and backward hooks on `module` itself."""
    before = len(module._forward_pre_hooks) + len(module._backward_pre_hooks)
    return before + len(module._forward_hooks) + len(module._backward_hooks)


def has_global_hooks() -> bool:
    """Return whether all modules have hooks, other than PyTorch's own, which only observe."""
    found = [*base._global_forward_pre_hooks.values(), *base._global_forward_hooks.values()]
    found += [*base._global_backward_pre_hooks.values(), *base._global_backward_hooks.values()]
    return not all([str(getattr(each, "__module__", "")).startswith("torch.") for each in found])


def _active_adapters(layer: Any) -> list[str]:
    if layer.disable_adapters or layer.merged:
        return []
    return [name for name in layer.active_adapters if name in layer.lora_A]
