"""Define the demo trainer's model and its training step, with the library's public names only."""

import json
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from vp_xent import VocabParallelEmbedding, VocabParallelHead, clip_grad_norm_, reference
from vp_xent.cli.ranks import World

CONTEXT, WIDTH, LAYERS, HEADS = 64, 128, 2, 4
_LEARNING_RATE, _WARM_UP = 3e-3, 20


class Transformer(nn.Module):
    """The tied embedding and head are sharded over `group`, and the rest is replicated."""

    def __init__(self, vocab_size: int, group: dist.ProcessGroup | None) -> None:
        super().__init__()
        self.embedding = VocabParallelEmbedding(vocab_size, WIDTH, group=group)
        self.positions = nn.Parameter(0.02 * torch.randn(CONTEXT, WIDTH))
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(
                WIDTH, HEADS, 4 * WIDTH, 0.0, "gelu", batch_first=True, norm_first=True
            )
            for _ in range(LAYERS)
        )
        self.norm = nn.LayerNorm(WIDTH)
        self.head = VocabParallelHead(WIDTH, vocab_size, group=group)
        self.head.weight = self.embedding.weight
        with torch.no_grad():
            self.embedding.weight.mul_(0.02)

    def features(self, ids: Tensor) -> Tensor:
        """Map ids, [batch, CONTEXT], to the head's input, [batch, CONTEXT, WIDTH]."""
        hidden = self.embedding(ids) + self.positions
        future = torch.ones(CONTEXT, CONTEXT, dtype=torch.bool, device=ids.device).triu(1)
        # Nothing synchronises the replicas: they stay equal because each computes the same bits.
        # The fused attention kernels, whose backward adds in any order, would let them drift.
        with sdpa_kernel(SDPBackend.MATH):
            for layer in self.layers:
                hidden = layer(hidden, future, is_causal=True)
        features: Tensor = self.norm(hidden)
        return features

    def forward(self, ids: Tensor, target: Tensor) -> Tensor:
        loss: Tensor = self.head(self.features(ids), target)
        return loss


class Learner:
    """Trains float32 parameters under autocast to `dtype`. All ranks call each method together."""

    def __init__(self, model: Transformer, world: World, dtype: torch.dtype) -> None:
        self._model, self._world, self._dtype = model, world, dtype
        self.optimizer = torch.optim.AdamW(model.parameters(), _LEARNING_RATE, betas=(0.9, 0.95))
        self._warm_up = torch.optim.lr_scheduler.LinearLR(
            self.optimizer, 1 / _WARM_UP, total_iters=_WARM_UP
        )
        self.scaler = torch.amp.GradScaler(world.device.type, enabled=dtype == torch.float16)
        if self.scaler.is_enabled() and world.group is not None:
            # A shard's gradient can overflow alone. This scaler tells all ranks when one has.
            from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler  # slow

            self.scaler = ShardedGradScaler(world.device.type, process_group=world.group)

    def forward_backward(self, ids: Tensor, target: Tensor) -> Tensor:
        """Return the loss, and leave the unscaled gradients in the parameters."""
        self.optimizer.zero_grad()
        with torch.autocast(ids.device.type, self._dtype, enabled=self._dtype != torch.float32):
            loss: Tensor = self._model(ids, target)
        self.scaler.scale(loss).backward()
        self.scaler.unscale_(self.optimizer)
        return loss.detach()

    def overflowed(self) -> bool:
        """Return whether `update` is going to skip this step."""
        parameters = self._model.parameters()
        return self.scaler.is_enabled() and not clip_grad_norm_(parameters, torch.inf).isfinite()

    def update(self, max_norm: float) -> bool:
        """Clip and step. If any rank overflowed, every rank skips the step and returns False."""
        clip_grad_norm_(self._model.parameters(), max_norm)
        scale = self.scaler.get_scale()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        if taken := self.scaler.get_scale() >= scale:
            self._warm_up.step()
        return taken

    def errors(self, ids: Tensor, target: Tensor, loss: Tensor) -> list[float]:
        """Compare the last `forward_backward` with an unsharded float64 copy of the model.

        Returns the errors of the loss, of the tied weight's gradient and of the other gradients.
        Each is relative, in the 2-norm, and the largest on any rank.
        """
        model, shard = self._model, self._model.head.shard
        dense = Transformer(shard.vocab_size, None).to(ids.device, torch.float64)
        dense.load_state_dict(model.state_dict())
        exact = reference.linear_cross_entropy(dense.features(ids), dense.head.weight, target)
        gradients = torch.autograd.grad(exact, list(dense.parameters()))

        def error(got: Tensor | None, want: Tensor, rows: Any = ...) -> Tensor:
            difference = want[rows] if got is None else got - want[rows]
            return torch.nan_to_num(difference.norm() / want.norm().clamp(min=1e-30), torch.inf)

        others = dict(zip(model.parameters(), gradients, strict=True))
        weight = model.head.weight
        tied = error(weight.grad, others.pop(weight), slice(shard.start, shard.stop))
        worst = torch.stack([error(each.grad, want) for each, want in others.items()]).max()
        errors = torch.stack([error(loss, exact), tied, worst]).detach()
        if self._world.group is not None:
            dist.all_reduce(errors, dist.ReduceOp.MAX, self._world.group)
        return errors.tolist()

    def state_dict(self) -> dict[str, Any]:
        """Return all that a later step depends on. The tensors are not copies."""
        parameters = dict(self._model.named_parameters())
        for parameter in parameters.values():
            state = self.optimizer.state[parameter]
            if not state:  # AdamW would make these at its first step
                state["step"] = torch.zeros(())
                state["exp_avg"] = torch.zeros_like(parameter)
                state["exp_avg_sq"] = torch.zeros_like(parameter)
        by_index = self.optimizer.state_dict()["state"]
        moments = {name: by_index[index] for index, name in enumerate(parameters)}
        rates = {"warm_up": self._warm_up.state_dict(), "scaler": self.scaler.state_dict()}
        return {"model": self._model.state_dict(), "moments": moments, "rates": json.dumps(rates)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Finish loading a `state_dict()` whose tensors a checkpoint has filled in place."""
        rates = json.loads(state["rates"])
        self._warm_up.load_state_dict(rates["warm_up"])
        (self.optimizer.param_groups[0]["lr"],) = self._warm_up.get_last_lr()
        self.scaler.load_state_dict(rates["scaler"])
