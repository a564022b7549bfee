"""What happens along the sequence: the shift of the labels, and each rank's slice of tokens."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from vp_xent import options, validation
from vp_xent.distributed.dtensor import padded
from vp_xent.sizes import MAX_TOKENS, ceil_div


class Positions(NamedTuple):
    dim: int
    shift: bool
    slices: int = 1  # that the ranks hold of `hidden`; 1 where each has all of it
    cut: int = 0  # the dimension along which they do
    length: int = 0  # of that dimension. The last slices may end in padding

    @classmethod
    def of(
        cls,
        name: str,
        rows: Tensor,
        target: Tensor,
        dim: int,
        shift: bool,
        slices: int | None = None,
        cut: int | None = None,
        length: int | None = None,
    ) -> Self:
        """Also checks that `target` has a label for each token in `rows`, the argument `name`.

        `slices` is the number of ranks, in sequence mode. Only a DTensor has its own `cut` and
        `length`; other slices are equal, and lie along `dim`.
        """
        validation.class_ids("target", target)
        shape, sliced = list(rows.shape[:-1]), slices is not None
        dim, dims = options.integer("sequence_dim", dim), max(len(shape), 1)
        if not -dims <= dim < dims:
            raise ValueError(
                f"sequence_dim must be a dimension of target, from {-dims} to {dims - 1}, got {dim}"
            )
        if (options.flag("shift", shift) or sliced) and not shape:
            option = "shift" if shift else "hidden_mode='sequence'"
            raise ValueError(f"{option} needs a sequence, got {name} of {list(rows.shape)}")

        slices, along = slices or 1, dim % dims if cut is None else cut
        if slices > 1:
            shape[along] = length = shape[along] * slices if length is None else length
        if list(target.shape) != shape:
            how = f"hidden_mode='sequence', sequence_dim={dim}" if cut is None else f"Shard({cut})"
            where = f" on each of {slices} ranks ({how})" if slices > 1 else ""
            raise ValueError(
                f"target must be {shape}, one label for each token in {name} of "
                f"{list(rows.shape)}{where}, got {list(target.shape)}"
            )
        validation.at_most("target", target.numel(), "tokens", MAX_TOKENS)
        return cls(dim % dims, shift, slices, along, 0 if length is None else length)

    def shifted(self, values: Tensor, last: int) -> Tensor:
        """Each position gets the value of the next one, if there is a shift."""
        if not self.shift or not values.numel():
            return values
        first, later = values.split([1, values.shape[self.dim] - 1], self.dim)
        return torch.cat([later, torch.full_like(first, last)], self.dim)

    def by_rank(self, values: Tensor, padding: int = 0) -> Tensor:
        """In the order in which an all-gather lays out the ranks' tokens."""
        if self.slices == 1:
            return values
        piece = ceil_div(self.length, self.slices)
        values = padded(values, self.cut, self.slices * piece, padding)
        return torch.unflatten(values, self.cut, (self.slices, piece)).movedim(self.cut, 0)

    def restored(self, values: Tensor) -> Tensor:
        """The inverse of `by_rank`."""
        if self.slices == 1:
            return values
        values = values.movedim(0, self.cut).flatten(self.cut, self.cut + 1)
        return values.narrow(self.cut, 0, self.length)
