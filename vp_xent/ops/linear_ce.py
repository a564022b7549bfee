"""The fused head and loss: its two operators, and the autograd function that joins them.

START HERE. On each rank, with X = `hidden` [N, H] and W = this rank's `weight` [V, H], a step is:

    forward    compact the valid tokens, and all-gather a header      core/batch.py
               GEMM: exp_logits = exp(X @ W.T - offset)               core/forward.py
               all-gather each token's (row_max, sum_exp): the loss   core/forward.py
               fix up exp_logits in place, which gives dlogits        core/forward.py
    backward   dgrad: dX = row_scale * (dlogits @ W)                  core/backward.py
               start the all-reduce of dX                             core/backward.py
               wgrad: dW = dlogits.T @ (row_scale * X), beside it     core/backward.py

`kernels/api.py` has the algebra. Where `exp_logits` do not fit the memory budget, the planner cuts
the tokens into *chunks* or the classes into *blocks*, for one of the orders in `core/schedules.py`.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from vp_xent import planner
from vp_xent.config import (
    DIFFERENTIABLE_STATS,
    STATS,
    TOKEN_LOSS,
    LossConfig,
    Operands,
    Shapes,
    Targets,
)
from vp_xent.core import schedules, token_function
from vp_xent.core.batch import Batch, begin_batch, fake_batch, resume_batch
from vp_xent.core.distillation import Distillation, require_teacher
from vp_xent.core.head import Head
from vp_xent.core.objectives import Loss, Objective, Results, Stats, TokenLoss
from vp_xent.core.schedules import Grads, Saved
from vp_xent.distributed.rank_check import NUM_FIELDS, may_wait
from vp_xent.ops.library import differentiable, operator, save_tuples, saved_tuples
from vp_xent.planner import Plan


class ForwardOutputs(NamedTuple):
    results: Results
    saved: Saved


class Wanted(NamedTuple):
    """Says which gradients one backward pass is to compute."""

    hidden: bool
    weight: bool
    bias: bool

    @classmethod
    def all_of(cls, config: LossConfig) -> "Wanted":
        return cls(
            hidden=config.hidden_requires_grad,
            weight=config.weight_requires_grad,
            bias=config.bias_requires_grad,
        )


def _plan(config: LossConfig, shapes: Shapes, num_tokens: int) -> Plan:
    config = config.for_caches()
    if config.dynamic:
        return planner.plan_for_many_lengths(config, shapes, num_tokens)
    return planner.make_plan(planner.problem_of(config, shapes, num_tokens), config.memory_budget)


def objective_of(batch: Batch) -> Objective:
    if batch.targets.teacher_weight is not None:
        return Distillation(batch)
    reduction = batch.config.reduction
    return (Stats if reduction == STATS else TokenLoss if reduction == TOKEN_LOSS else Loss)(batch)


def _fake_forward(operands: Operands, targets: Targets, config: LossConfig) -> ForwardOutputs:
    batch, hidden = fake_batch(targets, config), operands.hidden
    # The planner caches by these shapes, so all but a dynamic N are specialised here.
    shapes = Shapes.of(targets, operands)._replace(target=(), hidden=(int(hidden.shape[-1]),))
    plan = _plan(config, shapes, batch.num_tokens if config.dynamic else int(batch.num_tokens))
    head, objective = Head(batch, operands, plan), objective_of(batch)
    stats = objective.allocate_stats()
    headers = batch.empty(batch.num_ranks, NUM_FIELDS, dtype=torch.int64)
    saved = schedules.allocate_saved(batch, head, stats, headers, divisor=batch.empty())
    return ForwardOutputs(objective.results(stats, saved.divisor), saved)


def _gemm_flops(operands: Operands, targets: Targets) -> int:
    """Count one GEMM of a dense head, as an MFU needs, whatever is recomputed or ignored."""
    return 2 * targets.target.numel() * operands.weight.numel()


def _forward_flops(operands: Operands, targets: Targets, *_: object) -> int:
    teacher = 0 if targets.teacher_weight is None else targets.teacher_weight.numel()
    return _gemm_flops(operands, targets) + 2 * targets.target.numel() * teacher


@operator(_fake_forward, flops=_forward_flops)
def linear_ce_forward(operands: Operands, targets: Targets, config: LossConfig) -> ForwardOutputs:
    """Return the call's results, and what backward needs. Their shapes follow from the plan."""
    shapes = Shapes.of(targets, operands)
    if shapes.teacher_hidden_size:  # A retained graph may run this again, long after the call.
        require_teacher(targets)
    plan = _plan(config, shapes, targets.target.numel())
    batch, header = begin_batch(targets, config, shapes, plan.scratch, operands, plan.chunk_size)
    if not (batch.backend.skips_ignored_rows and batch.num_tokens):
        header.wait()  # Otherwise `forward_chunk` waits, once the GEMM is queued.

    head = Head(batch, operands, plan)
    schedule = schedules.forward_with_grads if plan.grad_in_forward else schedules.forward_and_save
    results, saved = schedule(batch, head, header, objective_of(batch))
    return ForwardOutputs(results, saved)


def _fake_backward(
    operands: Operands,
    targets: Targets,
    config: LossConfig,
    saved: Saved,
    grad_outputs: Results,
    wanted: Wanted,
    buffer: Tensor | None,
) -> Grads:
    hidden, weight = operands.hidden, operands.weight
    returns_dw = wanted.weight and saved.grad_weight is None and buffer is None
    return Grads(
        hidden=hidden.new_empty(hidden.shape)
        if wanted.hidden and saved.grad_hidden is None
        else None,
        weight=weight.new_empty(weight.shape) if returns_dw else None,
        bias=saved.divisor.new_empty(weight.shape[0]) if wanted.bias else None,
    )


def _backward_flops(
    operands: Operands,
    targets: Targets,
    config: LossConfig,
    saved: Saved,
    grad_outputs: Results,
    wanted: Wanted,
    buffer: Tensor | None,
) -> int:
    return int(wanted.hidden + wanted.weight) * _gemm_flops(operands, targets)


@operator(
    _fake_backward,
    mutates=("saved_exp_logits", "saved_grad_hidden", "saved_grad_weight", "buffer"),
    flops=_backward_flops,
)
def linear_ce_backward(
    operands: Operands,
    targets: Targets,
    config: LossConfig,
    saved: Saved,
    grad_outputs: Results,
    wanted: Wanted,
    buffer: Tensor | None,
) -> Grads:
    """Return the `wanted` gradients, except those left in `saved` or added to `buffer`."""
    plan = _plan(config, Shapes.of(targets, operands), targets.target.numel())
    if wanted != Wanted.all_of(config):
        config = config._replace(
            hidden_requires_grad=wanted.hidden,
            weight_requires_grad=wanted.weight,
            bias_requires_grad=wanted.bias,
        )
    batch = resume_batch(targets, config, saved, plan.scratch)
    if saved.headers is None or not wanted.hidden:  # This pass sums no dX to put its stamp on.
        batch.defer_stamp(grad_outputs)
    head = Head(batch, operands, plan)
    if plan.grad_in_forward and config.reduction == STATS:
        return schedules.backward_of_frozen_stats(
            batch, head, objective_of(batch), saved, grad_outputs
        )
    if plan.grad_in_forward:
        return schedules.backward_by_scaling(batch, head, saved, grad_outputs, buffer)
    if targets.teacher_weight is not None and plan.saved_cols < planner.widest_shard(config):
        require_teacher(targets)  # All ranks check, even one that has nothing to recompute.
    objective = objective_of(batch)
    return schedules.backward_and_recompute(batch, head, objective, saved, grad_outputs, buffer)


class LinearCrossEntropy(torch.autograd.Function):
    """Joins the two operators, and keeps a retained graph right though backward is in place."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        buffer: Tensor | None,
        targets: Targets,
        config: LossConfig,
    ) -> Results:
        # All ranks must plan alike, though the compiler may treat N as dynamic on only some ranks.
        if isinstance(targets.target.numel(), torch.SymInt) or (config.compiled and config.group):
            config = config._replace(dynamic=True)
        operands = Operands(hidden, weight, bias)
        results, saved = linear_ce_forward(operands, targets, config)
        save_tuples(ctx, operands, targets, saved)
        # The buffer is no saved tensor, since other micro-batches may add to it in the meantime.
        ctx.buffer, ctx.config = buffer, config
        ctx.overwritten, ctx.first_half = set(), None  # See `_saved_for_this_pass`.
        if config.returns_stats or results.divergence is not None:
            with_grad = DIFFERENTIABLE_STATS if results.loss is None else ("loss",)
            logged = [each for name, each in results._asdict().items() if name not in with_grad]
            ctx.mark_non_differentiable(*[each for each in logged if each is not None])
        if config.token_function:  # The table of functions does not keep this one alive.
            ctx.token_function = token_function.find(config)
        ctx.set_materialize_grads(False)  # A statistic that goes unused then costs nothing.
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        operands, targets, saved = saved_tuples(ctx)
        grad_outputs, wanted = Results(*grads), _wanted(ctx)
        if not (saved.exp_logits is saved.grad_hidden is saved.grad_weight is None):
            saved = _saved_for_this_pass(ctx, operands, targets, saved, grad_outputs, wanted)
        buffer = ctx.buffer if wanted.weight else None
        dx, dw, dbias = linear_ce_backward(
            operands, targets, ctx.config, saved, grad_outputs, wanted, buffer
        )
        if saved.grad_hidden is not None:
            dx = saved.grad_hidden.view(operands.hidden.shape)
        if saved.grad_weight is not None:
            dw = saved.grad_weight.view(operands.weight.dtype)
        return dx, dw, None if dbias is None else dbias.to(operands.bias.dtype), None, None, None


_apply = differentiable(LinearCrossEntropy)


def linear_ce(
    operands: Operands, buffer: Tensor | None, targets: Targets, config: LossConfig
) -> Results:
    """Return a checked call's results, attached to the autograd graph. `buffer` is [V, H]."""
    # Under `autograd.grad`, the engine does not answer `_wanted` for a leaf, but does for its view.
    needs_views = not config.compiled and torch.is_grad_enabled()
    hidden, weight, bias = [
        x.view_as(x) if needs_views and x is not None and x.requires_grad and x.is_leaf else x
        for x in operands
    ]
    results: Results = _apply(hidden, weight, bias, buffer, targets, config)
    return results


def _wanted(ctx: Any) -> Wanted:
    """Ask the engine, since `backward(inputs=...)` may want fewer than `needs_input_grad` says.

    A compiled graph always computes all gradients.
    """
    wanted = list(Wanted.all_of(ctx.config))
    if sum(wanted) > 1 and not ctx.config.compiled and not torch.compiler.is_compiling():
        for index, (node, _) in enumerate(ctx.next_functions[:3]):
            wanted[index] = wanted[index] and torch._C._will_engine_execute_node(node)
    return Wanted(*wanted)


def _saved_for_this_pass(
    ctx: Any, operands: Operands, targets: Targets, saved: Saved, grads: Results, wanted: Wanted
) -> Saved:
    """Return what this pass reads, and note what it is about to overwrite.

    There are three cases.

    - A first pass reads what forward saved.
    - The second half of a split backward, as in a zero-bubble pipeline, reads the `dlogits` that
      the first half made for the same `grads`.
    - Any other pass on a retained graph runs the forward again, if it needs something that an
      earlier pass has overwritten.
    """
    uses = {"exp_logits": True, "grad_hidden": wanted.hidden, "grad_weight": wanted.weight}
    written = {name for name, used in uses.items() if used and getattr(saved, name) is not None}
    config, first_half, ctx.first_half = ctx.config, ctx.first_half, None
    if first_half is not None and all(map(_are_equal, first_half.grads, grads)):
        saved = first_half.saved
    elif written & ctx.overwritten:
        saved = linear_ce_forward(operands, targets, config).saved
    ctx.overwritten |= written

    is_half = "exp_logits" in written and wanted != Wanted.all_of(config)
    can_compare = is_half and may_wait(operands.hidden.device, config.host_sync)
    if can_compare and torch._C._autograd._get_current_graph_task_keep_graph():
        dlogits = saved.dlogits if saved.exp_logits is None else saved.exp_logits
        copies = Results(*[each if each is None else each.clone() for each in grads])
        ctx.first_half = _FirstHalf(saved._replace(exp_logits=None, dlogits=dlogits), copies)
    # `data` hides the writes from autograd's version check, for which `ctx.overwritten` stands in.
    aliases: dict[str, Any] = dict.fromkeys(uses)
    for name in written:
        aliases[name] = tensor if (tensor := getattr(saved, name)) is None else tensor.data
    return saved._replace(**aliases)


class _FirstHalf(NamedTuple):
    """Holds the `dlogits` that a first pass has made for these `grads`.

    They are kept here, because a saved-tensor hook would hand the second pass a fresh `exp_logits`.
    """

    saved: Saved
    grads: Results


def _are_equal(first: Tensor | None, second: Tensor | None) -> bool:
    return first is second if first is None or second is None else torch.equal(first, second)
