"""The caller's per-token loss: the fused step of `linear_ce`, with their function for a loss."""

from collections.abc import Callable

from torch import Tensor

from vp_xent.config import LossConfig, Operands, Targets
from vp_xent.core.batch import fake_batch
from vp_xent.core.forward import SoftmaxStats
from vp_xent.core.objectives import Results, TokenLoss
from vp_xent.core.token_function import TokenFunction
from vp_xent.ops.linear_ce import linear_ce


def token_loss(
    operands: Operands,
    buffer: Tensor | None,
    targets: Targets,
    config: LossConfig,
    function: Callable[..., Tensor],
    tensors: list[Tensor],
) -> Results:
    """Return the loss and the statistics. Each of `tensors` is [*target.shape, ...]."""
    per_token = TokenFunction(function, tensors)
    config = config._replace(token_function=per_token.key)
    if config.entropy and config.requires_grad:
        # The forward GEMM stores its tiles in another form if the entropy is to get a gradient.
        uses_entropy = per_token.uses_entropy(_empty_stats(targets, config), targets.target.dim())
        config = config._replace(entropy_requires_grad=uses_entropy)
    results = linear_ce(operands, buffer, targets, config)
    assert results.loss is not None
    loss = per_token.check_ranks(results.loss, config)
    if per_token.losses is not None and not per_token.grads:
        loss = loss.detach()  # It read no differentiable statistic, so backward must not pass.
    return results._replace(loss=loss)


def _empty_stats(targets: Targets, config: LossConfig) -> dict[str, Tensor]:
    """Return the statistics that the call asks for, for 0 tokens: each is [0, ...]."""
    ids = targets.candidates
    ids = None if ids is None else ids.new_empty(0, ids.shape[-1])
    batch = fake_batch(Targets(targets.target.new_empty(0), candidates=ids), config)
    return TokenLoss(batch).fields_by_row(batch.tokens, SoftmaxStats.allocate(batch))
