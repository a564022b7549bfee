"""Numbers as people write them: argparse's types, and the way back for bytes."""

import re
from argparse import ArgumentTypeError
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

_Number = TypeVar("_Number", int, float)

_BINARY = {"B": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30, "TiB": 2**40}
_DECIMAL = {"kB": 10**3, "MB": 10**6, "GB": 10**9, "TB": 10**12}
_UNITS = {name.lower(): unit for name, unit in (_BINARY | _DECIMAL).items()} | {"": 1}


def between(least: _Number, most: _Number) -> Callable[[str], _Number]:
    """Reads a number of the same type as its bounds."""
    kind = "a whole number" if isinstance(least, int) else "a number"

    def read(word: str) -> _Number:
        with suppress(ValueError):
            if least <= (number := type(least)(word)) <= most:
                return number
        raise ArgumentTypeError(f"must be {kind} from {least:,} to {most:,.0f}, got {word!r}")

    return read


def read_bytes(word: str) -> int:
    found = re.fullmatch(r"(\d{1,18}(?:\.\d*)?|\.\d+) *([a-z]*)", word.lower())
    if found is None or found[2] not in _UNITS:
        raise ArgumentTypeError(f"must be a size such as 512MiB, 2.5GiB or 2GB, got {word!r}")
    return int(float(found[1]) * _UNITS[found[2]])


def show_bytes(size: int) -> str:
    name = next((name for name in reversed(_BINARY) if size >= _BINARY[name]), "B")
    return f"{round(size / _BINARY[name], 2):g} {name}"
