"""The GEMMs that go to BLAS. They accumulate in acc_dtype, with at most `scratch` extra bytes."""

import math
from collections.abc import Iterator
from functools import cache

import torch
from torch import Tensor

from vp_xent.config import acc_dtype_of, spans

# A smaller output leaves SMs idle, so cuBLAS may split K. For a 16-bit output, PyTorch's default
# then lets it add the parts in 16 bits.
_FILLS_THE_GPU = 2**23


def read_compute_capability(device: torch.device) -> int:
    """Return the major compute capability of an NVIDIA GPU, and 0 for any other device."""
    if device.type != "cuda" or torch.version.hip is not None:
        return 0
    return torch.cuda.get_device_capability(device)[0]


compute_capability = cache(read_compute_capability)


def gemm(a: Tensor, b: Tensor, out: Tensor, scratch: int, *, add: bool = False) -> None:
    """Write or add `a @ b` to `out`, which is in acc_dtype and has contiguous rows.

    Operands that BLAS cannot take as they are go through tiles, in half of `scratch`.
    """
    dtype = a.dtype if a.dtype == out.dtype or compute_capability(a.device) >= 8 else out.dtype
    if a.numel() == 0:
        if not add:
            out.zero_()
    elif _suits_blas(a, dtype) and _suits_blas(b, dtype):
        _blas(a, b, out, add)
    else:
        side = 1 << math.isqrt(scratch // (4 * dtype.itemsize)).bit_length() - 1
        for k in spans(0, a.shape[1], side):
            for cols in spans(0, b.shape[1], side):
                right = _for_blas(b[k, cols], dtype)
                for rows in spans(0, a.shape[0], side):
                    _blas(_for_blas(a[rows, k], dtype), right, out[rows, cols], add or k.start > 0)
                del right


def dgrad(dlogits: Tensor, weight: Tensor, out: Tensor, scratch: int, *, add: bool = False) -> None:
    """Write or add `dlogits @ weight` to `out`, [n, H], for any number of classes."""
    pieces = aligned_spans(0, dlogits.shape[1])
    for cols in pieces:
        a, b = (dlogits, weight) if len(pieces) == 1 else (dlogits[:, cols], weight[cols])
        gemm(a, b, out, scratch, add=add or cols.start > 0)


def gemm_and_downcast(
    a: Tensor, b: Tensor, out: Tensor, scratch: int, scale: Tensor | None
) -> None:
    """Write `a @ b * scale` to the 16-bit `out`, with one rounding."""
    is_native = a.dtype == out.dtype and scale is None and compute_capability(a.device) >= 8
    if is_native and out.numel() >= _FILLS_THE_GPU:
        torch.mm(a, b, out=out)
        return
    if is_native and _suits_blas(a, a.dtype) and _suits_blas(b, b.dtype):
        if 4 * out.numel() <= scratch:
            out.copy_(torch.mm(a, b, out_dtype=torch.float32))  # one strip, in fewer calls
            return
        scratch *= 2  # The half that `gemm` would need to copy operands is free for the strip.
    for rows, strip in gemm_in_strips(a, b, scratch, scale):
        out[rows] = strip


def gemm_and_add(a: Tensor, b: Tensor, out: Tensor, scratch: int, scale: Tensor | None) -> None:
    """Add `a @ b * scale` to the float32 `out`, which may have any strides."""
    if scale is None and out.stride(1) == 1 and _suits_blas(out, acc_dtype_of(a.dtype)):
        gemm(a, b, out, scratch, add=True)
        return
    for rows, strip in gemm_in_strips(a, b, scratch, scale):
        out[rows] += strip.to(out.dtype)


def gemm_in_strips(
    a: Tensor, b: Tensor, scratch: int, scale: Tensor | None = None
) -> Iterator[tuple[slice, Tensor]]:
    """Yield each strip of rows of `a @ b * scale` in acc_dtype. All share one buffer."""
    dtype, height, width = acc_dtype_of(a.dtype), a.shape[0], b.shape[1]
    step = max(scratch // (2 * width * dtype.itemsize) // 8 * 8, 1)
    buffer = a.new_empty(min(step, height), width, dtype=dtype)
    for rows in spans(0, height, step):
        strip = buffer[: rows.stop - rows.start]
        gemm(a[rows], b, strip, scratch)
        yield rows, strip if scale is None else strip.mul_(scale)


def aligned_spans(start: int, stop: int) -> list[slice]:
    """Return `start:stop` in one or two pieces, of which the first is a multiple of 8.

    An odd size puts cuBLAS on kernels of less than half the speed, however the rows are padded.
    """
    even = stop - (stop - start) % 8
    return [slice(start, even), slice(even, stop)] if start < even < stop else [slice(start, stop)]


def _blas(a: Tensor, b: Tensor, out: Tensor, add: bool) -> None:
    if a.dtype == out.dtype:
        torch.addmm(out, a, b, beta=int(add), out=out)
    elif a.dtype == torch.float16 and (flags := torch.backends.cuda.matmul).allow_fp16_accumulation:
        flags.allow_fp16_accumulation = False  # Otherwise PyTorch refuses a float32 output.
        try:
            _blas(a, b, out, add)
        finally:
            flags.allow_fp16_accumulation = True
    elif add:
        torch.addmm(out, a, b, out_dtype=out.dtype, out=out)
    else:
        torch.mm(a, b, out_dtype=out.dtype, out=out)


def _suits_blas(matrix: Tensor, dtype: torch.dtype) -> bool:
    """Say whether PyTorch would hand `matrix` to BLAS without first copying all of it."""
    (rows, cols), (stride_m, stride_n) = matrix.shape, matrix.stride()
    in_order = (stride_n == 1 and stride_m >= cols) or (stride_m == 1 and stride_n >= rows)
    return in_order and matrix.dtype == dtype


def _for_blas(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    if _suits_blas(matrix, dtype):
        return matrix
    return torch.empty_like(matrix, dtype=dtype).copy_(matrix)
