"""What becomes of a tile of the first product while it is in registers, on every card."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from vp_xent.kernels.triton.algebra import activate, final, sloped
from vp_xent.kernels.triton.common import (
    INF,
    LOG2E,
    LOWEST,
    MIN_LOGPROB,
    RESCALE_THRESHOLD,
    load_or,
    narrow,
)


class EpilogueArgs(NamedTuple):
    """One argument of the kernel: tensors on the host, and pointers on the device."""

    scored: Any
    labels: Any
    gain: Any
    bias: Any
    class_weight: Any
    softcap_scale: Any
    KIND: Any  # of the moment
    STORED: Any  # the type of what goes into E
    FP16_SHIFT: Any
    # To exponentiate:
    reference: Any = None
    offsets: Any = None
    sums: Any = None
    moments: Any = None
    top_k: Any = None
    top_logits: Any = None
    top_ids: Any = None
    # To recompute:
    scales: Any = None
    mix: Any = None


@triton.jit
def live_slots(task: EpilogueArgs, first_slot: tl.tensor, n: tl.tensor) -> tl.tensor:
    """How many of the `n` slots hold a scored token. The host does not know yet."""
    return tl.minimum(tl.maximum(tl.load(task.scored) - first_slot, 0), n).to(tl.int32)


@triton.jit
def of_slots(task: EpilogueArgs, slots: tl.tensor, n: tl.tensor) -> tuple[tl.tensor, ...]:
    """What `finish` needs of each slot. Read before the product, it is there in time."""
    inside = slots < n
    label = tl.load(task.labels + slots, inside, -1).to(tl.int32)
    gain = load_or(task.gain, slots, inside, 1.0)
    return slots, label, gain, load_or(task.reference, slots, inside, LOWEST)


@triton.jit
def finish(
    u: tl.tensor,
    task: EpilogueArgs,
    rows: tl.tuple,
    columns: tl.tensor,
    j: tl.tensor,
    start: tl.tensor,
    n: tl.tensor,
    V: tl.tensor,
    store: tl.constexpr,
    place: tl.tuple,
    MAY_BRANCH: tl.constexpr,
) -> None:
    """Do the task on the products `u` of column tile `j`, and call `store(values, *place)`."""
    slots, label, gain, reference = rows
    first, inside, gain = j * u.shape[1], slots < n, gain[:, None]
    if task.bias is not None:
        u += tl.load(task.bias + first + columns, columns < V - first, 0.0)[None, :]
    class_weight = load_or(task.class_weight, first + columns, columns < V - first, 1.0)[None, :]
    z = activate(u, gain, task.softcap_scale)

    if task.scales is not None:
        wide = slots.to(tl.int64)[:, None]
        values = final(z, class_weight, task.scales, task.mix, wide, wide < n, task.KIND)
        store(narrow(sloped(values, z, gain, task.softcap_scale), task.STORED), *place)
    else:
        # On tensor cores a thread's columns differ from its neighbours' in bits 1 and 2 alone.
        # With those on the other side, each comparison is of one register with a constant.
        common, own = columns[None, :] & ~6, columns[None, :] & 6
        other, real = common != (label - start - first)[:, None] - own, common < V - first - own
        at = j.to(tl.int64) * n + slots
        if task.KIND == "weighted":
            tl.store(task.moments + at, tl.sum(tl.where(real, z * class_weight, 0.0), 1), inside)
        if task.top_ids is not None:  # set aside: registers cannot hold the tile twice
            picked = tl.sum(tl.where(other, 0.0, z), 1)[:, None]
        if not MAY_BRANCH:
            z = tl.where(real, z, -INF)
        elif V - first < u.shape[1]:
            z = tl.where(common < V - first - own, z, -INF)
        z = tl.where(other, z, -INF)

        top = tl.max(z, 1)
        offset = tl.where(top - reference > RESCALE_THRESHOLD, top, reference)
        drop = z - offset[:, None]
        powers = tl.exp2(drop * LOG2E + task.FP16_SHIFT)
        if task.KIND == "":
            values = narrow(sloped(powers, z, gain, task.softcap_scale), task.STORED)
        else:
            values = narrow(drop, task.STORED)
        total = tl.sum(powers, 1) * 0.5**task.FP16_SHIFT
        if task.KIND == "entropy":
            moment = tl.sum(powers * tl.maximum(drop, MIN_LOGPROB), 1) * 0.5**task.FP16_SHIFT
            tl.store(task.moments + at, moment, inside)
        store(values, *place)
        tl.store(task.offsets + at, offset, inside)
        tl.store(task.sums + at, total, inside)

        if task.top_ids is not None:
            z = tl.where(other, z, picked)
            z = tl.where(real, tl.where(z == z, tl.maximum(z, LOWEST), INF), -INF)
            at = j.to(tl.int64) * task.top_k * n + slots
            for _ in range(task.top_k):  # the tile's list of `TopK`
                best = tl.max(z, 1)
                column = tl.min(tl.where(z == best[:, None], columns[None, :], z.shape[1]), 1)
                tl.store(task.top_logits + at, best, inside)
                tl.store(task.top_ids + at, start + first + column, inside)
                z = tl.where(common == column[:, None] - own, -INF, z)
                at += n
