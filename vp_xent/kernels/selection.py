"""Which backend really runs: the best one that works in this process and on the other ranks.

`kernels.choose` names a backend from the GPU and the dtype alone, so a compiler can trace it and
all ranks plan alike. The probes here launch kernels, and so run only inside a real step.
"""

import warnings
from functools import cache
from weakref import WeakKeyDictionary

import torch
from torch.distributed import ProcessGroup

WORST_FIRST = "torch", "triton", "gluon"

# For each group, the backend that its ranks run in the place of each chosen one.
_agreed: WeakKeyDictionary[ProcessGroup, dict[str, str]] = WeakKeyDictionary()
_self_tests: dict[torch.device, bool] = {}


def running_backend(
    chosen: str, device: torch.device, group: ProcessGroup | None, requires_triton: bool = False
) -> str:
    """Return `chosen`, or the backend that stands in for it. `device` must be current.

    If the caller `requires_triton` and Triton cannot run, the first launch raises Triton's error.
    """
    if chosen == "torch":
        return chosen
    if group is not None and (agreed := _agreed.get(group, {}).get(chosen)):
        return "triton" if requires_triton and agreed == "torch" else agreed
    if not requires_triton and not _triton_runs(device):
        return "torch"
    return chosen if chosen == "triton" or _gluon_runs(device) else "triton"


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
