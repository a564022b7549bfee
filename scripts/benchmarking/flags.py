"""The command line. Whatever can be wrong with it is found before anything is measured."""

import argparse
import ast
import math
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import fields, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NoReturn

import torch

from benchmarking import logits
from benchmarking.peers import PEERS
from benchmarking.problem import OPTIONS, SHAPES, Problem, Settings, Shape
from vp_xent.cli.usage import read_bytes


class UsageError(Exception):
    """A mistake that one line explains."""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(message)


def parse(arguments: Sequence[str], description: str | None) -> argparse.Namespace:
    """The flags, with those that say what is computed gathered in `.settings`."""
    flags = _parser(description).parse_args(arguments)
    flags.options = dict(flags.options)
    flags.settings = Settings(*(getattr(flags, field.name) for field in fields(Settings)))
    if flags.plot and flags.plot.suffix not in (".svg", ".png"):
        raise UsageError(f"--plot must end in .svg or .png, got {flags.plot}")
    if flags.plot and not find_spec("matplotlib"):
        raise UsageError("--plot needs matplotlib: pip install '.[benchmark]'")
    if flags.load:
        if not flags.plot or flags.shapes or flags.json or flags.trace:
            raise UsageError("--load measures nothing: give it --plot and no shape or other file")
        return flags
    if not flags.shapes and not torch.cuda.is_available():
        raise UsageError("there is no GPU, so give a small shape, such as 256,64,1000")
    if flags.graph and not torch.cuda.is_available():
        raise UsageError("--graph needs a GPU")
    if flags.grad_buffer and flags.products < 3:
        raise UsageError("--grad-buffer needs a head that trains")
    if flags.logits and (
        flags.products == 2 or flags.bias or flags.grad_buffer or flags.settings.stats
    ):
        raise UsageError("--logits has no head and no statistics: give it only the loss's options")
    flags.problem, flags.known = (
        (logits.LogitsProblem, logits.PEERS) if flags.logits else (Problem, PEERS)
    )
    for name in flags.peers or ():
        if name not in flags.known:
            raise UsageError(
                f"argument --peers: must be among {', '.join(flags.known)}, got {name!r}"
            )
    _try_options(flags.problem, flags.settings)
    return flags


def _parser(description: str | None) -> _Parser:
    parser = _Parser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    count = _number(int, lambda n: n > 0, "a positive integer")
    seconds = _number(float, lambda s: 0 < s < math.inf, "a positive number")
    fraction = _number(float, lambda f: 0 <= f < 1, "at least 0 and below 1")

    add = parser.add_argument
    shapes = f"N,H,V, or one of {', '.join(SHAPES)} (default: the first five)"
    add("shapes", nargs="*", type=_shape, metavar="SHAPE", help=shapes)
    peers = (
        f"some of {', '.join(PEERS)}; or with --logits, of {', '.join(logits.PEERS)} "
        "(default: all that can do the step)"
    )
    add("--peers", type=_peers, metavar="A,B", help=peers)
    add("--rounds", type=count, default=5, help="pairs of bursts (default: %(default)s)")
    add("--burst", type=seconds, default=0.3, metavar="SECONDS", help="default: %(default)s")

    group = parser.add_argument_group("the step")
    dtypes = "bfloat16", "float16", "float32"
    group.add_argument("--dtype", choices=dtypes, default=dtypes[0], help="default: %(default)s")
    group.add_argument("--logits", action="store_true", help="the loss alone, on logits that exist")
    group.add_argument(
        "--ignored",
        type=fraction,
        default=0.0,
        metavar="FRACTION",
        help="of labels, but not of the floor's tokens",
    )
    add = group.add_mutually_exclusive_group().add_argument
    products: dict[str, Any] = {"dest": "products", "action": "store_const", "default": 3}
    add("--frozen", const=2, help="no gradient for the head: two products", **products)
    add("--no-grad", const=1, help="forward only: one product", **products)

    add = parser.add_argument_group("the step, for vp_xent only").add_argument
    add("--bias", action="store_true", help="give the head a bias")
    add("--grad-buffer", action="store_true", help="add dW to a weight_grad_buffer")
    add("--graph", action="store_true", help="time a CUDA graph of it, which leaves the host out")
    add("--logprob", action="store_true", help="call linear_token_stats")
    add("--entropy", action="store_true", help="likewise, with the entropy")
    add("--candidates", type=count, default=0, metavar="K", help="likewise, with K random ids")
    options = f"repeatable: {', '.join(OPTIONS)}. A size may be written as 512MiB"
    repeated: dict[str, Any] = {"dest": "options", "action": "append", "default": []}
    add("--option", type=_option, metavar="NAME=VALUE", help=options, **repeated)

    add = parser.add_argument_group("files").add_argument
    add("--json", type=_output, metavar="FILE", help="save the results, after every row")
    add("--plot", type=_output, metavar="FILE", help="draw time against memory, as .svg or .png")
    add("--trace", type=_output, metavar="FILE", help="save a Chrome trace of the first shape")
    add("--load", type=Path, nargs="+", metavar="FILE", help="plot these saved results instead")
    return parser


def _try_options(kind: type[Problem], settings: Settings) -> None:
    """The library knows best what it takes, so let it judge a tiny call."""
    options = dict(settings.options)
    if options.get("backend") == "triton" and torch.cuda.is_available():
        del options["backend"]  # that call is on the CPU
    if options:
        probe = replace(settings, options=options)
        try:
            kind(Shape("", 2, 8, 32), probe, torch.device("cpu"), None).ours()
        except (TypeError, ValueError) as error:
            raise UsageError(f"argument --option: {error}") from None


def _shape(text: str) -> Shape:
    with suppress(ValueError):
        tokens, width, vocab = map(int, text.split(","))
        if min(tokens, width, vocab) > 0:
            return Shape(text, tokens, width, vocab)
    if text not in SHAPES:
        _refuse(text, f"three positive sizes N,H,V or one of {', '.join(SHAPES)}")
    return SHAPES[text]


def _peers(text: str) -> list[str]:
    return list(dict.fromkeys(text.split(",")))


def _option(text: str) -> tuple[str, Any]:
    name, _, value = text.partition("=")
    if name not in OPTIONS or not value:
        _refuse(text, f"NAME=VALUE, for one of {', '.join(OPTIONS)}")
    with suppress(ValueError, SyntaxError):
        return name, read_bytes(value) if name == "memory_budget" else ast.literal_eval(value)
    return name, value


def _number(kind: type, valid: Callable[[Any], bool], wanted: str) -> Callable[[str], Any]:
    def number(text: str) -> Any:
        with suppress(ValueError):
            if valid(kind(text)):
                return kind(text)
        _refuse(text, wanted)

    return number


def _output(text: str) -> Path:
    file = Path(text)
    if file.is_dir() or not file.parent.is_dir() or not os.access(file.parent, os.W_OK):
        _refuse(text, "a file in a folder that can be written")
    return file


def _refuse(text: str, wanted: str) -> NoReturn:
    raise argparse.ArgumentTypeError(f"must be {wanted}, got {text!r}")
