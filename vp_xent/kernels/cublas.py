"""Matrix products whose sums are float32 or wider, in bounded memory. Both backends use them."""

import math
from collections.abc import Iterator
from functools import cache

import torch
from torch import Tensor

from vp_xent.kernels.api import acc_dtype_of, cut
from vp_xent.sizes import spans

# An output smaller than this leaves multiprocessors idle, so cuBLAS may split the sum. For a
# 16-bit output, PyTorch's default lets it add the parts in 16 bits.
_FILLS_THE_GPU = 2**23


def generation(device: torch.device) -> int:
    """The major compute capability of an NVIDIA card, and 0 for any other device."""
    return _generation(device) if torch.compiler.is_compiling() else _known_generation(device)


def _generation(device: torch.device) -> int:
    if device.type != "cuda" or torch.version.hip is not None:
        return 0
    return torch.cuda.get_device_capability(device)[0]


_known_generation = cache(_generation)  # torch.compile would warn of it


def has_tensor_cores(device: torch.device) -> bool:
    """Whether `device` multiplies both 16-bit types into float32."""
    return generation(device) >= 8


def multiply(a: Tensor, b: Tensor, out: Tensor, scratch: int, *, add: bool = False) -> None:
    """`out = a @ b`, or `out += a @ b`, where `out` is wide and its rows are contiguous.

    Operands that BLAS cannot take as they are go through tiles, of half of `scratch` in all.
    """
    dtype = a.dtype if a.dtype == out.dtype or has_tensor_cores(a.device) else out.dtype
    if a.numel() == 0:
        if not add:
            out.zero_()
    elif _suits_blas(a, dtype) and _suits_blas(b, dtype):
        _blas(a, b, out, add)
    else:
        side = 1 << math.isqrt(scratch // (4 * dtype.itemsize)).bit_length() - 1
        for terms in spans(0, a.shape[1], side):
            for columns in spans(0, b.shape[1], side):
                right = _for_blas(b[terms, columns], dtype)
                for rows in spans(0, a.shape[0], side):
                    tile = out[rows, columns]
                    _blas(_for_blas(a[rows, terms], dtype), right, tile, add or terms.start > 0)
                del right


def gemm_over_classes(
    e: Tensor, b: Tensor, out: Tensor, scratch: int, *, add: bool = False
) -> None:
    """`multiply`, for a block of E, which may have an odd width."""
    for span in aligned_spans(0, e.shape[1]):
        multiply(e[:, span], cut(b, span), out, scratch, add=add or span.start > 0)


def gemm_and_downcast(a: Tensor, b: Tensor, out: Tensor, scratch: int, unit: Tensor | None) -> None:
    """`out = a @ b * unit`, rounded once, where `out` is a 16-bit matrix."""
    native = has_tensor_cores(a.device) and a.dtype == out.dtype
    if native and unit is None and out.numel() >= _FILLS_THE_GPU:
        torch.mm(a, b, out=out)
        return
    for rows, total in in_strips(a, b, scratch, unit):
        out[rows] = total


def gemm_and_add(a: Tensor, b: Tensor, out: Tensor, scratch: int, unit: Tensor | None) -> None:
    """`out += a @ b * unit`, where `out` is a float32 matrix with any strides."""
    if unit is None and out.stride(1) == 1 and _suits_blas(out, acc_dtype_of(a.dtype)):
        multiply(a, b, out, scratch, add=True)
        return
    for rows, total in in_strips(a, b, scratch, unit):
        out[rows] += total.to(out.dtype)


def aligned_spans(start: int, stop: int) -> list[slice]:
    """`start:stop`, with what exceeds a multiple of 8 set apart.

    An odd width puts cuBLAS on kernels of less than half the speed, however the rows are padded.
    """
    even = stop - (stop - start) % 8
    return [slice(start, even), slice(even, stop)] if start < even < stop else [slice(start, stop)]


def in_strips(
    a: Tensor, b: Tensor, scratch: int, unit: Tensor | None = None
) -> Iterator[tuple[slice, Tensor]]:
    """Each strip of rows of `a @ b * unit` in turn, wide, and all in one buffer."""
    wide, height, width = acc_dtype_of(a.dtype), a.shape[0], b.shape[1]
    step = max(scratch // (2 * width * wide.itemsize) // 8 * 8, 1)
    buffer = a.new_empty(min(step, height), width, dtype=wide)
    for rows in spans(0, height, step):
        total = buffer[: rows.stop - rows.start]
        multiply(a[rows], b, total, scratch)
        yield rows, total if unit is None else total.mul_(unit)


def _blas(a: Tensor, b: Tensor, out: Tensor, add: bool) -> None:
    if a.dtype == out.dtype:
        torch.addmm(out, a, b, beta=int(add), out=out)
    elif a.dtype == torch.float16 and (flags := torch.backends.cuda.matmul).allow_fp16_accumulation:
        flags.allow_fp16_accumulation = False  # or PyTorch refuses a float32 output
        try:
            _blas(a, b, out, add)
        finally:
            flags.allow_fp16_accumulation = True
    elif add:
        torch.addmm(out, a, b, out_dtype=out.dtype, out=out)
    else:
        torch.mm(a, b, out_dtype=out.dtype, out=out)


def _suits_blas(matrix: Tensor, dtype: torch.dtype) -> bool:
    """Whether PyTorch would hand `matrix` to BLAS without copying all of it first."""
    (rows, columns), (down, across) = matrix.shape, matrix.stride()
    in_order = (across == 1 and down >= columns) or (down == 1 and across >= rows)
    return in_order and matrix.dtype == dtype


def _for_blas(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    if _suits_blas(matrix, dtype):
        return matrix
    return torch.empty_like(matrix, dtype=dtype).copy_(matrix)
