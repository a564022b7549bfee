"""The block operations in plain PyTorch, for any device and dtype. `interface` defines them."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from vp_xent.kernels.algebra import (
    activate_,
    add_up,
    add_up_moments,
    final,
    locate,
    put_,
    row_peaks,
    sloped,
    weighed,
)
from vp_xent.kernels.interface import (
    ENTRY,
    FLOOR,
    LIFT,
    LOG2E,
    MOMENT,
    OFFSET,
    PICKED,
    TOP,
    TOTAL,
    WINDOW,
    Classes,
    Form,
    Gathering,
    Kernels,
    Rows,
    Stored,
    Tiles,
    Tokens,
    cut,
    drop_type,
    headroom,
    wide_type,
)
from vp_xent.kernels.products import in_strips, multiply
from vp_xent.marks import summarise
from vp_xent.sizes import PACKED_RUN, ceil_div, spans

_TILE = 512


class PlainKernels(Kernels):
    """Works in strips of rows, so that its temporaries stay within `scratch` bytes."""

    reads_count = False

    def __init__(self, scratch: int) -> None:
        self._scratch = scratch

    def sort(self, target: Tensor, ignore_index: int, summary: Tensor) -> Tokens:
        scored = target != ignore_index
        positions = torch.argsort(~scored, stable=True)
        labels = torch.where(scored, target.clamp(min=0), -1)[positions]
        summary[:4] = summarise(target, scored)
        return Tokens(positions, labels, summary, at_least_one=summary[0].clamp(min=1))

    def gather(self, job: Gathering) -> None:
        table, rows, labels, out, factor = job
        for strip in self._strips(out):
            values = table[rows[strip]].to(out.dtype)
            if factor is not None:
                values = values * factor[strip, None]
            out[strip] = values.masked_fill_(labels[strip, None] < 0, 0)

    def begin(
        self, job: Gathering, classes: Classes, tokens: Tokens, reference: Tensor | None
    ) -> Tensor:
        self.gather(job)
        x = job.out
        if reference is not None:  # from a whole tile, which then rounds as it will later
            tile = classes.weight[:_TILE].to(x.dtype)
            few = classes._replace(weight=tile, form=Form(classes.form.squash))
            reference[:] = self.exponentiate(x, few, tokens).offsets[0]
        wide, weight, picks = wide_type(x.dtype), classes.weight, tokens.picks
        shares = x.new_zeros(len(x), PICKED + picks.shape[1], dtype=wide)
        shares[:, TOP] = torch.finfo(wide).min
        if not len(weight):
            return shares
        held, columns = locate(picks, classes.start, len(weight))
        u = shares[:, PICKED:]
        for strip in self._strips(x):
            for pick, column in enumerate(columns[strip].T):
                u[strip, pick] = weight[column].to(x.dtype).to(wide).mul_(x[strip]).sum(1)
        if classes.bias is not None:
            u += classes.bias[columns]
        activate_(u, _gain(tokens), classes.form).masked_fill_(~held, 0)
        return shares

    def exponentiate(
        self,
        x: Tensor,
        classes: Classes,
        tokens: Tokens,
        reference: Tensor | None = None,
        e: Tensor | None = None,
    ) -> Tiles:
        form, lift = classes.form, headroom(x.dtype)
        tiles = Tiles.allocate(x, ceil_div(len(classes.weight), _TILE), len(x), form)
        reference = _or_lowest(reference, tiles.offsets[0])
        for strip, columns, z in self._logits(x, classes, tokens):
            at, first = (columns.start // _TILE, strip), classes.start + columns.start
            if tiles.leaders is not None:
                _rank(z, first, tiles.leaders.logits[at], tiles.leaders.ids[at])
            if tiles.moments is not None and form.moment == "weighted":
                tiles.moments[at] = weighed(z, cut(classes.class_weight, columns)).sum(1)

            put_(z, tokens.labels[strip, None], first, -torch.inf)
            top = z.amax(1)
            offset = torch.where(top - reference[strip] > WINDOW, top, reference[strip])
            drops = z - offset[:, None]
            values = drops.exp()
            tiles.offsets[at], tiles.sums[at] = offset, values.sum(1)
            if tiles.moments is not None and form.moment == "entropy":
                tiles.moments[at] = drops.clamp(min=FLOOR).mul_(values).sum(1)

            if e is not None and form.moment:
                e.view(drop_type(e.dtype))[strip, columns] = drops
            elif e is not None:
                values = values.mul_(2**lift) if lift else values
                e[strip, columns] = sloped(values, z, _gain(tokens, strip), form)
        return tiles

    def merge(self, tiles: Tiles, form: Form, shares: Tensor) -> None:
        for strip in self._strips(tiles.sums.T):
            tops = torch.cat([shares[None, strip, TOP], tiles.offsets[:, strip]])
            totals = torch.cat([shares[None, strip, TOTAL], tiles.sums[:, strip]])
            top, total = add_up(tops, totals)
            if tiles.moments is not None:
                moments = torch.cat([shares[None, strip, MOMENT], tiles.moments[:, strip]])
                shares[strip, MOMENT] = add_up_moments(tops, totals, moments, top, form)
            shares[strip, TOP], shares[strip, TOTAL] = top, total

    def conclude(
        self,
        shares: Tensor,
        tokens: Tokens,
        form: Form,
        reference: Tensor | None,
        lift: int,
        scales: Tensor,
    ) -> None:
        top, total = add_up(shares[..., TOP], shares[..., TOTAL])
        picked, log_total = shares[..., PICKED].sum(0), total.log()
        gap = torch.where(picked == torch.inf, torch.nan, (top - picked) + log_total)
        loss, miss = gap.clamp(min=0) + gap.abs().neg().exp().log1p(), gap.sigmoid()

        reference = _or_lowest(reference, top)
        stays = (top - reference) + log_total < WINDOW - 1
        others = torch.where(stays, total * (top - reference).exp(), 2**lift)
        columns = [
            torch.where(stays, reference, top),
            torch.where(stays, 0, lift - log_total * LOG2E),
            sloped(-others, picked, tokens.gain, form),
            torch.where(total == 0, miss, miss / others),
            loss,
        ]
        scales.copy_(torch.stack(columns, 1).masked_fill_(tokens.labels[:, None] < 0, 0))

    def recompute(self, x: Tensor, classes: Classes, tokens: Tokens, rows: Rows, e: Tensor) -> None:
        for strip, columns, z in self._logits(x, classes, tokens):
            weights, gain = cut(classes.class_weight, columns), _gain(tokens, strip)
            e[strip, columns] = final(z, weights, gain, rows.part(strip), classes.form)

    def mend(
        self, e: Tensor, classes: Classes, tokens: Tokens, rows: Rows, stored: Stored | None = None
    ) -> None:
        if stored is not None:  # all rows: to pick out those that need it would mean waiting
            for strip in spans(0, len(e), self._tile_height(e.dtype)):
                offsets, gain = stored.offsets[:, strip], _gain(tokens, strip)
                _restate(e[strip], offsets, classes, gain, rows.part(strip))
        ids, entries = rows.overrides or (tokens.labels[:, None], rows.scales[:, ENTRY, None])
        for pick in range(ids.shape[1]):
            put_(e, ids[:, pick, None], classes.start, entries[:, pick, None].to(e.dtype))
        e.masked_fill_(tokens.labels[:, None] < 0, 0)

    def add_packed(
        self, e: Tensor, x: Tensor, sums: Tensor, units: Tensor, *, add: bool, yields: bool
    ) -> None:
        for strip, totals in in_strips(e.T, x, self._scratch):
            for run, columns in enumerate(spans(0, x.shape[1], PACKED_RUN)):
                total, unit = totals[:, columns], units[strip, run, None]
                if add:
                    total.addcmul_(sums[strip, columns], unit)
                exponent = (row_peaks(total).abs_().view(torch.int32) >> 23) - headroom(sums.dtype)
                unit[:, 0] = (exponent.clamp(min=1) << 23).view(torch.float32)
                sums[strip, columns] = total.div_(unit)

    def add_columns(self, e: Tensor, factor: Tensor, labels: Tensor, out: Tensor) -> None:
        factor = factor.masked_fill(labels < 0, 0)[:, None]
        for strip in spans(0, len(e), self._tile_height(e.dtype)):
            for columns in spans(0, e.shape[1], _TILE):
                out[columns] += (e[strip, columns] * factor[strip]).sum(0)

    def scale(
        self, source: Tensor, factor: Tensor | None, out: Tensor, tokens: Tokens | None = None
    ) -> None:
        for strip in self._strips(source):
            values = source[strip]
            if factor is not None and factor.dim() == 2:
                runs = torch.arange(out.shape[1], device=out.device) // PACKED_RUN
                values = values * factor[strip, runs]
            elif factor is not None:
                values = values * factor[strip, None]
            if tokens is None:
                out[strip] = values
            else:
                blank = tokens.labels[strip, None] < 0
                out[tokens.positions[strip]] = values.to(out.dtype).masked_fill(blank, 0)

    def _strips(self, matrix: Tensor) -> list[slice]:
        """Strips of which five wide copies fit in the scratch space."""
        row_bytes = 5 * matrix.shape[1] * wide_type(matrix.dtype).itemsize
        return spans(0, len(matrix), self._scratch // max(row_bytes, 1))

    def _tile_height(self, dtype: torch.dtype) -> int:
        """Rows of a tile of which eight wide copies fit in the scratch space."""
        return self._scratch // (8 * _TILE * wide_type(dtype).itemsize)

    def _logits(
        self, x: Tensor, classes: Classes, tokens: Tokens
    ) -> Iterator[tuple[slice, slice, Tensor]]:
        """Each tile of logits in turn, all in one buffer.

        BLAS rounds by shape, so both passes must cut alike: the second relies on the first's sums.
        """
        weight, step = classes.weight, self._tile_height(x.dtype)
        buffer = x.new_empty(min(step, len(x)) * min(_TILE, len(weight)), dtype=wide_type(x.dtype))
        for strip in spans(0, len(x), step):
            for columns in spans(0, len(weight), _TILE):
                height, width = strip.stop - strip.start, columns.stop - columns.start
                u = buffer[: height * width].view(height, width)
                multiply(x[strip], weight[columns].T, u, self._scratch)
                if classes.bias is not None:
                    u += classes.bias[columns]
                yield strip, columns, activate_(u, _gain(tokens, strip), classes.form)


def _restate(e: Tensor, offsets: Tensor, classes: Classes, gain: Tensor | None, rows: Rows) -> None:
    """Make what was stored what the rows are to become, in place."""
    lift = (rows.scales[:, LIFT, None] - headroom(e.dtype)).exp2()
    for index, columns in enumerate(spans(0, e.shape[1], _TILE)):
        tile, offset = e[:, columns], offsets[index, :, None]
        if classes.form.moment:
            z, weights = tile.view(drop_type(e.dtype)) + offset, cut(classes.class_weight, columns)
            tile.copy_(final(z, weights, gain, rows, classes.form))
        else:
            change = (offset - rows.scales[:, OFFSET, None]).exp() * lift
            tile.mul_(change if rows.mix is None else change * rows.mix[:, :1])


def _rank(z: Tensor, first: int, logits: Tensor, ids: Tensor) -> None:
    """Fill one list of `Leaders` from a tile whose first class is `first`."""
    top_k = logits.shape[1]
    keys = z.nan_to_num(nan=torch.inf, posinf=torch.inf)
    if keys.shape[1] < top_k:
        keys = F.pad(keys, (0, top_k), value=-torch.inf)
    best, columns = keys.sort(descending=True, stable=True)
    logits[:], ids[:] = best[:, :top_k], first + columns[:, :top_k]


def _gain(tokens: Tokens, strip: slice = slice(None)) -> Tensor | None:
    return None if tokens.gain is None else tokens.gain[strip, None]


def _or_lowest(reference: Tensor | None, like: Tensor) -> Tensor:
    return torch.full_like(like, torch.finfo(like.dtype).min) if reference is None else reference
