"""The trainer's check of one whole step, against an unsharded float64 copy of its model."""

import torch
import torch.distributed as dist
from torch import Tensor

from vp_xent import reference
from vp_xent.cli import ranks
from vp_xent.cli.errors import CommandError
from vp_xent.cli.model import Transformer

# Relative, in the 2-norm. In 16 bits every layer rounds.
_TOLERANCE = {"fp32": 1e-4, "bf16": 2e-2, "fp16": 3e-3}


def check(
    model: Transformer,
    ids: Tensor,
    target: Tensor,
    loss: Tensor,
    world: ranks.World,
    step: int,
    precision: str,
) -> str:
    """Compare `loss` and every gradient. Returns a line to print, or raises on every rank."""
    dense = Transformer(model.head.shard.vocab_size, None).to(world.device, torch.float64)
    dense.load_state_dict(model.state_dict())
    exact = reference.linear_cross_entropy(dense.features(ids), dense.head.weight, target)
    gradients = torch.autograd.grad(exact, list(dense.parameters()))

    def error(got: Tensor | None, want: Tensor, whole: Tensor) -> Tensor:
        difference = want if got is None else got.detach() - want
        return torch.nan_to_num(difference.norm() / whole.norm().clamp(min=1e-30), torch.inf)

    rows, others = slice(model.head.shard.start, model.head.shard.stop), []
    for parameter, gradient in zip(model.parameters(), gradients, strict=True):
        if parameter is model.head.weight:
            tied = error(parameter.grad, gradient[rows], gradient)
        else:
            others.append(error(parameter.grad, gradient, gradient))
    errors = torch.stack([error(loss, exact, exact), tied, torch.stack(others).max()]).detach()
    if world.group is not None:
        dist.all_reduce(errors, dist.ReduceOp.MAX, world.group)
    report = "loss {:.0e}, tied weight's gradient {:.0e}, other gradients {:.0e}".format(*errors)
    if errors.max() > _TOLERANCE[precision]:
        raise CommandError(f"step {step} is off the dense float64 reference. Errors: {report}")
    return f"step {step} matches the dense float64 reference. Errors: {report}"
