"""Run the caller's per-token loss under `vmap`, and keep its values and its gradients.

The function is called only while the call's forward runs for the first time. Backward reads the
saved gradients, so it does not matter what the function's captured variables hold by then.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from vp_xent.config import DIFFERENTIABLE_STATS, LossConfig, TokenStats
from vp_xent.core.batch import Batch
from vp_xent.distributed import collectives, signatures
from vp_xent.distributed.rank_check import Header
from vp_xent.kernels.api import Tokens

# An operator cannot take a function, so its config holds a key to this table.
_live: WeakValueDictionary[int, "TokenFunction"] = WeakValueDictionary()


def find(config: LossConfig) -> "TokenFunction":
    return _live[config.token_function]


class TokenFunction:
    """Holds one call's function and its further `tensors`, [*target.shape, ...] in rank order."""

    def __init__(self, function: Callable[..., Tensor], tensors: list[Tensor]) -> None:
        self._function, self._tensors, self.key = function, tensors, id(self)
        self.losses: Tensor | None = None  # [N], by compacted row, with 0 for an ignored token
        self.grads: dict[str, Tensor] = {}  # likewise, for each statistic that the function uses
        self._error: Exception | None = None
        self._num_rows = 0
        self._callers_excluded_keys = torch._C._dispatch_tls_local_exclude_set()
        self._needs_grads = torch.is_grad_enabled()
        _live[self.key] = self

    def uses_entropy(self, empty_stats: dict[str, Tensor], dims: int) -> bool:
        """Say whether the entropy will get a gradient, by running the function on 0 tokens."""
        tensors = [each.new_empty(0, *each.shape[dims:]) for each in self._tensors]
        try:
            return "entropy" in self._evaluate(empty_stats, tensors)[1]
        except Exception:  # Some operators refuse an empty batch. A real error will come again.
            return True

    def run(self, batch: Batch, tokens: Tokens, stats: dict[str, Tensor], waited: bool) -> None:
        """Fill a chunk's rows of `losses` and `grads` from its `stats`, each [n, ...]."""
        if tokens.first_row < self._num_rows:  # A retained graph is repeating the forward.
            return
        if self.losses is None:
            self.losses = batch.empty(batch.num_tokens).zero_()
        self._num_rows, valid = tokens.rows.stop, tokens.labels >= 0
        tensors = [batch.compact(each, tokens) for each in self._tensors]
        if not waited:  # The host cannot count the ignored rows, so they get harmless values.
            first = (batch.tokens.labels >= 0).max(0, keepdim=True).indices
            stand_in = batch.tokens._replace(positions=batch.tokens.positions[first])
            stand_ins = [batch.compact(each, stand_in) for each in self._tensors]
            tensors = [_where(valid, *pair) for pair in zip(tensors, stand_ins, strict=True)]
            stats = {name: _where(valid, x, x.new_zeros(())) for name, x in stats.items()}
        if self._error is not None:
            return
        try:
            losses, grads = self._evaluate(stats, tensors)
        except Exception as error:
            if "NoneType" in str(error):
                error.add_note("A field of stats is None unless the call asks for it.")
            if batch.group is None:
                raise
            self._error = error  # The other ranks expect this call's remaining collectives.
            return
        self.losses[tokens.rows] = _where(valid, losses, 0)
        for name, grad in grads.items():
            if name not in self.grads:
                self.grads[name] = batch.empty(batch.num_tokens, *grad.shape[1:]).zero_()
            self.grads[name][tokens.rows] = _where(valid, grad, 0)

    def check_ranks(self, loss: Tensor, config: LossConfig) -> Tensor:
        """Raise on all ranks if the function has raised on any, or if their results differ.

        This all-gathers a second header. Return `loss`, which is NaN if the host may not wait.
        """
        group, error = collectives.resolve(config.group), self._error
        if group is None or self.losses is None:
            return loss
        if error is None:
            used = "what the function differentiates", ", ".join(self.grads)
            signature = signatures.signature_of(config.for_caches(), (used,))
        else:
            text = f"the function raised {type(error).__name__}: {error}"
            signature = signatures.signature_of_error(ValueError(text))
        header = Header(signature, group, loss.device, config.host_sync)
        values = torch.cat([each.flatten() for each in (self.losses, *self.grads.values())])
        # Not every NaN has the same bits.
        header.add_checksum(
            "what the function returns", values.masked_fill(values.isnan(), torch.nan)
        )
        header.send()
        try:
            header.wait()
        except ValueError as shared:
            raise shared from error
        if error is not None:  # All ranks have this very error, or this rank may not wait.
            raise error
        return loss if header.waits else loss * header.nan_if_invalid(loss.new_ones(()))

    def _evaluate(
        self, stats: dict[str, Tensor], tensors: list[Tensor]
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Return each token's loss, [n], and its gradient for each statistic that it depends on."""

        def one_token(fields: dict[str, Tensor], *others: Tensor) -> Tensor:
            loss = self._function(TokenStats._make(map(fields.get, TokenStats._fields)), *others)
            if not isinstance(loss, Tensor) or not loss.is_floating_point():
                kind = loss.dtype if isinstance(loss, Tensor) else type(loss).__name__
                raise TypeError(f"the function must return a floating-point tensor, got {kind}")
            if loss.dim():
                raise ValueError(
                    f"the function must return a scalar for one token, got {list(loss.shape)}"
                )
            return loss

        with self._as_the_caller(stats["lse"].device):
            names = [name for name in DIFFERENTIABLE_STATS if name in stats and self._needs_grads]
            leaves = {name: stats[name].detach().requires_grad_() for name in names}
            copies = {name: each.clone() for name, each in (stats | leaves).items()}
            losses = torch.vmap(one_token)(copies, *tensors)  # It may write to the copies.
            if not losses.requires_grad:
                return losses, {}
            _require_no_other_leaf(losses, list(leaves.values()))
            grads = torch.autograd.grad(losses.sum(), list(leaves.values()), allow_unused=True)
        return losses.detach(), {x: g for x, g in zip(leaves, grads, strict=True) if g is not None}

    @contextmanager
    def _as_the_caller(self, device: torch.device) -> Iterator[None]:
        """Turn autograd and vmap on, which are off inside an operator. Autocast stays off.

        The function's graph is its own, so the saved-tensor hooks of a checkpoint must not see it.
        """
        included = torch._C._dispatch_tls_local_include_set()
        with (
            torch._C._ForceDispatchKeyGuard(included, self._callers_excluded_keys),
            torch.autocast(device.type, enabled=False),
            torch.set_grad_enabled(self._needs_grads),
            torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved),
        ):
            yield


def _require_no_other_leaf(losses: Tensor, leaves: list[Tensor]) -> None:
    pending: list[Any] = [torch.autograd.graph.get_gradient_edge(losses).node]
    seen = set(pending)
    while pending:
        node = pending.pop()
        if hasattr(node, "variable") and not any(node.variable is leaf for leaf in leaves):
            raise ValueError(
                "the function captures a tensor that requires a gradient, but only hidden, weight "
                "and bias get one: use its detach(), or use linear_token_stats"
            )
        parents = {parent for parent, _ in node.next_functions if parent is not None} - seen
        pending += parents
        seen |= parents


def _where(valid: Tensor, values: Tensor, other: Tensor | float) -> Tensor:
    return torch.where(valid.view(-1, *[1] * (values.dim() - 1)), values, other)
