"""What a backend provides, and the algebra that all of them share.

For one token with logits z and label t, write `rest` for the sum of exp(z[v]) over v != t, and

    gap  = log(rest) - z[t]
    loss = softplus(gap)             exact however confident the token is
    miss = sigmoid(gap)              1 - p[t]

The gradient of the loss is miss * exp(z[v]) / rest at v != t, and -miss at t. So a row

    E[v] = exp(z[v] - offset) * 2**lift,     E[t] = -(the sum of the others, over all ranks)

is that gradient up to one `factor` = miss / -E[t], *whatever* the offset and lift are. E can
therefore be stored before any sum is known, and backward is two plain products on it.

The offset need only keep E in range. bfloat16 and float32 reach 2**127, so a cheap `reference`
will do: the largest of a few of the row's logits. A tile that stands more than `WINDOW` above it
takes its own maximum instead, and `mend` later brings such a row to one offset. float16 has no
range to spare: it goes without a reference, so every tile takes its maximum and every row is
mended, to a sum of 2**14.

Offsets are subtracted from logits before anything else is done to them, and sums travel as
(top, total), meaning total * exp(top). No rounding error then grows with the size of the logits.
"""

import math
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

LOG2E = math.log2(math.e)
WINDOW = 50 / LOG2E  # 50 bits
PROBED = 128  # the classes from which a reference is taken; at most one tile

# Columns of `shares`, [n, 3]: what a rank knows of each token, and tells the others.
TOP, TOTAL, PICKED = range(3)  # its part of `rest`; z[t] if it holds that class, else 0
# Columns of `scales`, [n, 4]: how to read, or recompute, each row of E.
OFFSET, LIFT, ENTRY, FACTOR = range(4)  # ENTRY is E[t]

# Odd multipliers for the labels' checksum.
MIXERS = (0x2545F4914F6CDD1D, 0x5851F42D4C957F2D)


def wide_type(dtype: torch.dtype) -> torch.dtype:
    """The type in which values of `dtype` are summed."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def headroom(dtype: torch.dtype) -> int:
    """The lift that puts 1 near the top of `dtype`'s range; 0 where the range is no concern."""
    return 14 if dtype == torch.float16 else 0


class Tokens(NamedTuple):
    """A run of *slots*. A call's scored tokens fill its first slots; the others are blank."""

    positions: Tensor  # [n] int64: the slot's index in the flattened target
    labels: Tensor  # [n] int64: its global class, or -1 if it is blank
    scored: Tensor  # [1] int64, on the device: the number of scored tokens in the whole call
    first: int = 0  # the number of slots before this run

    @property
    def slots(self) -> slice:
        return slice(self.first, self.first + self.labels.shape[0])

    def part(self, start: int, stop: int) -> "Tokens":
        cut = slice(start, stop)
        return Tokens(self.positions[cut], self.labels[cut], self.scored, self.first + start)


class Tiles(NamedTuple):
    """For each tile of columns and each token, [tiles, n]: its part of `rest`."""

    offsets: Tensor
    sums: Tensor  # of exp(z - offset)


class Kernels(Protocol):
    """Block operations. None waits for the device, and each gives the same bits every time.

    `x` is [n, H], from `gather`. `weight` is a block of rows, the first being global class
    `start`, with any strides. `e` is [n, rows of the block], at `sizes.pitch` or wider.
    A blank slot's intermediate values may be anything, NaN too; its results are exact zeros.
    """

    reads_count: bool
    """Whether `exponentiate` skips blank slots by itself, before the host knows how many."""

    def sort(self, target: Tensor, ignore_index: int) -> tuple[Tokens, Tensor]:
        """Give slots to the flat int64 `target`, keeping the order of the scored tokens.

        Also returns four int64: their count, min(labels, 0), max(labels, 0), and a checksum of
        all of `target` that depends on its order. A bad label stays a scored token.
        """

    def gather(
        self, table: Tensor, rows: Tensor, labels: Tensor, out: Tensor, factor: Tensor | None
    ) -> None:
        """`out = table[rows].to(out.dtype) * factor[:, None]`."""

    def begin(self, x: Tensor, weight: Tensor, labels: Tensor, start: int) -> Tensor:
        """New `shares`: an empty sum, and the label's logit. `weight` is yet to be cast."""

    def exponentiate(
        self,
        x: Tensor,
        weight: Tensor,
        tokens: Tokens,
        start: int,
        reference: Tensor | None = None,
        e: Tensor | None = None,
    ) -> Tiles:
        """The first product, leaving out the label's column. Fills `e`, if given."""

    def merge(self, tiles: Tiles, shares: Tensor) -> None:
        """Add `tiles` to the sums in `shares`."""

    def conclude(
        self,
        shares: Tensor,
        tokens: Tokens,
        reference: Tensor | None,
        lift: int,
        scales: Tensor,
        losses: Tensor,
    ) -> None:
        """From all ranks' shares, [ranks, n, 3], fill `scales` and `losses[tokens.positions]`.

        A row keeps `reference` as its offset, with no lift, if its `rest` is inside the window.
        Any other row is scaled to a sum of `2**lift`.
        """

    def recompute(
        self, x: Tensor, weight: Tensor, tokens: Tokens, scales: Tensor, e: Tensor
    ) -> None:
        """The first product again, straight to the rows' final scale."""

    def mend(
        self,
        e: Tensor,
        labels: Tensor,
        start: int,
        scales: Tensor,
        tiles: Tiles | None = None,
        reference: Tensor | None = None,
    ) -> None:
        """Finish `e`: write the label's entry, and zero the blank rows.

        With the `tiles` and `reference` of `exponentiate`, first bring it to its final scale.
        """

    def scale(
        self, source: Tensor, factor: Tensor | None, out: Tensor, tokens: Tokens | None = None
    ) -> None:
        """`out[tokens.positions] = source * factor[:, None]`, or row for row without `tokens`.

        Both matrices are contiguous, and may be the same one.
        """
