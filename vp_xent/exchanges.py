"""Collectives with gradients, for code that passes between replicated and sharded values.

What follows a replicated value is the same on every rank, and so is that value's gradient. Groups
go by their names.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from vp_xent import collectives
from vp_xent.kernels.interface import wide_type
from vp_xent.schedules import dispatch
from vp_xent.shard import VocabShard


class SumOfDisjoint(torch.autograd.Function):
    """The sum of terms of which only one is not zero at any place: exact in any dtype."""

    @staticmethod
    def forward(ctx: Any, term: Tensor, group: str) -> Tensor:
        total: Tensor = (_sum_operator if dispatch.is_traced(term) else _sum)(term, group)
        return total

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return upstream, None


class FanOut(torch.autograd.Function):
    """A replicated value that each rank is about to use on its own rows, plus `offset`."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, offset: Tensor, group: str) -> Tensor:
        ctx.group = group
        return value + offset

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        dispatch.refuse_second_derivative()
        term = upstream.to(wide_type(upstream.dtype))
        total = (_sum_operator if dispatch.is_traced(term) else _sum)(term, ctx.group)
        return total.to(upstream.dtype), None, None


class JoinClasses(torch.autograd.Function):
    """All ranks' columns side by side, for a shard from `VocabShard.split`."""

    @staticmethod
    def forward(ctx: Any, local: Tensor, shard: VocabShard) -> Tensor:
        ctx.columns = slice(shard.start, shard.stop)
        padded = F.pad(local, (0, shard._bounds[1] - local.shape[-1]))  # the first is the widest
        join = _join_operator if dispatch.is_traced(local) else _join
        joined: Tensor = join(padded, shard.vocab_size, shard._group_name)
        return joined

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return upstream[..., ctx.columns], None


def _sum(term: Tensor, group: str) -> Tensor:
    total = term.clone(memory_format=torch.contiguous_format)
    if (resolved := collectives.resolve(group)) is not None:
        collectives.start_sum(total, resolved)()
    return total


def _join(padded: Tensor, classes: int, group: str) -> Tensor:
    joined = collectives.all_gather(padded, collectives.resolve(group)).movedim(0, -2).flatten(-2)
    return joined[..., :classes].clone(memory_format=torch.contiguous_format)


_sum_operator = dispatch.sending(
    "sum", "Tensor term, str group", "Tensor", _sum, lambda term, _: term.new_empty(term.shape)
)
_join_operator = dispatch.sending(
    "join",
    "Tensor padded, int classes, str group",
    "Tensor",
    _join,
    lambda padded, classes, _: padded.new_empty(*padded.shape[:-1], classes),
)
