"""Collectives with gradients, for code that passes between replicated and sharded values.

What follows a replicated value is the same on every rank, and so is that value's gradient.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed import ProcessGroup

from vp_xent import collectives
from vp_xent.kernels.interface import wide_type
from vp_xent.shard import VocabShard


class SumOfDisjoint(torch.autograd.Function):
    """The sum of terms of which only one is not zero at any place: exact in any dtype."""

    @staticmethod
    def forward(ctx: Any, term: Tensor, group: ProcessGroup) -> Tensor:
        return collectives.summed(term, group, term.dtype)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return upstream, None


class FanOut(torch.autograd.Function):
    """A replicated value that each rank is about to use on its own rows."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, group: ProcessGroup) -> Tensor:
        ctx.group = group
        return value.view_as(value)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return collectives.summed(upstream, ctx.group, wide_type(upstream.dtype)), None


class JoinClasses(torch.autograd.Function):
    """All ranks' columns side by side, for a shard from `VocabShard.split`."""

    @staticmethod
    def forward(ctx: Any, local: Tensor, shard: VocabShard) -> Tensor:
        ctx.columns = slice(shard.start, shard.stop)
        padded = F.pad(local, (0, shard._bounds[1] - local.shape[-1]))  # the first is the widest
        joined = collectives.all_gather(padded, shard.group).movedim(0, -2).flatten(-2)
        return joined[..., : shard.vocab_size].clone(memory_format=torch.contiguous_format)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return upstream[..., ctx.columns], None
