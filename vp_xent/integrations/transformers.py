"""Patch a Hugging Face model to use the fused loss: find its head and the head's operands."""

import sys
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from vp_xent import VocabShard, linear_cross_entropy
from vp_xent.distributed.dtensor import is_dtensor
from vp_xent.integrations import _deferral, _patching
from vp_xent.integrations._logits import autograd_mode
from vp_xent.integrations._patching import Model, redirected, undirected
from vp_xent.lora import (
    count_hooks,
    has_global_hooks,
    is_lora,
    operands,
    why_not_linear,
    why_unfusable,
)

__all__ = ["patch", "unpatch"]


def patch(model: Model, **options: Any) -> Model:
    """Make this one model compute its loss without logits, and return the model.

    That applies to every forward with `labels`. The output's `logits` are then computed only if
    they are used, and raise where that is impossible. Where the head or what follows it is not
    understood, the stock path runs, and a warning says why. A second call keeps the options that it
    does not name.

    Args:
        model: a `PreTrainedModel`, or a wrapper of one, such as PEFT's or DDP.
        options: `z_loss`, `label_smoothing`, `memory_budget`, `host_sync` and `backend`, as in
            `linear_cross_entropy`. The first two apply only with gradients on. The stock path
            cannot apply them, and so then raises. With `strict=True`, a forward with labels raises
            wherever it would warn.
    """
    inner, run = _pretrained(model), partial(_deferral.run, _find_head)
    _patching.install(inner, run, options, _patching.OPTIONS, _backbone(inner))
    return model


def unpatch(model: Model) -> Model:
    """Undo `patch`, if it was applied, and return `model`."""
    _patching.remove(_pretrained(model))
    return model


def _pretrained(model: object) -> nn.Module:
    """Return the outermost module that knows its head. A wrapper only passes the question on."""
    for module in model.modules() if isinstance(model, nn.Module) else ():
        if hasattr(type(module), "get_output_embeddings"):
            return module
    raise TypeError(f"model must be or wrap a PreTrainedModel, got {type(model).__name__}")


def _find_head(model: Any) -> _deferral.HeadSlot | str:
    """Return the head, or why it is not fused. PEFT or FSDP may wrap it after the patch."""
    module = undirected(model.get_output_embeddings())
    if not (path := _path(model, module)):
        return "get_output_embeddings() names no module of it"
    fsdp = sys.modules.get("torch.distributed.fsdp")
    units = () if fsdp is None else fsdp.FSDPModule
    if any([isinstance(owner, units) for owner, _ in path[1:]]):
        return "its head is inside a part that FSDP frees before the loss"
    inner, peft = module, sys.modules.get("peft.utils.other")
    if peft is not None and type(module) is peft.ModulesToSaveWrapper:
        saved, active = module.modules_to_save, module.active_adapters
        off = module.disable_adapters or not active or any([name not in saved for name in active])
        inner = module.original_module if off else saved[active[0]]
    if is_lora(inner) and (reason := why_unfusable(inner)):
        return reason

    # A plain layer need not run at all. Nor need one whose wrappers only provide its weight, which
    # are FSDP with its two hooks, Transformers' tensor parallelism, and `device_map`.
    is_known = (is_lora(inner) or not why_not_linear(inner)) and not has_global_hooks()
    for each in module, inner:
        is_known &= count_hooks(each) <= 2 * isinstance(each, units)
        is_known &= not _is_replaced(each) or (
            isinstance(each, nn.Linear) and _is_split_by_classes(each)
        )
    if is_known and not any([count_hooks(owner) > 0 for owner, _ in path[1:]]):
        return _deferral.HeadSlot(*path[-1], module, partial(_defer_known_head, module, inner))
    if torch.compiler.is_compiling():
        return "its head has hooks or is not a plain nn.Linear, and torch.compile is tracing it"
    if isinstance(module, units) or isinstance(inner, units):
        return "its head is an FSDP unit of its own, and has other hooks or wrappers too"
    return _deferral.HeadSlot(*path[-1], module, partial(_defer_inner_linear, module, inner))


def _backbone(model: Any) -> list[nn.Module]:
    """Return the module with the most parameters beside the head. Any forward must call it."""
    head = model.get_output_embeddings()
    while others := [each for each in model.children() if each is not head]:
        model = max(others, key=lambda each: len(list(each.parameters())))
        if not _path(model, head):
            return [model]
    return []


def _defer_known_head(module: nn.Module, inner: Any, defer: Any, *args: Any, **kwargs: Any) -> Any:
    """Defer a call of the head. If `module` is a wrapper, `inner` does its arithmetic."""
    if len(args) != 1 or kwargs or not isinstance(args[0], Tensor) or is_dtensor(args[0]):
        return None
    hidden, linear = args[0], inner.base_layer if is_lora(inner) else inner
    if any([_is_managed(each) for each in module.modules()]):
        weight = linear._parameters.get("weight")  # FSDP1 flattens it.
        rows = weight.shape[0] if weight is not None and weight.dim() == 2 else linear.out_features
        shape = *hidden.shape[:-1], rows
        return defer(hidden, shape, partial(_loss_in_hooks, module, inner), module)
    hidden, weight, bias = _operands(inner, hidden)
    hidden, shape = hidden.to(weight.device), (*hidden.shape[:-1], weight.shape[0])
    parameters = [weight] if bias is None else [weight, bias]
    return defer(hidden, shape, _loss_of_call, parameters)


def _defer_inner_linear(
    module: nn.Module, inner: Any, defer: Any, *args: Any, **kwargs: Any
) -> Any:
    """Call any other head, with its hooks, and defer only the `F.linear` that makes the logits."""
    widths = [each.out_features for each in module.modules() if isinstance(each, nn.Linear)]
    is_freed = any(["_is_fsdp_managed_module" in vars(each) for each in module.modules()])
    mode = autograd_mode()  # It differs inside a checkpoint or an autograd function of the head's.

    def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
        given = [weight] if bias is None else [weight, bias]
        is_dense = all([type(x) in (Tensor, nn.Parameter) for x in (input, *given)])
        is_head = is_dense and weight.dim() == 2 and len(weight) == max(widths, default=None)
        if not is_head or autograd_mode() != mode:
            return F.linear(input, weight, bias)
        # A view keeps the gathered values, though ZeRO-3 then empties the parameter itself.
        copies = is_freed and not torch.is_grad_enabled()
        given = [x.clone() if copies else x.view_as(x) for x in given]
        return defer(input, (*input.shape[:-1], len(weight)), _loss_of_call, given, with_hooks=True)

    def forward(input: Tensor) -> Any:
        return linear(*_operands(inner, input))

    # ZeRO-3 replaces `F.linear` itself, so a layer whose GEMM is known is taken at its `forward`.
    if undirected(vars(inner).get("forward")) is None and (
        is_lora(inner) or not why_not_linear(inner)
    ):
        with redirected(vars(inner), "forward", inner.forward, forward):
            return module(*args, **kwargs)
    if is_lora(inner):
        return None
    with _Intercept(linear):
        return module(*args, **kwargs)


class _Intercept(TorchFunctionMode):
    def __init__(self, linear: Any) -> None:
        self.linear = linear

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self.linear if func is torch._C._nn.linear else func)(*args, **kwargs or {})


def _loss_of_call(call: Any, hidden: Tensor, target: Tensor, **options: Any) -> Tensor:
    weight, *bias = call.parameters
    return _loss(weight, bias[0] if bias else None, hidden, target, **options)


def _loss(weight: Tensor, bias: Any, hidden: Tensor, target: Tensor, **options: Any) -> Tensor:
    return linear_cross_entropy(hidden, weight, target.to(hidden.device), bias=bias, **options)


def _loss_in_hooks(
    module: Any, inner: Any, call: Any, hidden: Tensor, target: Tensor, **options: Any
) -> Any:
    """Call the head with its forward replaced, so that its wrappers provide the weight."""

    def forward(hidden: Tensor) -> Tensor:
        if not (call.has_grad or call.repeatable):  # An evaluation's logits must stay readable.
            states, *parameters = _operands(inner, call.inputs[0].to(hidden))
            call.use_operands(
                [states, *[_whole_copy(each) for each in parameters if each is not None]]
            )
        hidden, weight, bias = _operands(inner, hidden)
        if is_dtensor(weight) and getattr(inner, "_is_hooked", False):
            mesh = weight.device_mesh
            options["shard"] = VocabShard.split(weight.shape[0], mesh.get_group(mesh.ndim - 1))
        return _loss(weight, bias, hidden, target, **options)

    def as_complex(hidden: Tensor) -> Tensor:
        """FSDP's `output_dtype` would round a real loss, and its gradient, to 16 bits."""
        loss = forward(hidden)
        return torch.complex(loss, torch.zeros_like(loss))

    if not any([count_hooks(each) > 0 or _is_aligned(each) for each in (module, inner)]):
        return forward(hidden)
    name = "_old_forward" if _is_aligned(inner) else "forward"
    with redirected(inner.__dict__, name, getattr(inner, name), as_complex):
        return module(hidden).real.clone()


def _whole_copy(parameter: Any) -> Any:
    return parameter.full_tensor() if is_dtensor(parameter) else parameter.clone()


def _operands(layer: Any, hidden: Tensor) -> tuple[Tensor, Any, Tensor | None]:
    return operands(layer, hidden) if is_lora(layer) else (hidden, layer.weight, layer.bias)


def _is_split_by_classes(layer: Any) -> bool:
    """Return whether transformers' tensor parallelism wraps the forward, and shards the rows."""
    forward = undirected(layer.__dict__["forward"])  # A decorator would copy the wrapper's name.
    if getattr(forward, "__name__", "") != "tp_forward" or hasattr(forward, "__wrapped__"):
        return False
    return bool(is_dtensor(layer.weight) and layer.weight.placements[-1].is_shard(0))


def _is_managed(module: nn.Module) -> bool:
    """Return whether a wrapper gathers or loads the module's parameters for each forward."""
    own = module.__dict__
    if "_is_fsdp_managed_module" in own or count_hooks(module) > 0 or _is_replaced(module):
        return True
    return _is_aligned(module) and bool(own["_hf_hook"].offload or own["_modules"])


def _is_replaced(module: nn.Module) -> bool:
    return undirected(module.__dict__.get("forward")) is not None and not _is_aligned(module)


def _is_aligned(module: Any) -> bool:
    """Return whether Accelerate's `device_map` wraps the class's own forward, in `_old_forward`."""
    own = module.__dict__
    if "_hf_hook" not in own or type(own["_hf_hook"]).__name__ != "AlignDevicesHook":
        return False
    return getattr(undirected(own["_old_forward"]), "__func__", None) is type(module).forward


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
