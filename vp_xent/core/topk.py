"""The exact top k: of each block of classes, then of a rank's blocks, and then of all ranks.

The forward GEMM stores a block's float32 logits and each tile's maximum. Only the k tiles with the
largest maxima can have a part in the top k, so no other tile is read. The values that are searched
stay in the order of their classes, so a stable sort gives ties to the lower id.
"""

from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from vp_xent.config import spans
from vp_xent.core.batch import Batch
from vp_xent.kernels.api import TileStats, VocabBlock, cut

_GROUP = 16  # The chosen tiles are searched in the same way again, in groups of this many classes.
_SORT_BYTES = 48  # for each value that is sorted: itself, its place, and the sort's copies


class TopK(NamedTuple):
    """Holds each token's largest logits, best first: [n, k], or fewer among fewer classes."""

    logits: Tensor
    ids: Tensor  # int64, global


def extend(
    so_far: TopK | None, tiles: TileStats, block: VocabBlock, k: int, max_bytes: int
) -> TopK:
    """Add a block to the top k of the classes before it, with `max_bytes` bytes for temporaries."""
    assert tiles.logits is not None and tiles.max_logit is not None
    (n, count, size), own_k = tiles.logits.shape, min(k, block.weight.shape[0])
    searched = min(count, own_k) * size
    num_sorted = count + searched // _GROUP + _GROUP * k
    row_bytes = searched * tiles.logits.itemsize + _SORT_BYTES * num_sorted
    maxima, strips = tiles.max_logit.T, spans(0, n, max_bytes // row_bytes)
    best = _stacked([_search(cut(tiles.logits, s), cut(maxima, s), own_k) for s in strips])
    if block.start:
        best.ids.add_(block.start)
    return best if so_far is None else _merge([so_far, best], k, max_bytes)


def as_message(top_k: TopK | None, batch: Batch, n: int) -> Tensor:
    """Return a rank's list for its first `n` tokens as [n, 2 * k] floats. Ids travel as bits."""
    k = batch.config.top_k
    if top_k is None:  # This rank has no classes.
        return batch.empty(n, 2 * k).zero_()
    parts = top_k.logits[:n], top_k.ids[:n].to(_int_dtype(batch)).view(batch.acc_dtype)
    return torch.cat([F.pad(part, (0, k - part.shape[1])) for part in parts], 1)


def merge_messages(messages: Tensor, batch: Batch, max_bytes: int) -> TopK:
    """Return the top k of the whole vocabulary, from all ranks' messages, [ranks, n, 2 * k]."""
    config, lists = batch.config, []
    for message, (start, stop) in zip(messages, pairwise(config.bounds), strict=True):
        classes = max(min(stop, config.vocab_size) - start, 0)
        logits, ids = (part[:, :classes] for part in message.chunk(2, 1))
        lists.append(TopK(logits, ids.view(_int_dtype(batch))))
    return _merge(lists, config.top_k, max_bytes)


def _search(groups: Tensor, maxima: Tensor, k: int) -> TopK:
    """Return the top k of `groups`, [n, count, size], with each one's place in its flat row."""
    (n, count, size), chosen = groups.shape, None
    if count > k:
        chosen = _best(maxima, k).ids
        chosen = chosen.sort().values if k > 1 else chosen
        groups = groups.gather(1, chosen.unsqueeze(2).expand(n, k, size))
    if size > _GROUP and k > 1:
        finer = groups.view(n, -1, _GROUP)
        logits, at = _search(finer, finer.amax(2), k)
    else:
        logits, at = _best(groups.view(n, -1), k)
    if chosen is None:
        return TopK(logits, at)
    if k > 1:
        chosen, at = chosen.gather(1, at // size), at % size
    return TopK(logits, at.add(chosen, alpha=size))


def _merge(lists: list[TopK], k: int, max_bytes: int) -> TopK:
    merged, width = [], sum(each.ids.shape[1] for each in lists)
    for strip in spans(0, len(lists[0].ids), max_bytes // (_SORT_BYTES * width)):
        logits, at = _best(torch.cat([each.logits[strip] for each in lists], 1), k)
        ids = torch.cat([each.ids[strip] for each in lists], 1)
        merged.append(TopK(logits, ids.gather(1, at).long()))
    return _stacked(merged)


def _best(values: Tensor, k: int) -> TopK:
    """Do what `topk` does, but promise that the first of equal values comes first."""
    if k == 1:
        return TopK(*values.max(1, keepdim=True))
    logits, at = values.sort(dim=1, descending=True, stable=True)
    return TopK(logits[:, :k].contiguous(), at[:, :k].contiguous())


def _stacked(strips: list[TopK]) -> TopK:
    return strips[0] if len(strips) == 1 else TopK(*map(torch.cat, zip(*strips, strict=True)))


def _int_dtype(batch: Batch) -> torch.dtype:
    return torch.int64 if batch.acc_dtype == torch.float64 else torch.int32
