"""Describe which rows of the vocabulary each rank holds."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, Self

from torch.compiler import is_compiling
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

from vp_xent.config import MAX_CLASSES, MAX_RANKS, ceil_div
from vp_xent.distributed import collectives, replication, signatures
from vp_xent.options import integer


@dataclass(frozen=True)
class VocabShard:
    """Describes this rank's rows, `start:stop`, of a vocabulary sharded in `group`'s order.

    Make one with `split` or `gather`. Rows from `vocab_size` on are padding: they are outside
    the softmax whatever they hold, and their gradient is zero. `group=None` is one device, and
    a 1-D `DeviceMesh` stands for its process group.
    """

    start: int
    stop: int
    vocab_size: int
    group: ProcessGroup | None
    _bounds: tuple[int, ...] = field(repr=False)
    # These are copied from the group, because torch.compile cannot query it.
    _rank: int = field(repr=False)
    _group_name: str = field(repr=False, compare=False)
    _device_types: tuple[str, ...] | None = field(repr=False, compare=False)

    @classmethod
    def split(cls, vocab_size: int, group: ProcessGroup | DeviceMesh | None) -> Self:
        """Shard as DTensor does, without a collective: 9 rows over 4 ranks are 3, 3, 3 and 0."""
        group = process_group(group)
        vocab_size = integer("vocab_size", vocab_size, 1, MAX_CLASSES)
        ranks = collectives.size(group)
        piece = ceil_div(vocab_size, ranks)
        bounds = (min(rank * piece, vocab_size) for rank in range(ranks + 1))
        return cls._from_bounds(bounds, vocab_size, group)

    @classmethod
    def gather(
        cls, local_rows: int, group: ProcessGroup | DeviceMesh | None, vocab_size: int | None = None
    ) -> Self:
        """Describe any sharding from each rank's row count, which may be 0.

        Every rank of `group` must call this. `vocab_size` defaults to the sum of the rows.
        """
        group = process_group(group)
        items: dict[str, Any]
        try:
            items = {
                "local_rows": integer("local_rows", local_rows, least=0),
                "vocab_size": None if vocab_size is None else integer("vocab_size", vocab_size, 1),
            }
        except (TypeError, ValueError) as error:
            if group is None:
                raise
            items = signatures.signature_of_error(error).items
        all_items = signatures.exchange(items, group)
        signatures.require_same(all_items, except_for="local_rows")
        bounds = [0, *accumulate(each["local_rows"] for each in all_items)]
        integer("the sum of local_rows", bounds[-1], most=MAX_CLASSES)
        vocab_size = items["vocab_size"] or bounds[-1]
        if not 0 < vocab_size <= bounds[-1]:
            raise ValueError(
                f"local_rows add up to {bounds[-1]}, "
                f"but must cover a vocab_size of {vocab_size or 'at least 1'}"
            )
        return cls._from_bounds(bounds, vocab_size, group)

    @classmethod
    def _from_bounds(
        cls, bounds: Iterable[int], vocab_size: int, group: ProcessGroup | None
    ) -> Self:
        bounds, rank = tuple(bounds), collectives.rank(group)
        device_types = None if group is None or is_compiling() else collectives.device_types(group)
        name = collectives.name_of(group)
        if len(bounds) > 2 and not is_compiling():
            replication.add_shard(bounds[rank + 1] - bounds[rank])
        return cls(
            bounds[rank], bounds[rank + 1], vocab_size, group, bounds, rank, name, device_types
        )

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return self  # A shard is immutable, and a process group cannot be copied.


def group_of(shard: object) -> ProcessGroup | None:
    """Check a `shard` argument and return its group. If it is wrong, no other rank can be told."""
    if shard is not None and not isinstance(shard, VocabShard):
        raise TypeError(f"shard must be a VocabShard or None, got {type(shard).__name__}")
    return None if shard is None else shard.group


def process_group(group: object) -> ProcessGroup | None:
    """Check a `group` argument, and return the process group that it stands for."""
    if isinstance(group, DeviceMesh):
        if group.ndim != 1:
            raise ValueError(
                f"group must be a 1-D mesh, got one of {list(group.shape)}: "
                'pass its tensor-parallel dimension, such as mesh["tp"]'
            )
        group = group.get_group()
    if group is not None and not isinstance(group, ProcessGroup):
        raise TypeError(
            "group must be a ProcessGroup that this rank belongs to, a 1-D DeviceMesh, or None "
            f"for one device, got {type(group).__name__}"
        )
    integer("the size of group", collectives.size(group), most=MAX_RANKS)
    return group
