"""Forward and backward as one `torch.library` operator each.

Their outputs' shapes follow from the plan alone, so a compiler sees none of the waiting, looping
or sending inside. Each ends with the fields of `Operands`, `Targets` and `Call`.
"""

from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from vp_xent.call import Call, Operands, Targets
from vp_xent.schedules import kept, streamed
from vp_xent.schedules.dispatch import in_memory, schema_of, sending, setting
from vp_xent.schedules.objectives import objective
from vp_xent.schedules.scores import Scores
from vp_xent.schedules.step import Step

Saved = Sequence[Tensor | None]  # the fields of a schedule's own `Saved`

ARGUMENTS = schema_of(Operands, Targets, Call)
TENSORS = len(Operands._fields) + len(Targets._fields)
_ABSENT = torch.bool  # the dtype of an output that stands for None


def grouped(tensors: Sequence[Any]) -> tuple[Operands, Targets]:
    count = len(Operands._fields)
    return Operands(*tensors[:count]), Targets(*tensors[count:TENSORS])


def unflatten(arguments: Sequence[Any]) -> tuple[Operands, Targets, Call]:
    return *grouped(arguments), Call(*arguments[TENSORS:])


def schedule_of(step: Step) -> ModuleType:
    """`kept` or `streamed`, which have the same names."""
    return streamed if step.plan.streamed else kept


def run_forward(step: Step) -> tuple[Sequence[Tensor], Saved]:
    with setting(step.hidden.device):
        outputs: tuple[Sequence[Tensor], Saved] = schedule_of(step).forward(step)
    return outputs


def run_backward(
    step: Step, upstreams: Sequence[Tensor | None], saved: Saved, buffer: Tensor | None
) -> Sequence[Tensor | None]:
    schedule = schedule_of(step)
    upstreams = [None if each is None else in_memory(each) for each in upstreams]
    with setting(step.hidden.device):
        gradients: Sequence[Tensor | None] = schedule.backward(
            step, upstreams, schedule.Saved(*saved), buffer
        )
    return gradients


def separated(step: Step, outputs: Sequence[Tensor]) -> tuple[Sequence[Tensor], Saved]:
    """From the outputs of `forward`, what `run_forward` gives."""
    count = len(schedule_of(step).Saved._fields)
    return outputs[:-count], [None if each.dtype == _ABSENT else each for each in outputs[-count:]]


def _joined(step: Step, results: Sequence[Tensor], saved: Saved) -> list[Tensor]:
    return [*results, *(step.empty(0, dtype=_ABSENT) if each is None else each for each in saved)]


def _forward(*arguments: Any) -> list[Tensor]:
    step = Step(*unflatten(arguments))
    return _joined(step, *run_forward(step))


def _fake_forward(*arguments: Any) -> list[Tensor]:
    step = Step(*unflatten(arguments))
    if step.gathers:
        ranks = len(step.call.bounds) - 1
        step.states = step.empty(ranks, *step.hidden.shape, dtype=step.call.dtype)
    tokens = step.pretend()
    scores, divisor = Scores.allocate(step, tokens), step.empty()
    saved = schedule_of(step).Saved.allocate(step, tokens, scores, divisor)
    return _joined(step, objective(step, tokens).results(scores, divisor), saved)


def _backward(
    spent: list[Tensor],
    buffer: Tensor | None,
    saved: list[Tensor | None],
    upstreams: list[Tensor | None],
    *arguments: Any,
) -> tuple[Tensor, ...]:
    """The gradients of hidden, weight and bias, the last one wide.

    `spent` and `saved` make up `Saved`. A gradient that is not wanted, or is left in `spent` or
    added to `buffer`, comes back empty.
    """
    step = Step(*unflatten(arguments))
    gradients = run_backward(step, upstreams, [*spent, *saved], buffer)
    return tuple(step.empty(0) if gradient is None else gradient for gradient in gradients)


def _fake_backward(
    spent: Any, buffer: Any, saved: Any, upstreams: Any, *arguments: Any
) -> tuple[Tensor, ...]:
    step = Step(*unflatten(arguments))
    call, hidden, weight, kept = step.call, step.hidden, step.weight, not step.plan.streamed
    return (
        hidden.new_empty(hidden.shape) if kept and call.trains_hidden else step.empty(0),
        weight.new_empty(weight.shape) if kept and call.returns_weight else step.empty(0),
        step.empty(weight.shape[0] if call.trains_bias else 0),
    )


forward = sending("forward", ARGUMENTS, "Tensor[]", _forward, _fake_forward)
backward = sending(
    "backward",
    f"Tensor(a!)[] spent, Tensor(b!)? buffer, Tensor?[] saved, Tensor?[] upstreams, {ARGUMENTS}",
    "(Tensor, Tensor, Tensor)",
    _backward,
    _fake_backward,
    *("spent", "buffer"),
)
