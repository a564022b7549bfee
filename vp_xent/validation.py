"""Check what one rank can check alone without reading a value, and build the call's config."""

from collections.abc import Sequence
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from vp_xent import options
from vp_xent.config import (
    MAX_CLASSES,
    MAX_HIDDEN_SIZE,
    MAX_TOKENS,
    MAX_TOP_K,
    STATS,
    TOKEN_LOSS,
    LossConfig,
    Operands,
    Targets,
    Teacher,
    acc_dtype_of,
)
from vp_xent.distributed import dtensor, tags
from vp_xent.distributed.sequence import SequenceSplit, shifted
from vp_xent.distributed.shard import VocabShard
from vp_xent.kernels import selection
from vp_xent.ops.library import is_traced

FLOATS = torch.bfloat16, torch.float16, torch.float32, torch.float64
INTEGERS = (
    *(torch.int64, torch.int32, torch.int16, torch.int8),
    *(torch.uint64, torch.uint32, torch.uint16, torch.uint8),
)
_REALS = *FLOATS, *INTEGERS, torch.bool
_WANTED = {
    FLOATS: "be bfloat16, float16, float32 or float64",
    INTEGERS: "hold class ids in an integer dtype",
    _REALS: "hold real numbers",
}
_PLAIN = Tensor, nn.Parameter
_REDUCTIONS = {"linear_token_stats": STATS, "linear_token_loss": TOKEN_LOSS}

torch.library.define("vp_xent::probe", "(Tensor value) -> Tensor")
torch.library.impl("vp_xent::probe", "default", lambda value: value.new_empty(0))


class LinearCall(NamedTuple):
    """Holds the checked arguments of a fused call, as `ops.linear_ce` takes them."""

    operands: Operands
    buffer: Tensor | None  # This is None unless backward is to add dW to it.
    targets: Targets
    config: LossConfig
    split: SequenceSplit | None  # This is None unless the results come in rank order.


def check_linear_call(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    *,
    bias: Tensor | None,
    shard: VocabShard | None,
    hidden_mode: str,
    weight_grad_buffer: Tensor | None,
    **others: Any,
) -> LinearCall:
    """Check the arguments of a fused call, and turn any DTensors into this rank's parts."""
    if type(hidden_mode) is not str or hidden_mode not in ("replicated", "sequence", "partial"):
        options.one_of("hidden_mode", hidden_mode, ("replicated", "sequence", "partial"))
    given_weight, buffer, shard_dim, length = weight, weight_grad_buffer, None, None
    if not (type(hidden) in _PLAIN and type(weight) in _PLAIN and bias is buffer is None):
        weight = dtensor.own_rows("weight", weight, shard)
        bias = dtensor.own_rows("bias", bias, shard)
        buffer = dtensor.own_rows("weight_grad_buffer", buffer, shard)
        hidden, hidden_mode, shard_dim, length = dtensor.local_hidden(hidden, hidden_mode, shard)

    check_weight(weight, shard)
    dtype, grad_is_on = check_operands(hidden, weight, bias), torch.is_grad_enabled()
    if buffer is not None:
        _check_buffer(buffer, weight)
        buffer = buffer if grad_is_on and weight.requires_grad else None
    if buffer is not None and tags.is_computed(given_weight):
        raise ValueError(
            "weight_grad_buffer needs a weight that is a leaf, or a view, copy or cast of one. The "
            "parameters of a computed weight would get no gradient: leave out the buffer"
        )

    is_sharded = shard is not None and shard.group is not None
    num_slices = len(shard._bounds) - 1 if shard is not None else 1
    others["sequence_dim"], split = _check_target(
        "hidden",
        hidden,
        target,
        others,
        num_slices if hidden_mode == "sequence" else None,
        shard_dim,
        length,
    )
    targets, config = _check_loss_options(
        target,
        shard,
        weight.shape[0],
        split,
        dtype=dtype,
        hidden_mode=hidden_mode if is_sharded else "partial",
        hidden_requires_grad=grad_is_on and hidden.requires_grad,
        weight_requires_grad=grad_is_on and weight.requires_grad,
        bias_requires_grad=grad_is_on and bias is not None and bias.requires_grad,
        has_grad_buffer=buffer is not None,
        module_weight=is_sharded and tags.shard_of(given_weight) is not None,
        **others,
    )
    return LinearCall(Operands(hidden, weight, bias), buffer, targets, config, split)


class DistillationArgs(NamedTuple):
    """Holds the unchecked arguments that only `linear_distillation_loss` has."""

    teacher: Teacher
    beta: float
    hard_weight: float
    vocab_size: int | None


def check_teacher(
    call: LinearCall, given: DistillationArgs, shard: VocabShard | None, hidden_mode: str
) -> LinearCall:
    """Check a distillation's own arguments, and add them to the student's checked `call`."""
    if not isinstance(teacher := given.teacher, Teacher):
        raise TypeError(f"teacher must be a vp_xent.Teacher, got {type(teacher).__name__}")
    if call.targets.temperatures is not None:
        raise TypeError("temperature must be a number for a distillation, got a tensor")
    config, student, cap = call.config, call.operands, teacher.softcap
    try:
        weight = dtensor.own_rows("weight", teacher.weight, shard)
        bias = dtensor.own_rows("bias", teacher.bias, shard)
        hidden = dtensor.local_hidden(teacher.hidden, hidden_mode, shard).local
        require_tensor("weight", weight, FLOATS)
        if weight.dim() != 2 or weight.shape[0]:  # A rank may hold none of its rows.
            check_weight(weight, None)
        require_same_device("weight", weight, "the student's weight", student.weight)
        dtype = check_operands(hidden, weight, bias)
        tokens = student.hidden.shape[:-1]
        _require_shape(
            "hidden", hidden, (*tokens, weight.shape[1]), "the student's tokens on this rank"
        )
        config = config._replace(
            teacher_logit_scale=options.factor("logit_scale", teacher.logit_scale),
            teacher_softcap=None if cap is None else options.factor("softcap", cap),
            teacher_temperature=options.factor(
                "temperature",
                config.temperature if teacher.temperature is None else teacher.temperature,
            ),
        )
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind("teacher." + error.args[0].replace("but weight", "but its weight")) from None

    # Both heads' logits are compared in one dtype.
    is_mixed = (dtype == torch.float64) != (config.dtype == torch.float64)
    config = config._replace(
        beta=options.number("beta", given.beta, 0, 1),
        hard_weight=options.number("hard_weight", given.hard_weight, 0, 1),
        teacher_dtype=acc_dtype_of(config.dtype) if is_mixed else dtype,
        vocab_size=_shared_vocab_size(config, teacher.weight, weight.shape[0], given.vocab_size),
    )
    targets = call.targets._replace(
        teacher_hidden=_detached(hidden),
        teacher_weight=_detached(weight),
        teacher_bias=None if bias is None else _detached(bias),
    )
    return call._replace(targets=targets, config=config)


def _shared_vocab_size(
    config: LossConfig, weight: Tensor, rows: int, vocab_size: int | None
) -> int:
    """Check that the teacher's `rows` hold the student's classes, and return the vocabulary."""
    start, stop = config.bounds[config.rank : config.rank + 2]
    own = tags.shard_of(weight) or (None if config.compiled else tags.source_shard(weight))
    if own is not None and own._bounds[:-1] != config.bounds[:-1]:
        raise ValueError(
            f"teacher.weight is sharded at {list(own._bounds)}, but the student's at "
            f"{list(config.bounds)}: give both modules the same vocab_size and group, and load the "
            "teacher's real rows into its module"
        )
    has_padding = vocab_size is not None or config.vocab_size < config.bounds[-1]
    classes = config.vocab_size
    if vocab_size is not None:
        classes = options.integer("vocab_size", vocab_size, 1, classes)
    if rows != stop - start and not (has_padding and classes <= min(stop, start + rows)):
        raise ValueError(
            f"teacher.weight has {rows} rows, but weight has {stop - start}. Both must hold the "
            "same classes. If they only pad one vocabulary differently, pass its vocab_size, which "
            "the rows of both must reach"
        )
    return classes


def _detached(value: Tensor) -> Tensor:
    """Detach `value`. Autograd cannot save a tensor from inference mode, but can a new alias."""
    if torch.compiler.is_compiling() or not (value.is_inference() and torch.is_grad_enabled()):
        return value.detach()
    alias = torch.empty(0, dtype=value.dtype, device=value.device)
    return alias.set_(value.untyped_storage(), value.storage_offset(), value.shape, value.stride())


def check_token_function(
    function: object, tensors: Sequence[Tensor], target: Tensor, split: SequenceSplit | None
) -> list[Tensor]:
    """Check a per-token function. Return its tensors, each [*target.shape, ...] in rank order."""
    if not callable(function):
        raise TypeError(f"function must be callable, got {type(function).__name__}")
    checked, dims = [], target.dim()
    for index, given in enumerate(tensors, 1):
        name = f"tensor {index} after the function"
        require_tensor(name, given, _REALS)
        value = _on_device(given, target)
        require_constant(name, value, target, value.shape, "")
        shape = (1,) * (dims - value.dim()) + tuple(value.shape)
        if any(own not in (1, size) for own, size in zip(shape, target.shape, strict=False)):
            raise ValueError(
                f"{name} must start with target's dimensions, {list(target.shape)}, or broadcast "
                f"to them, got {list(value.shape)}. A value for each sequence is [B, 1], not [B]"
            )
        if value.dim() < dims and value.numel() > 1 and value.shape == target.shape[: value.dim()]:
            raise ValueError(
                f"{name} is {list(value.shape)}, which could be the first or the last dimensions "
                f"of target's {list(target.shape)}: add dimensions of size 1, as in [B, 1]"
            )
        value = value.expand(target.shape + shape[dims:])
        checked.append((value if split is None else split.to_rank_order(value)).contiguous())
    return checked


def check_cross_entropy_call(
    logits: Tensor,
    target: Tensor,
    *,
    inplace_backward: bool,
    shard: VocabShard | None,
    **others: Any,
) -> tuple[Targets, LossConfig]:
    """Check the arguments of the loss on logits that already exist."""
    check_logits(logits, -1, shard)
    if options.flag("inplace_backward", inplace_backward) and not torch.compiler.is_compiling():
        _require_writable("logits, for inplace_backward,", logits)
    others["sequence_dim"], _ = _check_target("logits", logits, target, others)
    others |= {"logits_requires_grad": requires_grad(logits), "inplace_backward": inplace_backward}
    return _check_loss_options(target, shard, logits.shape[-1], None, dtype=logits.dtype, **others)


def _check_target(
    name: str,
    rows: Tensor,
    target: Tensor,
    given: dict[str, Any],
    num_slices: int | None = None,
    shard_dim: int | None = None,
    length: int | None = None,
) -> tuple[int, SequenceSplit | None]:
    """Check that `target` has a label for each token in `rows`, and return `sequence_dim`.

    `rows` is [..., H] or [..., V], and in sequence mode one of `num_slices`. Only a DTensor has its
    own `shard_dim` and whole `length`. Other slices are equal, and lie along `sequence_dim`.
    """
    require_tensor("target", target, INTEGERS)
    shape, dim, shift = list(rows.shape[:-1]), given["sequence_dim"], given["shift"]
    if type(dim) is not int or type(shift) is not bool:
        dim, shift = options.integer("sequence_dim", dim), options.flag("shift", shift)
    if not -(dims := max(len(shape), 1)) <= dim < dims:
        raise ValueError(
            f"sequence_dim must be a dimension of target, from {-dims} to {dims - 1}, got {dim}"
        )
    if (shift or num_slices is not None) and not shape:
        option = "shift" if shift else "hidden_mode='sequence'"
        raise ValueError(f"{option} needs a sequence, got {name} of {list(rows.shape)}")

    split = None
    if num_slices is not None and num_slices > 1:
        along = dim % dims if shard_dim is None else shard_dim
        length = shape[along] * num_slices if length is None else length
        split = SequenceSplit(num_slices, along, length)
        shape[along] = split.length
    if list(target.shape) != shape:
        how = f"hidden_mode='sequence', sequence_dim={dim}"
        how = how if shard_dim is None else f"Shard({shard_dim})"
        where = "" if split is None else f" on each of {num_slices} ranks ({how})"
        raise ValueError(
            f"target must be {shape}, one label for each token in {name} of "
            f"{list(rows.shape)}{where}, got {list(target.shape)}"
        )
    _require_at_most("target", target.numel(), "tokens", MAX_TOKENS)
    require_same_device("target", target, "weight" if name == "hidden" else name, rows)
    return dim % dims, split


def _check_loss_options(
    target: Tensor,
    shard: VocabShard | None,
    local_rows: int,
    split: SequenceSplit | None,
    *,
    temperature: float | Tensor,
    backend: str,
    normalizer: float | Tensor | None = None,
    token_weight: Tensor | None = None,
    class_weight: Tensor | None = None,
    candidates: Tensor | None = None,
    **scalars: Any,
) -> tuple[Targets, LossConfig]:
    """Check the options that mean the same wherever the logits come from."""
    is_compiling, temperatures = torch.compiler.is_compiling(), None
    if isinstance(temperature, Tensor):
        temperatures, temperature = _on_device(temperature, target), 1.0
    scalars |= {
        "temperature": temperature,
        "backend": selection.choose_backend(backend, target.device, scalars["dtype"]),
        "requires_triton": backend == "triton",
        "compiled": is_compiling,
        "bounds": (0, local_rows) if shard is None else shard._bounds,
        "vocab_size": local_rows if shard is None else shard.vocab_size,
        "rank": 0 if shard is None else shard._rank,
        "group": "" if shard is None else shard._group_name,
    }
    try:
        config = _loss_config(**scalars) if is_compiling else _cached_loss_config(**scalars)
    except TypeError:  # The cache cannot hash a bad option, but the checks can name it.
        config = _loss_config(**scalars)

    if temperatures is not None:
        temperatures = temperatures if temperatures.dim() else temperatures.expand(target.shape)
        require_constant("temperature", temperatures, target, target.shape, "like target")
    if token_weight is not None:
        require_constant("token_weight", token_weight, target, target.shape, "like target")
    if class_weight is not None:
        whole = "the whole vocabulary on every rank"
        require_constant("class_weight", class_weight, target, (config.vocab_size,), whole)
    if normalizer is not None:
        normalizer = _check_normalizer(normalizer, config, target)
    if candidates is not None:
        _check_candidates(candidates, target)
        candidates = candidates.long()

    labels = target.long()
    if config.shift:
        labels = shifted(labels, config.sequence_dim, config.ignore_index)
        token_weight = (
            None if token_weight is None else shifted(token_weight, config.sequence_dim, 0)
        )
    if split is not None:
        labels = split.to_rank_order(labels, config.ignore_index)
        temperatures, token_weight, candidates = [
            None if each is None else split.to_rank_order(each)
            for each in (temperatures, token_weight, candidates)
        ]
    return Targets(labels, temperatures, token_weight, class_weight, normalizer, candidates), config


def _loss_config(
    *,
    function: str,
    ignore_index: int,
    logit_scale: float,
    softcap: float | None,
    temperature: float,
    host_sync: bool,
    reduction: str = "none",
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    entropy: bool = False,
    top_k: int = 0,
    is_top1: bool = False,
    mean_logit: bool = False,
    log_sum_sq_prob: bool = False,
    memory_budget: float | None = None,
    **checked: Any,
) -> LossConfig:
    options.one_of("reduction", reduction, ("mean", "sum", "none"))
    if options.integer("top_k", top_k, least=0) > min(MAX_TOP_K, classes := checked["vocab_size"]):
        raise ValueError(
            f"top_k must be at most {MAX_TOP_K}, and at most the {classes} classes, got {top_k}"
        )
    return LossConfig(
        function=function,
        reduction=_REDUCTIONS.get(function, reduction),
        ignore_index=options.integer("ignore_index", ignore_index),
        label_smoothing=options.number("label_smoothing", label_smoothing, *options.SMOOTHINGS),
        z_loss=options.number("z_loss", z_loss, *options.Z_LOSSES),
        logit_scale=options.factor("logit_scale", logit_scale),
        softcap=None if softcap is None else options.factor("softcap", softcap),
        temperature=options.factor("temperature", temperature),
        entropy=options.flag("entropy", entropy),
        top_k=int(top_k),
        is_top1=options.flag("is_top1", is_top1),
        mean_logit=options.flag("mean_logit", mean_logit),
        log_sum_sq_prob=options.flag("log_sum_sq_prob", log_sum_sq_prob),
        host_sync=options.flag("host_sync", host_sync),
        memory_budget=options.byte_count("memory_budget", memory_budget),
        **checked,
    )


_cached_loss_config = lru_cache(maxsize=1024, typed=True)(_loss_config)


def _check_normalizer(value: float | Tensor, config: LossConfig, target: Tensor) -> Tensor:
    """Return a tensor in any case, so that torch.compile takes a new count without a new trace."""
    if config.reduction not in ("mean", TOKEN_LOSS):
        raise ValueError(f"normalizer needs reduction='mean', got reduction={config.reduction!r}")
    if isinstance(value, Tensor):
        value = _on_device(value, target)
        require_constant("normalizer", value, target, (), "a number or a 0-d tensor")
        return value
    options.number("normalizer", value, *options.COUNTS)
    return target.new_ones((), dtype=acc_dtype_of(config.dtype)) * value


def _check_candidates(candidates: Tensor, target: Tensor) -> None:
    require_tensor("candidates", candidates, INTEGERS)
    if candidates.dim() == 0 or candidates.shape[:-1] != target.shape:
        wanted = ", ".join([*map(str, target.shape), "K"])
        raise ValueError(
            f"candidates must be [{wanted}], K ids for each label, got {list(candidates.shape)}"
        )
    require_same_device("candidates", candidates, "target", target)


def _check_buffer(buffer: Tensor, weight: Tensor) -> None:
    name = "weight_grad_buffer"
    require_constant(name, buffer, weight, weight.shape, "like weight", "weight")
    if buffer.dtype != torch.float32:
        raise TypeError(f"{name} must be float32, got {buffer.dtype}")
    if not torch.compiler.is_compiling() and buffer.is_neg():
        raise ValueError(f"{name} must hold its own values, got a view that is negated lazily")
    if not is_traced(buffer, weight) and buffer.numel() and buffer.data_ptr() == weight.data_ptr():
        raise ValueError(f"{name} must have memory of its own, got that of the weight")
    _require_writable(name, buffer)


def check_weight(weight: Tensor, shard: VocabShard | None) -> None:
    """Check that `weight` is [local rows, H], with as many rows as `shard` gives this rank."""
    require_tensor("weight", weight, FLOATS)
    rows, shape = None if shard is None else shard.stop - shard.start, list(weight.shape)
    if len(shape) < 2 or (weight.numel() == 0 and rows != 0):
        raise ValueError(
            f"weight must be a [rows, H] matrix with data, got {shape}. FSDP and ZeRO-3 keep a "
            "weight flattened or freed outside its module's forward: compute the loss inside it"
        )
    if len(shape) > 2 or shape[1] == 0:
        raise ValueError(f"weight must be a [rows, H] matrix with H of 1 or more, got {shape}")
    _require_at_most("weight", shape[0], "rows", MAX_CLASSES)
    _require_at_most("weight", shape[1], "columns", MAX_HIDDEN_SIZE)
    if shard is None:
        return
    if shard.group is None and (own := tags.shard_of(weight)) and len(own._bounds) > 2:
        raise ValueError(
            f"weight is sharded over {len(own._bounds) - 1} ranks, but shard is of one device: "
            "pass its module's shard, and give tied modules the same group"
        )
    if shape[0] != rows:
        raise ValueError(
            f"weight has {shape[0]} rows, but shard gives this rank {rows}: "
            f"pass rows {shard.start}:{shard.stop} of the whole matrix"
        )
    _require_sendable("weight", weight, shard)


def check_operands(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> torch.dtype:
    """Check that `F.linear` would take these, and return the dtype that it would compute in."""
    require_tensor("hidden", hidden, FLOATS)
    if hidden.dim() == 0 or hidden.shape[-1] != weight.shape[1]:
        raise ValueError(
            f"hidden must be [..., {weight.shape[1]}] to suit a weight of {list(weight.shape)}, "
            f"got {list(hidden.shape)}"
        )
    if bias is not None:
        require_tensor("bias", bias, FLOATS)
        _require_shape(
            "bias", bias, weight.shape[:1], "one for each of this rank's rows of the weight"
        )
    kind, dtype = weight.device.type, weight.dtype
    if autocasts := dtype != torch.float64 and kind != "meta" and torch.is_autocast_enabled(kind):
        dtype = torch.get_autocast_dtype(kind)
    for name, value in ("hidden", hidden), ("bias", bias):
        if value is None:
            continue
        require_same_device(name, value, "weight", weight)
        if value.dtype != weight.dtype and (not autocasts or value.dtype == torch.float64):
            raise TypeError(
                f"{name} is {value.dtype} but weight is {weight.dtype}: cast one to the other's "
                "dtype, or use autocast (which leaves float64 alone)"
            )
    return dtype


def check_logits(logits: Tensor, dim: int, shard: VocabShard | None) -> None:
    """Check that `logits` has `shard`'s classes along `dim`."""
    require_tensor("logits", logits, FLOATS)
    shape = list(logits.shape)
    if shape and not -len(shape) <= dim < len(shape):
        raise ValueError(f"dim must be from {-len(shape)} to {len(shape) - 1}, got {dim}")
    if not shape or (shard is None and shape[dim] == 0):
        raise ValueError(f"logits must have a dimension of 1 or more classes, got {shape}")
    _require_at_most("logits", shape[dim], "classes", MAX_CLASSES)
    others = [size for index, size in enumerate(shape) if index != dim % len(shape)]
    _require_at_most("logits", prod(others), "tokens", MAX_TOKENS)
    if shard is None:
        return
    if shape[dim] != (own := shard.stop - shard.start):
        raise ValueError(
            f"logits has {shape[dim]} classes, but shard gives this rank {own}: "
            f"pass classes {shard.start}:{shard.stop} of the whole, along dimension {dim}"
        )
    _require_sendable("logits", logits, shard)


def requires_grad(tensor: Tensor | None) -> bool:
    return torch.is_grad_enabled() and tensor is not None and tensor.requires_grad


def require_constant(
    name: str,
    value: Tensor,
    other: Tensor,
    shape: Sequence[int],
    why: str,
    other_name: str = "target",
) -> None:
    """Check that `value` holds real numbers, is on the device of `other`, and needs no gradient."""
    require_tensor(name, value, _REALS)
    _require_shape(name, value, shape, why)
    require_same_device(name, value, other_name, other)
    if value.requires_grad:
        raise ValueError(f"{name} gets no gradient, but requires one: pass its detach()")


def require_same_device(name: str, value: Tensor, other_name: str, other: Tensor) -> None:
    if value.device != other.device:
        raise ValueError(
            f"{name} is on {value.device} but {other_name} is on {other.device}: move one of them"
        )


def require_tensor(name: str, value: object, dtypes: tuple[torch.dtype, ...]) -> None:
    """Check that `value` is a dense tensor that a kernel can read, in one of these `dtypes`."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    is_subclass = type(value) not in _PLAIN
    if is_subclass and dtensor.is_dtensor(value):
        raise TypeError(f"{name} must be a plain tensor, got a DTensor: pass its to_local()")
    if value.layout != torch.strided or value.is_nested:
        raise TypeError(f"{name} must be a dense tensor, got a sparse or nested one")
    if is_subclass and not _takes_operators(value):
        raise TypeError(
            f"{name} is a {type(value).__name__}, a tensor subclass that does not run custom "
            "operators: pass a plain tensor, such as the dequantize() of a quantized weight"
        )
    if value.dtype not in dtypes:
        raise TypeError(f"{name} must {_WANTED[dtypes]}, got {value.dtype}")


def _takes_operators(subclass: Tensor) -> bool:
    """Say whether a subclass lets an operator that it does not know see plain values."""
    if type(subclass).__module__.startswith(("torch._subclasses", "torch.distributed", "vp_xent")):
        return True
    if torch.compiler.is_compiling():  # The eager fallback decides.
        return type(subclass).__torch_dispatch__ is Tensor.__torch_dispatch__
    try:
        torch.ops.vp_xent.probe(subclass.detach())
    except (NotImplementedError, TypeError):
        return False
    return True


def _require_writable(name: str, value: Tensor) -> None:
    """Check that no two elements share an address."""
    if value.is_contiguous():
        return
    dims = [(stride, n) for n, stride in zip(value.shape, value.stride(), strict=True) if n > 1]
    for index, (stride, _) in enumerate(dims):
        inner = [(s, n) for other, (s, n) in enumerate(dims) if other != index and s <= stride]
        if stride <= sum([s * (n - 1) for s, n in inner]):
            raise ValueError(
                f"{name} must have memory for each element, got an expanded or overlapping tensor"
            )


def _require_sendable(name: str, value: Tensor, shard: VocabShard) -> None:
    if shard._device_types is not None and value.device.type not in shard._device_types:
        raise ValueError(
            f"{name} is on {value.device.type}, but shard's group can only send tensors on "
            + " or ".join(shard._device_types)
        )


def _require_shape(name: str, value: Tensor, shape: Sequence[int], why: str) -> None:
    if list(value.shape) != list(shape):
        raise ValueError(f"{name} must be {list(shape)}, {why}, got {list(value.shape)}")


def _require_at_most(name: str, count: int, things: str, most: int) -> None:
    if count > most:
        raise ValueError(f"{name} has {count} {things}, but a call takes at most {most}")


def _on_device(value: Tensor, target: Tensor) -> Tensor:
    """Move a 0-d tensor that comes from the CPU, as PyTorch's own operators do."""
    return value.to(target.device, non_blocking=True) if value.is_cpu and not value.dim() else value
