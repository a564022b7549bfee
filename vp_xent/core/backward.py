"""One chunk of tokens backward: dgrad, the all-reduce of dX, and wgrad beside it."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed import Work

from vp_xent.core.accumulators import WgradAccumulator, fp16_scale_for
from vp_xent.core.head import Head
from vp_xent.distributed import collectives, rank_check
from vp_xent.kernels import cublas
from vp_xent.kernels.api import Tokens, VocabBlock, cut
from vp_xent.kernels.drift import STAMP_SIZE, stamp_rows
from vp_xent.kernels.logit_math import row_absmax
from vp_xent.planner import recomputed_blocks


class GradSinks(NamedTuple):
    """Says where each chunk's gradients go. A gradient that is not wanted has None."""

    dx: "DgradReducer | None"
    dw: WgradAccumulator | None
    dbias: Tensor | None  # [V], in acc_dtype


def backward_chunk(
    head: Head,
    tokens: Tokens,
    dlogits: Tensor,
    row_scale: Tensor,
    sinks: GradSinks,
    recompute: Callable[[Tensor, VocabBlock, Tensor], None] | None = None,
) -> None:
    """Add a chunk's gradients to `sinks`. The logits' gradient is `row_scale[:, None] * dlogits`.

    `row_scale` is [n]. `dlogits`, [n, saved classes], covers the first classes. For each further
    block, `recompute(x, block, out)` must write them. Afterwards, call `sinks.dx.wait_and_store()`.
    """
    backend, dx, dw = head.batch.backend, sinks.dx, sinks.dw
    x_scale = row_scale if dw is None or dw.scale is None else row_scale / dw.scale
    if recompute is not None:
        _backward_in_blocks(head, tokens, dlogits, row_scale, x_scale, sinks, recompute)
        return

    # dgrad: dX = row_scale * (dlogits @ W). Its kernel also gathers wgrad's operand.
    scaled_x = None if dw is None else head.row_gather(tokens, x_scale)
    if dx is not None:
        weight = head.block(head.saved_cols).weight
        dgrad = partial(backend.dgrad, dlogits, weight, row_scale, scaled_x, head.plan.scratch)
        dx.write_and_reduce(dgrad, tokens)  # This only starts the all-reduce.
        del weight, dgrad
    elif scaled_x is not None:
        backend.gather_rows(scaled_x)

    # wgrad: dW += dlogits.T @ (row_scale * X), while the all-reduce is under way.
    if dw is not None and scaled_x is not None:
        dw.add(head.saved_cols, dlogits, scaled_x.out, is_first=tokens.is_first)
    if sinks.dbias is not None and head.saved_cols.stop:
        backend.bias_grad(dlogits, row_scale, tokens.labels, sinks.dbias)


def _backward_in_blocks(
    head: Head,
    tokens: Tokens,
    saved_dlogits: Tensor,
    row_scale: Tensor,
    x_scale: Tensor,
    sinks: GradSinks,
    recompute: Callable[[Tensor, VocabBlock, Tensor], None],
) -> None:
    """Do the same a block of classes at a time, where forward has not saved all of them."""
    backend, scaled_x = head.batch.backend, None
    dx = None if sinks.dx is None else sinks.dx.allocate(tokens)
    backend.gather_rows(x := head.row_gather(tokens))

    # The blocks run from the last class down, so that they can borrow dW's unwritten first rows.
    # The saved classes come last, so that the all-reduce overlaps the largest wgrad.
    grad_weight = None if sinks.dw is None else sinks.dw.free_memory()
    dw_rows_per_class = None  # A weight that has to be cast gives no room for wider blocks.
    if grad_weight is not None and grad_weight.dtype == head.dtype:
        dw_rows_per_class = tokens.size / head.hidden_size
    order = recomputed_blocks(head.plan, head.batch.local_vocab, dw_rows_per_class)
    order += [head.saved_cols] * (head.saved_cols.stop > 0)
    for cols in order:
        is_saved, dlogits = cols is head.saved_cols, saved_dlogits
        if not is_saved:
            room = None if grad_weight is None else grad_weight[: cols.start].view(-1)
            dlogits = head.new_matrix(tokens.size, cols.stop - cols.start, room)
        block = head.block(cols, cast=dx is not None or not is_saved)
        if not is_saved:
            recompute(x.out, block, dlogits)
        if dx is not None and sinks.dx is not None:
            cublas.dgrad(dlogits, block.weight, dx, head.plan.scratch, add=cols is not order[0])
            if cols is order[-1]:
                sinks.dx.scale_and_reduce(dx, row_scale, tokens)
        del block
        if sinks.dw is not None:
            if scaled_x is None:
                backend.gather_rows(scaled_x := head.row_gather(tokens, x_scale))
            sinks.dw.add(cols, dlogits, scaled_x.out, is_first=tokens.is_first)
        if sinks.dbias is not None:
            backend.bias_grad(dlogits, row_scale, tokens.labels, sinks.dbias[cols])


class _Pending(NamedTuple):
    dx: Tensor  # ends in a stamp, if there is `work`
    tokens: Tokens
    row_scale: Tensor | None = None  # yet to be applied
    work: Work | None = None


class DgradReducer:
    """Takes each chunk's term of dX, sums it over the ranks, and fills the gradient of `hidden`.

    The sums are in acc_dtype, and each ends in a stamp: see `kernels.drift`. Replicated mode
    all-reduces each chunk, and sequence mode reduce-scatters it.
    """

    def __init__(
        self,
        head: Head,
        headers: Tensor | None,
        grad_output: Tensor | None = None,
        out: Tensor | None = None,
        out_scales: Tensor | None = None,
    ) -> None:
        """`headers` and `grad_output` go into the stamp.

        `out_scales`, [N], is for a float16 gradient whose `grad_output` is not known yet, and which
        might underflow until then. The true dX[i] is `out[i] * out_scales[i]`.
        """
        self._head, self._batch = head, head.batch
        self._headers, self._grad_output = headers, grad_output
        self._out, self._out_scales = out, out_scales
        self._mode = head.batch.config.hidden_mode
        self._stamp_rows = 0 if self._mode == "partial" else stamp_rows(head.hidden_size)
        self._message: Tensor | None = None
        self._pending: _Pending | None = None
        self._num_stored = 0  # In sequence mode, this counts the gradient's rows written so far.

    def allocate(self, tokens: Tokens) -> Tensor:
        """Return room for this rank's term of a chunk's dX, [n, H]."""
        if self._mode != "replicated":
            return self._batch.empty(tokens.size, self._head.hidden_size)
        self._message = self._batch.empty(tokens.size + self._stamp_rows, self._head.hidden_size)
        return self._message[: tokens.size]

    def scale_and_reduce(self, dx: Tensor, row_scale: Tensor, tokens: Tokens) -> None:
        """Take `dx` from `allocate`. It is scaled before the sum, as the ranks' scales differ."""
        if self._mode == "partial":
            self._pending = _Pending(dx, tokens, row_scale)
        else:
            self.write_and_reduce(
                partial(self._batch.backend.scale_rows, dx, row_scale), tokens, dx
            )

    def write_and_reduce(
        self,
        write: Callable[[Tensor, Tokens | None], None],
        tokens: Tokens,
        room: Tensor | None = None,
    ) -> None:
        """Have `write(out, tokens)` store the chunk's term of dX, [n, H], and start its sum."""
        batch, head = self._batch, self._head
        if self._mode == "sequence" and batch.group is not None:
            window = head.windows.window_of(tokens)
            length = window.stop - window.start  # Each rank's piece then ends in its own stamp.
            own = batch.empty(length + self._stamp_rows, head.hidden_size)
            self._message = batch.empty(batch.num_ranks * len(own), head.hidden_size)
            if tokens.size < batch.num_ranks * length:
                self._message.zero_()
            rows = head.windows.rows_in_message(tokens, self._stamp_rows)
            write(self._message, tokens._replace(positions=rows))
            own[length:].fill_(torch.nan)
            self._write_stamps(self._message, batch.num_ranks)
            work = collectives.reduce_scatter_async(self._message, own, batch.group)
            self._pending = _Pending(own, tokens, work=work)
        elif self._mode == "replicated" or self._out_scales is not None:
            write(dx := self.allocate(tokens) if room is None else room, None)
            self._pending = _Pending(dx, tokens)
            if self._message is not None and batch.group is not None:
                self._write_stamps(self._message, 1)
                work = collectives.all_reduce_async(self._message, batch.group)
                self._pending = _Pending(self._message, tokens, work=work)
        else:
            write(self._grad_hidden(), tokens)

    def wait_and_store(self) -> None:
        """Once wgrad is queued, wait for the sum, and put its rows at their tokens' positions."""
        if self._pending is None:
            return
        batch, (dx, tokens, scale, work) = self._batch, self._pending
        if work is not None and batch.group is not None:
            work.wait()
            verdict = batch.backend.judge_stamp(dx.view(-1)[-STAMP_SIZE:], batch.num_ranks)
            rank_check.raise_in_next_call(verdict, batch.group, batch.config.host_sync)
            dx = dx[: -self._stamp_rows]
            scale = verdict.as_strided(dx.shape[:1], (0,))  # 1, or NaN after a fault
        self._pending = self._message = work = None
        out, window = self._grad_hidden(), None
        if self._mode == "sequence":  # The rows of `dx` are a window of this rank's own tokens.
            window = self._head.windows.window_of(tokens)
            if self._num_stored < window.start:
                out[self._num_stored : window.start].zero_()
            out, self._num_stored = cut(out, window), window.stop
        if self._out_scales is not None:
            scale = torch.ones_like(dx[:, 0]) if scale is None else scale
            powers = fp16_scale_for(row_absmax(dx) * scale)
            rows = tokens.positions if window is None else window
            self._out_scales[self._head.local_positions][rows] *= powers
            scale = scale / powers
        batch.backend.scale_rows(dx, scale, out, tokens if window is None else None)

    def finish(self, num_valid: int) -> Tensor:
        """Return the gradient of `hidden`, with zeros for the tokens that no chunk has written."""
        out, tokens, shape = self._grad_hidden(), self._batch.tokens, self._head.hidden.shape
        if num_valid < tokens.size and self._mode == "sequence":
            out[self._num_stored :].zero_()
        elif num_valid < tokens.size:
            out.index_fill_(0, tokens.positions[num_valid:], 0)
        return out if out.shape == shape else out.view(shape)

    def _write_stamps(self, message: Tensor, pieces: int) -> None:
        assert self._headers is not None
        stamps = message.view(pieces, -1)[:, -STAMP_SIZE:]
        number = rank_check.call_number(self._headers)
        self._batch.backend.write_stamp(number, self._grad_output, stamps)

    def _grad_hidden(self) -> Tensor:
        if self._out is None:  # This comes late, so that it can reuse the GEMMs' temporary memory.
            head = self._head
            self._out = self._batch.empty(
                head.local_tokens, head.hidden_size, dtype=head.hidden.dtype
            )
        return self._out
