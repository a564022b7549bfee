"""The fused loss inside a Megatron-core language model."""

from functools import partial
from typing import Any, TypeVar

import torch
from megatron.core.models.common.language_module.language_module import LanguageModule
from megatron.core.tensor_parallel import ColumnParallelLinear
from torch import Tensor, nn

from vp_xent import VocabShard, collectives, linear_cross_entropy
from vp_xent.integrations import _deferral, _patching
from vp_xent.integrations._logits import Logits
from vp_xent.integrations._patching import is_decorated, shadowed

__all__ = ["patch", "unpatch"]

Model = TypeVar("Model", bound=nn.Module)

_DEFERRED = (
    "defer_embedding_wgrad_compute must be False: it keeps the gradient of the logits, which the "
    "fused loss never has"
)


def patch(model: Model, **options: Any) -> Model:
    """Make this one model's training forward compute its loss without logits, and return it.

    That is a forward in training mode, with gradients on and with `labels`. Evaluation and
    generation are unchanged, as is a pipeline stage without the output layer. Where that layer or
    what follows it is not understood, the stock path runs, and a warning says why.

    Args:
        model: a `GPTModel` or another `LanguageModule`, or a wrapper of one.
        options: `z_loss`, `label_smoothing`, `memory_budget`, `host_sync` and `backend`, as in
            `linear_cross_entropy`; and `vocab_size`, to leave the padding rows from there on out
            of the softmax, where Megatron counts them. The stock path cannot apply `vocab_size` or
            the first two, and so then raises.
    """
    inner = _language_module(model)
    if inner.config.defer_embedding_wgrad_compute:
        raise ValueError(_DEFERRED)
    if isinstance(real := options.get("vocab_size"), int) and real > inner.vocab_size:
        raise ValueError(f"vocab_size must be at most the model's {inner.vocab_size}, got {real}")
    _patching.install(inner, _run, options, (*_patching.OPTIONS, "vocab_size"))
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
    if not model.post_process:
        return stock(*args, **kwargs)
    loss = partial(_loss, model.compute_language_model_loss)

    def forward(*args: Any, **kwargs: Any) -> Any:
        with shadowed(model, "compute_language_model_loss", loss):
            return stock(*args, **kwargs)

    return _deferral.run(patch, model, _understand, forward, args, kwargs)


def _loss(stock: Any, labels: Tensor, logits: Tensor, *others: Any, **named: Any) -> Any:
    """Labels and losses are `[b, s]`, and logits `[s, b, v]`."""
    if isinstance(logits, Logits):
        if logits.promise.is_open() and _are_unset(*others, *named.values()):
            return logits.promise.loss(labels.T, reduction="none", sequence_dim=0).T.contiguous()
        logits = logits.promise.real("its loss")
    return stock(labels, logits, *others, **named)


def _are_unset(*arguments: Any) -> bool:
    """Releases add arguments that are off by default, like `output_dtype` and `return_argmax`."""
    return all([each is None or each is False for each in arguments])


def _understand(model: Any) -> "_OutputLayer | str":
    layer, kind = model.output_layer, type(model.output_layer)
    if model.config.defer_embedding_wgrad_compute:
        raise ValueError(_DEFERRED)
    loss = "compute_language_model_loss"
    if loss in model.__dict__ or getattr(type(model), loss) is not getattr(LanguageModule, loss):
        return f"its {loss} is not Megatron's own"
    if not _is_stock(getattr(model, "vocab_parallel_cross_entropy", None)):
        return "its vocab_parallel_cross_entropy is not Megatron's own"
    if model.config.batch_invariant_mode:
        return "it is in batch_invariant_mode, and the fused loss's bits depend on the batch"
    for method in "forward", "_forward_impl":
        inherited = getattr(kind, method, None) is getattr(ColumnParallelLinear, method)
        if method in layer.__dict__ or not inherited:
            return f"its output layer, a {kind.__name__}, is not a plain ColumnParallelLinear"
    if layer._forward_hooks or layer._backward_hooks or layer._backward_pre_hooks:
        return "its output layer has hooks, which may want the logits"
    if layer.explicit_expert_comm or layer.disable_grad_reduce:
        return "its output layer leaves its collectives to others"
    if getattr(layer, "gtp_remat_size", 1) > 1:
        return "the weight of its output layer is gathered for each use"
    return _OutputLayer(model)


def _is_stock(cross_entropy: Any) -> bool:
    """Whether it is the plain loss. From Megatron 0.20 on a model holds one, which may be any."""
    if isinstance(cross_entropy, partial):  # as Transformer Engine's is
        plain = not cross_entropy.args and list(cross_entropy.keywords) == ["cuda_graph_capturable"]
        return plain and _is_stock(cross_entropy.func)
    if is_decorated(cross_entropy):
        return False
    return cross_entropy is None or cross_entropy.__module__.startswith("megatron.core.")


class _OutputLayer:
    """A `Head`."""

    name = "output_layer"
    by_token = False  # its hidden states may be a slice of the sequence, and its classes a shard
    repeatable = False

    def __init__(self, model: Any) -> None:
        self.owner, self.module = model, model.output_layer

    def split(
        self,
        input_: Tensor,
        weight: Any = None,
        runtime_gather_output: bool | None = None,
        *others: Any,
        **named: Any,
    ) -> tuple[Tensor | None, dict[str, Any]]:
        layer, used = self.module, self.module.weight if weight is None else weight
        gathers = layer.gather_output if runtime_gather_output is None else runtime_gather_output
        served = (
            type(used) in (nn.Parameter, Tensor)
            and not hasattr(used, "__fsdp_param__")
            and not (gathers and collectives.size(layer.tp_group) > 1)
            and not (layer.skip_bias_add and layer.bias is not None)
            and _are_unset(*others, *named.values())
        )
        given = {"weight": weight, "runtime_gather_output": runtime_gather_output}
        return input_ if served else None, given

    def shape(self, hidden: Tensor) -> tuple[int, ...]:
        layer = self.module
        slices = collectives.size(layer.tp_group) if layer.sequence_parallel else 1
        return slices * len(hidden), *hidden.shape[1:-1], layer.output_size_per_partition

    def result(self, logits: Logits) -> tuple[Logits, None]:
        return logits, None

    def logits(self, hidden: Tensor, given: dict[str, Any]) -> Tensor:
        logits: Tensor = self.module(hidden, **given)[0]
        return logits

    def loss(
        self, hidden: Tensor, given: dict[str, Any], target: Tensor, options: dict[str, Any]
    ) -> Tensor:
        """Inside the layer's hooks, one of which waits for the parameters' all-gather."""
        with shadowed(self.module, "forward", partial(self._fused, target, **options)):
            loss: Tensor = self.module(hidden, weight=given["weight"])
        return loss

    def _fused(
        self, target: Tensor, hidden: Tensor, weight: Any, vocab_size: int = 0, **options: Any
    ) -> Tensor:
        layer = self.module
        weight = layer.weight if weight is None else weight
        if layer.gradient_accumulation_fusion and weight.requires_grad:
            if weight.main_grad.dtype == torch.float32:
                options["weight_grad_buffer"] = weight.main_grad
            weight = _IntoMainGrad.apply(weight)

        ranks, rows = collectives.size(layer.tp_group), layer.output_size_per_partition
        bounds = range(0, (ranks + 1) * rows, rows)
        group = layer.tp_group if ranks > 1 else None
        shard = VocabShard._from_bounds(bounds, vocab_size or ranks * rows, group)
        mode = "sequence" if layer.sequence_parallel else "replicated"
        return linear_cross_entropy(
            hidden, weight, target, bias=layer.bias, shard=shard, hidden_mode=mode, **options
        )


class _IntoMainGrad(torch.autograd.Function):
    """Megatron's fused accumulation. Its DDP hook must still run, so autograd gets a dummy."""

    @staticmethod
    def forward(ctx: Any, weight: Any) -> Tensor:
        ctx.weight, ctx.main_grad = weight, weight.main_grad
        ctx.set_materialize_grads(False)
        view: Tensor = weight.view_as(weight)
        return view

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Tensor | None:
        weight = ctx.weight
        if gradient is not None:  # else the loss has added it, in float32
            ctx.main_grad.add_(gradient)
        if not hasattr(weight, "grad_added_to_main_grad"):
            return None
        weight.grad_added_to_main_grad = True
        summed = getattr(weight, "zero_out_wgrad", False)  # with the tied embedding's gradient
        return torch.zeros_like(weight) if summed else torch.empty_like(weight)
