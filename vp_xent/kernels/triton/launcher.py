"""How a kernel is launched: with which tiles, and without Triton's own dispatch.

That dispatch binds the arguments, works out what to specialise on, and checks the kernel's globals.
On a small shard it would keep the GPU waiting, so here it runs once for each kind of call.
"""

from functools import cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from vp_xent.kernels.triton.common import INTERPRETED
from vp_xent.kernels.triton.releases import IS_TESTED

_ALWAYS_DISPATCH = INTERPRETED.value or not IS_TESTED  # The direct launch uses private names.
_TILES_WHEN_SHARING = 4
_HOOKS = triton.knobs.runtime
_compiled: dict[tuple[object, ...], tuple[Any, list[object]]] = {}


class Gpu(NamedTuple):
    major: int  # of its compute capability. TMA and asynchronous MMA come with 9.
    num_sms: int


class GemmConfig(NamedTuple):
    block_m: int
    block_n: int
    block_k: int
    num_warps: int = 8
    num_stages: int = 3


LARGEST_TILES = GemmConfig(128, 256, 64)
LARGE_SMEM = 9, 10  # the GPUs with 227 KiB of shared memory. The others may have only 99.


@cache
def gpu_of(device: torch.device) -> Gpu:
    if INTERPRETED:
        return Gpu(9, 3)  # With few programs, each walks several tiles.
    properties = torch.cuda.get_device_properties(device)
    return Gpu(properties.major, properties.multi_processor_count)


@cache
def gemm_config(major: int, dtype: torch.dtype) -> GemmConfig:
    """Return the forward GEMM's tile sizes. Nothing is tuned at run time."""
    if dtype == torch.float32:
        return GemmConfig(128, 128, 32) if major in LARGE_SMEM else GemmConfig(64, 128, 16)
    return LARGEST_TILES if major in LARGE_SMEM else GemmConfig(128, 128, 32, num_stages=4)


def persistent_programs(tiles: int, gpu: Gpu, shares_sms: bool) -> int:
    """Return one program for each SM, or more and shorter ones if NCCL needs some of the SMs.

    A program's tiles are fixed, so a long program that waited for its SM would delay the GEMM.
    """
    return max(min(tiles, gpu.num_sms), tiles // _TILES_WHEN_SHARING * shares_sms)


def suits_tma(matrix: Tensor) -> bool:
    """Say whether the rows are contiguous, and each starts on a multiple of 16 bytes."""
    stride_m, stride_n = matrix.stride()
    aligned = matrix.data_ptr() % 16 == 0 and stride_m * matrix.itemsize % 16 == 0
    return aligned and stride_n == 1 and stride_m >= matrix.shape[1]


def launch(kernel: Any, programs: int, *args: object, **constants: object) -> None:
    """Run `kernel[(programs,)](...)`. Constants and options go by name, and nothing else does."""
    enter, leave = _HOOKS.launch_enter_hook, _HOOKS.launch_exit_hook  # A profiler may set these.
    kind = None
    if not (_ALWAYS_DISPATCH or getattr(enter, "calls", enter) or getattr(leave, "calls", leave)):
        device = torch._C._cuda_getDevice()
        key: list[object] = [kernel.fn, device, *constants, *constants.values()]
        addresses = _lower(args, key)
        if (known := _compiled.get(kind := tuple(key))) is not None:
            binary, constexprs = known
            grid, stream = (programs, 1, 1), torch._C._cuda_getCurrentRawStream(device)
            code = binary.function, binary.packed_metadata, None, None, None  # and no hooks
            binary.run(*grid, stream, *code, *addresses, *constexprs)
            return
    # Triton's own default for fusing multiply-adds depends on its release.
    binary = kernel[(programs,)](*args, **{"enable_fp_fusion": True} | constants)
    if kind is not None and binary is not None:
        _compiled[kind] = binary, [constants.get(name) for name in kernel.arg_names[len(args) :]]


def specialization_of(*args: object) -> tuple[object, ...]:
    """Return a key that tells apart all arguments for which Triton would compile differently."""
    key: list[object] = []
    _lower(args, key)
    return tuple(key)


def _lower(args: tuple[Any, ...], key: list[object]) -> tuple[object, ...]:
    """Return `args` with addresses for tensors, and append what Triton specialises on to `key`."""
    lowered = []
    for arg in args:
        if arg is None:
            key.append(None)
        elif (kind := type(arg)) is int:
            key.append(arg if arg == 1 else (arg & 15 == 0, arg >> 31))
        elif kind is Tensor or isinstance(arg, Tensor):
            dtype, arg = arg.dtype, arg.data_ptr()
            key.append((dtype, arg & 15 == 0))
        elif kind is tl.constexpr:
            key.append(arg.value)
        elif isinstance(arg, tuple):
            key.append(len(arg))
            arg = _lower(arg, key)
        elif hasattr(arg, "block_shape"):  # a tensor descriptor, Triton's or Gluon's
            key.append((arg.base.dtype, *arg.block_shape))
        else:
            key.append(kind)
        lowered.append(arg)
    return tuple(lowered)


@triton.jit
def _empty_kernel() -> None:
    """Do nothing. To launch even this takes all of Triton's tools: ptxas and a C compiler too."""


def launch_empty_kernel() -> None:
    launch(_empty_kernel, 1)
