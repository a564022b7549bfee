"""Keep the gradient right where other code stands between a head's logits and the fused loss.

A hook on the logits, or an autograd function that they pass through, may only mark a moment in
backward, as DeepSpeed's do. Or it may read or change the gradient. That shows only when it runs. So
the fused loss sends a `LazyGradient` back along the path of the logits, and also computes the
operands' gradients as usual. The lazy gradient stays lazy through the head. If it reaches an
operand's *gate* unread, the gate lets the fused gradient through. Otherwise the head is
differentiated for whatever has arrived, and the gate drops the fused gradient.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

# These reach a tensor's memory without going through the dispatcher.
EXPORTS = {
    *("tolist", "numpy", "__array__", "data_ptr", "__dlpack__"),
    *("__deepcopy__", "__reduce_ex__", "share_memory_"),
}


class LazyGradient(Tensor):
    """Stands for a gradient of logits, and computes it for the first operation that reads it."""

    value: Callable[[], Tensor]
    was_read: bool
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def like(logits: Tensor, compute: Callable[[], Any]) -> Tensor:
        kind: dict[str, Any] = {"dtype": logits.dtype, "device": logits.device}
        gradient = Tensor._make_wrapper_subclass(LazyGradient, logits.shape, **kind)
        in_this_mode = torch.enable_grad() if torch.is_grad_enabled() else torch.no_grad()
        gradient.value, gradient.was_read = cache(in_this_mode(compute)), False
        return gradient

    def read(self) -> Tensor:
        self.was_read = True
        return self.value()

    def __getattribute__(self, name: str) -> Any:
        return getattr(self.read(), name) if name in EXPORTS else super().__getattribute__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        Tensor.__setattr__(self.read() if name == "data" else self, name, value)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        with torch.overrides.enable_reentrant_dispatch():  # To compute a value takes autograd.
            args, kwargs = tree_map_only(LazyGradient, LazyGradient.read, (args, kwargs or {}))
        return op(*args, **kwargs)


def is_unread(gradient: Tensor | None) -> bool:
    return isinstance(gradient, LazyGradient) and not gradient.was_read


class Route:
    is_diverted = False  # The fused loss has also sent its gradient along the path of the logits.


class Gate(torch.autograd.Function):
    """Returns two aliases of an operand: one for the fused loss, and one for the logits."""

    @staticmethod
    def forward(ctx: Any, operand: Tensor, route: Route) -> tuple[Tensor, Tensor]:
        ctx.set_materialize_grads(False)
        ctx.route = route
        return operand.detach(), operand.detach()

    @staticmethod
    def backward(ctx: Any, fused: Tensor | None, other: Tensor | None) -> Any:
        if is_unread(other):
            return fused, None
        if fused is None or ctx.route.is_diverted:
            return None if other is None else materialized(other), None
        return fused if other is None else fused + other, None


def materialized(gradient: Tensor) -> Tensor:
    return gradient.read() if isinstance(gradient, LazyGradient) else gradient


def lazy_backward(
    differentiate: Callable[..., Sequence[Any]], inputs: Sequence[Tensor], gradient: Tensor
) -> Sequence[Any]:
    """Return `differentiate(inputs, gradient)` for a recorded operation, lazily if it can be."""
    if not is_unread(gradient):
        return differentiate(inputs, materialized(gradient))
    gradients = cache(lambda: differentiate(inputs, materialized(gradient)))
    return [
        LazyGradient.like(x, partial(lambda i: gradients()[i], i)) if x.requires_grad else None
        for i, x in enumerate(inputs)
    ]
