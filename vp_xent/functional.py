"""These public functions take a head's weight, check their arguments and call `ops.linear_ce`."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from vp_xent import validation
from vp_xent.config import DistillationLoss, Teacher, TokenStats
from vp_xent.core.objectives import Results
from vp_xent.distributed import rank_check, tags
from vp_xent.distributed.shard import VocabShard, group_of
from vp_xent.ops.linear_ce import linear_ce
from vp_xent.ops.token_loss import token_loss


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    *,
    bias: Tensor | None = None,
    shard: VocabShard | None = None,
    hidden_mode: str = "replicated",
    sequence_dim: int = -1,
    reduction: str = "mean",
    ignore_index: int = -100,
    shift: bool = False,
    normalizer: float | Tensor | None = None,
    token_weight: Tensor | None = None,
    class_weight: Tensor | None = None,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    temperature: float | Tensor = 1.0,
    memory_budget: float | None = None,
    weight_grad_buffer: Tensor | None = None,
    host_sync: bool = True,
    backend: str = "auto",
) -> Tensor:
    """Return the cross-entropy of a linear head's logits against `target`, within a memory budget.

        z    = cap(logit_scale * (hidden @ weight.T + bias)) / temperature
        loss = token_weight * (cross_entropy(z, target) + z_loss * logsumexp(z)**2)

    With a `shard`, each rank passes its own rows of the weight and the bias, and the same other
    arguments. Each gets the whole loss and the gradients of its rows. A call all-gathers a small
    header and three floats per token, and then reduces dX as `hidden_mode` says.

    `weight`, `bias` and `weight_grad_buffer` may be DTensors, placed `Shard(0)` on a 1-D mesh of
    the shard's ranks. So may `hidden`, placed `Replicate()` or `Shard(d)` on a dimension of the
    tokens, which sets `hidden_mode`. Gradients keep those placements; the result is no DTensor.

    Args:
        hidden: `[..., H]`, with any strides. Under autocast it is cast as by `F.linear`.
        weight: `[local rows, H]`, this rank's shard. Strides and autocast are as for `hidden`.
        target: `[...]`, global class ids in any integer dtype.
        bias: `[local rows]`. A value of -inf masks a class, unless there is a softcap or smoothing.
        shard: the rows that `weight` holds. `None` is the shard of the module that `weight`
            comes from, if that is sharded, and else all rows, on one device.
        hidden_mode: `"replicated"` if each rank has all tokens, whose gradient is summed over the
            ranks; `"partial"` if the caller does that sum; `"sequence"` if each has an equal slice
            along `sequence_dim`, and gets that slice of the sum. `target` is always whole.
        sequence_dim: the dimension of `target` along which positions run.
        reduction: `"mean"`, `"sum"` or `"none"`. The mean divides by `normalizer`, or else by the
            sum of `abs(token_weight) * class_weight[target]`. A zero divisor gives 0.
        ignore_index: tokens with this label cost no work, and have zero loss and gradient.
        shift: give each position the label and the `token_weight` of the next position.
        normalizer: a number or a 0-d tensor, such as the tokens of all micro-batches.
        token_weight: shaped like `target`, of either sign.
        class_weight: `[vocab_size]` on every rank; `weight` in `F.cross_entropy`.
        label_smoothing: as in `F.cross_entropy`, over the whole vocabulary.
        z_loss: the weight of the squared log-sum-exp. Class weights do not apply to it.
        logit_scale: a positive number.
        softcap: makes `cap(u)` equal to `softcap * tanh(u / softcap)`.
        temperature: a positive number, or a tensor of them shaped like `target`.
        memory_budget: bytes that a step may allocate beyond the gradients it returns. `None` is
            up to 2.5 GiB, or more for a very large shard. Where even the smallest plan needs more,
            that plan runs.
        weight_grad_buffer: float32, shaped like `weight`. Backward adds the weight's gradient to
            it, and gives `weight` none. So `weight` must be a leaf, or a view, copy or cast of one.
        host_sync: let the call wait for the device once, to skip ignored tokens and to raise the
            same error on every rank. With `False`, or under CUDA graph capture, it never waits,
            and a bad label makes the result and the gradients NaN.
        backend: `"triton"`, `"torch"`, or `"auto"` for Triton wherever it is supported.

    Returns:
        A float32 tensor (float64 for float64 inputs): a scalar, or like `target` for `"none"`.

    Raises:
        ValueError, TypeError: for a bad argument on any rank, or ranks that disagree.
    """
    results = _linear(
        hidden,
        weight,
        target,
        bias=bias,
        shard=shard,
        hidden_mode=hidden_mode,
        sequence_dim=sequence_dim,
        ignore_index=ignore_index,
        shift=shift,
        logit_scale=logit_scale,
        softcap=softcap,
        temperature=temperature,
        memory_budget=memory_budget,
        weight_grad_buffer=weight_grad_buffer,
        host_sync=host_sync,
        backend=backend,
        function="linear_cross_entropy",
        reduction=reduction,
        normalizer=normalizer,
        token_weight=token_weight,
        class_weight=class_weight,
        label_smoothing=label_smoothing,
        z_loss=z_loss,
    )
    return cast(Tensor, results.loss)


def linear_token_stats(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    *,
    entropy: bool = False,
    top_k: int = 0,
    candidates: Tensor | None = None,
    is_top1: bool = False,
    mean_logit: bool = False,
    log_sum_sq_prob: bool = False,
    bias: Tensor | None = None,
    shard: VocabShard | None = None,
    hidden_mode: str = "replicated",
    sequence_dim: int = -1,
    ignore_index: int = -100,
    shift: bool = False,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    temperature: float | Tensor = 1.0,
    memory_budget: float | None = None,
    weight_grad_buffer: Tensor | None = None,
    host_sync: bool = True,
    backend: str = "auto",
) -> TokenStats:
    """Return statistics of each token's softmax over the whole vocabulary, the same on every rank.

    `logprob`, `lse`, `entropy` and `candidate_logprobs` are differentiable, in any combination.
    `TokenStats` gives the shapes. See `linear_cross_entropy` for the logits, the errors and the
    other arguments.

    Args:
        entropy: whether to return the entropy.
        top_k: how many of the likeliest classes to return, up to 1024 or the vocabulary's size.
        candidates: `[..., K]`, global ids whose log-probabilities to return. They may repeat, and
            stay with their position under `shift`. -1 is padding, whose log-probability is -inf.
            An ignored token's may be anything.
        is_top1: whether to return if the label's logit is strictly above every other.
        mean_logit: whether to return the mean of the logits.
        log_sum_sq_prob: whether to return the log of the sum of the squared probabilities.
    """
    results = _linear(
        hidden,
        weight,
        target,
        bias=bias,
        shard=shard,
        hidden_mode=hidden_mode,
        sequence_dim=sequence_dim,
        ignore_index=ignore_index,
        shift=shift,
        logit_scale=logit_scale,
        softcap=softcap,
        temperature=temperature,
        memory_budget=memory_budget,
        weight_grad_buffer=weight_grad_buffer,
        host_sync=host_sync,
        backend=backend,
        function="linear_token_stats",
        entropy=entropy,
        top_k=top_k,
        candidates=candidates,
        is_top1=is_top1,
        mean_logit=mean_logit,
        log_sum_sq_prob=log_sum_sq_prob,
    )
    return TokenStats(*[getattr(results, name) for name in TokenStats._fields])


def linear_token_loss(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    function: Callable[..., Tensor],
    *tensors: Tensor,
    normalizer: float | Tensor | None = None,
    entropy: bool = False,
    top_k: int = 0,
    candidates: Tensor | None = None,
    is_top1: bool = False,
    mean_logit: bool = False,
    log_sum_sq_prob: bool = False,
    bias: Tensor | None = None,
    shard: VocabShard | None = None,
    hidden_mode: str = "replicated",
    sequence_dim: int = -1,
    ignore_index: int = -100,
    shift: bool = False,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    temperature: float | Tensor = 1.0,
    memory_budget: float | None = None,
    weight_grad_buffer: Tensor | None = None,
    host_sync: bool = True,
    backend: str = "auto",
) -> tuple[Tensor, TokenStats]:
    """Return the mean over the valid tokens of your own loss, and the statistics that it read.

    Each chunk of tokens can go backward as soon as its loss is known, so three GEMMs serve any
    length. A step recomputes logits instead if it trains the weight in float16, or if the planner
    finds that faster within the budget. The call breaks a `torch.compile` graph. The options are
    those of `linear_token_stats`.

    Args:
        function: `function(stats, *tensors)` returns the loss of ONE token as a 0-d tensor. It runs
            under `torch.vmap`, so it cannot branch on a value, or draw random numbers. It must
            capture no tensor that requires a gradient.
        tensors: each starts with the dimensions of `target`, or broadcasts to them as a `[B, 1]`
            advantage does. They stay with their position under `shift`, and get no gradient.
        normalizer: what the sum of the losses is divided by. The default is their number.

    Returns:
        The loss, a float32 scalar (float64 for float64 inputs), and detached `TokenStats`.

    Raises:
        Exception: on every rank, if the function raises on any or does not return a scalar.
    """
    linear: Callable[..., Any] = _linear
    if torch.compiler.is_compiling():
        from vp_xent.distributed.tracing import run_token_loss  # imports Dynamo, which is slow

        linear = partial(run_token_loss, _linear)
    results = linear(
        hidden,
        weight,
        target,
        per_token=_PerToken(function, tensors),
        bias=bias,
        shard=shard,
        hidden_mode=hidden_mode,
        sequence_dim=sequence_dim,
        ignore_index=ignore_index,
        shift=shift,
        logit_scale=logit_scale,
        softcap=softcap,
        temperature=temperature,
        memory_budget=memory_budget,
        weight_grad_buffer=weight_grad_buffer,
        host_sync=host_sync,
        backend=backend,
        function="linear_token_loss",
        normalizer=normalizer,
        entropy=entropy,
        top_k=top_k,
        candidates=candidates,
        is_top1=is_top1,
        mean_logit=mean_logit,
        log_sum_sq_prob=log_sum_sq_prob,
    )
    return results.loss, TokenStats(*[getattr(results, name) for name in TokenStats._fields])


def linear_distillation_loss(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    teacher: Teacher,
    *,
    beta: float = 0.0,
    temperature: float = 1.0,
    hard_weight: float = 0.0,
    entropy: bool = False,
    vocab_size: int | None = None,
    bias: Tensor | None = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    shard: VocabShard | None = None,
    hidden_mode: str = "replicated",
    sequence_dim: int = -1,
    reduction: str = "mean",
    ignore_index: int = -100,
    shift: bool = False,
    normalizer: float | Tensor | None = None,
    token_weight: Tensor | None = None,
    memory_budget: float | None = None,
    weight_grad_buffer: Tensor | None = None,
    host_sync: bool = True,
    backend: str = "auto",
) -> DistillationLoss:
    """Return the divergence of a student's softmax s from a teacher's t, over all classes.

        loss = token_weight * ((1 - hard_weight) * divergence + hard_weight * cross_entropy)

    `target` says which tokens are scored. With a `shard`, both heads are cut at its boundaries.
    `hidden_mode` applies to both hidden states, and under `shift` both stay with their position.
    See `linear_cross_entropy` for the student's logits, the errors and the other arguments.

    Args:
        teacher: the other head, with its own hidden size, dtype, bias, scale and cap.
        beta: 0 for KL(t | s), and 1 for KL(s | t). In between, the divergence is
            `beta * KL(t | m) + (1 - beta) * KL(s | m)`, with `m = beta * t + (1 - beta) * s`.
        temperature: a positive number that divides the logits. Nothing is multiplied by its square.
        hard_weight: from 0 to 1. The cross-entropy is against `target`, at temperature 1.
        entropy: whether to return the entropy of s, which has no gradient.
        vocab_size: makes the rows from there on padding in both heads, which may then differ.
    """
    results = _linear(
        hidden,
        weight,
        target,
        distillation=validation.DistillationArgs(
            teacher=teacher, beta=beta, hard_weight=hard_weight, vocab_size=vocab_size
        ),
        bias=bias,
        shard=shard,
        hidden_mode=hidden_mode,
        sequence_dim=sequence_dim,
        ignore_index=ignore_index,
        shift=shift,
        logit_scale=logit_scale,
        softcap=softcap,
        temperature=temperature,
        memory_budget=memory_budget,
        weight_grad_buffer=weight_grad_buffer,
        host_sync=host_sync,
        backend=backend,
        function="linear_distillation_loss",
        reduction=reduction,
        normalizer=normalizer,
        token_weight=token_weight,
        entropy=entropy,
    )
    return DistillationLoss(*[getattr(results, name) for name in DistillationLoss._fields])


class _PerToken(NamedTuple):
    """Holds the arguments that only `linear_token_loss` has."""

    function: Callable[..., Tensor]
    tensors: tuple[Tensor, ...]


def _linear(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    *,
    per_token: _PerToken | None = None,
    distillation: validation.DistillationArgs | None = None,
    **options: Any,
) -> Results:
    """Find the shard, check the arguments, run the operator, and restore the tokens' order."""
    group = None if options["shard"] is None else group_of(options["shard"])
    if options["shard"] is None and tags.any_tagged:
        if (shard := tags.infer_shard(weight)) is not None:
            options["shard"], group = shard, shard.group
        elif tags.needs_eager(weight):
            from vp_xent.distributed.tracing import run_eagerly  # imports Dynamo, which is slow

            options |= {"per_token": per_token, "distillation": distillation}
            return Results(*run_eagerly(_linear, hidden, weight, target, **options))
    try:
        call = validation.check_linear_call(hidden, weight, target, **options)
        if per_token is not None:
            tensors = validation.check_token_function(
                per_token.function, per_token.tensors, target, call.split
            )
        if distillation is not None:
            shard, mode = options["shard"], options["hidden_mode"]
            call = validation.check_teacher(call, distillation, shard, mode)
    except (TypeError, ValueError) as error:
        rank_check.raise_on_all_ranks(error, group, options["host_sync"], weight, hidden, target)

    if per_token is None:
        results = linear_ce(call.operands, call.buffer, call.targets, call.config)
    else:
        results = token_loss(
            call.operands, call.buffer, call.targets, call.config, per_token.function, tensors
        )
    if call.split is None:
        return results
    return Results(
        *[x if x is None or not x.dim() else call.split.from_rank_order(x) for x in results]
    )
