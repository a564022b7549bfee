"""The streamed schedule: forward differentiates each chunk at once, and then drops its E.

That is three products at any N, for one chunk of E and the float32 sums of dW. The upstream
gradient comes too late to enter those sums, so it must be one number, or the weight frozen.
Backward applies it in place, which uses up what was saved.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from vp_xent.schedules import chunk, ranging
from vp_xent.schedules.step import Step
from vp_xent.schedules.weight_gradient import WeightGradient, allocate_spill


class Saved(NamedTuple):
    """The gradients for an upstream of 1. Those of a frozen input have no rows."""

    grad_hidden: Tensor  # [N, H]
    grad_weight: Tensor  # raw bytes, since a copy that took them for 16-bit floats could mar them
    spill: Tensor
    hidden_units: Tensor  # [N]: what each row is a multiple of; 0 marks an ignored token
    weight_unit: Tensor

    @classmethod
    def allocate(cls, step: Step) -> "Saved":
        tokens = step.tokens if step.call.trains_hidden else 0
        rows = len(step.weight) if step.call.trains_weight else 0
        return cls(
            step.empty(tokens, step.hidden_size, dtype=step.hidden.dtype),
            step.empty(rows, step.hidden_size * step.weight.itemsize, dtype=torch.uint8),
            allocate_spill(step),
            step.empty(tokens),
            step.empty(),
        )

    def gradients(self, step: Step) -> tuple[Tensor | None, Tensor | None]:
        return (
            self.grad_hidden.view(step.hidden.shape) if step.call.trains_hidden else None,
            self.grad_weight.view(step.weight.dtype) if step.call.trains_weight else None,
        )


def forward(step: Step, target: Tensor) -> tuple[Tensor, Saved]:
    tokens, record = step.open(target)
    saved, divisor = Saved.allocate(step), step.divisor(tokens, record)
    upstream = 1 / divisor
    unit = ranging.weight_unit(step, tokens, upstream)
    saved.weight_unit.fill_(1 if unit is None else unit)
    sums = _weight_gradient(step, saved, unit)
    if step.call.trains_hidden:
        saved.hidden_units[tokens.positions] = (tokens.labels >= 0).to(step.wide)

    e, scales = step.matrix(step.plan.chunk, step.classes), step.empty(step.plan.chunk, 4)
    losses = step.empty(step.tokens).zero_()
    for part in step.chunks(tokens, record):
        part = chunk.score(step, part, record, e, scales, losses)
        if not (live := len(part.labels)):
            break
        dx, factor = chunk.differentiate(step, part, e[:live], scales[:live], upstream, sums)
        if dx is not None:
            if step.hidden.dtype == torch.float16:
                factor = torch.ones_like(dx[:, 0]) if factor is None else factor
                units = ranging.unit_for(ranging.row_peaks(dx) * factor)
                saved.hidden_units[part.positions] *= units
                factor = factor / units
            step.kernels.scale(dx, factor, saved.grad_hidden, part)
        del dx

    if step.call.trains_hidden:
        step.zero_ignored(saved.grad_hidden, tokens, record.live)
    if sums is not None and not record.live:
        sums.clear()
    return step.reduce(losses, divisor), saved


def backward(step: Step, upstream: Tensor, saved: Saved) -> None:
    """Turn `saved.gradients` into the true gradients."""
    if len(saved.grad_hidden):
        factor = torch.where(saved.hidden_units == 0, 0, saved.hidden_units * upstream.flatten())
        step.kernels.scale(saved.grad_hidden, factor, saved.grad_hidden)
    if (sums := _weight_gradient(step, saved, saved.weight_unit)) is not None:
        sums.finish(upstream)


def _weight_gradient(step: Step, saved: Saved, unit: Tensor | None) -> WeightGradient | None:
    _, out = saved.gradients(step)
    return None if out is None else WeightGradient(step, out, saved.spill, unit)
