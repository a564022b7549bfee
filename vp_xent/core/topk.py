"""The exact top k, merged from the lists of tiles, then of blocks, then of ranks.

Lists always come in the order of their classes, so a stable sort gives ties to the lower id.
"""

import torch
from torch import Tensor

from vp_xent.core.head import Step
from vp_xent.kernels.api import TopK
from vp_xent.sizes import spans

_SORT_BYTES = 64  # for each value sorted: itself, its id, its place, and the sort's own copies


def nobody(step: Step, tokens: int) -> TopK | None:
    """One empty list, if the call wants any."""
    if not step.form.top_k:
        return None
    shape = 1, tokens, step.form.top_k
    return TopK(step.empty(*shape).fill_(-torch.inf), step.empty(*shape, dtype=torch.int32).zero_())


def extended(so_far: TopK | None, more: TopK | None, scratch: int) -> TopK | None:
    if so_far is None or more is None:
        return None
    return best(TopK(*map(torch.cat, zip(so_far, best(more, scratch), strict=True))), scratch)


def best(leaders: TopK, scratch: int) -> TopK:
    """One list from many."""
    lists, n, top_k = leaders.logits.shape
    merged = TopK(*(each.new_empty(1, n, top_k) for each in leaders))
    for strip in spans(0, n, scratch // (_SORT_BYTES * (lists + min(lists, top_k) * top_k))):
        logits, ids = (each[:, strip].transpose(0, 1) for each in leaders)
        if lists > top_k:  # only the k lists with the best heads can have a part in the top k
            chosen = _first(logits[..., 0], top_k).sort().values[..., None].expand(-1, -1, top_k)
            logits, ids = logits.gather(1, chosen), ids.gather(1, chosen)
        logits, ids = logits.flatten(1), ids.flatten(1)
        order = _first(logits, top_k)
        merged.logits[0, strip], merged.ids[0, strip] = (
            logits.gather(1, order),
            ids.gather(1, order),
        )
    return merged


def packed(leaders: TopK, tokens: int) -> Tensor:
    """The first `tokens` of one list as [tokens, 2 * k] floats. The ids travel as bits."""
    logits, ids = leaders.logits[0, :tokens], leaders.ids[0, :tokens]
    return torch.cat([logits, ids.to(_bits_of(logits)).view(logits.dtype)], 1)


def unpacked(lists: Tensor) -> TopK:
    logits, ids = lists.chunk(2, -1)
    return TopK(logits, ids.view(_bits_of(ids)))


def logits_of(leaders: TopK) -> Tensor:
    """With -inf for what stood in for it."""
    lowest = torch.finfo(leaders.logits.dtype).min
    return leaders.logits.masked_fill(leaders.logits == lowest, -torch.inf)


def _first(values: Tensor, count: int) -> Tensor:
    return values.argsort(dim=1, descending=True, stable=True)[:, :count]


def _bits_of(values: Tensor) -> torch.dtype:
    return torch.int64 if values.dtype == torch.float64 else torch.int32
