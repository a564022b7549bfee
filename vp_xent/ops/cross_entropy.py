"""The loss on logits that already exist: forward reads them, and backward reads them and writes.

Between those two passes it is the fused loss's own code.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from vp_xent import kernels
from vp_xent.config import LossConfig, Targets
from vp_xent.core.batch import Scoring
from vp_xent.core.forward import TokenResults, pool
from vp_xent.core.objectives import Loss
from vp_xent.kernels.api import Tokens, cut
from vp_xent.kernels.passes import Logits, Passes
from vp_xent.ops import library
from vp_xent.schedules import directions
from vp_xent.schedules.opening import open_call
from vp_xent.tables import Table

_TARGETS = len(Targets._fields)
_ARGUMENTS = f"Tensor logits, {library.schema_of(Targets, LossConfig)}"


def run(logits: Tensor, targets: Targets, call: LossConfig) -> Tensor:
    """The loss, attached to the graph."""
    loss: Tensor
    if call.compiled:
        loss = torch.ops.vp_xent.logit_loss(logits, *targets, *call)
    else:
        loss = _Loss.apply(call, logits, *targets)
    return loss


class _Saved(NamedTuple):
    scales: Tensor
    details: Tensor  # empty, unless the call is `detailed`
    positions: Tensor
    labels: Tensor
    summary: Tensor
    divisor: Tensor


class _Pass(Scoring):
    def __init__(self, logits: Tensor, *arguments: Any) -> None:
        super().__init__(Targets(*arguments[:_TARGETS]), LossConfig(*arguments[_TARGETS:]))
        self.logits, self.scratch = logits, 0

    @property
    def passes(self) -> Passes:
        return kernels.load_passes(self.backend)

    def forward(self) -> list[Tensor]:
        """The loss, followed by `_Saved`."""
        with library.setting(self.logits.device):
            tokens, record = open_call(self, {"logits": self.logits})
            scores = TokenResults.allocate(self, tokens)
            partial_stats = (
                self.passes.read(self._logits_of(tokens), tokens) if self.tokens else None
            )
            if self.group is not None:
                record.wait()  # before a collective whose size could differ
            if partial_stats is not None:
                pool(self, tokens, partial_stats, None, None, scores)
            outputs = self.outputs(tokens, scores, record.nan_if_invalid)
            record.wait()  # else last, with all the work queued
        return outputs

    def outputs(self, tokens: Tokens, scores: TokenResults, nan_if_invalid: Any) -> list[Tensor]:
        goal = Loss(self, tokens)
        details = self.empty(0) if scores.details is None else scores.details
        divisor = nan_if_invalid(goal.divisor())
        return [
            *goal.results(scores, divisor),
            *_Saved(scores.scales, details, *tokens[:3], divisor),
        ]

    def backward(self, grad_output: Tensor, saved: _Saved, out: Tensor) -> Tensor:
        if not out.numel():
            return out
        with library.setting(out.device):
            tokens = self.add_options(Tokens(saved.positions, saved.labels, saved.summary))
            scores = TokenResults(saved.scales, saved.details if self.call.detailed else None)
            grad_outputs = [library.in_memory(grad_output)]
            rows, factor = directions.rows_for(self, tokens, scores, grad_outputs, saved.divisor)
            table = Table.of(out, tokens.positions)
            self.passes.differentiate(self._logits_of(tokens), tokens, rows, factor, table)
        return out

    def _logits_of(self, tokens: Tokens) -> Logits:
        own = slice(self.start, self.start + self.width)
        smoothed = cut(self.class_weight, own) if self.form.moment else None
        table = Table.of(self.logits, tokens.positions)
        return Logits(table, self.width, self.start, self.form, smoothed)


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: LossConfig, logits: Tensor, *targets: Any) -> Tensor:
        arguments: tuple[Any, ...] = logits, *targets, *call
        traced = call.compiled or library.is_traced(logits, *targets)
        loss, *saved = (forward if traced else _forward)(*arguments)
        ctx.save_for_backward(logits, *targets, *saved)
        ctx.call, ctx.used_up = call, False
        ctx.overwrites = (
            call.inplace_backward
            and not traced
            and not _saves_through_hooks()
            and not _producer_saved_through_hooks(logits.grad_fn)
        )
        if ctx.overwrites:
            # Autograd runs the lowest number last, so other users of the logits see them intact.
            ctx._set_sequence_nr(0)
        return loss

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        library.refuse_second_derivative()
        if ctx.used_up:
            raise RuntimeError(
                "the first backward gave up the logits: a second needs inplace_backward=False"
            )
        logits, *tensors = ctx.saved_tensors
        ctx.used_up = ctx.call.inplace_backward  # even where it gets memory of its own
        arguments, saved = (logits, *tensors[:_TARGETS], *ctx.call), _Saved(*tensors[_TARGETS:])
        if ctx.call.compiled or library.is_traced(logits, grad_output, *tensors):
            gradient = backward(grad_output, list(saved), *arguments)
        elif ctx.overwrites:
            # Whatever else has saved the logits must now raise, and not read a gradient.
            torch.autograd.graph.increment_version(logits)
            gradient = _Pass(*arguments).backward(grad_output, saved, logits.detach())
        else:
            gradient = _Pass(*arguments).backward(grad_output, saved, torch.empty_like(logits))
        return None, gradient, *[None] * _TARGETS


def _saves_through_hooks() -> bool:
    """As under checkpointing. Autograd then checks no version, and would miss an overwrite."""
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks(""):
            return False
    except RuntimeError:
        return True


def _producer_saved_through_hooks(node: Any) -> bool:
    """Return whether the operation that made the logits, or their base, saved a tensor that way.

    Looking through a few operations covers views, and steps that work in place.
    """
    for _ in range(8):
        if node is None:
            break
        for name in [name for name in dir(node) if name.startswith("_raw_saved_")]:
            saved = getattr(node, name)
            if any(each.unpack_hook for each in (saved if isinstance(saved, tuple) else [saved])):
                return True
        node = node.next_functions[0][0] if node.next_functions else None
    return False


def _forward(*arguments: Any) -> list[Tensor]:
    return _Pass(*arguments).forward()


def _fake_forward(*arguments: Any) -> list[Tensor]:
    step = _Pass(*arguments)
    tokens = step.pretend()
    return step.outputs(tokens, TokenResults.allocate(step, tokens), lambda divisor: divisor)


forward = library.sending("logit_loss_forward", _ARGUMENTS, "Tensor[]", _forward, _fake_forward)


@torch.library.custom_op(
    "vp_xent::logit_loss_backward",
    mutates_args=(),
    schema=f"(Tensor grad_output, Tensor[] saved, {_ARGUMENTS}) -> Tensor",
)
def backward(grad_output: Tensor, saved: list[Tensor], logits: Tensor, *others: Any) -> Tensor:
    return _Pass(logits, *others).backward(
        grad_output, _Saved(*saved), logits.new_empty(logits.shape)
    )


@backward.register_fake
def _(grad_output: Tensor, saved: list[Tensor], logits: Tensor, *others: Any) -> Tensor:
    return logits.new_empty(logits.shape)


# As for `autograd._Step`, torch.compile gets an operator that it can trace through.
torch.library.define("vp_xent::logit_loss", f"({_ARGUMENTS}) -> Tensor")


@torch.library.impl("vp_xent::logit_loss", "CompositeImplicitAutograd")
def _(logits: Tensor, *others: Any) -> Tensor:
    loss: Tensor = _Loss.apply(LossConfig(*others[_TARGETS:]), logits, *others[:_TARGETS])
    return loss
