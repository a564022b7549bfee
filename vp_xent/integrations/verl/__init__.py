"""Put the fused head under both of verl's backends for `use_fused_kernels`."""

import importlib
import sys
from typing import Any

from torch import Tensor
from torch.distributed import ProcessGroup

from vp_xent.compat import verl as compat
from vp_xent.integrations._globals import GlobalPatch

__all__ = ["patch", "unpatch"]

_PATCH = GlobalPatch("verl", "0.9.1")
# These two import the function at their top, so they have names of their own for it.
_MEGATRON = "verl.models.mcore.model_forward_fused", "verl.models.mcore.model_forward_1f1b_overlap"


def patch(**options: Any) -> None:
    """Make verl's fused forward functions in this process use vp_xent's kernels.

    Args:
        options: `memory_budget`, `host_sync` and `backend`, as in `linear_cross_entropy`. A second
            call keeps the options that it does not name.

    Raises:
        RuntimeError: if the installed verl calls its kernels in another way than the tested one.
    """
    functional = importlib.import_module("verl.utils.experimental.torch_functional")
    _PATCH.require(functional, "FusedLinearForPPO", "__init__", _FusedLinearForPPO.__init__)
    _PATCH.require(functional, "FusedLinearForPPO", "forward", _FusedLinearForPPO.forward)
    kernel = importlib.import_module("verl.utils.kernel.linear_cross_entropy")
    _PATCH.require(kernel, "LinearCrossEntropy", "forward", _linear_cross_entropy)
    holders = [kernel, *[sys.modules[name] for name in _MEGATRON if name in sys.modules]]
    seams: list[Any] = [(each, "linear_cross_entropy", _linear_cross_entropy) for each in holders]
    _PATCH.apply([(functional, "FusedLinearForPPO", _FusedLinearForPPO), *seams], options)


def unpatch() -> None:
    """Give verl its own kernels back."""
    _PATCH.undo()
    kernel = sys.modules.get("verl.utils.kernel.linear_cross_entropy")
    for module in filter(None, map(sys.modules.get, _MEGATRON)):  # It may have come after `patch`.
        if kernel is not None and module.linear_cross_entropy is _linear_cross_entropy:
            vars(module)["linear_cross_entropy"] = kernel.linear_cross_entropy


class _FusedLinearForPPO(compat.FusedLinearForPPO):
    @property
    def _options(self) -> dict[str, Any]:
        return _PATCH.options


def _linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    temperature: float = 1.0,
    reduction: str = "none",
    dist_process_group: ProcessGroup | None = None,
) -> tuple[Tensor, Tensor]:
    arguments = hidden, weight, labels, temperature, reduction, dist_process_group
    return compat.logprobs_and_entropy(*arguments, **_PATCH.options)
