"""One pass over the labels gives every token its slot, and the record its summary."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vp_xent.kernels.api import Tokens
from vp_xent.kernels.checksums import MIXERS
from vp_xent.kernels.triton.launcher import launch

_MIX_A, _MIX_B = map(tl.constexpr, MIXERS)


@triton.jit(
    do_not_specialize=["n", "ignore_index"],
    do_not_specialize_on_alignment=["target_ptr"],
)
def _compact_tokens_kernel(
    target_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    labels_ptr: tl.tensor,
    summary_ptr: tl.tensor,
    at_least_one_ptr: tl.tensor,
    n: tl.tensor,
    ignore_index: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    # Scored tokens fill the slots from the front and ignored ones from the back, so the count is
    # not needed in advance. A single program is enough: a token is 8 bytes here.
    count = tl.zeros((), tl.int32)
    lowest = tl.zeros((BLOCK,), tl.int64)
    highest = tl.zeros((BLOCK,), tl.int64)
    checksum = tl.zeros((BLOCK,), tl.int64)
    for first in range(0, n, BLOCK):
        position = first + tl.arange(0, BLOCK)
        inside = position < n
        label = tl.load(target_ptr + position, inside, 0)
        scored = inside & (label != ignore_index)
        so_far = count + tl.cumsum(scored.to(tl.int32), 0)
        slot = tl.where(scored, so_far - 1, n - 1 - (position - so_far))
        tl.store(positions_ptr + slot, position, inside)
        tl.store(labels_ptr + slot, tl.where(scored, tl.maximum(label, 0), -1), inside)

        count = tl.max(so_far, 0)
        lowest = tl.minimum(lowest, tl.where(scored, label, 0))
        highest = tl.maximum(highest, tl.where(scored, label, 0))
        mixed = (label * _MIX_A + position) * _MIX_B
        checksum += tl.where(inside, (mixed ^ (mixed >> 32)) * _MIX_A, 0)
    tl.store(at_least_one_ptr, tl.maximum(count, 1).to(tl.float32))
    tl.store(summary_ptr, count)
    tl.store(summary_ptr + 1, tl.min(lowest, 0))
    tl.store(summary_ptr + 2, tl.max(highest, 0))
    tl.store(summary_ptr + 3, tl.sum(checksum, 0))


def sort(target: Tensor, ignore_index: int, summary: Tensor) -> Tokens:
    positions, labels = target.new_empty(target.shape), target.new_empty(target.shape)
    at_least_one = target.new_empty((), dtype=torch.float32)  # as a plain mean will want it
    launch(
        _compact_tokens_kernel,
        1,
        target,
        positions,
        labels,
        summary,
        at_least_one,
        target.shape[0],
        ignore_index,
        BLOCK=2048,
        num_warps=16,
    )
    return Tokens(positions, labels, summary, at_least_one=at_least_one)
