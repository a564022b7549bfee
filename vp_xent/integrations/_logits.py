"""Logits that have not been computed, and what a model may do to them without changing that."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from vp_xent.integrations._seal import Seal
from vp_xent.options import FACTORS

# Whatever reads a `Logits` without asking it finds this. It requires a gradient, or else
# torch.compile would take a custom autograd function of it for an ordinary one.
_NAN = torch.tensor(torch.nan, device="cpu", requires_grad=True)

# What is asked of any tensor, by a model or by PyTorch itself, and tells nothing of its values.
_METADATA = {
    *("shape", "size", "dim", "ndim", "numel", "__len__", "names", "__hash__"),
    *("dtype", "device", "get_device", "layout", "element_size"),
    *("stride", "storage_offset", "untyped_storage", "_base", "_is_view", "_is_zerotensor"),
    *("requires_grad", "grad", "grad_dtype", "grad_fn", "retains_grad", "output_nr", "_version"),
}


class Source(Protocol):
    """The call of a head that has been put off."""

    by_token: bool  # whether the logits' tokens are laid out as those of the hidden states
    real: list[Tensor]  # what each `Logits` stands for, by its number; empty until computed
    running: bool  # whether the model's forward is still under way
    seal: Seal | None  # if the head can be called after that

    def note(self, parent: int, step: Callable[[Tensor], Tensor]) -> int: ...
    def compute(self, use: str) -> None: ...
    def parameters(self) -> list[Tensor]: ...
    def loss(self, hidden: Tensor, target: Tensor, options: dict[str, Any]) -> Tensor: ...


class Form(NamedTuple):
    """`scale * u`, or with a cap `cap * tanh(scale * u)`."""

    scale: float = 1.0
    cap: float | None = None

    def times(self, factor: float) -> "Form":
        if self.cap is None:
            return Form(self.scale * factor)
        return Form(self.scale, self.cap * factor)

    def options(self) -> dict[str, Any]:
        if self.cap is None:
            return {"logit_scale": self.scale}
        return {"logit_scale": self.scale * self.cap, "softcap": self.cap}

    def is_served(self) -> bool:
        return all([FACTORS[0] <= each <= FACTORS[1] for each in self.options().values()])


@dataclass  # torch 2.11 cannot trace a named tuple that is a tensor's attribute
class Promise:
    """`form` of the head's result for `hidden`, whose tokens follow each slice and reshape."""

    source: Source
    number: int
    hidden: Tensor
    form: Form
    shape: Sequence[int]
    dtype: torch.dtype

    def loss(self, target: Tensor, **options: Any) -> Tensor:
        return self.source.loss(self.hidden, target, self.form.options() | options)

    def real(self, use: str) -> Tensor:
        """The tensor itself, since the model needs it for `use`."""
        self.source.compute(use)
        return self.source.real[self.number]

    def is_open(self) -> bool:
        """Whether the fused loss can still take the place of these logits."""
        return self.source.running and len(self.source.real) == 0

    def can_wait(self) -> bool:
        """Whether they are not computed, and could be after the forward has returned."""
        return not torch.compiler.is_compiling() and self.is_open() and self.source.seal is not None


class Logits(Tensor):
    """A `Promise` as a tensor: of the right shape, but with one element of memory."""

    promise: Promise
    element: Tensor  # kept, so that at a graph break the gradient's stand-in is one element too

    @staticmethod
    def of(promise: Promise) -> "Logits":
        element = (promise.hidden.new_ones(()) * _NAN).to(promise.dtype)
        if not torch.compiler.is_compiling():
            element = _DeadEnd.apply(element, promise.hidden, *promise.source.parameters())
        logits = element.expand(promise.shape).as_subclass(Logits)
        logits.promise, logits.element = promise, element
        return logits

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Logits(shape={tuple(self.promise.shape)}, computed on first use)"

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """Note the operation if a rule serves it, and else run it on real logits."""
        name, kwargs = _name(function), kwargs or {}
        retained = name == "grad" and len(args[0].promise.source.real) > 0
        if (name in _METADATA or name.startswith("is_")) and not retained:
            return Tensor.__torch_function__(function, (Tensor,), args, kwargs)

        others, first = args[1:], args[0] if args else None
        if isinstance(first, Logits) and first.promise.is_open() and torch.is_grad_enabled():
            promise = first.promise
            if name == "cross_entropy":
                if (loss := _cross_entropy(promise, *others, **kwargs)) is not None:
                    return loss
            elif name in _RULES and (after := _RULES[name](promise, *others, **kwargs)) is not None:
                number = promise.source.note(
                    promise.number, lambda z: function(z, *others, **kwargs)
                )
                return Logits.of(replace(after, number=number))
        use = f"`{name.strip('_')}`"
        return function(*_reals(args, use), **{key: _reals(kwargs[key], use) for key in kwargs})


class _DeadEnd(torch.autograd.Function):
    """Refuses a gradient that has come by a way that `__torch_function__` does not see.

    It takes what the logits depend on, so that a backward for only some inputs cannot prune it.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(element: Tensor, *_: Tensor) -> Tensor:
        return element.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[None, ...]:
        if gradient is not None:
            raise RuntimeError(
                "vp_xent cannot pass a gradient through logits that a patched model has not "
                "computed, as under vmap or TorchScript. Use `logits.clone()` there, or unpatch it"
            )
        return (None,) * len(ctx.needs_input_grad)


def _name(function: Any) -> str:
    if function is F.cross_entropy:
        return "cross_entropy"
    if function is torch.autograd.grad:  # not the attribute of that name
        return "autograd.grad"
    return str((function.__self__ if function.__name__ == "__get__" else function).__name__)


def _reals(value: Any, use: str) -> Any:
    if type(value) in (list, tuple):
        return type(value)([_reals(each, use) for each in value])
    return value.promise.real(use) if isinstance(value, Logits) else value


# The rules. Each takes an operation's arguments, and returns None for those it does not serve.


def _cross_entropy(
    promise: Promise,
    target: Any,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor | None:
    classes_last = promise.source.by_token and len(promise.shape) == 2
    if not classes_last or size_average is not None or reduce is not None:
        return None
    if not isinstance(target, Tensor) or target.is_floating_point():
        return None
    options = {"class_weight": weight, "label_smoothing": label_smoothing}
    return promise.loss(target, reduction=reduction, ignore_index=ignore_index, **options)


def _times(promise: Promise, factor: Any = None, *others: Any, **named: Any) -> Promise | None:
    if others or named or not isinstance(factor, (int, float)):
        return None
    form = promise.form.times(factor)
    return replace(promise, form=form) if form.is_served() else None


def _over(promise: Promise, divisor: Any = None, *others: Any, **named: Any) -> Promise | None:
    usable = isinstance(divisor, (int, float)) and divisor > 0
    return _times(promise, 1 / divisor, *others, **named) if usable else None


def _tanh(promise: Promise, **named: Any) -> Promise | None:
    form = promise.form
    return None if named or form.cap is not None else replace(promise, form=Form(form.scale, 1.0))


def _to(promise: Promise, *args: Any, **named: Any) -> Promise | None:
    """A rounding to fewer bits is left out."""
    if any([isinstance(each, Logits) for each in args]):
        return None
    moved = promise.hidden.new_empty(0, dtype=promise.dtype).to(*args, **named)
    stays = moved.is_floating_point() and moved.device == promise.hidden.device
    return replace(promise, dtype=moved.dtype) if stays else None


def _reshape(promise: Promise, *sizes: Any, **named: Any) -> Promise | None:
    shape, hidden = sizes[0] if len(sizes) == 1 else sizes, promise.hidden
    if named or not promise.source.by_token or not isinstance(shape, (tuple, list)) or not shape:
        return None
    *tokens, last = hidden.new_empty(()).expand(promise.shape).reshape(shape).shape
    if last != promise.shape[-1]:
        return None
    return _with_tokens(promise, hidden.reshape(*tokens, hidden.shape[-1]))


def _index(promise: Promise, index: Any) -> Promise | None:
    """Served if it leaves the classes alone."""
    parts, taken = index if isinstance(index, tuple) else (index,), 0
    for part in parts:
        if isinstance(part, Tensor):
            taken += part.dim() if part.dtype in (torch.bool, torch.uint8) else 1
        elif type(part) in (int, slice):
            taken += 1
        elif part is not Ellipsis:
            return None
    reaches_classes = taken == len(promise.shape) or any([each is Ellipsis for each in parts[:-1]])
    if not promise.source.by_token or (reaches_classes and not _is_whole(parts[-1])):
        return None
    return _with_tokens(promise, promise.hidden[index])


def _is_whole(part: Any) -> bool:
    return isinstance(part, slice) and part.start is part.stop is part.step is None


def _with_tokens(promise: Promise, hidden: Tensor) -> Promise:
    return replace(promise, hidden=hidden, shape=(*hidden.shape[:-1], promise.shape[-1]))


# torch.compile passes an operator's function, where eager mode passes a method.
_RULES: dict[str, Callable[..., Promise | None]] = {
    **dict.fromkeys(["mul", "__mul__", "__rmul__"], _times),
    **dict.fromkeys(["div", "truediv", "__truediv__"], _over),
    **dict.fromkeys(["view", "reshape"], _reshape),
    "getitem": _index,
    "__getitem__": _index,
    "tanh": _tanh,
    "to": _to,
    "float": lambda promise, **named: replace(promise, dtype=torch.float32),
    "contiguous": lambda promise, **named: promise,
}
