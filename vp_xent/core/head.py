"""What the parts of a schedule share: one call's operands, plan and backend."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property

from torch import Tensor

from vp_xent.config import LossConfig, Operands, Targets
from vp_xent.core.batch import Scoring
from vp_xent.distributed import rank_check
from vp_xent.kernels.api import RowGather, Tokens, VocabBlock, cut, fp16_shift
from vp_xent.planner import Plan, make_plan, shared_plan
from vp_xent.schedules.demands import problem_of
from vp_xent.sizes import pitch, spans
from vp_xent.tables import as_matrix


class Step(Scoring):
    """Of a head, whose logits come from a product."""

    def __init__(
        self, operands: Operands, targets: Targets, call: LossConfig, plan: Plan | None = None
    ) -> None:
        super().__init__(targets, call)
        self.operands, self.hidden, self.weight = operands, operands.hidden, operands.weight
        self.states = self.hidden
        """All tokens' hidden states. In sequence mode, they are yet to be gathered."""
        self.hidden_size = self.weight.shape[1]
        self.gathers = call.hidden_mode == "sequence"
        self.sums_hidden = call.hidden_requires_grad and call.hidden_mode != "partial"

        self.own_tokens = math.prod(self.hidden.shape[:-1])
        first = call.rank * self.own_tokens if self.gathers else 0
        self.own = slice(first, first + self.own_tokens)
        """The positions of the tokens in `hidden`."""

        self.lift = fp16_shift(call.dtype)
        self.probes = not (self.lift or self.form.moment)
        """Whether E is stored against a reference, so that most rows need no mending."""

        self.plan = plan or self._make_plan()
        self.kept = slice(0, min(self.plan.kept, self.width))
        self.blocks = spans(self.kept.stop, self.width, self.plan.block)  # of the other columns
        self.scratch = self.plan.scratch

    def only_for(self, wanted: Sequence[bool]) -> "Step":
        """Return this step with the same plan, but only the `wanted` gradients of the operands."""
        call, (hidden, weight, bias) = self.call, wanted
        if (hidden, weight, bias) == (
            call.hidden_requires_grad,
            call.weight_requires_grad,
            call.bias_requires_grad,
        ):
            return self
        call = call._replace(
            hidden_requires_grad=hidden, weight_requires_grad=weight, bias_requires_grad=bias
        )
        call = call._replace(buffered=call.buffered and weight)
        return Step(self.operands, self.targets, call, self.plan)

    def chunks(self, tokens: Tokens, record: rank_check.Header) -> Iterator[Tokens]:
        """Forward's chunks. The wait, during the first, may shorten or cancel the others."""
        first = 0
        while first < record.live:
            yield tokens.part(first, min(first + self.plan.chunk, record.live))
            first += self.plan.chunk

    def gathering(self, tokens: Tokens, factor: Tensor | None = None) -> RowGather:
        """The job that makes an operand of the hidden states of `tokens`."""
        table, row_of = self._table
        rows = tokens.positions if row_of is None else row_of[tokens.positions]
        return RowGather(
            table, rows, tokens.labels, self.matrix(tokens.size, self.hidden_size), factor
        )

    def x(self, tokens: Tokens, factor: Tensor | None = None) -> Tensor:
        job = self.gathering(tokens, factor)
        self.kernels.gather(job)
        return job.out

    def classes(self, columns: slice) -> VocabBlock:
        """Those of this rank's classes, with their weight as it was passed."""
        weight, start = cut(self.weight, columns), self.start + columns.start
        ids = slice(start, self.start + columns.stop)
        smoothed = cut(self.class_weight, ids) if self.form.moment else None
        return VocabBlock(weight, start, self.form, cut(self._bias, columns), smoothed)

    def operand(self, columns: slice) -> VocabBlock:
        """The same, ready for a product: their weight is a view, unless autocast applies."""
        classes = self.classes(columns)
        if self.weight.dtype == self.call.dtype:
            return classes
        if self.plan.streamed:  # cast once, not for each chunk
            return classes._replace(weight=self._whole_operand[columns])
        return classes._replace(weight=classes.weight.to(self.call.dtype))

    def matrix(self, rows: int, columns: int, room: Tensor | None = None) -> Tensor:
        """An uninitialised operand, with its rows padded: in the flat `room`, if it fits there."""
        width, dtype = pitch(columns), self.call.dtype
        if room is not None and room.nbytes >= rows * width * dtype.itemsize:
            padded = room.view(dtype)[: rows * width].view(rows, width)
        else:
            padded = self.empty(rows, width, dtype=dtype)
        return padded if width == columns else padded[:, :columns]

    def _make_plan(self) -> Plan:
        def plan_for(tokens: int) -> Plan:
            values = self.operands, self.targets, self.call, self.form
            return make_plan(problem_of(tokens, *values, max(self.widths)), self.call.memory_budget)

        return shared_plan(plan_for, self.tokens) if self.call.dynamic else plan_for(self.tokens)

    @cached_property
    def _bias(self) -> Tensor | None:
        given = self.operands.bias
        return None if given is None else given.to(self.call.dtype).to(self.wide).contiguous()

    @cached_property
    def _whole_operand(self) -> Tensor:
        return self.weight[: self.width].to(self.call.dtype)

    @cached_property
    def _table(self) -> tuple[Tensor, Tensor | None]:
        return as_matrix(self.states)
