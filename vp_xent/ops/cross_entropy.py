"""The loss on logits that already exist: forward reads them, and backward reads them and writes.

Between those two passes it runs the fused loss's own code.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from vp_xent.config import LossConfig, Shapes, Targets
from vp_xent.core.batch import Batch, begin_batch, fake_batch, resume_batch
from vp_xent.core.forward import SoftmaxStats, all_gather_stats
from vp_xent.core.objectives import Loss, Results
from vp_xent.kernels.api import IndexedRows, Logits, cut
from vp_xent.ops.library import differentiable, is_traced, operator, save_tuples, saved_tuples


class Saved(NamedTuple):
    """Holds what backward needs besides the logits. The fields are as in `schedules.Saved`."""

    row_stats: Tensor
    extra_stats: Tensor | None
    positions: Tensor
    labels: Tensor
    num_valid: Tensor
    divisor: Tensor


class ForwardOutputs(NamedTuple):
    loss: Tensor
    saved: Saved


class _Input(NamedTuple):
    logits: Tensor


def _outputs(batch: Batch, objective: Loss, stats: SoftmaxStats, divisor: Tensor) -> ForwardOutputs:
    tokens, loss = batch.tokens, objective.results(stats, divisor).loss
    assert loss is not None
    saved = Saved(
        stats.row_stats, stats.extra, tokens.positions, tokens.labels, tokens.num_valid, divisor
    )
    return ForwardOutputs(loss, saved)


def _local_logits(batch: Batch, logits: Tensor) -> Logits:
    start, width = batch.vocab_start, batch.local_vocab
    class_weight = batch.class_weight if batch.config.label_smoothing else None
    class_weight = cut(class_weight, slice(start, start + width))
    values = IndexedRows.of(logits, batch.tokens.positions)
    return Logits(values, width, start, batch.epilogue, class_weight)


def _fake_forward(logits: Tensor, targets: Targets, config: LossConfig) -> ForwardOutputs:
    batch = fake_batch(targets, config)
    return _outputs(batch, Loss(batch), SoftmaxStats.allocate(batch), batch.empty())


@operator(_fake_forward)
def cross_entropy_forward(logits: Tensor, targets: Targets, config: LossConfig) -> ForwardOutputs:
    """Return the loss of this rank's `logits`, [..., V]. Sends a header and one all-gather."""
    batch, header = begin_batch(targets, config, Shapes.of(targets))
    stats, objective = SoftmaxStats.allocate(batch), Loss(batch)
    if batch.num_tokens:
        partial_stats = batch.backend.logits_stats(_local_logits(batch, logits), batch.tokens)
        if batch.group is not None:
            header.wait()  # The ranks must agree before any collective whose size could differ.
        all_gather_stats(batch, batch.tokens, partial_stats, stats)
    outputs = _outputs(batch, objective, stats, header.nan_if_invalid(objective.divisor()))
    header.wait()  # On one device this comes last, with all the work queued.
    return outputs


def _new_gradient(logits: Tensor, targets: Targets, config: LossConfig, *_: object) -> Tensor:
    return logits.new_empty(logits.shape) if config.compiled else torch.empty_like(logits)


@operator(_new_gradient)
def cross_entropy_backward(
    logits: Tensor, targets: Targets, config: LossConfig, saved: Saved, grad: Tensor, in_place: bool
) -> Tensor:
    """Return the gradient of `logits`. Only a call that is not traced may work `in_place`."""
    out = logits.detach() if in_place else _new_gradient(logits, targets, config)
    batch = resume_batch(targets, config, saved)
    batch.defer_stamp([grad])
    if out.numel():
        tokens, stats = batch.tokens, SoftmaxStats(saved.row_stats, saved.extra_stats)
        coefs, row_scale = Loss(batch).dlogits(tokens, stats, Results(loss=grad), saved.divisor)
        rows = IndexedRows.of(out, tokens.positions)
        batch.backend.logits_grad(_local_logits(batch, logits), tokens, coefs, row_scale, rows)
    return out


class CrossEntropy(torch.autograd.Function):
    """Joins the two operators, and decides whether the gradient may overwrite the logits."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Targets, config: LossConfig) -> Tensor:
        loss, saved = cross_entropy_forward(logits, targets, config)
        save_tuples(ctx, _Input(logits), targets, saved)
        ctx.config, ctx.has_run = config, False
        # Autograd checks no version of a tensor that was saved through hooks, as in checkpointing.
        ctx.in_place = (
            config.inplace_backward
            and not (config.compiled or is_traced(logits))
            and not _saves_through_hooks()
            and not _producer_saved_through_hooks(logits.grad_fn)
        )
        if ctx.in_place:
            # Autograd runs the lowest number last, so other users of the logits see them intact.
            ctx._set_sequence_nr(0)
        return loss

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.has_run and ctx.config.inplace_backward:  # even where it had memory of its own
            raise RuntimeError(
                "the first backward gave up the logits: a second needs inplace_backward=False"
            )
        (logits,), targets, saved = saved_tuples(ctx)
        tensors = [each for each in (grad_output, *targets) if each is not None]
        ctx.has_run, in_place = True, ctx.in_place and not is_traced(*tensors)
        if in_place:  # Whatever else has saved the logits must now raise, and not read a gradient.
            torch.autograd.graph.increment_version(logits)
        grad = cross_entropy_backward(logits, targets, ctx.config, saved, grad_output, in_place)
        return grad, None, None


cross_entropy = differentiable(CrossEntropy)


def _saves_through_hooks() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


def _producer_saved_through_hooks(node: Any) -> bool:
    """Say whether the operation that made the logits, or their base, saved a tensor that way.

    Looking through a few operations covers views, and steps that work in place.
    """
    for _ in range(8):
        if node is None:
            break
        for name in [name for name in dir(node) if name.startswith("_raw_saved_")]:
            saved = getattr(node, name)
            if any(each.unpack_hook for each in (saved if isinstance(saved, tuple) else [saved])):
                return True
        node = node.next_functions[0][0] if node.next_functions else None
    return False
