"""The fused loss inside a Hugging Face model: the heads that it understands, and their operands."""

import sys
from functools import partial
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vp_xent import VocabShard, linear_cross_entropy
from vp_xent.distributed.dtensor import is_dtensor
from vp_xent.integrations import _deferral, _patching
from vp_xent.integrations._patching import redirected, undirected
from vp_xent.validation import FLOATS

__all__ = ["patch", "unpatch"]

Model = TypeVar("Model", bound=nn.Module)

_ALIGNMENT = 64  # The tuned kernels need a hidden size that is a multiple of this.
_REPLACED = "the forward of its head has been replaced"


def patch(model: Model, **options: Any) -> Model:
    """Make this one model compute its loss without logits, and return the model.

    That applies to a forward with `labels` and with gradients on. The output's `logits` are then
    computed only if they are used, and raise where that is impossible. Where the head or what
    follows it is not understood, the stock path runs, and a warning says why. A second call keeps
    the options that it does not name.

    Args:
        model: a `PreTrainedModel`, or a wrapper of one, such as PEFT's or DDP.
        options: `z_loss`, `label_smoothing`, `memory_budget`, `host_sync` and `backend`, as in
            `linear_cross_entropy`. The stock path cannot apply the first two, and so then raises.
            With `strict=True`, a forward with labels raises wherever it would warn.
    """
    inner = _pretrained(model)
    _patching.install(inner, _run, options, _patching.OPTIONS, _backbone(inner))
    return model


def unpatch(model: Model) -> Model:
    """Undo `patch`, if it was applied, and return `model`."""
    _patching.remove(_pretrained(model))
    return model


def _run(patch: _patching.Patch, model: nn.Module, *call: Any) -> Any:
    return _deferral.run(patch, _find_head(model), *call)


def _pretrained(model: object) -> nn.Module:
    """Return the outermost module that knows its head. A wrapper only passes the question on."""
    for module in model.modules() if isinstance(model, nn.Module) else ():
        if hasattr(type(module), "get_output_embeddings"):
            return module
    raise TypeError(f"model must be or wrap a PreTrainedModel, got {type(model).__name__}")


def _find_head(model: Any) -> _deferral.Head | str:
    """Return the head, or why it is not fused. PEFT or FSDP may wrap it after the patch."""
    module = undirected(model.get_output_embeddings())
    path = _path(model, module)
    if not path:
        return "get_output_embeddings() names no module of it"
    for owner, _ in path[1:]:
        if _hooks(owner) > 0:
            return f"its head is inside a {type(owner).__name__} that has hooks"
    inner = module
    if _is(module, "peft.utils.other", "ModulesToSaveWrapper"):
        if _is_replaced(module):
            return _REPLACED
        saved, active = module.modules_to_save, module.active_adapters
        off = module.disable_adapters or not active or any([name not in saved for name in active])
        inner = module.original_module if off else saved[active[0]]
    fsdp = sys.modules.get("torch.distributed.fsdp")  # It gives each of its units two hooks.
    for each in module, inner:
        if _hooks(each) > 2 * (fsdp is not None and isinstance(each, fsdp.FSDPModule)):
            return "its head has hooks, which may want the logits"
    flaw = _flaw_of_lora(inner) if _is_lora(inner) else _flaw_of_linear(inner)
    return flaw or _deferral.Head(*path[-1], module, partial(_call, module, inner))


def _backbone(model: Any) -> list[nn.Module]:
    """Return the module with the most parameters beside the head. Any forward must call it."""
    head = model.get_output_embeddings()
    while others := [each for each in model.children() if each is not head]:
        model = max(others, key=lambda each: len(list(each.parameters())))
        if not _path(model, head):
            return [model]
    return []


def _call(module: nn.Module, inner: Any, defer: Any, *args: Any, **kwargs: Any) -> Any:
    """Defer a call of the head. If `module` is a wrapper, `inner` does its arithmetic."""
    if len(args) != 1 or kwargs or not isinstance(args[0], Tensor) or is_dtensor(args[0]):
        return None
    hidden, linear = args[0], inner.base_layer if _is_lora(inner) else inner
    if any([_is_managed(each) for each in module.modules()]):
        weight = linear._parameters.get("weight")  # FSDP1 flattens it.
        rows = weight.shape[0] if weight is not None and weight.dim() == 2 else linear.out_features
        shape = *hidden.shape[:-1], rows
        return defer(hidden, shape, partial(_loss_inside_hooks, module, inner), module)
    hidden, weight, bias = _operands(inner, hidden)
    hidden, shape = hidden.to(weight.device), (*hidden.shape[:-1], weight.shape[0])
    operands = [weight] if bias is None else [weight, bias]
    return defer(hidden, shape, partial(_loss, weight, bias), operands)


def _loss(weight: Tensor, bias: Any, hidden: Tensor, target: Tensor, **options: Any) -> Tensor:
    return linear_cross_entropy(hidden, weight, target.to(hidden.device), bias=bias, **options)


def _loss_inside_hooks(
    module: Any, inner: Any, hidden: Tensor, target: Tensor, **options: Any
) -> Any:
    """Call the head with its forward replaced, so that its wrappers provide the weight."""

    def forward(hidden: Tensor) -> Tensor:
        hidden, weight, bias = _operands(inner, hidden)
        if is_dtensor(weight) and getattr(inner, "_is_hooked", False):
            mesh = weight.device_mesh
            options["shard"] = VocabShard.split(weight.shape[0], mesh.get_group(mesh.ndim - 1))
        return _loss(weight, bias, hidden, target, **options)

    def as_complex(hidden: Tensor) -> Tensor:
        """FSDP's `output_dtype` would round a real loss, and its gradient, to 16 bits."""
        loss = forward(hidden)
        return torch.complex(loss, torch.zeros_like(loss))

    if not any([_hooks(each) > 0 or _is_aligned(each) for each in (module, inner)]):
        return forward(hidden)
    name = "_old_forward" if _is_aligned(inner) else "forward"
    with redirected(inner.__dict__, name, getattr(inner, name), as_complex):
        return module(hidden).real.clone()


def _operands(layer: Any, hidden: Tensor) -> tuple[Tensor, Any, Tensor | None]:
    """Return hidden, weight and bias. LoRA adds columns to both: [h, s A(h)] against [W, B]."""
    if not _is_lora(layer):
        return hidden, layer.weight, layer.bias
    states, weights, bias = [hidden], [layer.base_layer.weight], layer.base_layer.bias
    given = hidden
    for name in _adapters(layer):
        down, up, scale = layer.lora_A[name], layer.lora_B[name], layer.scaling[name]
        given = layer._cast_input_dtype(given, down.weight.dtype)
        states.append((scale * down(layer.lora_dropout[name](given))).to(hidden.dtype))
        weights.append(up.weight.to(weights[0].dtype))
        if up.bias is not None:
            bias = (scale * up.bias + (0 if bias is None else bias)).to(weights[0].dtype)
    if len(states) == 1:
        return hidden, weights[0], bias
    padding = -sum([each.shape[1] for each in weights]) % _ALIGNMENT
    states[-1], weights[-1] = F.pad(states[-1], (0, padding)), F.pad(weights[-1], (0, padding))
    return torch.cat(states, -1), torch.cat(weights, -1), bias


def _adapters(layer: Any) -> list[str]:
    if layer.disable_adapters or layer.merged:
        return []
    return [name for name in layer.active_adapters if name in layer.lora_A]


def _flaw_of_lora(layer: Any) -> str:
    if _is_replaced(layer):
        return _REPLACED
    if layer.disable_adapters and layer.merged:
        return "the adapter on its head is merged and disabled"
    names = _adapters(layer)
    for name in names:
        if name in layer.lora_variant:
            return f"its head has a variant of LoRA, {type(layer.lora_variant[name]).__name__}"
    for part in layer.base_layer, *[layer.lora_B[name] for name in names]:
        if _hooks(part) > 0 or _own_forward(part) is not None:
            return "a part of the LoRA on its head is sharded, offloaded or hooked by itself"
        if flaw := _flaw_of_linear(part):
            return flaw
    return ""


def _flaw_of_linear(layer: Any) -> str:
    if type(layer).forward is not nn.Linear.forward:
        return f"its head is a {type(layer).__module__}.{type(layer).__name__}, not an nn.Linear"
    for each in layer._parameters.values():
        dense = type(each) in (nn.Parameter, Tensor) or is_dtensor(each)
        if each is not None and (not dense or each.dtype not in FLOATS):
            return "the weight of its head is quantized, or a tensor subclass"
    if not _is_replaced(layer):
        return ""
    forward = _own_forward(layer)  # A decorator would copy the name of transformers' wrapper.
    if getattr(forward, "__name__", "") != "tp_forward" or hasattr(forward, "__wrapped__"):
        return _REPLACED
    by_rows = is_dtensor(layer.weight) and layer.weight.placements[-1].is_shard(0)
    return "" if by_rows else "tensor parallelism does not split its head by classes"


def _is_managed(module: nn.Module) -> bool:
    """Return whether a wrapper gathers or loads the module's parameters for each forward."""
    own = module.__dict__
    if "_is_fsdp_managed_module" in own or _hooks(module) > 0 or _is_replaced(module):
        return True
    return _is_aligned(module) and bool(own["_hf_hook"].offload or own["_modules"])


def _is_lora(module: nn.Module) -> bool:
    return _is(module, "peft.tuners.lora.layer", "Linear")


def _own_forward(module: nn.Module) -> Any:
    return undirected(module.__dict__.get("forward"))


def _is_replaced(module: nn.Module) -> bool:
    return _own_forward(module) is not None and not _is_aligned(module)


def _is_aligned(module: Any) -> bool:
    """Return whether Accelerate's `device_map` wraps the class's own forward, in `_old_forward`."""
    own = module.__dict__
    if "_hf_hook" not in own or type(own["_hf_hook"]).__name__ != "AlignDevicesHook":
        return False
    return getattr(undirected(own["_old_forward"]), "__func__", None) is type(module).forward


def _is(module: nn.Module, where: str, name: str) -> bool:
    """Return whether `module` is of that class and has its forward, without importing it."""
    if (found := sys.modules.get(where)) is None:
        return False
    kind = getattr(found, name)
    return isinstance(module, kind) and type(module).forward is kind.forward


def _hooks(module: nn.Module) -> int:
    before = len(module._forward_pre_hooks) + len(module._backward_pre_hooks)
    return before + len(module._forward_hooks) + len(module._backward_hooks)


def _path(model: nn.Module, wanted: object) -> list[tuple[nn.Module, str]]:
    """Return each module on the way down to `wanted`, with the name of the next one."""
    queue: list[Any] = [(model, [])]  # The search is breadth first, as a head is seldom far down.
    for owner, path in queue:
        for name, child in owner._modules.items():
            if child is not None:
                if undirected(child) is wanted:
                    return [*path, (owner, name)]
                queue.append((child, [*path, (owner, name)]))
    return []
