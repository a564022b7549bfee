"""The kept schedule: forward stores the columns of E that fit, and backward recomputes the rest.

It serves any upstream gradient. With everything kept it is three products, and with nothing kept,
four. Where the upstream gradient only scales each row, forward finishes E and backward only reads
it. In a `detailed` call backward finishes it, in place.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from vp_xent.core import backward as chunk
from vp_xent.core.accumulators import BufferWgrad, Float32Wgrad
from vp_xent.core.forward import TokenResults
from vp_xent.core.head import Step
from vp_xent.core.objectives import objective
from vp_xent.kernels.api import Rows, StoredOffsets, Tokens, cut
from vp_xent.planner import MIN_BLOCK_N
from vp_xent.reading import may_wait
from vp_xent.schedules import directions, ranging
from vp_xent.schedules.hidden_gradient import DgradReducer
from vp_xent.schedules.opening import open_step
from vp_xent.sizes import ceil_div, pitch, spans

_host_copies = WeakTensorKeyDictionary()  # of a `Saved.live` that is on the device


class Saved(NamedTuple):
    """Sized by the plan, however many tokens are ignored. What a call does not need is None."""

    e: Tensor  # [N, kept columns and padding]
    origins: Tensor | None  # [1 + tiles, N]: the `StoredOffsets` values, while E is unfinished
    states: Tensor | None  # those that were gathered
    scales: Tensor
    details: Tensor | None
    positions: Tensor
    labels: Tensor
    summary: Tensor
    divisor: Tensor
    live: Tensor  # the slots that forward worked on; see `_live_slots`
    call_number: Tensor | None  # for the stamp on the sum of dX

    @classmethod
    def allocate(cls, step: Step, tokens: Tokens, scores: TokenResults, divisor: Tensor) -> "Saved":
        tiles = ceil_div(step.kept.stop, MIN_BLOCK_N)
        counted_on = divisor.device if step.call.compiled else "cpu"
        return cls(
            step.empty(step.tokens, pitch(step.kept.stop), dtype=step.call.dtype),
            step.empty(1 + tiles, step.tokens) if overwritten(step) else None,
            step.states if step.gathers else None,
            *scores[:2],
            *tokens[:3],
            divisor,
            torch.empty((), dtype=torch.int64, device=counted_on),
            step.empty(dtype=torch.int64) if step.sums_hidden else None,
        )

    def kept(self, step: Step, slots: slice) -> Tensor:
        """Those rows of E, without their padding."""
        e = cut(self.e, slots)
        return e if e.shape[1] == step.kept.stop else e.narrow(1, 0, step.kept.stop)


def overwritten(step: Step) -> int:
    """How many of the first fields of `Saved` backward writes to.

    An empty shard answers as the others do: it must join them if they repeat the forward.
    """
    return int(step.call.detailed and step.plan.kept > 0)


def forward(step: Step) -> tuple[list[Tensor], Saved]:
    tokens, record = open_step(step)
    goal, scores = objective(step, tokens), TokenResults.allocate(step, tokens)
    saved = Saved.allocate(step, tokens, scores, record.nan_if_invalid(goal.divisor()))
    for part in step.chunks(tokens, record):
        e = saved.kept(step, part.slots)
        part, stored = chunk.score(step, part, record, e, scores)
        if stored is not None and saved.origins is not None:
            _set_aside(stored, saved.origins[:, part.slots])
        else:
            rows = Rows(cut(scores.scales, part.slots))
            chunk.finish(step, part, cut(e, slice(0, part.size)), rows, stored)
        del stored
    if saved.call_number is not None:
        saved.call_number.copy_(record.call_number)
    saved.live.fill_(record.live)
    if step.call.compiled:
        _host_copies[saved.live] = record.live
    scores.blank_from(record.live)
    return goal.results(scores, saved.divisor), saved


def backward(
    step: Step,
    grad_outputs: Sequence[Tensor | None],
    saved: Saved,
    buffer: Tensor | None,
    finished: bool,
) -> list[Tensor | None]:
    """The gradients of hidden, weight and bias.

    `finished` says that an earlier backward has finished E for the same `grad_outputs`.
    """
    call, (live, divisor) = step.call, _live_slots(step, saved)
    if saved.states is not None:
        step.states = saved.states
    everyone = step.add_options(Tokens(saved.positions, saved.labels, saved.summary))
    tokens = everyone.part(0, live)
    scores = TokenResults(saved.scales, saved.details).part(tokens.slots)
    rows, factor = directions.rows_for(step, tokens, scores, grad_outputs, divisor)

    grad_weight = None
    sums: Float32Wgrad | BufferWgrad | None = None
    if buffer is not None:
        sums = BufferWgrad(step, buffer, ranging.weight_unit(step, tokens, factor))
    elif call.weight_requires_grad:
        grad_weight = step.empty(*step.weight.shape, dtype=step.weight.dtype)
        unit = ranging.weight_unit(step, tokens, factor)
        sums = Float32Wgrad(step, grad_weight, unit)
    hidden = None
    if call.hidden_requires_grad:
        stamped = _scored_upstreams(step, tokens, grad_outputs) if step.sums_hidden else None
        hidden = DgradReducer(step, live, saved.call_number, stamped)
    out = chunk.Gradients(
        hidden,
        sums,
        step.empty(step.weight.shape[0]).zero_() if call.bias_requires_grad else None,
    )
    for span in spans(0, live, step.plan.chunk):
        part, e = tokens.part(span.start, span.stop), saved.kept(step, span)
        if step.kept.stop and saved.origins is not None and not finished:
            origins = saved.origins[:, span]
            stored = StoredOffsets(origins[1:], origins[0] if step.probes else None)
            chunk.finish(step, part, e, rows.part(span), stored)
        chunk.differentiate(step, part, e, rows.part(span), cut(factor, span), out)
        if out.hidden is not None:
            out.hidden.store()

    if isinstance(sums, Float32Wgrad):
        if not live:
            sums.clear()
        sums.finish()
    if out.hidden is None:
        return [None, grad_weight, out.bias]
    return [out.hidden.finish(everyone, live), grad_weight, out.bias]


def gradients_in(step: Step, saved: Saved) -> list[Tensor | None]:
    """Those that backward leaves in what was saved, and does not return."""
    return [None, None, None]


def _scored_upstreams(
    step: Step, tokens: Tokens, grad_outputs: Sequence[Tensor | None]
) -> Tensor | None:
    """Return the upstream gradients of the scored tokens, all in one contiguous tensor."""
    given = [each for each in grad_outputs if each is not None]
    if not given or not given[0].dim():
        return given[0] if given else None
    by_token = [step.by_slot(each, tokens).unsqueeze(-1).flatten(1) for each in given]
    return torch.cat(by_token, 1).masked_fill_(tokens.labels[:, None] < 0, 0)


def _live_slots(step: Step, saved: Saved) -> tuple[int, Tensor]:
    """How many slots backward works on, and its divisor.

    A compiler may put forward in a CUDA graph, whose replay cannot write to the host. So a compiled
    call saves the count on the device, and reads it there only if it gets back another tensor.
    """
    call, live = step.call, saved.live
    if call.compiled and not may_wait(live.device, call.host_sync):
        # A forward that did wait has left part of E unwritten, which must not pass for a gradient.
        return step.tokens, torch.where(live == step.tokens, saved.divisor, torch.nan)
    known = _host_copies.get(live) if call.compiled else None
    return int(live) if known is None else known, saved.divisor


def _set_aside(stored: StoredOffsets, origins: Tensor) -> None:
    live = origins.shape[1]
    origins[1 : 1 + stored.offsets.shape[0]] = stored.offsets[:, :live]
    if stored.reference is not None:
        origins[0] = stored.reference[:live]
