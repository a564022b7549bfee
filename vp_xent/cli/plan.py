"""Show a step's schedule, memory and traffic, and model its time on many GPUs. Needs no GPU."""

import argparse
from collections import Counter

import torch

from vp_xent.cli import links
from vp_xent.cli.errors import CommandError
from vp_xent.cli.forecast import Forecast, forecast
from vp_xent.cli.quantities import between, read_bytes, show_bytes
from vp_xent.sizes import MAX_HIDDEN_SIZE, MAX_RANKS

_Column = dict[str, str]  # a row's label, and its entry for one number of ranks

_DEFAULT = "default: %(default)s"
_ASSUMPTIONS = """\
  - Collectives are rings. All-gathers are exposed; of the sum of dX, only what outlasts dW.
  - A rank's own time is spread evenly over its products, which the traffic does not slow.
  - Efficiency is a rank's own time over the step's."""


def configure(parser: argparse.ArgumentParser) -> None:
    # Upper bounds that no real call nears, and within which no tensor's size overflows.
    size, speed = between(1, 2**28), between(0.001, 1e9)
    add = parser.add_argument
    add("--tokens", type=size, required=True, metavar="N", help="of all ranks together")
    add(
        "--hidden",
        type=between(1, MAX_HIDDEN_SIZE),
        required=True,
        metavar="H",
        help="the hidden size",
    )
    add("--vocab", type=size, required=True, metavar="V", help="of all ranks together")
    add(
        "--ranks",
        type=between(1, MAX_RANKS),
        nargs="+",
        default=[1],
        metavar="R",
        help="default: 1",
    )
    add("--budget", type=read_bytes, metavar="SIZE", help="such as 512MiB (default: the library's)")
    for flag, *choices in (
        ("--dtype", "bfloat16", "float16", "float32"),
        ("--reduction", "mean", "sum", "none"),
        ("--hidden-mode", "replicated", "sequence", "partial"),
    ):
        add(flag, choices=choices, default=choices[0], help=_DEFAULT)
    add("--frozen-head", action="store_true", help="the weight gets no gradient")

    model = parser.add_argument_group("a model of the time, given --shard-ms or --tflops")
    add = model.add_mutually_exclusive_group().add_argument
    add("--shard-ms", type=speed, nargs="+", metavar="MS", help="a shard's step alone, for each R")
    add("--tflops", type=speed, help="the rate that a GPU sustains in products")
    add = model.add_argument
    add("--link", choices=links.PRESETS, help="default: nvlink4")
    add("--bandwidth", type=speed, metavar="GB/S", help="each way, in place of the link's")
    add("--latency", type=between(0.0, 1e9), metavar="US", help="of a hop, in place of the link's")
    parser.set_defaults(check=_check, run=run)


def _check(given: argparse.Namespace) -> None:
    for ranks in given.ranks:
        if given.hidden_mode == "sequence" and given.tokens % ranks:
            raise CommandError(
                f"--hidden-mode sequence needs equal slices, but {ranks} ranks "
                f"do not divide {given.tokens} tokens"
            )
    if given.shard_ms and len(given.shard_ms) != len(given.ranks):
        raise CommandError(
            f"--shard-ms needs a time for each of --ranks, which is {len(given.ranks)}, "
            f"got {len(given.shard_ms)}; --tflops serves any number"
        )
    for name in "link", "bandwidth", "latency":
        if getattr(given, name) is not None and not (given.shard_ms or given.tflops):
            raise CommandError(f"--{name} needs --shard-ms or --tflops, to model the time from")


def run(given: argparse.Namespace) -> None:
    _check(given)
    steps = [
        forecast(
            given.tokens,
            given.hidden,
            given.vocab,
            ranks,
            budget=given.budget,
            dtype=getattr(torch, given.dtype),
            reduction=given.reduction,
            hidden_mode=given.hidden_mode,
            frozen_head=given.frozen_head,
        )
        for ranks in given.ranks
    ]
    print(
        f"{given.tokens:,} tokens, hidden size {given.hidden:,}, {given.vocab:,} classes: "
        f"{given.dtype}, {given.reduction}, {given.hidden_mode}"
        + ", frozen head"
        * given.frozen_head
    )
    print("For each rank, on Hopper GPUs, with no token ignored.\n")
    _print_table([_work(step) | _traffic(step) for step in steps])
    if given.shard_ms or given.tflops:
        _print_model(steps, given)


def _work(step: Forecast) -> _Column:
    return {
        "ranks": str(step.ranks),
        "classes": f"{step.classes:,}",
        "schedule": ("streamed" if step.plan.streamed else "kept") + ", packed" * step.plan.packed,
        "tokens in a chunk": f"{step.plan.chunk:,}",
        "classes recomputed": f"{step.classes - step.plan.kept:,}",
        "memory, at most": show_bytes(step.memory),
        "budget": show_bytes(step.budget),
        "budget holds": "yes" if step.memory <= step.budget else "NO",
        "matrix products": f"{step.products:.3g}",
        "their TFLOP": f"{step.operations / 1e12:.4g}",
    }


def _traffic(step: Forecast) -> _Column:
    """How often each collective is sent, and the bytes that a rank puts in each time."""
    entries: dict[str, list[str]] = {}
    for (collective, content, size, _), count in Counter(step.messages).items():
        entries.setdefault(f"{collective} of {content}", []).append(f"{count} x {show_bytes(size)}")
    return {label: " + ".join(terms) for label, terms in entries.items()}


def _print_model(steps: list[Forecast], given: argparse.Namespace) -> None:
    link = links.PRESETS[given.link or "nvlink4"]
    if given.bandwidth is not None:
        link = link._replace(bandwidth=given.bandwidth * 1e9, basis="the bandwidth as given")
    if given.latency is not None:
        link = link._replace(latency=given.latency / 1e6)
    own_ms = given.shard_ms or [step.operations / given.tflops / 1e9 for step in steps]

    print("\nA model, not a measurement. It assumes:")
    print(f"  - {link.bandwidth / 1e9:g} GB/s and {link.latency * 1e6:g} us a hop: {link.basis}.")
    if given.tflops:
        print(f"  - Products run at {given.tflops:g} TFLOP/s, and a rank does nothing else.")
    if given.hidden_mode == "partial":
        print("  - The sum of dX, which the caller makes, is no part of the step.")
    print(_ASSUMPTIONS, end="\n\n")
    _print_table([_times(step, ms, link) for step, ms in zip(steps, own_ms, strict=True)])


def _times(step: Forecast, own_ms: float, link: links.Link) -> _Column:
    exposed_ms = 1e3 * links.exposed_seconds(step, step.operations / (own_ms / 1e3), link)
    return {
        "ranks": str(step.ranks),
        "a rank's own time, ms": f"{own_ms:.2f}",
        "exposed traffic, ms": f"{exposed_ms:.2f}",
        "modelled step, ms": f"{own_ms + exposed_ms:.2f}",
        "modelled efficiency": f"{own_ms / (own_ms + exposed_ms):.0%}",
    }


def _print_table(columns: list[_Column]) -> None:
    widths = [max(map(len, column.values())) + 2 for column in columns]
    for label in dict.fromkeys(label for column in columns for label in column):
        entries = (column.get(label, "-") for column in columns)
        print(f"{label:22}", *map(str.rjust, entries, widths), sep="")
