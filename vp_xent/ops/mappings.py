"""The modules' operations: their rank check, and Megatron's copy, reduce and gather.

What follows a replicated value is the same on every rank, and so is that value's gradient.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from vp_xent.config import acc_dtype_of, ceil_div
from vp_xent.distributed import collectives, rank_check
from vp_xent.distributed.signatures import signature_of
from vp_xent.kernels import drift
from vp_xent.kernels.api import IndexedRows
from vp_xent.kernels.checksums import summarize_ids
from vp_xent.ops.library import differentiable, operator, save_tuples, saved_tuples


class ModuleConfig(NamedTuple):
    """Describes a lookup in the embedding, or the head's call for all logits: see `LossConfig`."""

    function: str
    vocab_size: int
    hidden_size: int
    dtype: torch.dtype
    host_sync: bool
    rank: int
    num_ranks: int
    group: str
    weight_requires_grad: bool
    # These apply to the head only.
    hidden_requires_grad: bool = False
    bias_requires_grad: bool = False
    has_bias: bool = False
    logit_scale: float = 1.0
    softcap: float | None = None
    temperature: float = 1.0


class Checked(NamedTuple):
    zero: Tensor  # 0-d. It is NaN on every rank if the check has failed but could not wait.
    call_number: Tensor


def _fake_check(given: Tensor, weight: Tensor, config: ModuleConfig) -> Checked:
    return Checked(given.new_empty((), dtype=config.dtype), given.new_empty((), dtype=torch.int64))


@operator(_fake_check)
def check_module_call(given: Tensor, weight: Tensor, config: ModuleConfig) -> Checked:
    """Run the rank check on `given`, the ids or the hidden states, and on this rank's `weight`."""
    is_hidden, group = given.is_floating_point(), collectives.resolve(config.group)
    name = "hidden" if is_hidden else "ids"
    signature = signature_of(config, ((f"the shape of {name}", tuple(given.shape)),))
    header = rank_check.Header(
        signature,
        group,
        given.device,
        config.host_sync,
        ids_name="" if is_hidden else name,
        vocab_size=config.vocab_size,
    )
    hidden, count = None, given.numel() // config.hidden_size
    if not is_hidden:
        ids = given.flatten()
        header.fields[:4] = summarize_ids(ids, torch.ones_like(ids, dtype=torch.bool))
    elif count:
        header.fields[0].fill_(count)
        hidden = IndexedRows.of(given, torch.arange(count, device=given.device))
    if group is not None:
        header.add_sketch(drift.write_sketch, hidden, weight)
    header.send()
    header.wait()
    zero = header.nan_if_invalid(given.new_zeros((), dtype=config.dtype))
    return Checked(zero, rank_check.call_number(header.all_fields).clone())


@operator(lambda term, *_: term.new_empty(term.shape))
def all_reduce_disjoint(term: Tensor, config: ModuleConfig) -> Tensor:
    """Sum terms of which only one is not zero at any place, which is exact in any dtype.

    Each rank also sends a 1 in a place of its own, so an aborted collective shows as NaN.
    """
    message = F.pad(term.flatten(), (0, config.num_ranks))
    total, present = message.split([term.numel(), config.num_ranks])
    present[config.rank].fill_(1)
    collectives.all_reduce_async(message, collectives.require(config.group)).wait()
    return torch.where((present == 1).all(), total.view(term.shape), torch.nan)


@operator(lambda term, *_: term.new_empty(term.shape))
def all_reduce_grad(
    term: Tensor, call_number: Tensor, norms: Tensor, config: ModuleConfig
) -> Tensor:
    """Sum the ranks' terms of a gradient, with a stamp of the call and of its `norms`."""
    group = collectives.require(config.group)
    return rank_check.stamped_all_reduce(term, call_number, norms, group, config.host_sync)


@operator(lambda local, config: local.new_empty(*local.shape[:-1], config.vocab_size))
def all_gather_classes(local: Tensor, config: ModuleConfig) -> Tensor:
    """Return [..., whole vocabulary] from each rank's [..., V], as `VocabShard.split` cuts them."""
    padded = F.pad(local, (0, ceil_div(config.vocab_size, config.num_ranks) - local.shape[-1]))
    joined = collectives.all_gather(padded, collectives.require(config.group)).movedim(0, -2)
    return joined.flatten(-2)[..., : config.vocab_size].clone(memory_format=torch.contiguous_format)


class ReduceFromGroup(torch.autograd.Function):
    """All-reduces disjoint terms in forward, and passes the gradient through."""

    @staticmethod
    def forward(ctx: Any, term: Tensor, config: ModuleConfig) -> Tensor:
        return all_reduce_disjoint(term, config)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        return grad_output, None


class Copied(NamedTuple):
    hidden: Tensor
    # Zeros, one for each token. As their gradient, `GatherFromGroup` returns the 1-norms of the
    # logits' gradient, which is how those reach the stamp.
    grad_norms: Tensor


class CopyToGroup(torch.autograd.Function):
    """Passes replicated hidden states through in forward, and all-reduces their gradient."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, checked: Checked, config: ModuleConfig) -> Copied:
        save_tuples(ctx, checked)
        ctx.config = config
        grad_norms = hidden.new_zeros(hidden.shape[:-1], dtype=acc_dtype_of(hidden.dtype))
        return Copied(hidden + checked.zero, grad_norms)

    @staticmethod
    def backward(ctx: Any, grad: Tensor, norms: Tensor) -> tuple[Tensor, None, None]:
        (checked,) = saved_tuples(ctx)
        total = all_reduce_grad(grad.to(norms.dtype), checked.call_number, norms, ctx.config)
        return total.to(grad.dtype), None, None


class GatherFromGroup(torch.autograd.Function):
    """All-gathers the logits in forward, and keeps this rank's columns of their gradient."""

    @staticmethod
    def forward(ctx: Any, local: Tensor, grad_norms: Tensor, config: ModuleConfig) -> Tensor:
        start = config.rank * ceil_div(config.vocab_size, config.num_ranks)
        ctx.cols, ctx.dtype = slice(start, start + local.shape[-1]), grad_norms.dtype
        return all_gather_classes(local, config)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        norms = torch.linalg.vector_norm(grad, 1, -1, dtype=acc_dtype_of(grad.dtype))
        return grad[..., ctx.cols], norms.to(ctx.dtype), None


reduce_from_group = differentiable(ReduceFromGroup)
copy_to_group = differentiable(CopyToGroup)
gather_from_group = differentiable(GatherFromGroup)
