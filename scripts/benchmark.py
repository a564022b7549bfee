#!/usr/bin/env python3
"""Measure the time, peak memory and error of a training step, for vp_xent and its peers.

    scripts/benchmark.py --json results.json --plot results.svg
    scripts/benchmark.py gemma-2b 4096,2048,50000 --option softcap=30
    scripts/benchmark.py llama-8b --budgets 256MiB,1GiB,4GiB --plot budgets.svg
    scripts/benchmark.py llama-8b --logits
    scripts/benchmark.py llama-8b --call sft
    scripts/benchmark.py llama-1b --teacher 4096
    scripts/benchmark.py --load results.json --plot results.png
    torchrun --nproc-per-node 8 scripts/benchmark.py llama-8b

Time is given over that of the floor: the bare GEMMs, or with --logits one read and one
copy. Errors are relative, in the 2-norm, against float64. Under torchrun V is split over the ranks,
but a /tp8 shape is already a shard, and each rank holds one of that size.
"""

import argparse
import ast
import json
import math
import os
import shlex
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import fields, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NoReturn

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # measure this checkout

import torch

from benchmarking.measure import Bench, Failure, Team, assembled, trace
from benchmarking.peers import DISTILLATION_PEERS, LOGITS_PEERS, OURS, PEERS, TRAINER_PEERS, Peer
from benchmarking.problem import (
    DEFAULT_SHAPES,
    OPTIONS,
    SHAPES,
    DistillationProblem,
    LogitsProblem,
    Problem,
    Settings,
    Shape,
    TrainerProblem,
)
from benchmarking.report import FLOOR, Report, draw
from vp_xent.cli.usage import Parser, complain, number, positive_int, read_bytes
from vp_xent.config import MAX_TOP_K


def main(arguments: Sequence[str]) -> int:
    """Return 1 if vp_xent could not be measured. A peer's failure is only a row of the table."""
    flags = _parse(arguments)
    if flags.load:
        return _redraw(flags.load, flags.plot)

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
            trace(_problem(shapes[0], flags, team), team, flags.trace)
    if report.record["warning"]:
        report.say(f"\n{report.record['warning']}")
    if world.rank != 0:
        return 0
    if flags.plot:
        draw([report.record], flags.plot)
    failed = [row["peer"] for row in report.rows if "failure" in row]
    return int(any(name.startswith((OURS, FLOOR)) for name in failed))


def _measure(shape: Shape, flags: argparse.Namespace, team: Team, report: Report) -> None:
    report.begin(shape)
    torch.compiler.reset()  # or compiled peers would meet a second shape with slower, dynamic code
    try:
        problem = team.attempt(partial(_problem, shape, flags, team))
        bench = team.attempt(partial(Bench, problem, team, flags.rounds, flags.burst))
        report.add(shape, FLOOR, team.attempt(bench.floor))
    except Failure as failure:
        report.add(shape, FLOOR, {"failure": str(failure)})
        return
    names = flags.peers or _suitable_peers(flags, team.world.group is not None)
    runs: list[tuple[str, Peer, dict[str, float]]] = [
        (name, flags.known[name], {}) for name in names
    ]
    for text, budget in flags.budgets.items():
        ours = Peer({"memory_budget": budget}, shards=True)
        runs.append((f"{OURS} {text}", ours, {"budget_gib": budget / 2**30}))
    for name, peer, more in runs:
        try:
            figures = team.attempt(partial(bench.peer, peer))
        except Failure as failure:
            figures = {"failure": str(failure)}
        report.add(shape, name, {"exact": peer.exact, **more, **figures})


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


def _redraw(files: list[Path], picture: Path) -> int:
    try:
        draw([json.loads(file.read_text()) for file in files], picture)
    except OSError as error:
        return complain("benchmark.py", str(error), 2)
    except (KeyError, TypeError, ValueError) as error:
        return complain("benchmark.py", f"--load takes files that --json has saved: {error!r}", 2)
    return 0


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    """Parse and check the flags. Those that say what is computed are gathered in `.settings`."""
    parser = _parser()
    flags = parser.parse_args(arguments)
    flags.options = dict(flags.options)
    flags.settings = Settings(*(getattr(flags, field.name) for field in fields(Settings)))
    if flags.plot and flags.plot.suffix not in (".svg", ".png"):
        parser.error(f"--plot must end in .svg or .png, got {flags.plot}")
    if flags.plot and not find_spec("matplotlib"):
        parser.error("--plot needs matplotlib: pip install '.[benchmark]'")
    if flags.load:
        if not flags.plot or flags.shapes or flags.json or flags.trace:
            parser.error("--load measures nothing: give it --plot and no shape or other file")
        return flags
    if not flags.shapes and not torch.cuda.is_available():
        parser.error("there is no GPU, so give a small shape, such as 256,64,1000")
    if flags.graph and not torch.cuda.is_available():
        parser.error("--graph needs a GPU")
    if flags.grad_buffer and flags.num_gemms < 3:
        parser.error("--grad-buffer needs a head that requires a gradient")
    if flags.logits and (
        flags.num_gemms == 2 or flags.bias or flags.grad_buffer or flags.settings.stats
    ):
        parser.error("--logits has no head and no statistics: give it only the loss's options")
    if flags.budgets and (flags.logits or flags.call or flags.teacher):
        parser.error("--budgets sweeps the plain call. Otherwise give --option memory_budget=SIZE")
    if "hidden_mode" in flags.options and (
        flags.options["hidden_mode"] == "partial" or flags.logits or flags.call or flags.teacher
    ):
        parser.error("--option hidden_mode takes replicated or sequence, for the plain call")
    flags.problem, flags.known = (LogitsProblem, LOGITS_PEERS) if flags.logits else (Problem, PEERS)
    if flags.call:
        if flags.logits or flags.bias or flags.grad_buffer or flags.settings.stats:
            parser.error("--call chooses its own statistics, on a head without a bias or a buffer")
        flags.problem, flags.known = TrainerProblem, TRAINER_PEERS
    if flags.teacher:
        if flags.logits or flags.bias or flags.grad_buffer or flags.settings.stats or flags.call:
            parser.error("--teacher takes no statistics, and a head without a bias or a buffer")
        flags.problem, flags.known = DistillationProblem, DISTILLATION_PEERS
    elif flags.beta:
        parser.error("--beta needs --teacher")
    for name in flags.peers or ():
        if name not in flags.known:
            parser.error(f"argument --peers: must be among {', '.join(flags.known)}, got {name!r}")

    # The library knows best which options it takes, so it judges a tiny call on the CPU.
    options = dict(flags.options)
    if options.get("backend") == "triton" and torch.cuda.is_available():
        del options["backend"]
    if options:
        settings = replace(flags.settings, options=options)
        try:
            flags.problem(Shape("", 2, 1, MAX_TOP_K), settings, torch.device("cpu"), None).ours()
        except (TypeError, ValueError) as error:
            parser.error(f"argument --option: {error}")
    return flags


def _parser() -> Parser:
    parser = Parser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    seconds = number(float, lambda value: 0 < value < math.inf, "a positive number")
    fraction = number(float, lambda value: 0 <= value < 1, "at least 0 and below 1")

    add = parser.add_argument
    shapes = f"N,H,V, or one of {', '.join(SHAPES)} (default: the first five)"
    add("shapes", nargs="*", type=_shape, metavar="SHAPE", help=shapes)
    peers = (
        f"some of {', '.join(PEERS)}; with --logits, of {', '.join(LOGITS_PEERS)}; "
        f"with --call, of {', '.join(TRAINER_PEERS)}; "
        f"with --teacher, of {', '.join(DISTILLATION_PEERS)} "
        "(default: all that can do the step)"
    )
    add("--peers", type=_peers, metavar="A,B", help=peers)
    budgets = "also time vp_xent with each of these memory budgets, which --plot joins in a line"
    add("--budgets", type=_budgets, default={}, metavar="SIZE,SIZE", help=budgets)
    add("--rounds", type=positive_int, default=5, help="pairs of bursts (default: %(default)s)")
    add("--burst", type=seconds, default=0.3, metavar="SECONDS", help="default: %(default)s")

    group = parser.add_argument_group("the step")
    dtypes = "bfloat16", "float16", "float32"
    group.add_argument("--dtype", choices=dtypes, default=dtypes[0], help="default: %(default)s")
    group.add_argument("--logits", action="store_true", help="the loss alone, on logits that exist")
    calls = "fine-tuning that logs entropy and accuracy, or GRPO with an entropy bonus"
    group.add_argument("--call", choices=("sft", "rl"), help=calls)
    teacher = "distil from a teacher with this larger hidden size"
    group.add_argument("--teacher", type=positive_int, default=0, metavar="H", help=teacher)
    beta = number(float, lambda value: 0 <= value <= 1, "from 0 to 1")
    group.add_argument("--beta", type=beta, default=0.0, help="0 is the forward KL (default)")
    group.add_argument(
        "--ignored",
        type=fraction,
        default=0.0,
        metavar="FRACTION",
        help="of labels, but not of the floor's tokens",
    )
    add = group.add_mutually_exclusive_group().add_argument
    num_gemms: dict[str, Any] = {"dest": "num_gemms", "action": "store_const", "default": 3}
    add("--frozen", const=2, help="no gradient for the head: two GEMMs", **num_gemms)
    add("--no-grad", const=1, help="forward only: one GEMM", **num_gemms)

    add = parser.add_argument_group("the step, for vp_xent only").add_argument
    add("--bias", action="store_true", help="give the head a bias")
    add("--grad-buffer", action="store_true", help="add dW to a weight_grad_buffer")
    add("--graph", action="store_true", help="time a CUDA graph of it, which leaves the host out")
    add("--logprob", action="store_true", help="call linear_token_stats")
    add("--entropy", action="store_true", help="likewise, with the entropy")
    candidates = "likewise, with K random ids"
    add("--candidates", type=positive_int, default=0, metavar="K", help=candidates)
    options = f"repeatable: {', '.join(OPTIONS)}. A size may be written as 512MiB"
    repeated: dict[str, Any] = {"dest": "options", "action": "append", "default": []}
    add("--option", type=_option, metavar="NAME=VALUE", help=options, **repeated)

    add = parser.add_argument_group("files").add_argument
    add("--json", type=_output, metavar="FILE", help="save the results, after every row")
    add("--plot", type=_output, metavar="FILE", help="draw time against memory, as .svg or .png")
    add("--trace", type=_output, metavar="FILE", help="save a Chrome trace of the first shape")
    add("--load", type=Path, nargs="+", metavar="FILE", help="plot these saved results instead")
    return parser


def _shape(text: str) -> Shape:
    with suppress(ValueError):
        tokens, width, vocab = map(int, text.split(","))
        if min(tokens, width, vocab) > 0:
            return Shape(text, tokens, width, vocab)
    if text not in SHAPES:
        _reject(text, f"three positive sizes N,H,V or one of {', '.join(SHAPES)}")
    return SHAPES[text]


def _peers(text: str) -> list[str]:
    return list(dict.fromkeys(text.split(",")))


def _budgets(text: str) -> dict[str, int]:
    return {size: read_bytes(size) for size in text.split(",")}


def _option(text: str) -> tuple[str, Any]:
    name, _, value = text.partition("=")
    if name not in OPTIONS or not value:
        _reject(text, f"NAME=VALUE, for one of {', '.join(OPTIONS)}")
    with suppress(ValueError, SyntaxError):
        return name, read_bytes(value) if name == "memory_budget" else ast.literal_eval(value)
    return name, value


def _output(text: str) -> Path:
    file = Path(text)
    if file.is_dir() or not file.parent.is_dir() or not os.access(file.parent, os.W_OK):
        _reject(text, "a file in a folder that can be written")
    return file


def _reject(text: str, wanted: str) -> NoReturn:
    raise argparse.ArgumentTypeError(f"must be {wanted}, got {text!r}")


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
