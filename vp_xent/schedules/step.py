"""What every part of a schedule needs to know about the call it serves."""

import itertools
import math
from collections.abc import Iterator
from functools import cached_property

import torch
from torch import Tensor

from vp_xent import agreement, collectives, kernels
from vp_xent.kernels.interface import Tokens, wide_type
from vp_xent.options import Call
from vp_xent.plan import Problem, make_plan
from vp_xent.sizes import pitch, spans


class Step:
    """One call's operands, plan, backend and group. Making one reads shapes only."""

    def __init__(self, hidden: Tensor, weight: Tensor, call: Call) -> None:
        self.hidden, self.weight, self.call = hidden, weight, call
        self.tokens, self.hidden_size = math.prod(hidden.shape[:-1]), weight.shape[1]
        self.wide = wide_type(call.dtype)
        self.group = collectives.resolve(call.group)

        real = [min(bound, call.vocab_size) for bound in call.bounds]
        widths = [stop - start for start, stop in itertools.pairwise(real)]
        rank = collectives.rank(self.group)
        self.start, self.classes = real[rank], widths[rank]  # padding rows are never read

        problem = Problem(
            tokens=self.tokens,
            hidden_size=self.hidden_size,
            classes=max(widths),
            ranks=len(widths),
            operand_bytes=call.dtype.itemsize,
            hidden_bytes=hidden.itemsize,
            weight_bytes=weight.itemsize,
            casts_weight=weight.dtype != call.dtype,
            trains_hidden=call.trains_hidden,
            trains_weight=call.trains_weight,
            per_token=call.reduction == "none",
            copies_saved=call.compiled,
        )
        self.plan = make_plan(problem, call.memory_budget)
        self.kept = slice(0, min(self.plan.kept, self.classes))
        self.blocks = spans(self.kept.stop, self.classes, self.plan.block)  # of the other columns
        self.kernels = kernels.load(call.backend, self.plan.scratch)

    def open(self, target: Tensor) -> tuple[Tokens, agreement.Record]:
        """Give each token its slot, and send this rank's record."""
        call = self.call
        tokens, summary = self.kernels.sort(
            target.reshape(-1).long().contiguous(), call.ignore_index
        )
        statement = {
            "hidden's shape": list(self.hidden.shape),
            "hidden's dtype": str(self.hidden.dtype),
            "weight's dtype": str(self.weight.dtype),
            **{name: str(value) for name, value in call._asdict().items()},
            "bounds": agreement.brief(call.bounds),
            "group": None,  # its name is each process's own
        }
        record = agreement.Record(
            summary,
            {_WORDING.get(name, name): value for name, value in statement.items()},
            self.group,
            name="target",
            slots=self.tokens,
            vocab_size=call.vocab_size,
            host_sync=call.host_sync,
        )
        if not self.tokens or not self.kernels.reads_count:  # else `chunk.score` waits, later
            record.wait()
        return tokens, record

    def divisor(self, tokens: Tokens, record: agreement.Record) -> Tensor:
        """What the losses are divided by. Being NaN, it spoils the gradients along with them."""
        if self.call.reduction == "mean":
            return record.poison(tokens.scored[0].clamp(min=1).to(self.wide))
        return record.poison(self.empty().fill_(1))

    def reduce(self, losses: Tensor, divisor: Tensor) -> Tensor:
        per_token = self.call.reduction == "none"
        return (losses.view(self.hidden.shape[:-1]) if per_token else losses.sum()) / divisor

    def chunks(self, tokens: Tokens, record: agreement.Record) -> Iterator[Tokens]:
        """Forward's chunks. The wait, during the first, may shorten or cancel the others."""
        first = 0
        while first < record.live:
            yield tokens.part(first, min(first + self.plan.chunk, record.live))
            first += self.plan.chunk

    def zero_ignored(self, grad_hidden: Tensor, tokens: Tokens, live: int) -> None:
        """Fill in the rows of the tokens that no chunk has dealt with."""
        if live < self.tokens:
            grad_hidden.index_fill_(0, tokens.positions[live:], 0)

    def x(self, tokens: Tokens, factor: Tensor | None = None) -> Tensor:
        """The hidden states of `tokens` as an operand, with zeros in the blank slots."""
        table, row_of = self._table
        rows = tokens.positions if row_of is None else row_of[tokens.positions]
        x = self.matrix(len(rows), self.hidden_size)
        self.kernels.gather(table, rows, tokens.labels, x, factor)
        return x

    def w(self, columns: slice) -> Tensor:
        """The weight's rows for `columns` as an operand: a view, unless autocast applies."""
        if self.plan.streamed:  # cast once, not for each chunk
            return self._whole_operand[columns]
        return self.weight[columns].to(self.call.dtype)

    def empty(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """Uninitialised memory, wide unless `dtype` says otherwise."""
        return self.hidden.new_empty(shape, dtype=dtype or self.wide)

    def matrix(self, rows: int, columns: int) -> Tensor:
        """An uninitialised operand, with its rows padded."""
        return self.empty(rows, pitch(columns), dtype=self.call.dtype)[:, :columns]

    @cached_property
    def _whole_operand(self) -> Tensor:
        return self.weight[: self.classes].to(self.call.dtype)

    @cached_property
    def _table(self) -> tuple[Tensor, Tensor | None]:
        """`hidden` as a matrix, without a copy; and each token's row, if not simply its position.

        Where the token dimensions do not merge, as after a transpose or a slice, the matrix has
        a row at every address where a token could start, and the index picks the real ones.
        """
        dimensions = [
            (n, s)
            for n, s in zip(self.hidden.shape[:-1], self.hidden.stride(), strict=False)
            if n > 1
        ]
        if all(outer == n * inner for (_, outer), (n, inner) in itertools.pairwise(dimensions)):
            return self.hidden.view(self.tokens, self.hidden_size), None
        unit = math.gcd(*(stride for _, stride in dimensions))
        row_of = torch.zeros((), dtype=torch.int64, device=self.hidden.device)
        for n, stride in dimensions:
            row_of = row_of[..., None] + torch.arange(n, device=row_of.device) * (stride // unit)
        rows = 1 + sum((n - 1) * (stride // unit) for n, stride in dimensions)
        table = self.hidden.as_strided((rows, self.hidden_size), (unit, self.hidden.stride(-1)))
        return table, row_of.flatten()


# How an error calls those fields of `Call` that are not named after an argument.
_WORDING = {
    "dtype": "the dtype after autocast",
    "trains_hidden": "whether hidden gets a gradient",
    "trains_weight": "whether weight gets a gradient",
    "compiled": "whether torch.compile traced the call",
    "bounds": "where shard cuts the vocabulary",
}
