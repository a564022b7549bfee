"""Compare the library with float64 on this machine, alone or on torchrun's ranks."""

import argparse
import math
import platform
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from importlib import metadata
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

import vp_xent
from vp_xent import __version__, reference
from vp_xent.cli.ranks import World, joined
from vp_xent.cli.usage import CommandError
from vp_xent.distributed import collectives
from vp_xent.kernels import selection
from vp_xent.kernels.selection import running_backend

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
_LOSS_SCALE = 64  # keeps float16 gradients out of the subnormal range


class Errors(NamedTuple):
    """Holds this rank's largest relative errors, in the 2-norm."""

    values: float
    gradients: float


_ALLOWED = {BF16: Errors(2e-5, 4.5e-3), FP16: Errors(2e-5, 8e-4), FP32: Errors(2e-5, 2e-5)}
_ALLOWED_IN_TF32 = Errors(2e-3, 2e-3)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--backend", choices=selection.BACKENDS, default="auto", help="default: auto"
    )
    parser.set_defaults(check=lambda _: None, run=run)


def run(arguments: argparse.Namespace) -> None:
    with joined() as world:
        failures = _verify(world, arguments.backend)
    if failures:
        raise CommandError(f"{failures} of {len(TRIALS)} results are off the float64 reference")


def _verify(world: World, backend: str) -> int:
    """Print the machine's description and a line for each trial. Return how many failed."""

    def say(label: str, line: str) -> None:
        world.say(f"{label:<9}{line}")

    def say_by_rank(label: str, own: str) -> list[str]:
        lines, holders = [own.encode("ascii", "replace").decode()], defaultdict(list)
        if world.group is not None:
            lines = collectives.all_gather_text(lines[0], world.group, world.device)
        for rank, line in enumerate(lines):
            holders[line].append(str(rank))
        for line, alike in holders.items():
            say(label, line + f" (rank {', '.join(alike)})" * (len(holders) > 1))
        return list(holders)

    say_by_rank("versions", _versions(world))
    say("ranks", world.describe())
    say_by_rank("device", _device(world))
    try:
        chosen = selection.choose_backend(backend, world.device, BF16)
        chosen = running_backend(chosen, world.device, None, backend == "triton").name
    except ValueError as error:
        chosen = str(error)
    if not set(say_by_rank("backend", chosen)) <= {"torch", "triton", "gluon"}:
        raise CommandError("the ranks need one backend that they all support: try --backend torch")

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


def _versions(world: World) -> str:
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


def _device(world: World) -> str:
    if world.device.type != "cuda":
        return f"{platform.machine()} CPU with {torch.backends.cpu.get_cpu_capability()}"
    gpu = torch.cuda.get_device_properties(world.device)
    line = f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.total_memory / 2**30:.0f} GiB"
    return line + ", TF32 allowed" * _uses_tf32(world)


def _uses_tf32(world: World) -> bool:
    return world.device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"


class Bench:
    """Holds operands that are the same on every rank, and end in a partial tile in M, N and K."""

    def __init__(self, world: World, dtype: torch.dtype, backend: str) -> None:
        self.world, self.dtype, self.backend = world, dtype, backend
        tokens, width, rows = (2000, 520, 8200) if world.device.type == "cuda" else (400, 40, 2100)
        self.tokens = math.ceil(tokens / world.size) * world.size
        self.shard = vp_xent.VocabShard.split(rows * min(world.size, 8) - 1, world.group)
        self.classes, self.rows = self.shard.vocab_size, slice(self.shard.start, self.shard.stop)
        self.how: dict[str, Any] = {"shard": self.shard, "backend": backend}
        self.logit_bytes = self.tokens * math.ceil(self.classes / world.size) * dtype.itemsize

        self._generator = torch.Generator().manual_seed(0)
        self.hidden = self.uniform(-3, 3, self.tokens, width).to(dtype)
        self.weight = (self.uniform(-3, 3, self.classes, width) / width**0.5).to(dtype)
        self.target = self.uniform(0, self.classes - 1, self.tokens).round().long()
        self.target[::5] = -100

    def uniform(self, least: float, most: float, *shape: int) -> Tensor:
        """Draw uniform numbers, which unlike normal ones have the same bits on any processor."""
        steps = torch.randint(2**16, shape, generator=self._generator)
        return (steps * ((most - least) / 2**16) + least).to(self.world.device)

    def compare(
        self,
        ours: Callable[..., Sequence[Tensor]],
        dense: Callable[..., Sequence[Tensor]],
        *inputs: tuple[Tensor, Any],
        part: Any = ...,
    ) -> Errors:
        """Run forward and backward through `ours` on this rank's shard, and `dense` in float64.

        Each input is a whole tensor and the index of this rank's part. `part` indexes the results.
        """
        own = [whole[index].clone().requires_grad_() for whole, index in inputs]
        exact = [whole.double().requires_grad_() for whole, _ in inputs]
        got, want = ours(*own), dense(*exact)
        grad_outputs = [(_LOSS_SCALE * self.uniform(0.5, 1, *y.shape)).to(self.dtype) for y in want]
        torch.autograd.backward(got, [each[part].to(got[0].dtype) for each in grad_outputs])
        torch.autograd.backward(want, [each.double() for each in grad_outputs])
        gradients = zip(own, exact, inputs, strict=True)
        return Errors(
            max(_error(mine, theirs, part) for mine, theirs in zip(got, want, strict=True)),
            max(_error(mine.grad, theirs.grad, index) for mine, theirs, (_, index) in gradients),
        )


def _error(part: Tensor | None, whole: Tensor | None, index: Any) -> float:
    if part is None or whole is None:
        return math.inf
    # Divide by the part's share of the norm, with a floor: few roundings do not average out.
    share = math.sqrt(max(part.numel() / whole.numel(), 1 / 8))
    error = (part.detach() - whole[index]).norm() / (share * whole.norm())
    return float(error.detach().nan_to_num(math.inf, math.inf))


def _loss(
    bench: Bench, *, memory: float | None = None, sequence_parallel: bool = False, **how: Any
) -> Errors:
    """Try the fused loss. `memory` is the budget, as a fraction of this rank's logits."""
    each, target = bench.tokens // bench.world.size, bench.target
    own = (
        slice(bench.world.rank * each, (bench.world.rank + 1) * each) if sequence_parallel else ...
    )
    reduction = {"reduction": how.pop("reduction", "mean")}
    how |= {**bench.how, "hidden_mode": "sequence" if sequence_parallel else "replicated"}
    how["memory_budget"] = None if memory is None else 2**20 + memory * bench.logit_bytes
    return bench.compare(
        lambda x, w: [vp_xent.linear_cross_entropy(x, w, target, **reduction, **how)],
        lambda x, w: [reference.linear_cross_entropy(x, w, target, **reduction)],
        (bench.hidden, own),
        (bench.weight, bench.rows),
    )


def _options(bench: Bench) -> Errors:
    options: dict[str, Any] = {
        **{"shift": True, "logit_scale": 0.8, "softcap": 30.0, "z_loss": 0.01},
        "temperature": bench.uniform(0.7, 1.3, bench.tokens),
        "token_weight": bench.uniform(0, 2, bench.tokens),
        "class_weight": bench.uniform(0, 2, bench.classes),
        "label_smoothing": 0.1,
    }
    how = options | bench.how
    return bench.compare(
        lambda x, w, b: [vp_xent.linear_cross_entropy(x, w, bench.target, bias=b, **how)],
        lambda x, w, b: [reference.linear_cross_entropy(x, w, bench.target, bias=b, **options)],
        (bench.hidden, ...),
        (bench.weight, bench.rows),
        (bench.uniform(-1, 1, bench.classes).to(bench.dtype), bench.rows),
    )


def _buffered(bench: Bench) -> Errors:
    own, whole = bench.weight[bench.rows].requires_grad_(), bench.weight.double().requires_grad_()
    buffer = torch.zeros_like(own, dtype=torch.float32)
    how: dict[str, Any] = bench.how | {"weight_grad_buffer": buffer}
    for _ in range(2):
        loss = vp_xent.linear_cross_entropy(bench.hidden, own, bench.target, **how)
        loss.backward()
    want = reference.linear_cross_entropy(bench.hidden.double(), whole, bench.target)
    (gradient,) = torch.autograd.grad(want, whole)
    return Errors(_error(loss, want, ...), _error(buffer, 2 * gradient, bench.rows))


def _statistics(bench: Bench) -> Errors:
    candidates = bench.uniform(0, bench.classes - 1, bench.tokens, 3).long()

    def statistics(library: Any, x: Tensor, w: Tensor, **how: Any) -> list[Tensor]:
        how |= {"entropy": True, "top_k": 4, "candidates": candidates}
        got = library.linear_token_stats(x, w, bench.target, **how)
        # Classes within rounding of each other may swap places, so compare their log-probabilities.
        how["candidates"] = got.top_ids
        found = library.linear_token_stats(x.detach(), w.detach(), bench.target, **how)
        best = (got.top_logprobs + found.candidate_logprobs).sum(-1) + got.logprob  # for a gradient
        return [got.logprob, got.lse, got.entropy, got.candidate_logprobs, best]

    return bench.compare(
        partial(statistics, vp_xent, **bench.how),
        partial(statistics, reference),
        (bench.hidden, ...),
        (bench.weight, bench.rows),
    )


def _token_loss(bench: Bench) -> Errors:
    """Try a function that differentiates two statistics, and is weighted by the logged ones."""
    weights = bench.uniform(0.5, 2, bench.tokens)

    def one_token(stats: Any, weight: Tensor) -> Tensor:
        logged = stats.is_top1 + stats.mean_logit.tanh() - stats.log_sum_sq_prob
        loss: Tensor = (weight + logged) * (0.1 * stats.entropy - stats.logprob)
        return loss

    def token_loss(library: Any, x: Tensor, w: Tensor, **how: Any) -> list[Tensor]:
        how |= dict.fromkeys(("entropy", "is_top1", "mean_logit", "log_sum_sq_prob"), True)
        return [library.linear_token_loss(x, w, bench.target, one_token, weights, **how)[0]]

    return bench.compare(
        partial(token_loss, vp_xent, memory_budget=2**20 + 0.9 * bench.logit_bytes, **bench.how),
        partial(token_loss, reference),
        (bench.hidden, ...),
        (bench.weight, bench.rows),
    )


def _distillation(bench: Bench, **options: Any) -> Errors:
    teacher = vp_xent.Teacher(bench.hidden.flip(1)[:, 8:], bench.weight[:, 8:].clone())
    own = teacher._replace(weight=teacher.weight[bench.rows])
    exact = vp_xent.Teacher(teacher.hidden.double(), teacher.weight.double())
    how = options | bench.how
    how["memory_budget"] = 2**20 + 3 * bench.logit_bytes
    return bench.compare(
        lambda x, w: [vp_xent.linear_distillation_loss(x, w, bench.target, own, **how).loss],
        lambda x, w: [reference.linear_distillation_loss(x, w, bench.target, exact, **options)[0]],
        (bench.hidden, ...),
        (bench.weight, bench.rows),
    )


def _on_logits(bench: Bench) -> Errors:
    how: dict[str, Any] = bench.how | {"label_smoothing": 0.1}
    return bench.compare(
        lambda z: [vp_xent.cross_entropy(z, bench.target, inplace_backward=True, **how)],
        lambda z: [F.cross_entropy(z, bench.target, label_smoothing=0.1)],
        (F.linear(bench.hidden, bench.weight), (..., bench.rows)),
    )


def _softmax(bench: Bench) -> Errors:
    return bench.compare(
        lambda z: [vp_xent.softmax(z, **bench.how), vp_xent.log_softmax(z, **bench.how)],
        lambda z: [z.softmax(-1), z.log_softmax(-1)],
        (bench.uniform(-6, 6, 64, bench.classes).to(bench.dtype), (..., bench.rows)),
        part=(..., bench.rows),
    )


def _modules(bench: Bench) -> Errors:
    """Try a tied embedding and head: the loss, its clipped gradient, and a few tokens' logits."""
    world, ids = bench.world, bench.target.roll(1).abs()
    place: dict[str, Any] = {"group": world.group, "device": world.device, "dtype": bench.dtype}
    embedding = vp_xent.VocabParallelEmbedding(*bench.weight.shape, **place)
    head = vp_xent.VocabParallelHead(*reversed(bench.weight.shape), **place)
    own = embedding.weight = head.weight = torch.nn.Parameter(bench.weight[bench.rows].clone())
    loss = head(embedding(ids), bench.target, backend=bench.backend)
    loss.backward()
    norm = vp_xent.clip_grad_norm_(own, 1e-3, sharded=own, group=world.group)

    whole = bench.weight.double().requires_grad_()
    want = reference.linear_cross_entropy(whole[ids], whole, bench.target)
    (gradient,) = torch.autograd.grad(want, whole)
    clipped, few = gradient * 1e-3 / (gradient.norm() + 1e-6), bench.hidden[:8]
    return Errors(
        max(_error(loss, want, ...), _error(head(few), F.linear(few.double(), whole), ...)),
        max(_error(own.grad, clipped, bench.rows), _error(norm, gradient.norm(), ...)),
    )


TRIALS: list[tuple[str, torch.dtype, Callable[[Bench], Errors]]] = [
    *(("loss", dtype, _loss) for dtype in (BF16, FP16, FP32)),
    *(("loss in less memory", dtype, partial(_loss, memory=0.9)) for dtype in (BF16, FP16)),
    ("per-token loss in least memory", BF16, partial(_loss, memory=0, reduction="none")),
    ("sequence-parallel loss", BF16, partial(_loss, sequence_parallel=True)),
    ("loss without a host sync", BF16, partial(_loss, host_sync=False)),
    ("loss with every option", BF16, _options),
    ("loss into a gradient buffer", BF16, _buffered),
    ("per-token statistics", BF16, _statistics),
    ("per-token loss of the caller's", BF16, _token_loss),
    ("distillation", BF16, _distillation),
    ("distillation with a mixture", BF16, partial(_distillation, beta=0.5, hard_weight=0.2)),
    ("loss on existing logits", BF16, _on_logits),
    ("softmax and log_softmax", FP32, _softmax),
    ("tied modules and clipping", FP32, _modules),
]
