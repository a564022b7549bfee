"""Print the results as a table, save them as JSON, and plot time against memory or its budget."""

import json
import math
import platform
from contextlib import suppress
from dataclasses import asdict
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from benchmarking.peers import LOGITS_PEERS, OURS, PACKAGES, PEERS
from benchmarking.problem import Settings, Shape
from vp_xent.cli.ranks import World

Row = dict[str, Any]

FLOOR = "floor"
_COLUMNS = "  {:16}{:>9}{:>8}{:>8}{:>8}{:>7}  {}"
_SHARED = "The ranks share a GPU: THE TIMES MEAN NOTHING. Memory and error hold."
_MARKERS = "*os^vDdPXhHp<*"
_COLOURS = "C3 C7 C0 C9 C5 C2 C8 C2 C4 C1 C6 k k C1"
_STYLES = dict(zip(PEERS | LOGITS_PEERS, zip(_MARKERS, _COLOURS.split(), strict=True), strict=True))
_LEAST_GIB = 0.01  # a logarithmic axis has no zero


class Report:
    """Collects the rows of results. Every rank keeps one, and the first prints and saves it."""

    def __init__(self, world: World, settings: Settings, command: str, file: Path | None) -> None:
        self.say, self._file = world.say, file if world.rank == 0 else None
        versions = {"python": platform.python_version(), "cuda": torch.version.cuda}
        for package in PACKAGES:
            with suppress(metadata.PackageNotFoundError):
                versions[package] = metadata.version(package)
        self.rows: list[Row] = []
        self.record: dict[str, Any] = {
            "command": command,
            "device": torch.cuda.get_device_name() if world.device.type == "cuda" else "CPU",
            "ranks": world.size,
            "warning": _SHARED if world.shares_gpus else None,
            "versions": versions,
            "settings": asdict(settings),
            "rows": self.rows,
        }
        self.say(_title(self.record))
        self.say(", ".join(f"{name} {number}" for name, number in versions.items() if number))
        self.say(
            "time: over the floor's; spread: its range over the rounds; "
            f"GiB: peak beyond {_not_counted(self.record)}"
        )

    def begin(self, shape: Shape) -> None:
        self.say(f"\n{shape.name}: N={shape.tokens}, H={shape.width}, V={shape.vocab}")
        self.say(_COLUMNS.format("", "ms", "time", "spread", "GiB", "exact", "error"))

    def add(self, shape: Shape, peer: str, figures: Row) -> None:
        sizes = {"N": shape.tokens, "H": shape.width, "V": shape.vocab}
        self.rows.append({"shape": shape.name, **sizes, "peer": peer, **figures})
        if self._file:
            self._file.write_text(json.dumps(self.record, indent=1) + "\n")
        self.say(_line(self.rows[-1]))


def _not_counted(record: dict[str, Any]) -> str:
    return "the logits" if record["settings"].get("logits") else "inputs and gradients"


def _title(record: dict[str, Any]) -> str:
    ranks = f"{record['ranks']} ranks on " * (record["ranks"] > 1)
    setting = f"{ranks}{record['device']}, {record['settings']['dtype']}"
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


def draw(records: list[dict[str, Any]], file: Path) -> None:
    """Plot a panel for each shape. Of runs that measured the same peer and shape, the last wins."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    panels: dict[str, dict[str, Row]] = {}
    for row in (row for record in records for row in record["rows"]):
        heading = "{shape}\nN={N}, H={H}, V={V}".format(**row)
        points = panels.setdefault(heading, {})
        if row.get("gib") is not None:
            points[row["peer"]] = row

    # One more cell than there are shapes, for the legend.
    columns = min(len(panels) + 1, 3)
    lines = math.ceil((len(panels) + 1) / columns)
    figure = Figure(figsize=(3.7 * columns, 3.2 * lines + 0.3), layout="constrained")
    figure.suptitle("\n".join(dict.fromkeys(map(_title, records))))
    handles: dict[str, Any] = {}
    for index, (heading, points) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(lines, columns, index)
        axes.set_title(heading, fontsize=10)
        axes.set(xlabel=f"GiB beyond {_not_counted(records[-1])}", ylabel="time over the floor's")
        handles |= _panel(axes, points)
    key = figure.add_subplot(lines, columns, len(panels) + 1)
    key.axis("off")
    if handles:
        key.legend(handles.values(), handles.keys(), loc="center", frameon=False, labelspacing=0.25)
        key.text(0.5, 0, f"less than {_LEAST_GIB} GiB is drawn at {_LEAST_GIB}", ha="center")
    with rc_context({"svg.fonttype": "none"}):  # text as text keeps an SVG small
        figure.savefig(file, dpi=110)


def _panel(axes: Any, points: dict[str, Row]) -> dict[str, Any]:
    """Draw one shape, and return its entries for the legend."""
    from matplotlib.ticker import MaxNLocator

    if not points:
        axes.text(0.5, 0.5, "no memory was measured", ha="center")
        return {}
    handles = {"floor": axes.axhline(1, color="grey", linestyle="--", linewidth=1)}
    # A budget that the smallest plan exceeds is drawn at what that plan took.
    budgets = {peer: row for peer, row in points.items() if "budget_gib" in row}
    if line := sorted((max(x["budget_gib"], x["gib"]), x["time"]) for x in budgets.values()):
        (handles[f"{OURS}, by memory_budget"],) = axes.loglog(*zip(*line, strict=True), "C3.-")
    for peer, row in points.items():
        if peer in budgets:
            continue
        marker, colour = _STYLES.get(peer, ("x", "k"))
        (handles[peer if row["exact"] else f"{peer} (approximate)"],) = axes.loglog(
            max(row["gib"], _LEAST_GIB),
            row["time"],
            marker,
            color=colour,
            fillstyle="full" if row["exact"] else "none",
            markersize=15 if peer.startswith(OURS) else 6,
        )
    axes.margins(0.1)
    for axis, ticks in (
        (axes.xaxis, [0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100]),
        (axes.yaxis, [0.5, 0.7, 1, 1.5, 2, 3, 5, 10, 20, 50]),
    ):
        low, high = axis.get_view_interval()
        shown = [tick for tick in ticks if low <= tick <= high]
        if len(shown) < 2:  # so narrow a range is nearly linear
            even = MaxNLocator(5, steps=[1, 2, 5, 10]).tick_values(low, high)
            shown = [tick for tick in even if low <= tick <= high]
        axis.set_ticks(shown, [f"{tick:g}" for tick in shown])
        axis.set_ticks([], minor=True)
    axes.grid(alpha=0.25)
    return handles
