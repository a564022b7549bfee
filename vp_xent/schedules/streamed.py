"""The streamed schedule: forward differentiates each chunk at once, and then drops its E.

That is three products at any N, for one chunk of E and the sums of dW. The upstream
gradient comes too late to enter those sums, so it must be one number, or weight and bias frozen.
Backward applies it in place, which uses up what was saved.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from vp_xent.core import backward as chunk
from vp_xent.core.accumulators import BlockScaledWgrad, Float32Wgrad, add_sums, allocate_spill
from vp_xent.core.forward import TokenResults
from vp_xent.core.head import Step
from vp_xent.core.objectives import Loss
from vp_xent.kernels.api import Tokens
from vp_xent.schedules import directions, ranging
from vp_xent.schedules.hidden_gradient import DgradReducer
from vp_xent.schedules.opening import open_step


class Saved(NamedTuple):
    """The gradients for an upstream of 1. Those of a frozen input have no rows."""

    grad_hidden: Tensor  # [own tokens, H]
    grad_weight: Tensor  # raw bytes, since a copy that took them for 16-bit floats could mar them
    spill: Tensor  # from `allocate_spill`; or all the sums, if they are bound for a buffer
    grad_bias: Tensor  # wide
    hidden_units: Tensor  # [N]: what each row is a multiple of; 0 marks an ignored token
    weight_unit: Tensor

    @classmethod
    def allocate(cls, step: Step, *_: object) -> "Saved":
        call, rows = step.call, step.weight.shape[0]
        row_bytes = step.hidden_size * step.weight.itemsize
        return cls(
            step.empty(
                step.own_tokens if call.hidden_requires_grad else 0,
                step.hidden_size,
                dtype=step.hidden.dtype,
            ),
            step.empty(rows if call.returns_weight else 0, row_bytes, dtype=torch.uint8),
            step.empty(step.width, step.hidden_size) if call.buffered else allocate_spill(step),
            step.empty(rows if call.bias_requires_grad else 0),
            step.empty(step.tokens if call.hidden_requires_grad else 0),
            step.empty(),
        )


def overwritten(step: Step) -> int:
    """How many of the first fields of `Saved` backward writes to."""
    return 2


def forward(step: Step) -> tuple[list[Tensor], Saved]:
    tokens, record = open_step(step)
    goal, scores, saved = (
        Loss(step, tokens),
        TokenResults.allocate(step, tokens),
        Saved.allocate(step),
    )
    divisor, one = record.nan_if_invalid(goal.divisor()), step.empty().fill_(1)
    unit = _weight_unit(step, tokens, goal, divisor)
    saved.weight_unit.fill_(1 if unit is None else unit)

    hidden = None
    if step.call.hidden_requires_grad:
        saved.hidden_units[tokens.positions] = (tokens.labels >= 0).to(step.wide)
        units = saved.hidden_units if step.hidden.dtype == torch.float16 else None
        hidden = DgradReducer(step, record.live, record.call_number, None, saved.grad_hidden, units)
    sums = _weight_gradient(step, saved, unit)
    out = chunk.Gradients(
        hidden, sums, saved.grad_bias.zero_() if step.call.bias_requires_grad else None
    )

    whole_e = step.matrix(step.plan.chunk, step.width)
    for part in step.chunks(tokens, record):
        part, stored = chunk.score(step, part, record, whole_e, scores)
        if not part.size:
            break
        e, own = whole_e[: part.size], scores.part(part.slots)
        rows, factor = directions.rows_for(step, part, own, [one], divisor)
        chunk.finish(step, part, e, rows, stored)
        del stored
        chunk.differentiate(step, part, e, rows, factor, out)
        if hidden is not None:
            hidden.store()

    if hidden is not None:
        hidden.finish(tokens, record.live)
    if sums is not None and not record.live:
        sums.clear()
    scores.blank_from(record.live)
    return goal.results(scores, divisor), saved


def backward(
    step: Step,
    grad_outputs: Sequence[Tensor | None],
    saved: Saved,
    buffer: Tensor | None,
    finished: bool,
) -> list[Tensor | None]:
    """Turn `gradients_in(saved)` into the true gradients, and return that of the bias."""
    grad_output = step.empty().zero_() if grad_outputs[0] is None else grad_outputs[0]
    if step.call.hidden_requires_grad and saved.grad_hidden.shape[0]:
        units = saved.hidden_units
        factor = torch.where(units == 0, 0, units * grad_output.flatten())[step.own]
        step.kernels.scale(saved.grad_hidden, factor, saved.grad_hidden)
    if buffer is not None:
        add_sums(step, saved.spill, saved.weight_unit * grad_output, buffer)
    elif (sums := _weight_gradient(step, saved, saved.weight_unit)) is not None:
        sums.finish(grad_output)
    if not step.call.bias_requires_grad:
        return [None, None, None]
    grad_bias = saved.grad_bias * grad_output
    grad_bias[step.width :].zero_()  # padding, even for an upstream that is not finite
    return [None, None, grad_bias]


def gradients_in(step: Step, saved: Saved) -> list[Tensor | None]:
    """Those that backward leaves in what was saved, and does not return."""
    call = step.call
    return [
        saved.grad_hidden.view(step.hidden.shape) if call.hidden_requires_grad else None,
        saved.grad_weight.view(step.weight.dtype) if call.returns_weight else None,
        None,
    ]


def _weight_unit(step: Step, tokens: Tokens, goal: Loss, divisor: Tensor) -> Tensor | None:
    """It must hold for all chunks, so it comes from a bound on their factors."""
    if not step.lift:
        return None
    bound = directions.chained(step, tokens, goal.bound(divisor))
    return ranging.weight_unit(step, tokens, bound / 2**step.lift)


def _weight_gradient(
    step: Step, saved: Saved, unit: Tensor | None
) -> Float32Wgrad | BlockScaledWgrad | None:
    out = saved.spill if step.call.buffered else gradients_in(step, saved)[1]
    if out is None:
        return None
    if step.plan.packed:
        return BlockScaledWgrad(step, out, saved.spill)
    return Float32Wgrad(step, out, unit, saved.spill)
