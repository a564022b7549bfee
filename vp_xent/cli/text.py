"""Text, as a sequence of ids over a vocabulary of its own words."""

import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import charset_normalizer
import torch
from torch import Tensor

from vp_xent.cli.errors import CommandError

_MOST_WORDS = 32767  # rarer ones share one more id
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be"]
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
        # The default threshold takes a text that is rich in symbols for noise.
        text = charset_normalizer.from_path(path, cp_isolation=_ENCODINGS, threshold=1.0).best()
    except OSError as error:
        raise CommandError(f"cannot read {path}: {error.strerror}") from error
    if text is None:
        raise CommandError(f"{path} is not UTF-8 or UTF-16 text")
    return str(text)
