"""Collectives with gradients, for code that passes between replicated and sharded values.

What follows a replicated value is the same on every rank, and so is that value's gradient. Groups
go by their names.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from vp_xent.distributed import collectives, rank_check
from vp_xent.distributed.shard import VocabShard
from vp_xent.kernels.api import acc_dtype_of
from vp_xent.ops import library


class ReduceFromGroup(torch.autograd.Function):
    """The sum of terms of which only one is not zero at any place: exact in any dtype."""

    @staticmethod
    def forward(ctx: Any, term: Tensor, group: str) -> Tensor:
        total: Tensor = (_sum_operator if library.is_traced(term) else _sum)(term, group)
        return total

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        return grad_output, None


class CopyToGroup(torch.autograd.Function):
    """A replicated value that each rank is about to use on its own rows, plus `offset`.

    The second result is for `GatherFromGroup`, which hands back the 1-norm of the logits' gradient as
    its gradient. That goes into the stamp.
    """

    @staticmethod
    def forward(
        ctx: Any, value: Tensor, offset: Tensor, call_number: Tensor, host_sync: bool, group: str
    ) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(call_number)
        ctx.host_sync, ctx.group = host_sync, group
        return value + offset, value.new_zeros((), dtype=acc_dtype_of(value.dtype))

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor, size: Tensor) -> tuple[Tensor | None, ...]:
        library.refuse_second_derivative()
        term = grad_output.to(size.dtype)
        all_reduce = _stamped_sum_operator if library.is_traced(term) else _stamped_sum
        total = all_reduce(term, ctx.saved_tensors[0], size, ctx.host_sync, ctx.group)
        return total.to(grad_output.dtype), None, None, None, None


class GatherFromGroup(torch.autograd.Function):
    """All ranks' columns side by side, for a shard from `VocabShard.split`."""

    @staticmethod
    def forward(ctx: Any, local: Tensor, size: Tensor, shard: VocabShard) -> Tensor:
        ctx.columns, ctx.dtype = slice(shard.start, shard.stop), size.dtype
        padded = F.pad(local, (0, shard._bounds[1] - local.shape[-1]))  # the first is the widest
        join = _join_operator if library.is_traced(local) else _join
        joined: Tensor = join(padded, shard.vocab_size, shard._group_name)
        return joined

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor, None]:
        size = torch.linalg.vector_norm(grad_output, 1, dtype=acc_dtype_of(grad_output.dtype))
        return grad_output[..., ctx.columns], size.to(ctx.dtype), None


def _sum(term: Tensor, group: str) -> Tensor:
    """Each rank also sends a 1 in a place of its own, so an aborted collective shows as NaN."""
    resolved = collectives.resolve(group)
    assert resolved is not None
    message = F.pad(term.flatten(), (0, resolved.size()))
    total, present = message.split([term.numel(), resolved.size()])
    present[resolved.rank()].fill_(1)
    collectives.all_reduce_async(message, resolved)()
    return torch.where((present == 1).all(), total.view(term.shape), torch.nan)


def _stamped_sum(
    term: Tensor, call_number: Tensor, size: Tensor, host_sync: bool, group: str
) -> Tensor:
    resolved = collectives.resolve(group)
    assert resolved is not None
    return rank_check.stamped_sum(term, call_number, size, resolved, host_sync)


def _join(padded: Tensor, classes: int, group: str) -> Tensor:
    joined = collectives.all_gather(padded, collectives.resolve(group)).movedim(0, -2).flatten(-2)
    return joined[..., :classes].clone(memory_format=torch.contiguous_format)


_sum_operator = library.sending(
    "sum", "Tensor term, str group", "Tensor", _sum, lambda term, _: term.new_empty(term.shape)
)
_stamped_sum_operator = library.sending(
    "stamped_sum",
    "Tensor term, Tensor call_number, Tensor size, bool host_sync, str group",
    "Tensor",
    _stamped_sum,
    lambda term, *_: term.new_empty(term.shape),
)
_join_operator = library.sending(
    "join",
    "Tensor padded, int classes, str group",
    "Tensor",
    _join,
    lambda padded, classes, _: padded.new_empty(*padded.shape[:-1], classes),
)
