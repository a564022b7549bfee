"""The block operations in plain PyTorch, for any device and dtype. `interface` defines them."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from vp_xent.kernels.interface import (
    ENTRY,
    LIFT,
    LOG2E,
    MIXERS,
    OFFSET,
    PICKED,
    TOP,
    TOTAL,
    WINDOW,
    Tiles,
    Tokens,
    headroom,
    wide_type,
)
from vp_xent.kernels.products import multiply
from vp_xent.sizes import ceil_div, spans

_TILE = 512


class PlainKernels:
    """Works in strips of rows, so that its temporaries stay within `scratch` bytes."""

    reads_count = False

    def __init__(self, scratch: int) -> None:
        self._scratch = scratch

    def sort(self, target: Tensor, ignore_index: int) -> tuple[Tokens, Tensor]:
        scored = target != ignore_index
        positions = torch.argsort(~scored, stable=True)
        labels = torch.where(scored, target.clamp(min=0), -1)[positions]
        lowest, highest = F.pad(target * scored, (0, 1)).aminmax()
        mixed = (target * MIXERS[0] + torch.arange(len(target), device=target.device)) * MIXERS[1]
        checksum = ((mixed ^ (mixed >> 32)) * MIXERS[0]).sum()
        summary = torch.stack([scored.sum(), lowest, highest, checksum])
        return Tokens(positions, labels, summary[:1]), summary

    def gather(
        self, table: Tensor, rows: Tensor, labels: Tensor, out: Tensor, factor: Tensor | None
    ) -> None:
        for strip in self._strips(out):
            values = table[rows[strip]].to(out.dtype)
            if factor is not None:
                values = values * factor[strip, None]
            out[strip] = values.masked_fill_(labels[strip, None] < 0, 0)

    def begin(self, x: Tensor, weight: Tensor, labels: Tensor, start: int) -> Tensor:
        wide = wide_type(x.dtype)
        shares = x.new_zeros(len(x), 3, dtype=wide)
        shares[:, TOP] = torch.finfo(wide).min
        if len(weight):
            held, column = _locate(labels, start, len(weight))
            for strip in self._strips(x):
                picked = weight[column[strip]].to(x.dtype).to(wide).mul_(x[strip]).sum(1)
                shares[strip, PICKED] = torch.where(held[strip], picked, 0)
        return shares

    def exponentiate(
        self,
        x: Tensor,
        weight: Tensor,
        tokens: Tokens,
        start: int,
        reference: Tensor | None = None,
        e: Tensor | None = None,
    ) -> Tiles:
        wide, lift = wide_type(x.dtype), headroom(x.dtype)
        offsets, sums = x.new_empty(2, ceil_div(len(weight), _TILE), len(x), dtype=wide)
        reference = _or_lowest(reference, offsets[0])
        for strip, columns, z in self._logits(x, weight):
            _put(z, tokens.labels[strip], start + columns.start, -torch.inf)
            top = z.amax(1)
            offset = torch.where(top - reference[strip] > WINDOW, top, reference[strip])
            z.sub_(offset[:, None]).exp_()
            offsets[columns.start // _TILE, strip] = offset
            sums[columns.start // _TILE, strip] = z.sum(1)
            if e is not None:
                e[strip, columns] = z.mul_(2**lift) if lift else z
        return Tiles(offsets, sums)

    def merge(self, tiles: Tiles, shares: Tensor) -> None:
        for strip in self._strips(tiles.sums.T):
            shares[strip, TOP], shares[strip, TOTAL] = _add_up(
                torch.cat([shares[None, strip, TOP], tiles.offsets[:, strip]]),
                torch.cat([shares[None, strip, TOTAL], tiles.sums[:, strip]]),
            )

    def conclude(
        self,
        shares: Tensor,
        tokens: Tokens,
        reference: Tensor | None,
        lift: int,
        scales: Tensor,
        losses: Tensor,
    ) -> None:
        top, total = _add_up(shares[..., TOP], shares[..., TOTAL])
        picked, log_total = shares[..., PICKED].sum(0), total.log()
        gap = torch.where(picked == torch.inf, torch.nan, (top - picked) + log_total)
        loss, miss = gap.clamp(min=0) + gap.abs().neg().exp().log1p(), gap.sigmoid()

        reference = _or_lowest(reference, top)
        stays = (top - reference) + log_total < WINDOW - 1
        others = torch.where(stays, total * (top - reference).exp(), 2**lift)
        columns = [
            torch.where(stays, reference, top),
            torch.where(stays, 0, lift - log_total * LOG2E),
            -others,
            torch.where(total == 0, miss, miss / others),
        ]
        blank = tokens.labels < 0
        scales.copy_(torch.stack(columns, 1).masked_fill_(blank[:, None], 0))
        losses[tokens.positions] = loss.masked_fill_(blank, 0)

    def recompute(
        self, x: Tensor, weight: Tensor, tokens: Tokens, scales: Tensor, e: Tensor
    ) -> None:
        for strip, columns, z in self._logits(x, weight):
            z.sub_(scales[strip, OFFSET, None]).exp_()
            e[strip, columns] = z.mul_(scales[strip, LIFT, None].exp2())

    def mend(
        self,
        e: Tensor,
        labels: Tensor,
        start: int,
        scales: Tensor,
        tiles: Tiles | None = None,
        reference: Tensor | None = None,
    ) -> None:
        if tiles is not None:  # to pick out the rows that need it would mean waiting for the device
            lift = (scales[:, LIFT] - headroom(e.dtype)).exp2()
            for columns, offsets in zip(spans(0, e.shape[1], _TILE), tiles.offsets, strict=True):
                change = (offsets[: len(e)] - scales[:, OFFSET]).exp() * lift
                for strip in self._strips(e[:, columns]):
                    e[strip, columns].mul_(change[strip, None])
        _put(e, labels, start, scales[:, ENTRY, None].to(e.dtype))
        e.masked_fill_(labels[:, None] < 0, 0)

    def scale(
        self, source: Tensor, factor: Tensor | None, out: Tensor, tokens: Tokens | None = None
    ) -> None:
        for strip in self._strips(source):
            values = source[strip] if factor is None else source[strip] * factor[strip, None]
            if tokens is None:
                out[strip] = values
            else:
                blank = tokens.labels[strip, None] < 0
                out[tokens.positions[strip]] = values.to(out.dtype).masked_fill(blank, 0)

    def _strips(self, matrix: Tensor) -> list[slice]:
        """Strips of which five wide copies fit in the scratch space."""
        row_bytes = 5 * matrix.shape[1] * wide_type(matrix.dtype).itemsize
        return spans(0, len(matrix), self._scratch // max(row_bytes, 1))

    def _logits(self, x: Tensor, weight: Tensor) -> Iterator[tuple[slice, slice, Tensor]]:
        """Each tile of logits in turn, all in one buffer.

        BLAS rounds by shape, so both passes must cut alike: the second relies on the first's sums.
        """
        wide = wide_type(x.dtype)
        step = self._scratch // (2 * _TILE * wide.itemsize)
        buffer = x.new_empty(min(step, len(x)) * min(_TILE, len(weight)), dtype=wide)
        for strip in spans(0, len(x), step):
            for columns in spans(0, len(weight), _TILE):
                height, width = strip.stop - strip.start, columns.stop - columns.start
                z = buffer[: height * width].view(height, width)
                multiply(x[strip], weight[columns].T, z, self._scratch)
                yield strip, columns, z


def _locate(labels: Tensor, start: int, width: int) -> tuple[Tensor, Tensor]:
    """Whether each label is among `width` classes from `start`; its column there, or any column."""
    column = (labels - start).clamp(0, width - 1)
    return column == labels - start, column


def _put(block: Tensor, labels: Tensor, start: int, value: Tensor | float) -> None:
    """Write `value` in each row at its label, where `block` has that column."""
    held, column = _locate(labels[:, None], start, block.shape[1])
    rows = torch.arange(len(block), device=block.device)[:, None]
    block[rows, column] = torch.where(held, value, block[rows, column])


def _add_up(tops: Tensor, totals: Tensor) -> tuple[Tensor, Tensor]:
    """Add (top, total) pairs along the first dimension."""
    top = tops.amax(0)
    return top, (tops - top).exp_().mul_(totals).sum(0)


def _or_lowest(reference: Tensor | None, like: Tensor) -> Tensor:
    return torch.full_like(like, torch.finfo(like.dtype).min) if reference is None else reference
