"""Text, as a sequence of ids over a vocabulary of its own words."""

import codecs
import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from vp_xent.cli.errors import CommandError

_MOST_WORDS = 32767  # rarer ones share one more id
_TOKEN = re.compile(r"\w+|[^\w\s]|\n")


class Corpus(NamedTuple):
    name: str
    ids: Tensor
    vocab_size: int

    def batch(self, rows: int, length: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """Windows from random places, and the same windows one token later."""
        starts = torch.randint(len(self.ids) - length, (rows, 1), generator=generator)
        windows = self.ids[starts + torch.arange(length + 1)]
        return windows[:, :-1], windows[:, 1:]


def load(path: Path | None, least: int) -> Corpus:
    """The file at `path`, or Python's own documentation. It must have `least` tokens."""
    if path is None:
        from pydoc_data.topics import topics

        name, text = "Python's documentation", "\n".join(topics[key] for key in sorted(topics))
    else:
        name, text = str(path), _read(path)
    tokens = _TOKEN.findall(re.sub(r"\r\n?", "\n", text))
    if len(tokens) < least:
        raise CommandError(f"{name} has {len(tokens)} words and signs; training needs {least}")
    id_of = {word: id_ for id_, (word, _) in enumerate(Counter(tokens).most_common(_MOST_WORDS))}
    ids = torch.tensor([id_of.get(token, _MOST_WORDS) for token in tokens])
    return Corpus(name, ids, int(ids.max()) + 1)


def _read(path: Path) -> str:
    try:
        data = path.read_bytes()
        text = data.decode(_encoding(data))
    except OSError as error:
        raise CommandError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise CommandError(f"{path} is not UTF-8 or UTF-16 text (byte {error.start})") from error
    if "\0" in text:
        raise CommandError(f"{path} is not UTF-8 or UTF-16 text (it holds a zero character)")
    return text


def _encoding(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if b"\0" not in data:  # as each space and line end of UTF-16 has
        return "utf-8-sig"
    # Without a mark, UTF-16 reads as UTF-8 that is full of control characters and faults, and only
    # its own byte order gives it spaces and line ends.
    faults = len(re.findall("[\0-\x1f\ufffd]", data.decode("utf-8", "replace")))
    gaps, order = max(
        (len(re.findall("[ \n]", data.decode(order, "replace"))), order)
        for order in ("utf-16-le", "utf-16-be")
    )
    return order if faults > len(data) / 8 and gaps > len(data) / 2000 else "utf-8-sig"
