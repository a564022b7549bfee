"""The heads of Hugging Face models that are understood, and each one's operands for the loss."""

import sys
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vp_xent import VocabShard, linear_cross_entropy
from vp_xent.checks import FLOATS
from vp_xent.dtensors import is_dtensor
from vp_xent.integrations._logits import Logits
from vp_xent.integrations._patching import is_decorated, shadowed

_ALIGNMENT = 64  # of the hidden size, for the tuned kernels
_REPLACED = "the forward of its head has been replaced"


def understand(model: Any) -> "LinearHead | str":
    """Asked at each forward, since PEFT or FSDP may wrap the head after the patch."""
    module = model.get_output_embeddings()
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
    for each in module, inner:
        if _hooks(each) > 2 * _is_fsdp_unit(each):
            return "its head has hooks, which may want the logits"
    lora = _is(inner, "peft.tuners.lora.layer", "Linear")
    flaw = _flaw_of_lora(inner) if lora else _flaw_of_linear(inner)
    return flaw or LinearHead(*path[-1], module, inner, lora, _is_plain(module))


class LinearHead:
    """A `Head`. `inner` does the arithmetic of `module`, if that is a wrapper."""

    by_token = True

    def __init__(
        self, owner: nn.Module, name: str, module: Any, inner: Any, lora: bool, repeatable: bool
    ) -> None:
        self.owner, self.name, self.module, self.repeatable = owner, name, module, repeatable
        self._inner, self._lora = inner, lora
        linear = inner.base_layer if lora else inner
        # Not `linear.weight`: a parametrized one must be computed only once.
        weight: Any = dict(linear.named_parameters(recurse=False)).get("weight")
        whole = weight is not None and weight.dim() == 2
        self._classes: int = weight.shape[0] if whole else linear.out_features

    def split(self, *args: Any, **kwargs: Any) -> tuple[Tensor | None, dict[str, Any]]:
        plain = len(args) == 1 and not kwargs and isinstance(args[0], Tensor)
        return args[0] if plain and not is_dtensor(args[0]) else None, {}

    def shape(self, hidden: Tensor) -> tuple[int, ...]:
        return *hidden.shape[:-1], self._classes

    def result(self, logits: Logits) -> Logits:
        return logits

    def logits(self, hidden: Tensor, given: dict[str, Any]) -> Tensor:
        logits: Tensor = self.module(hidden)
        return logits

    def loss(
        self, hidden: Tensor, given: dict[str, Any], target: Tensor, options: dict[str, Any]
    ) -> Tensor:
        module, inner = self.module, self._inner
        if not any([_hooks(each) > 0 or _is_aligned(each) for each in (module, inner)]):
            return self._fused(hidden, target, options)

        def forward(hidden: Tensor) -> Tensor:
            # FSDP's `output_dtype` would round a real loss, and its gradient, to 16 bits.
            loss = self._fused(hidden, target, options)
            return torch.complex(loss, torch.zeros_like(loss))

        with shadowed(inner, "_old_forward" if _is_aligned(inner) else "forward", forward):
            loss: Tensor = module(hidden).real.clone()
        return loss

    def _fused(self, hidden: Tensor, target: Tensor, options: dict[str, Any]) -> Tensor:
        inner, shard = self._inner, None
        if self._lora:
            hidden, weight, bias = _with_adapters(inner, hidden)
        else:
            weight, bias = inner.weight, inner.bias
        if is_dtensor(weight) and getattr(inner, "_is_hooked", False):
            mesh = weight.device_mesh  # type: ignore[attr-defined]
            shard = VocabShard.split(weight.shape[0], mesh.get_group(mesh.ndim - 1))
        target = target.to(hidden.device)
        return linear_cross_entropy(hidden, weight, target, bias=bias, shard=shard, **options)


def _with_adapters(layer: Any, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
    """LoRA is more columns of both operands: [h, s A(h)] against [W, B]."""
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
        if _hooks(part) > 0 or "forward" in part.__dict__:
            return "a part of the LoRA on its head is sharded, offloaded or hooked by itself"
        if flaw := _flaw_of_linear(part):
            return flaw
    return ""


def _flaw_of_linear(layer: Any) -> str:
    if type(layer).forward is not nn.Linear.forward:
        return f"its head is a {type(layer).__module__}.{type(layer).__name__}, not an nn.Linear"
    for each in layer.parameters():
        dense = type(each) in (nn.Parameter, Tensor) or is_dtensor(each)
        if not dense or each.dtype not in FLOATS:
            return "the weight of its head is quantized, or a tensor subclass"
    if not _is_replaced(layer):
        return ""
    if not _is_tensor_parallel(layer.forward):
        return _REPLACED
    by_rows = is_dtensor(layer.weight) and layer.weight.placements[-1].is_shard(0)
    return "" if by_rows else "tensor parallelism does not split its head by classes"


def _is_plain(module: nn.Module) -> bool:
    """Whether it is one product, with parameters that no wrapper gathers or moves for a forward."""
    own = module.__dict__
    managed = "forward" in own or "_is_fsdp_managed_module" in own or _hooks(module) > 0
    return not managed and len(list(module.children())) == 0


def _is_replaced(module: nn.Module) -> bool:
    """Whether something runs in the place of its class's forward."""
    return "forward" in module.__dict__ and not _is_aligned(module)


def _is_tensor_parallel(forward: Any) -> bool:
    """Whether `forward` is the wrapper that transformers installs."""
    return getattr(forward, "__name__", "") == "tp_forward" and not is_decorated(forward)


def _is_aligned(module: Any) -> bool:
    """Whether Accelerate's `device_map` wraps the class's own forward, in `_old_forward`."""
    own = module.__dict__
    if "_hf_hook" not in own or type(own["_hf_hook"]).__name__ != "AlignDevicesHook":
        return False
    return getattr(own["_old_forward"], "__func__", None) is type(module).forward


def _is_fsdp_unit(module: nn.Module) -> bool:
    """FSDP2 gives such a module two hooks."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return fsdp is not None and isinstance(module, fsdp.FSDPModule)


def _is(module: nn.Module, where: str, name: str) -> bool:
    """Whether it is of that class, which is not imported for the question, and has its forward."""
    if (found := sys.modules.get(where)) is None:
        return False
    kind = getattr(found, name)
    return isinstance(module, kind) and type(module).forward is kind.forward


def _hooks(module: nn.Module) -> int:
    before = len(module._forward_pre_hooks) + len(module._backward_pre_hooks)
    return before + len(module._forward_hooks) + len(module._backward_hooks)


def _path(model: nn.Module, wanted: object) -> list[tuple[nn.Module, str]]:
    """Each module on the way down, and the name of the next. A head is seldom far down."""
    level: list[tuple[nn.Module, list[tuple[nn.Module, str]]]] = [(model, [])]
    while level:
        deeper = []
        for owner, path in level:
            for name, child in owner.named_children():
                if child is wanted:
                    return [*path, (owner, name)]
                deeper.append((child, [*path, (owner, name)]))
        level = deeper
    return []
