"""The kept schedule: forward stores the columns of E that fit, and backward recomputes the rest.

It serves any upstream gradient. With everything kept it is three products, and with nothing kept,
four. Backward only reads what was saved, so a retained graph can run it again.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from vp_xent.kernels.interface import Tokens
from vp_xent.schedules import chunk, ranging
from vp_xent.schedules.step import Step
from vp_xent.schedules.weight_gradient import WeightGradient, allocate_spill
from vp_xent.sizes import pitch, spans


class Saved(NamedTuple):
    """Sized by the plan, however many tokens are ignored."""

    e: Tensor  # [N, kept columns and padding]
    scales: Tensor
    positions: Tensor
    labels: Tensor
    scored: Tensor
    live: Tensor  # on the host: the slots that forward worked on
    divisor: Tensor

    @classmethod
    def allocate(
        cls, step: Step, tokens: Tokens | None = None, divisor: Tensor | None = None
    ) -> "Saved":
        """Without `tokens` and `divisor`, only the shapes mean anything."""
        n = step.tokens
        return cls(
            step.empty(n, pitch(step.kept.stop), dtype=step.call.dtype),
            step.empty(n, 4),
            step.empty(n, dtype=torch.int64) if tokens is None else tokens.positions,
            step.empty(n, dtype=torch.int64) if tokens is None else tokens.labels,
            step.empty(1, dtype=torch.int64) if tokens is None else tokens.scored,
            torch.empty((), dtype=torch.int64, device="cpu"),
            step.empty() if divisor is None else divisor,
        )


def forward(step: Step, target: Tensor) -> tuple[Tensor, Saved]:
    tokens, record = step.open(target)
    saved = Saved.allocate(step, tokens, step.divisor(tokens, record))
    e, losses = saved.e[:, step.kept], step.empty(step.tokens).zero_()
    for part in step.chunks(tokens, record):
        chunk.score(step, part, record, e[part.slots], saved.scales[part.slots], losses)
    saved.live.fill_(record.live)
    return step.reduce(losses, saved.divisor), saved


def backward(step: Step, upstream: Tensor, saved: Saved) -> tuple[Tensor | None, Tensor | None]:
    tokens, live = Tokens(saved.positions, saved.labels, saved.scored), int(saved.live)
    upstream = upstream / saved.divisor
    if step.call.reduction == "none":
        upstream = upstream.flatten()[tokens.positions]
    upstream = upstream.expand(step.tokens)

    grad_hidden = grad_weight = sums = None
    if step.call.trains_weight:
        grad_weight = step.empty(*step.weight.shape, dtype=step.weight.dtype)
        unit = ranging.weight_unit(step, tokens, upstream)
        sums = WeightGradient(step, grad_weight, allocate_spill(step), unit)
    for span in spans(0, live, step.plan.chunk):
        part, e = tokens.part(span.start, span.stop), saved.e[span, step.kept]
        dx, factor = chunk.differentiate(step, part, e, saved.scales[span], upstream[span], sums)
        if dx is not None:
            if grad_hidden is None:  # no sooner, so that it can take the products' memory
                grad_hidden = _hidden_gradient(step)
            step.kernels.scale(dx, factor, grad_hidden, part)
        del dx
    if sums is not None:
        if not live:
            sums.clear()
        sums.finish()
    if step.call.trains_hidden:
        grad_hidden = _hidden_gradient(step) if grad_hidden is None else grad_hidden
        step.zero_ignored(grad_hidden, tokens, live)
        grad_hidden = grad_hidden.view(step.hidden.shape)
    return grad_hidden, grad_weight


def _hidden_gradient(step: Step) -> Tensor:
    return step.empty(step.tokens, step.hidden_size, dtype=step.hidden.dtype)
