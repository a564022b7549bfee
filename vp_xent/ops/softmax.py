"""Softmax and its logarithm over sharded classes. Each direction is two passes and a collective.

Backward starts from the logits again, and not from a result that was rounded to 16 bits.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vp_xent.config import acc_dtype_of
from vp_xent.distributed import collectives, rank_check
from vp_xent.distributed.signatures import signature_of
from vp_xent.kernels.api import ROW_MAX, SUM_EXP, Backend, IndexedRows, Logits, Tokens
from vp_xent.kernels.logit_math import merge_sum_exp
from vp_xent.kernels.selection import running_backend
from vp_xent.ops.library import differentiable, operator, save_tuples, saved_tuples


class SoftmaxConfig(NamedTuple):
    """Holds a call's settings. From `logits_requires_grad` on they are as in `LossConfig`."""

    function: str  # "softmax" or "log_softmax"
    dim: int  # not negative
    logits_requires_grad: bool
    host_sync: bool
    backend: str
    bounds: tuple[int, ...]
    vocab_size: int
    requires_triton: bool
    rank: int
    group: str


class ForwardOutputs(NamedTuple):
    result: Tensor
    lse: Tensor  # [N, 2]: row_max and log(sum_exp)
    call_number: Tensor | None  # for the stamp on backward's all-reduce


class _Saved(NamedTuple):
    logits: Tensor
    lse: Tensor
    call_number: Tensor | None


def _rows(tensor: Tensor, config: SoftmaxConfig) -> IndexedRows:
    """Present a tensor that is shaped like the logits as a matrix, [N, V]."""
    moved = tensor.movedim(config.dim, -1)
    return IndexedRows.of(moved, torch.arange(math.prod(moved.shape[:-1]), device=tensor.device))


def _setup(logits: Tensor, config: SoftmaxConfig) -> tuple[Backend, Logits]:
    group = collectives.resolve(config.group)
    backend = running_backend(config.backend, logits.device, group, config.requires_triton)
    start, stop = config.bounds[config.rank : config.rank + 2]
    width = max(min(stop, config.vocab_size) - start, 0)
    return backend, Logits(_rows(logits, config), width)


def _fake_forward(logits: Tensor, config: SoftmaxConfig) -> ForwardOutputs:
    rows = math.prod(logits.movedim(config.dim, -1).shape[:-1])
    lse = logits.new_empty(rows, 2, dtype=acc_dtype_of(logits.dtype))
    call_number = logits.new_empty((), dtype=torch.int64) if config.group else None
    return ForwardOutputs(logits.new_empty(logits.shape), lse, call_number)


@operator(_fake_forward)
def softmax_forward(logits: Tensor, config: SoftmaxConfig) -> ForwardOutputs:
    """Return this rank's slice of the softmax. Sends a header and an all-gather of [N, 3]."""
    group, header = collectives.resolve(config.group), None
    if group is not None:
        shape = ["classes" if dim == config.dim else str(n) for dim, n in enumerate(logits.shape)]
        tensors = (
            ("the shape of logits", f"[{', '.join(shape)}]"),
            ("the dtype of logits", logits.dtype),
        )
        header = rank_check.Header(
            signature_of(config, tensors), group, logits.device, config.host_sync
        )
        header.send()
    backend, local = _setup(logits, config)
    rows = local.values.rows
    beyond = torch.full_like(rows, local.width)  # With this for a label, no class is left out.
    partial_stats = backend.logits_stats(local, Tokens(rows, beyond, beyond[:1], len(rows)))
    if header is not None:
        header.wait()
    all_stats = collectives.all_gather(partial_stats, group)
    row_max, sum_exp = merge_sum_exp(all_stats[..., ROW_MAX], all_stats[..., SUM_EXP])
    lse, result = torch.stack([row_max, sum_exp.log_()], 1), logits.new_empty(logits.shape)
    if header is not None:
        lse = header.nan_if_invalid(lse)
    backend.softmax(local, lse, config.function == "log_softmax", _rows(result, config))
    number = None if header is None else rank_check.call_number(header.all_fields).clone()
    return ForwardOutputs(result, lse, number)


@operator(lambda saved, *_: saved.logits.new_empty(saved.logits.shape))
def softmax_backward(saved: _Saved, grad_output: Tensor, config: SoftmaxConfig) -> Tensor:
    """Return the gradient of this rank's logits. Sends an all-reduce of [N]."""
    (backend, local), log = _setup(saved.logits, config), config.function == "log_softmax"
    grad_rows, out = _rows(grad_output, config), saved.logits.new_empty(saved.logits.shape)
    grad_sum = backend.softmax_grad_sum(local, saved.lse, log, grad_rows)
    if saved.call_number is not None and (group := collectives.resolve(config.group)) is not None:
        grad_sum = rank_check.stamped_all_reduce(
            grad_sum, saved.call_number, None, group, config.host_sync
        )
    backend.softmax(local, saved.lse, log, _rows(out, config), grad_rows, grad_sum)
    return out


class Softmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, config: SoftmaxConfig) -> Tensor:
        outputs = softmax_forward(logits, config)
        save_tuples(ctx, _Saved(logits, outputs.lse, outputs.call_number))
        ctx.config = config
        return outputs.result

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        (saved,) = saved_tuples(ctx)
        return softmax_backward(saved, grad_output, ctx.config), None


softmax = differentiable(Softmax)
