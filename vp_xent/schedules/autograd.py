"""The autograd formula that joins a schedule's forward and backward.

An eager step calls them directly. On a small shard it is bound by the host, of whose time the
dispatch of two operators would take a fifth. Whatever traces a step gets the operators.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from vp_xent.call import Call, Operands
from vp_xent.schedules import operators
from vp_xent.schedules.step import Step

_OPERANDS = len(Operands._fields)


def run(operands: Operands, buffer: Tensor | None, call: Call) -> Sequence[Tensor]:
    """The call's results, attached to the graph."""
    results: Sequence[Tensor]
    if call.compiled:
        results = torch.ops.vp_xent.step(buffer, *operands, *call)
    else:
        results = _Step.apply(buffer, call, *operands)
    return results


class _Step(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, buffer: Tensor | None, call: Call, *operands: Any) -> tuple[Tensor, ...]:
        step = Step(Operands(*operands), call)
        results, saved = _forward(step)
        ctx.save_for_backward(*operands, *saved)
        # The buffer is no saved tensor: other micro-batches may add to it in the meantime.
        ctx.buffer, ctx.call, ctx.plan, ctx.used_up = buffer, call, step.plan, False
        if call.top_k:
            ctx.mark_non_differentiable(*results[-2:])
        ctx.set_materialize_grads(False)  # a statistic that goes unused then costs nothing
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *upstreams: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("vp_xent has no second derivative: create_graph must be False")
        tensors = ctx.saved_tensors
        operands, saved = Operands(*tensors[:_OPERANDS]), tensors[_OPERANDS:]
        if ctx.used_up:  # by an earlier backward on a retained graph
            saved = _forward(Step(operands, ctx.call, ctx.plan))[1]
        step = Step(operands, ctx.call, ctx.plan)
        ctx.used_up = operators.schedule_of(step).overwritten(step) > 0
        hidden, weight, bias = _backward(step, upstreams, saved, ctx.buffer)
        if bias is not None and operands.bias is not None:
            bias = bias.to(operands.bias.dtype)
        return None, None, hidden, weight, bias, *[None] * (_OPERANDS - 3)


def _forward(step: Step) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
    """The results and the schedule's `Saved`."""
    if not _is_traced(step):
        return operators.run_forward(step)
    outputs = operators.forward(*step.operands, *step.call)
    saved = len(operators.schedule_of(step).Saved._fields)
    return outputs[:-saved], outputs[-saved:]


def _backward(
    step: Step, upstreams: Sequence[Tensor | None], saved: Sequence[Tensor], buffer: Tensor | None
) -> list[Tensor | None]:
    """The gradients of hidden, weight and bias, the last one wide."""
    schedule, call = operators.schedule_of(step), step.call
    count = schedule.overwritten(step)
    # `data` hides the write from autograd's version check, for which `used_up` stands in.
    spent, others = [each.data for each in saved[:count]], saved[count:]
    if _is_traced(step):
        returned = operators.backward(spent, buffer, others, upstreams, *step.operands, *call)
    else:
        returned = operators.run_backward(step, upstreams, [*spent, *others], buffer)
    left = schedule.gradients_in(step, schedule.Saved(*spent, *others))
    wanted = call.trains_hidden, call.returns_weight, call.trains_bias
    return [
        (b if a is None else a) if on else None
        for a, b, on in zip(left, returned, wanted, strict=True)
    ]


def _is_traced(step: Step) -> bool:
    """By a compiler, with fake tensors, or by a mode, which may replay what it has seen."""
    real = type(step.hidden) in (Tensor, nn.Parameter) and not step.hidden.is_meta
    return (
        step.call.compiled
        or not real
        or torch.compiler.is_compiling()
        or is_in_torch_dispatch_mode()
    )


# torch.compile cannot read `_Step`, whose backward keeps state. It can trace through an operator.
torch.library.define("vp_xent::step", f"(Tensor? buffer, {operators.ARGUMENTS}) -> Tensor[]")


@torch.library.impl("vp_xent::step", "CompositeImplicitAutograd")
def _(buffer: Tensor | None, *arguments: Any) -> list[Tensor]:
    operands, call = operators.unflatten(arguments)
    return list(_Step.apply(buffer, call, *operands))
