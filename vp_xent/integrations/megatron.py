"""Patch a Megatron-core language model to use the fused loss."""

from functools import partial
from typing import Any

import torch
from megatron.core.models.common.language_module.language_module import LanguageModule
from megatron.core.tensor_parallel import ColumnParallelLinear
from torch import Tensor, nn

from vp_xent import VocabShard, linear_cross_entropy
from vp_xent.distributed import collectives
from vp_xent.integrations import _deferral, _patching
from vp_xent.integrations._logits import TracedLogits
from vp_xent.integrations._patching import Model, redirected, undirected
from vp_xent.lora import has_global_hooks

__all__ = ["patch", "unpatch"]

_LOSS = "compute_language_model_loss"


def patch(model: Model, **options: Any) -> Model:
    """Make this one model compute its loss without logits, and return the model.

    It works as `integrations.transformers.patch` does, and takes its options. A pipeline stage
    without the output layer is unchanged.

    Args:
        model: a `GPTModel` or another `LanguageModule`, or a wrapper of one.
        options: also `vocab_size`, which leaves the padding rows from there on out of the softmax,
            under `no_grad` too. A step that would take the stock path then raises.
    """
    inner = _language_module(model)
    if inner.config.defer_embedding_wgrad_compute:
        raise ValueError("defer_embedding_wgrad_compute must be False: it keeps whole dlogits")
    if isinstance(real := options.get("vocab_size"), int) and real > inner.vocab_size:
        raise ValueError(f"vocab_size must be at most the model's {inner.vocab_size}, got {real}")
    if getattr(inner, "post_process", False):
        watched = inner.decoder, inner.output_layer
        _patching.install(inner, _run, options, (*_patching.OPTIONS, "vocab_size"), watched)
    return model


def unpatch(model: Model) -> Model:
    """Undo `patch`, if it was applied, and return `model`."""
    _patching.remove(_language_module(model))
    return model


def _language_module(model: object) -> Any:
    for module in model.modules() if isinstance(model, nn.Module) else ():
        if isinstance(module, LanguageModule):
            return module
    raise TypeError(f"model must be or wrap a Megatron LanguageModule, got {type(model).__name__}")


def _run(patch: _patching.Patch, model: Any, stock: Any, args: Any, kwargs: Any) -> Any:
    own = model.compute_language_model_loss
    loss = partial(_loss, patch, model.output_layer, getattr(own, "_original", own))
    with redirected(model.__dict__, _LOSS, own, loss):
        return _deferral.run(_find_head, patch, model, stock, args, kwargs)


def _loss(
    patch: Any, layer: Any, stock: Any, labels: Tensor, logits: Tensor, *others: Any, **named: Any
) -> Any:
    """Return the losses, `[b, s]`, for `labels`, `[b, s]`, and `logits`, `[s, b, v]`."""
    if isinstance(logits, TracedLogits):
        call = logits.state.call
        if call.can_fuse() and _are_unset(*others, *named.values()):
            return call.loss(logits, labels.T, reduction="none", sequence_dim=0).T.contiguous()
        logits = logits.state.attached("its loss")
    if (
        "vocab_size" in patch.options and not torch.is_grad_enabled()
    ):  # Mask the stock path's padding.
        first = (
            0 if logits.shape[-1] == layer.output_size else layer.tp_group.rank() * logits.shape[-1]
        )
        logits[..., max(patch.options["vocab_size"] - first, 0) :] = torch.finfo(logits.dtype).min
    return stock(labels, logits, *others, **named)


def _are_unset(*arguments: Any) -> bool:
    """Releases add arguments that are off by default, like `output_dtype` and `return_argmax`."""
    return all([each is None or each is False for each in arguments])


def _find_head(model: Any) -> _deferral.HeadSlot | str:
    kind = type(layer := undirected(model.output_layer))
    inherited = getattr(type(model), _LOSS) is getattr(LanguageModule, _LOSS)
    if undirected(model.__dict__.get(_LOSS)) is not None or not inherited:
        return f"its {_LOSS} is not Megatron's own"
    if not _is_stock(getattr(model, "vocab_parallel_cross_entropy", None)):
        return "its vocab_parallel_cross_entropy is not Megatron's own"
    if model.config.batch_invariant_mode:
        return "it is in batch_invariant_mode, and the fused loss's bits depend on the batch"
    for method in "forward", "_forward_impl":
        inherited = getattr(kind, method, None) is getattr(ColumnParallelLinear, method)
        if undirected(layer.__dict__.get(method)) is not None or not inherited:
            return f"its output layer, a {kind.__name__}, is not a plain ColumnParallelLinear"
    if (
        layer._forward_hooks
        or layer._backward_hooks
        or layer._backward_pre_hooks
        or has_global_hooks()
    ):
        return "its output layer has hooks, which may want the logits"
    if layer.explicit_expert_comm or layer.disable_grad_reduce:
        return "its output layer leaves its collectives to others"
    if model.config.defer_embedding_wgrad_compute:
        return "defer_embedding_wgrad_compute has been turned on"
    if getattr(layer, "gtp_remat_size", 1) > 1:
        return "the weight of its output layer is gathered for each use"
    return _deferral.HeadSlot(model, "output_layer", layer, partial(_call, layer))


def _is_stock(cross_entropy: Any) -> bool:
    """Return whether it is the plain loss. From Megatron 0.20 on, a model may hold any."""
    if isinstance(cross_entropy, partial):  # Transformer Engine's has this form.
        plain = not cross_entropy.args and list(cross_entropy.keywords) == ["cuda_graph_capturable"]
        return plain and _is_stock(cross_entropy.func)
    if hasattr(cross_entropy, "__wrapped__"):  # A decorator copies the module's name.
        return False
    return cross_entropy is None or cross_entropy.__module__.startswith("megatron.core.")


def _call(layer: Any, defer: Any, input_: Tensor, weight: Any = None, *rest: Any, **kw: Any) -> Any:
    """Defer a call of the output layer. Its input may be a slice of the sequence."""
    used, ranks = layer.weight if weight is None else weight, collectives.size(layer.tp_group)
    asked = kw.pop("runtime_gather_output", None)
    gathers = layer.gather_output if asked is None else asked
    plain = type(used) in (nn.Parameter, Tensor) and not hasattr(used, "__fsdp_param__")
    if (gathers and ranks > 1) or (layer.skip_bias_add and layer.bias is not None):
        return None
    if rest or not plain or not _are_unset(*kw.values()):
        return None

    def logits(hidden: Tensor) -> Any:
        return layer(hidden, weight=weight, runtime_gather_output=asked)[0]

    def loss(_: object, hidden: Tensor, target: Tensor, **options: Any) -> Any:
        """Run inside the layer's hooks, one of which waits for the parameters' all-gather."""
        fused = partial(_fused, layer, target, **options)
        with redirected(layer.__dict__, "forward", layer.forward, fused):
            return layer(hidden, weight=weight)

    length = len(input_) * (ranks if layer.sequence_parallel else 1)
    shape = length, *input_.shape[1:-1], layer.output_size_per_partition
    return defer(input_, shape, loss, logits, False), None


def _fused(layer: Any, target: Tensor, hidden: Tensor, weight: Any, **options: Any) -> Tensor:
    """Return the losses, `[s, b]`. `hidden` is `[s, b, h]`, or this rank's slice along s."""
    weight = layer.weight if weight is None else weight
    if layer.gradient_accumulation_fusion and weight.requires_grad and torch.is_grad_enabled():
        if weight.main_grad.dtype == torch.float32:
            options["weight_grad_buffer"] = weight.main_grad
        weight = _IntoMainGrad.apply(weight)
    ranks, rows = collectives.size(layer.tp_group), layer.output_size_per_partition
    bounds, group = range(0, (ranks + 1) * rows, rows), layer.tp_group if ranks > 1 else None
    options["shard"] = VocabShard._from_bounds(bounds, options.pop("vocab_size", bounds[-1]), group)
    options["hidden_mode"] = "sequence" if layer.sequence_parallel else "replicated"
    return linear_cross_entropy(hidden, weight, target, bias=layer.bias, **options)


class _IntoMainGrad(torch.autograd.Function):
    """Accumulates as Megatron does. Its DDP hook must still run, so autograd gets a dummy."""

    @staticmethod
    def forward(ctx: Any, weight: Any) -> Tensor:
        ctx.weight, ctx.main_grad = weight, weight.main_grad
        ctx.set_materialize_grads(False)
        view: Tensor = weight.view_as(weight)
        return view

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Tensor | None:
        weight = ctx.weight
        if gradient is not None:  # Otherwise the loss has added it, in float32.
            ctx.main_grad.add_(gradient)
        if not hasattr(weight, "grad_added_to_main_grad"):
            return None
        weight.grad_added_to_main_grad = True
        summed = getattr(weight, "zero_out_wgrad", False)  # The tied embedding's gradient is added.
        return torch.zeros_like(weight) if summed else torch.empty_like(weight)
