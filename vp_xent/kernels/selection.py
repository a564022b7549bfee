"""The choice of a backend, in two steps.

`choose_backend` names one from the GPU and the dtype alone, so a compiler can trace it and all
ranks plan alike. `running_backend` then finds the best one that really works, in this process and
on the other ranks. Its probes launch kernels, and so run only inside a real step.
"""

import os
import warnings
from functools import cache, lru_cache
from importlib.util import find_spec
from weakref import WeakKeyDictionary

import torch
from torch.distributed import ProcessGroup

from vp_xent import options
from vp_xent.kernels import cublas
from vp_xent.kernels.api import Backend
from vp_xent.kernels.torch_backend import TorchBackend

BACKENDS = "auto", "triton", "torch"  # that a caller may ask for
WORST_FIRST = "torch", "triton", "gluon"  # that may run

_HAS_TRITON = find_spec("triton") is not None
# For each group, the backend that its ranks run in the place of each chosen one.
_agreed: WeakKeyDictionary[ProcessGroup, dict[str, str]] = WeakKeyDictionary()
_self_tests: dict[torch.device, bool] = {}


def choose_backend(backend: str, device: torch.device, dtype: torch.dtype) -> str:
    """Resolve the `backend` option to "torch", "triton", or on Hopper "gluon"."""
    if type(backend) is not str or backend not in BACKENDS:
        options.one_of("backend", backend, BACKENDS)
    if backend == "torch":
        return backend
    is_compiling = torch.compiler.is_compiling()  # which would warn of a cache
    major = (cublas.read_compute_capability if is_compiling else cublas.compute_capability)(device)
    interprets = os.environ.get("TRITON_INTERPRET") == "1"
    if dtype == torch.float64:
        obstacle = "does not support float64"
    elif not _HAS_TRITON:
        obstacle = "needs the triton package"
    elif major >= 8 or (interprets and backend == "triton"):
        return "gluon" if major == 9 and not interprets else "triton"
    else:
        obstacle = "needs an NVIDIA GPU from Ampere on, or TRITON_INTERPRET=1"
        obstacle += f"; the tensors are on {device.type}"
    if backend == "auto":
        return "torch"
    raise ValueError(f"backend='triton' {obstacle}. Use 'auto' or 'torch'")


@lru_cache(maxsize=64)
def load_backend(name: str, scratch: int = 0) -> Backend:
    """Return the named backend. The torch backend keeps its temporaries within `scratch` bytes."""
    if name == "torch":
        return TorchBackend(scratch)
    if name == "triton":  # Triton is optional, and slow to import.
        from vp_xent.kernels.triton import TritonBackend

        return TritonBackend()
    from vp_xent.kernels.gluon import GluonBackend

    return GluonBackend()


def running_backend(
    chosen: str,
    device: torch.device,
    group: ProcessGroup | None,
    requires_triton: bool = False,
    scratch: int = 0,
) -> Backend:
    """Return the `chosen` backend, or the one that stands in for it. `device` must be current.

    If the caller `requires_triton` and Triton cannot run, the first launch raises Triton's error.
    """
    if chosen == "torch":
        name = chosen
    elif group is not None and (agreed := _agreed.get(group, {}).get(chosen)):
        name = "triton" if requires_triton and agreed == "torch" else agreed
    elif not requires_triton and not _triton_runs(device):
        name = "torch"
    else:
        name = chosen if chosen == "triton" or _gluon_runs(device) else "triton"
    return load_backend(name, scratch)


def needs_vote(chosen: str, group: ProcessGroup | None) -> bool:
    """Say whether the ranks of `group` have yet to compare what they can run."""
    return group is not None and chosen != "torch" and chosen not in _agreed.get(group, ())


def record_vote(chosen: str, group: ProcessGroup, votes: list[str]) -> None:
    """From now on, run the worst backend that any rank of `group` has voted for."""
    _agreed.setdefault(group, {})[chosen] = min(votes, key=WORST_FIRST.index)


@cache
def _triton_runs(device: torch.device) -> bool:
    try:
        from vp_xent.kernels.triton.launcher import launch_empty_kernel

        launch_empty_kernel()
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Triton has no one type for a missing compiler, header or library
        warnings.warn(
            f"vp_xent: Triton cannot run here, so the much slower torch backend takes its place "
            f"({error!r:.300}). Triton needs a C compiler and Python's headers: install them "
            "(on Debian, gcc and python3-dev) or set CC. Pass backend='torch' to silence this.",
            stacklevel=2,
        )
        return False
    return True


def _gluon_runs(device: torch.device) -> bool:
    from vp_xent.kernels.triton.releases import IS_TESTED

    if IS_TESTED:
        return True
    if device not in _self_tests:
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return False  # The self-test has to wait for its results.
        _self_tests[device] = _passes_self_test(device)
    return _self_tests[device]


def _passes_self_test(device: torch.device) -> bool:
    import triton

    try:
        from vp_xent.kernels.gluon.self_test import compare_with_portable_kernels

        compare_with_portable_kernels(device)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        warnings.warn(
            f"vp_xent: the Gluon kernels do not work on Triton {triton.__version__}, so the "
            f"slower portable ones take their place ({error!r:.300}). Upgrade vp_xent, or "
            "install a torch that brings Triton 3.6 to 3.9.",
            stacklevel=2,
        )
        return False
    return True
