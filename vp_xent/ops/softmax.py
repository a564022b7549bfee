"""Softmax and its logarithm over sharded classes. Each direction is two passes and a collective.

Backward starts from the logits again, and not from a result that was rounded to 16 bits.
"""

import math
from typing import Any

import torch
from torch import Tensor

from vp_xent import kernels
from vp_xent.config import SoftmaxConfig
from vp_xent.distributed import collectives, rank_check
from vp_xent.kernels.api import ROW_MAX, SUM_EXP, Tokens, acc_dtype_of
from vp_xent.kernels.logit_math import add_up
from vp_xent.kernels.passes import Logits, Softmax
from vp_xent.kernels.selection import running_backend
from vp_xent.ops import library
from vp_xent.tables import Table

_ARGUMENTS = f"Tensor logits, {library.schema_of(SoftmaxConfig)}"


def run(logits: Tensor, call: SoftmaxConfig) -> Tensor:
    """The result, attached to the graph."""
    result: Tensor = _Softmax.apply(logits, call)
    return result


class _Pass:
    def __init__(self, logits: Tensor, call: SoftmaxConfig) -> None:
        self._tensor, self._call = logits, call
        self._group = collectives.resolve(call.group)
        backend = running_backend(call.backend, logits.device, self._group, call.requires_triton)
        self._passes = kernels.load_passes(backend)
        self._rows = torch.arange(_row_count(logits, call), device=logits.device)
        start, stop = call.bounds[call.rank : call.rank + 2]
        width = max(min(stop, call.vocab_size) - start, 0)
        self._logits = Logits(self._table(logits), width)

    def forward(self) -> tuple[Tensor, ...]:
        call, rows, out = self._call, self._rows, self._tensor.new_empty(self._tensor.shape)
        record = rank_check.declare(self._statement(), self._group, out.device, call.host_sync)
        beyond = torch.full_like(rows, self._logits.width)  # for a label, so that none is left out
        partial_stats = self._passes.read(self._logits, Tokens(rows, beyond, beyond[:1]))
        if record is not None:
            record.wait()
        partial_stats = collectives.all_gather(partial_stats, self._group)
        top, total = add_up(partial_stats[..., ROW_MAX], partial_stats[..., SUM_EXP])
        norms = torch.stack([top, total.log_()], 1)
        norms = norms if record is None else record.nan_if_invalid(norms)
        self._passes.normalise(self._logits, Softmax(norms, call.log), self._table(out))
        return out, norms, norms.new_zeros(()) if record is None else record.call_number.to(norms)

    def backward(self, grad_output: Tensor, norms: Tensor, call_number: Tensor) -> Tensor:
        softmax, table = Softmax(norms, self._call.log), self._table(grad_output)
        own = self._passes.weigh(self._logits, softmax, table)
        if self._group is not None:
            own = rank_check.stamped_sum(own, call_number, None, self._group, self._call.host_sync)
        pull = table, own
        out = self._tensor.new_empty(self._tensor.shape)
        self._passes.normalise(self._logits, softmax, self._table(out), pull)
        return out

    def _table(self, tensor: Tensor) -> Table:
        return Table.of(tensor.movedim(self._call.dim, -1), self._rows)

    def _statement(self) -> rank_check.Signature:
        call, shape = self._call, list(map(str, self._tensor.shape))
        shape[call.dim] = "classes"
        return {
            **rank_check.signature_of(call),
            "the shape of logits": f"[{', '.join(shape)}]",
            "the dtype of logits": self._tensor.dtype,
        }


def _row_count(logits: Tensor, call: SoftmaxConfig) -> int:
    return math.prod(size for dim, size in enumerate(logits.shape) if dim != call.dim)


def _forward(logits: Tensor, *call: Any) -> tuple[Tensor, ...]:
    with library.setting(logits.device):
        return _Pass(logits, SoftmaxConfig(*call)).forward()


def _backward(
    grad_output: Tensor, norms: Tensor, number: Tensor, logits: Tensor, *call: Any
) -> Tensor:
    with library.setting(logits.device):
        return _Pass(logits, SoftmaxConfig(*call)).backward(
            library.in_memory(grad_output), norms, number
        )


def _fake_forward(logits: Tensor, *call: Any) -> tuple[Tensor, ...]:
    norms = logits.new_empty(
        _row_count(logits, SoftmaxConfig(*call)), 2, dtype=acc_dtype_of(logits.dtype)
    )
    return logits.new_empty(logits.shape), norms, norms.new_empty(())


forward = library.sending(
    "softmax_forward", _ARGUMENTS, "(Tensor, Tensor, Tensor)", _forward, _fake_forward
)
backward = library.sending(
    "softmax_backward",
    f"Tensor grad_output, Tensor norms, Tensor call_number, {_ARGUMENTS}",
    "Tensor",
    _backward,
    lambda grad_output, norms, number, logits, *_: logits.new_empty(logits.shape),
)


class _Softmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, call: SoftmaxConfig) -> Tensor:
        result, *saved = (forward if library.is_traced(logits) else _forward)(logits, *call)
        ctx.save_for_backward(*saved, logits)
        ctx.call = call
        return result

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        library.refuse_second_derivative()
        tensors = grad_output, *ctx.saved_tensors
        return (backward if library.is_traced(*tensors) else _backward)(*tensors, *ctx.call), None
