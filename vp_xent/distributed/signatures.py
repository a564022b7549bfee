"""A call's *signature* is its shapes and options, which must be the same on all ranks.

Only a digest travels in each header. The ranks exchange whole signatures only to word an error.
"""

import hashlib
import json
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch.distributed import ProcessGroup

from vp_xent.distributed import collectives

# The ranks may differ in these fields.
_OWN = "rank", "group", "requires_triton", "token_function", "entropy_requires_grad"
# This is what an error calls each field that is not named after an argument.
_WORDING = {
    "function": "the function",
    "backend": "the backend, given the GPU,",
    "dtype": "the dtype of logits, after any autocast,",
    **{
        f"{x}_requires_grad": f"whether {x} gets a gradient"
        for x in ("hidden", "weight", "bias", "logits")
    },
    **{f"{x}_dtype": f"the dtype of {x}" for x in ("hidden", "weight", "bias")},
    "has_bias": "whether there is a bias",
    "has_grad_buffer": "whether there is a weight_grad_buffer",
    "module_weight": "whether weight is a sharded module's",
    "compiled": "whether torch.compile traced the call",
    "dynamic": "whether the plan is one for a compiled graph",
    "release": "the release of vp_xent",
    "bounds": "where shard splits the vocabulary",
    "num_replicated": "the number of replicated parameters",
    "target": "target's shape",
    "hidden": "hidden's shape",
    "given": "which tensors are given",
    "on_cpu": "whether the tensors are on the CPU",
    "teacher_dtype": "the teacher's dtype, after any autocast,",
    "teacher_weight_dtype": "the dtype of teacher.weight",
    "teacher_hidden_size": "the teacher's hidden size",
    **{f"teacher_{x}": f"teacher.{x}" for x in ("logit_scale", "softcap", "temperature")},
    "num_candidates": "the number of candidates",
}


class Signature(NamedTuple):
    items: dict[str, Any]  # what an error calls each thing, and its value
    digest: int  # 48 bits


@lru_cache(maxsize=1024)
def signature_of(config: Any, tensors: Any = ()) -> Signature:
    """Describe a config, and its call's `tensors`: a named tuple, or (name, value) pairs."""
    given = config._asdict() | (tensors._asdict() if hasattr(tensors, "_asdict") else dict(tensors))
    if len(bounds := given.get("bounds", ())) > 65:  # The text must fit in one message.
        given["bounds"] = f"{len(bounds)} values, digest {_digest(bounds):x}"
    items = {_WORDING.get(name, name): value for name, value in given.items() if name not in _OWN}
    return Signature(items, _digest(items))


def signature_of_error(error: Exception) -> Signature:
    """Return the signature of a rank whose own arguments are bad."""
    items = {"error": str(error)[:1000], "wrong type": isinstance(error, TypeError)}
    return Signature(items, _digest(items))


def exchange(
    items: dict[str, Any], group: ProcessGroup | None, device: torch.device | None = None
) -> list[dict[str, Any]]:
    """Return every rank's `items`. If those of any rank are an error, raise it on all."""
    if group is None:
        return [items]
    device = device or collectives.device_for(group)
    texts = collectives.all_gather_text(json.dumps(items, default=str), group, device)
    all_items: list[dict[str, Any]] = [json.loads(text) for text in texts]
    for each in all_items:
        if "error" in each:
            ranks = [rank for rank, other in enumerate(all_items) if other == each]
            where = "" if len(ranks) == len(all_items) else f"on {_ranks(ranks)}: "
            raise (TypeError if each["wrong type"] else ValueError)(where + each["error"]) from None
    return all_items


def require_same(all_items: Sequence[dict[str, Any]], except_for: str | None = None) -> None:
    """Raise an error that lists each item on which the ranks disagree."""
    differences = [
        f"{key} is {by_rank([str(each.get(key)) for each in all_items])}"
        for key in all_items[0]
        if key != except_for and any(each.get(key) != all_items[0][key] for each in all_items)
    ]
    if differences and differences[0].startswith(_WORDING["function"]):
        del differences[1:]  # Different functions differ in everything.
    if differences:
        raise ValueError("ranks disagree: " + "; ".join(differences))


def by_rank(values: Sequence[str]) -> str:
    """Word each rank's value, as in "4 on ranks 0, 1 but 5 on rank 2"."""
    holders = {value: [r for r, other in enumerate(values) if other == value] for value in values}
    return " but ".join(f"{value} on {_ranks(ranks)}" for value, ranks in holders.items())


def _ranks(ranks: Sequence[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}"


def _digest(value: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(value).encode(), digest_size=6).digest())
