"""One chunk of tokens against all of this rank's classes: its scores, and then its gradients."""

from functools import partial
from typing import NamedTuple

from torch import Tensor

from vp_xent.core import topk
from vp_xent.core.accumulators import BlockScaledWgrad, BufferWgrad, Float32Wgrad
from vp_xent.core.forward import TokenResults, pool
from vp_xent.core.head import Step
from vp_xent.distributed.rank_check import Header
from vp_xent.kernels.api import Rows, StoredOffsets, Tokens, cut
from vp_xent.kernels.cublas import gemm_over_classes
from vp_xent.schedules.hidden_gradient import DgradReducer


class Gradients(NamedTuple):
    """Where the chunks' terms go. A frozen input has None."""

    hidden: DgradReducer | None
    weight: Float32Wgrad | BlockScaledWgrad | BufferWgrad | None
    bias: Tensor | None  # wide sums


def score(
    step: Step, tokens: Tokens, record: Header, e: Tensor, scores: TokenResults
) -> tuple[Tokens, StoredOffsets | None]:
    """Fill the chunk's slots of `scores`, and start the kept columns of E, which `finish` ends.

    Sends one all-gather. Returns `tokens` less the blank slots that the host now knows of.
    """
    kernels, job = step.kernels, step.gathering(tokens)
    reference = step.empty(tokens.size) if step.probes and step.kept.stop else None
    everything, tiles, stored = step.classes(slice(0, step.width)), None, None
    partial_stats, x = kernels.begin(job, everything, tokens, reference), job.out
    if step.kept.stop:
        e = cut(e, slice(0, tokens.size))
        tiles = kernels.forward_gemm(x, step.operand(step.kept), tokens, reference, e)
        stored = StoredOffsets(tiles.offsets, reference)
    leaders = topk.nobody(step, tokens.size)
    for block in [step.kept] * (tiles is not None) + step.blocks:
        tiles = tiles or kernels.forward_gemm(x, step.operand(block), tokens)
        kernels.merge(tiles, step.form, partial_stats)
        leaders, tiles = topk.extended(leaders, tiles.leaders, step.scratch), None

    record.wait()  # only now, when the device has the whole first product to get on with
    tokens = tokens.part(0, max(record.live - tokens.first, 0))
    if tokens.size:
        live = slice(0, tokens.size)
        pool(
            step,
            tokens,
            cut(partial_stats, live),
            leaders,
            cut(reference, live),
            scores.part(tokens.slots),
        )
    return tokens, stored


def finish(step: Step, tokens: Tokens, e: Tensor, rows: Rows, stored: StoredOffsets | None) -> None:
    """Make the kept columns of E what `rows` says, in place."""
    if stored is not None and tokens.size:
        step.kernels.fix_dlogits(e, step.classes(step.kept), tokens, rows, stored)


def differentiate(
    step: Step, tokens: Tokens, e: Tensor, rows: Rows, factor: Tensor, out: Gradients
) -> None:
    """Add the chunk's terms to `out`, given the kept columns of E, finished, and its factor.

    The sum of dX over the ranks runs beside the last and largest dW product.
    """
    kernels, dx, scaled_x, lifted = step.kernels, None, None, factor
    if out.weight is not None and out.weight.unit is not None:
        lifted = factor / out.weight.unit
    if out.hidden is not None and _fuses(step, e):
        job = None if out.weight is None else step.gathering(tokens, lifted)
        weight, scaled_x = step.operand(step.kept).weight, job and job.out
        out.hidden.fill(partial(kernels.fused_dgrad, e, weight, factor, job), tokens)
        del weight
    elif out.hidden is not None:
        dx = out.hidden.allocate(tokens)
    if step.blocks:
        x, first = step.x(tokens), step.blocks[0]
        room = out.weight.unwritten() if isinstance(out.weight, Float32Wgrad) else None
        recomputed = step.matrix(tokens.size, first.stop - first.start, room)

    blocks = [*reversed(step.blocks)]
    if step.kept.stop or not blocks:  # an empty shard takes part too, with a block of no columns
        blocks.append(step.kept)
    for columns in blocks:
        block, width = e, columns.stop - columns.start
        classes = step.operand(columns) if dx is not None or columns is not step.kept else None
        if classes is not None and columns is not step.kept:
            block = recomputed[:, :width]
            kernels.recompute(x, classes, tokens, rows, block)
            kernels.fix_dlogits(block, classes, tokens, rows)
        if classes is not None and dx is not None and out.hidden is not None:
            add = columns is not blocks[0]
            gemm_over_classes(block, classes.weight, dx, step.scratch, add=add)
            if columns is blocks[-1]:
                out.hidden.send(dx, factor, tokens)
        del classes
        if out.weight is not None:
            scaled_x = step.x(tokens, lifted) if scaled_x is None else scaled_x
            out.weight.add(columns, block, scaled_x, first=tokens.first == 0)
        if out.bias is not None and width:
            kernels.bias_grad(block, factor, tokens.labels, out.bias[columns])


def _fuses(step: Step, e: Tensor) -> bool:
    """Whether one kernel gives the chunk's dX, and the operand of its dW."""
    return not step.blocks and step.kernels.has_fused_dgrad(e, step.weight)
