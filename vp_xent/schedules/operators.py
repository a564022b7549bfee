"""Forward and backward as one `torch.library` operator each.

Their outputs' shapes follow from the plan alone, so a compiler sees none of the waiting, looping
or sending inside. Each ends with the fields of `Operands` and of `Call`.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from types import ModuleType
from typing import Any, get_type_hints

import torch
from torch import Tensor

from vp_xent.call import Call, Operands
from vp_xent.kernels.interface import Tokens
from vp_xent.schedules import kept, streamed
from vp_xent.schedules.objectives import objective
from vp_xent.schedules.scores import Scores
from vp_xent.schedules.step import Step

_SCHEMA_TYPES = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    str: "str",
    int: "int",
    float: "float",
    bool: "bool",
    int | None: "int?",
    float | None: "float?",
    list[int]: "int[]",
    torch.dtype: "ScalarType",
}
ARGUMENTS = ", ".join(
    f"{_SCHEMA_TYPES[kind]} {name}"
    for name, kind in (get_type_hints(Operands) | get_type_hints(Call)).items()
)


def unflatten(arguments: Sequence[Any]) -> tuple[Operands, Call]:
    count = len(Operands._fields)
    return Operands(*arguments[:count]), Call(*arguments[count:])


def schedule_of(step: Step) -> ModuleType:
    """`kept` or `streamed`, which have the same names."""
    return streamed if step.plan.streamed else kept


def run_forward(step: Step) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
    with _setting(step.hidden.device):
        outputs: tuple[Sequence[Tensor], Sequence[Tensor]] = schedule_of(step).forward(step)
    return outputs


def run_backward(
    step: Step, upstreams: Sequence[Tensor | None], saved: Sequence[Tensor], buffer: Tensor | None
) -> Sequence[Tensor | None]:
    schedule = schedule_of(step)
    with _setting(step.hidden.device):
        gradients: Sequence[Tensor | None] = schedule.backward(
            step, upstreams, schedule.Saved(*saved), buffer
        )
    return gradients


def _setting(device: torch.device) -> ExitStack:
    """On `device` whichever is current, and with dtypes left alone."""
    stack = ExitStack()
    if device.type == "cuda" and device.index != torch.cuda.current_device():
        stack.enter_context(torch.cuda.device(device))
    if torch.is_autocast_enabled(device.type):
        stack.enter_context(torch.autocast(device.type, enabled=False))
    return stack


@torch.library.custom_op("vp_xent::forward", mutates_args=(), schema=f"({ARGUMENTS}) -> Tensor[]")
def forward(*arguments: Any) -> list[Tensor]:
    """The results, followed by the schedule's `Saved`."""
    results, saved = run_forward(Step(*unflatten(arguments)))
    return [*results, *saved]


@forward.register_fake
def _(*arguments: Any) -> list[Tensor]:
    step = Step(*unflatten(arguments))
    if step.gathers:
        ranks = len(step.call.bounds) - 1
        step.states = step.empty(ranks, *step.hidden.shape, dtype=step.call.dtype)
    slots = (step.empty(n, dtype=torch.int64) for n in (step.tokens, step.tokens, 1))
    tokens = step.furnish(Tokens(next(slots), next(slots), next(slots)))
    scores, divisor = Scores.allocate(step, tokens), step.empty()
    saved = schedule_of(step).Saved.allocate(step, tokens, scores, divisor)
    return [*objective(step, tokens).results(scores, divisor), *saved]


@torch.library.custom_op(
    "vp_xent::backward",
    mutates_args=("spent", "buffer"),
    schema="(Tensor(a!)[] spent, Tensor(b!)? buffer, Tensor[] saved, Tensor?[] upstreams, "
    f"{ARGUMENTS}) -> (Tensor, Tensor, Tensor)",
)
def backward(
    spent: list[Tensor],
    buffer: Tensor | None,
    saved: list[Tensor],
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


@backward.register_fake
def _(spent: Any, buffer: Any, saved: Any, upstreams: Any, *arguments: Any) -> tuple[Tensor, ...]:
    step = Step(*unflatten(arguments))
    call, hidden, weight, kept = step.call, step.hidden, step.weight, not step.plan.streamed
    return (
        hidden.new_empty(hidden.shape) if kept and call.trains_hidden else step.empty(0),
        weight.new_empty(weight.shape) if kept and call.returns_weight else step.empty(0),
        step.empty(weight.shape[0] * call.trains_bias),
    )
