"""The record of a module's call, as an operator, so that a compiled call sends it too."""

from typing import Any

import torch
from torch import Tensor

from vp_xent import agreement, collectives
from vp_xent.call import ModuleCall
from vp_xent.marks import summarise
from vp_xent.schedules import dispatch


def taint(given: Tensor, call: ModuleCall) -> Tensor:
    """0, for the caller to add to its result, if all is well with `given`, the ids or hidden.

    Otherwise it raises on every rank; or if it may not wait, it is NaN on every rank.
    """
    result: Tensor = (_operator if dispatch.is_traced(given) else _taint)(given.detach(), *call)
    return result


def _taint(given: Tensor, *fields: Any) -> Tensor:
    call, name = ModuleCall(*fields), "hidden" if given.is_floating_point() else "ids"
    ids = given.flatten() if name == "ids" else given.new_empty(0, dtype=torch.int64)
    with dispatch.setting(given.device):
        record = agreement.Record(
            ids,
            agreement.statement_of(call) | {f"the shape of {name}": tuple(given.shape)},
            collectives.resolve(call.group),
            name=name,
            vocab_size=call.vocab_size,
            host_sync=call.host_sync,
        )
        summary = summarise(ids, torch.ones_like(ids, dtype=torch.bool))
        record.fields[: len(summary)] = summary
        record.send()
        record.wait()
        return record.poison(given.new_zeros((), dtype=call.dtype))


_operator = dispatch.sending(
    "taint",
    f"Tensor given, {dispatch.schema_of(ModuleCall)}",
    "Tensor",
    _taint,
    lambda given, *fields: given.new_empty((), dtype=ModuleCall(*fields).dtype),
)
