"""Launches that skip Triton's own dispatch, which on a small shard would keep the GPU waiting.

That dispatch binds the arguments, works out what to specialise on, and compares every constant
that the kernel uses with its value at compile time. Here it runs once for each kind of call.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from vp_xent.kernels.triton.common import INTERPRETED

_compiled: dict[tuple[object, ...], tuple[Any, list[str]]] = {}


def launch(kernel: Any, programs: int, *arguments: object, **named: object) -> None:
    """`kernel[(programs,)](...)`. Constants and options go by name, and nothing else does."""
    if INTERPRETED.value:
        kernel[(programs,)](*arguments, **named)
        return
    key = (
        kernel.fn,
        triton.runtime.driver.active.get_current_device(),
        *map(kind_of, arguments),
        *named.items(),
    )
    if (known := _compiled.get(key)) is not None:
        binary, rest = known
        binary[programs, 1, 1](*arguments, *map(named.get, rest))
    elif (binary := kernel[(programs,)](*arguments, **named)) is not None:
        _compiled[key] = binary, kernel.arg_names[len(arguments) :]


def kind_of(value: Any) -> object:
    """All that Triton specialises on."""
    if value is None:
        return None
    if type(value) is int:
        return value == 1, value % 16 == 0, value >> 31
    if isinstance(value, Tensor):
        return value.dtype, value.data_ptr() % 16 == 0
    if isinstance(value, tuple):
        return tuple(map(kind_of, value))
    if isinstance(value, tl.constexpr):
        return value.value
    if hasattr(value, "block_shape"):  # a tensor descriptor, Triton's or Gluon's
        return value.base.dtype, *value.block_shape
    return type(value)
