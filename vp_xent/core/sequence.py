"""Sequence mode: cut all ranks' tokens into chunks, and all-gather their hidden states.

Each chunk takes the same *window* of every rank's tokens, so that its all-gather and its
reduce-scatter have equal pieces. The tokens are compacted within each chunk.

    collectives  | gather 0 | gather 1 |        | scatter 0 | gather 2 |        | scatter 1 |
    GEMMs                   | forward, dgrad 0  | wgrad 0   | forward, dgrad 1  | wgrad 1   |
"""

from collections.abc import Iterator
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed import ProcessGroup, Work
from torch.utils.weak import WeakTensorKeyDictionary

from vp_xent.config import spans
from vp_xent.distributed import collectives
from vp_xent.kernels.api import IndexedRows, Tokens
from vp_xent.kernels.logit_math import row_absmax

# Maps a call's `Tokens.labels` to each chunk's count of valid tokens, so backward need not wait.
_valid_by_chunk = WeakTensorKeyDictionary()


class Windows(NamedTuple):
    """Cuts each rank's `local_tokens` into windows of `length`. Only the last may be shorter."""

    ranks: int
    local_tokens: int
    length: int

    @classmethod
    def of(cls, num_tokens: int, ranks: int, chunk_size: int) -> "Windows":
        length = max(min(chunk_size, num_tokens) // ranks, 1)
        if chunk_size < num_tokens and length > 8:
            length -= length % 8  # The chunks are then aligned alike, and share compiled kernels.
        return cls(ranks, num_tokens // ranks, length)

    @property
    def is_whole(self) -> bool:
        """Say whether one window takes all tokens."""
        return self.length >= self.local_tokens

    def reorder(self, tokens: Tokens) -> Tokens:
        """Sort a call's compacted tokens by chunk. Each chunk keeps its valid tokens first."""
        if self.is_whole:
            return tokens
        order = (tokens.positions % self.local_tokens // self.length).argsort(stable=True)
        # The forward GEMM skips the rows from `num_valid` on, but now some of those are valid.
        all_rows = torch.full_like(tokens.num_valid, tokens.size)
        return tokens._replace(
            positions=tokens.positions[order], labels=tokens.labels[order], num_valid=all_rows
        )

    def chunks(self, tokens: Tokens, num_valid: int, in_forward: bool) -> list[Tokens]:
        """Return the valid rows of each chunk that has any."""
        size = self.ranks * self.length
        if self.is_whole or num_valid == tokens.size:
            return [tokens.chunk(rows.start, rows.stop) for rows in spans(0, num_valid, size)]
        if (counts := _valid_by_chunk.get(tokens.labels)) is None:
            counts = F.pad(tokens.labels >= 0, (0, -tokens.size % size)).view(-1, size).sum(1)
            counts = counts.tolist()
        if in_forward:
            _valid_by_chunk[tokens.labels] = counts
        chunks, skipped = [], 0
        for index, count in enumerate(counts):
            if count:
                chunk = tokens.chunk(index * size, index * size + count)
                chunks.append(chunk._replace(skipped=skipped))
            skipped += size - count
        return chunks

    def window_of(self, tokens: Tokens) -> slice:
        """Return the part of each rank's tokens that the chunk of these `tokens` takes."""
        start = tokens.first_row // (self.ranks * self.length) * self.length
        return slice(start, min(start + self.length, self.local_tokens))

    def rows_in_message(self, tokens: Tokens, extra_rows: int = 0) -> Tensor:
        """Return each token's row in its chunk's [ranks * (window + extra_rows), H], [n]."""
        window = self.window_of(tokens)
        # row = position + rank * (the rows of a rank's piece - local_tokens) - window.start
        step_per_rank = window.stop - window.start + extra_rows - self.local_tokens
        if not step_per_rank and not window.start:
            return tokens.positions
        rows = tokens.positions.add(tokens.positions // self.local_tokens, alpha=step_per_rank)
        return rows.sub_(window.start) if window.start else rows


class GatheredHidden:
    """Holds all ranks' hidden states for the present chunk, while the next chunk's arrive."""

    def __init__(
        self, hidden: Tensor, dtype: torch.dtype, windows: Windows, group: ProcessGroup
    ) -> None:
        self._hidden, self._dtype, self._windows, self._group = hidden, dtype, windows, group
        self.saved: Tensor | None = None  # A step of one chunk gathers into this, for backward.
        self._arriving: tuple[Tensor, Work] | None = None
        self._present: Tensor | None = None  # [ranks, window, H]

    def start(self, tokens: Tokens) -> None:
        """Start the all-gather for the chunk of these `tokens`."""
        hidden, window = self._hidden, self._windows.window_of(tokens)
        if not self._windows.is_whole:
            positions = torch.arange(window.start, window.stop, device=hidden.device)
            own = IndexedRows.of(hidden, positions)
            hidden = own.matrix[own.rows]
        hidden = hidden.to(self._dtype)
        self._arriving = collectives.all_gather_async(hidden, self._group, self.saved)

    def use_saved(self, saved: Tensor) -> None:
        """In backward, take what the forward of a single chunk has gathered."""
        self._present = self.saved = saved

    def advance(self) -> None:
        """Drop the present chunk, and wait for the one that has been started, if any."""
        if self._arriving is not None:
            (self._present, work), self._arriving = self._arriving, None
            work.wait()

    def rows_of(self, tokens: Tokens) -> IndexedRows:
        assert self._present is not None
        matrix = self._present.view(-1, self._hidden.shape[-1])
        return IndexedRows(matrix, self._windows.rows_in_message(tokens))

    @cached_property
    def peaks(self) -> Tensor:
        """Return the largest magnitude in each of all ranks' hidden states, [N]."""
        if self.saved is not None:
            return row_absmax(self.saved).flatten()
        return collectives.all_gather(row_absmax(self._hidden), self._group).flatten()


def all_gather_each(chunks: list[Tokens], sources: list[GatheredHidden]) -> Iterator[Tokens]:
    """Yield each chunk once its hidden states are gathered, and the next one's are under way."""
    for present, following in pairwise([None, *chunks, None]):
        for source in sources:
            source.advance()
        for source in sources:
            if following is not None:
                source.start(following)
        if present is not None:
            yield present
