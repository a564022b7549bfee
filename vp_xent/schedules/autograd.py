"""The autograd formula that joins the two operators."""

from typing import Any

import torch
from torch import Tensor

from vp_xent.call import Call, Operands
from vp_xent.schedules import operators
from vp_xent.schedules.step import Step


def run(operands: Operands, buffer: Tensor | None, call: Call) -> list[Tensor]:
    """The call's results, attached to the graph."""
    if call.compiled:
        return list(torch.ops.vp_xent.step(buffer, *operands, *call))
    return list(_Step.apply(buffer, call, *operands))


class _Step(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, buffer: Tensor | None, call: Call, *operands: Any) -> tuple[Tensor, ...]:
        step = Step(Operands(*operands), call)
        ctx.schedule = operators.schedule_of(step)
        ctx.overwritten, ctx.used_up = ctx.schedule.overwritten(step), False
        # Not a saved tensor: other micro-batches may add to it before this one's backward.
        ctx.buffer, ctx.call = buffer, call
        results, saved = _forward(ctx, operands)
        ctx.save_for_backward(*operands, *saved)
        if call.top_k:
            ctx.mark_non_differentiable(*results[-2:])
        ctx.set_materialize_grads(False)  # a statistic that goes unused then costs nothing
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *upstreams: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "vp_xent's functions have no second derivative: create_graph must be False"
            )
        tensors, count = ctx.saved_tensors, len(Operands._fields)
        operands, saved, call = Operands(*tensors[:count]), tensors[count:], ctx.call
        if ctx.used_up:  # by an earlier backward on a retained graph
            saved = _forward(ctx, operands)[1]
        ctx.used_up = ctx.overwritten > 0
        # `data` hides the write from autograd's version check, for which `used_up` stands in.
        spent, others = [each.data for each in saved[: ctx.overwritten]], saved[ctx.overwritten :]
        returned = operators.backward(spent, ctx.buffer, others, upstreams, *operands, *call)

        left = ctx.schedule.gradients_in(operands, call, ctx.schedule.Saved(*spent, *others))
        hidden, weight, bias = (b if a is None else a for a, b in zip(left, returned, strict=True))
        return (
            None,
            None,
            hidden if call.trains_hidden else None,
            weight if call.trains_weight and not call.buffered else None,
            bias.to(operands.bias.dtype)
            if call.trains_bias and operands.bias is not None
            else None,
            *[None] * (count - 3),
        )


def _forward(ctx: Any, operands: tuple[Any, ...]) -> tuple[list[Tensor], list[Tensor]]:
    outputs = operators.forward(*operands, *ctx.call)
    saved = len(ctx.schedule.Saved._fields)
    return outputs[:-saved], outputs[-saved:]


# torch.compile cannot read `_Step`, whose backward keeps state. It can trace through an operator.
torch.library.define("vp_xent::step", f"(Tensor? buffer, {operators.ARGUMENTS}) -> Tensor[]")


@torch.library.impl("vp_xent::step", "CompositeImplicitAutograd")
def _(buffer: Tensor | None, *arguments: Any) -> list[Tensor]:
    operands, call = operators.unflatten(arguments)
    return list(_Step.apply(buffer, call, *operands))
