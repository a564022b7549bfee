"""These public functions take logits that already exist, whole or sharded over the vocabulary."""

from torch import Tensor

from vp_xent import options, validation
from vp_xent.distributed import rank_check
from vp_xent.distributed.shard import VocabShard, group_of
from vp_xent.kernels import selection
from vp_xent.ops import cross_entropy as cross_entropy_op
from vp_xent.ops import softmax as softmax_op


def cross_entropy(
    logits: Tensor,
    target: Tensor,
    *,
    inplace_backward: bool = False,
    shard: VocabShard | None = None,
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
    host_sync: bool = True,
    backend: str = "auto",
) -> Tensor:
    """Compute `linear_cross_entropy` with `logits` in place of `hidden @ weight.T + bias`.

    Forward reads the logits once. Backward reads them again, and writes their gradient. The
    arithmetic is in float32, but no float32 copy is made. With a `shard`, forward sends two small
    all-gathers, and backward sends nothing.

    Args:
        logits: `[..., local rows]`, with any strides. The classes come last.
        target: `[...]`, global class ids in any integer dtype.
        inplace_backward: write the gradient over the logits, so that nothing of their size is
            allocated. Whatever else needs the logits in backward, a second backward too, gets the
            right values or raises. Under torch.compile and checkpointing they are left alone.

    See `linear_cross_entropy` for the other arguments, the result and the errors.
    """
    group = group_of(shard)
    try:
        targets, config = validation.check_cross_entropy_call(
            logits,
            target,
            function="cross_entropy",
            inplace_backward=inplace_backward,
            shard=shard,
            sequence_dim=sequence_dim,
            reduction=reduction,
            ignore_index=ignore_index,
            shift=shift,
            normalizer=normalizer,
            token_weight=token_weight,
            class_weight=class_weight,
            label_smoothing=label_smoothing,
            z_loss=z_loss,
            logit_scale=logit_scale,
            softcap=softcap,
            temperature=temperature,
            host_sync=host_sync,
            backend=backend,
        )
    except (TypeError, ValueError) as error:
        rank_check.raise_on_all_ranks(error, group, host_sync, logits, target)
    loss: Tensor = cross_entropy_op.cross_entropy(logits, targets, config)
    return loss


def softmax(
    logits: Tensor,
    dim: int = -1,
    *,
    shard: VocabShard | None = None,
    host_sync: bool = True,
    backend: str = "auto",
) -> Tensor:
    """Return this rank's slice of the softmax over all ranks' classes, in the dtype of `logits`.

    With a `shard`, forward sends two small all-gathers and backward an all-reduce, so every rank
    must run both. Backward gives the gradient of the sum of all ranks' losses. Padding gets 0.

    Args:
        logits: any shape and strides, with `shard`'s classes along `dim`. The result has its shape.
        host_sync: with a group, wait for the device once, to raise the same error on every rank.
        backend: as in `linear_cross_entropy`.
    """
    return _softmax("softmax", logits, dim, shard, host_sync, backend)


def log_softmax(
    logits: Tensor,
    dim: int = -1,
    *,
    shard: VocabShard | None = None,
    host_sync: bool = True,
    backend: str = "auto",
) -> Tensor:
    """Return this rank's slice of the log-softmax; see `softmax`. Padding gets -inf."""
    return _softmax("log_softmax", logits, dim, shard, host_sync, backend)


def _softmax(
    function: str, logits: Tensor, dim: int, shard: VocabShard | None, host_sync: bool, backend: str
) -> Tensor:
    group = group_of(shard)
    try:
        validation.check_logits(logits, options.integer("dim", dim), shard)
        shard = shard or VocabShard._from_bounds((0, logits.shape[dim]), logits.shape[dim], None)
        config = softmax_op.SoftmaxConfig(
            function=function,
            dim=int(dim) % logits.dim(),
            logits_requires_grad=validation.requires_grad(logits),
            host_sync=options.flag("host_sync", host_sync),
            backend=selection.choose_backend(backend, logits.device, logits.dtype),
            bounds=shard._bounds,
            vocab_size=shard.vocab_size,
            requires_triton=backend == "triton",
            rank=shard._rank,
            group=shard._group_name,
        )
    except (TypeError, ValueError) as error:
        rank_check.raise_on_all_ranks(error, group, host_sync, logits)
    result: Tensor = softmax_op.softmax(logits, config)
    return result
