"""Compare the library with float64 on this machine, alone or on torchrun's ranks."""

import argparse
import platform
from collections import defaultdict
from importlib import metadata

import torch
import torch.distributed as dist

from vp_xent import __version__, kernels
from vp_xent.cli import ranks
from vp_xent.cli.errors import CommandError
from vp_xent.cli.trials import BF16, FP16, FP32, TRIALS, Bench, Errors
from vp_xent.distributed import collectives
from vp_xent.kernels.selection import running_backend

_ALLOWED = {BF16: Errors(2e-5, 4.5e-3), FP16: Errors(2e-5, 8e-4), FP32: Errors(2e-5, 2e-5)}
_ALLOWED_IN_TF32 = Errors(2e-3, 2e-3)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--backend", choices=kernels.BACKENDS, default="auto", help="default: auto")
    parser.set_defaults(check=lambda _: None, run=run)


def run(arguments: argparse.Namespace) -> None:
    with ranks.joined() as world:
        failures = _verify(world, arguments.backend)
    if failures:
        raise CommandError(f"{failures} of {len(TRIALS)} results are off the float64 reference")


def _verify(world: ranks.World, backend: str) -> int:
    def say(label: str, line: str) -> None:
        if world.rank == 0:
            print(f"{label:<9}{line}", flush=True)

    def say_by_rank(label: str, own: str) -> list[str]:
        holders = defaultdict(list)
        for rank, line in enumerate(_from_each(own, world)):
            holders[line].append(str(rank))
        for line, alike in holders.items():
            say(label, line + f" (rank {', '.join(alike)})" * (len(holders) > 1))
        return list(holders)

    say_by_rank("versions", _versions(world))
    say("ranks", ranks.describe(world))
    say_by_rank("device", _device(world))
    try:
        chosen = kernels.choose(backend, world.device, BF16)
        chosen = running_backend(chosen, world.device, None, backend == "triton")
    except ValueError as error:
        chosen = str(error)
    if not set(say_by_rank("backend", chosen)) <= {"torch", "triton", "gluon"}:
        raise CommandError("the ranks need one backend that serves them all: try --backend torch")

    say("", f"{'':<42}{'values':<19}gradients")
    failures = 0
    for name, dtype, trial in TRIALS:
        errors = torch.tensor(trial(Bench(world, dtype, backend)), device=world.device)
        if world.group is not None:
            dist.all_reduce(errors, dist.ReduceOp.MAX, world.group)
        allowed = _ALLOWED_IN_TF32 if dtype == FP32 and _uses_tf32(world) else _ALLOWED[dtype]
        pairs = list(zip(errors.tolist(), allowed, strict=True))
        off = any(error > most for error, most in pairs)
        figures = "".join(f"{e:7.1e} {'>' if e > most else '<'} {most:.1e}  " for e, most in pairs)
        kind = str(dtype).removeprefix("torch.")
        say("MISMATCH" if off else "ok", f"{name:<32}{kind:<10}{figures}".rstrip())
        failures += off
    if not failures:
        say("done", f"all {len(TRIALS)} results match the float64 reference")
    return failures


def _from_each(text: str, world: ranks.World) -> list[str]:
    text = text.encode("ascii", "replace").decode()
    if world.group is None:
        return [text]
    return collectives.all_gather_text(text, world.group, world.device)


def _versions(world: ranks.World) -> str:
    def installed(name: str, otherwise: str) -> str:
        try:
            return metadata.version(name)
        except metadata.PackageNotFoundError:
            return otherwise

    found = {
        "vp_xent": __version__,
        "Python": platform.python_version(),
        "torch": torch.__version__,
        "Triton": installed("triton", installed("pytorch-triton", "not installed")),
    }
    if world.device.type == "cuda":
        found["CUDA"] = str(torch.version.cuda)
        if dist.is_nccl_available():
            found["NCCL"] = ".".join(map(str, torch.cuda.nccl.version()))
    return ", ".join(map(" ".join, found.items()))


def _device(world: ranks.World) -> str:
    if world.device.type != "cuda":
        return f"{platform.machine()} CPU with {torch.backends.cpu.get_cpu_capability()}"
    card = torch.cuda.get_device_properties(world.device)
    line = f"{card.name}, sm_{card.major}{card.minor}, {card.total_memory / 2**30:.0f} GiB"
    return line + ", TF32 allowed" * _uses_tf32(world)


def _uses_tf32(world: ranks.World) -> bool:
    return world.device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"
