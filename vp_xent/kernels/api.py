"""What a backend does, and the algebra that all backends share.

Take one token with logits z and target t, and let `sum_exp` be the sum of exp(z[v]) over v != t.

    loss = softplus(log(sum_exp) - z[t])     This is exact however confident the token is.
    miss = 1 - softmax(z)[t]

The gradient of the loss is `miss * exp(z[v]) / sum_exp` at v != t, and `-miss` at t. So for *any*
offset, that gradient is `row_scale * dlogits`, where

    dlogits[v] = exp(z[v] - offset)          for v != t: these are the `exp_logits`
    dlogits[t] = -(the sum of the others, over all ranks)
    row_scale  = miss / -dlogits[t]

The forward GEMM can therefore store `exp_logits` before any sum is known. One more store for each
row turns them into `dlogits`, and dgrad and wgrad are plain GEMMs on that matrix. Throughout the
code, `dlogits` are the gradient of the logits only after multiplying by `row_scale`.

The offset need only keep the exponentials in range. bfloat16 and float32 reach 2**127, so a cheap
`max_estimate` will do: the largest of a few of the row's logits. A tile whose maximum is more than
`RESCALE_THRESHOLD` above it uses that maximum instead, and `fix_dlogits` later brings such a row to
one offset. float16 has no range to spare. There each tile uses its own maximum, and each row is
rescaled to a sum of 2**FP16_SHIFT.

Sums travel as pairs (row_max, sum_exp), which stand for `sum_exp * exp(row_max)`. No rounding error
then grows with the size of the logits. Like the sum, the maximum leaves out the target.

In shapes, N is a call's tokens, n a chunk's, H the hidden size, and V this rank's classes or a
block of them. `acc_dtype` is float32, or float64 for float64 operands.
"""

import itertools
import math
from typing import NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from vp_xent.config import acc_dtype_of

LOG2E = math.log2(math.e)
RESCALE_THRESHOLD = 50 / LOG2E  # 50 bits
NUM_SAMPLED = 64  # the classes from which `max_estimate` is taken
MIN_LOGPROB = -1e4  # stands in for any lower log-probability, so that p * log(p) is 0 at p = 0

# The columns of `partial_stats`, which a rank sends to the others. The plain loss has only three.
# With `Epilogue.extra`, the other sums of `TileStats` follow, and then the K candidates' logits.
# The logit of the target or a candidate is 0 on a rank that does not hold its class.
ROW_MAX, SUM_EXP, TARGET_LOGIT, ENTROPY_SUM, LOGIT_SUM, SQUARE_SUM, MAX_LOGIT, CANDIDATES = range(8)
# The columns of `row_stats`, [n, 5]. A row of dlogits is exp(z - OFFSET) * 2**LOG2_SCALE, but for
# TARGET_GRAD at the target. ROW_SCALE is for a `grad_output` of 1.
OFFSET, LOG2_SCALE, TARGET_GRAD, ROW_SCALE, LOSS, NUM_ROW_STATS = range(6)
# The columns of `extra_stats`, which cover all ranks' classes and the target. The log-sum-exp is
# MAX + LOG_SUM; kept apart, these two take no rounding from the size of the logits. From PICKED on
# come the logits of `Tokens.ids`.
LOGPROB, LSE, ENTROPY, LOG_SUM_SQ_PROB, IS_TOP1, TOTAL_LOGIT_SUM, MAX, LOG_SUM, PICKED = range(9)
# The columns of distillation's `pair_stats`, [n, 12]. A sweep returns the first seven: the sums of
# the divergence; of KL(s | m); of s * (z - row_max); of the exponentials at temperature 1 without
# the target, and the target's own logit there; and of the gradient and its magnitude without the
# pivot. Each head's (row_max, sum_exp) follow, and the scale that `dlogits` are divided by.
DIVERGENCE, STUDENT_KL, MEAN_SHIFTED, HARD_SUM, HARD_TARGET, GRAD_SUM, GRAD_ABS_SUM = range(7)
STUDENT_MAX, STUDENT_SUM, TEACHER_MAX, TEACHER_SUM, GRAD_SCALE, NUM_PAIR_STATS = range(7, 13)
NUM_SWEEP_SUMS = STUDENT_MAX
# A row has a pivot if its sum_exp is below PIVOT_SUM. All its other logits are then log(2) or more
# below the maximum, so PIVOT_LOGIT finds the same class however a recomputation rounds.
PIVOT_SUM, PIVOT_LOGIT = 1.5, -0.35

_MaybeTensor = TypeVar("_MaybeTensor", Tensor, Tensor | None)


def cut(values: _MaybeTensor, span: slice) -> _MaybeTensor:
    """Return `values[span]`. Most steps have one chunk and one block, and need no view."""
    if values is None or (span.start == 0 and span.stop >= values.shape[0]):
        return values
    return values[span]


def as_shifted_logits(exp_logits: Tensor) -> Tensor:
    """View that matrix in the dtype of `z - tile_max`, which needs precision more than range."""
    return exp_logits.view(torch.float16) if exp_logits.dtype == torch.bfloat16 else exp_logits


def num_partial_stats(extra: bool, num_candidates: int = 0) -> int:
    return CANDIDATES + num_candidates if extra else TARGET_LOGIT + 1


class Tokens(NamedTuple):
    """Describes n consecutive *compacted rows*: valid tokens come first, and ignored ones last.

    Where sequence mode has several chunks, that order holds within each chunk.
    """

    positions: Tensor  # [n] int64: each row's index in the flattened target
    labels: Tensor  # [n] int64: its global class, or -1 if it is ignored
    # In a loss this is the call's header, on the device. No row from `num_valid[0]` on is valid.
    num_valid: Tensor
    size: int  # n
    first_row: int = 0  # the number of rows before these
    logit_scale: Tensor | None = None  # [n]: see `Epilogue`
    picked_ids: Tensor | None = None  # [n, 1 + K] int64: the label, then the candidates, or -1
    mean_divisor: Tensor | None = None  # 0-d, from `compact_tokens` only: max(num_valid, 1)
    # Sequence mode leaves ignored rows between its chunks. This counts those before these rows.
    skipped: int = 0

    def chunk(self, start: int, stop: int) -> "Tokens":
        if start == 0 and stop >= self.size:
            return self
        span = slice(start, min(stop, self.size))
        return Tokens(
            positions=self.positions[span],
            labels=self.labels[span],
            num_valid=self.num_valid,
            size=span.stop - start,
            first_row=self.first_row + start,
            logit_scale=cut(self.logit_scale, span),
            picked_ids=cut(self.picked_ids, span),
            skipped=self.skipped,
        )

    def valid_part(self, num_valid: int) -> "Tokens":
        """Drop the rows that come after the call's last valid token."""
        return self.chunk(0, max(num_valid - self.first_row + self.skipped, 0))

    @property
    def rows(self) -> slice:
        return slice(self.first_row, self.first_row + self.size)

    @property
    def is_first(self) -> bool:
        """Say whether no valid token comes before these."""
        return self.first_row == self.skipped

    @property
    def ids(self) -> Tensor:
        """Return the classes whose logits are picked out one by one, [n, 1 + K]."""
        return self.labels[:, None] if self.picked_ids is None else self.picked_ids


class Epilogue(NamedTuple):
    """Says how the GEMM's result u = x @ weight.T + bias becomes logits, and what to take of them.

    The logits are `z = logit_scale * u`, or under a softcap `logit_scale * tanh(softcap_scale *
    u)`. The per-row `logit_scale` thus holds the cap and the temperature too. Under a softcap,
    `dlogits` include the slope of the tanh.

    Where the gradient is known not to be proportional to the exponentials, forward stores the
    *shifted logits* `z - tile_max` in their place, and `fix_dlogits` computes it from those.
    """

    softcap_scale: float | None = None
    small_cap: bool = False  # An error of 2e-7 times `logit_scale` is too small to matter.
    stores_shifted: bool = False
    extra: bool = False  # There are `extra_stats`.
    # Each of these fills a field of `TileStats`. All but the last need `extra`.
    entropy_sum: bool = False
    logit_sum: bool = False
    square_sum: bool = False
    max_logit: bool = False
    logits: bool = False


class VocabBlock(NamedTuple):
    """Holds a block of this rank's classes: the right operand of the forward GEMM."""

    weight: Tensor  # [V, H], with any strides
    start: int  # the global id of its first class
    epilogue: Epilogue
    bias: Tensor | None = None  # [V], contiguous, in acc_dtype
    class_weight: Tensor | None = None  # likewise; without it, each class weighs 1
    shares_sms: bool = False  # A collective may run beside its GEMM, and needs SMs.


class TileStats(NamedTuple):
    """Holds what the epilogue finds for each token in each tile of classes, [tiles, n].

    With s = z - tile_max, the sums over exp(s) leave out the target. The other fields include it.
    """

    tile_max: Tensor  # without the target, and at least `max_estimate`
    sum_exp: Tensor  # of exp(s)
    entropy_sum: Tensor | None  # of exp(s) * s
    logit_sum: Tensor | None  # of class_weight * z
    square_sum: Tensor | None  # of exp(s)**2
    max_logit: Tensor | None
    logits: Tensor | None  # [n, tiles, BLOCK_N]; -inf beyond the last class

    @classmethod
    def allocate(
        cls, like: Tensor, tiles: int, n: int, block_n: int, epilogue: Epilogue
    ) -> "TileStats":
        new, dtype = like.new_empty, acc_dtype_of(like.dtype)
        return cls(
            tile_max=new(tiles, n, dtype=dtype),
            sum_exp=new(tiles, n, dtype=dtype),
            entropy_sum=new(tiles, n, dtype=dtype) if epilogue.entropy_sum else None,
            logit_sum=new(tiles, n, dtype=dtype) if epilogue.logit_sum else None,
            square_sum=new(tiles, n, dtype=dtype) if epilogue.square_sum else None,
            max_logit=new(tiles, n, dtype=dtype) if epilogue.max_logit else None,
            logits=new(n, tiles, block_n, dtype=dtype) if epilogue.logits else None,
        )


class StoredLogits(NamedTuple):
    """Says how the forward GEMM has stored a chunk's exponentials."""

    fp16_shift: int
    max_estimate: Tensor | None = None  # [n]
    tile_maxima: Tensor | None = None  # [tiles or more, n or more]; None if it stored none
    exp_logits: Tensor | None = None  # [n, V], if `finalize_lse` is to fix them up at once
    vocab_start: int = 0  # the global id of their first class


class DlogitsCoefs(NamedTuple):
    """Defines each row of `dlogits`. With `row_stats` alone, it is the plain loss's gradient.

    Otherwise `dlogits[v] = exp_logits[v] * (a + b * (z[v] - center)) + c * class_weight[v]`, except
    that the picked `ids`, among which is the target, get their `id_grads`.
    """

    row_stats: Tensor  # [n, NUM_ROW_STATS]
    abc: Tensor | None = None  # [n, 3]; c is 0 unless the epilogue `stores_shifted`
    ids: Tensor | None = None  # [n, 1 + K]: distinct global ids, or -1
    id_grads: Tensor | None = None  # [n, 1 + K]
    # These serve the entropy's gradient, without which b is 0.
    center: Tensor | None = None  # [n]: the largest logit
    needs_logits: Tensor | None = None  # 0-d bool: log(exp_logits) is too coarse to stand for z.

    def chunk(self, span: slice) -> "DlogitsCoefs":
        return DlogitsCoefs(
            cut(self.row_stats, span),
            cut(self.abc, span),
            cut(self.ids, span),
            cut(self.id_grads, span),
            cut(self.center, span),
            self.needs_logits,
        )


class RowGather(NamedTuple):
    """Describes `out = source[rows].to(out.dtype) * row_scale[:, None]`, 0 in ignored rows."""

    source: Tensor  # [any, H], with any strides
    rows: Tensor  # [n]
    labels: Tensor  # [n]
    out: Tensor  # [n, H]
    row_scale: Tensor | None = None  # [n]


class IndexedRows(NamedTuple):
    """Presents a strided tensor as a matrix, without a copy: row i is `matrix[rows[i]]`."""

    matrix: Tensor
    rows: Tensor

    @classmethod
    def of(cls, tensor: Tensor, positions: Tensor) -> "IndexedRows":
        """Index the tokens at the flat `positions` of `tensor`, [..., width].

        Where the tokens' dimensions do not merge, as after a transpose or a slice, the matrix has a
        row at every address where a token could start, and the index picks the real ones.
        """
        if tensor.dim() == 2:
            return cls(tensor, positions)
        *shape, width = tensor.shape
        dims = [(n, s) for n, s in zip(shape, tensor.stride(), strict=False) if n > 1]
        merges = all(outer == n * inner for (_, outer), (n, inner) in itertools.pairwise(dims))
        if merges or not tensor.numel():
            return cls(tensor.view(math.prod(shape), width), positions)
        unit = math.gcd(*(stride for _, stride in dims))
        row_of = torch.zeros((), dtype=torch.int64, device=tensor.device)
        for n, stride in dims:
            row_of = row_of[..., None] + torch.arange(n, device=row_of.device) * (stride // unit)
        height = 1 + sum((n - 1) * (stride // unit) for n, stride in dims)
        matrix = tensor.as_strided((height, width), (unit, tensor.stride(-1)))
        return cls(matrix, row_of.flatten()[positions])


class Logits(NamedTuple):
    """Holds this rank's part of logits that already exist, in the place of a GEMM's result."""

    values: IndexedRows
    width: int  # the real classes. Further columns are padding, and are never used.
    start: int = 0  # the global id of the first class
    epilogue: Epilogue = Epilogue()
    class_weight: Tensor | None = None  # [width], contiguous, in acc_dtype


class LogitPair(NamedTuple):
    """Holds a student's and a teacher's logits for a block of classes, and how to compare them."""

    student: Tensor  # [n, width or more], from `TileStats.logits`
    teacher: Tensor
    width: int
    start: int  # the global id of the first class
    epilogue: Epilogue  # the student's
    beta: float
    hard_weight: float
    temperature: float  # the student's, by which its logits have been divided


class Sweep(NamedTuple):
    """Says what one pass over a `LogitPair` computes."""

    values: bool = False  # the sums up to HARD_TARGET
    grads: bool = False  # GRAD_SUM, and also GRAD_ABS_SUM where there are no `dlogits` to write
    dlogits: Tensor | None = None  # [n, width or less], for `grads`. `fix_dlogits` must follow.
    pivots: Tensor | None = None  # [n, 1] int64, all -1: gets the global id of each row's pivot


class Backend(Protocol):
    """Lists all that a backend does, in the order of a step.

    No method waits for the device, and each gives the same bits every time. `x` is [n, H], and
    `exp_logits` and `dlogits` are [n, V], with rows padded to `ROW_ALIGNMENT`. An ignored row's
    intermediate values may be anything, even NaN, but its results are exact zeros.
    """

    name: str
    skips_ignored_rows: bool
    """Whether `forward_gemm` reads `num_valid` itself, and so need not wait for the host."""

    def compact_tokens(self, target: Tensor, ignore_index: int, header: Tensor) -> Tokens:
        """Order the flat int64 `target` with its valid tokens first, keeping their order.

        Write `checksums.summarize_ids` to the start of `header`. A bad label counts as valid.
        """

    def prologue(
        self, gather: RowGather, block: VocabBlock, tokens: Tokens, max_estimate: Tensor | None
    ) -> Tensor:
        """Gather `x`, and return `partial_stats` with empty sums and the picked ids' logits.

        Fill `max_estimate`, [n], with about the largest finite logit among the first `NUM_SAMPLED`
        or more classes, leaving out the target. The block's weight has not been cast yet.
        """

    def forward_gemm(
        self,
        x: Tensor,
        block: VocabBlock,
        tokens: Tokens,
        max_estimate: Tensor | None = None,
        exp_logits: Tensor | None = None,
    ) -> TileStats:
        """Compute a block's logits and return each tile's sums. Fill `exp_logits`, if given."""

    def reduce_tiles(self, tiles: TileStats, partial_stats: Tensor) -> None:
        """Add the tiles' sums to those in `partial_stats`."""

    def finalize_lse(
        self,
        all_stats: Tensor,
        tokens: Tokens,
        epilogue: Epilogue,
        row_stats: Tensor,
        extra_stats: Tensor | None = None,
        stored: StoredLogits | None = None,
        tiles: TileStats | None = None,
    ) -> None:
        """Fill `row_stats` from all ranks' `partial_stats`, [ranks, n, 3 or more].

        Fill any `extra_stats` too, [n, 9 + K], except for the candidates' logits.

        A row keeps `max_estimate` as its offset if its sum is within `RESCALE_THRESHOLD` of that.
        Any other row is to be rescaled to a sum of `2**fp16_shift`.

        To save launches, this also does the steps on either side where it can: `reduce_tiles` for
        the `tiles` of a single rank, and the plain loss's `fix_dlogits` for `stored.exp_logits`.
        """

    def fix_dlogits(
        self,
        dlogits: Tensor,
        block: VocabBlock,
        tokens: Tokens,
        coefs: DlogitsCoefs,
        stored: StoredLogits | None = None,
    ) -> None:
        """Write the target's and the candidates' gradients, and zero the ignored rows, in place.

        With `stored`, the matrix holds `exp_logits`, and rows that need it are rescaled first.
        """

    def sum_losses(self, row_stats: Tensor, divisor: Tensor) -> Tensor:
        """Return the sum of the rows' losses over the 0-d `divisor`."""

    def row_scales(self, row_stats: Tensor, grad_output: Tensor, divisor: Tensor) -> Tensor:
        """Return `row_scale`, [n], for the 0-d `grad_output` of `sum_losses`."""

    def recompute_dlogits(
        self, x: Tensor, block: VocabBlock, tokens: Tokens, coefs: DlogitsCoefs, out: Tensor
    ) -> None:
        """Repeat the forward GEMM, and write `dlogits`. `fix_dlogits` must follow.

        If `tokens.num_valid` is 0, this may leave `out` as it is.
        """

    def dgrad(
        self,
        dlogits: Tensor,
        weight: Tensor,
        row_scale: Tensor,
        gather: RowGather | None,
        scratch: int,
        out: Tensor,
        tokens: Tokens | None,
    ) -> None:
        """Do `scale_rows(dlogits @ weight, row_scale, out, tokens)`, and any `gather` for wgrad.

        `dlogits` is [n, V], `weight` [V, H] and `row_scale` [n]. Without `tokens`, `out` is [n, H],
        in acc_dtype.
        """

    def gather_rows(self, gather: RowGather) -> None:
        """Copy hidden states into a GEMM's operand, as `gather` describes."""

    def scale_rows(
        self, source: Tensor, scale: Tensor | None, out: Tensor, tokens: Tokens | None = None
    ) -> None:
        """Set `out[tokens.positions] = source * scale[:, None]`, or row by row without `tokens`.

        Both matrices are contiguous, and may share their bytes. A 2-D `scale` is contiguous, and
        has one number for each `SCALE_BLOCK` columns.
        """

    def wgrad_block_scaled(
        self,
        dlogits: Tensor,
        x: Tensor,
        acc: Tensor,
        scales: Tensor,
        *,
        add: bool,
        shares_sms: bool,
    ) -> None:
        """Write or add `dlogits.T @ x` to the block-scaled accumulator `acc`, [V, H] in float16.

        Each `SCALE_BLOCK` columns of a row are multiples of a power of two in `scales`, chosen so
        that their largest is 2**14 to 2**15. `shares_sms` leaves room for a collective.
        """

    def add_block_scaled(self, acc: Tensor, scales: Tensor, out: Tensor) -> None:
        """Add that accumulator's true sums to the float32 `out`, [V, H], with any strides."""

    def bias_grad(self, dlogits: Tensor, row_scale: Tensor, labels: Tensor, out: Tensor) -> None:
        """Add `row_scale @ dlogits` to `out`, [V], which is contiguous and in acc_dtype."""

    def sweep_logits(self, pair: LogitPair, tokens: Tokens, stats: Tensor, sweep: Sweep) -> Tensor:
        """Return this rank's terms of the first `pair_stats`, [n, 7], given the others in `stats`.

        A gradient needs STUDENT_KL if beta > 0, and the two HARD sums if hard_weight > 0.
        `kernels/divergence.py` has the formulas.
        """

    # These serve logits that already exist. They store no `exp_logits`, and copy nothing.

    def logits_stats(self, logits: Logits, tokens: Tokens) -> Tensor:
        """Return this rank's `partial_stats`, [n, 3 or 7]."""

    def logits_grad(
        self,
        logits: Logits,
        tokens: Tokens,
        coefs: DlogitsCoefs,
        row_scale: Tensor,
        out: IndexedRows,
    ) -> None:
        """Write `row_scale[:, None] * dlogits` to `out`, which may be the logits themselves."""

    def softmax_grad_sum(
        self, logits: Logits, lse: Tensor, log: bool, grad_output: IndexedRows
    ) -> Tensor:
        """Return each row's sum of `grad_output * softmax`, or of `grad_output` if `log`."""

    def softmax(
        self,
        logits: Logits,
        lse: Tensor,
        log: bool,
        out: IndexedRows,
        grad_output: IndexedRows | None = None,
        grad_sum: Tensor | None = None,
    ) -> None:
        """Write the softmax or its `log`; or their gradient, given all ranks' `softmax_grad_sum`.

        `lse` is [n, 2]: row_max and log(sum_exp). Kept apart, they are exact for large logits.
        """

    # `drift` defines these, which notice ranks that have drifted apart.

    def write_sketch(
        self, hidden: IndexedRows | None, count: Tensor, weight: Tensor | None, out: Tensor
    ) -> None:
        """Write projections of a few hidden states and weight rows to `out`, [SKETCH_SIZE]."""

    def write_stamp(self, call_number: Tensor, grad_output: Tensor | None, out: Tensor) -> None:
        """Write the values that are summed along with dX to `out`, [copies, STAMP_SIZE]."""

    def judge_stamp(self, summed: Tensor, ranks: int) -> Tensor:
        """From the ranks' `summed` stamps, return [2]: dX's factor, 1 or NaN, and the fault."""
