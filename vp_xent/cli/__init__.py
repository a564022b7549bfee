"""`python -m vp_xent`. The commands use the library's public names only."""

import argparse
import os
import sys
from collections.abc import Sequence

from vp_xent.cli import train
from vp_xent.cli.errors import CommandError


def main(arguments: Sequence[str] | None = None, *, only_check: bool = False) -> int:
    """`only_check` lets a launcher find a mistake once, before it starts the ranks."""
    parser = argparse.ArgumentParser(
        prog="python -m vp_xent", description="A fused, vocabulary-parallel head and loss."
    )
    commands = parser.add_subparsers(dest="command", required=True)
    train.configure(commands.add_parser("train", help=train.__doc__, description=train.__doc__))
    parsed = parser.parse_args(arguments)
    try:
        (parsed.check if only_check else parsed.run)(parsed)
    except CommandError as error:
        if os.environ.get("LOCAL_RANK", "0") == "0":
            print(f"vp_xent {parsed.command}: {error}", file=sys.stderr)
            return 1
        return 0  # a failure here would have torchrun end the first rank before it has spoken
    return 0
