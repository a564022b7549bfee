"""Compute a language model's head and cross-entropy as one fused, vocabulary-parallel operation.

Only `__version__` and the names in `__all__` are public.
"""

from vp_xent import reference
from vp_xent.clip_grad import clip_grad_norm_
from vp_xent.config import DistillationLoss, Teacher, TokenStats
from vp_xent.distributed.shard import VocabShard
from vp_xent.functional import (
    linear_cross_entropy,
    linear_distillation_loss,
    linear_token_loss,
    linear_token_stats,
)
from vp_xent.logits import cross_entropy, log_softmax, softmax
from vp_xent.modules import VocabParallelEmbedding, VocabParallelHead
from vp_xent.version import __version__ as __version__

__all__ = [
    "DistillationLoss",
    "Teacher",
    "TokenStats",
    "VocabParallelEmbedding",
    "VocabParallelHead",
    "VocabShard",
    "clip_grad_norm_",
    "cross_entropy",
    "linear_cross_entropy",
    "linear_distillation_loss",
    "linear_token_loss",
    "linear_token_stats",
    "log_softmax",
    "reference",
    "softmax",
]
