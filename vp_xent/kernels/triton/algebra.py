"""The arithmetic on logits that the kernels share. `kernels.algebra` is its twin.

Arguments are tiles of any shape that broadcast against each other.
"""

import triton
import triton.language as tl

from vp_xent.kernels.triton.common import (
    INTERPRETED,
    LOG2_SCALE,
    LOG2E,
    MIN_LOGPROB,
    NUM_ROW_STATS,
    OFFSET,
)


@triton.jit
def _reciprocal(value: tl.tensor) -> tl.tensor:
    """In one instruction, and within one unit in the last place. A division takes five."""
    if INTERPRETED:
        result = 1.0 / value
    else:
        code: tl.constexpr = "rcp.approx.ftz.f32 $0, $1;"
        result = tl.inline_asm_elementwise(code, "=f,f", [value], tl.float32, is_pure=True, pack=1)
    return result


@triton.jit
def _tanh(u: tl.tensor) -> tl.tensor:
    """To float32's precision. The hardware's own keeps 11 bits, and a cap multiplies the error."""
    far = tl.fma(_reciprocal(tl.exp2(u * (2 * LOG2E)) + 1.0), -2.0, 1.0)
    s = u * u  # near 0 that difference cancels, and the series takes over
    near = tl.fma(tl.fma(tl.fma(s, 62 / 2835, -17 / 315), s, 2 / 15), s, -1 / 3)
    return tl.where(s < 1 / 16, tl.fma(near * s, u, u), far)


@triton.jit
def activate(u: tl.tensor, gain: tl.tensor, softcap_scale: tl.tensor) -> tl.tensor:
    """Turn products, with their bias added, into logits."""
    if softcap_scale is not None:
        u = _tanh(u * softcap_scale)
    return u * gain


@triton.jit
def sloped(values: tl.tensor, z: tl.tensor, gain: tl.tensor, softcap_scale: tl.tensor) -> tl.tensor:
    """`values` times 1 - tanh**2 at the logits `z`, in a form that is exactly 0 at the cap."""
    if softcap_scale is not None:
        room, inverse = tl.maximum(gain - tl.abs(z), 0.0), 1.0 / gain
        values *= room * tl.fma(room, -inverse * inverse, 2.0 * inverse)
    return values


@triton.jit
def final(
    z: tl.tensor,
    class_weight: tl.tensor,
    scales_ptr: tl.tensor,
    mix_ptr: tl.tensor,
    slots: tl.tensor,
    inside: tl.tensor,
    KIND: tl.constexpr,
) -> tl.tensor:
    """What logits become in E, but for the slope and the picks' entries."""
    scale_ptr = scales_ptr + slots * NUM_ROW_STATS
    drop = z - tl.load(scale_ptr + OFFSET, inside, 0.0)
    values = tl.exp2(tl.fma(drop, LOG2E, tl.load(scale_ptr + LOG2_SCALE, inside, 0.0)))
    if mix_ptr is not None:
        mix_ptr += slots * 3
        a = tl.load(mix_ptr, inside, 0.0)
        if KIND == "entropy":
            values *= tl.fma(tl.maximum(drop, MIN_LOGPROB), tl.load(mix_ptr + 1, inside, 0.0), a)
        elif KIND == "weighted":
            values = tl.fma(values, a, tl.load(mix_ptr + 2, inside, 0.0) * class_weight)
        else:
            values *= a
    return values
