"""dW's accumulators, which sum the chunks' wgrads, using the gradient's own memory if they can."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from vp_xent.config import FP16_SHIFT, SCALE_BLOCK, ceil_div, spans
from vp_xent.core.head import Head
from vp_xent.kernels import cublas
from vp_xent.kernels.api import Tokens, cut
from vp_xent.kernels.logit_math import row_absmax


class WgradAccumulator(ABC):
    scale: Tensor | None = None
    """In float16, `scaled_x` and the sums are divided by this 0-d power of two."""

    @abstractmethod
    def add(self, rows: slice, dlogits: Tensor, scaled_x: Tensor, *, is_first: bool) -> None:
        """Add `dlogits.T @ scaled_x`, from [n, rows] and [n, H], to these rows of dW."""

    def free_memory(self) -> Tensor | None:
        """Return a tensor like the weight, if each of its rows is unused until `add` gets it."""
        return None

    def clear(self) -> None:
        """Stand in for `add` where there was no valid token."""
        return

    def finish(self, grad_output: Tensor | None = None) -> None:
        """Leave the sum in the gradient, times the 0-d `grad_output` if one is given."""
        return

    def add_to(self, buffer: Tensor, grad_output: Tensor) -> None:
        """In the place of `finish`, add the sum times `grad_output` to a `buffer`, [V, H]."""
        raise NotImplementedError


class DenseAccumulator(WgradAccumulator):
    """Fills `out`, a contiguous tensor like the weight, in one of three ways.

    - An `out` in acc_dtype is its own accumulator.
    - A 16-bit `out` that gets only one chunk is written straight from the GEMM.
    - Otherwise the first half of the float32 sums lives in the bytes of `out`, and the second in
      `side_storage`. The accumulator then costs the weight's size once, and not twice.
    """

    def __init__(
        self, head: Head, out: Tensor, scale: Tensor | None, side_storage: Tensor | None = None
    ) -> None:
        """Pass the `side_storage` where the sums must outlive this object."""
        self._head, self._out, self.scale = head, out, scale
        self._parts: list[tuple[int, Tensor]] = []  # each part's first row, and its sums
        acc_dtype, width = head.batch.acc_dtype, head.hidden_size
        if out.dtype == acc_dtype:
            self._parts = [(0, out[: head.batch.local_vocab])]
        elif not head.is_one_chunk:
            half = _rows_in_place(head)
            inside = out.view(-1)[: 2 * half * width].view(acc_dtype).view(half, width)
            if side_storage is None:
                side_storage = head.batch.empty(head.batch.local_vocab - half, width)
            self._parts = [(0, inside), (half, side_storage)]

    def add(self, rows: slice, dlogits: Tensor, scaled_x: Tensor, *, is_first: bool) -> None:
        scratch = self._head.plan.scratch
        for first, part in self._parts or [(0, self._out)]:
            start, stop = max(rows.start, first), min(rows.stop, first + part.shape[0])
            for span in cublas.aligned_spans(start, stop) if start < stop else ():
                a = cut(dlogits.T, slice(span.start - rows.start, span.stop - rows.start))
                out = cut(part, slice(span.start - first, span.stop - first))
                if self._parts:
                    cublas.gemm(a, scaled_x, out, scratch, add=not is_first)
                else:
                    cublas.gemm_and_downcast(a, scaled_x, out, scratch, self.scale)

    def raise_scale(self, scale: Tensor | None) -> None:
        """Make `self.scale` at least `scale`, in place, and restate the sums so far against it."""
        assert scale is not None and self.scale is not None
        scale = torch.maximum(scale, self.scale)
        for _, part in self._parts:
            part *= self.scale / scale
        self.scale.copy_(scale)

    def free_memory(self) -> Tensor | None:
        return self._out if self._head.is_one_chunk else None

    def clear(self) -> None:
        for _, part in self._parts or [(0, self._out)]:
            part.zero_()

    def finish(self, grad_output: Tensor | None = None) -> None:
        head, out, scale = self._head, self._out, grad_output
        if self.scale is not None:
            scale = self.scale if scale is None else scale * self.scale

        def downcast(sums: Tensor, first: int) -> None:
            if len(sums):
                scales = None if scale is None else scale.expand(len(sums))
                head.batch.backend.scale_rows(sums, scales, out[first : first + len(sums)])

        if len(self._parts) == 2:
            (_, inside), (half, side_storage) = self._parts
            # The results for rows r:2r land on the sums of rows r/2:r, which are done with.
            # Only the first few rows have to be copied out of the way.
            done = max(head.plan.scratch // (8 * head.hidden_size) // 8 * 8, 1)
            downcast(inside[:done].clone(), 0)
            while done < half:
                downcast(inside[done : 2 * done], done)
                done *= 2
            downcast(side_storage, half)
        elif self._parts and scale is not None:
            downcast(out[: head.batch.local_vocab], 0)
        if head.batch.local_vocab < out.shape[0]:
            out[head.batch.local_vocab :].zero_()

    def add_to(self, buffer: Tensor, grad_output: Tensor) -> None:
        (_, sums), head = self._parts[0], self._head
        scale = grad_output if self.scale is None else self.scale * grad_output
        strip = head.plan.scratch // (2 * head.hidden_size * sums.itemsize)
        for rows in spans(0, len(sums), strip):  # The CPU makes copies where the dtypes differ.
            buffer[rows].addcmul_(sums[rows], scale)


class BlockScaledAccumulator(WgradAccumulator):
    """Sums a few chunks in the bytes of `out`: the true sum is a float16 value times its scale.

    That moves a third of the bytes that float32 sums would, and leaves their memory to `dlogits`.
    """

    def __init__(self, head: Head, out: Tensor, scales: Tensor) -> None:
        self._batch, self._out, self._scales = head.batch, out, scales
        self._sums = out[: head.batch.local_vocab].view(torch.float16)

    def add(self, rows: slice, dlogits: Tensor, scaled_x: Tensor, *, is_first: bool) -> None:
        batch = self._batch  # `rows` are all of them, since this schedule recomputes no block.
        if batch.local_vocab:
            sums_dx = batch.config.hidden_requires_grad and batch.config.hidden_mode != "partial"
            batch.backend.wgrad_block_scaled(
                dlogits, scaled_x, self._sums, self._scales, add=not is_first, shares_sms=sums_dx
            )

    def clear(self) -> None:
        self._sums.zero_()
        self._scales.zero_()

    def finish(self, grad_output: Tensor | None = None) -> None:
        width, scales = self._batch.local_vocab, self._scales
        if width:
            scales = scales if grad_output is None else scales * grad_output
            self._batch.backend.scale_rows(self._sums, scales, self._out[:width])
        if width < len(self._out):
            self._out[width:].zero_()

    def add_to(self, buffer: Tensor, grad_output: Tensor) -> None:
        if width := self._batch.local_vocab:
            scales = self._scales * grad_output
            self._batch.backend.add_block_scaled(self._sums, scales, buffer[:width])


class BufferAccumulator(WgradAccumulator):
    """Adds each wgrad straight to the caller's float32 `buffer`, which may have any strides."""

    def __init__(self, head: Head, buffer: Tensor, scale: Tensor | None) -> None:
        self._scratch, self._buffer, self.scale = head.plan.scratch, buffer, scale

    def add(self, rows: slice, dlogits: Tensor, scaled_x: Tensor, *, is_first: bool) -> None:
        part = self._buffer[rows]
        for span in cublas.aligned_spans(0, len(part)) if len(part) else ():
            cublas.gemm_and_add(dlogits[:, span].T, scaled_x, part[span], self._scratch, self.scale)


def allocate_side_storage(head: Head) -> Tensor | None:
    """Return the memory that an accumulator needs beside its `out`: sums, or block scales."""
    batch, width = head.batch, head.hidden_size
    if head.plan.block_scaled:
        return batch.empty(batch.local_vocab, ceil_div(width, SCALE_BLOCK))
    returns_dw = batch.config.weight_requires_grad and not batch.config.has_grad_buffer
    if returns_dw and head.weight.dtype != batch.acc_dtype:
        return batch.empty(batch.local_vocab - _rows_in_place(head), width)
    return None


def fp16_scale_for(magnitude: Tensor) -> Tensor:
    """Return the power of two by which `magnitude` divides to just under 2**FP16_SHIFT.

    Such a scale is exact, and is undone in float32. A float16 gradient that the loss scale will
    bring into range later therefore does not underflow first.
    """
    exponent = torch.frexp(magnitude.nan_to_num(0, 0)).exponent - FP16_SHIFT
    return ((exponent.clamp(-100, 100) + 127) << 23).view(torch.float32)


def wgrad_scale(head: Head, tokens: Tokens, row_scale: Tensor) -> Tensor | None:
    """Return the 0-d scale that keeps `row_scale * x`, [n, H], in float16's range for wgrad."""
    if not (head.batch.config.weight_requires_grad and tokens.size):
        return None
    peaks = head.gathered.peaks if head.is_sequence else row_absmax(head.hidden).flatten()
    peaks = peaks[tokens.positions] * row_scale.abs()
    return fp16_scale_for(torch.where(tokens.labels >= 0, peaks, 0).max().clamp(min=1e-37))


def _rows_in_place(head: Head) -> int:
    return head.batch.local_vocab // 2 // 128 * 128
