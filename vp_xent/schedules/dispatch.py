"""How work reaches PyTorch: as a `torch.library` operator if it is traced, and else directly.

A small step is bound by the host, of whose time the dispatch of two operators would take a fifth.
"""

from contextlib import ExitStack
from typing import get_type_hints

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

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


def is_traced(tensor: Tensor) -> bool:
    """By a compiler, with fake tensors, or by a mode, which may replay what it has seen."""
    return (
        torch.compiler.is_compiling()
        or type(tensor) not in (Tensor, nn.Parameter)
        or tensor.is_meta
        or is_in_torch_dispatch_mode()
    )


def setting(device: torch.device) -> ExitStack:
    """On `device` whichever is current, and with dtypes left alone."""
    stack = ExitStack()
    if device.type == "cuda" and device.index != torch.cuda.current_device():
        stack.enter_context(torch.cuda.device(device))
    if torch.is_autocast_enabled(device.type):
        stack.enter_context(torch.autocast(device.type, enabled=False))
    return stack


def refuse_second_derivative() -> None:
    if torch.is_grad_enabled():
        raise RuntimeError("vp_xent has no second derivative: create_graph must be False")
