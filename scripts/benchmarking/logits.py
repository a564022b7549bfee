"""The step on logits that already exist, and the libraries that serve it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed import ProcessGroup

import vp_xent
from benchmarking.peers import OURS, MeanLoss, Peer, averaged, require_even
from benchmarking.problem import REFERENCE_TOKENS, VALUE_OPTIONS, Problem, Results
from vp_xent.sizes import spans


class LogitsProblem(Problem):
    """The head's own logits, rounded to its dtype. A step's memory includes their gradient."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._blocks = spans(0, len(self.target), REFERENCE_TOKENS)
        self._logits = self.hidden.new_empty(len(self.target), len(self.weight))
        self._leaves = {"dlogits": self._logits.requires_grad_(self.settings.products > 1)}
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
        """One read; and with gradients, one copy."""
        logits, trains = self._logits.detach(), self._logits.requires_grad
        copy = torch.empty_like(logits) if trains else None

        def floor() -> None:
            logits.sum()
            if copy is not None:
                copy.copy_(logits)

        return floor

    def returned_bytes(self, results: Results) -> int:
        return 0

    def exact(self) -> Results:
        """The gradient is held in float32, or it would leave the peers no room."""
        options = {name: v for name, v in self.settings.options.items() if name in VALUE_OPTIONS}
        results = {"loss": self._upstream.new_zeros((), dtype=torch.float64)}
        if self._logits.requires_grad:
            results["dlogits"] = torch.empty_like(self._logits, dtype=torch.float32)
        for tokens in self._blocks:
            logits = self._of_all_classes(tokens).double().requires_grad_()
            labels = self.target[tokens]
            # To the reference they are a bias for each scored token, on a head of zeros.
            nothing = logits.new_zeros(len(logits), 1), logits.new_zeros(logits.shape[1], 1)
            losses = vp_xent.reference.linear_cross_entropy(
                *nothing, labels, bias=logits[self.scored[tokens]], reduction="none", **options
            )
            part = losses @ self._upstream[tokens].double()
            results["loss"] += part.detach()
            if "dlogits" in results:
                results["dlogits"][tokens] = torch.autograd.grad(part, logits)[0][:, self._rows]
        return results

    def _of_all_classes(self, tokens: slice) -> Tensor:
        return F.linear(self._whole["dX"][tokens], self._whole["dW"])


def _dense(logits: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(logits.float(), target)


def _liger(*_: object) -> MeanLoss:
    from liger_kernel.transformers.functional import liger_cross_entropy

    return partial(liger_cross_entropy)


def _megatron(problem: Problem, group: ProcessGroup) -> MeanLoss:
    from megatron.core.fusions.fused_cross_entropy import fused_vocab_parallel_cross_entropy

    require_even(problem, group)

    def losses(logits: Tensor, target: Tensor) -> Any:
        logits, target = logits.unsqueeze(1), target.unsqueeze(1)  # [sequence, batch]
        return fused_vocab_parallel_cross_entropy(logits, target, group).squeeze(1)

    return averaged(losses, problem)


PEERS = {
    OURS: Peer({}, shards=True),
    f"{OURS}-inplace": Peer({"inplace_backward": True}, shards=True),
    "eager": Peer(lambda *_: _dense),
    "compile": Peer(lambda *_: torch.compile(_dense, fullgraph=True, dynamic=False)),
    "liger": Peer(_liger, needs_gpu=True),
    "megatron": Peer(_megatron, shards=True),
}
