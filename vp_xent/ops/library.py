"""How an operation is defined: `@operator` for its steps, `@differentiable` for its autograd.

Both read their schema from type annotations, which may be tensors, scalars and named tuples of
those. Both use PyTorch's dispatcher only when something is tracing. A small step is bound by the
host, and dispatching its two operators would add a fifth to its time.
"""

from collections.abc import Callable
from contextlib import nullcontext
from itertools import chain, islice
from typing import Any, NamedTuple, TypeVar, cast, get_type_hints
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

Function = TypeVar("Function", bound=Callable[..., Any])

_SCHEMA_TYPES = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    str: "str",
    int: "int",
    float: "float",
    bool: "bool",
    int | None: "int?",
    float | None: "float?",
    tuple[int, ...]: "int[]",
    torch.dtype: "ScalarType",
}
_NONE = torch.int8  # An operator cannot return None, so an empty tensor of this dtype stands in.
_PLAIN = {Tensor, nn.Parameter}
# From torch 2.16 on, fake tensors may live in C++, with a plain Python type and no Python mode.
_is_fake = getattr(torch._C, "_is_fake_tensor", lambda _: False)
_FAKE_MODE = torch._C._TorchDispatchModeKey.FAKE

_last_output: WeakKeyDictionary[object, Tensor] = WeakKeyDictionary()  # in each traced graph


def operator(
    fake: Callable[..., Any], mutates: tuple[str, ...] = (), flops: Callable[..., int] | None = None
) -> Callable[[Function], Function]:
    """Make a function a custom operator, so that a compiler sees none of its waits or collectives.

    The function runs on the device of its first tensor, with autocast off. It must have an argument
    or a field called `group`. `fake` and `flops` take the same arguments, and give its outputs'
    shapes and what a FlopCounterMode should count. `mutates` names arguments such as "saved_x".
    """

    def define(function: Function) -> Function:
        name, schema = function.__name__, _Schema(function, mutates)

        def real(previous: Tensor | None, tensors: list[Tensor | None], *others: Any) -> Any:
            tensors = [each if each is None else _in_memory(each) for each in tensors]
            return schema.pack_result(
                _run(function, schema.unpack(tensors, *others), tensors[0]), tensors[0]
            )

        def faked(previous: Tensor | None, tensors: list[Tensor | None], *others: Any) -> Any:
            return schema.pack_result(fake(*schema.unpack(tensors, *others)), tensors[0])

        torch.library.custom_op(
            f"vp_xent::{name}_after",
            real,
            mutates_args=mutates,
            schema=schema.text("Tensor? previous, "),
        ).register_fake(faked)
        chained = getattr(torch.ops.vp_xent, f"{name}_after")
        torch.fx.has_side_effect(chained.default)  # Even where only some ranks use its result.

        def in_order(*packed: Any) -> Any:
            """Give the operator an output of the previous one, which it does not read.

            Inductor orders independent operators by their memory, which depends on a rank's shard.
            Two losses could otherwise swap their collectives on one rank.
            """
            from torch.fx.experimental.proxy_tensor import get_proxy_mode  # slow to import

            if not packed[schema.group_index] or (mode := get_proxy_mode()) is None:
                return chained.default(None, *packed)
            outputs = chained.default(_last_output.get(mode.tracer), *packed)
            _last_output[mode.tracer] = outputs if isinstance(outputs, Tensor) else outputs[-1]
            return outputs

        def count(previous: object, *packed: Any, out_val: object) -> int:
            return 0 if flops is None else flops(*schema.unpack(*packed))

        traceable = torch.fx.has_side_effect(_composite(name, schema, in_order))

        def call(*args: Any) -> Any:
            if not torch.compiler.is_compiling():
                given = chain(
                    *[args[i] if many else args[i : i + 1] for i, many in schema.tensor_args]
                )
                tensors = [each for each in given if each is not None]
                if not is_traced(*tensors):
                    return _run(function, args, tensors[0])
                # To register this for good would import Triton, through the counter's module.
                for mode in _get_current_dispatch_mode_stack():
                    getattr(getattr(mode, "counter", None), "flop_registry", {})[chained] = count
            return schema.unpack_result(traceable(*schema.pack(args)))

        return cast(Function, call)

    return define


def differentiable(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """Return `function.apply`, in a form that torch.compile can trace.

    Dynamo cannot read an autograd function whose backward keeps state. It can call a composite
    operator that applies it, and AOTAutograd then traces through that.
    """
    schema = _Schema(function.forward)

    def applied(tensors: list[Tensor | None], *others: Any) -> Any:
        return schema.pack_result(function.apply(*schema.unpack(tensors, *others)), tensors[0])

    traceable, result_type = _composite(function.__name__, schema, applied), schema.result.kind

    def apply(*args: Any) -> Any:
        if torch.compiler.is_compiling():
            return schema.unpack_result(traceable(*schema.pack(args)))
        result = function.apply(*args)
        return result if result_type is Tensor else result_type(*result)

    return apply


def save_tuples(ctx: Any, *tuples: Any) -> None:
    """Save named tuples of tensors for backward, where `saved_tuples` returns them."""
    ctx.tuple_types = [type(each) for each in tuples]
    ctx.save_for_backward(*chain(*tuples))


def saved_tuples(ctx: Any) -> list[Any]:
    """Begin a backward: return what `save_tuples` saved."""
    if torch.is_grad_enabled():
        raise RuntimeError("vp_xent has no second derivative: create_graph must be False")
    tensors = iter(ctx.saved_tensors)
    return [kind(*islice(tensors, len(kind._fields))) for kind in ctx.tuple_types]


def is_traced(*tensors: Tensor) -> bool:
    """Say whether work on these must go through the dispatcher, and not straight to a kernel.

    A mode may replay what it sees, and a subclass may have no memory. Autograd may also negate a
    tensor lazily, or give zeros no memory, as for `sgn`.
    """
    return (
        torch.compiler.is_compiling()
        or not _PLAIN.issuperset(map(type, tensors))
        or any(map(Tensor.is_neg, tensors))
        or any(map(Tensor._is_zerotensor, tensors))
        or tensors[0].is_meta
        or _is_fake(tensors[0])
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._get_dispatch_mode(_FAKE_MODE) is not None
    )


def _in_memory(tensor: Tensor) -> Tensor:
    return tensor.clone() if tensor.is_neg() or tensor._is_zerotensor() else tensor


def _run(function: Callable[..., Any], args: Any, first: Any) -> Any:
    kind = "cuda" if first.is_cuda else first.device.type
    elsewhere = first.is_cuda and first.get_device() != torch._C._cuda_getDevice()
    if not (elsewhere or torch.is_autocast_enabled(kind)):
        return function(*args)
    device = torch.cuda.device(first.device) if elsewhere else nullcontext()
    with device, torch.autocast(kind, enabled=False):
        return function(*args)


def _composite(name: str, schema: "_Schema", function: Callable[..., Any]) -> Any:
    torch.library.define(f"vp_xent::{name}", schema.text())
    torch.library.impl(f"vp_xent::{name}", "CompositeImplicitAutograd", function)
    return getattr(torch.ops.vp_xent, name).default


class _Node(NamedTuple):
    """Describes an annotated value: a leaf, or a named tuple of more values."""

    name: str
    kind: Any
    children: list[Any]

    @classmethod
    def of(cls, name: str, kind: Any) -> "_Node":
        fields = get_type_hints(kind) if hasattr(kind, "_fields") else {}
        return cls(name, kind, [cls.of(f"{name}_{key}", each) for key, each in fields.items()])


def _flatten(nodes: list[_Node], values: Any) -> list[Any]:
    leaves = []
    for node, value in zip(nodes, values, strict=True):
        leaves += _flatten(node.children, value) if node.children else [value]
    return leaves


def _unflatten(node: _Node, leaves: list[Any]) -> Any:
    """Build the value of `node`, and remove its leaves from the front of the list."""
    if not node.children:
        return leaves.pop(0)
    return node.kind(*[_unflatten(child, leaves) for child in node.children])


def _leaves(nodes: list[_Node]) -> list[_Node]:
    return [leaf for node in nodes for leaf in (_leaves(node.children) or [node])]


class _Schema:
    """Converts between a function's values and an operator's flat arguments and results.

    An operator may have only 64 arguments, so all tensors that it only reads share one list.
    """

    def __init__(self, function: Callable[..., Any], mutates: tuple[str, ...] = ()) -> None:
        hints = get_type_hints(function)
        hints.pop("ctx", None)
        self.result = _Node.of("result", hints.pop("return"))
        self.args = [_Node.of(name, kind) for name, kind in hints.items()]
        self._mutates, self._leaves = mutates, _leaves(self.args)
        self._in_list = [_is_tensor(x) and x.name not in mutates for x in self._leaves]
        self._others = [
            x for x, in_list in zip(self._leaves, self._in_list, strict=True) if not in_list
        ]
        self.group_index = 1 + [x.name.rpartition("_")[2] for x in self._others].index("group")
        # Each argument that holds tensors, and whether it is a tuple of them.
        self.tensor_args = [
            (index, bool(arg.children))
            for index, arg in enumerate(self.args)
            if _is_tensor(_leaves([arg])[0])
        ]

    def text(self, first: str = "") -> str:
        words = [f"{first}Tensor?[] tensors"]
        for index, leaf in enumerate(self._others):
            kind = f"Tensor(a{index}!)?" if leaf.name in self._mutates else _SCHEMA_TYPES[leaf.kind]
            words.append(f"{kind} {leaf.name}")
        results = ", ".join(["Tensor"] * len(_leaves([self.result])))
        return f"({', '.join(words)}) -> ({results})"

    def pack(self, args: Any) -> list[Any]:
        pairs = list(zip(_flatten(self.args, args), self._in_list, strict=True))
        return [[x for x, in_list in pairs if in_list], *[x for x, in_list in pairs if not in_list]]

    def unpack(self, tensors: list[Tensor | None], *others: Any) -> list[Any]:
        listed, rest = iter(tensors), (tuple(x) if isinstance(x, list) else x for x in others)
        leaves = [next(listed if in_list else rest) for in_list in self._in_list]
        return [_unflatten(arg, leaves) for arg in self.args]

    def pack_result(self, result: Any, like: Any) -> Any:
        leaves = _flatten([self.result], [result])
        tensors = [like.new_empty(0, dtype=_NONE) if x is None else x for x in leaves]
        return tuple(tensors) if self.result.children else tensors[0]

    def unpack_result(self, packed: Any) -> Any:
        if not self.result.children:
            return packed
        return _unflatten(self.result, [None if x.dtype == _NONE else x for x in packed])


def _is_tensor(leaf: _Node) -> bool:
    return _SCHEMA_TYPES[leaf.kind].startswith("Tensor")
