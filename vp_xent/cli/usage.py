"""Define the argument types and the one-line errors that all commands and benchmarks share."""

import os
import re
import sys
from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn, TypeVar

_Number = TypeVar("_Number", int, float)

_BINARY = {"B": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30, "TiB": 2**40}
_DECIMAL = {"kB": 10**3, "MB": 10**6, "GB": 10**9, "TB": 10**12}
_UNITS = {name.lower(): unit for name, unit in (_BINARY | _DECIMAL).items()} | {"": 1}


class CommandError(Exception):
    """A command raises this for a failure that one line explains."""


class Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """Exit without printing the usage, which would bury the one line that matters."""
        self.exit(complain(self.prog.removeprefix("python -m "), f"{message} (see --help)", 2))


def complain(command: str, message: str, status: int) -> int:
    """Print an error once on each node, and return this rank's exit status."""
    if os.environ.get("LOCAL_RANK", "0") != "0":
        return 0  # otherwise torchrun could end the first rank before it has printed
    print(f"{command}: {message}", file=sys.stderr)
    return status


def number(
    kind: type[_Number], valid: Callable[[_Number], bool], wanted: str
) -> Callable[[str], _Number]:
    """Make an argparse type that reads a `valid` number, which `wanted` describes."""

    def read(word: str) -> _Number:
        with suppress(ValueError):
            if valid(value := kind(word)):
                return value
        raise ArgumentTypeError(f"must be {wanted}, got {word!r}")

    return read


def between(least: _Number, most: _Number) -> Callable[[str], _Number]:
    """Make an argparse type that reads a number of the same type as its inclusive bounds."""
    wanted = f"a {'whole ' * isinstance(least, int)}number from {least:,} to {most:,.0f}"
    return number(type(least), lambda value: least <= value <= most, wanted)


positive_int = number(int, lambda value: value > 0, "a whole number from 1 up")


def read_bytes(word: str) -> int:
    found = re.fullmatch(r"(\d{1,18}(?:\.\d*)?|\.\d+) *([a-z]*)", word.lower())
    if found is None or found[2] not in _UNITS:
        raise ArgumentTypeError(f"must be a size such as 512MiB, 2.5GiB or 2GB, got {word!r}")
    return int(float(found[1]) * _UNITS[found[2]])


def show_bytes(size: int) -> str:
    name = next((name for name in reversed(_BINARY) if size >= _BINARY[name]), "B")
    return f"{round(size / _BINARY[name], 2):g} {name}"
