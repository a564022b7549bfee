"""dX, from each rank's term for a chunk to the gradient of `hidden`, in each `hidden_mode`."""

from collections.abc import Callable

import torch
from torch import Tensor

from vp_xent import collectives
from vp_xent.kernels.interface import Tokens
from vp_xent.schedules import ranging
from vp_xent.schedules.step import Step


class HiddenGradient:
    """For each chunk, call `send` once its term is known and `store` once dW is queued.

    Sums over ranks are wide. The replicated mode all-reduces each chunk. The sequence mode puts
    the chunks back in the order of the tokens, and reduce-scatters once.

    `units`, [N], is for a float16 gradient whose upstream is not yet known: each row is then held
    as a multiple of a power of two, by which its entry in `units` is multiplied.
    """

    def __init__(
        self, step: Step, live: int, out: Tensor | None = None, units: Tensor | None = None
    ) -> None:
        """`live` is read in sequence mode only, where the wait comes first."""
        self._step, self._live, self._out, self._units = step, live, out, units
        self._all_tokens: Tensor | None = None
        self._wait: Callable[[], object] | None = None
        self._pending: tuple[Tensor, Tensor | None, Tokens | None] | None = None

    def send(self, dx: Tensor, factor: Tensor, tokens: Tokens) -> None:
        """Take `factor * dx`. That product comes before any sum: each rank has its own factor."""
        step = self._step
        if step.group is None or step.call.hidden_mode == "partial":
            self._pending = dx, factor, tokens
        elif not step.gathers:
            step.kernels.scale(dx, factor, dx)
            self._wait, self._pending = collectives.start_sum(dx, step.group), (dx, None, tokens)
        else:
            if self._all_tokens is None:
                self._all_tokens = step.empty(step.tokens, step.hidden_size)
                if self._live < step.tokens:
                    self._all_tokens.zero_()
            step.kernels.scale(dx, factor, self._all_tokens, tokens)
            if tokens.slots.stop == self._live:
                own = step.empty(step.own_tokens, step.hidden_size)
                self._wait = collectives.start_scattered_sum(self._all_tokens, own, step.group)
                self._pending = own, None, None

    def store(self) -> None:
        if self._pending is None:
            return
        if self._wait is not None:
            self._wait()
        dx, factor, tokens = self._pending
        self._pending = self._wait = self._all_tokens = None
        if self._units is not None:
            factor = torch.ones_like(dx[:, 0]) if factor is None else factor
            units = ranging.unit_for(ranging.row_peaks(dx) * factor)
            self._units[self._step.own if tokens is None else tokens.positions] *= units
            factor = factor / units
        self._step.kernels.scale(dx, factor, self._matrix(), tokens)

    def finish(self, tokens: Tokens, live: int) -> Tensor:
        """The gradient as a matrix, with zeros for the `tokens` that no chunk has dealt with."""
        out = self._matrix()
        if not live:
            out.zero_()
        elif live < tokens.size and not self._step.gathers:
            out.index_fill_(0, tokens.positions[live:], 0)
        return out

    def _matrix(self) -> Tensor:
        if self._out is None:  # no sooner, so that it can take the products' memory
            step = self._step
            self._out = step.empty(step.own_tokens, step.hidden_size, dtype=step.hidden.dtype)
        return self._out
