"""A tensor with any strides as a matrix and an index of its rows, so that it need not be copied."""

import itertools
import math
from typing import NamedTuple, Self

import torch
from torch import Tensor


class Table(NamedTuple):
    """Slot i has the row `values[rows[i]]`."""

    values: Tensor
    rows: Tensor

    @classmethod
    def of(cls, tensor: Tensor, positions: Tensor) -> Self:
        """For slots that hold the tokens at `positions` among all dimensions but the last."""
        values, row_of = as_matrix(tensor)
        return cls(values, positions if row_of is None else row_of[positions])


def as_matrix(tensor: Tensor) -> tuple[Tensor, Tensor | None]:
    """A view with the last dimension for its columns; and each token's row, if not its position.

    Where the token dimensions do not merge, as after a transpose or a slice, the matrix has a row
    at every address where a token could start, and the index picks the real ones.
    """
    *shape, width = tensor.shape
    dimensions = [(n, s) for n, s in zip(shape, tensor.stride(), strict=False) if n > 1]
    merges = all(outer == n * inner for (_, outer), (n, inner) in itertools.pairwise(dimensions))
    if merges or not tensor.numel():
        return tensor if len(shape) == 1 else tensor.view(math.prod(shape), width), None
    unit = math.gcd(*(stride for _, stride in dimensions))
    row_of = torch.zeros((), dtype=torch.int64, device=tensor.device)
    for n, stride in dimensions:
        row_of = row_of[..., None] + torch.arange(n, device=row_of.device) * (stride // unit)
    rows = 1 + sum((n - 1) * (stride // unit) for n, stride in dimensions)
    return tensor.as_strided((rows, width), (unit, tensor.stride(-1))), row_of.flatten()
