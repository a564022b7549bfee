"""Shift the labels along the sequence, and reorder the tokens for sequence parallelism."""

from typing import NamedTuple

import torch
from torch import Tensor

from vp_xent.config import ceil_div
from vp_xent.distributed.dtensor import padded


def shifted(values: Tensor, dim: int, last: int) -> Tensor:
    """Give each position along `dim` the value of the next one, and the last position `last`."""
    if not values.numel():
        return values
    first, later = values.split([1, values.shape[dim] - 1], dim)
    return torch.cat([later, torch.full_like(first, last)], dim)


class SequenceSplit(NamedTuple):
    """Says how the tokens are sharded over the ranks under sequence parallelism."""

    num_ranks: int
    dim: int
    length: int  # This is the global size of `dim`. The last slices may end in padding.

    def to_rank_order(self, values: Tensor, padding: int = 0) -> Tensor:
        """Reorder [..., length, ...] as an all-gather would, to [ranks, ..., piece, ...]."""
        piece = ceil_div(self.length, self.num_ranks)
        values = padded(values, self.dim, self.num_ranks * piece, padding)
        return torch.unflatten(values, self.dim, (self.num_ranks, piece)).movedim(self.dim, 0)

    def from_rank_order(self, values: Tensor) -> Tensor:
        """Undo `to_rank_order`, and drop the padding."""
        values = values.movedim(0, self.dim).flatten(self.dim, self.dim + 1)
        return values.narrow(self.dim, 0, self.length)
