"""The constants and the device functions that several kernels share."""

import torch
import triton
import triton.language as tl

from vp_xent.kernels import api, checksums

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
TL_DTYPES = {torch.bfloat16: tl.bfloat16, torch.float16: tl.float16, torch.float32: tl.float32}

INF = tl.constexpr(float("inf"))
LOWEST = tl.constexpr(torch.finfo(torch.float32).min)  # the row_max of an empty sum
LOG2E, MIN_LOGPROB = tl.constexpr(api.LOG2E), tl.constexpr(api.MIN_LOGPROB)
RESCALE_THRESHOLD = tl.constexpr(api.RESCALE_THRESHOLD)
_MIX_A, _MIX_B = map(tl.constexpr, checksums.MIXERS)

# The columns of `partial_stats` and of `row_stats`.
ROW_MAX, SUM_EXP = tl.constexpr(api.ROW_MAX), tl.constexpr(api.SUM_EXP)
TARGET_LOGIT, CANDIDATES = tl.constexpr(api.TARGET_LOGIT), tl.constexpr(api.CANDIDATES)
ENTROPY_SUM, LOGIT_SUM = tl.constexpr(api.ENTROPY_SUM), tl.constexpr(api.LOGIT_SUM)
SQUARE_SUM, MAX_LOGIT = tl.constexpr(api.SQUARE_SUM), tl.constexpr(api.MAX_LOGIT)
OFFSET, LOG2_SCALE = tl.constexpr(api.OFFSET), tl.constexpr(api.LOG2_SCALE)
TARGET_GRAD, ROW_SCALE = tl.constexpr(api.TARGET_GRAD), tl.constexpr(api.ROW_SCALE)
LOSS, NUM_ROW_STATS = tl.constexpr(api.LOSS), tl.constexpr(api.NUM_ROW_STATS)


def rows_per_program(rows: int) -> int:
    """Return `rows`, or many more in the interpreter, where each program costs milliseconds."""
    return 128 if INTERPRETED else rows


@triton.jit
def downcast(value: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Round float32 to the nearest `dtype`."""
    if INTERPRETED and dtype == tl.bfloat16:  # The interpreter's own cast truncates.
        bits = value.to(tl.uint32, bitcast=True)
        bits = tl.where(value == value, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0)
        result = bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        result = value.to(dtype)
    return result


@triton.jit
def fast_log2(values: tl.tensor) -> tl.tensor:
    """Take one instruction, good to 22 bits. With `tl.log2` a pass is bound by arithmetic."""
    if INTERPRETED:
        result = tl.log2(values)
    else:
        code: tl.constexpr = "lg2.approx.ftz.f32 $0, $1;"
        result = tl.inline_asm_elementwise(code, "=f,f", [values], tl.float32, True, 1)
    return result


@triton.jit
def program_rows(BLOCK_M: tl.constexpr) -> tl.tensor:
    """Return this program's rows, in 64 bits because they go on to be multiplied by strides."""
    return tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)


@triton.jit
def load_or(pointer: tl.tensor, at: tl.tensor, mask: tl.tensor, other: tl.constexpr) -> tl.tensor:
    """Load from a float32 vector, or return `other` if its pointer is None."""
    if pointer is None:
        values = (at * 0).to(tl.float32) + other  # Unlike `tl.full`, this has a layout in Gluon.
    else:
        values = tl.load(pointer + at, mask, other)
    return values


@triton.jit
def store_empty_sums(stats_ptr: tl.tensor, mask: tl.tensor, EXTRA: tl.constexpr) -> None:
    """Start these rows of `partial_stats` with the sums over no class."""
    tl.store(stats_ptr + ROW_MAX, LOWEST, mask)
    tl.store(stats_ptr + SUM_EXP, 0.0, mask)
    if EXTRA:
        tl.store(stats_ptr + ENTROPY_SUM, 0.0, mask)
        tl.store(stats_ptr + LOGIT_SUM, 0.0, mask)
        tl.store(stats_ptr + SQUARE_SUM, 0.0, mask)
        tl.store(stats_ptr + MAX_LOGIT, LOWEST, mask)


@triton.jit
def mix(values: tl.tensor, salts: tl.tensor) -> tl.tensor:
    """Hash each int64 value together with its salt, as `checksums.mix` does."""
    mixed = (values * _MIX_A + salts) * _MIX_B
    return (mixed ^ (mixed >> 32)) * _MIX_A


@triton.jit
def grouped_tile(
    tile: tl.tensor, num_pid_m: tl.tensor, num_pid_n: tl.tensor, GROUP_M: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return a tile's (pid_m, pid_n), in groups of rows whose operands then stay in L2."""
    per_group = GROUP_M * num_pid_n
    first_m = tile // per_group * GROUP_M
    height = tl.minimum(num_pid_m - first_m, GROUP_M)
    return first_m + tile % per_group % height, tile % per_group // height
