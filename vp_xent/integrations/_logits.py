"""Define logits that are computed only when they are used.

During the model's forward, `__torch_function__` folds scales, caps, casts and reshapes into the
fused loss. Afterwards `LazyLogits` are an ordinary autograd tensor: `__torch_dispatch__` supplies
their values, and their backward recomputes the head, as activation checkpointing does.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch._dynamo.comptime import comptime
from torch.compiler import is_compiling
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

from vp_xent.integrations import _placeholder
from vp_xent.integrations._gate import EXPORTS, lazy_backward
from vp_xent.options import FACTORS

aten = torch.ops.aten

# This requires a gradient, or torch.compile would inline a custom autograd function of the logits.
_NAN = torch.tensor(torch.nan, device="cpu", requires_grad=True)

_METADATA = {
    *("shape", "size", "dim", "ndim", "numel", "__len__", "names", "__hash__"),
    *("dtype", "device", "get_device", "layout", "element_size"),
    *("stride", "storage_offset", "untyped_storage", "_base", "_is_view", "_is_zerotensor"),
    *("requires_grad", "grad_dtype", "grad_fn", "retains_grad", "output_nr", "_version"),
}
# These operators begin with so many arguments that name a dimension.
_DIM_ARGUMENTS = {
    **dict.fromkeys([aten.slice.Tensor, aten.select.int, aten.index_select.default], 1),
    **dict.fromkeys([aten.squeeze.dim, aten.unsqueeze.default], 1),
    aten.transpose.int: 2,
}
_TABLE_WIDTH = 1021  # In `_checksums`, a prime spreads a weight's column over the table's columns.
_must_outlive_step: WeakValueDictionary[int, Any] = WeakValueDictionary()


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
    outlives_step: bool = False  # A caller may read them after an optimizer has changed the head.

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
        differentiate = partial(vjp, function)
        return with_backward(
            logits, lambda ctx, dy: lazy_backward(differentiate, ctx.saved_tensors, dy), *inputs
        )


class Fingerprint:
    """Notices a write to a head's operands, even one by `.data` or a fused optimizer."""

    versions: object = None  # A compiled graph can neither take nor check them.

    def take(self, inputs: list[Tensor]) -> None:
        if not is_compiling() and self.versions is None:
            self.versions = [_version(each) for each in inputs]
            self.checksums = [_checksums(each) for each in inputs]

    def matches(self, inputs: list[Tensor], may_wait: bool) -> bool:
        if is_compiling() or self.versions is None:
            return True
        if self.versions != [_version(each) for each in inputs]:
            return False
        return not may_wait or all(map(torch.equal, self.checksums, map(_checksums, inputs)))


def _version(tensor: Tensor) -> tuple[int, ...]:
    """FSDP frees a storage and fills it again at another address, which changes no value."""
    storage = tensor.untyped_storage()
    return storage._cdata, storage.size(), 0 if tensor.is_inference() else tensor._version


def _checksums(tensor: Tensor) -> Tensor:
    """Lay out a tensor's bytes as a table of int64, and return its columns' and its rows' sums.

    A change to any one element alters a column's sum. Two changes of sign can cancel there, so the
    rows are summed as floats. The few bytes outside the table are copied.
    """
    data = tensor.detach().flatten()
    data = (data if data.stride(0) == 1 else torch.slice_copy(data)).view(torch.uint8)
    start = min(-data.storage_offset() % 8, len(data))
    stop = len(data) - (len(data) - start) % (8 * _TABLE_WIDTH)
    parts = [data[:start], data[stop:]]
    if start < stop:
        table = data[start:stop].view(-1, 8 * _TABLE_WIDTH)
        parts += [table.view(torch.int64).sum(0), table.view(tensor.dtype).sum(1)]
    return torch.cat([part.view(torch.uint8) for part in parts])


class TracedLogits(Tensor):
    """Implements the part of `LazyLogits` that torch.compile can trace. It stores one element."""

    state: LazyState
    element: Tensor  # This keeps the gradient at a graph break down to one element too.

    @staticmethod
    def of(state: LazyState) -> "TracedLogits":
        element = (state.hidden.new_ones(()) * _NAN).to(state.dtype)
        logits = element.expand(state.shape).as_subclass(TracedLogits)
        logits.state, logits.element = state, element
        if (call := state.call).running:
            comptime(_placeholder.check_reads)
            logits.unreadable_after_graph = call.fingerprint, call.inputs
        else:
            logits.become_lazy_after_graph = state, call.fingerprint, call.inputs
        return logits

    def __setattr__(self, name: str, value: Any) -> None:
        """Turn two assignments into calls, since Dynamo replays assignments after its graph."""
        if name == "become_lazy_after_graph":  # The graph itself cannot build `LazyLogits`.
            return self._become_lazy(*value)  # type: ignore[no-any-return]
        if name == "unreadable_after_graph":
            return self._make_unreadable(*value)  # type: ignore[no-any-return]
        return super().__setattr__(name, value)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _make_unreadable(self, fingerprint: Fingerprint, inputs: Any) -> None:
        fingerprint.take(inputs)
        _placeholder.make_unreadable(self)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _become_lazy(self, state: LazyState, fingerprint: Fingerprint, inputs: Any) -> None:
        """This reads no field of `state`, since Dynamo may not have filled them in yet."""
        fingerprint.take(inputs)
        torch.utils.swap_tensors(self, state.lazy(state.recompute, *inputs, like=self))
        if not torch.is_grad_enabled():
            _keep_through_step(self)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"LazyLogits(shape={tuple(self.state.shape)}, computed on first use)"

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Record the operation if a rule covers it, and otherwise run it on computed logits."""
        name, kwargs = _name(func), kwargs or {}
        logits, others = args[0] if args else None, args[1:]
        if name == "dim":  # vmap asks this of logits that an earlier graph may have made.
            comptime(_placeholder.check_reads)
        if name in _METADATA or name.startswith("is_"):
            return Tensor.__torch_function__(func, (Tensor,), args, kwargs)
        _watch_gradients(name, args, kwargs)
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
                if after is not None and torch.is_grad_enabled() == call.has_grad:
                    after = after.then(op := RecordedOp(state.index, func, others, kwargs))
                    return TracedLogits.of(after) if call.traced else after.lazy(op, logits)
        use = f"`{name.strip('_')}`"
        args, kwargs = tree_map_only(TracedLogits, lambda x: x.state.attached(use), (args, kwargs))
        return func(*args, **kwargs)


class LazyLogits(TracedLogits):
    """Has no storage, so that every way of reading the logits reaches one of these methods."""

    @staticmethod
    def wrap(state: LazyState, shape: Any, dtype: torch.dtype, device: Any, *layout: Any) -> Tensor:
        """`layout` may be the strides and the storage offset, which autograd needs of a view."""
        with torch.inference_mode(False):  # Autograd could not make a view of an inference tensor.
            new: Any = Tensor._make_wrapper_subclass
            logits: LazyLogits = new(LazyLogits, shape, *layout, dtype=dtype, device=device)
        logits.state = state
        if state.outlives_step:
            _keep_through_step(logits)
        return logits

    @classmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = _name(func), kwargs or {}
        if name == "untyped_storage" and not (args[0].state.call.running or is_compiling()):
            return _values(args[0]).untyped_storage()
        if name not in _METADATA:
            # During the forward, the first argument decides. To search the others is slow.
            is_running = args and isinstance(args[0], LazyLogits) and args[0].state.call.running
            calls = [
                each.state.call for each in (args[:1] if is_running else _find((args, kwargs)))
            ]
            if is_running and not calls[0].attached and _stays_lazy_in_forward(name, calls[0]):
                return Tensor.__torch_function__(func, (Tensor,), args, kwargs)
            if any(call.running or call.attached for call in calls):
                return super().__torch_function__(func, types, args, kwargs)
            _watch_gradients(name, args, kwargs)
            if name in EXPORTS:
                return func(_values(args[0]).detach(), *args[1:], **kwargs)
            if name == "__set__" and func.__self__.__name__ == "data":
                values = _values(args[0])
                values.data = _values(args[1]) if isinstance(args[1], LazyLogits) else args[1]
                args = args[0], cls.wrap(args[0].state, values.shape, values.dtype, values.device)
        return Tensor.__torch_function__(func, (Tensor,), args, kwargs)

    @classmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Keep casts, slices and a wrapper's copies lazy, and run anything else on the values."""
        logits, kwargs = args[0], kwargs or {}
        call = logits.state.call if isinstance(logits, LazyLogits) else None
        if call is not None and not (call.attached or call.detached):
            # Inference mode does not decompose an operator such as `reshape` by itself.
            if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
                return result
            name, state = op.__name__.partition(".")[0], logits.state
            if op is aten.argmax.default and _is_over_classes(state, *args[1:], **kwargs):
                ids = call.argmax(state)
                return ids[..., None] if kwargs.get("keepdim") or any(args[2:]) else ids
            if (result := _lazy_result(name, op, logits, args[1:], kwargs)) is not None:
                return result
        values, named = tree_map_only(LazyLogits, _values, (args, kwargs))
        result = op(*values, **named)
        if call is not None and torch.Tag.inplace_view in op.tags:  # as `squeeze_` is
            return return_and_correct_aliasing(op, args, kwargs, result)
        return result


def _keep_through_step(logits: Tensor) -> None:
    _watch_optimizers()
    _must_outlive_step[id(logits)] = logits


@cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_detach_from_heads)


def _detach_from_heads(*_: object) -> None:
    """Before an optimizer's step, compute unread logits, or copy their head if that is smaller."""
    if is_compiling() or not _must_outlive_step:
        return
    copies: dict[int, Tensor] = {}
    for call in {each.state.call for each in _must_outlive_step.values()}:
        (hidden, *own), is_lazy = call.inputs, not (call.attached or call.detached)
        if not (is_lazy and call.repeatable and call.fingerprint.matches(call.inputs, True)):
            continue
        if math.prod(hidden.shape[:-1]) <= hidden.shape[-1]:
            call.compute_quietly()
        else:
            copies |= {x.data_ptr(): x.detach().clone() for x in own if x.data_ptr() not in copies}
            call.use_operands([hidden, *[copies[x.data_ptr()] for x in own]])
    _must_outlive_step.clear()


def _values(logits: LazyLogits) -> Any:
    return logits.state.call.compute_detached()[logits.state.index]


def _stays_lazy_in_forward(name: str, call: Any) -> bool:
    if name == "argmax":
        return bool(call.repeatable)
    return name in ("detach", "clone", "view_as") and _is_wrappers_alias(name, call)


def _is_wrappers_alias(name: str, call: Any) -> bool:
    """Say whether an identity is a wrapper's, as in the autograd functions of DDP and ZeRO."""
    if call.running and not call.with_hooks:
        return False
    return in_autograd_function() or (call.running and not call.has_grad and name != "clone")


def _is_over_classes(state: LazyState, dim: int | None = None, keepdim: bool = False) -> bool:
    call = state.call
    has_operands = call.repeatable and state.hidden.shape[-1] == call.inputs[0].shape[-1]
    return has_operands and dim in (-1, len(state.shape) - 1)


def _lazy_result(name: str, op: Any, logits: Any, others: Any, kwargs: dict[str, Any]) -> Any:
    """Return the result of an operator as `LazyLogits`, or None if it must read the values."""
    state, call, hidden = logits.state, logits.state.call, logits.state.hidden
    is_identity = name in ("clone", "detach")
    is_identity |= op is aten.view.default and tuple(others[0]) == logits.shape
    if is_wrappers := is_identity and _is_wrappers_alias(name, call):
        call.passed_a_function |= call.running and call.has_grad
    elif call.running:
        return None
    elif name == "_to_copy":
        stays = kwargs.get("device", logits.device).type == logits.device.type
        if not (stays and kwargs.get("dtype", state.dtype).is_floating_point):
            return None
    elif name == "clone":
        if not kwargs.get("memory_format"):  # Only `contiguous` passes one. A clone needs values.
            return None
    elif name not in ("alias", "detach") and (hidden := _tokens_after(op, state, others)) is None:
        return None

    gathers = name in ("index", "index_select")
    like = torch.empty(*hidden.shape[:-1], state.shape[-1], dtype=state.dtype, device="meta")
    if not gathers:  # A meta tensor, whose storage is large enough for any view, finds the strides.
        layout = logits.shape, logits.stride(), logits.storage_offset()
        like = torch.empty(2**57, dtype=state.dtype, device="meta").as_strided(*layout)
        like = op(like, *others, **kwargs | ({"device": like.device} if name == "_to_copy" else {}))
    after = replace(state, hidden=hidden, shape=like.shape, dtype=like.dtype)
    after.outlives_step |= name != "_to_copy" and not in_autograd_function()
    is_copy = (gathers or name == "clone") and not is_wrappers and like.is_contiguous()
    if is_copy and call.by_token and _is_over_classes(after, -1):
        after = call.copy_of(after)
        if like.nbytes <= call.inputs[0].nbytes:  # So few values are not worth deferring.
            return after.call.compute_quietly()[after.index]
    elif gathers:
        return None
    else:
        after = after.then(RecordedOp(state.index, op, others, kwargs))
    device = kwargs.get("device", logits.device)
    return LazyLogits.wrap(
        after, like.shape, like.dtype, device, like.stride(), like.storage_offset()
    )


def _tokens_after(op: Any, state: LazyState, others: Any) -> Tensor | None:
    """Apply an operator that only selects or regroups tokens to their hidden states."""
    dims, hidden = len(state.shape), state.hidden.detach()
    if not (state.call.by_token and state.call.repeatable):
        return None
    if op in (aten.view.default, aten._unsafe_view.default):
        sizes = torch.empty(state.shape, device="meta").view(others[0]).shape
        is_whole = sizes[-1:] == (state.shape[-1],)
        return hidden.reshape(*sizes[:-1], hidden.shape[-1]) if is_whole else None
    if op is aten.index.Tensor:
        masks = [x for x in others[0] if x is not None and x.dtype in (torch.bool, torch.uint8)]
        spares_classes = len(others[0]) + sum(mask.dim() - 1 for mask in masks) < dims
    elif op in _DIM_ARGUMENTS:
        dims += op is aten.unsqueeze.default
        spares_classes = all(dim % dims < dims - 1 for dim in others[: _DIM_ARGUMENTS[op]] or [0])
    else:
        spares_classes = False
    return op(hidden, *others) if spares_classes else None


@dataclass
class RecordedOp:
    """Records one operation on the logits whose index is `parent`."""

    parent: int
    function: Any
    args: Sequence[Any]
    kwargs: dict[str, Any]

    def __call__(self, logits: Tensor) -> Any:
        return self.function(logits, *self.args, **self.kwargs)

    @property
    def changes_values(self) -> bool:
        name = _name(self.function).partition(".")[0]
        return name == "_to_copy" or _RULES.get(name) not in (None, _reshape, _index)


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
    if is_compiling():
        return None
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


def in_autograd_function() -> bool:
    """Unlike `no_grad`, an autograd function turns off forward-mode gradients too."""
    if torch.is_grad_enabled() or torch._C._is_fwd_grad_enabled():
        return False
    return not torch.is_inference_mode_enabled()


def autograd_mode() -> tuple[object, ...]:
    return torch.is_grad_enabled(), in_autograd_function(), saved_tensor_hooks()


def _name(function: Any) -> str:
    if function is torch.autograd.grad:  # This is not the attribute of that name.
        return "autograd.grad"
    return str((function.__self__ if function.__name__ == "__get__" else function).__name__)


def _find(value: Any) -> list[TracedLogits]:
    return [each for each in tree_leaves(value) if isinstance(each, TracedLogits)]


def _watch_gradients(name: str, args: Any, kwargs: dict[str, Any]) -> None:
    """Tell logits that an operation asks for their gradient.

    The hooks of FSDP and DeepSpeed read no gradient. A `LazyGradient` would show that, but the
    logits of a sharded or compiled head cannot send one. So these hooks are known by their module.
    """
    if name == "register_hook":
        owner = str(getattr(args[1], "__module__", ""))
        if "torch.distributed." in owner or (
            owner.startswith("deepspeed.") and args[0].state.call.traced
        ):
            return
    if name in ("register_hook", "retain_grad", "autograd.grad", "backward"):
        asked = kwargs.get("inputs") if name == "backward" else args[int(name == "autograd.grad")]
        for logits in _find(asked):
            logits.state.call.watch_gradient(lazily=name == "register_hook")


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
