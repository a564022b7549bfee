"""The arithmetic on logits in plain PyTorch: for the plain backend's tiles, and for single picks.

`triton.algebra` is its twin. A `gain` must broadcast against the logits.
"""

import torch
from torch import Tensor

from vp_xent.kernels.api import LOG2_SCALE, MIN_LOGPROB, OFFSET, Form, Rows


def activate_(u: Tensor, gain: Tensor | None, form: Form) -> Tensor:
    """Turn products, with their bias added, into logits."""
    if form.softcap_scale is not None:
        u.mul_(form.softcap_scale).tanh_()
    return u if gain is None else u.mul_(gain)


def sloped(values: Tensor, z: Tensor, gain: Tensor | None, form: Form) -> Tensor:
    """`values` times 1 - tanh**2 at the logits `z`, in a form that is exactly 0 at the cap."""
    if form.softcap_scale is None or gain is None:
        return values
    return (gain - z).mul_(gain + z).div_(gain * gain).clamp_(min=0).mul_(values)


def weighed(values: Tensor, class_weight: Tensor | None) -> Tensor:
    return values if class_weight is None else values * class_weight


def final(
    z: Tensor, class_weight: Tensor | None, gain: Tensor | None, rows: Rows, form: Form
) -> Tensor:
    """What a tile of logits becomes in E, but for the picks' entries."""
    drops = z - rows.scales[:, OFFSET, None]
    values = drops.exp().mul_(rows.scales[:, LOG2_SCALE, None].exp2())
    if rows.mix is not None:
        a, b, c = rows.mix.split(1, dim=1)
        values *= drops.clamp_(min=MIN_LOGPROB).mul_(b).add_(a) if form.moment == "entropy" else a
        if form.moment == "weighted":
            values += weighed(c, class_weight)
    return sloped(values, z, gain, form)


def locate(ids: Tensor, start: int, width: int) -> tuple[Tensor, Tensor]:
    """Whether each id is among `width` classes from `start`; its column there, or any column."""
    column = (ids - start).clamp(0, width - 1)
    return column == ids - start, column


def put_(block: Tensor, ids: Tensor, start: int, value: Tensor | float) -> None:
    """Write `value` in each row at its id, [n, 1], where `block` has that column."""
    held, column = locate(ids, start, block.shape[1])
    rows = torch.arange(len(block), device=block.device)[:, None]
    block[rows, column] = torch.where(held, value, block[rows, column])


def add_up(tops: Tensor, totals: Tensor) -> tuple[Tensor, Tensor]:
    """Add (top, total) pairs along the first dimension."""
    top = tops.amax(0)
    return top, (tops - top).exp_().mul_(totals).sum(0)


def add_up_moments(
    tops: Tensor, totals: Tensor, moments: Tensor, top: Tensor, form: Form
) -> Tensor:
    """Add the moments that go with those pairs, for the `top` of their sum."""
    if form.moment == "weighted":
        return moments.sum(0)
    drops = (tops - top).clamp_(min=MIN_LOGPROB)
    return torch.addcmul(moments, totals, drops).mul_(drops.exp_()).sum(0)


def row_peaks(matrix: Tensor) -> Tensor:
    """The largest magnitude in each row, found without a temporary of the matrix's size."""
    return torch.maximum(matrix.amax(-1), -matrix.amin(-1)).float()
