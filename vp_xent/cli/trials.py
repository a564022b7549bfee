"""The calls that `verify` makes, each beside its float64 counterpart on the whole vocabulary."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import vp_xent
from vp_xent.cli.ranks import World

_LOSS_SCALE = 64  # keeps float16 gradients out of the subnormal range


class Errors(NamedTuple):
    """This rank's largest, relative, in the 2-norm."""

    values: float
    gradients: float


class Bench:
    """Operands that are the same on every rank, with a ragged end in every dimension of a tile."""

    def __init__(self, world: World, dtype: torch.dtype, backend: str) -> None:
        self.world, self.dtype, self.backend = world, dtype, backend
        tokens, width, rows = (2000, 520, 8200) if world.device.type == "cuda" else (400, 40, 2100)
        self.tokens = math.ceil(tokens / world.size) * world.size
        self.shard = vp_xent.VocabShard.split(rows * min(world.size, 8) - 1, world.group)
        self.classes, self.rows = self.shard.vocab_size, slice(self.shard.start, self.shard.stop)
        self.logit_bytes = self.tokens * math.ceil(self.classes / world.size) * dtype.itemsize

        self._generator = torch.Generator().manual_seed(0)
        self.hidden = self.uniform(-3, 3, self.tokens, width).to(dtype)
        self.weight = (self.uniform(-3, 3, self.classes, width) / width**0.5).to(dtype)
        self.target = self.uniform(0, self.classes - 1, self.tokens).round().long()
        self.target[::5] = -100

    def uniform(self, least: float, most: float, *shape: int) -> Tensor:
        """Unlike normal ones, these draws have the same bits on any processor."""
        steps = torch.randint(2**16, shape, generator=self._generator)
        return (steps * ((most - least) / 2**16) + least).to(self.world.device)

    def compare(
        self,
        ours: Callable[..., Sequence[Tensor]],
        dense: Callable[..., Sequence[Tensor]],
        *inputs: tuple[Tensor, Any],
        part: Any = ...,
    ) -> Errors:
        """Each of `inputs` is a whole tensor and the index of this rank's part of it.

        `part` is that index for the results.
        """
        own = [whole[index].clone().requires_grad_() for whole, index in inputs]
        wide = [whole.double().requires_grad_() for whole, _ in inputs]
        got, want = ours(*own), dense(*wide)
        pulls = [(_LOSS_SCALE * self.uniform(0.5, 1, *each.shape)).to(self.dtype) for each in want]
        torch.autograd.backward(got, [pull[part].to(got[0].dtype) for pull in pulls])
        torch.autograd.backward(want, [pull.double() for pull in pulls])
        gradients = zip(own, wide, inputs, strict=True)
        return Errors(
            max(_error(mine, theirs, part) for mine, theirs in zip(got, want, strict=True)),
            max(_error(mine.grad, theirs.grad, index) for mine, theirs, (_, index) in gradients),
        )


def _error(part: Tensor | None, whole: Tensor | None, index: Any) -> float:
    if part is None or whole is None:
        return math.inf
    # The part's share of the norm. A small one's roundings would not average out.
    share = math.sqrt(max(part.numel() / whole.numel(), 1 / 8))
    error = (part.detach() - whole[index]).norm() / (share * whole.norm())
    return float(error.detach().nan_to_num(math.inf, math.inf))


def _loss(bench: Bench, *, memory: float | None = None, sliced: bool = False, **how: Any) -> Errors:
    """`memory` is the budget, as a share of what this rank's logits would take."""
    each, target = bench.tokens // bench.world.size, bench.target
    own = slice(bench.world.rank * each, (bench.world.rank + 1) * each) if sliced else ...
    reduction = {"reduction": how.pop("reduction", "mean")}
    how |= {"shard": bench.shard, "backend": bench.backend}
    how["hidden_mode"] = "sequence" if sliced else "replicated"
    how["memory_budget"] = None if memory is None else 2**20 + memory * bench.logit_bytes
    return bench.compare(
        lambda x, w: [vp_xent.linear_cross_entropy(x, w, target, **reduction, **how)],
        lambda x, w: [vp_xent.reference.linear_cross_entropy(x, w, target, **reduction)],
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
    how: dict[str, Any] = {**options, "shard": bench.shard, "backend": bench.backend}
    return bench.compare(
        lambda x, w, b: [vp_xent.linear_cross_entropy(x, w, bench.target, bias=b, **how)],
        lambda x, w, b: [
            vp_xent.reference.linear_cross_entropy(x, w, bench.target, bias=b, **options)
        ],
        (bench.hidden, ...),
        (bench.weight, bench.rows),
        (bench.uniform(-1, 1, bench.classes).to(bench.dtype), bench.rows),
    )


def _buffered(bench: Bench) -> Errors:
    own, whole = bench.weight[bench.rows].requires_grad_(), bench.weight.double().requires_grad_()
    buffer = torch.zeros_like(own, dtype=torch.float32)
    how: dict[str, Any] = {"shard": bench.shard, "backend": bench.backend}
    for _ in range(2):
        loss = vp_xent.linear_cross_entropy(
            bench.hidden, own, bench.target, weight_grad_buffer=buffer, **how
        )
        loss.backward()
    want = vp_xent.reference.linear_cross_entropy(bench.hidden.double(), whole, bench.target)
    (gradient,) = torch.autograd.grad(want, whole)
    return Errors(_error(loss, want, ...), _error(buffer, 2 * gradient, bench.rows))


def _statistics(bench: Bench) -> Errors:
    candidates = bench.uniform(0, bench.classes - 1, bench.tokens, 3).long()

    def statistics(library: Any, x: Tensor, w: Tensor, **how: Any) -> list[Tensor]:
        how |= {"entropy": True, "top_k": 4, "candidates": candidates}
        got = library.linear_token_stats(x, w, bench.target, **how)
        # Classes within rounding of each other may swap places, so compare what the ids are worth.
        how["candidates"] = got.top_ids
        worth = library.linear_token_stats(x.detach(), w.detach(), bench.target, **how)
        best = (got.top_logprobs + worth.candidate_logprobs).sum(-1) + got.logprob  # for a gradient
        return [got.logprob, got.lse, got.entropy, got.candidate_logprobs, best]

    return bench.compare(
        partial(statistics, vp_xent, shard=bench.shard, backend=bench.backend),
        partial(statistics, vp_xent.reference),
        (bench.hidden, ...),
        (bench.weight, bench.rows),
    )


def _on_logits(bench: Bench) -> Errors:
    how: dict[str, Any] = {"shard": bench.shard, "backend": bench.backend, "label_smoothing": 0.1}
    return bench.compare(
        lambda z: [vp_xent.cross_entropy(z, bench.target, inplace_backward=True, **how)],
        lambda z: [F.cross_entropy(z, bench.target, label_smoothing=0.1)],
        (F.linear(bench.hidden, bench.weight), (..., bench.rows)),
    )


def _softmax(bench: Bench) -> Errors:
    how: dict[str, Any] = {"shard": bench.shard, "backend": bench.backend}
    return bench.compare(
        lambda z: [vp_xent.softmax(z, **how), vp_xent.log_softmax(z, **how)],
        lambda z: [z.softmax(-1), z.log_softmax(-1)],
        (bench.uniform(-6, 6, 64, bench.classes).to(bench.dtype), (..., bench.rows)),
        part=(..., bench.rows),
    )


def _modules(bench: Bench) -> Errors:
    """A tied embedding and head: their loss, its clipped gradient, and a few tokens' logits."""
    world, ids = bench.world, bench.target.roll(1).abs()
    place: dict[str, Any] = {"group": world.group, "device": world.device, "dtype": bench.dtype}
    embedding = vp_xent.VocabParallelEmbedding(*bench.weight.shape, **place)
    head = vp_xent.VocabParallelHead(*reversed(bench.weight.shape), **place)
    own = embedding.weight = head.weight = torch.nn.Parameter(bench.weight[bench.rows].clone())
    loss = head(embedding(ids), bench.target, backend=bench.backend)
    loss.backward()
    norm = vp_xent.clip_grad_norm_(own, 1e-3, sharded=own, group=world.group)

    whole = bench.weight.double().requires_grad_()
    want = vp_xent.reference.linear_cross_entropy(whole[ids], whole, bench.target)
    (gradient,) = torch.autograd.grad(want, whole)
    clipped, few = gradient * 1e-3 / (gradient.norm() + 1e-6), bench.hidden[:8]
    return Errors(
        max(_error(loss, want, ...), _error(head(few), F.linear(few.double(), whole), ...)),
        max(_error(own.grad, clipped, bench.rows), _error(norm, gradient.norm(), ...)),
    )


BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
TRIALS: list[tuple[str, torch.dtype, Callable[[Bench], Errors]]] = [
    *(("loss", dtype, _loss) for dtype in (BF16, FP16, FP32)),
    *(("loss in less memory", dtype, partial(_loss, memory=0.9)) for dtype in (BF16, FP16)),
    ("per-token loss in least memory", BF16, partial(_loss, memory=0, reduction="none")),
    ("loss on slices of the sequence", BF16, partial(_loss, sliced=True)),
    ("loss without a wait", BF16, partial(_loss, host_sync=False)),
    ("loss with every option", BF16, _options),
    ("loss into a gradient buffer", BF16, _buffered),
    ("per-token statistics", BF16, _statistics),
    ("loss on existing logits", BF16, _on_logits),
    ("softmax and log_softmax", FP32, _softmax),
    ("tied modules and clipping", FP32, _modules),
]
