"""Check that all ranks make the same call, and raise the same error on all if they do not.

A call's first collective is always an all-gather of a `Header`, which has one size for all calls.
It holds a summary of the labels, checksums of the other shared tensors, a digest of the signature,
and the sketch that `kernels.drift` explains. A rank whose own arguments are bad sends a header too.
So every rank sees any mismatch before a collective whose size could differ.

The host waits for the headers once in each call, and also learns the count of valid tokens that
way. A call that may not wait checks them on the device instead, and gives NaN.

Backward has no header, so its sum of dX carries a stamp. A backward without such a sum *defers* its
stamp, which then travels in a later call's header.
"""

import itertools
import struct
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed import ProcessGroup

from vp_xent.distributed import collectives, signatures
from vp_xent.distributed.signatures import Signature, by_rank
from vp_xent.kernels import drift
from vp_xent.kernels.api import IndexedRows
from vp_xent.kernels.checksums import checksum

# These are a header's int64 fields. `summarize_ids` gives the first four, and each of up to four
# checksums takes two. _DIGEST packs the digest, whether the rank waits, and the call's number in
# its lowest bits.
_COUNT, _LOWEST, _HIGHEST, _IDS_CHECKSUM, _CHECKSUMS = range(5)
_NUM_DEFERRED, _DEFERRED_SUMS, _VOTE, _DIGEST, _TEACHER_SKETCH = range(12, 17)
_SKETCH = _TEACHER_SKETCH + drift.SAMPLED_TOKENS
_SKETCH_OF = {"hidden": _SKETCH, "teacher.hidden": _TEACHER_SKETCH}
NUM_FIELDS = _SKETCH + drift.SKETCH_SIZE // 2
HEADER_BYTES = 8 * NUM_FIELDS

_SAME_TOKENS = (
    "Ranks that hold different tokens, as under FSDP or DDP, do not belong in a shard's group"
)

_call_numbers = itertools.cycle(range(drift.CALL_NUMBERS))
# For each group, these are the verdicts of backward that are on their way to the host.
_verdicts: WeakKeyDictionary[ProcessGroup, list["_HostCopy"]] = WeakKeyDictionary()
# Likewise, these are the deferred stamps on their way, and those that have arrived but are unsent.
_deferred: WeakKeyDictionary[ProcessGroup, list["_HostCopy"]] = WeakKeyDictionary()
_arrived: WeakKeyDictionary[ProcessGroup, list[list[float]]] = WeakKeyDictionary()


class _Checksum(NamedTuple):
    name: str
    limits: tuple[float, float] | None


class Header:
    """Holds one call's header. Fill it, `send` it, and `wait` for all ranks' headers."""

    def __init__(
        self,
        signature: Signature | None,
        group: ProcessGroup | None,
        device: torch.device,
        host_sync: bool,
        *,
        ids_name: str = "",
        num_ids: int = 0,
        vocab_size: int = 0,
    ) -> None:
        """If the call has class ids, the caller must write their summary to the first fields."""
        self._signature, self._group, self.waits = signature, group, may_wait(device, host_sync)
        if signature is None or group is None:
            self.fields = torch.empty(NUM_FIELDS, dtype=torch.int64, device=device)
        else:
            initial = _packed_digest(signature, self.waits) + next(_call_numbers)
            self.fields = torch.full((NUM_FIELDS,), initial, dtype=torch.int64, device=device)
        self.num_valid = num_ids  # This counts all tokens, until `wait` has learnt better.
        self._ids_name, self._vocab_size = ids_name, vocab_size
        self._checksums: list[_Checksum] = []
        self._sketched: list[str] = []  # the hidden states
        self._has_weight = self._has_vote = self._has_stamps = False
        self._copy: _HostCopy | None = None

    def add_checksum(
        self, name: str, values: Tensor, limits: tuple[float, float] | None = None
    ) -> None:
        """Add (0, checksum of `values`), or (1, the bits of a value outside the `limits`)."""
        at, flat = _CHECKSUMS + 2 * len(self._checksums), values.flatten().double()
        assert at < _NUM_DEFERRED
        self._checksums.append(_Checksum(name, limits))
        bits, out = flat.view(torch.int64), self.fields[at : at + 2]
        if len(flat) == 1 and limits is not None:  # A scalar's own bits take far fewer launches.
            torch.cat([flat.clamp(*limits) != flat, bits], out=out)
            return
        torch.stack([bits.new_zeros(()), checksum(bits)], out=out)
        if limits is not None and len(flat):
            is_bad, first = (flat.clamp(*limits) != flat).max(0, keepdim=True)
            out.copy_(torch.where(is_bad, torch.cat([is_bad, bits[first]]), out))

    def add_sketch(
        self,
        write: Callable[..., None],
        hidden: IndexedRows | None,
        weight: Tensor | None = None,
        name: str = "hidden",
    ) -> None:
        """Add the sketch of replicated `hidden` states, and of a module's `weight`, [V, H].

        `write` is a backend's `write_sketch`. The first field must count the valid tokens.
        """
        self._sketched += [name] * (hidden is not None)
        self._has_weight |= weight is not None
        if weight is not None and not weight.shape[0]:
            weight = weight.new_zeros(1, weight.shape[1])
        if hidden is not None or weight is not None:
            write(hidden, self.fields, weight, self.fields[_SKETCH_OF[name] :].view(torch.float32))

    def add_vote(self, choice: int) -> None:
        """Add a number that may differ by rank. `wait` collects those of all in `votes`."""
        self.fields[_VOTE].fill_(choice)
        self._has_vote = True

    def _add_stamps(self, stamps: list[list[float]]) -> None:
        """Add the count of the deferred `stamps`, and their summed projections and norms."""
        values = torch.tensor(stamps, dtype=torch.float64, device="cpu")[:, drift.GRAD_VALUES]
        sums = values.sum(0).float()  # The two float32 sums share one int64 field.
        self.fields[_NUM_DEFERRED].fill_(len(stamps))
        self.fields[_DEFERRED_SUMS].fill_(int(sums.view(torch.int64)))
        self._has_stamps = True

    def send(self) -> None:
        """Start the all-gather, and the copy of its result, `all_fields`, to the host."""
        group, fields = self._group, self.fields
        if self.waits and group is not None and (stamps := _arrived.pop(group, None)):
            self._add_stamps(stamps)
        self.all_fields = fields[None] if group is None else collectives.all_gather(fields, group)
        self._copy = _HostCopy(self.all_fields) if self.waits else None

    def wait(self) -> None:
        """Raise if the check fails on any rank, and otherwise set `num_valid`.

        This waits for the headers alone, and not for work queued since. A second call does nothing.
        """
        if self._copy is None:
            return
        headers, self._copy = self._copy.read(), None
        if self._group is not None and self._signature is not None:
            _require_same_signature(headers, self._signature, self._group, self.fields.device)
            self.votes = [header[_VOTE] for header in headers]
            if self._has_stamps:
                _require_same_stamps(headers, self._group)
            read_deferred_stamps(self._group)  # They were queued before the headers.
        if self._ids_name:
            _require_same_ids(headers, self._ids_name, self._vocab_size)
            self.num_valid = headers[0][_COUNT]
        for index, each in enumerate(self._checksums):
            _require_same_values(headers, _CHECKSUMS + 2 * index, each)
        for name in self._sketched:
            _require_same_hidden(headers, name)
        if self._has_weight:
            _require_distinct_shards(headers)

    def nan_if_invalid(self, value: Tensor) -> Tensor:
        """Return `value`, or NaN on every rank where `wait` would raise but may not wait."""
        if self.waits:
            return value
        headers, first = self.all_fields, self.all_fields[0]
        stop = _CHECKSUMS + 2 * len(self._checksums)
        holds = []
        if self._ids_name:
            holds += [first[_LOWEST] >= 0, first[_HIGHEST] < self._vocab_size]
        if self._checksums:
            holds.append(~first[_CHECKSUMS:stop:2].any())
        if self._group is not None:
            digests = headers[:, _DIGEST] // drift.CALL_NUMBERS
            holds += [(digests == digests[0]).all(), digests[0] != 0]
            if self._ids_name or self._checksums:
                shared = slice(0 if self._ids_name else _CHECKSUMS, stop)
                holds.append((headers[:, shared] == first[shared]).all())
        if self._has_vote:
            holds.append((headers[:, _VOTE] == first[_VOTE]).all())
        for name in self._sketched:
            distances = drift.hidden_drift(headers[:, _SKETCH_OF[name] :].view(torch.float32))
            holds.append(distances.max() <= drift.HIDDEN_TOLERANCE)
        if self._has_weight:
            holds.append(~drift.duplicate_shards(headers[:, _SKETCH:].view(torch.float32)).any())
        return torch.where(torch.stack(holds).all(), value, torch.nan) if holds else value


def may_wait(device: torch.device, host_sync: bool = True) -> bool:
    """Say whether the host may wait. It never does while a CUDA graph is being captured."""
    return host_sync and not (device.type == "cuda" and torch.cuda.is_current_stream_capturing())


def call_number(headers: Tensor) -> Tensor:
    """Return a 0-d view whose lowest bits tell a call from its neighbours, by rank 0's count."""
    return headers[0, _DIGEST]


def raise_on_all_ranks(
    error: Exception, group: ProcessGroup | None, host_sync: object, *tensors: object
) -> NoReturn:
    """Raise `error` here and, unless the call may not wait, on every other rank of `group`."""
    if torch.compiler.is_compiling():
        # Dynamo falls back to an eager call, if it may, and that call sends. It can only trace the
        # raising of a new exception.
        raise (TypeError if isinstance(error, TypeError) else ValueError)(*error.args)
    if group is None or host_sync is False:
        raise error
    # After that fallback, Dynamo would go on to compile each function that this one calls.
    torch.compiler.disable(_send_error)(error, group, tensors)
    raise error


def _send_error(error: Exception, group: ProcessGroup, tensors: tuple[object, ...]) -> None:
    device = collectives.device_for(group, *tensors)
    if may_wait(device):
        header = Header(signature := signatures.signature_of_error(error), group, device, True)
        header.send()
        header.wait()  # This raises, unless all ranks have the very same error.
        signatures.exchange(signature.items, group, device)


def stamped_all_reduce(
    partial: Tensor,
    number: Tensor,
    grad_output: Tensor | None,
    group: ProcessGroup,
    host_sync: bool,
) -> Tensor:
    """Return the sum of `partial` over the ranks, or NaN on every rank if their stamps differ."""
    message = torch.cat([partial.flatten(), partial.new_zeros(drift.STAMP_SIZE)])
    total, stamp = message.split([partial.numel(), drift.STAMP_SIZE])
    drift.write_stamp(number, grad_output, stamp[None])
    collectives.all_reduce_async(message, group).wait()
    verdict = drift.judge_stamp(stamp, group.size())
    raise_in_next_call(verdict, group, host_sync)
    return torch.mul(total.view(partial.shape), verdict[0])


def raise_in_next_call(verdict: Tensor, group: ProcessGroup, host_sync: bool) -> None:
    """Have the group's next wait raise if `verdict`, from `judge_stamp`, shows a fault."""
    if may_wait(verdict.device, host_sync):
        _verdicts.setdefault(group, []).append(_HostCopy(verdict))


def defer_stamp(stamp: Tensor, group: ProcessGroup) -> None:
    """Start to copy `stamp`, [STAMP_SIZE], to the host. Only a call that may wait can do so."""
    _deferred.setdefault(group, []).append(_HostCopy(stamp))


def read_deferred_stamps(group: ProcessGroup) -> None:
    """Wait for the deferred stamps, so that the group's next header takes them along."""
    if copies := _deferred.pop(group, None):
        _arrived.setdefault(group, []).extend([each.read() for each in copies])


class _HostCopy:
    """Copies a small tensor to the host, so that reading it waits for no work queued later."""

    # These are pinned buffers and events that no copy is using. To make a new pair takes 0.2 ms.
    _idle: defaultdict[object, list[tuple[Tensor, Any]]] = defaultdict(list)  # noqa: RUF012

    def __init__(self, values: Tensor) -> None:
        self._values, self._event = values, None
        if values.is_cuda:
            self._pool = self._idle[values.get_device(), values.dtype, values.shape]
            try:
                self._values, self._event = self._pool.pop()
            except IndexError:
                with torch.inference_mode(False):  # The buffer outlives the caller's mode.
                    self._values = torch.empty_like(values, device="cpu", pin_memory=True)
                self._event = torch.Event(values.device)
            self._values.copy_(values, non_blocking=True)
            self._event.record(torch.accelerator.current_stream(values.get_device()))

    def read(self) -> Any:
        """Wait for the copy, and return it as lists. Call this only once."""
        if self._event is None:
            return self._values.tolist()
        self._event.synchronize()
        result = self._values.tolist()
        self._pool.append((self._values, self._event))
        return result


def _packed_digest(signature: Signature, waits: bool) -> int:
    return (2 * signature.digest + waits) * drift.CALL_NUMBERS


def _require_same_signature(
    headers: list[list[int]], signature: Signature, group: ProcessGroup, device: torch.device
) -> None:
    digests = [header[_DIGEST] // drift.CALL_NUMBERS for header in headers]
    if not all(digests):
        raise RuntimeError("a collective was aborted, as when a rank has died or timed out")
    # Backward's verdicts were queued before these headers, so reading them takes no wait.
    if fault := max([int(copy.read()[1]) for copy in _verdicts.pop(group, ())], default=0):
        raise RuntimeError(f"an earlier backward gave NaN gradients, since {drift.FAULTS[fault]}")
    if len(set(digests)) == 1:
        return
    waiting = [str(digest % 2 == 1) for digest in digests]
    if "False" in waiting:  # Such a rank has gone on, and would not join the exchange.
        raise ValueError(f"ranks disagree: host_sync is {by_rank(waiting)}")
    signatures.require_same(signatures.exchange(signature.items, group, device))
    raise ValueError("ranks disagree: they are out of step, in different collectives")


def _require_same_stamps(headers: list[list[int]], group: ProcessGroup) -> None:
    """Raise if the ranks' deferred stamps show different `grad_output`s."""
    counts, sums = ([header[at] for header in headers] for at in (_NUM_DEFERRED, _DEFERRED_SUMS))
    # The counts may differ, since one rank can run such a backward alone, to log a gradient.
    if len(set(counts)) > 1 or len(set(sums)) == 1:
        return
    values = torch.tensor(sums, device="cpu").view(torch.float32).view(-1, 2).double()
    x = F.pad(values, (1, 0))  # The calls' numbers are not compared.
    stamps = torch.cat([torch.ones_like(x[:, :1]), x, x * x], 1)
    _, fault = drift.judge_stamp(stamps.sum(0), len(headers))
    if fault != drift.SOUND:
        _deferred.pop(group, None)  # The passes since then need no second error.
        raise RuntimeError(
            "in an earlier backward, the ranks were in different calls, or "
            + drift.FAULTS[drift.OTHER_SCALE]
        )


def _require_same_ids(headers: list[list[int]], name: str, vocab_size: int) -> None:
    all_equal = all([header[:_CHECKSUMS] == headers[0][:_CHECKSUMS] for header in headers])
    for rank, header in enumerate(headers):
        is_alone = len(headers) == 1 and header[_LOWEST] >= 0 and name == "target"
        hint = ". If this rank has only some of the classes, pass its shard" * is_alone
        if header[_LOWEST] < 0 or header[_HIGHEST] >= vocab_size:
            raise ValueError(
                f"{name} holds {header[_LOWEST if header[_LOWEST] < 0 else _HIGHEST]}"
                f"{'' if all_equal else f' on rank {rank}'}, outside the vocabulary: "
                f"ids run from 0 to {vocab_size - 1}{hint}"
            )
    if not all_equal:
        each = [f"{h[_COUNT]} ids with checksum {h[_IDS_CHECKSUM] % 2**32:08x}" for h in headers]
        raise ValueError(
            f"ranks disagree on {name}: {by_rank(each)}. The ranks of a shard's group must pass "
            f"the same tokens in the same order. {_SAME_TOKENS}"
        )


def _require_same_values(headers: list[list[int]], at: int, tensor: _Checksum) -> None:
    pairs = [header[at : at + 2] for header in headers]
    all_equal = pairs.count(pairs[0]) == len(pairs)
    for rank, (is_bad, bits) in enumerate(pairs):
        if is_bad and tensor.limits is not None:
            (value,), (least, most) = struct.unpack("d", struct.pack("q", bits)), tensor.limits
            raise ValueError(
                f"{tensor.name} holds {value:.9g}{'' if all_equal else f' on rank {rank}'}: "
                f"it must lie from {least:.9g} to {most:.9g}"
            )
    if not all_equal:
        raise ValueError(
            f"ranks disagree on {tensor.name}: its checksum is "
            f"{by_rank([f'{(bits ^ bits >> 32) % 2**32:08x}' for _, bits in pairs])}. "
            "The ranks of a shard's group must pass the very same values"
        )


def _require_same_hidden(headers: list[list[int]], name: str) -> None:
    part = slice(_SKETCH_OF[name], _SKETCH_OF[name] + drift.SAMPLED_TOKENS)
    if all([header[part] == headers[0][part] for header in headers]):
        return
    distance, rank = drift.hidden_drift(_sketches(headers, part.start)).max(0)
    if distance > drift.HIDDEN_TOLERANCE:
        raise ValueError(
            f"ranks disagree on {name}: rank {rank}'s is about {distance:.0%} away from rank 0's, "
            "which is more than rounding. Give all ranks the same seed and the same dropout masks, "
            f"and clip with vp_xent.clip_grad_norm_. {_SAME_TOKENS}"
        )


def _require_distinct_shards(headers: list[list[int]]) -> None:
    if len({tuple(header[-drift.SAMPLED_ROWS // 2 :]) for header in headers}) == len(headers):
        return
    if True in (duplicates := drift.duplicate_shards(_sketches(headers)).tolist()):
        rank = duplicates.index(True)
        raise ValueError(
            f"ranks {rank} and {rank + 1} hold the same rows of a sharded weight. DDP, FSDP and "
            "broadcasts overwrite the shards unless they run over data-parallel ranks only. To "
            "initialise the weight yourself, seed each rank differently or use reset_parameters()"
        )


def _sketches(headers: list[list[int]], start: int = _SKETCH) -> Tensor:
    return torch.tensor([header[start:] for header in headers], device="cpu").view(torch.float32)
