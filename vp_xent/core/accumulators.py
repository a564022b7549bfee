"""dW, summed over the chunks more finely than it is returned, in little more than its memory."""

import torch
from torch import Tensor

from vp_xent.core.head import Step
from vp_xent.kernels.api import cut
from vp_xent.kernels.cublas import aligned_spans, gemm_and_add, gemm_and_downcast, multiply
from vp_xent.sizes import SCALE_BLOCK, ceil_div, spans


def allocate_spill(step: Step) -> Tensor:
    """Room for those float32 sums that do not fit in the gradient itself, or for units."""
    if step.plan.packed:
        return step.empty(step.width, ceil_div(step.hidden_size, SCALE_BLOCK))
    rows = step.width - _rows_in_place(step) if _spills(step) else 0
    return step.empty(rows, step.hidden_size)


class Float32Wgrad:
    """Fills `out`, a contiguous tensor like the weight, in one of three ways.

    - A wide `out` is its own accumulator.
    - A 16-bit `out` that gets only one chunk is written straight from the product.
    - Otherwise the first half of the float32 sums lives in `out`'s bytes and the second in
      `spill`, so the accumulator costs the weight's size once, not twice.

    The sums, and the hidden states that `add` is given, count in `unit`, if there is one.
    """

    def __init__(
        self, step: Step, out: Tensor, unit: Tensor | None, spill: Tensor | None = None
    ) -> None:
        """`spill` is from `allocate_spill`, where the sums must outlive this object."""
        self._step, self._out, self.unit = step, out, unit
        self._sums: list[tuple[int, Tensor]] = []  # each part's first row, and the part
        if out.dtype == step.wide:
            self._sums = [(0, out[: step.width])]
        elif _spills(step):
            half, spill = _rows_in_place(step), allocate_spill(step) if spill is None else spill
            inside = out.view(-1)[: 2 * half * step.hidden_size].view(step.wide)
            self._sums = [(0, inside.view(half, step.hidden_size)), (half, spill)]

    def add(self, rows: slice, e: Tensor, scaled_x: Tensor, *, first: bool) -> None:
        """`dW[rows] += e.T @ scaled_x`, where the `first` chunk overwrites."""
        scratch = self._step.scratch
        for origin, part in self._sums or [(0, self._out)]:
            start, stop = max(rows.start, origin), min(rows.stop, origin + part.shape[0])
            for span in aligned_spans(start, stop) if start < stop else ():
                e_t = cut(e.T, slice(span.start - rows.start, span.stop - rows.start))
                out = cut(part, slice(span.start - origin, span.stop - origin))
                if self._sums:
                    multiply(e_t, scaled_x, out, scratch, add=not first)
                else:
                    gemm_and_downcast(e_t, scaled_x, out, scratch, self.unit)

    def unwritten(self) -> Tensor | None:
        """Memory that is free until `add` is given the kept columns, which come last."""
        step = self._step
        return self._out[step.kept].view(-1) if step.kept.stop and _is_lone_chunk(step) else None

    def clear(self) -> None:
        """Stand in for `add` when there was no token to score."""
        for _, part in self._sums or [(0, self._out)]:
            part.zero_()

    def finish(self, scale: Tensor | None = None) -> None:
        """Leave `scale` times the sums in `out`. A `scale` needs a plan that streams."""
        step, out = self._step, self._out
        if self.unit is not None:
            scale = self.unit if scale is None else scale * self.unit

        def write(sums: Tensor, origin: int) -> None:
            if len(sums):
                factor = None if scale is None else scale.expand(len(sums))
                step.kernels.scale(sums, factor, out[origin : origin + len(sums)])

        if len(self._sums) == 2:
            (_, inside), (half, spill) = self._sums
            # The results for rows r:2r land on the sums of rows r/2:r, which are done with.
            # Only the first few rows have to step aside.
            done = max(step.scratch // (8 * step.hidden_size) // 8 * 8, 1)
            write(inside[:done].clone(), 0)
            while done < half:
                write(inside[done : 2 * done], done)
                done *= 2
            write(spill, half)
        elif self._sums and scale is not None:
            write(out[: step.width], 0)
        if step.width < out.shape[0]:
            out[step.width :].zero_()


class BlockScaledWgrad:
    """Sums a few streamed chunks in `out`'s own bytes, as float16 multiples of `units`.

    That moves a third of the bytes that float32 sums would, and leaves their memory to E.
    """

    unit = None

    def __init__(self, step: Step, out: Tensor, units: Tensor) -> None:
        self._step, self._out, self._units = step, out, units
        self._sums = out[: step.width].view(torch.float16)

    def add(self, rows: slice, e: Tensor, scaled_x: Tensor, *, first: bool) -> None:
        """`rows` are all of them: a plan that streams has one block."""
        step = self._step
        if step.width:
            sums = self._sums, self._units
            step.kernels.wgrad_block_scaled(
                e, scaled_x, *sums, add=not first, yields=step.sums_hidden
            )

    def clear(self) -> None:
        self._sums.zero_()
        self._units.zero_()

    def finish(self, scale: Tensor) -> None:
        step = self._step
        if step.width:
            step.kernels.scale(self._sums, self._units * scale, self._out[: step.width])
        if step.width < len(self._out):
            self._out[step.width :].zero_()


class BufferWgrad:
    """Adds dW to the caller's float32 `buffer`, which may have any strides, as it comes."""

    def __init__(self, step: Step, buffer: Tensor, unit: Tensor | None) -> None:
        self._step, self._buffer, self.unit = step, buffer, unit

    def add(self, rows: slice, e: Tensor, scaled_x: Tensor, *, first: bool) -> None:
        part, scratch = self._buffer[rows], self._step.scratch
        for span in aligned_spans(0, len(part)) if len(part) else ():
            gemm_and_add(e[:, span].T, scaled_x, part[span], scratch, self.unit)


def add_sums(step: Step, sums: Tensor, scale: Tensor, buffer: Tensor) -> None:
    """`buffer += sums * scale`, in strips: the CPU makes copies where dtypes differ."""
    for rows in spans(0, len(sums), step.scratch // (2 * step.hidden_size * sums.itemsize)):
        buffer[rows].addcmul_(sums[rows], scale)


def _spills(step: Step) -> bool:
    return (
        step.call.weight_requires_grad
        and step.weight.dtype != step.wide
        and not _is_lone_chunk(step)
    )


def _is_lone_chunk(step: Step) -> bool:
    return not step.plan.streamed and step.plan.chunk >= step.tokens


def _rows_in_place(step: Step) -> int:
    return step.width // 2 // 128 * 128
