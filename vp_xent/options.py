"""The settings of one call, as a value, and the checks on a single option."""

from numbers import Integral, Real
from typing import NamedTuple

import torch

_LARGEST = 2**63 - 1


class Call(NamedTuple):
    """Everything about a call but its tensors, checked and resolved.

    The fields are the trailing arguments of each operator, and the ranks must agree on all but
    `group`. Both follow from this definition, so a new setting needs only a new field.
    """

    reduction: str
    ignore_index: int
    memory_budget: int | None
    host_sync: bool
    backend: str  # "torch" or "triton"
    dtype: torch.dtype  # of the products' operands, after autocast
    trains_hidden: bool
    trains_weight: bool
    compiled: bool  # whether torch.compile traced the call
    bounds: list[int]  # rank r holds rows bounds[r]:bounds[r + 1], padding included
    vocab_size: int
    group: str  # a name from `collectives.register`


def one_of(name: str, value: str, choices: tuple[str, ...]) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be one of {choices}, got {type(value).__name__}")
    if value not in choices:
        raise ValueError(f"{name} must be one of {choices}, got {value!r}")
    return value


def flag(name: str, value: bool) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, got {type(value).__name__}")
    return value


def integer(name: str, value: object, least: int = -_LARGEST - 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an integer, got {type(value).__name__}")
    if not least <= int(value) <= _LARGEST:
        raise ValueError(f"{name} must be at least {least} and fit in 64 bits, got {value}")
    return int(value)


def byte_count(name: str, value: object) -> int | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number of bytes or None, got {type(value).__name__}")
    if not float(value) >= 0:
        raise ValueError(f"{name} must be 0 bytes or more, got {value}")
    return int(min(float(value), 2.0**62))
