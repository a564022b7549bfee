"""One call as values, its tensors and its settings, once they are checked and resolved.

Their fields are the arguments of each operator, and what the ranks must agree on. Both follow
from these definitions, so a new option needs only a new field.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from vp_xent.version import __version__

STATS = "per-token statistics"  # in the place of a reduction


class Operands(NamedTuple):
    """A head's own tensors."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None


class Targets(NamedTuple):
    """What belongs to a token is shaped like `target`: shifted, and in the order of the ranks."""

    target: Tensor
    temperatures: Tensor | None
    token_weight: Tensor | None
    class_weight: Tensor | None
    normalizer: Tensor | None
    candidates: Tensor | None


class LossConfig(NamedTuple):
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
    host_sync: bool
    backend: str  # from `kernels.choose`
    dtype: torch.dtype  # of the logits, or of the products' operands after autocast
    compiled: bool  # whether torch.compile traced the call
    bounds: list[int]  # rank r holds rows bounds[r]:bounds[r + 1], padding included
    vocab_size: int
    # These three are each process's own.
    requires_triton: bool  # so the torch backend may not stand in for it
    rank: int  # the outputs' shapes depend on it, and ranks share torch.compile's caches
    group: str  # a name from `collectives.name_of`
    # Of existing logits only:
    logits_requires_grad: bool = False
    inplace_backward: bool = False
    # Of a head only:
    hidden_mode: str = "partial"  # also on one device, where there is nothing to sum
    memory_budget: int | None = None
    hidden_requires_grad: bool = False
    weight_requires_grad: bool = False
    bias_requires_grad: bool = False
    buffered: bool = False  # the weight's gradient goes into a `weight_grad_buffer`
    module_weight: bool = False  # the weight is a sharded module's, so no two ranks' rows are equal
    dynamic: bool = False  # its plan must serve other numbers of tokens too
    # Another release may plan otherwise, so neither a rank nor a compiler's cache may hold one.
    release: str = __version__

    @property
    def detailed(self) -> bool:
        """Whether the result takes more from the logits than each token's cross-entropy."""
        return self.reduction == STATS or self.label_smoothing > 0 or self.z_loss > 0

    @property
    def returns_weight(self) -> bool:
        """Whether autograd gets a gradient for the weight."""
        return self.weight_requires_grad and not self.buffered


class SoftmaxConfig(NamedTuple):
    """From `host_sync` on, as in `LossConfig`."""

    function: str
    dim: int  # not negative
    logits_requires_grad: bool
    host_sync: bool
    backend: str
    bounds: list[int]
    vocab_size: int
    requires_triton: bool
    rank: int
    group: str

    @property
    def log(self) -> bool:
        return self.function == "log_softmax"


class ModuleConfig(NamedTuple):
    """A lookup in the embedding, or the head's call for all logits. The fields are as in `LossConfig`."""

    function: str
    vocab_size: int
    hidden_size: int
    dtype: torch.dtype
    host_sync: bool
    group: str
    weight_requires_grad: bool
    # Of the head only:
    hidden_requires_grad: bool = False
    bias_requires_grad: bool = False
    biased: bool = False
    logit_scale: float = 1.0
    softcap: float | None = None
    temperature: float = 1.0


class ClipConfig(NamedTuple):
    function: str
    max_norm: float
    replicated: int  # how many of the parameters
    host_sync: bool
    group: str
