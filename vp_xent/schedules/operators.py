"""The schedules as `torch.library` operators, and the autograd formula that joins them.

Forward is one operator and so is either schedule's backward. Their outputs' shapes follow from
the plan alone, so a compiler sees none of the waiting, looping or sending inside.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, get_type_hints

import torch
from torch import Tensor

from vp_xent.options import Call
from vp_xent.schedules import kept, streamed
from vp_xent.schedules.step import Step

_SCHEMA_TYPES = {
    str: "str",
    int: "int",
    bool: "bool",
    int | None: "int?",
    list[int]: "int[]",
    torch.dtype: "ScalarType",
}
_CALL = ", ".join(f"{_SCHEMA_TYPES[kind]} {name}" for name, kind in get_type_hints(Call).items())


def loss(hidden: Tensor, weight: Tensor, target: Tensor, call: Call) -> Tensor:
    result: Tensor = _forward(hidden, weight, target, *call)[0]
    return result


@contextmanager
def _running(hidden: Tensor, weight: Tensor, call: tuple[Any, ...]) -> Iterator[Step]:
    """A step, on its tensors' device whichever is current, and with its dtypes left alone."""
    on_device = torch.cuda.device(hidden.device) if hidden.is_cuda else nullcontext()
    with on_device, torch.autocast(hidden.device.type, enabled=False):
        yield Step(hidden, weight, Call(*call))


@torch.library.custom_op(
    "vp_xent::forward",
    mutates_args=(),
    schema=f"(Tensor hidden, Tensor weight, Tensor target, {_CALL}) -> Tensor[]",
)
def _forward(hidden: Tensor, weight: Tensor, target: Tensor, *call: Any) -> list[Tensor]:
    """The result, followed by the schedule's `Saved`."""
    with _running(hidden, weight, call) as step:
        result, saved = (streamed.forward if step.plan.streamed else kept.forward)(step, target)
    return [result, *saved]


@_forward.register_fake
def _(hidden: Tensor, weight: Tensor, target: Tensor, *call: Any) -> list[Tensor]:
    step = Step(hidden, weight, Call(*call))
    saved = (streamed.Saved.allocate if step.plan.streamed else kept.Saved.allocate)(step)
    return [step.reduce(step.empty(step.tokens), step.empty()), *saved]


@torch.library.custom_op(
    "vp_xent::kept_backward",
    mutates_args=(),
    schema=f"(Tensor upstream, Tensor hidden, Tensor weight, Tensor[] saved, {_CALL}) "
    "-> (Tensor, Tensor)",
)
def _kept_backward(
    upstream: Tensor, hidden: Tensor, weight: Tensor, saved: list[Tensor], *call: Any
) -> tuple[Tensor, ...]:
    """Both gradients; that of a frozen input is empty."""
    with _running(hidden, weight, call) as step:
        gradients = kept.backward(step, upstream, kept.Saved(*saved))
    return tuple(step.empty(0) if gradient is None else gradient for gradient in gradients)


@_kept_backward.register_fake
def _(
    upstream: Tensor, hidden: Tensor, weight: Tensor, saved: list[Tensor], *call: Any
) -> tuple[Tensor, ...]:
    checked = Call(*call)
    inputs = (hidden, checked.trains_hidden), (weight, checked.trains_weight)
    return tuple(
        like.new_empty(like.shape) if trains else upstream.new_empty(0) for like, trains in inputs
    )


@torch.library.custom_op(
    "vp_xent::streamed_backward",
    mutates_args=("gradients",),
    schema="(Tensor upstream, Tensor hidden, Tensor weight, Tensor(a!)[] gradients, "
    f"Tensor[] saved, {_CALL}) -> ()",
)
def _streamed_backward(
    upstream: Tensor,
    hidden: Tensor,
    weight: Tensor,
    gradients: list[Tensor],
    saved: list[Tensor],
    *call: Any,
) -> None:
    """`gradients` are the first two fields of `streamed.Saved`, and `saved` the others."""
    with _running(hidden, weight, call) as step:
        streamed.backward(step, upstream, streamed.Saved(*gradients, *saved))


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.call, ctx.used_up = inputs[3:], False
    ctx.save_for_backward(*inputs[:3], *output[1:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)  # or autograd would make zeros the size of E


def _backward(ctx: Any, upstreams: list[Tensor | None]) -> tuple[Tensor | None, ...]:
    if torch.is_grad_enabled():
        raise RuntimeError(
            "vp_xent.linear_cross_entropy has no second derivative: create_graph must be False"
        )
    hidden, weight, target, *saved = ctx.saved_tensors
    upstream, call = upstreams[0], Call(*ctx.call)
    step = Step(hidden, weight, call)
    if upstream is None:
        grad_hidden = grad_weight = None
    elif step.plan.streamed:
        if ctx.used_up:  # by an earlier backward on a retained graph
            saved = _forward(hidden, weight, target, *call)[1:]
        ctx.used_up = True
        # `data` hides the write from autograd's version check, for which `used_up` stands in.
        gradients = [tensor.data for tensor in saved[:2]]
        _streamed_backward(upstream, hidden, weight, gradients, saved[2:], *call)
        grad_hidden, grad_weight = streamed.Saved(*gradients, *saved[2:]).gradients(step)
    else:
        grad_hidden, grad_weight = _kept_backward(upstream, hidden, weight, saved, *call)
    return (
        grad_hidden if call.trains_hidden else None,
        grad_weight if call.trains_weight else None,
        *[None] * (1 + len(call)),
    )


_forward.register_autograd(_backward, setup_context=_save)
