"""The block operations in plain PyTorch, for any device and dtype. `interface` defines them."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from vp_xent.kernels.api import (
    AUX_SUM,
    GATHERED,
    LOG2_SCALE,
    LOG2E,
    MIN_LOGPROB,
    OFFSET,
    RESCALE_THRESHOLD,
    ROW_MAX,
    SUM_EXP,
    TARGET_GRAD,
    Backend,
    Form,
    RowGather,
    Rows,
    StoredOffsets,
    TileStats,
    Tokens,
    VocabBlock,
    acc_dtype_of,
    cut,
    fp16_shift,
    shifted_logits_dtype,
)
from vp_xent.kernels.checksums import summarise
from vp_xent.kernels.cublas import in_strips, multiply
from vp_xent.kernels.logit_math import (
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
from vp_xent.sizes import SCALE_BLOCK, ceil_div, spans

_TILE = 512


class TorchBackend(Backend):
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

    def gather(self, job: RowGather) -> None:
        table, rows, labels, out, factor = job
        for strip in self._strips(out):
            values = table[rows[strip]].to(out.dtype)
            if factor is not None:
                values = values * factor[strip, None]
            out[strip] = values.masked_fill_(labels[strip, None] < 0, 0)

    def begin(
        self, job: RowGather, classes: VocabBlock, tokens: Tokens, reference: Tensor | None
    ) -> Tensor:
        self.gather(job)
        x = job.out
        if reference is not None:  # from a whole tile, which then rounds as it will later
            tile = classes.weight[:_TILE].to(x.dtype)
            few = classes._replace(weight=tile, form=Form(classes.form.softcap_scale))
            reference[:] = self.forward_gemm(x, few, tokens).offsets[0]
        wide, weight, picks = acc_dtype_of(x.dtype), classes.weight, tokens.picks
        partial_stats = x.new_zeros(len(x), GATHERED + picks.shape[1], dtype=wide)
        partial_stats[:, ROW_MAX] = torch.finfo(wide).min
        if not len(weight):
            return partial_stats
        held, columns = locate(picks, classes.start, len(weight))
        u = partial_stats[:, GATHERED:]
        for strip in self._strips(x):
            for pick, column in enumerate(columns[strip].T):
                u[strip, pick] = weight[column].to(x.dtype).to(wide).mul_(x[strip]).sum(1)
        if classes.bias is not None:
            u += classes.bias[columns]
        activate_(u, _gain(tokens), classes.form).masked_fill_(~held, 0)
        return partial_stats

    def forward_gemm(
        self,
        x: Tensor,
        classes: VocabBlock,
        tokens: Tokens,
        reference: Tensor | None = None,
        e: Tensor | None = None,
    ) -> TileStats:
        form, lift = classes.form, fp16_shift(x.dtype)
        tiles = TileStats.allocate(x, ceil_div(len(classes.weight), _TILE), len(x), form)
        reference = _or_lowest(reference, tiles.offsets[0])
        for strip, columns, z in self._logits(x, classes, tokens):
            at, first = (columns.start // _TILE, strip), classes.start + columns.start
            if tiles.leaders is not None:
                _rank(z, first, tiles.leaders.logits[at], tiles.leaders.ids[at])
            if tiles.moments is not None and form.moment == "weighted":
                tiles.moments[at] = weighed(z, cut(classes.class_weight, columns)).sum(1)

            put_(z, tokens.labels[strip, None], first, -torch.inf)
            top = z.amax(1)
            offset = torch.where(top - reference[strip] > RESCALE_THRESHOLD, top, reference[strip])
            drops = z - offset[:, None]
            values = drops.exp()
            tiles.offsets[at], tiles.sums[at] = offset, values.sum(1)
            if tiles.moments is not None and form.moment == "entropy":
                tiles.moments[at] = drops.clamp(min=MIN_LOGPROB).mul_(values).sum(1)

            if e is not None and form.moment:
                e.view(shifted_logits_dtype(e.dtype))[strip, columns] = drops
            elif e is not None:
                values = values.mul_(2**lift) if lift else values
                e[strip, columns] = sloped(values, z, _gain(tokens, strip), form)
        return tiles

    def merge(self, tiles: TileStats, form: Form, partial_stats: Tensor) -> None:
        for strip in self._strips(tiles.sums.T):
            tops = torch.cat([partial_stats[None, strip, ROW_MAX], tiles.offsets[:, strip]])
            totals = torch.cat([partial_stats[None, strip, SUM_EXP], tiles.sums[:, strip]])
            top, total = add_up(tops, totals)
            if tiles.moments is not None:
                moments = torch.cat([partial_stats[None, strip, AUX_SUM], tiles.moments[:, strip]])
                partial_stats[strip, AUX_SUM] = add_up_moments(tops, totals, moments, top, form)
            partial_stats[strip, ROW_MAX], partial_stats[strip, SUM_EXP] = top, total

    def finalize_lse(
        self,
        partial_stats: Tensor,
        tokens: Tokens,
        form: Form,
        reference: Tensor | None,
        lift: int,
        scales: Tensor,
    ) -> None:
        top, total = add_up(partial_stats[..., ROW_MAX], partial_stats[..., SUM_EXP])
        picked, log_total = partial_stats[..., GATHERED].sum(0), total.log()
        gap = torch.where(picked == torch.inf, torch.nan, (top - picked) + log_total)
        loss, miss = gap.clamp(min=0) + gap.abs().neg().exp().log1p(), gap.sigmoid()

        reference = _or_lowest(reference, top)
        stays = (top - reference) + log_total < RESCALE_THRESHOLD - 1
        others = torch.where(stays, total * (top - reference).exp(), 2**lift)
        columns = [
            torch.where(stays, reference, top),
            torch.where(stays, 0, lift - log_total * LOG2E),
            sloped(-others, picked, tokens.gain, form),
            torch.where(total == 0, miss, miss / others),
            loss,
        ]
        scales.copy_(torch.stack(columns, 1).masked_fill_(tokens.labels[:, None] < 0, 0))

    def recompute(
        self, x: Tensor, classes: VocabBlock, tokens: Tokens, rows: Rows, e: Tensor
    ) -> None:
        for strip, columns, z in self._logits(x, classes, tokens):
            weights, gain = cut(classes.class_weight, columns), _gain(tokens, strip)
            e[strip, columns] = final(z, weights, gain, rows.part(strip), classes.form)

    def fix_dlogits(
        self,
        e: Tensor,
        classes: VocabBlock,
        tokens: Tokens,
        rows: Rows,
        stored: StoredOffsets | None = None,
    ) -> None:
        if stored is not None:  # all rows: to pick out those that need it would mean waiting
            for strip in spans(0, len(e), self._tile_height(e.dtype)):
                offsets, gain = stored.offsets[:, strip], _gain(tokens, strip)
                _restate(e[strip], offsets, classes, gain, rows.part(strip))
        ids, entries = rows.overrides or (tokens.labels[:, None], rows.scales[:, TARGET_GRAD, None])
        for pick in range(ids.shape[1]):
            put_(e, ids[:, pick, None], classes.start, entries[:, pick, None].to(e.dtype))
        e.masked_fill_(tokens.labels[:, None] < 0, 0)

    def wgrad_block_scaled(
        self, e: Tensor, x: Tensor, sums: Tensor, units: Tensor, *, add: bool, yields: bool
    ) -> None:
        for strip, totals in in_strips(e.T, x, self._scratch):
            for run, columns in enumerate(spans(0, x.shape[1], SCALE_BLOCK)):
                total, unit = totals[:, columns], units[strip, run, None]
                if add:
                    total.addcmul_(sums[strip, columns], unit)
                exponent = (row_peaks(total).abs_().view(torch.int32) >> 23) - fp16_shift(
                    sums.dtype
                )
                unit[:, 0] = (exponent.clamp(min=1) << 23).view(torch.float32)
                sums[strip, columns] = total.div_(unit)

    def bias_grad(self, e: Tensor, factor: Tensor, labels: Tensor, out: Tensor) -> None:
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
                runs = torch.arange(out.shape[1], device=out.device) // SCALE_BLOCK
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
        row_bytes = 5 * matrix.shape[1] * acc_dtype_of(matrix.dtype).itemsize
        return spans(0, len(matrix), self._scratch // max(row_bytes, 1))

    def _tile_height(self, dtype: torch.dtype) -> int:
        """Rows of a tile of which eight wide copies fit in the scratch space."""
        return self._scratch // (8 * _TILE * acc_dtype_of(dtype).itemsize)

    def _logits(
        self, x: Tensor, classes: VocabBlock, tokens: Tokens
    ) -> Iterator[tuple[slice, slice, Tensor]]:
        """Each tile of logits in turn, all in one buffer.

        BLAS rounds by shape, so both passes must cut alike: the second relies on the first's sums.
        """
        weight, step = classes.weight, self._tile_height(x.dtype)
        buffer = x.new_empty(
            min(step, len(x)) * min(_TILE, len(weight)), dtype=acc_dtype_of(x.dtype)
        )
        for strip in spans(0, len(x), step):
            for columns in spans(0, len(weight), _TILE):
                height, width = strip.stop - strip.start, columns.stop - columns.start
                u = buffer[: height * width].view(height, width)
                multiply(x[strip], weight[columns].T, u, self._scratch)
                if classes.bias is not None:
                    u += classes.bias[columns]
                yield strip, columns, activate_(u, _gain(tokens, strip), classes.form)


def _restate(
    e: Tensor, offsets: Tensor, classes: VocabBlock, gain: Tensor | None, rows: Rows
) -> None:
    """Make what was stored what the rows are to become, in place."""
    lift = (rows.scales[:, LOG2_SCALE, None] - fp16_shift(e.dtype)).exp2()
    for index, columns in enumerate(spans(0, e.shape[1], _TILE)):
        tile, offset = e[:, columns], offsets[index, :, None]
        if classes.form.moment:
            z, weights = (
                tile.view(shifted_logits_dtype(e.dtype)) + offset,
                cut(classes.class_weight, columns),
            )
            tile.copy_(final(z, weights, gain, rows, classes.form))
        else:
            change = (offset - rows.scales[:, OFFSET, None]).exp() * lift
            tile.mul_(change if rows.mix is None else change * rows.mix[:, :1])


def _rank(z: Tensor, first: int, logits: Tensor, ids: Tensor) -> None:
    """Fill one list of `TopK` from a tile whose first class is `first`."""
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
