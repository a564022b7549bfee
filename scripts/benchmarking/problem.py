"""Define what the benchmark computes: the shapes, the data, and the answer in float64."""

from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple, cast

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

import vp_xent
from vp_xent.config import spans

Results = dict[str, Tensor]  # "loss", and those of "dX", "dW" and "dbias" that are wanted
Loss = Callable[[], Tensor]  # This returns the scalar on which a step calls backward.

IGNORED = -100
VALUE_OPTIONS = "softcap", "label_smoothing", "z_loss", "logit_scale", "temperature"
MECHANICS = "memory_budget", "host_sync", "backend"
OPTIONS = *VALUE_OPTIONS, "reduction", "top_k", "hidden_mode", *MECHANICS
_REFERENCE_TOKENS = 1024
_FLOOR_TOKENS = 16384  # enough to fill the GPU, so a longer batch need not hold all its logits


class Shape(NamedTuple):
    name: str
    tokens: int
    width: int
    vocab: int
    is_shard: bool = False  # `vocab` is one rank's rows: each rank of the run holds that many


SHAPES = {
    shape.name: shape
    for shape in (
        Shape("llama-8b", 16384, 4096, 128256),
        Shape("gemma-2b", 8192, 2304, 256000),
        Shape("qwen-0.6b", 16384, 1024, 151936),
        Shape("llama-70b/tp8", 8192, 8192, 16032, is_shard=True),
        Shape("llama-8b/tp8", 8192, 4096, 16032, is_shard=True),
        Shape("gpt2", 16384, 768, 50257),
        Shape("mistral-7b", 8192, 4096, 32768),
        Shape("qwen-7b", 12288, 3584, 152064),
        Shape("gemma-1b", 10000, 1152, 262144),
        Shape("llama-1b", 8192, 2048, 128256),
    )
}
DEFAULT_SHAPES = list(SHAPES.values())[:5]


@dataclass(frozen=True)
class Settings:
    dtype: str
    ignored: float
    num_gemms: int  # GEMMs in a step: 3 to train the head, 2 with it frozen, 1 without gradients
    logits: bool
    bias: bool
    grad_buffer: bool
    graph: bool
    logprob: bool
    entropy: bool
    candidates: int
    call: str | None  # "sft" or "rl", for a `TrainerProblem`
    teacher: int  # its hidden size, for a `DistillationProblem`; or 0
    beta: float
    options: dict[str, Any]

    @property
    def stats(self) -> bool:
        return bool(self.logprob or self.entropy or self.candidates or "top_k" in self.options)

    @property
    def plain(self) -> bool:
        """Return whether every peer can compute this."""
        changes = any(name not in MECHANICS for name in self.options)
        return not (self.bias or self.grad_buffer or self.graph or self.stats or changes)


class Problem:
    """Holds one shape's inputs. Every rank draws the same ones, and keeps its rows of the head."""

    def __init__(
        self,
        shape: Shape,
        settings: Settings,
        device: torch.device,
        group: dist.ProcessGroup | None,
    ) -> None:
        self.settings = settings
        self.shard = vp_xent.VocabShard.split(shape.vocab, group)
        self._rows, self._tokens = slice(self.shard.start, self.shard.stop), slice(None)
        if settings.options.get("hidden_mode") == "sequence" and group is not None:
            count, left = divmod(shape.tokens, group.size())
            if left:
                raise ValueError(f"sequence mode needs N to be a multiple of {group.size()} ranks")
            self._tokens = slice(group.rank() * count, (group.rank() + 1) * count)
        torch.manual_seed(0)
        with device:
            hidden, weight, self.target = _trained_like(shape)
            # The first token is always valid, so that there is a gradient to compare.
            self.target[1:][torch.rand(shape.tokens - 1) < settings.ignored] = IGNORED
            whole = {"dX": hidden, "dW": weight}
            if settings.bias:
                whole["dbias"] = torch.randn(shape.vocab)
            self._candidates = torch.randint(shape.vocab, (shape.tokens, settings.candidates))
            spread = 0.5 + torch.rand(shape.tokens)
        self._whole = {name: t.to(getattr(torch, settings.dtype)) for name, t in whole.items()}
        self._leaves = self._as_leaves(self._local(self._whole))
        self.hidden, self.weight = self._leaves["dX"], self._leaves["dW"]
        self.inputs: tuple[Tensor, ...] = self.hidden, self.weight, self.target
        self._buffer = torch.zeros_like(weight[self._rows]) if settings.grad_buffer else None

        # A grad_output of 1 lets some libraries skip a pass. This one is exact in 16 bits,
        # and float16 has the loss scale that it would have in training.
        self.scale = 0.375 * (4096 if settings.dtype == "float16" else 1)
        self.valid = self.target != IGNORED
        self._count = int(self.valid.sum())
        self._per_token = settings.stats or settings.options.get("reduction") == "none"
        self._grad_output = (
            self.scale / self._count * (spread if self._per_token else torch.ones_like(spread))
        )

    def reset(self) -> None:
        """Restore any input that a step may have overwritten."""

    def ours(self, **others: Any) -> Tensor:
        others |= {"shard": self.shard, "weight_grad_buffer": self._buffer}
        inputs = self._leaves, self.target, self._candidates
        return self._weighed(self._call(vp_xent, *inputs, self.settings.options | others))

    def floor(self) -> Callable[[], None]:
        """Return this rank's bare GEMMs. They get real probabilities, as power depends on data."""
        blocks = self._whole["dX"].split(_FLOOR_TOKENS)
        # cuBLAS is slow unless the rows of the logits are a multiple of 16 bytes.
        weight = F.pad(self.weight.detach(), (0, 0, 0, -len(self.weight) % 8))
        logits = blocks[0] @ weight.T
        probabilities = logits.softmax(1)

        def floor() -> None:
            for block in blocks:
                torch.mm(block, weight.T, out=logits[: len(block)])
                if self.settings.num_gemms > 1:
                    torch.mm(probabilities[: len(block)], weight)
                if self.settings.num_gemms > 2:
                    torch.mm(probabilities[: len(block)].T, block)

        return floor

    def step(self, loss: Loss) -> Results:
        """Run forward and backward. A buffer holds dW after one step, and accumulates after it."""
        value = loss()
        trained = {name: leaf for name, leaf in self._leaves.items() if leaf.requires_grad}
        results = {"loss": value.detach()}
        if trained:
            gradients = torch.autograd.grad(value, list(trained.values()), allow_unused=True)
            results |= zip(trained, gradients, strict=True)
        return results if self._buffer is None else results | {"dW": self._buffer}

    def returned_bytes(self, results: Results) -> int:
        return sum(t.nbytes for t in results.values() if t is not self._buffer)

    def exact(self) -> Results:
        """Compute what `step` should give, in float64 and a block of tokens at a time."""
        leaves = self._as_leaves({name: t.double() for name, t in self._whole.items()})
        options = {name: v for name, v in self.settings.options.items() if name in VALUE_OPTIONS}
        if not self.settings.stats:
            options["reduction"] = "none"
        total = leaves["dX"].new_zeros(())
        for tokens in spans(0, len(self.target), _REFERENCE_TOKENS):
            block = leaves | {"dX": leaves["dX"][tokens]}
            part = self._exact_losses(block, tokens, options) @ self._grad_output[tokens].double()
            if part.requires_grad:
                part.backward()
            total += part.detach()
        gradients = {name: leaf.grad for name, leaf in leaves.items() if leaf.grad is not None}
        return {"loss": total, **self._local(gradients)}

    def _exact_losses(self, leaves: Results, tokens: slice, options: dict[str, Any]) -> Tensor:
        labels = self.target[tokens], self._candidates[tokens]
        return self._call(vp_xent.reference, leaves, *labels, options)

    def _call(
        self,
        library: ModuleType,
        leaves: Results,
        target: Tensor,
        ids: Tensor,
        options: dict[str, Any],
    ) -> Tensor:
        inputs = leaves["dX"], leaves["dW"], target
        options = options | {"bias": leaves.get("dbias")}
        if not self.settings.stats:
            return cast(Tensor, library.linear_cross_entropy(*inputs, **options))
        if self.settings.candidates:
            options["candidates"] = ids
        stats = library.linear_token_stats(*inputs, entropy=self.settings.entropy, **options)
        loss: Tensor = -stats.logprob
        if self.settings.entropy:
            loss = loss - 0.1 * stats.entropy
        if self.settings.candidates:
            loss = loss - 0.1 * stats.candidate_logprobs.mean(1)
        return loss

    def _weighed(self, loss: Tensor) -> Tensor:
        if self._per_token:
            return loss @ self._grad_output
        summed = self.settings.options.get("reduction") == "sum"
        return loss * (self.scale / (self._count if summed else 1))

    def _local(self, whole: Results) -> Results:
        return {
            name: t[self._tokens] if name == "dX" else t[self._rows].clone()
            for name, t in whole.items()
        }

    def _as_leaves(self, tensors: Results) -> Results:
        return {
            name: t.detach().requires_grad_(self.settings.num_gemms > (1 if name == "dX" else 2))
            for name, t in tensors.items()
        }


def _trained_like(shape: Shape) -> tuple[Tensor, Tensor, Tensor]:
    """Draw hidden states, a head and labels like those of a model that has learnt something.

    Logits spread by 3 about a mean of 8, labels follow Zipf's law, and two tokens in three are
    predicted well. Flat logits would hide both rounding errors and what a filter drops.
    """
    weight = torch.randn(shape.vocab, shape.width) * shape.width**-0.5
    target = (shape.vocab ** torch.rand(shape.tokens)).long().clamp(max=shape.vocab - 1)
    margin = 6 + 12 * (torch.rand(shape.tokens, 1) < 2 / 3)
    hidden = 3 * torch.randn(shape.tokens, shape.width) + margin * weight[target]
    offset = F.normalize(torch.randn(shape.width), dim=0)
    return hidden + 16 * offset, weight + offset / 2, target


class TrainerProblem(Problem):
    """Holds a trainer's call, whose loss is a function of each token's statistics.

    "sft" is a weighted cross-entropy that logs the entropy and the accuracy. "rl" is GRPO's clipped
    objective with an entropy bonus, in the first step after sampling.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.is_sft = self.settings.call == "sft"
        self._options: dict[str, Any] = {"shard": self.shard, "entropy": True}
        self._options |= self.settings.options
        self._options["is_top1"] = self.is_sft
        with torch.no_grad():
            old_logprob = vp_xent.linear_token_stats(*self.inputs, **self._options).logprob
        if self.is_sft:
            weights = torch.rand_like(old_logprob) + 0.5
        else:  # These are advantages: rewards less their mean.
            rewards = torch.randn_like(old_logprob)
            weights = rewards - (rewards * self.valid).sum() / self._count
        self._tensors = old_logprob, weights

    def mean_of(self, logprob: Tensor, entropy: Tensor) -> Tensor:
        """Return the loss from all tokens' statistics."""
        return (self._losses(logprob, entropy, *self._tensors) * self.valid).sum() / self._count

    def ours(self, **others: Any) -> Tensor:
        if others.get("through_stats"):
            stats = vp_xent.linear_token_stats(*self.inputs, **self._options)
            return self.scale * self.mean_of(stats.logprob, cast(Tensor, stats.entropy))

        def one_token(stats: Any, *tensors: Tensor) -> Tensor:
            return self._losses(stats.logprob, stats.entropy, *tensors)

        inputs = self.hidden, self.weight, self.target, one_token, *self._tensors
        return self.scale * vp_xent.linear_token_loss(*inputs, **self._options)[0]

    def _losses(self, logprob: Tensor, entropy: Tensor, old: Tensor, weight: Tensor) -> Tensor:
        if self.is_sft:
            return -weight * logprob
        ratio = (logprob - old).exp()
        return -torch.minimum(ratio * weight, ratio.clamp(0.8, 1.2) * weight) - 0.01 * entropy

    def _exact_losses(self, leaves: Results, tokens: slice, options: dict[str, Any]) -> Tensor:
        options = {name: value for name, value in options.items() if name != "reduction"}
        inputs = leaves["dX"], leaves["dW"], self.target[tokens]
        stats: Any = vp_xent.reference.linear_token_stats(*inputs, entropy=True, **options)
        tensors = (each[tokens] for each in self._tensors)
        return self._losses(stats.logprob, stats.entropy, *tensors) * self.valid[tokens]


class DistillationProblem(Problem):
    """Holds a student, and a wider teacher whose further features move each logit by about 1."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        hidden, weight = self._whole["dX"], self._whole["dW"]
        more = self.settings.teacher - hidden.shape[1]
        if more <= 0:
            raise NotImplementedError("the teacher must be wider than the student")
        self._whole_teacher = [
            torch.cat([own, (size * torch.randn(len(own), more, device=own.device)).to(own)], 1)
            for own, size in ((hidden, 1), (weight, more**-0.5))
        ]
        self.teacher = self._whole_teacher[0], self._whole_teacher[1][self._rows]

    def ours(self, **others: Any) -> Tensor:
        inputs = self.hidden, self.weight, self.target, vp_xent.Teacher(*self.teacher)
        options: dict[str, Any] = {"shard": self.shard, "beta": self.settings.beta}
        options |= self.settings.options
        return self._weighed(vp_xent.linear_distillation_loss(*inputs, **options).loss)

    def floor(self) -> Callable[[], None]:
        student, (hidden, weight) = super().floor(), self.teacher
        weight = F.pad(weight, (0, 0, 0, -len(weight) % 8))

        def floor() -> None:
            for block in hidden.split(_FLOOR_TOKENS):
                torch.mm(block, weight.T)
            student()

        return floor

    def _exact_losses(self, leaves: Results, tokens: slice, options: dict[str, Any]) -> Tensor:
        hidden, weight = self._whole_teacher
        teacher = vp_xent.Teacher(hidden[tokens].double(), weight.double())
        inputs = leaves["dX"], leaves["dW"], self.target[tokens], teacher
        beta = self.settings.beta
        return vp_xent.reference.linear_distillation_loss(*inputs, beta=beta, **options).loss


class LogitsProblem(Problem):
    """Holds the head's logits, rounded to its dtype. A step's memory includes their gradient."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._blocks = spans(0, len(self.target), _REFERENCE_TOKENS)
        self._logits = self.hidden.new_empty(len(self.target), len(self.weight))
        self._leaves = {"dlogits": self._logits.requires_grad_(self.settings.num_gemms > 1)}
        self.inputs = self._logits, self.target
        self.reset()

    @torch.no_grad()
    def reset(self) -> None:
        for tokens in self._blocks:
            self._logits[tokens] = self._of_all_classes(tokens)[:, self._rows]

    def ours(self, **others: Any) -> Tensor:
        options = self.settings.options | others
        return self._weighed(
            vp_xent.cross_entropy(self._logits, self.target, shard=self.shard, **options)
        )

    def floor(self) -> Callable[[], None]:
        """Return a step that reads the logits once, and with gradients also copies them once."""
        logits, requires_grad = self._logits.detach(), self._logits.requires_grad
        copy = torch.empty_like(logits) if requires_grad else None

        def floor() -> None:
            logits.sum()
            if copy is not None:
                copy.copy_(logits)

        return floor

    def returned_bytes(self, results: Results) -> int:
        return 0

    def exact(self) -> Results:
        """Compute the float64 results, but hold the gradient in float32 to leave the peers room."""
        options = {name: v for name, v in self.settings.options.items() if name in VALUE_OPTIONS}
        results = {"loss": self._grad_output.new_zeros((), dtype=torch.float64)}
        if self._logits.requires_grad:
            results["dlogits"] = torch.empty_like(self._logits, dtype=torch.float32)
        for tokens in self._blocks:
            logits = self._of_all_classes(tokens).double().requires_grad_()
            labels = self.target[tokens]
            # To the reference they are a bias for each valid token, on a head of zeros.
            nothing = logits.new_zeros(len(logits), 1), logits.new_zeros(logits.shape[1], 1)
            losses = vp_xent.reference.linear_cross_entropy(
                *nothing, labels, bias=logits[self.valid[tokens]], reduction="none", **options
            )
            part = losses @ self._grad_output[tokens].double()
            results["loss"] += part.detach()
            if "dlogits" in results:
                results["dlogits"][tokens] = torch.autograd.grad(part, logits)[0][:, self._rows]
        return results

    def _of_all_classes(self, tokens: slice) -> Tensor:
        return F.linear(self._whole["dX"][tokens], self._whole["dW"])
