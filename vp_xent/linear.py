"""The public loss: check the arguments, and hand them down."""

import torch
from torch import Tensor

from vp_xent import agreement, checks, kernels, options, schedules
from vp_xent.options import Call
from vp_xent.shard import VocabShard


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    *,
    shard: VocabShard | None = None,
    reduction: str = "mean",
    ignore_index: int = -100,
    memory_budget: float | None = None,
    host_sync: bool = True,
    backend: str = "auto",
) -> Tensor:
    """The cross-entropy of `hidden @ weight.T` against `target`, without ever holding the logits.

    With a `shard`, every rank of its group passes the same `hidden` and `target` and its own rows
    of the weight. Each gets the whole loss, the whole gradient of `hidden`, and the gradient of
    its rows. A call sends one small all-gather, and then for each chunk of tokens an all-gather
    of three floats a token and an all-reduce of the hidden gradient.

    Args:
        hidden: `[..., H]`, with any strides. Under autocast it is cast as by `F.linear`.
        weight: `[local rows, H]`, likewise.
        target: `[...]`, global class ids in any integer dtype.
        shard: the rows that `weight` holds. `None` is all of them, on one device.
        reduction: `"mean"` over the tokens not ignored (0 if there are none), `"sum"` or `"none"`.
        ignore_index: tokens with this label cost no work, and have zero loss and gradient.
        memory_budget: bytes that a step may allocate beyond the gradients it returns. `None` is
            2.5 GiB, or 1.5 times the widest shard's bytes if that is more. Where even the smallest
            plan needs more, that plan runs.
        host_sync: let the call wait for the device once, to skip ignored tokens and to raise the
            same error on every rank. With `False`, or under CUDA graph capture, it never waits,
            and a bad label makes the result and the gradients NaN.
        backend: `"triton"`, `"torch"`, or `"auto"` for Triton wherever it serves.

    Returns:
        A float32 tensor (float64 for float64 inputs): a scalar, or like `target` for `"none"`.

    Raises:
        ValueError, TypeError: for a bad argument on any rank, or ranks that disagree.
    """
    if shard is not None and not isinstance(shard, VocabShard):
        raise TypeError(f"shard must be a VocabShard or None, got {type(shard).__name__}")
    try:
        checks.weight_of(weight, shard)
        dtype = checks.hidden_for(hidden, weight)
        _check_target(target, hidden, weight)
        backend = options.one_of("backend", backend, ("auto", "triton", "torch"))
        call = Call(
            reduction=options.one_of("reduction", reduction, ("mean", "sum", "none")),
            ignore_index=options.integer("ignore_index", ignore_index),
            memory_budget=options.byte_count("memory_budget", memory_budget),
            host_sync=options.flag("host_sync", host_sync),
            backend=kernels.choose(backend, hidden.device, dtype),
            dtype=dtype,
            trains_hidden=torch.is_grad_enabled() and hidden.requires_grad,
            trains_weight=torch.is_grad_enabled() and weight.requires_grad,
            compiled=torch.compiler.is_compiling(),
            bounds=[0, len(weight)] if shard is None else list(shard._bounds),
            vocab_size=len(weight) if shard is None else shard.vocab_size,
            group="" if shard is None else shard._group_name,
        )
    except (TypeError, ValueError) as error:
        group = None if shard is None else shard.group
        agreement.refuse(error, group, host_sync, weight, hidden, target)
    return schedules.loss(hidden, weight, target, call)


def _check_target(target: Tensor, hidden: Tensor, weight: Tensor) -> None:
    checks.class_ids("target", target)
    if target.shape != hidden.shape[:-1]:
        raise ValueError(
            f"target must be {list(hidden.shape[:-1])}, one label for each token of a hidden of "
            f"{list(hidden.shape)}, got {list(target.shape)}"
        )
    checks.beside("target", target, weight)
