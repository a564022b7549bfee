"""What happens along `sequence_dim`: the shift of the labels, and each rank's slice of tokens."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from vp_xent import checks, options
from vp_xent.sizes import MOST_TOKENS


class Positions(NamedTuple):
    dim: int
    slices: int  # that the ranks hold of `hidden`; 1 where each has all of it
    shift: bool

    @classmethod
    def of(
        cls,
        name: str,
        rows: Tensor,
        target: Tensor,
        dim: int,
        shift: bool,
        slices: int | None = None,
    ) -> Self:
        """Also checks that `target` has a label for each token in `rows`, the argument `name`.

        `slices` is the number of ranks, in sequence mode.
        """
        checks.class_ids("target", target)
        shape, sliced = list(rows.shape[:-1]), slices is not None
        dim, dims = options.integer("sequence_dim", dim), max(len(shape), 1)
        if not -dims <= dim < dims:
            raise ValueError(
                f"sequence_dim must be a dimension of target, from {-dims} to {dims - 1}, got {dim}"
            )
        if (options.flag("shift", shift) or sliced) and not shape:
            option = "shift" if shift else "hidden_mode='sequence'"
            raise ValueError(f"{option} needs a sequence, got {name} of {list(rows.shape)}")

        slices, where = slices or 1, ""
        if slices > 1:
            shape[dim] *= slices
            where = f" on each of {slices} ranks (hidden_mode='sequence', sequence_dim={dim})"
        if list(target.shape) != shape:
            raise ValueError(
                f"target must be {shape}, one label for each token in {name} of "
                f"{list(rows.shape)}{where}, got {list(target.shape)}"
            )
        checks.at_most("target", target.numel(), "tokens", MOST_TOKENS)
        return cls(dim % dims, slices, shift)

    def shifted(self, values: Tensor, last: int) -> Tensor:
        """Each position gets the value of the next one, if there is a shift."""
        if not self.shift or not values.numel():
            return values
        first, later = values.split([1, values.shape[self.dim] - 1], self.dim)
        return torch.cat([later, torch.full_like(first, last)], self.dim)

    def by_rank(self, values: Tensor) -> Tensor:
        """In the order in which an all-gather lays out the ranks' tokens."""
        if self.slices == 1:
            return values
        pieces = self.slices, values.shape[self.dim] // self.slices
        return torch.unflatten(values, self.dim, pieces).movedim(self.dim, 0)

    def restored(self, values: Tensor) -> Tensor:
        """The inverse of `by_rank`."""
        if self.slices == 1:
            return values
        return values.movedim(0, self.dim).flatten(self.dim, self.dim + 1)
