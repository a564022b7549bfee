"""What the parts of a schedule share: one call's operands, plan, backend and group."""

import itertools
import math
from collections.abc import Iterator
from functools import cached_property

import torch
from torch import Tensor

from vp_xent import agreement, collectives, kernels
from vp_xent.call import Call, Operands
from vp_xent.kernels.interface import Classes, Form, Gathering, Tokens, cut, headroom, wide_type
from vp_xent.plan import Plan, make_plan
from vp_xent.schedules.demands import problem_of
from vp_xent.sizes import pitch, spans


class Step:
    """Making one reads shapes only."""

    def __init__(self, operands: Operands, call: Call, plan: Plan | None = None) -> None:
        self.operands, self.call = operands, call
        self.hidden, self.weight = operands.hidden, operands.weight
        self.states = self.hidden
        """All tokens' hidden states. In sequence mode, they are yet to be gathered."""
        self.tokens, self.hidden_size = operands.target.numel(), self.weight.shape[1]
        self.wide = wide_type(call.dtype)
        self.group = collectives.resolve(call.group)
        self.gathers = call.hidden_mode == "sequence"
        self.sums_hidden = call.trains_hidden and call.hidden_mode != "partial"

        real = [min(bound, call.vocab_size) for bound in call.bounds]
        widths = [stop - start for start, stop in itertools.pairwise(real)]
        self.start, self.width = real[call.rank], widths[call.rank]  # padding rows are never read
        self.own_tokens = math.prod(self.hidden.shape[:-1])
        first = call.rank * self.own_tokens if self.gathers else 0
        self.own = slice(first, first + self.own_tokens)
        """The positions of the tokens in `hidden`."""

        self.form = Form(
            squash=None if call.softcap is None else call.logit_scale / call.softcap,
            moment="entropy" if call.entropy else "weighted" if call.label_smoothing else "",
            top_k=call.top_k,
        )
        self.lift = headroom(call.dtype)
        self.probes = not (self.lift or self.form.moment)
        """Whether E is stored against a reference, so that most rows need no mending."""

        self.plan = plan or make_plan(
            problem_of(operands, call, self.form, max(widths)), call.memory_budget
        )
        self.kept = slice(0, min(self.plan.kept, self.width))
        self.blocks = spans(self.kept.stop, self.width, self.plan.block)  # of the other columns
        self.kernels = kernels.load(call.backend, self.plan.scratch)

    def furnish(self, tokens: Tokens) -> Tokens:
        """Add what the options give each slot."""
        call, operands = self.call, self.operands
        size = (call.softcap or call.logit_scale) / call.temperature
        if operands.temperatures is not None:
            temperatures = self.by_slot(operands.temperatures.to(self.wide), tokens)
            tokens = tokens._replace(gain=size / temperatures)
        elif call.softcap or size != 1:
            tokens = tokens._replace(gain=self.empty(tokens.size).fill_(size))
        if operands.candidates is not None:
            labels, candidates = tokens.labels[:, None], self.by_slot(operands.candidates, tokens)
            named = torch.cat([labels, candidates], 1).masked_fill_(labels < 0, -1)
            tokens = tokens._replace(named=named)
        return tokens

    def by_slot(self, values: Tensor, tokens: Tokens) -> Tensor:
        """From a tensor shaped like `target`, or with one more dimension, the slots' entries."""
        trailing = values.shape[self.operands.target.dim() :]
        return values.reshape(self.tokens, *trailing)[tokens.positions]

    def chunks(self, tokens: Tokens, record: agreement.Record) -> Iterator[Tokens]:
        """Forward's chunks. The wait, during the first, may shorten or cancel the others."""
        first = 0
        while first < record.live:
            yield tokens.part(first, min(first + self.plan.chunk, record.live))
            first += self.plan.chunk

    def gathering(self, tokens: Tokens, factor: Tensor | None = None) -> Gathering:
        """The job that makes an operand of the hidden states of `tokens`."""
        table, row_of = self._table
        rows = tokens.positions if row_of is None else row_of[tokens.positions]
        return Gathering(
            table, rows, tokens.labels, self.matrix(tokens.size, self.hidden_size), factor
        )

    def x(self, tokens: Tokens, factor: Tensor | None = None) -> Tensor:
        job = self.gathering(tokens, factor)
        self.kernels.gather(job)
        return job.out

    def classes(self, columns: slice) -> Classes:
        """Those of this rank's classes, with their weight as it was passed."""
        weight, start = cut(self.weight, columns), self.start + columns.start
        ids = slice(start, self.start + columns.stop)
        smoothed = cut(self.class_weight, ids) if self.form.moment else None
        return Classes(weight, start, self.form, cut(self._bias, columns), smoothed)

    def operand(self, columns: slice) -> Classes:
        """The same, ready for a product: their weight is a view, unless autocast applies."""
        classes = self.classes(columns)
        if self.weight.dtype == self.call.dtype:
            return classes
        if self.plan.streamed:  # cast once, not for each chunk
            return classes._replace(weight=self._whole_operand[columns])
        return classes._replace(weight=classes.weight.to(self.call.dtype))

    def empty(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """Uninitialised memory, wide unless `dtype` says otherwise."""
        return self.hidden.new_empty(shape, dtype=dtype or self.wide)

    def matrix(self, rows: int, columns: int) -> Tensor:
        """An uninitialised operand, with its rows padded."""
        padded = self.empty(rows, pitch(columns), dtype=self.call.dtype)
        return padded if pitch(columns) == columns else padded[:, :columns]

    @cached_property
    def class_weight(self) -> Tensor | None:
        """Of the whole vocabulary; wide and contiguous."""
        given = self.operands.class_weight
        return None if given is None else given.to(self.wide).contiguous()

    @cached_property
    def _bias(self) -> Tensor | None:
        given = self.operands.bias
        return None if given is None else given.to(self.call.dtype).to(self.wide).contiguous()

    @cached_property
    def _whole_operand(self) -> Tensor:
        return self.weight[: self.width].to(self.call.dtype)

    @cached_property
    def _table(self) -> tuple[Tensor, Tensor | None]:
        return _as_table(self.states)


def _as_table(states: Tensor) -> tuple[Tensor, Tensor | None]:
    """`states` as a matrix, without a copy; and each token's row, if not simply its position.

    Where the token dimensions do not merge, as after a transpose or a slice, the matrix has a row
    at every address where a token could start, and the index picks the real ones.
    """
    *shape, width = states.shape
    dimensions = [(n, s) for n, s in zip(shape, states.stride(), strict=False) if n > 1]
    if all(outer == n * inner for (_, outer), (n, inner) in itertools.pairwise(dimensions)):
        return states if len(shape) == 1 else states.view(-1, width), None
    unit = math.gcd(*(stride for _, stride in dimensions))
    row_of = torch.zeros((), dtype=torch.int64, device=states.device)
    for n, stride in dimensions:
        row_of = row_of[..., None] + torch.arange(n, device=row_of.device) * (stride // unit)
    rows = 1 + sum((n - 1) * (stride // unit) for n, stride in dimensions)
    return states.as_strided((rows, width), (unit, states.stride(-1))), row_of.flatten()
