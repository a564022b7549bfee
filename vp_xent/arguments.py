"""From a public call's arguments to the values in `call`: all that one rank can check."""

from typing import Any

import torch
from torch import Tensor

from vp_xent import kernels, options, validation
from vp_xent.config import STATS, LossConfig, Operands, SoftmaxConfig, Targets
from vp_xent.distributed import dtensor, tags
from vp_xent.distributed.shard import VocabShard
from vp_xent.kernels.api import acc_dtype_of
from vp_xent.positions import Positions


def of_head(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    *,
    bias: Tensor | None,
    shard: VocabShard | None,
    hidden_mode: str,
    sequence_dim: int,
    shift: bool,
    memory_budget: float | None,
    weight_grad_buffer: Tensor | None,
    **shared: Any,
) -> tuple[Operands, Targets, Tensor | None, LossConfig, Positions]:
    """The tensor is the buffer, if the weight's gradient is to go there."""
    options.one_of("hidden_mode", hidden_mode, ("replicated", "sequence", "partial"))
    given_weight, weight = weight, dtensor.own_rows("weight", weight, shard)
    bias = dtensor.own_rows("bias", bias, shard)
    buffer = dtensor.own_rows("weight_grad_buffer", weight_grad_buffer, shard)
    hidden, hidden_mode, cut, length = dtensor.hidden_of(hidden, hidden_mode, shard)

    validation.weight_of(weight, shard)
    dtype = validation.hidden_for(hidden, weight)
    validation.bias_for(bias, weight)
    validation.buffer_for(buffer, weight)
    if buffer is not None and trains(weight) and tags.is_computed(given_weight):
        raise ValueError(
            "weight_grad_buffer needs a weight that is a leaf, or a view, copy or cast of one. The "
            "parameters of a computed weight would get no gradient: leave out the buffer"
        )
    shard = shard or VocabShard._whole(weight.shape[0])

    slices = len(shard._bounds) - 1 if hidden_mode == "sequence" else None
    positions = Positions.of("hidden", hidden, target, sequence_dim, shift, slices, cut, length)
    validation.beside("target", target, "weight", weight)
    targets, call = _of_tokens(target, positions, shard, dtype, **shared)
    call = call._replace(
        hidden_mode="partial" if shard.group is None else hidden_mode,
        memory_budget=options.byte_count("memory_budget", memory_budget),
        hidden_requires_grad=trains(hidden),
        weight_requires_grad=trains(weight),
        bias_requires_grad=trains(bias),
        module_weight=tags.shard_of(given_weight) is not None,
        buffered=trains(weight) and buffer is not None,
    )
    return (
        Operands(hidden, weight, bias),
        targets,
        buffer if call.buffered else None,
        call,
        positions,
    )


def of_logits(
    logits: Tensor,
    target: Tensor,
    *,
    inplace_backward: bool,
    shard: VocabShard | None,
    sequence_dim: int,
    shift: bool,
    **shared: Any,
) -> tuple[Targets, LossConfig]:
    validation.logits_of(logits, -1, shard)
    if options.flag("inplace_backward", inplace_backward) and not torch.compiler.is_compiling():
        validation.writable("logits, for inplace_backward,", logits)
    positions = Positions.of("logits", logits, target, sequence_dim, shift)
    validation.beside("target", target, "logits", logits)
    shard = shard or VocabShard._whole(logits.shape[-1])
    targets, call = _of_tokens(target, positions, shard, logits.dtype, **shared)
    return targets, call._replace(
        logits_requires_grad=trains(logits), inplace_backward=inplace_backward
    )


def of_softmax(
    function: str, logits: Tensor, dim: int, shard: VocabShard | None, host_sync: bool, backend: str
) -> SoftmaxConfig:
    validation.logits_of(logits, options.integer("dim", dim), shard)
    shard = shard or VocabShard._whole(logits.shape[dim])
    return SoftmaxConfig(
        function=function,
        dim=int(dim) % logits.dim(),
        logits_requires_grad=trains(logits),
        host_sync=options.flag("host_sync", host_sync),
        backend=kernels.choose(backend, logits.device, logits.dtype),
        bounds=list(shard._bounds),
        vocab_size=shard.vocab_size,
        requires_triton=backend == "triton",
        rank=shard._rank,
        group=shard._group_name,
    )


def trains(tensor: Tensor | None) -> bool:
    return torch.is_grad_enabled() and tensor is not None and tensor.requires_grad


def _of_tokens(
    target: Tensor,
    positions: Positions,
    shard: VocabShard,
    dtype: torch.dtype,
    *,
    function: str,
    ignore_index: int,
    logit_scale: float,
    softcap: float | None,
    temperature: float | Tensor,
    host_sync: bool,
    backend: str,
    # Of the loss:
    reduction: str = "none",
    normalizer: float | Tensor | None = None,
    token_weight: Tensor | None = None,
    class_weight: Tensor | None = None,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    # Of the statistics:
    entropy: bool = False,
    top_k: int = 0,
    candidates: Tensor | None = None,
) -> tuple[Targets, LossConfig]:
    """The options that mean the same wherever the logits come from."""
    options.one_of("reduction", reduction, ("mean", "sum", "none"))
    if options.integer("top_k", top_k, least=0) > min(32, shard.vocab_size):
        raise ValueError(
            f"top_k must be at most 32, and at most the {shard.vocab_size} classes, got {top_k}"
        )
    per_token = isinstance(temperature, Tensor)
    call = LossConfig(
        function=function,
        reduction=STATS if function == "linear_token_stats" else reduction,
        ignore_index=options.integer("ignore_index", ignore_index),
        shift=positions.shift,
        sequence_dim=positions.dim,
        label_smoothing=options.number("label_smoothing", label_smoothing, *options.SMOOTHINGS),
        z_loss=options.number("z_loss", z_loss, *options.Z_LOSSES),
        logit_scale=options.factor("logit_scale", logit_scale),
        softcap=None if softcap is None else options.factor("softcap", softcap),
        temperature=1.0 if per_token else options.factor("temperature", temperature),
        entropy=options.flag("entropy", entropy),
        top_k=int(top_k),
        host_sync=options.flag("host_sync", host_sync),
        backend=kernels.choose(backend, target.device, dtype),
        dtype=dtype,
        compiled=torch.compiler.is_compiling(),
        bounds=list(shard._bounds),
        vocab_size=shard.vocab_size,
        requires_triton=backend == "triton",
        rank=shard._rank,
        group=shard._group_name,
    )

    temperatures = None
    if isinstance(temperature, Tensor):
        temperatures = _on_device(temperature, target)
        temperatures = temperatures if temperatures.dim() else temperatures.expand(target.shape)
        validation.constant("temperature", temperatures, target, target.shape, "like target")
        temperatures = positions.by_rank(temperatures)
    if token_weight is not None:
        validation.constant("token_weight", token_weight, target, target.shape, "like target")
        token_weight = positions.by_rank(positions.shifted(token_weight, 0))
    if class_weight is not None:
        whole = "the whole vocabulary on every rank"
        validation.constant("class_weight", class_weight, target, (shard.vocab_size,), whole)
    if candidates is not None:
        validation.candidates_for(candidates, target)
        candidates = positions.by_rank(candidates.long())
    labels = positions.shifted(target.long(), call.ignore_index)
    targets = Targets(
        target=positions.by_rank(labels, call.ignore_index),
        temperatures=temperatures,
        token_weight=token_weight,
        class_weight=class_weight,
        normalizer=None if normalizer is None else _normalizer(normalizer, call, target),
        candidates=candidates,
    )
    return targets, call


def _normalizer(value: float | Tensor, call: LossConfig, target: Tensor) -> Tensor:
    """A tensor in any case, so that torch.compile takes a new count without tracing again."""
    if call.reduction != "mean":
        raise ValueError(f"normalizer needs reduction='mean', got reduction={call.reduction!r}")
    if isinstance(value, Tensor):
        value = _on_device(value, target)
        validation.constant("normalizer", value, target, (), "a number or a 0-d tensor")
        return value
    options.number("normalizer", value, *options.COUNTS)
    return target.new_ones((), dtype=acc_dtype_of(call.dtype)) * value


def _on_device(value: Tensor, target: Tensor) -> Tensor:
    """As in PyTorch's own operators, a 0-d tensor may come from the CPU."""
    return value.to(target.device, non_blocking=True) if value.is_cpu and not value.dim() else value
