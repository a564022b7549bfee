"""This package holds the commands of `vp-xent`, which is also `python -m vp_xent`."""

from collections.abc import Sequence

from vp_xent import __version__
from vp_xent.cli import plan, train, verify
from vp_xent.cli.usage import CommandError, Parser, complain


def main(arguments: Sequence[str] | None = None, *, only_check: bool = False) -> int:
    """Run a command. With `only_check`, a launcher finds a mistake before it starts the ranks."""
    parser = Parser(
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
        return complain(f"vp_xent {parsed.command}", str(error), 1)
    return 0
