"""The autograd formula that joins a schedule's forward and backward."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vp_xent.config import LossConfig, Operands, Targets
from vp_xent.core.head import Step
from vp_xent.ops import library
from vp_xent.reading import may_wait
from vp_xent.schedules import operators
from vp_xent.schedules.operators import TENSORS


def run(
    operands: Operands, targets: Targets, buffer: Tensor | None, call: LossConfig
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
    def forward(
        ctx: Any, buffer: Tensor | None, call: LossConfig, *tensors: Any
    ) -> tuple[Tensor, ...]:
        operands, targets = operators.grouped(tensors)
        # Ranks must plan alike, though the compiler may have taken N for dynamic on only some.
        if isinstance(targets.target.numel(), torch.SymInt) or (call.compiled and call.group):
            call = call._replace(dynamic=True)
        step = Step(operands, targets, call)
        results, saved = _forward(step)
        ctx.save_for_backward(*tensors, *saved)
        # The buffer is no saved tensor: other micro-batches may add to it in the meantime.
        ctx.buffer, ctx.call, ctx.plan = buffer, call, step.plan
        ctx.spent, ctx.finished = set(), None  # see `_saved_for`
        if call.top_k:
            ctx.mark_non_differentiable(*results[-2:])
        ctx.set_materialize_grads(False)  # a statistic that goes unused then costs nothing
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor | None) -> tuple[Tensor | None, ...]:
        library.refuse_second_derivative()
        tensors, wanted = ctx.saved_tensors, _wanted(ctx)
        operands, targets = operators.grouped(tensors)
        step = Step(operands, targets, ctx.call, ctx.plan)
        saved, finished = _saved_for(ctx, step, tensors[TENSORS:], grad_outputs, wanted)
        buffer = ctx.buffer if wanted[1] else None
        hidden, weight, bias = _backward(step, grad_outputs, saved, buffer, wanted, finished)
        if bias is not None and operands.bias is not None:
            bias = bias.to(operands.bias.dtype)
        return None, None, hidden, weight, bias, *[None] * (TENSORS - 3)


def _wanted(ctx: Any) -> list[bool]:
    """Return whether this pass asks for the gradient of hidden, of weight and of bias.

    `backward(inputs=...)` and `autograd.grad` may ask for fewer than require a gradient, but
    `needs_input_grad` does not tell. A compiled graph always computes all of them.
    """
    call = ctx.call
    trains = [call.hidden_requires_grad, call.weight_requires_grad, call.bias_requires_grad]
    if call.compiled or sum(trains) < 2 or torch.compiler.is_compiling():
        return trains
    edges = ctx.next_functions[ctx.buffer is not None :]  # one for each input that is a tensor
    return [on and _is_on_the_way(edges[index][0]) for index, on in enumerate(trains)]


def _is_on_the_way(node: Any) -> bool:
    try:
        return torch._C._will_engine_execute_node(node)
    except RuntimeError:  # It refuses only a leaf whose gradient `autograd.grad` is to return.
        return True


def _saved_for(
    ctx: Any,
    step: Step,
    saved: Sequence[Any],
    grad_outputs: Sequence[Tensor | None],
    wanted: Sequence[bool],
) -> tuple[Sequence[Any], bool]:
    """Return the `Saved` values for this pass, and whether E is already finished for it.

    Backward writes to what forward saved. A later pass on a retained graph repeats the forward,
    unless it is the other half of a split backward, as in a zero-bubble pipeline.
    """
    call = step.call
    if step.plan.streamed:  # each gradient is scaled in place, by itself
        in_place = {"hidden": wanted[0], "weight": wanted[1] and call.returns_weight}
        writes = {name for name, on in in_place.items() if on}
    else:
        writes = {"E"} if operators.schedule_of(step).overwritten(step) else set()

    earlier, ctx.finished = ctx.finished, None
    finished = earlier is not None and all(map(_are_equal, earlier.grad_outputs, grad_outputs))
    if finished:
        saved = earlier.saved
    elif writes & ctx.spent:
        saved = _forward(step)[1]
    ctx.spent |= writes
    is_half = (
        sum(wanted)
        < call.hidden_requires_grad + call.weight_requires_grad + call.bias_requires_grad
    )
    can_compare = is_half and "E" in writes and may_wait(step.hidden.device, call.host_sync)
    if can_compare and torch._C._autograd._get_current_graph_task_keep_graph():
        copies = [each if each is None else each.clone() for each in grad_outputs]
        ctx.finished = _Finished(saved, copies)
    return saved, finished


class _Finished(NamedTuple):
    """Saved values whose E is finished for these upstream gradients.

    They are held here since hooks, as of checkpointing, would unpack an unfinished copy.
    """

    saved: Sequence[Any]
    grad_outputs: Sequence[Tensor | None]


def _are_equal(first: Tensor | None, second: Tensor | None) -> bool:
    return first is second if first is None or second is None else torch.equal(first, second)


def _forward(step: Step) -> tuple[Sequence[Tensor], Sequence[Any]]:
    """The results and the schedule's `Saved`."""
    if not _is_traced(step):
        return operators.run_forward(step)
    operators.teach_flop_counters()
    return operators.separated(step, operators.forward(*step.operands, *step.targets, *step.call))


def _backward(
    step: Step,
    grad_outputs: Sequence[Tensor | None],
    saved: Sequence[Any],
    buffer: Tensor | None,
    wanted: list[bool],
    finished: bool,
) -> list[Tensor | None]:
    """The `wanted` gradients of hidden, weight and bias, the last one wide."""
    arguments, step = (*step.operands, *step.targets, *step.call), step.only_for(wanted)
    schedule, call = operators.schedule_of(step), step.call
    count = schedule.overwritten(step)
    # `data` hides the write from autograd's version check, for which `ctx.spent` stands in.
    spent, others = [each.data for each in saved[:count]], saved[count:]
    if _is_traced(step, buffer, *grad_outputs):
        operators.teach_flop_counters()
        returned = operators.backward(
            spent, buffer, others, grad_outputs, wanted, finished, *arguments
        )
    else:
        returned = operators.run_backward(step, grad_outputs, [*spent, *others], buffer, finished)
    left = schedule.gradients_in(step, schedule.Saved(*spent, *others))
    returns = call.hidden_requires_grad, call.returns_weight, call.bias_requires_grad
    return [
        (b if a is None else a) if on else None
        for a, b, on in zip(left, returned, returns, strict=True)
    ]


def _is_traced(step: Step, *others: Tensor | None) -> bool:
    return step.call.compiled or library.is_traced(*step.operands, *step.targets, *others)


# torch.compile cannot read `_Step`, whose backward keeps state. It can trace through an operator.
torch.library.define("vp_xent::step", f"(Tensor? buffer, {operators.ARGUMENTS}) -> Tensor[]")


@torch.library.impl("vp_xent::step", "CompositeImplicitAutograd")
def _(buffer: Tensor | None, *arguments: Any) -> list[Tensor]:
    operands, targets, call = operators.unflatten(arguments)
    return list(_Step.apply(buffer, call, *operands, *targets))
