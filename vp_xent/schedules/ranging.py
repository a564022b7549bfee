"""Powers of two that carry gradients through float16, whose range is too small for them.

Scaling by one is exact, and it is undone in float32, so a gradient that the loss scale will lift
into range later does not underflow first.
"""

import torch
from torch import Tensor

from vp_xent.core.head import Step
from vp_xent.kernels.api import Tokens, fp16_shift
from vp_xent.kernels.logit_math import row_peaks

_FP16_SHIFT = fp16_shift(torch.float16)


def unit_for(magnitude: Tensor) -> Tensor:
    """The power of two in which `magnitude` measures just under 2**14."""
    exponent = torch.frexp(magnitude.nan_to_num(0, 0)).exponent - _FP16_SHIFT
    return ((exponent.clamp(-100, 100) + 127) << 23).view(torch.float32)


def weight_unit(step: Step, tokens: Tokens, factor: Tensor) -> Tensor | None:
    """The unit of `factor * x`, and so of the sums that make dW. None where range is no concern."""
    if not (step.lift and step.call.weight_requires_grad and tokens.size):
        return None
    peaks = row_peaks(step.states).flatten()[tokens.positions] * factor.abs()
    return unit_for(torch.where(tokens.labels >= 0, peaks, 0).max())
