"""One chunk of tokens against all of this rank's classes: its losses, and then its gradients."""

from torch import Tensor

from vp_xent import collectives
from vp_xent.agreement import Record
from vp_xent.kernels.interface import FACTOR, PROBED, Tokens, headroom
from vp_xent.kernels.products import aligned_spans, multiply
from vp_xent.schedules.step import Step
from vp_xent.schedules.weight_gradient import WeightGradient


def score(
    step: Step, tokens: Tokens, record: Record, e: Tensor, scales: Tensor, losses: Tensor
) -> Tokens:
    """Write the chunk's losses, its rows of `scales`, and the kept columns of E.

    Sends one all-gather. Returns `tokens` less the blank slots that the host now knows of.
    """
    kernels, lift = step.kernels, headroom(step.call.dtype)
    x = step.x(tokens)
    reference = tiles = None
    if step.kept.stop:
        w = step.w(step.kept)
        if not lift:
            reference = kernels.exponentiate(x, w[:PROBED], tokens, step.start).offsets[0]
        tiles = kernels.exponentiate(x, w, tokens, step.start, reference, e[: len(x)])
        del w
    shares = kernels.begin(x, step.weight[: step.classes], tokens.labels, step.start)
    if tiles is not None:
        kernels.merge(tiles, shares)
    for block in step.blocks:
        kernels.merge(
            kernels.exponentiate(x, step.w(block), tokens, step.start + block.start), shares
        )

    record.wait()  # only now, when the device has the whole first product to get on with
    tokens = tokens.part(0, max(record.live - tokens.first, 0))
    if live := len(tokens.labels):
        shares = collectives.all_gather(shares[:live], step.group)
        reference = None if reference is None else reference[:live]
        kernels.conclude(shares, tokens, reference, lift, scales[:live], losses)
        if tiles is not None:
            kernels.mend(e[:live], tokens.labels, step.start, scales[:live], tiles, reference)
    return tokens


def differentiate(
    step: Step,
    tokens: Tokens,
    e: Tensor,
    scales: Tensor,
    upstream: Tensor,
    grad_weight: WeightGradient | None,
) -> tuple[Tensor | None, Tensor | None]:
    """Add the chunk's term to `grad_weight`, given `upstream` for each slot or for all.

    Returns the slots' hidden gradient as a wide matrix and a factor still owed to its rows, if
    any. Sends one all-reduce, which runs beside the last and largest dW product.
    """
    kernels, live = step.kernels, len(tokens.labels)
    factor = scales[:, FACTOR] * upstream
    dx = step.empty(live, step.hidden_size) if step.call.trains_hidden else None
    scaled_x = None if grad_weight is None else step.x(tokens, grad_weight.lifted(factor))
    if step.blocks:
        x, recomputed = step.x(tokens), step.matrix(live, _width(step.blocks[0]))

    blocks = [*reversed(step.blocks)]
    if step.kept.stop or not blocks:  # an empty shard takes part too, with a block of no columns
        blocks.append(step.kept)
    summed = None
    for columns in blocks:
        w = step.w(columns) if dx is not None or columns is not step.kept else None
        block = e
        if w is not None and columns is not step.kept:
            block = recomputed[:, : len(w)]
            kernels.recompute(x, w, tokens, scales, block)
            kernels.mend(block, tokens.labels, step.start + columns.start, scales)
        if w is not None and dx is not None:
            for span in aligned_spans(0, len(w)):
                add = span.start > 0 or columns is not blocks[0]
                multiply(block[:, span], w[span], dx, step.plan.scratch, add=add)
            if columns is blocks[-1] and step.group is not None:
                kernels.scale(dx, factor, dx)  # before the sum: each rank has a factor of its own
                summed = collectives.start_sum(dx, step.group)
        del w
        if grad_weight is not None and scaled_x is not None:
            grad_weight.add(columns, block, scaled_x, first=tokens.first == 0)

    if summed is None:
        return dx, factor
    summed()
    return dx, None


def _width(columns: slice) -> int:
    width: int = columns.stop - columns.start
    return width
