"""Show a step's schedule, memory and traffic, and model its time on many GPUs. Needs no GPU."""

import argparse
from collections import Counter
from typing import NamedTuple

import torch

from vp_xent.cli.forecast import ALL_GATHER, ALL_REDUCE, Forecast, Message, forecast
from vp_xent.cli.usage import CommandError, between, read_bytes, show_bytes
from vp_xent.config import MAX_HIDDEN_SIZE, MAX_RANKS

_Column = dict[str, str]  # maps a row's label to its entry, for one number of ranks


class Link(NamedTuple):
    bandwidth: float  # bytes a second, in each direction
    latency: float  # seconds for each hop
    basis: str


_LINKS = {
    "nvlink4": Link(360e9, 2e-6, "NVLink 4 at 80% of 450 GB/s, on one fabric (most end at 8 GPUs)"),
    "ib400": Link(45e9, 5e-6, "InfiniBand at 90% of 400 Gb/s, with every hop through one port"),
}


def configure(parser: argparse.ArgumentParser) -> None:
    # No real call nears these upper bounds, and within them no tensor's size overflows.
    size, speed = between(1, 2**28), between(0.001, 1e9)
    add, hidden, ranks = parser.add_argument, between(1, MAX_HIDDEN_SIZE), between(1, MAX_RANKS)
    add("--tokens", type=size, required=True, metavar="N", help="the tokens of all ranks together")
    add("--hidden", type=hidden, required=True, metavar="H", help="the hidden size")
    add("--vocab", type=size, required=True, metavar="V", help="the classes of all ranks together")
    add("--ranks", type=ranks, nargs="+", default=[1], metavar="R", help="default: 1")
    add("--budget", type=read_bytes, metavar="SIZE", help="such as 512MiB (default: the library's)")
    for flag, *choices in (
        ("--dtype", "bfloat16", "float16", "float32"),
        ("--reduction", "mean", "sum", "none"),
        ("--hidden-mode", "replicated", "sequence", "partial"),
    ):
        add(flag, choices=choices, default=choices[0], help="default: %(default)s")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--frozen-head", action="store_true", help="the weight gets no gradient")
    add("--grad-buffer", action="store_true", help="dW is added to a weight_grad_buffer")

    model = parser.add_argument_group("a model of the time, given --shard-ms or --tflops")
    add = model.add_mutually_exclusive_group().add_argument
    add("--shard-ms", type=speed, nargs="+", metavar="MS", help="a shard's step alone, for each R")
    add("--tflops", type=speed, help="the rate that a GPU sustains in GEMMs")
    add = model.add_argument
    add("--link", choices=_LINKS, help="default: nvlink4")
    add("--bandwidth", type=speed, metavar="GB/S", help="each way, in place of the link's")
    add("--latency", type=between(0.0, 1e9), metavar="US", help="of a hop, in place of the link's")
    parser.set_defaults(check=_check, run=run)


def _check(flags: argparse.Namespace) -> None:
    for ranks in flags.ranks:
        if flags.hidden_mode == "sequence" and flags.tokens % ranks:
            raise CommandError(
                f"--hidden-mode sequence needs equal slices, but {ranks} ranks "
                f"do not divide {flags.tokens} tokens"
            )
    if flags.shard_ms and len(flags.shard_ms) != len(flags.ranks):
        raise CommandError(
            f"--shard-ms needs a time for each of --ranks, which is {len(flags.ranks)}, "
            f"got {len(flags.shard_ms)}; --tflops works for any number"
        )
    for name in "link", "bandwidth", "latency":
        if getattr(flags, name) is not None and not (flags.shard_ms or flags.tflops):
            raise CommandError(f"--{name} needs --shard-ms or --tflops, to model the time from")


def run(flags: argparse.Namespace) -> None:
    _check(flags)
    steps = [
        forecast(
            flags.tokens,
            flags.hidden,
            flags.vocab,
            ranks,
            budget=flags.budget,
            dtype=getattr(torch, flags.dtype),
            reduction=flags.reduction,
            hidden_mode=flags.hidden_mode,
            frozen_head=flags.frozen_head,
            grad_buffer=flags.grad_buffer,
        )
        for ranks in flags.ranks
    ]
    shape = f"{flags.tokens:,} tokens, hidden size {flags.hidden:,}, {flags.vocab:,} classes"
    head = ", frozen head" * flags.frozen_head + ", weight_grad_buffer" * flags.grad_buffer
    print(f"{shape}: {flags.dtype}, {flags.reduction}, {flags.hidden_mode}{head}")
    print("The figures are for each rank, on Hopper GPUs, with no token ignored.\n")
    _print_table([_work(step) | _traffic(step) for step in steps])
    if flags.shard_ms or flags.tflops:
        _print_model(steps, flags)


def _work(step: Forecast) -> _Column:
    return {
        "ranks": str(step.ranks),
        "classes": f"{step.classes:,}",
        "schedule": step.schedule,
        "block-scaled accumulator": "yes" if step.plan.block_scaled else "no",
        "tokens in a chunk": f"{step.plan.chunk_size:,}",
        "classes recomputed": f"{step.recomputed:,}",
        "memory, at most": show_bytes(step.memory),
        "budget": show_bytes(step.budget),
        "budget holds": "yes" if step.memory <= step.budget else "NO",
        "GEMMs": f"{step.gemms:.3g}",
        "TFLOP": f"{step.flops / 1e12:.4g}",
    }


def _traffic(step: Forecast) -> _Column:
    """Show how often each collective is sent, and the bytes that a rank puts in each time."""
    entries: dict[str, list[str]] = {}
    for message, count in Counter(x._replace(beside=0) for x in step.messages).items():
        label = f"{message.collective} of {message.content}"
        entries.setdefault(label, []).append(f"{count} x {show_bytes(message.size)}")
    return {label: " + ".join(terms) for label, terms in entries.items()}


def _print_model(steps: list[Forecast], flags: argparse.Namespace) -> None:
    link = _LINKS[flags.link or "nvlink4"]
    if flags.bandwidth is not None:
        link = link._replace(bandwidth=flags.bandwidth * 1e9, basis="the bandwidth as given")
    if flags.latency is not None:
        link = link._replace(latency=flags.latency / 1e6)
    own_ms = flags.shard_ms or [step.flops / flags.tflops / 1e9 for step in steps]

    print("\nA model, not a measurement. It assumes:")
    print(f"  - {link.bandwidth / 1e9:g} GB/s and {link.latency * 1e6:g} us a hop: {link.basis}.")
    if flags.tflops:
        print(f"  - GEMMs run at {flags.tflops:g} TFLOP/s, and a rank does nothing else.")
    if flags.hidden_mode == "partial":
        print("  - The caller reduces dX, and that is no part of the step.")
    print(
        "  - Collectives are rings. dX's reduction overlaps wgrad, and a later chunk's all-gather"
    )
    print("    of hidden overlaps one GEMM. All other all-gathers are exposed.")
    print("  - A rank's own time is spread evenly over its GEMMs, which the traffic does not slow.")
    print("  - Efficiency is a rank's own time over the step's.\n")
    _print_table([_times(step, ms, link) for step, ms in zip(steps, own_ms, strict=True)])


def _times(step: Forecast, own_ms: float, link: Link) -> _Column:
    """Add to a rank's own time the part of each collective that outlasts the GEMM beside it."""
    exposed_ms = sum(
        max(1e3 * ring_seconds(message, step.ranks, link) - own_ms * message.beside / step.flops, 0)
        for message in step.messages
    )
    return {
        "ranks": str(step.ranks),
        "a rank's own time, ms": f"{own_ms:.2f}",
        "exposed traffic, ms": f"{exposed_ms:.2f}",
        "modelled step, ms": f"{own_ms + exposed_ms:.2f}",
        "modelled efficiency": f"{own_ms / (own_ms + exposed_ms):.0%}",
    }


def ring_seconds(message: Message, ranks: int, link: Link) -> float:
    """Time a ring, whose hops each pass on one rank's part. An all-reduce goes round twice."""
    part = message.size if message.collective == ALL_GATHER else message.size / ranks
    hops = (ranks - 1) * (2 if message.collective == ALL_REDUCE else 1)
    return hops * (link.latency + part / link.bandwidth)


def _print_table(columns: list[_Column]) -> None:
    widths = [max(map(len, column.values())) + 2 for column in columns]
    for label in dict.fromkeys(label for column in columns for label in column):
        entries = (column.get(label, "-") for column in columns)
        print(f"{label:28}", *map(str.rjust, entries, widths), sep="")
