"""The checks on tensor arguments that a rank can make alone, without reading any value."""

from collections.abc import Sequence
from math import prod

import torch
from torch import Tensor, nn

from vp_xent.distributed import tags
from vp_xent.distributed.dtensor import is_dtensor
from vp_xent.distributed.shard import VocabShard
from vp_xent.sizes import MAX_CLASSES, MAX_HIDDEN_SIZE, MAX_TOKENS

FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_INTEGERS = (
    *(torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.uint8, torch.uint16, torch.uint32, torch.uint64),
)
_UNGATHERED = (
    "FSDP and ZeRO-3 keep a weight flattened or freed outside its module's forward: "
    "compute the loss inside that forward"
)

torch.library.define("vp_xent::probe", "(Tensor value) -> Tensor")
torch.library.impl("vp_xent::probe", "default", lambda value: value.new_empty(0))


def floating(name: str, value: Tensor) -> None:
    _plain(name, value)
    if value.dtype not in FLOATS:
        raise TypeError(f"{name} must be bfloat16, float16, float32 or float64, got {value.dtype}")


def class_ids(name: str, value: Tensor) -> None:
    _plain(name, value)
    if value.dtype not in _INTEGERS:
        raise TypeError(f"{name} must hold class ids in an integer dtype, got {value.dtype}")


def weight_of(weight: Tensor, shard: VocabShard | None) -> None:
    """`weight` is the matrix of `shard`'s rows, on a device that its group can send from."""
    floating("weight", weight)
    rows = None if shard is None else shard.stop - shard.start
    shape = list(weight.shape)
    if weight.dim() < 2 or (weight.numel() == 0 and rows != 0):
        raise ValueError(f"weight must be a [rows, H] matrix with data, got {shape}. {_UNGATHERED}")
    if weight.dim() > 2 or shape[1] == 0:
        raise ValueError(f"weight must be a [rows, H] matrix with H of 1 or more, got {shape}")
    at_most("weight", shape[0], "rows", MAX_CLASSES)
    at_most("weight", shape[1], "columns", MAX_HIDDEN_SIZE)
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
    _sendable("weight", weight, shard)


def logits_of(logits: Tensor, dim: int, shard: VocabShard | None) -> None:
    """`logits` has `shard`'s classes along `dim`, on a device that its group can send from."""
    floating("logits", logits)
    shape = list(logits.shape)
    if shape and not -len(shape) <= dim < len(shape):
        raise ValueError(f"dim must be from {-len(shape)} to {len(shape) - 1}, got {dim}")
    if not shape or (shard is None and shape[dim] == 0):
        raise ValueError(f"logits must have a dimension of 1 or more classes, got {shape}")
    at_most("logits", shape[dim], "classes", MAX_CLASSES)
    others = [size for index, size in enumerate(shape) if index != dim % len(shape)]
    at_most("logits", prod(others), "tokens", MAX_TOKENS)
    if shard is None:
        return
    if shape[dim] != (own := shard.stop - shard.start):
        raise ValueError(
            f"logits has {shape[dim]} classes, but shard gives this rank {own}: "
            f"pass classes {shard.start}:{shard.stop} of the whole, along dimension {dim}"
        )
    _sendable("logits", logits, shard)


def hidden_for(hidden: Tensor, weight: Tensor) -> torch.dtype:
    """`hidden` can be multiplied with `weight`. Returns the dtype that `F.linear` would use."""
    floating("hidden", hidden)
    if hidden.dim() == 0 or hidden.shape[-1] != weight.shape[1]:
        raise ValueError(
            f"hidden must be [..., {weight.shape[1]}] to suit a weight of {list(weight.shape)}, "
            f"got {list(hidden.shape)}"
        )
    beside("hidden", hidden, "weight", weight)
    return _common_dtype("hidden", hidden, weight)


def bias_for(bias: Tensor | None, weight: Tensor) -> None:
    if bias is None:
        return
    floating("bias", bias)
    _shaped("bias", bias, weight.shape[:1], "one for each of this rank's rows of the weight")
    beside("bias", bias, "weight", weight)
    _common_dtype("bias", bias, weight)


def buffer_for(buffer: Tensor | None, weight: Tensor) -> None:
    if buffer is None:
        return
    name = "weight_grad_buffer"
    constant(name, buffer, weight, weight.shape, "like weight", "weight")
    if buffer.dtype != torch.float32:
        raise TypeError(f"{name} must be float32, got {buffer.dtype}")
    if not torch.compiler.is_compiling() and buffer.is_neg():
        raise ValueError(f"{name} must hold its own values, got a view that is negated lazily")
    writable(name, buffer)


def writable(name: str, value: Tensor) -> None:
    """No two elements share an address."""
    if value.is_contiguous():
        return
    dimensions = [
        (stride, n) for n, stride in zip(value.shape, value.stride(), strict=True) if n > 1
    ]
    for index, (stride, _) in enumerate(dimensions):
        inner = [
            (s, n) for other, (s, n) in enumerate(dimensions) if other != index and s <= stride
        ]
        if stride <= sum([s * (n - 1) for s, n in inner]):
            raise ValueError(
                f"{name} must have memory for each element, got an expanded or overlapping tensor"
            )


def candidates_for(candidates: Tensor, target: Tensor) -> None:
    class_ids("candidates", candidates)
    if candidates.dim() == 0 or candidates.shape[:-1] != target.shape:
        wanted = ", ".join([*map(str, target.shape), "K"])
        raise ValueError(
            f"candidates must be [{wanted}], K ids for each label, got {list(candidates.shape)}"
        )
    beside("candidates", candidates, "target", target)


def constant(
    name: str, value: Tensor, other: Tensor, shape: Sequence[int], why: str, called: str = "target"
) -> None:
    """`value` holds real numbers, is beside `other`, and expects no gradient."""
    _plain(name, value)
    if value.dtype not in (*FLOATS, *_INTEGERS, torch.bool):
        raise TypeError(f"{name} must hold real numbers, got {value.dtype}")
    _shaped(name, value, shape, why)
    beside(name, value, called, other)
    if value.requires_grad:
        raise ValueError(f"{name} gets no gradient, but requires one: pass its detach()")


def at_most(name: str, count: int, things: str, most: int) -> None:
    if count > most:
        raise ValueError(f"{name} has {count} {things}, but a call takes at most {most}")


def beside(name: str, value: Tensor, called: str, other: Tensor) -> None:
    if value.device != other.device:
        raise ValueError(
            f"{name} is on {value.device} but {called} is on {other.device}: move one of them"
        )


def _sendable(name: str, value: Tensor, shard: VocabShard) -> None:
    if shard._device_types is not None and value.device.type not in shard._device_types:
        raise ValueError(
            f"{name} is on {value.device.type}, but shard's group can only send tensors on "
            + " or ".join(shard._device_types)
        )


def _plain(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if is_dtensor(value):
        raise TypeError(f"{name} must be a plain tensor, got a DTensor: pass its to_local()")
    if value.layout != torch.strided or value.is_nested:
        raise TypeError(f"{name} must be a dense tensor, got a sparse or nested one")
    if type(value) not in (Tensor, nn.Parameter) and not _takes_operators(value):
        raise TypeError(
            f"{name} is a {type(value).__name__}, a tensor subclass that does not run custom "
            "operators: pass a plain tensor, such as the dequantize() of a quantized weight"
        )


def _takes_operators(subclass: Tensor) -> bool:
    """Return whether a subclass lets an operator that it does not know see plain values."""
    if type(subclass).__module__.startswith(("torch._subclasses", "torch.distributed", "vp_xent")):
        return True
    if torch.compiler.is_compiling():  # the eager fallback decides
        return type(subclass).__torch_dispatch__ is Tensor.__torch_dispatch__
    try:
        torch.ops.vp_xent.probe(subclass.detach())
    except (NotImplementedError, TypeError):
        return False
    return True


def _shaped(name: str, value: Tensor, shape: Sequence[int], why: str) -> None:
    if list(value.shape) != list(shape):
        raise ValueError(f"{name} must be {list(shape)}, {why}, got {list(value.shape)}")


def _common_dtype(name: str, value: Tensor, weight: Tensor) -> torch.dtype:
    dtype = _after_autocast(value)
    if value.dtype != weight.dtype and dtype != _after_autocast(weight):
        raise TypeError(
            f"{name} is {value.dtype} but weight is {weight.dtype}: cast one to the other's "
            "dtype, or use autocast (which leaves float64 alone)"
        )
    return dtype


def _after_autocast(tensor: Tensor) -> torch.dtype:
    kind = tensor.device.type
    if tensor.dtype != torch.float64 and kind != "meta" and torch.is_autocast_enabled(kind):
        return torch.get_autocast_dtype(kind)
    return tensor.dtype
