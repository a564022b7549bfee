"""Launches that skip Triton's own dispatch, which on a small shard would keep the GPU waiting.

That dispatch binds the arguments, works out what to specialise on, and compares every constant
that the kernel uses with its value at compile time. Here it runs once for each kind of call.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from vp_xent.kernels.triton.common import INTERPRETED
from vp_xent.kernels.triton.releases import IS_TESTED

_ALWAYS_DISPATCH = INTERPRETED.value or not IS_TESTED  # the direct launch uses private names
_compiled: dict[tuple[object, ...], tuple[Any, list[object]]] = {}


def launch(kernel: Any, programs: int, *arguments: object, **named: object) -> None:
    """`kernel[(programs,)](...)`. Constants and options go by name, and nothing else does."""
    named.setdefault("enable_fp_fusion", True)  # Triton's own default depends on its release
    hooks = triton.knobs.runtime
    if _ALWAYS_DISPATCH or _is_set(hooks.launch_enter_hook) or _is_set(hooks.launch_exit_hook):
        kernel[(programs,)](*arguments, **named)
        return
    driver = triton.runtime.driver.active
    device = driver.get_current_device()
    key: list[object] = [kernel.fn, device, *named, *named.values()]
    plain = _lowered(arguments, key)
    if (known := _compiled.get(kind := tuple(key))) is not None:
        binary, constants = known
        where = programs, 1, 1, driver.get_current_stream(device)
        what = binary.function, binary.packed_metadata, None, None, None  # and no hooks
        binary.run(*where, *what, *plain, *constants)
    elif (binary := kernel[(programs,)](*arguments, **named)) is not None:
        _compiled[kind] = binary, [named.get(name) for name in kernel.arg_names[len(arguments) :]]


@triton.jit
def _empty() -> None:
    """Do nothing. To launch even this takes all of Triton's tools: ptxas and a C compiler too."""


def launch_empty_kernel() -> None:
    launch(_empty, 1)


def _is_set(hook: object) -> bool:
    """As by a profiler. Triton's own value is a chain of calls, empty at first."""
    return bool(getattr(hook, "calls", hook))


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
