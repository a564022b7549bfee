"""Time against memory, with a panel for each shape."""

import math
from pathlib import Path
from typing import Any

from benchmarking import logits
from benchmarking.peers import OURS, PEERS
from benchmarking.report import Row, not_counted, title

_MARKERS = "*os^vDdPXhHp<*"
_COLOURS = "C3 C7 C0 C9 C5 C2 C8 C2 C4 C1 C6 k k C1"
_STYLES = dict(zip(PEERS | logits.PEERS, zip(_MARKERS, _COLOURS.split(), strict=True), strict=True))
_LEAST_GIB = 0.01  # a logarithmic axis has no zero


def draw(records: list[dict[str, Any]], file: Path) -> None:
    """Where runs have measured the same peer and shape, the last one is drawn."""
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
    figure.suptitle("\n".join(dict.fromkeys(map(title, records))))
    handles: dict[str, Any] = {}
    for index, (heading, points) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(lines, columns, index)
        axes.set_title(heading, fontsize=10)
        axes.set(xlabel=f"GiB beyond {not_counted(records[-1])}", ylabel="time over the floor's")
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
    for peer, row in points.items():
        marker, colour = _STYLES[peer]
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
