"""The epilogue's arithmetic in PyTorch, for the torch backend's tiles and for picked logits.

`triton.epilogue` has the same functions. Each `logit_scale` must broadcast against the logits.
"""

import torch
from torch import Tensor

from vp_xent.kernels.api import (
    LOG2_SCALE,
    MIN_LOGPROB,
    OFFSET,
    RESCALE_THRESHOLD,
    DlogitsCoefs,
    Epilogue,
)


def to_logits_(u: Tensor, logit_scale: Tensor | None, epilogue: Epilogue) -> Tensor:
    """Turn a GEMM's result, with its bias added, into logits in place."""
    if epilogue.softcap_scale is not None:
        u.mul_(epilogue.softcap_scale).tanh_()
    return u if logit_scale is None else u.mul_(logit_scale)


def softcap_grad(grad: Tensor, z: Tensor, logit_scale: Tensor | None, epilogue: Epilogue) -> Tensor:
    """Multiply `grad` by 1 - tanh**2 at the logits `z`, in a form that is exactly 0 at the cap."""
    if epilogue.softcap_scale is None or logit_scale is None:
        return grad
    cap = logit_scale
    return (cap - z).mul_(cap + z).div_(cap * cap).clamp_(min=0).mul_(grad)


def dlogits_of(
    z: Tensor,
    class_weight: Tensor | None,
    logit_scale: Tensor | None,
    coefs: DlogitsCoefs,
    epilogue: Epilogue,
) -> Tensor:
    """Return `dlogits` for a tile of logits, [n, V], except at the picked ids."""
    grad = (z - coefs.row_stats[:, OFFSET, None]).exp_()
    grad *= coefs.row_stats[:, LOG2_SCALE, None].exp2()
    if coefs.center is not None:
        grad *= entropy_factor(z, coefs)
    elif coefs.abc is not None:
        a, _, c = coefs.abc.split(1, dim=1)
        grad.mul_(a).add_(c if class_weight is None else c * class_weight)
    return softcap_grad(grad, z, logit_scale, epilogue)


def entropy_factor(z: Tensor, coefs: DlogitsCoefs) -> Tensor:
    """Return the `a + b * (z - center)` of `DlogitsCoefs`."""
    assert coefs.abc is not None and coefs.center is not None
    a, b, _ = coefs.abc.split(1, dim=1)
    return (z - coefs.center[:, None]).clamp_(min=MIN_LOGPROB).mul_(b).add_(a)


def above_offset(tile_max: Tensor, max_estimate: Tensor | None) -> Tensor:
    """Return `tile_max - offset`, where the offset is the estimate unless that is far too low."""
    if max_estimate is None:
        return torch.zeros_like(tile_max)
    above = tile_max - max_estimate
    return above.masked_fill_(above > RESCALE_THRESHOLD, 0)


def merge_sum_exp(maxima: Tensor, sums: Tensor) -> tuple[Tensor, Tensor]:
    """Merge (row_max, sum_exp) pairs along the first dimension."""
    row_max = maxima.amax(0)
    return row_max, (maxima - row_max).exp_().mul_(sums).sum(0)


def merge_entropy_sums(shifts: Tensor, sums: Tensor, entropy_sums: Tensor) -> Tensor:
    """Merge the sums that go with those pairs. `shifts` are their maxima less the merged one."""
    shifts = shifts.clamp(min=MIN_LOGPROB)
    return torch.addcmul(entropy_sums, sums, shifts).mul_(shifts.exp_()).sum(0)


def row_absmax(matrix: Tensor) -> Tensor:
    """Return each row's largest magnitude, without a temporary of the matrix's size."""
    return torch.maximum(matrix.amax(-1), -matrix.amin(-1)).float()
