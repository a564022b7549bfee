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
    key: list[object] = [kernel.fn, triton.runtime.driver.active.get_current_device()]
    plain = _lowered(arguments, key)
    if (known := _compiled.get(kind := (*key, *named.items()))) is not None:
        binary, rest = known
        binary[programs, 1, 1](*plain, *map(named.get, rest))
    elif (binary := kernel[(programs,)](*arguments, **named)) is not None:
        _compiled[kind] = binary, kernel.arg_names[len(arguments) :]


def kind_of(*values: object) -> tuple[object, ...]:
    """All that Triton specialises on."""
    key: list[object] = []
    _lowered(values, key)
    return tuple(key)


def _lowered(values: tuple[Any, ...], key: list[object]) -> tuple[object, ...]:
    """`values` with addresses for tensors, of which the driver is then asked nothing."""
    plain = []
    for value in values:
        if value is None:
            key.append(None)
        elif type(value) is int:
            key.append((value == 1, value % 16 == 0, value >> 31))
        elif isinstance(value, Tensor):
            dtype, value = value.dtype, value.data_ptr()
            key.append((dtype, value % 16 == 0))
        elif isinstance(value, tuple):
            key.append(len(value))
            value = _lowered(value, key)
        elif isinstance(value, tl.constexpr):
            key.append(value.value)
        elif hasattr(value, "block_shape"):  # a tensor descriptor, Triton's or Gluon's
            key.append((value.base.dtype, *value.block_shape))
        else:
            key.append(type(value))
        plain.append(value)
    return tuple(plain)
