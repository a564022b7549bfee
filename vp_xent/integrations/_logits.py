"""Define logits that are computed only when they are used.

During the model's forward, `__torch_function__` folds scales, caps, casts and reshapes into the
fused loss. Afterwards `LazyLogits` are an ordinary autograd tensor: `__torch_dispatch__` supplies
their values, and their backward recomputes the head, as activation checkpointing does.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from vp_xent.options import FACTORS

# This requires a gradient, or torch.compile would inline a custom autograd function of the logits.
_NAN = torch.tensor(torch.nan, device="cpu", requires_grad=True)

_METADATA = {
    *("shape", "size", "dim", "ndim", "numel", "__len__", "names", "__hash__"),
    *("dtype", "device", "get_device", "layout", "element_size"),
    *("stride", "storage_offset", "untyped_storage", "_base", "_is_view", "_is_zerotensor"),
    *("requires_grad", "grad_dtype", "grad_fn", "retains_grad", "output_nr", "_version"),
}
# These reach the memory without going through the dispatcher.
_EXPORTS = "tolist", "numpy", "__array__", "data_ptr", "__dlpack__", "__deepcopy__", "__reduce_ex__"


@dataclass  # torch 2.11 cannot trace a named tuple that is a tensor's attribute.
class LazyState:
    """Describes `scale * head(hidden)`, or with a cap `cap * tanh(scale * head(hidden))`."""

    call: Any  # This is the `HeadCall` that the logits come from.
    index: int  # 0 is the head's own result, and i is the result of the call's i-th operation.
    hidden: Tensor  # Its tokens follow each slice and reshape of the logits.
    shape: Sequence[int]
    dtype: torch.dtype
    scale: float = 1.0
    cap: float | None = None

    def options(self) -> dict[str, Any]:
        if self.cap is None:
            return {"logit_scale": self.scale}
        return {"logit_scale": self.scale * self.cap, "softcap": self.cap}

    def recompute(self, *inputs: Tensor) -> Any:
        return self.call.recompute(self.index, *inputs)

    def attached(self, use: str) -> Any:
        return self.call.compute_attached(use)[self.index]

    def then(self, op: "RecordedOp") -> "LazyState":
        self.call.ops.append(op)
        return replace(self, index=len(self.call.ops))

    def lazy(self, function: Any, *inputs: Tensor, like: Any = None) -> Any:
        """Return `LazyLogits` that autograd takes for the result of `function(*inputs)`."""
        shape, dtype = (self.shape, self.dtype) if like is None else (like.shape, like.dtype)
        logits = LazyLogits.wrap(self, shape, dtype, inputs[0].device)
        return with_backward(logits, lambda ctx, dy: vjp(function, ctx.saved_tensors, dy), *inputs)


class Fingerprint:
    """Notices a write to a head's operands, even one by `.data` or a fused optimizer."""

    versions: object = None  # A compiled graph can neither take nor check them.

    def take(self, inputs: list[Tensor]) -> None:
        if not torch.compiler.is_compiling() and self.versions is None:
            self.versions = [(each.data_ptr(), each._version) for each in inputs]
            self.samples = [_sample(each) for each in inputs]

    def matches(self, inputs: list[Tensor], may_wait: bool) -> bool:
        if torch.compiler.is_compiling() or self.versions is None:
            return True
        if self.versions != [(each.data_ptr(), each._version) for each in inputs]:
            return False
        return not may_wait or all(map(torch.equal, self.samples, map(_sample, inputs)))


def _sample(tensor: Tensor) -> Tensor:
    """Copy the bytes of an element of every row, along a diagonal that wraps around the columns."""
    stride = max(tensor.shape[-1] - 1, 1) if tensor.dim() > 1 else 1
    return torch.slice_copy(tensor.detach().flatten(), step=stride).view(torch.uint8)


class TracedLogits(Tensor):
    """Implements the part of `LazyLogits` that torch.compile can trace. It stores one element."""

    state: LazyState
    element: Tensor  # This keeps the gradient at a graph break down to one element too.

    @staticmethod
    def of(state: LazyState) -> "TracedLogits":
        element = (state.hidden.new_ones(()) * _NAN).to(state.dtype)
        logits = element.expand(state.shape).as_subclass(TracedLogits)
        logits.state, logits.element = state, element
        if not (call := state.call).running:
            logits.become_lazy_after_graph = state, call.fingerprint, call.inputs
        return logits

    def __setattr__(self, name: str, value: Any) -> None:
        """Turn one assignment into a call, since Dynamo replays assignments after its graph."""
        if name == "become_lazy_after_graph":  # The graph itself cannot build `LazyLogits`.
            return self._become_lazy(*value)  # type: ignore[no-any-return]
        return super().__setattr__(name, value)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _become_lazy(self, state: LazyState, fingerprint: Fingerprint, inputs: Any) -> None:
        """This reads no field of `state`, since Dynamo may not have filled them in yet."""
        fingerprint.take(inputs)
        torch.utils.swap_tensors(self, state.lazy(state.recompute, *inputs, like=self))

    def __repr__(self) -> str:  # type: ignore[override]
        return f"LazyLogits(shape={tuple(self.state.shape)}, computed on first use)"

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Record the operation if a rule covers it, and otherwise run it on computed logits."""
        name, kwargs = _name(func), kwargs or {}
        if name in _METADATA or name.startswith("is_"):
            return Tensor.__torch_function__(func, (Tensor,), args, kwargs)
        _watch_gradients(name, args, kwargs)
        logits, others = args[0] if args else None, args[1:]
        if isinstance(logits, TracedLogits) and not logits.state.call.attached:
            state, call = logits.state, logits.state.call
            if name == "grad":
                return None
            if name == "cross_entropy" and call.can_fuse():
                if (loss := _cross_entropy(logits, *others, **kwargs)) is not None:
                    return loss
            elif name in _RULES and (call.can_fuse() or name in ("to", "float")):
                after = _RULES[name](state, *others, **kwargs)
                if after is state:
                    return logits
                if after is not None and torch.is_grad_enabled():
                    after = after.then(op := RecordedOp(state.index, func, others, kwargs))
                    return TracedLogits.of(after) if call.traced else after.lazy(op, logits)
        use = f"`{name.strip('_')}`"
        args, kwargs = tree_map_only(TracedLogits, lambda x: x.state.attached(use), (args, kwargs))
        return func(*args, **kwargs)


class LazyLogits(TracedLogits):
    """Has no storage, so that every way of reading the logits reaches one of these methods."""

    @staticmethod
    def wrap(state: LazyState, shape: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
        logits = Tensor._make_wrapper_subclass(LazyLogits, shape, dtype=dtype, device=device)
        logits.state = state
        return logits

    @classmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = _name(func), kwargs or {}
        if name not in _METADATA:
            # During the forward, the first argument decides. To search the others is slow.
            is_running = args and isinstance(args[0], LazyLogits) and args[0].state.call.running
            calls = [
                each.state.call for each in (args[:1] if is_running else _find((args, kwargs)))
            ]
            if any(call.running or call.attached for call in calls):
                return super().__torch_function__(func, types, args, kwargs)
            _watch_gradients(name, args, kwargs)
            if name in _EXPORTS:
                return func(args[0].detach(), *args[1:], **kwargs)
        return Tensor.__torch_function__(func, (Tensor,), args, kwargs)

    @classmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Keep a cast or a wrapper's copy lazy, and run anything else on the values."""
        logits, kwargs = args[0], kwargs or {}
        if isinstance(logits, LazyLogits):
            state, call = logits.state, logits.state.call
            dtype, device = kwargs.get("dtype", state.dtype), kwargs.get("device", logits.device)
            cast = op is torch.ops.aten._to_copy.default and device.type == logits.device.type
            # DDP and DeepSpeed pass every output through an autograd function of their own.
            copy = op.__name__ in ("clone.default", "detach.default") or (
                op.__name__ == "view.default" and tuple(args[1]) == tuple(state.shape)
            )
            stays_lazy = (cast and dtype.is_floating_point) or (copy and in_autograd_function())
            if stays_lazy and not (call.running or call.attached or call.detached):
                after = _cast(state, dtype).then(RecordedOp(state.index, op, args[1:], kwargs))
                return LazyLogits.wrap(after, state.shape, dtype, device)
        args, kwargs = tree_map_only(
            LazyLogits, lambda x: x.state.call.compute_detached()[x.state.index], (args, kwargs)
        )
        return op(*args, **kwargs)


@dataclass
class RecordedOp:
    """Records one operation on the logits whose index is `parent`."""

    parent: int
    function: Any
    args: Sequence[Any]
    kwargs: dict[str, Any]

    def __call__(self, logits: Tensor) -> Any:
        return self.function(logits, *self.args, **self.kwargs)


def with_backward(result: Tensor, backward: Any, *inputs: Tensor) -> Any:
    """Put `result` in the graph. `backward(ctx, grad_output)` runs if a gradient reaches it."""
    if saved_tensor_hooks() is None:
        return _WithBackward.apply([result], backward, *inputs)
    # A hook like that of `save_on_cpu` would read lazy logits.
    with torch.autograd.graph.saved_tensors_hooks(lambda each: each, lambda each: each):
        return _WithBackward.apply([result], backward, *inputs)


class _WithBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: list[Tensor], function: Any, *inputs: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.function = function
        ctx.save_for_backward(*inputs)
        return result[0]

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor | None) -> tuple[Tensor | None, ...]:
        function = ctx.function
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            ctx.function = None  # It holds the hidden states, and a loss may outlive its step.
        if grad_output is None:
            return (None,) * len(ctx.needs_input_grad)
        return None, None, *function(ctx, grad_output)


def vjp(function: Any, inputs: Sequence[Tensor], grad_output: Tensor) -> list[Tensor | None]:
    """Differentiate through views, so that tied weights and the inputs' hooks count only once."""
    with torch.enable_grad():
        views = [each.view_as(each) for each in inputs]
        output = function(*views)
    wanted, again = [each for each in views if each.requires_grad], torch.is_grad_enabled()
    grads = iter(torch.autograd.grad(output, wanted, grad_output, True, again, allow_unused=True))
    return [next(grads) if each.requires_grad else None for each in views]


def saved_tensor_hooks() -> object:
    """Return the hooks through which autograd saves tensors. A checkpoint has its own."""
    if torch.compiler.is_compiling():
        return None
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


def in_autograd_function() -> bool:
    """Unlike `no_grad`, an autograd function turns off forward-mode gradients too."""
    return not torch.is_grad_enabled() and not torch._C._is_fwd_grad_enabled()


def _name(function: Any) -> str:
    if function is torch.autograd.grad:  # This is not the attribute of that name.
        return "autograd.grad"
    return str((function.__self__ if function.__name__ == "__get__" else function).__name__)


def _find(value: Any) -> list[TracedLogits]:
    return [each for each in tree_leaves(value) if isinstance(each, TracedLogits)]


def _watch_gradients(name: str, args: Any, kwargs: dict[str, Any]) -> None:
    """Tell logits that an operation asks for their gradient. FSDP's hook only marks a moment."""
    if name == "register_hook" and "torch.distributed." in str(getattr(args[1], "__module__", "")):
        return
    if name in ("register_hook", "retain_grad", "autograd.grad", "backward"):
        asked = kwargs.get("inputs") if name == "backward" else args[int(name == "autograd.grad")]
        for logits in _find(asked):
            logits.state.call.watch_gradient()


# Each rule takes an operation's arguments, and returns None for those that it does not cover.


def _cross_entropy(logits: TracedLogits, target: Any, *others: Any, **named: Any) -> Any:
    call, weight = logits.state.call, named.pop("weight", None)
    deprecated = any([named.pop(name, None) is not None for name in ("size_average", "reduce")])
    if others or deprecated or not call.by_token or len(logits.state.shape) != 2:
        return None
    if not isinstance(target, Tensor) or target.is_floating_point():
        return None
    return call.loss(logits, target, class_weight=weight, **named)


def _mul(state: LazyState, factor: Any = None, *others: Any, **named: Any) -> LazyState | None:
    if others or named or not isinstance(factor, (int, float)):
        return None
    scale, cap = state.scale, state.cap
    after = replace(state, cap=cap * factor) if cap else replace(state, scale=scale * factor)
    return after if all([FACTORS[0] <= x <= FACTORS[1] for x in after.options().values()]) else None


def _div(state: LazyState, divisor: Any = None, *others: Any, **named: Any) -> LazyState | None:
    usable = isinstance(divisor, (int, float)) and divisor > 0
    return _mul(state, 1 / divisor, *others, **named) if usable else None


def _to(state: LazyState, *args: Any, **named: Any) -> LazyState | None:
    """Record a cast. The fused loss does not reproduce the rounding of a downcast."""
    if any([isinstance(each, TracedLogits) for each in args]):
        return None
    before = state.hidden.new_empty(0, dtype=state.dtype)
    after = before.to(*args, **named)
    stays = after.is_floating_point() and after.device == before.device and not named.get("copy")
    return _cast(state, after.dtype) if stays else None


def _cast(state: LazyState, dtype: torch.dtype) -> LazyState:
    return state if dtype == state.dtype else replace(state, dtype=dtype)


def _reshape(state: LazyState, *sizes: Any, **named: Any) -> LazyState | None:
    shape, hidden = sizes[0] if len(sizes) == 1 else sizes, state.hidden
    if named or not state.call.by_token or not isinstance(shape, (tuple, list)) or not shape:
        return None
    *tokens, last = shape
    keeps_classes = math.prod(tokens) == math.prod(state.shape[:-1]) or last == state.shape[-1]
    return _with_tokens(state, hidden.reshape(*tokens, hidden.shape[-1])) if keeps_classes else None


def _index(state: LazyState, index: Any) -> LazyState | None:
    """An index can be recorded if it leaves the classes alone."""
    parts, taken = index if isinstance(index, tuple) else (index,), 0
    for part in parts:
        if isinstance(part, Tensor):
            taken += part.dim() if part.dtype in (torch.bool, torch.uint8) else 1
        elif type(part) in (int, slice):
            taken += 1
        elif part is not Ellipsis:
            return None
    last = parts[-1]
    reaches_classes = taken == len(state.shape) or any([each is Ellipsis for each in parts[:-1]])
    keeps_all = isinstance(last, slice) and last.start is last.stop is last.step is None
    if not state.call.by_token or (reaches_classes and not keeps_all):
        return None
    return _with_tokens(state, state.hidden[index])


def _with_tokens(state: LazyState, hidden: Tensor) -> LazyState:
    return replace(state, hidden=hidden, shape=(*hidden.shape[:-1], state.shape[-1]))


# torch.compile passes an operator's function, where eager mode passes a method.
_RULES: dict[str, Callable[..., LazyState | None]] = {
    **dict.fromkeys(["mul", "__mul__", "__rmul__"], _mul),
    **dict.fromkeys(["div", "truediv", "__truediv__"], _div),
    **dict.fromkeys(["view", "reshape"], _reshape),
    "getitem": _index,
    "__getitem__": _index,
    "tanh": lambda state, **named: None if named or state.cap else replace(state, cap=1.0),
    "to": _to,
    "float": lambda state, **named: _cast(state, torch.float32),
    "contiguous": lambda state, **named: replace(state),
}
