"""Define the values that describe a call, and the size arithmetic that all layers share.

A config's fields become the arguments of a custom operator, and the ranks must agree on them. So a
new field reaches the operators and the rank check without further code.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from vp_xent.version import __version__

# The kernels count tokens and classes in 32 bits, and may step one tile past the last. Their
# offsets have 64 bits, so only memory limits the product of two sizes.
MAX_TOKENS = MAX_CLASSES = 2**30
MAX_HIDDEN_SIZE = 2**20
MAX_RANKS = 2**12

ROW_ALIGNMENT = 64  # in elements; rows that start on a cache line suit both TMA and cuBLAS
SCALE_BLOCK = 256  # the columns of a row that share one scale in the block-scaled accumulator
FP16_SHIFT = 14  # float16 values are multiplied by 2**14, which puts 1 near the top of their range
SWEEP_COPIES = 16  # In distillation, the torch backend holds at most this many copies of a row.

MAX_TOP_K = 1024

# These are the `reduction` of `linear_token_stats` and of `linear_token_loss`.
STATS, TOKEN_LOSS = "per-token statistics", "a function of each token"
DIFFERENTIABLE_STATS = "logprob", "lse", "entropy", "candidate_logprobs"


class TokenStats(NamedTuple):
    """Holds per-token statistics, or None where one was not asked for.

    An ignored token has 0 or False in each field, and -1 for its `top_ids`. Only the first four
    fields are differentiable.
    """

    logprob: Tensor
    """The log-probability of each token's label, shaped like `target`."""
    lse: Tensor
    """The log of the sum of exp(logits), shaped like `target`."""
    entropy: Tensor | None
    """The entropy in nats, shaped like `target`."""
    candidate_logprobs: Tensor | None
    """The candidates' log-probabilities, shaped like `candidates`; -inf for an id of -1."""
    top_ids: Tensor | None
    """The likeliest classes, best first: `[..., top_k]`, int64. Ties go to the lower id."""
    top_logprobs: Tensor | None
    """Their log-probabilities. For a gradient, pass the ids as `candidates`."""
    is_top1: Tensor | None = None
    """Whether the label's logit is strictly above every other: bool, shaped like `target`."""
    mean_logit: Tensor | None = None
    """The mean of the logits, shaped like `target`."""
    log_sum_sq_prob: Tensor | None = None
    """The log of the sum of the squared probabilities, shaped like `target`."""


class Teacher(NamedTuple):
    """Describes the head that `linear_distillation_loss` learns from. It gets no gradient."""

    hidden: Tensor
    """Its hidden states for the student's tokens, `[..., H']`. H' and the dtype may differ."""
    weight: Tensor
    """`[local rows, H']`: the same classes as the student's weight has on this rank."""
    bias: Tensor | None = None
    logit_scale: float = 1.0
    softcap: float | None = None
    temperature: float | None = None
    """None stands for the student's."""


class DistillationLoss(NamedTuple):
    """Holds the loss, and values for logging: shaped like `target`, and 0 at an ignored token."""

    loss: Tensor
    """The only field with a gradient."""
    divergence: Tensor
    cross_entropy: Tensor | None
    """Against `target`, at temperature 1; None where `hard_weight` is 0."""
    entropy: Tensor | None
    """Of the student's softmax, in nats; None unless it was asked for."""


class Operands(NamedTuple):
    """Holds the differentiable inputs of a head."""

    hidden: Tensor  # [..., H]
    weight: Tensor  # [V, H]: this rank's rows
    bias: Tensor | None  # [V]


class Targets(NamedTuple):
    """Holds the tensors that get no gradient. Those of the tokens are in rank order.

    `shift` has already moved `target` and `token_weight`.
    """

    target: Tensor  # [...], int64
    temperatures: Tensor | None = None  # [...]
    token_weight: Tensor | None = None  # [...]
    class_weight: Tensor | None = None  # [whole vocabulary]
    normalizer: Tensor | None = None  # 0-d
    candidates: Tensor | None = None  # [..., K], int64
    teacher_hidden: Tensor | None = None  # These three are like the student's `Operands`.
    teacher_weight: Tensor | None = None
    teacher_bias: Tensor | None = None


class LossConfig(NamedTuple):
    """Holds the checked settings of a loss or of the statistics. Most are public options."""

    function: str
    reduction: str
    ignore_index: int
    shift: bool
    sequence_dim: int
    label_smoothing: float
    z_loss: float
    logit_scale: float
    softcap: float | None
    temperature: float  # 1 where each token has its own
    entropy: bool
    top_k: int
    is_top1: bool
    mean_logit: bool
    log_sum_sq_prob: bool
    host_sync: bool
    backend: str  # from `selection.choose_backend`
    dtype: torch.dtype  # of the logits, or of the GEMMs' operands after autocast
    compiled: bool  # whether torch.compile traced the call
    bounds: tuple[int, ...]  # Rank r holds rows bounds[r]:bounds[r + 1], padding included.
    vocab_size: int
    # These three may differ by rank.
    requires_triton: bool  # The torch backend may not stand in for Triton.
    rank: int  # The outputs' shapes depend on it, and ranks share torch.compile's caches.
    group: str  # a name from `collectives.name_of`
    # These apply to existing logits only.
    logits_requires_grad: bool = False
    inplace_backward: bool = False
    # These apply to a head only.
    hidden_mode: str = "partial"  # also on one device, where there is nothing to sum
    memory_budget: int | None = None
    hidden_requires_grad: bool = False
    weight_requires_grad: bool = False
    bias_requires_grad: bool = False
    has_grad_buffer: bool = False  # dW goes into a `weight_grad_buffer`.
    module_weight: bool = False  # A sharded module owns the weight, so the ranks' rows must differ.
    dynamic: bool = False  # The plan must serve other numbers of tokens too.
    # These apply to `linear_token_loss` only, and may differ by rank.
    token_function: int = 0  # This is a key for `core.token_function.find`.
    entropy_requires_grad: bool = False
    # These apply to `linear_distillation_loss` only.
    beta: float = 0.0
    hard_weight: float = 0.0
    teacher_dtype: torch.dtype = torch.float32
    teacher_logit_scale: float = 1.0
    teacher_softcap: float | None = None
    teacher_temperature: float = 1.0
    # Another release may plan differently, so neither a rank nor a compiler's cache may hold one.
    release: str = __version__

    @property
    def returns_stats(self) -> bool:
        return self.reduction in (STATS, TOKEN_LOSS)

    @property
    def has_extra_stats(self) -> bool:
        """Say whether the result needs more of the logits than each token's cross-entropy."""
        return self.returns_stats or self.label_smoothing > 0 or self.z_loss > 0

    @property
    def requires_grad(self) -> bool:
        return self.hidden_requires_grad or self.weight_requires_grad or self.bias_requires_grad

    def for_caches(self) -> "LossConfig":
        """Drop `token_function`, which is new in each call and changes no plan or signature."""
        return self._replace(token_function=0) if self.token_function else self


class Shapes(NamedTuple):
    """Holds what the planner and the rank check need to know of a call's tensors."""

    target: tuple[int, ...]
    hidden: tuple[int, ...] | None  # None for existing logits, as are the dtypes
    hidden_dtype: torch.dtype | None
    weight_dtype: torch.dtype | None
    bias_dtype: torch.dtype | None
    given: tuple[str, ...]  # the fields of `Targets` that are not None
    num_candidates: int
    on_cpu: bool
    teacher_hidden_size: int = 0
    teacher_weight_dtype: torch.dtype | None = None

    @classmethod
    def of(cls, targets: Targets, operands: Operands | None = None) -> "Shapes":
        given = [
            name for name, each in zip(targets._fields, targets, strict=True) if each is not None
        ]
        teacher = targets.teacher_weight
        return cls(
            target=tuple(targets.target.shape),
            hidden=None if operands is None else tuple(operands.hidden.shape),
            hidden_dtype=None if operands is None else operands.hidden.dtype,
            weight_dtype=None if operands is None else operands.weight.dtype,
            bias_dtype=None if operands is None or operands.bias is None else operands.bias.dtype,
            given=tuple(given),
            num_candidates=0 if targets.candidates is None else int(targets.candidates.shape[-1]),
            on_cpu=targets.target.is_cpu,
            teacher_hidden_size=0 if teacher is None else int(teacher.shape[1]),
            teacher_weight_dtype=None if teacher is None else teacher.dtype,
        )


def acc_dtype_of(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype in which values of `dtype` are accumulated."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def ceil_div(size: int, step: int) -> int:
    return (size + step - 1) // step


def round_up(size: int, step: int) -> int:
    return (size + step - 1) // step * step


def spans(start: int, stop: int, step: int) -> list[slice]:
    """Cut `start:stop` into pieces of `step`, of which only the last may be shorter."""
    step = max(step, 1)
    return [slice(first, min(first + step, stop)) for first in range(start, stop, step)]
