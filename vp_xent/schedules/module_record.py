"""The record of a module's call, as an operator, so that a compiled call sends it too."""

from typing import Any

import torch
from torch import Tensor

from vp_xent.config import ModuleConfig
from vp_xent.distributed import collectives, rank_check
from vp_xent.kernels import drift
from vp_xent.kernels.checksums import summarise
from vp_xent.ops import library


def check_module_call(given: Tensor, weight: Tensor, call: ModuleConfig) -> tuple[Tensor, Tensor]:
    """0, for the caller to add to its result, if all is well with `given`, the ids or hidden.

    Otherwise it raises on every rank; or if it may not wait, it is NaN on every rank. The second
    result is the call's number.
    """
    run = _operator if library.is_traced(given, weight) else _taint
    results: tuple[Tensor, Tensor] = run(given.detach(), weight.detach(), *call)
    return results


def _taint(given: Tensor, weight: Tensor, *fields: Any) -> tuple[Tensor, Tensor]:
    call, name = ModuleConfig(*fields), "hidden" if given.is_floating_point() else "ids"
    ids = given.flatten() if name == "ids" else given.new_empty(0, dtype=torch.int64)
    with library.setting(given.device):
        record = rank_check.Header(
            ids,
            rank_check.signature_of(call) | {f"the shape of {name}": tuple(given.shape)},
            collectives.resolve(call.group),
            name=name,
            vocab_size=call.vocab_size,
            host_sync=call.host_sync,
        )
        summary = summarise(ids, torch.ones_like(ids, dtype=torch.bool))
        record.fields[: len(summary)] = summary
        if call.group:
            hidden = (
                given.reshape(-1, call.hidden_size) if name == "hidden" and given.numel() else None
            )
            rows = torch.arange(0 if hidden is None else len(hidden), device=given.device)
            record.sketch(drift.write_sketch, hidden, rows, weight, rows.new_full((), len(rows)))
        record.send()
        record.wait()
        return record.nan_if_invalid(
            given.new_zeros((), dtype=call.dtype)
        ), record.call_number.clone()


_operator = library.sending(
    "check_module_call",
    f"Tensor given, Tensor weight, {library.schema_of(ModuleConfig)}",
    "(Tensor, Tensor)",
    _taint,
    lambda given, weight, *fields: (
        given.new_empty((), dtype=ModuleConfig(*fields).dtype),
        given.new_empty((), dtype=torch.int64),
    ),
)
