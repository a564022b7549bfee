"""The tile shapes of the first product, by card and dtype. Nothing is tuned at run time."""

from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from vp_xent.kernels.triton.common import INTERPRETED


class Gpu(NamedTuple):
    major: int  # of its compute capability
    multiprocessors: int

    @property
    def has_tma(self) -> bool:
        return self.major >= 9

    @property
    def is_roomy(self) -> bool:
        """With 227 KiB of shared memory. The others may have as little as 99."""
        return self.major in (9, 10)

    @property
    def has_tensor_memory(self) -> bool:
        return self.major in (10, 11)


class Tiling(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


LARGEST = Tiling(128, 256, 64, warps=8, stages=3)


@cache
def gpu_of(device: torch.device) -> Gpu:
    if INTERPRETED:
        return Gpu(9, 3)  # few programs, so that each walks several tiles
    properties = torch.cuda.get_device_properties(device)
    return Gpu(properties.major, properties.multi_processor_count)


def tiling_for(device: torch.device, dtype: torch.dtype) -> Tiling:
    if gpu_of(device).is_roomy:
        if dtype == torch.float32:
            return Tiling(128, 128, 32, warps=8, stages=3)
        return LARGEST
    if dtype == torch.float32:
        return Tiling(64, 128, 16, warps=8, stages=3)
    return Tiling(128, 128, 32, warps=8, stages=4)


def suits_tma(matrix: Tensor) -> bool:
    """TMA wants contiguous rows that each start on a multiple of 16 bytes."""
    down, across = matrix.stride()
    aligned = matrix.data_ptr() % 16 == 0 and down * matrix.itemsize % 16 == 0
    return aligned and across == 1 and down >= matrix.shape[1]


@triton.jit
def tile_at(
    index: tl.tensor, row_tiles: tl.tensor, column_tiles: tl.tensor, GROUP_M: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Tiles are taken in bands of `GROUP_M` rows, so that those in flight share operands in L2."""
    per_band = GROUP_M * column_tiles
    first = index // per_band * GROUP_M
    height = tl.minimum(row_tiles - first, GROUP_M)
    return first + index % per_band % height, index % per_band // height
