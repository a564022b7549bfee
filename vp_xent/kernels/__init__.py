"""The block operations that the schedules are written in, and the choice between their backends."""

import os
from functools import cache
from importlib.util import find_spec

import torch

from vp_xent import options
from vp_xent.kernels.api import Backend
from vp_xent.kernels.cublas import generation, has_tensor_cores
from vp_xent.kernels.passes import Passes, PlainPasses
from vp_xent.kernels.torch_backend import TorchBackend

BACKENDS = "auto", "triton", "torch"  # that a caller may ask for
PACKING = (
    "torch",
    "gluon",
)  # the choices whose plans use `wgrad_block_scaled`, which needs TMA in Triton

_HAS_TRITON = find_spec("triton") is not None


def choose(backend: str, device: torch.device, dtype: torch.dtype) -> str:
    """Resolve `backend` to "torch" or "triton", or to "gluon", which is Triton's form on Hopper.

    Nothing is launched here. `availability` finds out later whether the choice works.
    """
    if options.one_of("backend", backend, BACKENDS) == "torch":
        return backend
    if dtype == torch.float64:
        obstacle = "does not serve float64"
    elif not _HAS_TRITON:
        obstacle = "needs the triton package"
    elif has_tensor_cores(device):
        return "gluon" if _suits_gluon(device) else "triton"
    elif backend == "triton" and os.environ.get("TRITON_INTERPRET") == "1":
        return backend
    else:
        obstacle = "needs an NVIDIA GPU from Ampere on, or TRITON_INTERPRET=1"
        obstacle += f"; the tensors are on {device.type}"
    if backend == "auto":
        return "torch"
    raise ValueError(f"backend='triton' {obstacle}. Use 'auto' or 'torch'")


def load(backend: str, scratch: int) -> Backend:
    return TorchBackend(scratch) if backend == "torch" else _compiled_kernels(backend)


@cache
def _compiled_kernels(backend: str) -> Backend:
    # Triton is optional, and slow to import.
    if backend == "gluon":
        from vp_xent.kernels.gluon import GluonBackend

        return GluonBackend()
    from vp_xent.kernels.triton import TritonBackend

    return TritonBackend()


def load_passes(backend: str) -> Passes:
    if backend == "torch":
        return PlainPasses()
    from vp_xent.kernels.triton.logits import TritonPasses

    return TritonPasses()


def _suits_gluon(device: torch.device) -> bool:
    return os.environ.get("TRITON_INTERPRET") != "1" and generation(device) == 9
