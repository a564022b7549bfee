"""What happens along the sequence: the shift of the labels, and each rank's slice of the tokens."""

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
    """Says how the ranks' hidden states are cut, where each has only a slice of the tokens."""

    num_ranks: int
    dim: int
    length: int  # of that whole dimension. The last slices may end in padding.

    def to_rank_order(self, values: Tensor, padding: int = 0) -> Tensor:
        """Lay out values for each token as an all-gather lays out the ranks' hidden states."""
        piece = ceil_div(self.length, self.num_ranks)
        values = padded(values, self.dim, self.num_ranks * piece, padding)
        return torch.unflatten(values, self.dim, (self.num_ranks, piece)).movedim(self.dim, 0)

    def from_rank_order(self, values: Tensor) -> Tensor:
        values = values.movedim(0, self.dim).flatten(self.dim, self.dim + 1)
        return values.narrow(self.dim, 0, self.length)
