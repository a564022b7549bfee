"""How the ranks learn that they were asked the same thing, and all fail alike if they were not.

A call's first collective is always a `Header` of the same size from each rank: a summary of its
labels, a `Checksum` of each other tensor that the ranks share, and a digest of its *statement*, which
lists its shapes and options. A rank whose own arguments are bad sends a record too. Every rank
thus sees any mismatch before a collective whose size could differ. Only then are the statements
themselves exchanged, to word the error.

The record also carries the sketch and the call's number, which `drift` explains.
"""

import hashlib
import itertools
import json
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple, NoReturn
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from vp_xent.distributed import collectives
from vp_xent.kernels import drift
from vp_xent.kernels.checksums import Checksum
from vp_xent.reading import may_wait, start_reading

Signature = dict[str, Any]  # what to call each thing in an error, and its hashable value

# A record's fields. The first four come from `Backend.sort`, and each mark takes two. The digest
# fills the rest.
_COUNT, _LOWEST, _HIGHEST, _CHECKSUM, _MARKS = range(5)
_VOTE, _DIGEST, _CALL_NUMBER, _SKETCH = range(14, 18)  # Only these last two may differ by rank.
FIELDS = _SKETCH + drift.SKETCH_SIZE // 2
HEADER_BYTES = 8 * FIELDS

_call_numbers = itertools.cycle(range(drift.CALL_NUMBERS))
# For each group, the verdicts of backward that are on their way to the host.
_verdicts: WeakKeyDictionary[ProcessGroup, list[Callable[[], Any]]] = WeakKeyDictionary()

_SAME_TOKENS = (
    "Ranks that hold different tokens, as under FSDP or DDP, do not belong in a shard's group"
)

# What an error calls those fields of a call that are not named after an argument.
_WORDING = {
    "function": "the function",
    "backend": "the backend, given the GPU,",
    "dtype": "the dtype after autocast",
    **{
        f"{name}_requires_grad": f"whether {name} gets a gradient"
        for name in ("hidden", "weight", "bias", "logits")
    },
    "biased": "whether there is a bias",
    "module_weight": "whether weight is a sharded module's",
    "buffered": "whether there is a weight_grad_buffer",
    "compiled": "whether torch.compile traced the call",
    "dynamic": "whether the plan is one for a compiled graph",
    "release": "the release of vp_xent",
    "bounds": "where shard cuts the vocabulary",
    "replicated": "the number of replicated parameters",
}


class Header:
    """One call's records: `send` starts them on their way to the host, and `wait` judges them."""

    def __init__(
        self,
        ids: Tensor,
        statement: Signature,
        group: ProcessGroup | None,
        *,
        name: str,
        vocab_size: int,
        host_sync: bool,
    ) -> None:
        """Begin the record of `ids`, the int64 argument called `name`."""
        self.live = ids.numel()
        """How many slots may hold a scored token: all until `wait` has learnt better."""
        self.waits = may_wait(ids.device, host_sync)
        self.fields = _blank(statement, self.waits, ids.device)
        """For `Backend.sort` to write its summary into, before `send`."""
        self._statement, self._group = statement, group
        self._name, self._vocab_size = name, vocab_size
        self._has_hidden = self._has_weight = False

    def sketch(
        self,
        write: Callable[..., None],
        hidden: Tensor | None,
        rows: Tensor,
        weight: Tensor | None,
        count: Tensor | None = None,
    ) -> None:
        """Before `send`, add the sketch of replicated `hidden` states and of a module's `weight`.

        `write` is a backend's `write_sketch`. `count` defaults to the record's own.
        """
        self._has_hidden, self._has_weight = hidden is not None, weight is not None
        if weight is not None and not weight.shape[0]:
            weight = weight.new_zeros(1, weight.shape[1])
        if self._has_hidden or self._has_weight:
            out = self.fields[_SKETCH:].view(torch.float32)
            write(hidden, rows, self.fields[_COUNT] if count is None else count, weight, out)

    @property
    def call_number(self) -> Tensor:
        """After `send`, a 0-d number that tells this call from its neighbours: rank 0's."""
        return self._records[0, _CALL_NUMBER]

    def send(self, marks: Sequence[Checksum] = ()) -> None:
        if marks:
            self.fields[_MARKS : _MARKS + 2 * len(marks)] = torch.cat([m.fields for m in marks])
        if self._group is not None:
            self.fields[_CALL_NUMBER].fill_(next(_call_numbers))
        self._marks, self._records = marks, collectives.all_gather(self.fields, self._group)
        self._arrival = start_reading(self._records) if self.waits else None

    def vote(self, choice: int) -> None:
        """Before `send`, add a number that may differ by rank. `wait` collects it in `votes`."""
        self.fields[_VOTE].fill_(choice)

    def wait(self) -> None:
        """The one wait: raise if anything is amiss on any rank, else narrow `live`.

        Waits for the records alone, not for work queued since. Does nothing a second time.
        """
        if self._arrival is None:
            return
        records, self._arrival = self._arrival(), None
        if self._group is not None:
            _require_received(records)
            _raise_faults_of_backward(self._group)
        if len({record[_DIGEST] for record in records}) > 1:
            _explain(records, self._statement, self._group, self._records.device)
        for rank, record in enumerate(records):
            if record[_LOWEST] < 0 or record[_HIGHEST] >= self._vocab_size:
                everywhere = all(other[:_MARKS] == record[:_MARKS] for other in records)
                raise ValueError(
                    f"{self._name} holds {record[_LOWEST if record[_LOWEST] < 0 else _HIGHEST]}"
                    f"{'' if everywhere else f' on rank {rank}'}, outside the vocabulary: "
                    f"ids run from 0 to {self._vocab_size - 1}"
                )
        if any(record[:_MARKS] != records[0][:_MARKS] for record in records):
            summaries = [
                f"{r[_COUNT]} ids with checksum {r[_CHECKSUM] % 2**32:08x}" for r in records
            ]
            raise ValueError(
                f"ranks disagree on {self._name}: {_by_rank(summaries)}. The ranks of a shard's "
                f"group must pass the same tokens in the same order. {_SAME_TOKENS}"
            )
        for mark, at in zip(self._marks, range(_MARKS, _VOTE, 2), strict=False):
            _require_sound(mark, [(record[at], record[at + 1]) for record in records])
        if self._has_hidden:
            _require_same_hidden(records)
        if self._has_weight:
            _require_distinct_shards(records)
        self.live, self.votes = records[0][_COUNT], [record[_VOTE] for record in records]

    def nan_if_invalid(self, value: Tensor) -> Tensor:
        """`value`, or NaN on every rank if `wait` would have raised but may not wait."""
        if self.waits:
            return value
        first = self._records[0]
        in_range = (first[_LOWEST] >= 0) & (first[_HIGHEST] < self._vocab_size)
        if self._marks:
            in_range &= ~first[_MARKS : _MARKS + 2 * len(self._marks) : 2].any()
        sketches = self._records[:, _SKETCH:].view(torch.float32)
        if self._has_hidden:
            in_range &= drift.hidden_drift(sketches).max() <= drift.HIDDEN_TOLERANCE
        if self._has_weight:
            in_range &= ~drift.duplicate_shards(sketches).any()
        if self._group is not None:
            in_range &= (self._records == first)[:, :_CALL_NUMBER].all() & (first[_DIGEST] != 0)
        return torch.where(in_range, value, torch.nan)


def report_later(verdict: Tensor, group: ProcessGroup, host_sync: bool) -> None:
    """Have the group's next wait raise if `verdict`, from `drift.judge_stamp`, shows a fault."""
    if may_wait(verdict.device, host_sync):
        _verdicts.setdefault(group, []).append(start_reading(verdict))


def stamped_sum(
    term: Tensor,
    call_number: Tensor,
    grad_output: Tensor | None,
    group: ProcessGroup,
    host_sync: bool,
) -> Tensor:
    """Return the all-reduce of `term`, or NaN on every rank if their stamps differ."""
    message = torch.cat([term.flatten(), term.new_zeros(drift.STAMP_SIZE)])
    total, stamp = message.split([term.numel(), drift.STAMP_SIZE])
    drift.write_stamp(call_number, grad_output, stamp[None])
    collectives.all_reduce_async(message, group)()
    verdict = drift.judge_stamp(stamp, group.size())
    report_later(verdict, group, host_sync)
    return torch.mul(total.view(term.shape), verdict[0])


def signature_of(call: NamedTuple) -> Signature:
    """The fields of a value from `call`, with None for those that are each process's own."""
    statement = dict(zip(_worded(call._fields), call, strict=True))
    statement["rank"] = statement["group"] = statement["requires_triton"] = None
    if (cut := _WORDING["bounds"]) in statement:
        statement[cut] = _brief(statement[cut])
    return statement


def declare(
    statement: Signature, group: ProcessGroup | None, device: torch.device, host_sync: bool
) -> Header | None:
    """Send the record of a call that has no ids. One device needs none."""
    if group is None:
        return None
    ids = torch.empty(0, dtype=torch.int64, device=device)
    record = Header(ids, statement, group, name="", vocab_size=1, host_sync=host_sync)
    record.fields[:_MARKS] = 0
    record.send()
    return record


def refuse(
    error: Exception, group: ProcessGroup | None, host_sync: object, *hints: object
) -> NoReturn:
    """Raise `error` here and, unless the call may not wait, on every other rank of `group`."""
    if torch.compiler.is_compiling():
        # It falls back to an eager call, if it may, and that call sends. It can only trace the
        # raising of a new exception.
        raise (TypeError if isinstance(error, TypeError) else ValueError)(*error.args)
    if group is None or host_sync is False:
        raise error
    device = collectives.device_for(group, *hints)
    if not may_wait(device):
        raise error
    statement = refusal(error)
    records = collectives.all_gather(_blank(statement, True, device), group).tolist()
    _require_received(records)
    _explain(records, statement, group, device)


def refusal(error: Exception) -> Signature:
    """The statement of a rank whose own arguments are bad."""
    return {"error": str(error)[:1000], "wrong type": isinstance(error, TypeError)}


def exchange(
    statement: Signature, group: ProcessGroup | None, device: torch.device | None = None
) -> list[Signature]:
    """Every rank's statement. Raises the first refusal among them."""
    if group is None:
        return [statement]
    device = device or collectives.device_for(group)
    texts = collectives.all_gather_text(json.dumps(statement, default=str), group, device)
    statements: list[Signature] = [json.loads(text) for text in texts]
    for each in statements:
        if "error" in each:
            ranks = [rank for rank, other in enumerate(statements) if other == each]
            where = "" if len(ranks) == len(statements) else f"on {_ranks(ranks)}: "
            raise (TypeError if each["wrong type"] else ValueError)(where + each["error"]) from None
    return statements


def require_same(statements: Sequence[Signature], except_for: str | None = None) -> None:
    differences = [
        f"{key} is {_by_rank([str(each.get(key)) for each in statements])}"
        for key in statements[0]
        if key != except_for and any(each.get(key) != statements[0][key] for each in statements)
    ]
    if differences and differences[0].startswith(_WORDING["function"]):
        del differences[1:]  # different functions differ in everything
    if differences:
        raise ValueError("ranks disagree: " + "; ".join(differences))


@cache
def _worded(fields: tuple[str, ...]) -> list[str]:
    return [_WORDING.get(name, name) for name in fields]


def _brief(values: Sequence[int]) -> str:
    """A list that grows with the number of ranks, in a length that a statement has room for."""
    return str(values) if len(values) <= 65 else f"{len(values)} values, digest {_hash(*values):x}"


def _blank(statement: Signature, waits: bool, device: torch.device) -> Tensor:
    """A record with the digest in every field. One device has no statement, and needs none."""
    if not statement:
        return torch.empty(FIELDS, dtype=torch.int64, device=device)
    digest = 2 * _hash(*statement, *statement.values()) + waits
    return torch.full((FIELDS,), digest, dtype=torch.int64, device=device)


def _require_received(records: list[list[int]]) -> None:
    if not all(record[_DIGEST] for record in records):
        raise RuntimeError("a collective was aborted, as when a rank has died or timed out")


def _raise_faults_of_backward(group: ProcessGroup) -> None:
    """Those verdicts were queued before this call's records, so reading them takes no wait."""
    faults = [int(read()[1]) for read in _verdicts.pop(group, ())]
    if fault := max(faults, default=drift.SOUND):
        raise RuntimeError(f"an earlier backward gave NaN gradients, since {drift.FAULTS[fault]}")


def _sketches(records: list[list[int]]) -> Tensor:
    return torch.tensor([record[_SKETCH:] for record in records], device="cpu").view(torch.float32)


def _require_same_hidden(records: list[list[int]]) -> None:
    own = slice(_SKETCH, _SKETCH + drift.SAMPLED_TOKENS)
    if all(record[own] == records[0][own] for record in records):
        return
    distance, rank = drift.hidden_drift(_sketches(records)).max(0)
    if distance > drift.HIDDEN_TOLERANCE:
        raise ValueError(
            f"ranks disagree on hidden: rank {rank}'s is about {distance:.0%} away from rank 0's, "
            "which is more than rounding. Give all ranks the same seed and the same dropout masks, "
            f"and clip with vp_xent.clip_grad_norm_. {_SAME_TOKENS}"
        )


def _require_distinct_shards(records: list[list[int]]) -> None:
    if len({tuple(record[-drift.SAMPLED_ROWS // 2 :]) for record in records}) == len(records):
        return
    if True in (duplicates := drift.duplicate_shards(_sketches(records)).tolist()):
        rank = duplicates.index(True)
        raise ValueError(
            f"ranks {rank} and {rank + 1} hold the same rows of a sharded weight. DDP, FSDP and "
            "broadcasts overwrite the shards unless they run over data-parallel ranks only. To "
            "initialise the weight yourself, seed each rank differently or use reset_parameters()"
        )


def _require_sound(mark: Checksum, fields: list[tuple[int, int]]) -> None:
    """Raise if `mark`, of which each rank sent `fields`, is bad on one or not alike on all."""
    alike = fields.count(fields[0]) == len(fields)
    for rank, (bad, bits) in enumerate(fields):
        if bad:
            raise ValueError(mark.complaint(bits, "" if alike else f" on rank {rank}"))
    if not alike:
        checksums = _by_rank([f"{bits % 2**32:08x}" for _, bits in fields])
        raise ValueError(
            f"ranks disagree on {mark.name}: its checksum is {checksums}. "
            "The ranks of a shard's group must pass the very same values"
        )


def _explain(
    records: list[list[int]], statement: Signature, group: ProcessGroup | None, device: torch.device
) -> NoReturn:
    waiting = [str(record[_DIGEST] % 2 == 1) for record in records]
    if "False" in waiting:  # such a rank has gone on, and would not join the exchange
        raise ValueError(f"ranks disagree: host_sync is {_by_rank(waiting)}")
    require_same(exchange(statement, group, device))
    raise ValueError("ranks disagree: they are out of step, in different collectives")


@lru_cache(maxsize=1024, typed=True)
def _hash(*values: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(values).encode(), digest_size=7).digest())


def _by_rank(values: Sequence[str]) -> str:
    holders = {value: [r for r, other in enumerate(values) if other == value] for value in values}
    return " but ".join(f"{value} on {_ranks(ranks)}" for value, ranks in holders.items())


def _ranks(ranks: Sequence[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}"
