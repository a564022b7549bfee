"""What a backend provides, and the algebra that all of them share.

For one token with logits z and label t, write `rest` for the sum of exp(z[v]) over v != t, and

    gap  = log(rest) - z[t]
    loss = softplus(gap)             exact however confident the token is
    miss = sigmoid(gap)              1 - p[t]

The gradient of the loss is miss * exp(z[v]) / rest at v != t, and -miss at t. So a row

    E[v] = exp(z[v] - offset) * 2**lift,     E[t] = -(the sum of the others, over all ranks)

is that gradient up to one `factor` = miss / -E[t], *whatever* the offset and lift are. E can
therefore be stored before any sum is known, and backward is two plain products on it.

The offset need only keep E in range. bfloat16 and float32 reach 2**127, so a cheap `reference`
will do: the largest of a few of the row's logits. A tile that stands more than `RESCALE_THRESHOLD` above it
takes its own maximum instead, and `fix_dlogits` later brings such a row to one offset. float16 has no
range to spare: it goes without a reference, so every tile takes its maximum and every row is
mended, to a sum of 2**14.

Offsets are subtracted from logits before anything else is done to them, and sums travel as
(top, total), meaning total * exp(top). No rounding error then grows with the size of the logits.

The options reach the kernels in three shapes, and under no other name:

    z[v] = gain * tanh(softcap_scale * u[v]),   u = x @ weight.T + bias      `Form`; no squash, no tanh
    a `moment`: one more sum over a row's logits                      `Form`
    E[v] * (a + b * (z[v] - offset)) + c * class_weight[v]            `Rows.mix`

A squash multiplies all of E by the slope of its tanh. A moment's gradient is not proportional to
E, so there forward stores z - offset, with each tile's maximum as its offset, and `fix_dlogits` makes E
from that. Near a maximum, where the gradient is, this is finer than E itself.
"""

import math
from typing import NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from vp_xent.kernels import drift

LOG2E = math.log2(math.e)
RESCALE_THRESHOLD = 50 / LOG2E  # 50 bits
NUM_SAMPLED = 64  # the classes from which a reference is taken
MIN_LOGPROB = -1e4  # stands in for a lower log-probability, so that p * log(p) is 0 at p = 0

# Columns of `partial_stats`, [n, 3 + picks]: what a rank knows of each token, and tells the others.
# Its part of `rest` and of the moment; then the logit of each pick that it holds, else 0.
ROW_MAX, SUM_EXP, AUX_SUM, GATHERED = range(4)
# Columns of `scales`, [n, 5]: how to read, or recompute, each row of E. TARGET_GRAD is E[t].
OFFSET, LOG2_SCALE, TARGET_GRAD, ROW_SCALE, LOSS, NUM_ROW_STATS = range(6)

_Rows = TypeVar("_Rows", Tensor, Tensor | None)


def acc_dtype_of(dtype: torch.dtype) -> torch.dtype:
    """The type in which values of `dtype` are summed."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def shifted_logits_dtype(dtype: torch.dtype) -> torch.dtype:
    """The type in which z - offset is stored, in the place of an E of `dtype`."""
    return torch.float16 if dtype == torch.bfloat16 else dtype


def fp16_shift(dtype: torch.dtype) -> int:
    """The lift that puts 1 near the top of `dtype`'s range; 0 where the range is no concern."""
    return 14 if dtype == torch.float16 else 0


def slack(dtype: torch.dtype) -> float:
    """A bound, with room to spare, on how far two products differ, over the size of their terms.

    A reference is lowered by it. Else, among huge logits, rounding alone could lift it so far above
    the tiles' own that all of E underflows.
    """
    return 2**-8 if dtype == torch.float32 else 2**-14  # float32 may be multiplied as TF32


def cut(values: _Rows, span: slice) -> _Rows:
    """`values[span]`. Most steps have one chunk and one block, and need not pay for a view."""
    if values is None or (span.start == 0 and span.stop >= values.shape[0]):
        return values
    return values[span]


class Tokens(NamedTuple):
    """A run of *slots*. A call's scored tokens fill its first slots; the others are blank."""

    positions: Tensor  # [n] int64: the slot's index in the flattened target
    labels: Tensor  # [n] int64: its global class, or -1 if it is blank
    summary: Tensor  # from `sort`: it starts with the whole call's count of scored tokens
    first: int = 0  # the number of slots before this run
    gain: Tensor | None = None  # [n], positive
    named: Tensor | None = None  # [n, 1 + K] int64: the label, and more classes like it
    at_least_one: Tensor | None = None  # from `sort`, 0-d: that count, or 1 in the place of 0

    @property
    def size(self) -> int:
        return self.labels.shape[0]

    @property
    def slots(self) -> slice:
        return slice(self.first, self.first + self.size)

    @property
    def picks(self) -> Tensor:
        """The classes whose logits are wanted one by one, the label first."""
        return self.labels[:, None] if self.named is None else self.named

    def part(self, start: int, stop: int) -> "Tokens":
        if start == 0 and stop >= self.size:
            return self
        span = slice(start, stop)
        own = self.positions[span], self.labels[span], self.summary, self.first + start
        return Tokens(*own, cut(self.gain, span), cut(self.named, span))


class Form(NamedTuple):
    """How a product becomes logits, and what is wanted of them besides `rest`."""

    softcap_scale: float | None = None
    # "entropy": the sum of exp(z - offset) * (z - offset), without the label.
    # "weighted": the sum of class_weight * z, with it.
    moment: str = ""
    top_k: int = 0


class VocabBlock(NamedTuple):
    """A run of this rank's classes."""

    weight: Tensor  # [columns, H], with any strides
    start: int  # the first one's global id
    form: Form
    bias: Tensor | None  # [columns], wide and contiguous
    class_weight: Tensor | None  # likewise; without it each class weighs 1


class TopK(NamedTuple):
    """Lists of each token's largest logits, [lists, n, top_k]: best first, then by id.

    A logit of -inf stands as the lowest finite number and NaN as inf. -inf fills a short list.
    """

    logits: Tensor
    ids: Tensor  # int32, global


class TileStats(NamedTuple):
    """What each tile of columns gives each token, [tiles, n]."""

    offsets: Tensor
    sums: Tensor  # of exp(z - offset), without the label
    moments: Tensor | None
    leaders: TopK | None

    @classmethod
    def allocate(cls, x: Tensor, count: int, n: int, form: Form) -> "TileStats":
        """Every tensor has its tokens side by side in memory."""
        wide, leaders = acc_dtype_of(x.dtype), None
        if form.top_k:
            lists = (x.new_empty(count, form.top_k, n, dtype=kind) for kind in (wide, torch.int32))
            leaders = TopK(*(each.mT for each in lists))
        offsets, sums = x.new_empty(count, n, dtype=wide), x.new_empty(count, n, dtype=wide)
        return cls(
            offsets, sums, x.new_empty(count, n, dtype=wide) if form.moment else None, leaders
        )


class StoredOffsets(NamedTuple):
    """What `forward_gemm` measured the stored values against."""

    offsets: Tensor  # [tiles or more, n or more]
    reference: Tensor | None


class Rows(NamedTuple):
    """What each row of E is to become. With `scales` alone, the gradient of the loss."""

    scales: Tensor
    mix: Tensor | None = None  # [n, 3]: a, b and c. The last two need a moment.
    # [n, picks]: distinct global ids, or -1, and what to write there. The label is among them.
    overrides: tuple[Tensor, Tensor] | None = None

    def part(self, span: slice) -> "Rows":
        overrides = self.overrides and (self.overrides[0][span], self.overrides[1][span])
        return Rows(cut(self.scales, span), cut(self.mix, span), overrides)


class RowGather(NamedTuple):
    """`out = table[rows].to(out.dtype) * factor[:, None]`, with zeros where a label is -1."""

    table: Tensor
    rows: Tensor
    labels: Tensor
    out: Tensor
    factor: Tensor | None = None


class Backend(Protocol):
    """Block operations. None waits for the device, and each gives the same bits every time.

    `x` is [n, H], and `e` is [n, columns of `classes`]. Their rows are at `sizes.pitch` or wider.
    A blank slot's intermediate values may be anything, NaN too; its results are exact zeros.
    """

    reads_count: bool
    """Whether `forward_gemm` skips blank slots by itself, before the host knows how many."""

    def write_sketch(
        self, hidden: Tensor | None, rows: Tensor, count: Tensor, weight: Tensor | None, out: Tensor
    ) -> None:
        drift.write_sketch(hidden, rows, count, weight, out)

    def write_stamp(self, call_number: Tensor, grad_output: Tensor | None, out: Tensor) -> None:
        drift.write_stamp(call_number, grad_output, out)

    def judge_stamp(self, summed: Tensor, ranks: int) -> Tensor:
        return drift.judge_stamp(summed, ranks)

    def sort(self, target: Tensor, ignore_index: int, summary: Tensor) -> Tokens:
        """Give slots to the flat int64 `target`, keeping the order of the scored tokens.

        `summary` starts with what `marks.summarise` gives. A bad label stays a scored token.
        """

    def gather(self, job: RowGather) -> None:
        """Do that `job`."""

    def begin(
        self, job: RowGather, classes: VocabBlock, tokens: Tokens, reference: Tensor | None
    ) -> Tensor:
        """Gather `x`, with no factor, and return new `partial_stats`: empty sums, and the picks' logits.

        A `reference` is filled with the largest finite logit among the first `NUM_SAMPLED` or more
        classes but the label, or a little less. The weight is yet to be cast.
        """

    def forward_gemm(
        self,
        x: Tensor,
        classes: VocabBlock,
        tokens: Tokens,
        reference: Tensor | None = None,
        e: Tensor | None = None,
    ) -> TileStats:
        """The first product, leaving out the label's column. Fills `e`, if given."""

    def merge(self, tiles: TileStats, form: Form, partial_stats: Tensor) -> None:
        """Add `tiles` to the sums in `partial_stats`."""

    def finalize_lse(
        self,
        partial_stats: Tensor,
        tokens: Tokens,
        form: Form,
        reference: Tensor | None,
        lift: int,
        scales: Tensor,
    ) -> None:
        """From all ranks' shares, [ranks, n, columns or more], fill `scales`.

        A row keeps `reference` as its offset, with no lift, if its `rest` is inside the window.
        Any other row is scaled to a sum of `2**lift`.
        """

    def total(self, scales: Tensor, divisor: Tensor) -> Tensor:
        """The sum of the losses over `divisor`.

        This and `factors` are next to no work. Each stands for three calls of the host's.
        """
        return scales[:, LOSS].sum() / divisor

    def factors(self, scales: Tensor, grad_output: Tensor, divisor: Tensor) -> Tensor:
        """What makes each row of E the gradient of `total`, given its 0-d `grad_output`."""
        return scales[:, ROW_SCALE] * (grad_output / divisor)

    def recompute(
        self, x: Tensor, classes: VocabBlock, tokens: Tokens, rows: Rows, e: Tensor
    ) -> None:
        """The first product again, straight to what the rows are to become."""

    def fix_dlogits(
        self,
        e: Tensor,
        classes: VocabBlock,
        tokens: Tokens,
        rows: Rows,
        stored: StoredOffsets | None = None,
    ) -> None:
        """Finish `e`: write the picks' entries, and zero the blank rows.

        With `stored`, `e` comes from `forward_gemm`, and is first made what the rows are to be.
        """

    def wgrad_block_scaled(
        self, e: Tensor, x: Tensor, sums: Tensor, units: Tensor, *, add: bool, yields: bool
    ) -> None:
        """`sums = e.T @ x`, or `sums += e.T @ x`, for `sums` that are *packed* into float16.

        Each run of `SCALE_BLOCK` columns in a row counts in its own power of two, in `units`, in
        which the run's largest measures 2**14 to 2**15.
        It `yields` multiprocessors to a collective that runs beside it.
        """

    def has_fused_dgrad(self, e: Tensor, weight: Tensor) -> bool:
        """Whether `fused_dgrad` serves these, and is faster than BLAS and two more passes."""
        return False

    def fused_dgrad(
        self,
        e: Tensor,
        weight: Tensor,
        factor: Tensor,
        meanwhile: RowGather | None,
        out: Tensor,
        tokens: Tokens | None,
    ) -> None:
        """`scale(e @ weight, factor, out, tokens)` and `gather(meanwhile)`, as one."""
        raise RuntimeError("this backend lacks the operation")

    def bias_grad(self, e: Tensor, factor: Tensor, labels: Tensor, out: Tensor) -> None:
        """`out += factor @ e`, where `out` and `factor` are wide and contiguous."""

    def scale(
        self, source: Tensor, factor: Tensor | None, out: Tensor, tokens: Tokens | None = None
    ) -> None:
        """`out[tokens.positions] = source * factor[:, None]`, or row for row without `tokens`.

        Both matrices are contiguous, and may share their bytes. A `factor` with two dimensions is
        contiguous, and has one number for each `SCALE_BLOCK` columns.
        """
