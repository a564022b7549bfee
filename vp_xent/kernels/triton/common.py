"""Constants and conversions that the kernels share."""

from functools import cache

import torch
import triton
import triton.language as tl

from vp_xent.kernels import api

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)

INF = tl.constexpr(float("inf"))
LOWEST = tl.constexpr(torch.finfo(torch.float32).min)  # the offset of an empty sum
LOG2E = tl.constexpr(api.LOG2E)
RESCALE_THRESHOLD = tl.constexpr(api.RESCALE_THRESHOLD)
MIN_LOGPROB = tl.constexpr(api.MIN_LOGPROB)

ROW_MAX = tl.constexpr(api.ROW_MAX)
SUM_EXP = tl.constexpr(api.SUM_EXP)
AUX_SUM = tl.constexpr(api.AUX_SUM)
GATHERED = tl.constexpr(api.GATHERED)

OFFSET = tl.constexpr(api.OFFSET)
LOG2_SCALE = tl.constexpr(api.LOG2_SCALE)
TARGET_GRAD = tl.constexpr(api.TARGET_GRAD)
ROW_SCALE = tl.constexpr(api.ROW_SCALE)
LOSS = tl.constexpr(api.LOSS)
NUM_ROW_STATS = tl.constexpr(api.NUM_ROW_STATS)


@cache
def triton_type(dtype: torch.dtype) -> tl.dtype:
    return getattr(tl, str(dtype).removeprefix("torch."))


def per_program(slots: int) -> int:
    """`slots`, or many more in the interpreter, where each program costs milliseconds."""
    return 128 if INTERPRETED else slots


@triton.jit
def narrow(value: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Round float32 to the nearest `dtype`."""
    if INTERPRETED and dtype == tl.bfloat16:  # the interpreter's own cast truncates
        bits = value.to(tl.uint32, bitcast=True)
        bits = tl.where(value == value, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0)
        result = bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        result = value.to(dtype)
    return result


@triton.jit
def as_operand(value: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """In float32, what `value` becomes when autocast makes it a `dtype`."""
    return narrow(value.to(tl.float32), dtype).to(tl.float32)


@triton.jit
def program_rows(SLOTS: tl.constexpr) -> tl.tensor:
    """This program's slots, in 64 bits because they go on to be multiplied by strides."""
    return tl.program_id(0).to(tl.int64) * SLOTS + tl.arange(0, SLOTS)


@triton.jit
def load_or(pointer: tl.tensor, at: tl.tensor, mask: tl.tensor, other: tl.constexpr) -> tl.tensor:
    """Values from a float32 vector that may not have been given."""
    if pointer is None:
        values = (at * 0).to(tl.float32) + other  # unlike `tl.full`, it has a layout in Gluon
    else:
        values = tl.load(pointer + at, mask, other)
    return values
