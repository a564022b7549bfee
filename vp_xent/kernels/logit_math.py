"""The epilogue's arithmetic in PyTorch, for the torch backend's tiles and for gathered logits.

`triton.epilogue` has the same functions. Each `logit_scale` must broadcast against the logits.
"""

import torch
from torch import Tensor

from vp_xent.kernels.api import LOG2_SCALE, MIN_LOGPROB, OFFSET, DlogitsCoefs, Epilogue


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
    """Return `dlogits` for a tile of logits, [n, V], except at the gathered ids."""
    shifted = z - coefs.row_stats[:, OFFSET, None]
    grad = shifted.exp().mul_(coefs.row_stats[:, LOG2_SCALE, None].exp2())
    if coefs.abc is not None:
        a, b, c = coefs.abc.split(1, dim=1)
        is_entropy = epilogue.aux_sum == "entropy"
        grad *= shifted.clamp_(min=MIN_LOGPROB).mul_(b).add_(a) if is_entropy else a
        if epilogue.aux_sum == "weighted":
            grad += c if class_weight is None else c * class_weight
    return softcap_grad(grad, z, logit_scale, epilogue)


def merge_sum_exp(maxima: Tensor, sums: Tensor) -> tuple[Tensor, Tensor]:
    """Merge (row_max, sum_exp) pairs along the first dimension."""
    row_max = maxima.amax(0)
    return row_max, (maxima - row_max).exp_().mul_(sums).sum(0)


def merge_aux_sums(
    maxima: Tensor, sums: Tensor, aux_sums: Tensor, row_max: Tensor, epilogue: Epilogue
) -> Tensor:
    """Merge the `aux_sums` that go with those pairs, against the merged `row_max`."""
    if epilogue.aux_sum == "weighted":
        return aux_sums.sum(0)
    shifts = (maxima - row_max).clamp_(min=MIN_LOGPROB)
    return torch.addcmul(aux_sums, sums, shifts).mul_(shifts.exp_()).sum(0)


def row_absmax(matrix: Tensor) -> Tensor:
    """Return each row's largest magnitude, without a temporary of the matrix's size."""
    return torch.maximum(matrix.amax(-1), -matrix.amin(-1)).float()
