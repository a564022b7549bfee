"""Check an option that is not a tensor. Each function returns the value in its built-in type."""

from numbers import Integral, Real

_INTEGERS, _REALS = (int, Integral), (float, int, Real)  # Built-in types are quicker to test.
_LARGEST = 2**63 - 1
FACTORS = 1e-9, 1e9  # These bound each scale on the logits, so that together they fit in float32.
COUNTS = 0, 1e38
SMOOTHINGS, Z_LOSSES = (0, 1), (0, FACTORS[1])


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


def integer(name: str, value: object, least: int = -_LARGEST - 1, most: int = _LARGEST) -> int:
    if isinstance(value, bool) or not isinstance(value, _INTEGERS):
        raise TypeError(f"{name} must be an integer, got {type(value).__name__}")
    if not least <= int(value) <= _LARGEST:
        raise ValueError(f"{name} must be at least {least} and fit in 64 bits, got {value}")
    if int(value) > most:
        raise ValueError(f"{name} must be at most {most}, got {value}")
    return int(value)


def number(name: str, value: object, least: float, most: float) -> float:
    if isinstance(value, bool) or not isinstance(value, _REALS):
        raise TypeError(f"{name} must be a number, got {type(value).__name__}")
    if not least <= float(value) <= most:
        raise ValueError(f"{name} must be a number from {least:g} to {most:g}, got {value}")
    return float(value) + 0.0  # This turns -0.0 into 0.0, or the rank check could tell them apart.


def factor(name: str, value: object) -> float:
    return number(name, value, *FACTORS)


def byte_count(name: str, value: object) -> int | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, _REALS):
        raise TypeError(f"{name} must be a number of bytes or None, got {type(value).__name__}")
    if not float(value) >= 0:
        raise ValueError(f"{name} must be 0 bytes or more, got {value}")
    return int(min(float(value), 2.0**62))
