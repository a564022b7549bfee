"""Launches that skip Triton's own dispatch, which on a small shard would keep the GPU waiting.

That dispatch binds the arguments, works out what to specialise on, and compares every constant
that the kernel uses with its value at compile time. Here it runs once for each kind of call.
"""

from typing import Any

import triton
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from vp_xent.kernels.triton.common import INTERPRETED

_compiled: dict[tuple[object, ...], tuple[Any, list[str]]] = {}


def launch(kernel: Any, programs: int, *arguments: object, **named: object) -> None:
    """`kernel[(programs,)](...)`. Constants must go by name, and any default must be None."""
    if INTERPRETED.value:
        kernel[(programs,)](*arguments, **named)
        return
    key = (
        kernel.fn,
        triton.runtime.driver.active.get_current_device(),
        *map(_kind, arguments),
        *named,
        *[_kind(value) if isinstance(value, Tensor) else value for value in named.values()],
    )
    if (known := _compiled.get(key)) is not None:
        binary, rest = known
        binary[programs, 1, 1](*arguments, *map(named.get, rest))
    elif (binary := kernel[(programs,)](*arguments, **named)) is not None:
        _compiled[key] = binary, kernel.arg_names[len(arguments) :]


def _kind(value: object) -> object:
    """All that Triton specialises on."""
    if type(value) is int:
        return value == 1, value % 16 == 0, value >> 31
    if isinstance(value, Tensor):
        return value.dtype, value.data_ptr() % 16 == 0
    if isinstance(value, TensorDescriptor):
        return value.base.dtype, *value.block_shape
    return type(value)
