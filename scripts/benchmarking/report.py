"""The table and the JSON file, both of which grow a row at a time."""

import json
import platform
from contextlib import suppress
from dataclasses import asdict
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from benchmarking.peers import PACKAGES
from benchmarking.problem import Settings, Shape
from vp_xent.cli.ranks import World

Row = dict[str, Any]

FLOOR = "floor"
_COLUMNS = "  {:16}{:>9}{:>8}{:>8}{:>8}{:>7}  {}"
_SHARED = "The ranks share a GPU: THE TIMES MEAN NOTHING. Memory and error hold."


class Report:
    """Every rank keeps one, and the first prints and saves it."""

    def __init__(self, world: World, settings: Settings, command: str, file: Path | None) -> None:
        self._speaks, self._file = world.rank == 0, file
        versions = {"python": platform.python_version(), "cuda": torch.version.cuda}
        for package in PACKAGES:
            with suppress(metadata.PackageNotFoundError):
                versions[package] = metadata.version(package)
        self.rows: list[Row] = []
        self.record: dict[str, Any] = {
            "command": command,
            "card": torch.cuda.get_device_name() if world.device.type == "cuda" else "CPU",
            "ranks": world.size,
            "warning": _SHARED if world.shares_gpus else None,
            "versions": versions,
            "settings": asdict(settings),
            "rows": self.rows,
        }
        self.say(title(self.record))
        self.say(", ".join(f"{name} {number}" for name, number in versions.items() if number))
        self.say(
            "time: over the floor's; spread: its range over the rounds; "
            f"GiB: peak beyond {not_counted(self.record)}"
        )

    def begin(self, shape: Shape) -> None:
        self.say(f"\n{shape.name}: N={shape.tokens}, H={shape.width}, V={shape.vocab}")
        self.say(_COLUMNS.format("", "ms", "time", "spread", "GiB", "exact", "error"))

    def add(self, shape: Shape, peer: str, figures: Row) -> None:
        sizes = {"N": shape.tokens, "H": shape.width, "V": shape.vocab}
        self.rows.append({"shape": shape.name, **sizes, "peer": peer, **figures})
        if self._speaks and self._file:
            self._file.write_text(json.dumps(self.record, indent=1) + "\n")
        self.say(_line(self.rows[-1]))

    def say(self, line: str) -> None:
        if self._speaks:
            print(line, flush=True)


def not_counted(record: dict[str, Any]) -> str:
    return "the logits" if record["settings"].get("logits") else "inputs and gradients"


def title(record: dict[str, Any]) -> str:
    ranks = f"{record['ranks']} ranks on " * (record["ranks"] > 1)
    setting = f"{ranks}{record['card']}, {record['settings']['dtype']}"
    return "\n".join(filter(None, [setting, record["warning"]]))


def _line(row: Row) -> str:
    if "failure" in row:
        return f"  {row['peer']:16}{row['failure']}"

    def cell(name: str, form: str) -> str:
        return "-" if row.get(name) is None else format(row[name], form)

    errors = (
        f"{name} {'not finite' if error is None else format(error, '.1e')}"
        for name, error in row.get("errors", {}).items()
    )
    figures = cell("ms", ".2f"), cell("time", ".3f"), cell("spread", ".3f"), cell("gib", ".2f")
    exact = {True: "yes", False: "no", None: "-"}[row.get("exact")]
    return _COLUMNS.format(row["peer"], *figures, exact, "  ".join(errors)).rstrip()
