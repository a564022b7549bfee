"""The exact top k, merged from the lists of tiles, then of blocks, and then of ranks.

Lists always come in the order of their classes, so a stable sort gives ties to the lower id.
"""

import torch
from torch import Tensor

from vp_xent.config import spans
from vp_xent.core.batch import Batch
from vp_xent.kernels.api import TopK

_SORT_BYTES = 64  # for each value that is sorted: itself, its id, its place, and the sort's copies


def empty_list(batch: Batch, n: int) -> TopK:
    shape = 1, n, batch.epilogue.top_k
    return TopK(
        batch.empty(*shape).fill_(-torch.inf), batch.empty(*shape, dtype=torch.int32).zero_()
    )


def extend(so_far: TopK, later: TopK, scratch: int) -> TopK:
    """Merge one list with the lists of later classes."""
    later = merge(later, scratch)
    return merge(
        TopK(torch.cat([so_far.logits, later.logits]), torch.cat([so_far.ids, later.ids])), scratch
    )


def merge(lists: TopK, scratch: int) -> TopK:
    """Merge many lists, [lists, n, k], into one, [1, n, k]."""
    count, n, k = lists.logits.shape
    merged = TopK(lists.logits.new_empty(1, n, k), lists.ids.new_empty(1, n, k))
    for strip in spans(0, n, scratch // (_SORT_BYTES * (count + min(count, k) * k))):
        logits, ids = lists.logits[:, strip].transpose(0, 1), lists.ids[:, strip].transpose(0, 1)
        if count > k:  # Only the k lists with the best heads can have a part in the top k.
            chosen = _best(logits[..., 0], k).sort().values[..., None].expand(-1, -1, k)
            logits, ids = logits.gather(1, chosen), ids.gather(1, chosen)
        order = _best(logits.flatten(1), k)
        merged.logits[0, strip] = logits.flatten(1).gather(1, order)
        merged.ids[0, strip] = ids.flatten(1).gather(1, order)
    return merged


def as_floats(top_k: TopK, n: int) -> Tensor:
    """Return the first `n` tokens of one list as [n, 2 * k] floats. The ids travel as bits."""
    logits, ids = top_k.logits[0, :n], top_k.ids[0, :n]
    return torch.cat([logits, ids.to(_int_dtype_like(logits)).view(logits.dtype)], 1)


def from_floats(message: Tensor) -> TopK:
    logits, ids = message.chunk(2, -1)
    return TopK(logits, ids.view(_int_dtype_like(ids)))


def true_logits(top_k: TopK) -> Tensor:
    """Return the logits with -inf restored, for which the lowest finite number stood."""
    return top_k.logits.masked_fill(top_k.logits == torch.finfo(top_k.logits.dtype).min, -torch.inf)


def _best(values: Tensor, count: int) -> Tensor:
    return values.argsort(dim=1, descending=True, stable=True)[:, :count]


def _int_dtype_like(values: Tensor) -> torch.dtype:
    return torch.int64 if values.dtype == torch.float64 else torch.int32
