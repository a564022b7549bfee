"""The public functions on a head's weight: check the arguments, and hand them down."""

from typing import Any

from torch import Tensor

from vp_xent import arguments
from vp_xent.distributed import rank_check, tags
from vp_xent.distributed.shard import VocabShard, group_of
from vp_xent.ops import linear_ce
from vp_xent.stats import TokenStats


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
    """The cross-entropy of a linear head's logits against `target`, within a memory budget.

        z    = cap(logit_scale * (hidden @ weight.T + bias)) / temperature
        loss = token_weight * (cross_entropy(z, target) + z_loss * logsumexp(z)**2)

    With a `shard`, each rank of its group passes its own rows of the weight and the bias, and all
    else alike. Each gets the whole loss and the gradients of its rows. A call sends one small
    all-gather, an all-gather of four floats a token, and what `hidden_mode` needs.

    `weight`, `bias` and `weight_grad_buffer` may be DTensors, placed `Shard(0)` on a 1-D mesh of
    the shard's ranks. So may `hidden`, placed `Replicate()` or `Shard(d)` on a dimension of the
    tokens, which is then its mode. Gradients keep those placements, and the result is plain.

    Args:
        hidden: `[..., H]`, with any strides. Under autocast it is cast as by `F.linear`.
        weight: `[local rows, H]`, likewise.
        target: `[...]`, global class ids in any integer dtype.
        bias: `[local rows]`, likewise. -inf masks a class, unless there is a cap or smoothing.
        shard: the rows that `weight` holds. `None` is the shard of the module that `weight`
            comes from, if that is sharded, and else all rows, on one device.
        hidden_mode: `"replicated"` if each rank has all tokens, whose gradient is summed over the
            ranks; `"partial"` if the caller does that sum; `"sequence"` if each has an equal slice
            along `sequence_dim`, and gets that slice of the sum. `target` is always whole.
        sequence_dim: the dimension of `target` along which positions run.
        reduction: `"mean"`, `"sum"` or `"none"`. The mean divides by `normalizer`, or else by the
            sum of `abs(token_weight) * class_weight[target]`. A zero divisor gives 0.
        ignore_index: tokens with this label cost no work, and have zero loss and gradient.
        shift: score each position against the next one's label and `token_weight`.
        normalizer: a number or a 0-d tensor, such as the tokens of all micro-batches.
        token_weight: shaped like `target`, of either sign.
        class_weight: `[V]` on every rank; `weight` in `F.cross_entropy`.
        label_smoothing: as in `F.cross_entropy`, over all V classes.
        z_loss: the weight of the squared log-sum-exp. Class weights do not apply to it.
        logit_scale: a positive number.
        softcap: makes `cap(u)` equal to `softcap * tanh(u / softcap)`.
        temperature: a positive number, or a tensor of them shaped like `target`.
        memory_budget: bytes that a step may allocate beyond the gradients it returns. `None` is
            2.5 GiB, or more for a very large shard or sequence. Where even the smallest plan needs
            more, that plan runs.
        weight_grad_buffer: float32, shaped like `weight`. Backward adds the weight's gradient to
            it, and gives `weight` none. So `weight` must be a leaf, or a view, copy or cast of one.
        host_sync: let the call wait for the device once, to skip ignored tokens and to raise the
            same error on every rank. With `False`, or under CUDA graph capture, it never waits,
            and a bad label makes the result and the gradients NaN.
        backend: `"triton"`, `"torch"`, or `"auto"` for Triton wherever it serves.

    Returns:
        A float32 tensor (float64 for float64 inputs): a scalar, or like `target` for `"none"`.

    Raises:
        ValueError, TypeError: for a bad argument on any rank, or ranks that disagree.
    """
    (loss,) = _run(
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
    return loss


def linear_token_stats(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    *,
    entropy: bool = False,
    top_k: int = 0,
    candidates: Tensor | None = None,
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
    """Statistics of each token's distribution over the whole vocabulary, the same on every rank.

    All but the top k have gradients, in any mix. See `linear_cross_entropy` for the logits, the
    errors and the other arguments.

    Args:
        entropy: whether to give the entropy.
        top_k: how many of the likeliest classes to give; at most 32, and at most V.
        candidates: `[..., K]`, global ids whose log-probabilities to give. They may repeat, and
            stay with their position under `shift`. An ignored token's may be anything.
    """
    results = _run(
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
    )
    asked = True, True, entropy, candidates is not None, top_k > 0, top_k > 0
    fields: list[Any] = [results.pop(0) if wanted else None for wanted in asked]
    return TokenStats(*fields)


def _run(hidden: Tensor, weight: Tensor, target: Tensor, **given: Any) -> list[Tensor]:
    if given["shard"] is None:
        given["shard"] = tags.infer_shard(weight)
        if given["shard"] is None and tags.needs_eager(weight):
            from vp_xent.distributed.tracing import run_eagerly  # imports Dynamo, which is slow

            return list(run_eagerly(_run, hidden, weight, target, **given))
    group = group_of(given["shard"])
    try:
        operands, targets, buffer, call, positions = arguments.of_head(
            hidden, weight, target, **given
        )
    except (TypeError, ValueError) as error:
        rank_check.refuse(error, group, given["host_sync"], weight, hidden, target)
    results = linear_ce.run(operands, targets, buffer, call)
    return [positions.restored(result) if result.dim() else result for result in results]
