"""A language model's head and cross-entropy as one fused, vocabulary-parallel operation.

Only the names in `__all__` are public.
"""

from vp_xent import reference
from vp_xent.linear import linear_cross_entropy
from vp_xent.modules import VocabParallelEmbedding, VocabParallelHead
from vp_xent.shard import VocabShard

__all__ = [
    "VocabParallelEmbedding",
    "VocabParallelHead",
    "VocabShard",
    "linear_cross_entropy",
    "reference",
]
