"""`vp-xent`, or `python -m vp_xent`. The trainer uses the library's public names only."""

import argparse
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from vp_xent import __version__
from vp_xent.cli import plan, train, verify
from vp_xent.cli.errors import CommandError


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """Without the usage, which would bury the one line that matters."""
        if not _speaks():
            self.exit(0)
        self.exit(2, f"{self.prog.removeprefix('python -m ')}: {message} (see --help)\n")


def main(arguments: Sequence[str] | None = None, *, only_check: bool = False) -> int:
    """`only_check` lets a launcher find a mistake once, before it starts the ranks."""
    parser = _Parser(
        prog="python -m vp_xent", description="A fused, vocabulary-parallel head and loss."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in ("train", train), ("plan", plan), ("verify", verify):
        module.configure(commands.add_parser(name, help=module.__doc__, description=module.__doc__))
    parsed = parser.parse_args(arguments)
    try:
        (parsed.check if only_check else parsed.run)(parsed)
    except CommandError as error:
        if _speaks():
            print(f"vp_xent {parsed.command}: {error}", file=sys.stderr)
            return 1
    return 0


def _speaks() -> bool:
    """A node's other ranks exit with 0, or torchrun could end the first before it has spoken."""
    return os.environ.get("LOCAL_RANK", "0") == "0"
