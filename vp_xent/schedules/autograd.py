"""The autograd formula that joins a schedule's forward and backward."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from vp_xent.call import Call, Operands, Targets
from vp_xent.schedules import dispatch, operators
from vp_xent.schedules.operators import TENSORS
from vp_xent.schedules.step import Step


def run(
    operands: Operands, targets: Targets, buffer: Tensor | None, call: Call
) -> Sequence[Tensor]:
    """The call's results, attached to the graph."""
    results: Sequence[Tensor]
    if call.compiled:
        results = torch.ops.vp_xent.step(buffer, *operands, *targets, *call)
    else:
        results = _Step.apply(buffer, call, *operands, *targets)
    return results


class _Step(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, buffer: Tensor | None, call: Call, *tensors: Any) -> tuple[Tensor, ...]:
        operands, targets = operators.grouped(tensors)
        # Ranks must plan alike, though the compiler may have taken N for dynamic on only some.
        if isinstance(targets.target.numel(), torch.SymInt) or (call.compiled and call.group):
            call = call._replace(dynamic=True)
        step = Step(operands, targets, call)
        results, saved = _forward(step)
        ctx.save_for_backward(*tensors, *saved)
        # The buffer is no saved tensor: other micro-batches may add to it in the meantime.
        ctx.buffer, ctx.call, ctx.plan, ctx.used_up = buffer, call, step.plan, False
        if call.top_k:
            ctx.mark_non_differentiable(*results[-2:])
        ctx.set_materialize_grads(False)  # a statistic that goes unused then costs nothing
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *upstreams: Tensor | None) -> tuple[Tensor | None, ...]:
        dispatch.refuse_second_derivative()
        tensors = ctx.saved_tensors
        (operands, targets), saved = operators.grouped(tensors), tensors[TENSORS:]
        if ctx.used_up:  # by an earlier backward on a retained graph
            saved = _forward(Step(operands, targets, ctx.call, ctx.plan))[1]
        step = Step(operands, targets, ctx.call, ctx.plan)
        ctx.used_up = operators.schedule_of(step).overwritten(step) > 0
        hidden, weight, bias = _backward(step, upstreams, saved, ctx.buffer)
        if bias is not None and operands.bias is not None:
            bias = bias.to(operands.bias.dtype)
        return None, None, hidden, weight, bias, *[None] * (TENSORS - 3)


def _forward(step: Step) -> tuple[Sequence[Tensor], Sequence[Any]]:
    """The results and the schedule's `Saved`."""
    if not _is_traced(step):
        return operators.run_forward(step)
    return operators.separated(step, operators.forward(*step.operands, *step.targets, *step.call))


def _backward(
    step: Step, upstreams: Sequence[Tensor | None], saved: Sequence[Any], buffer: Tensor | None
) -> list[Tensor | None]:
    """The gradients of hidden, weight and bias, the last one wide."""
    schedule, call = operators.schedule_of(step), step.call
    count = schedule.overwritten(step)
    # `data` hides the write from autograd's version check, for which `used_up` stands in.
    spent, others = [each.data for each in saved[:count]], saved[count:]
    if _is_traced(step, buffer, *upstreams):
        arguments = *step.operands, *step.targets, *call
        returned = operators.backward(spent, buffer, others, upstreams, *arguments)
    else:
        returned = operators.run_backward(step, upstreams, [*spent, *others], buffer)
    left = schedule.gradients_in(step, schedule.Saved(*spent, *others))
    wanted = call.trains_hidden, call.returns_weight, call.trains_bias
    return [
        (b if a is None else a) if on else None
        for a, b, on in zip(left, returned, wanted, strict=True)
    ]


def _is_traced(step: Step, *others: Tensor | None) -> bool:
    return step.call.compiled or dispatch.is_traced(*step.operands, *step.targets, *others)


# torch.compile cannot read `_Step`, whose backward keeps state. It can trace through an operator.
torch.library.define("vp_xent::step", f"(Tensor? buffer, {operators.ARGUMENTS}) -> Tensor[]")


@torch.library.impl("vp_xent::step", "CompositeImplicitAutograd")
def _(buffer: Tensor | None, *arguments: Any) -> list[Tensor]:
    operands, targets, call = operators.unflatten(arguments)
    return list(_Step.apply(buffer, call, *operands, *targets))
