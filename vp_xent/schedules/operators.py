"""Forward and backward as one `torch.library` operator each.

Their outputs' shapes follow from the plan alone, so a compiler sees none of the waiting, looping
or sending inside. Each ends with the fields of `Operands`, `Targets` and `LossConfig`.
"""

from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from vp_xent.config import LossConfig, Operands, Targets
from vp_xent.core.forward import TokenResults
from vp_xent.core.head import Step
from vp_xent.core.objectives import objective
from vp_xent.ops.library import in_memory, schema_of, sending, setting
from vp_xent.schedules import kept, streamed

Saved = Sequence[Tensor | None]  # the fields of a schedule's own `Saved`

ARGUMENTS = schema_of(Operands, Targets, LossConfig)
TENSORS = len(Operands._fields) + len(Targets._fields)
_ABSENT = torch.bool  # the dtype of an output that stands for None


def grouped(tensors: Sequence[Any]) -> tuple[Operands, Targets]:
    count = len(Operands._fields)
    return Operands(*tensors[:count]), Targets(*tensors[count:TENSORS])


def unflatten(arguments: Sequence[Any]) -> tuple[Operands, Targets, LossConfig]:
    return *grouped(arguments), LossConfig(*arguments[TENSORS:])


def schedule_of(step: Step) -> ModuleType:
    """`kept` or `streamed`, which have the same names."""
    return streamed if step.plan.streamed else kept


def run_forward(step: Step) -> tuple[Sequence[Tensor], Saved]:
    with setting(step.hidden.device):
        outputs: tuple[Sequence[Tensor], Saved] = schedule_of(step).forward(step)
    return outputs


def run_backward(
    step: Step,
    grad_outputs: Sequence[Tensor | None],
    saved: Saved,
    buffer: Tensor | None,
    finished: bool,
) -> Sequence[Tensor | None]:
    schedule = schedule_of(step)
    grad_outputs = [None if each is None else in_memory(each) for each in grad_outputs]
    with setting(step.hidden.device):
        gradients: Sequence[Tensor | None] = schedule.backward(
            step, grad_outputs, schedule.Saved(*saved), buffer, finished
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
    scores, divisor = TokenResults.allocate(step, tokens), step.empty()
    saved = schedule_of(step).Saved.allocate(step, tokens, scores, divisor)
    return _joined(step, objective(step, tokens).results(scores, divisor), saved)


def _backward(
    spent: list[Tensor],
    buffer: Tensor | None,
    saved: list[Tensor | None],
    grad_outputs: list[Tensor | None],
    wanted: list[bool],
    finished: bool,
    *arguments: Any,
) -> tuple[Tensor, ...]:
    """The gradients of hidden, weight and bias, the last one wide.

    `spent` and `saved` make up `Saved`. A gradient that is not wanted, or is left in `spent` or
    added to `buffer`, comes back empty.
    """
    step = Step(*unflatten(arguments)).only_for(wanted)
    gradients = run_backward(step, grad_outputs, [*spent, *saved], buffer, finished)
    return tuple(step.empty(0) if gradient is None else gradient for gradient in gradients)


def _fake_backward(
    spent: Any,
    buffer: Any,
    saved: Any,
    grad_outputs: Any,
    wanted: Any,
    finished: Any,
    *arguments: Any,
) -> tuple[Tensor, ...]:
    step = Step(*unflatten(arguments)).only_for(wanted)
    call, hidden, weight, kept = step.call, step.hidden, step.weight, not step.plan.streamed
    return (
        hidden.new_empty(hidden.shape) if kept and call.hidden_requires_grad else step.empty(0),
        weight.new_empty(weight.shape) if kept and call.returns_weight else step.empty(0),
        step.empty(weight.shape[0] if call.bias_requires_grad else 0),
    )


forward = sending("forward", ARGUMENTS, "Tensor[]", _forward, _fake_forward)
backward = sending(
    "backward",
    f"Tensor(a!)[] spent, Tensor(b!)? buffer, Tensor?[] saved, Tensor?[] grad_outputs, "
    f"bool[] wanted, bool finished, {ARGUMENTS}",
    "(Tensor, Tensor, Tensor)",
    _backward,
    _fake_backward,
    *("spent", "buffer"),
)


def teach_flop_counters() -> None:
    """Give each active FlopCounterMode the formulas for the two operators.

    They count the GEMMs of a dense head, as an MFU needs, whatever is recomputed or ignored. To
    register them once would mean importing that module, and with it Triton, in every program.
    """
    for mode in () if torch.compiler.is_compiling() else _get_current_dispatch_mode_stack():
        if (formulas := getattr(getattr(mode, "counter", None), "flop_registry", None)) is not None:
            formulas[torch.ops.vp_xent.forward_after] = _forward_flops
            formulas[torch.ops.vp_xent.backward_after] = _backward_flops


def _forward_flops(previous: object, *arguments: Any, out_val: object) -> int:
    operands, targets = grouped(arguments)
    return 2 * targets.target.numel() * operands.weight.numel()


def _backward_flops(previous: object, *arguments: Any, out_val: object) -> int:
    _, _, _, _, (dgrad, wgrad, _), _, *arguments_of_forward = arguments
    return int(dgrad + wgrad) * _forward_flops(previous, *arguments_of_forward, out_val=out_val)
