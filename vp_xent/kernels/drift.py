"""The arithmetic that notices ranks which have drifted apart, at no cost of a collective.

Forward puts a *sketch* in its header: random-sign projections of a few hidden states, which must
agree up to rounding, and of a few rows of a module's weight, which must differ.

Backward has no header, so it appends a *stamp* to each sum over the ranks. A sum of x and of x**2
gives the variance of x over the ranks, so the summed stamp tells every rank alike whether all were
in the same call, with the same `grad_output`.

`kernels.triton.drift` has kernels for `write_sketch`, `write_stamp` and `judge_stamp`.
"""

import torch
from torch import Tensor

from vp_xent.config import ceil_div
from vp_xent.kernels.api import IndexedRows
from vp_xent.kernels.checksums import mix

SAMPLED_TOKENS, SAMPLED_ROWS = 32, 8
SKETCH_SIZE = 2 * SAMPLED_TOKENS + SAMPLED_ROWS  # float32: projections, norms, weight projections
# Replicas have drifted if most sampled projections differ by more than this part of their norm.
HIDDEN_TOLERANCE = 0.05

# A stamp is [1, x, x**2, padding], where x has three values: the call's number, and a random
# projection and the 2-norm of `grad_output`.
STAMP_SIZE = 8
GRAD_VALUES = slice(2, 4)  # These are the projection and the 2-norm.
CALL_NUMBERS = 64  # They wrap round early, so that 4096 ranks' squares add up exactly in float32.
GRAD_TOLERANCE = 0.03  # the standard deviation over the ranks, relative to the 2-norm
TINY_VARIANCE = 1e-34  # Below this, the squares are subnormal, and their roundings mean nothing.

# What `judge_stamp` can find, and the error for it.
SOUND, ABORTED, OUT_OF_ORDER, OTHER_SCALE = range(4)
FAULTS = {
    ABORTED: "its collective was aborted, as when a rank has died",
    OUT_OF_ORDER: "the ranks ran the backward of different calls. Run them in one order on all",
    OTHER_SCALE: "the ranks passed different grad_outputs. Weight and scale the loss alike on all: "
    "use ShardedGradScaler, since torch.amp.GradScaler changes its scale on one rank alone",
}


def write_sketch(
    hidden: IndexedRows | None, count: Tensor, weight: Tensor | None, out: Tensor
) -> None:
    """Write the parts of the float32 `out`, [SKETCH_SIZE], for the matrices that are given.

    The valid tokens are the first `count[0]` rows of `hidden`. `weight` is [V, H].
    """
    samples, count = torch.arange(SAMPLED_TOKENS, device=out.device), count[0]
    if hidden is not None:
        x = (
            hidden.matrix[hidden.rows[samples * count // SAMPLED_TOKENS]]
            .float()
            .masked_fill_(count == 0, 0)
        )
        out[SAMPLED_TOKENS : 2 * SAMPLED_TOKENS] = x.square().sum(1).sqrt_()
        out[:SAMPLED_TOKENS] = _project(x, samples)
    if weight is not None:
        sampled = weight[samples[:SAMPLED_ROWS] * len(weight) // SAMPLED_ROWS]
        out[-SAMPLED_ROWS:] = _project(sampled.float(), samples[:1])


def _project(matrix: Tensor, seeds: Tensor) -> Tensor:
    """Sum each row with the pseudo-random signs of its seed."""
    columns = torch.arange(matrix.shape[1], device=matrix.device)
    return torch.where(mix(columns, seeds[:, None]) < 0, -matrix, matrix).sum(1)


def hidden_drift(sketches: Tensor) -> Tensor:
    """Return how far each rank's hidden states are from rank 0's, given [ranks, SKETCH_SIZE].

    That is the median over the sampled tokens, so a few that took another expert do not count.
    A state that is not finite counts as no difference: it shows in the loss by itself.
    """
    projections, norms = sketches[:, : 2 * SAMPLED_TOKENS].chunk(2, 1)
    relative = (projections - projections[0]).abs() / (norms.maximum(norms[0]) + 1e-15)
    return relative.nan_to_num(0, 0).median(1).values


def duplicate_shards(sketches: Tensor) -> Tensor:
    """Return, for each rank but the first, whether it holds the same rows as the rank before it.

    Rows that also equal each other, as in a head of zeros, do not count.
    """
    rows = sketches[:, -SAMPLED_ROWS:]
    return (rows[1:] == rows[:-1]).all(1) & (rows[1:] != rows[1:, :1]).any(1)


def stamp_rows(hidden_size: int) -> int:
    """Return how many more rows of dX a message needs, to end in a stamp."""
    return ceil_div(STAMP_SIZE, hidden_size)


def write_stamp(call_number: Tensor, grad_output: Tensor | None, out: Tensor) -> None:
    """Write this rank's stamp to each row of `out`, [copies, STAMP_SIZE]."""
    grad = out.new_zeros(1) if grad_output is None else grad_output.to(out.dtype).flatten()
    index = torch.arange(len(grad), device=out.device)
    weights = (mix(index, index + 1) >> 40) * 2**-22.25  # uniform, with a variance of 1
    number = (call_number % CALL_NUMBERS).to(out.dtype)
    x = torch.stack([number, (grad * weights).sum(), grad.square().sum().sqrt()])
    out[:, 0], out[:, 1:4], out[:, 4:7] = 1, x, x * x


def judge_stamp(summed: Tensor, ranks: int) -> Tensor:
    """From the sum of the ranks' stamps, return [1, SOUND], or else [NaN, the fault]."""
    sums, squares = summed[1:4].double(), summed[4:7].double()
    variance = squares - sums * sums / ranks
    allowed = GRAD_TOLERANCE**2 * squares[2] + TINY_VARIANCE
    fault = torch.where((variance[1:] > allowed).any(), OTHER_SCALE, SOUND)
    fault = torch.where(variance[0] != 0, OUT_OF_ORDER, fault)
    fault = torch.where(summed[0] != ranks, ABORTED, fault)
    return torch.stack([torch.where(fault == SOUND, 1, torch.nan), fault]).to(summed.dtype)
