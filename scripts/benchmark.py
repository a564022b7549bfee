#!/usr/bin/env python3
"""Time, peak memory and error of a forward and backward step, for vp_xent and its peers.

    scripts/benchmark.py --json results.json --plot results.svg
    scripts/benchmark.py gemma-2b 4096,2048,50000 --option softcap=30
    scripts/benchmark.py llama-8b --logits
    scripts/benchmark.py --load results.json --plot results.png
    torchrun --nproc-per-node 8 scripts/benchmark.py llama-8b

Time is given over that of the floor: the bare matrix products, or with --logits one read and one
copy. Errors are relative, in the 2-norm, against float64. Under torchrun V is split over the ranks,
but a /tp8 shape is already a shard, and each rank holds one of that size.
"""

import argparse
import json
import os
import shlex
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # measure this checkout

import torch

from benchmarking import measure, plot
from benchmarking.flags import UsageError, parse
from benchmarking.peers import OURS
from benchmarking.problem import DEFAULT_SHAPES, Problem, Shape
from benchmarking.report import FLOOR, Report
from benchmarking.team import Failure, Team, assembled


def main(arguments: Sequence[str]) -> int:
    """Returns 1 if vp_xent could not be measured. A peer's failure is only a row of the table."""
    try:
        flags = parse(arguments, __doc__)
        if flags.load:
            _redraw(flags.load, flags.plot)
            return 0
    except UsageError as error:
        if os.environ.get("LOCAL_RANK", "0") != "0":
            return 0  # a failure here would have torchrun end the first rank before it has spoken
        print(f"benchmark: {error}", file=sys.stderr)
        return 2

    with assembled() as team:
        world = team.world
        launcher = f"torchrun --nproc-per-node {world.size} " * (world.group is not None)
        command = launcher + shlex.join(["scripts/benchmark.py", *arguments])
        report = Report(world, flags.settings, command, flags.json)
        shapes = [
            shape._replace(vocab=shape.vocab * world.size) if shape.is_shard else shape
            for shape in flags.shapes or DEFAULT_SHAPES
        ]
        for shape in shapes:
            _measure(shape, flags, team, report)
        if flags.trace:  # last, because launches stay slower once the profiler has run
            measure.trace(_problem(shapes[0], flags, team), team, flags.trace)
    if report.record["warning"]:
        report.say(f"\n{report.record['warning']}")
    if world.rank != 0:
        return 0
    if flags.plot:
        plot.draw([report.record], flags.plot)
    failed = [row["peer"] for row in report.rows if "failure" in row]
    return int(any(name.startswith((OURS, FLOOR)) for name in failed))


def _measure(shape: Shape, flags: argparse.Namespace, team: Team, report: Report) -> None:
    report.begin(shape)
    torch.compiler.reset()  # or compiled peers would meet a second shape with slower, dynamic code
    try:
        problem = team.attempt(partial(_problem, shape, flags, team))
        bench = team.attempt(partial(measure.Bench, problem, team, flags.rounds, flags.burst))
        report.add(shape, FLOOR, team.attempt(bench.floor))
    except Failure as failure:
        report.add(shape, FLOOR, {"failure": str(failure)})
        return
    for name in flags.peers or _suitable_peers(flags, team.world.group is not None):
        try:
            figures = team.attempt(partial(bench.peer, flags.known[name]))
        except Failure as failure:
            figures = {"failure": str(failure)}
        report.add(shape, name, {"exact": flags.known[name].exact, **figures})


def _problem(shape: Shape, flags: argparse.Namespace, team: Team) -> Problem:
    # Even alone, a shard is given a group, so that the cost of calling collectives counts.
    group = team.group if shape.is_shard else team.world.group
    problem: Problem = flags.problem(shape, flags.settings, team.world.device, group)
    return problem


def _suitable_peers(flags: argparse.Namespace, sharded: bool) -> list[str]:
    return [
        name
        for name, peer in flags.known.items()
        if name.startswith(OURS)
        or (flags.settings.plain and (peer.shards if sharded else peer.alone))
    ]


def _redraw(files: list[Path], picture: Path) -> None:
    try:
        plot.draw([json.loads(file.read_text()) for file in files], picture)
    except OSError as error:
        raise UsageError(str(error)) from None
    except (KeyError, TypeError, ValueError) as error:
        raise UsageError(f"--load takes files that --json has saved: {error!r}") from None


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
