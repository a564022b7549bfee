"""Everything that differs between releases of Triton."""

import atexit
import re
from typing import Any

import triton
import triton.language as tl

RELEASE = tuple(map(int, re.findall(r"\d+", triton.__version__)[:3]))

IS_TESTED = (3, 6) <= RELEASE[:2] <= (3, 9)
"""Any other release must pass a self-test to get the Gluon kernels, and is launched through
Triton's own dispatch."""

OMITS_FENCE = RELEASE < (3, 7, 1) and not triton.knobs.runtime.interpret
"""Whether a kernel must call `fence_before_dot` itself, from Hopper on."""


def _drop_default_arguments() -> None:
    """Keep Triton 3.9 from printing twenty lines about "leaked instances" as Python exits.

    Those instances are default arguments of its Gluon builder's TMA methods. Its bindings report
    them whenever that class outlives the interpreter, as it does after a launch.
    """
    from triton._C.libtriton.gluon_ir import GluonOpBuilder

    for name in [name for name in vars(GluonOpBuilder) if name.startswith("create_async_tma")]:
        delattr(GluonOpBuilder, name)


if RELEASE[:2] == (3, 9):
    atexit.register(_drop_default_arguments)


def tma_copies() -> tuple[Any, Any]:
    """Return Gluon's TMA load and TMA store, which 3.8 renamed."""
    from triton.experimental.gluon.language.nvidia.hopper import tma

    if RELEASE < (3, 8):
        return tma.async_copy_global_to_shared, tma.async_copy_shared_to_global
    return tma.async_load, tma.async_store


@triton.jit
def fence_before_dot() -> None:
    """Make operands that `cp.async` has written to shared memory visible to the next `tl.dot`.

    From Hopper on, tensor cores read shared memory through the async proxy, which needs a fence
    after such a write. Triton inserts that fence by itself from 3.7.1 on.
    """
    code: tl.constexpr = "fence.proxy.async.shared::cta; mov.u32 $0, 0;"
    tl.inline_asm_elementwise(code, "=r", [], tl.int32, is_pure=False, pack=1)
