"""How work reaches PyTorch: as a `torch.library` operator if it is traced, and else directly.

A small step is bound by the host, of whose time the dispatch of two operators would take a fifth.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any, get_type_hints
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

Function = Callable[..., Any]

_last_sent: WeakKeyDictionary[object, Tensor] = WeakKeyDictionary()  # in each graph being traced
_PLAIN = {Tensor, nn.Parameter}
# From torch 2.16 on fake tensors may live in C++, with a plain Python type and no Python mode.
_is_fake = getattr(torch._C, "_is_fake_tensor", lambda _: False)
_SCHEMA_TYPES = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    str: "str",
    int: "int",
    float: "float",
    bool: "bool",
    int | None: "int?",
    float | None: "float?",
    list[int]: "int[]",
    torch.dtype: "ScalarType",
}


def schema_of(*values: type) -> str:
    """The fields of those named tuples, as an operator's arguments."""
    fields = (field for value in values for field in get_type_hints(value).items())
    return ", ".join(f"{_SCHEMA_TYPES[kind]} {name}" for name, kind in fields)


def is_traced(tensor: Tensor, *others: Tensor | None) -> bool:
    """By a compiler, by a mode, which may replay what it has seen, or by a tensor subclass.

    A subclass may have no memory to give a kernel, as a functional collective's result has none.
    A view that is negated lazily has the wrong values there. The dispatcher deals with both.
    """
    given = [tensor, *[each for each in others if each is not None]]
    return (
        torch.compiler.is_compiling()
        or not _PLAIN.issuperset(map(type, given))
        or any(map(Tensor.is_neg, given))
        or tensor.is_meta
        or _is_fake(tensor)
        or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None
        or is_in_torch_dispatch_mode()
    )


def in_memory(grad_output: Tensor) -> Tensor:
    """For a kernel to read. Autograd may negate lazily, and give zeros no memory, as for `sgn`."""
    return (
        grad_output.clone() if grad_output.is_neg() or grad_output._is_zerotensor() else grad_output
    )


def setting(device: torch.device) -> AbstractContextManager[object]:
    """On `device` whichever is current, and with dtypes left alone."""
    kind = device.type
    elsewhere = kind == "cuda" and device.index != torch.cuda.current_device()
    if not (elsewhere or torch.is_autocast_enabled(kind)):
        return nullcontext()
    stack = ExitStack()
    if elsewhere:
        stack.enter_context(torch.cuda.device(device))
    stack.enter_context(torch.autocast(kind, enabled=False))
    return stack


def refuse_second_derivative() -> None:
    if torch.is_grad_enabled():
        raise RuntimeError("vp_xent has no second derivative: create_graph must be False")


def sending(
    name: str, arguments: str, returns: str, real: Function, fake: Function, *mutated: str
) -> Function:
    """Define an operator that may send to its argument `group`.

    Inductor orders independent operators by their memory, which depends on a rank's own rows. Two
    losses could then swap their collectives on one rank, unnoticed. So in a traced graph each such
    operator takes an output of the one before it, which it does not read. Nor may a compiler drop
    one whose result only some ranks use.
    """
    chained = torch.library.custom_op(
        f"vp_xent::{name}_after",
        lambda previous, *given: real(*given),
        mutates_args=mutated,
        schema=f"(Tensor? previous, {arguments}) -> {returns}",
    )
    chained.register_fake(lambda previous, *given: fake(*given))
    torch.fx.has_side_effect(_operator(f"{name}_after"))
    group = arguments.split(", ").index("str group")

    def in_turn(*given: Any) -> Any:
        from torch.fx.experimental.proxy_tensor import get_proxy_mode  # slow to import

        if not given[group] or (mode := get_proxy_mode()) is None:
            return chained(None, *given)
        outputs = chained(_last_sent.get(mode.tracer), *given)
        _last_sent[mode.tracer] = outputs if isinstance(outputs, Tensor) else outputs[-1]
        return outputs

    torch.library.define(f"vp_xent::{name}", f"({arguments}) -> {returns}")
    torch.library.impl(f"vp_xent::{name}", "CompositeImplicitAutograd", in_turn)
    return torch.fx.has_side_effect(_operator(name))


def _operator(name: str) -> Function:
    operator: Function = getattr(torch.ops.vp_xent, name).default
    return operator
