"""The passes over logits that already exist: what a backend provides, and the plain backend.

They compute what `interface` describes, with the logits in the place of the product. No E is
stored: backward makes each tile of it anew, and writes only the gradient.
"""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from vp_xent.kernels.api import (
    AUX_SUM,
    GATHERED,
    ROW_MAX,
    SUM_EXP,
    TARGET_GRAD,
    Form,
    Rows,
    Tokens,
    acc_dtype_of,
)
from vp_xent.kernels.logit_math import activate_, final, locate, put_, weighed
from vp_xent.sizes import spans
from vp_xent.tables import Table


class Logits(NamedTuple):
    table: Table
    width: int  # the real classes. Further columns are padding, and are never read.
    start: int = 0  # the first one's global id
    form: Form = Form()
    class_weight: Tensor | None = None  # [width], wide and contiguous


class Softmax(NamedTuple):
    """log p = (z - top) - log_total. Kept apart, the two take no rounding from the size of z."""

    norms: Tensor  # [n, 2], contiguous: top and log_total
    log: bool  # whether the result is log p, or p


class Passes(Protocol):
    """None waits for the device or copies the logits, and each gives the same bits every time."""

    def read(self, logits: Logits, tokens: Tokens) -> Tensor:
        """This rank's `partial_stats`."""

    def differentiate(
        self, logits: Logits, tokens: Tokens, rows: Rows, factor: Tensor, out: Table
    ) -> None:
        """`out = factor[:, None] * E`, with zeros in blank rows and padding. It may be `logits`."""

    def weigh(self, logits: Logits, softmax: Softmax, grad_output: Table) -> Tensor:
        """Each row's sum of the pull on log p, which is `grad_output` or `grad_output * p`."""

    def normalise(
        self, logits: Logits, softmax: Softmax, out: Table, pull: tuple[Table, Tensor] | None = None
    ) -> None:
        """Write the result; or its gradient, given the upstream and all ranks' sum from `weigh`."""


class PlainPasses(Passes):
    def read(self, logits: Logits, tokens: Tokens) -> Tensor:
        values = logits.table.values
        partial_stats = values.new_zeros(
            tokens.size, GATHERED + 1, dtype=acc_dtype_of(values.dtype)
        )
        partial_stats[:, ROW_MAX] = lowest = torch.finfo(partial_stats.dtype).min
        for strip, z in _strips(logits, tokens.gain) if logits.width else ():
            labels = tokens.labels[strip, None]
            held, column = locate(labels, logits.start, logits.width)
            partial_stats[strip, GATHERED:] = z.gather(1, column).masked_fill_(~held, 0)
            if logits.form.moment:
                partial_stats[strip, AUX_SUM] = weighed(z, logits.class_weight).sum(1)
            put_(z, labels, logits.start, -torch.inf)
            partial_stats[strip, ROW_MAX] = top = z.amax(1).clamp_(min=lowest)
            partial_stats[strip, SUM_EXP] = z.sub_(top[:, None]).exp_().sum(1)
        return partial_stats

    def differentiate(
        self, logits: Logits, tokens: Tokens, rows: Rows, factor: Tensor, out: Table
    ) -> None:
        entries = rows.scales[:, TARGET_GRAD, None] if rows.overrides is None else rows.overrides[1]
        for strip, z in _strips(logits, tokens.gain):
            gain = None if tokens.gain is None else tokens.gain[strip, None]
            e = final(z, logits.class_weight, gain, rows.part(strip), logits.form)
            labels = tokens.labels[strip, None]
            if logits.width:
                put_(e, labels, logits.start, entries[strip])
            _write(out, strip, e.mul_(factor[strip, None]).masked_fill_(labels < 0, 0), 0)

    def weigh(self, logits: Logits, softmax: Softmax, grad_output: Table) -> Tensor:
        sums = softmax.norms.new_empty(len(softmax.norms))
        for strip, z in _strips(logits):
            pulls = _wide(grad_output, strip, logits.width)
            if not softmax.log:
                pulls *= _logprobs_(z, softmax.norms[strip]).exp_()
            sums[strip] = pulls.sum(1)
        return sums

    def normalise(
        self, logits: Logits, softmax: Softmax, out: Table, pull: tuple[Table, Tensor] | None = None
    ) -> None:
        for strip, z in _strips(logits):
            z = _logprobs_(z, softmax.norms[strip])
            if pull is None:
                _write(out, strip, *((z, -torch.inf) if softmax.log else (z.exp_(), 0)))
                continue
            p, grad_output, sums = (
                z.exp_(),
                _wide(pull[0], strip, logits.width),
                pull[1][strip, None],
            )
            gradient = (
                grad_output.sub_(p.mul_(sums)) if softmax.log else grad_output.sub_(sums).mul_(p)
            )
            _write(out, strip, gradient, 0)


def _strips(logits: Logits, gain: Tensor | None = None) -> Iterator[tuple[slice, Tensor]]:
    """Wide copies of a few rows: that stay in a CPU's cache, or that keep a GPU busy."""
    elements = 2**18 if logits.table.values.is_cpu else 2**22
    for strip in spans(0, len(logits.table.rows), elements // max(logits.width, 1)):
        u = _wide(logits.table, strip, logits.width)
        yield strip, activate_(u, None if gain is None else gain[strip, None], logits.form)


def _wide(table: Table, strip: slice, width: int) -> Tensor:
    return table.values[table.rows[strip], :width].to(acc_dtype_of(table.values.dtype))


def _write(out: Table, strip: slice, values: Tensor, padding: float) -> None:
    rows, width = out.rows[strip], values.shape[1]
    out.values[rows, :width] = values.to(out.values.dtype)
    if width < out.values.shape[1]:
        out.values[:, width:].index_fill_(0, rows, padding)


def _logprobs_(z: Tensor, norms: Tensor) -> Tensor:
    return z.sub_(norms[:, :1]).sub_(norms[:, 1:])
