"""One training step in a given precision: autocast, loss scaling, clipping and the update."""

import json
import math
from typing import Any

import torch
from torch import Tensor

from vp_xent import clip_grad_norm_
from vp_xent.cli.model import Transformer
from vp_xent.cli.ranks import World

PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

_LEARNING_RATE, _WARM_UP = 3e-3, 20
_MOMENTS = "exp_avg", "exp_avg_sq"


class Learner:
    """The parameters are float32 in any precision. All ranks call each method together."""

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

    def differentiate(self, ids: Tensor, target: Tensor) -> Tensor:
        """Returns the loss, and leaves each gradient unscaled."""
        self.optimizer.zero_grad()
        with torch.autocast(ids.device.type, self._dtype, enabled=self._dtype != torch.float32):
            loss: Tensor = self._model(ids, target)
        self.scaler.scale(loss).backward()
        self.scaler.unscale_(self.optimizer)
        return loss.detach()

    def overflowed(self) -> bool:
        """Whether `update` is going to skip."""
        return self.scaler.is_enabled() and not self._clip(math.inf).isfinite()

    def update(self, max_norm: float) -> bool:
        """Returns False, on every rank, where an overflow on any made it skip."""
        self._clip(max_norm)
        scale = self.scaler.get_scale()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        if taken := self.scaler.get_scale() >= scale:
            self._warm_up.step()
        return taken

    def state_dict(self) -> dict[str, Any]:
        """All that a later step depends on. Its tensors share this learner's memory."""
        parameters = dict(self._model.named_parameters())
        for parameter in parameters.values():
            state = self.optimizer.state[parameter]
            if not state:  # AdamW would make these at its first step
                state["step"] = torch.zeros(())
                state.update({key: torch.zeros_like(parameter) for key in _MOMENTS})
        by_index = self.optimizer.state_dict()["state"]
        moments = {name: by_index[index] for index, name in enumerate(parameters)}
        rates = {"warm_up": self._warm_up.state_dict(), "scaler": self.scaler.state_dict()}
        return {"model": self._model.state_dict(), "moments": moments, "rates": json.dumps(rates)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Of a `state_dict()` whose tensors a checkpoint has filled in place."""
        rates = json.loads(state["rates"])
        self._warm_up.load_state_dict(rates["warm_up"])
        (self.optimizer.param_groups[0]["lr"],) = self._warm_up.get_last_lr()
        self.scaler.load_state_dict(rates["scaler"])

    def _clip(self, max_norm: float) -> Tensor:
        return clip_grad_norm_(self._model.parameters(), max_norm)
