"""dX, from each rank's term for a chunk to the gradient of `hidden`, in each `hidden_mode`."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from vp_xent.core.head import Step
from vp_xent.distributed import collectives, rank_check
from vp_xent.kernels.api import Tokens
from vp_xent.kernels.drift import STAMP_SIZE, stamp_rows
from vp_xent.kernels.logit_math import row_peaks
from vp_xent.schedules import ranging


class DgradReducer:
    """For each chunk, call `send` or `fill` for its term, and `store` once dW is queued.

    Sums over ranks are wide. The replicated mode all-reduces each chunk. The sequence mode puts
    the chunks back in the order of the tokens, and reduce-scatters once.

    `units`, [N], is for a float16 gradient whose upstream is not yet known: each row is then held
    as a multiple of a power of two, by which its entry in `units` is multiplied.
    """

    def __init__(
        self,
        step: Step,
        live: int,
        call_number: Tensor | None,
        grad_output: Tensor | None = None,
        out: Tensor | None = None,
        units: Tensor | None = None,
    ) -> None:
        """`live` is read in sequence mode only, where the wait comes first.

        Each sum over the ranks carries a stamp of `call_number` and `grad_output`: see `drift`.
        """
        self._step, self._live, self._out, self._units = step, live, out, units
        self._call_number, self._grad_output = call_number, grad_output
        self._stamp_rows = stamp_rows(step.hidden_size) * step.sums_hidden
        self._message: Tensor | None = None  # the rows of dX that are summed, then their stamp
        self._wait: Callable[[], object] | None = None
        self._pending: tuple[Tensor, Tensor | None, Tokens | None] | None = None

    def allocate(self, tokens: Tokens) -> Tensor:
        """Return room for this rank's term of a chunk's dX, [n, H]."""
        step = self._step
        if step.gathers or not step.sums_hidden:
            return step.empty(tokens.size, step.hidden_size)
        self._message = step.empty(tokens.size + self._stamp_rows, step.hidden_size)
        return self._message[: tokens.size]

    def send(self, dx: Tensor, factor: Tensor, tokens: Tokens) -> None:
        """Take `factor * dx`. That product comes before any sum: each rank has its own factor."""
        if self._step.sums_hidden:
            self.fill(partial(self._step.kernels.scale, dx, factor), tokens, dx)
        else:
            self._pending = dx, factor, tokens

    def fill(
        self,
        write: Callable[[Tensor, Tokens | None], None],
        tokens: Tokens,
        room: Tensor | None = None,
    ) -> None:
        """Take what `write(out, tokens)` gives, which places its rows as `Backend.scale` does."""
        step = self._step
        if step.gathers and step.group is not None:
            # Each rank's piece of the message ends in a stamp of its own.
            ranks, piece = len(step.widths), step.own_tokens + self._stamp_rows
            if self._message is None:
                self._message = step.empty(ranks * piece, step.hidden_size)
                if self._live < step.tokens:
                    self._message.zero_()
            rows = tokens.positions + tokens.positions // step.own_tokens * self._stamp_rows
            write(self._message, tokens._replace(positions=rows))
            if tokens.slots.stop == self._live:
                own = step.empty(piece, step.hidden_size)
                own[step.own_tokens :].fill_(torch.nan)
                self._write_stamps(self._message, ranks)
                self._wait = collectives.reduce_scatter_async(self._message, own, step.group)
                self._pending = own, None, None
        elif step.sums_hidden or self._units is not None:
            dx = self.allocate(tokens) if room is None else room
            write(dx, None)
            self._pending = dx, None, tokens
            if self._message is not None and step.group is not None:
                self._write_stamps(self._message, 1)
                self._wait = collectives.all_reduce_async(self._message, step.group)
                self._pending = self._message, None, tokens
        else:
            write(self._matrix(), tokens)

    def _write_stamps(self, message: Tensor, pieces: int) -> None:
        assert self._call_number is not None
        stamps = message.view(pieces, -1)[:, -STAMP_SIZE:]
        self._step.kernels.write_stamp(self._call_number, self._grad_output, stamps)

    def store(self) -> None:
        if self._pending is None:
            return
        step, (dx, factor, tokens) = self._step, self._pending
        if self._wait is not None and step.group is not None:
            self._wait()
            verdict = step.kernels.judge_stamp(dx.view(-1)[-STAMP_SIZE:], len(step.widths))
            rank_check.report_later(verdict, step.group, step.call.host_sync)
            dx = dx[: -self._stamp_rows]
            factor = verdict.as_strided(dx.shape[:1], (0,))  # 1, or NaN after a fault
        self._pending = self._wait = self._message = None
        if self._units is not None:
            factor = torch.ones_like(dx[:, 0]) if factor is None else factor
            units = ranging.unit_for(row_peaks(dx) * factor)
            self._units[self._step.own if tokens is None else tokens.positions] *= units
            factor = factor / units
        self._step.kernels.scale(dx, factor, self._matrix(), tokens)

    def finish(self, tokens: Tokens, live: int) -> Tensor:
        """The gradient, with zeros for the `tokens` that no chunk has dealt with."""
        out = self._matrix()
        if not live:
            out.zero_()
        elif live < tokens.size and not self._step.gathers:
            out.index_fill_(0, tokens.positions[live:], 0)
        shape = self._step.hidden.shape
        return out if out.shape == shape else out.view(shape)

    def _matrix(self) -> Tensor:
        if self._out is None:  # as late as may be, so that it can take the products' memory
            step = self._step
            self._out = step.empty(step.own_tokens, step.hidden_size, dtype=step.hidden.dtype)
        return self._out
