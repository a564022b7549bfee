"""The loss among PyTorch's machinery: retained graphs, checkpointing and the compiler."""

from unittest import mock

import pytest
import torch
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import vp_xent
from tests.harness import (
    BF16,
    FP16,
    assert_matches,
    assert_same_bits,
    draw,
    each,
    exact,
    fused,
    run,
)
from vp_xent.schedules import operators


@each("dtype", BF16, FP16)
def test_a_retained_graph_runs_again(backend, schedule, dtype):
    hidden, weight, target = draw(150, 64, 600, dtype)
    loss = vp_xent.linear_cross_entropy(hidden, weight, target, backend=backend)
    first, other, again = (
        torch.autograd.grad(loss * upstream, (hidden, weight), retain_graph=True)
        for upstream in (37.0, -500.0, 37.0)
    )
    assert_matches((loss, *first), exact(hidden, weight, target, 37.0), dtype)
    assert_matches((loss, *other), exact(hidden, weight, target, -500.0), dtype)
    assert_same_bits(first, again)


def test_two_losses_before_one_backward(backend, schedule):
    hidden, weight, target = draw(150, 64, 600)
    labels = target, target.roll(1)
    sum(vp_xent.linear_cross_entropy(hidden, weight, y, backend=backend) for y in labels).backward()
    want = [a + b for a, b in zip(*(exact(hidden, weight, y, 1.0) for y in labels), strict=True)]
    assert_matches((want[0].float(), hidden.grad, weight.grad), want, hidden.dtype)


def test_a_second_derivative_raises(schedule):
    hidden, weight, target = draw(6, 8, 4)
    loss = vp_xent.linear_cross_entropy(hidden, weight, target)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(loss, hidden, create_graph=True)


def test_a_weight_changed_before_backward_raises(schedule):
    hidden, weight, target = draw(6, 8, 4)
    loss = vp_xent.linear_cross_entropy(hidden, weight, target)
    weight.detach().mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@each("reentrant", True, False)
def test_activation_checkpointing(schedule, reentrant):
    def checkpointed(*inputs):
        return checkpoint(vp_xent.linear_cross_entropy, *inputs, use_reentrant=reentrant)

    inputs = draw(150, 64, 600, BF16)
    assert_same_bits(run(checkpointed, *inputs)[1:], fused(*inputs)[1:])


def test_selective_checkpointing_does_not_replay_the_products_inside(schedule):
    def contexts():
        return create_selective_checkpoint_contexts(
            [torch.ops.aten.addmm.out, torch.ops.aten.mm.out]
        )

    def checkpointed(*inputs):
        function = vp_xent.linear_cross_entropy
        return checkpoint(function, *inputs, use_reentrant=False, context_fn=contexts)

    inputs = draw(150, 64, 600, BF16)
    assert_same_bits(run(checkpointed, *inputs), fused(*inputs))


@each("host_sync", True, False)
def test_compiles_to_one_graph(schedule, host_sync):
    torch.compiler.reset()
    compiled = torch.compile(vp_xent.linear_cross_entropy, fullgraph=True, backend="aot_eager")
    for ignored in 0.1, 0.7:
        inputs = draw(150, 64, 600, BF16, ignored=ignored)
        want = fused(*inputs, host_sync=host_sync)
        assert_same_bits(run(compiled, *inputs, host_sync=host_sync), want)


@each("kind", "plain", "loss", "stats")
def test_the_operators_keep_their_schemas_and_their_static_shapes(schedule, kind):
    hidden, weight, target = draw((3, 50), 64, 600, BF16)
    with (
        FlopCounterMode(display=False),  # under any mode, a step goes through the operators
        mock.patch.object(operators, "forward", wraps=operators.forward) as forward,
        mock.patch.object(operators, "backward", wraps=operators.backward) as backward,
    ):
        objective_of(kind, weight, target)(hidden, weight, target).backward()
    for operator, spy in (operators.forward, forward), (operators.backward, backward):
        arguments = tree_map_only(torch.Tensor, torch.Tensor.detach, spy.call_args.args)
        # The schema's check compares values, and would take unused memory's NaN for a change.
        arguments = tree_map_only(torch.Tensor, torch.nan_to_num, arguments)
        checks = "test_schema", "test_faketensor"
        outcome = torch.library.opcheck(operator, arguments, test_utils=checks)
        assert set(outcome.values()) == {"SUCCESS"}


def objective_of(kind, weight, target, **shared):
    """A function from hidden, weight and target to a scalar, with many options or none."""
    shared |= {"bias": weight[:, 0].detach(), "softcap": 9.0, "shift": True}
    shared["temperature"] = 1 + target.abs() / 600

    def loss(*inputs):
        weights = {"token_weight": target % 3, "class_weight": weight[:, 1].detach().abs()}
        others = {"label_smoothing": 0.1, "z_loss": 0.01, "normalizer": 77}
        return vp_xent.linear_cross_entropy(*inputs, **shared, **weights, **others)

    def stats(*inputs):
        ids = torch.stack([target.abs(), target.abs() // 2], -1)
        got = vp_xent.linear_token_stats(*inputs, **shared, entropy=True, top_k=2, candidates=ids)
        return (got.logprob + got.entropy * got.top_logprobs[..., 1]).sum() + got[3].sum()

    return {"plain": vp_xent.linear_cross_entropy, "loss": loss, "stats": stats}[kind]


@each("kind", "loss", "stats")
def test_options_compile_and_run_again(schedule, kind):
    torch.compiler.reset()
    hidden, weight, target = draw((3, 50), 64, 600, BF16)
    eager = objective_of(kind, weight, target)
    want = run(eager, hidden, weight, target, 1.0)
    for function in eager, torch.compile(eager, fullgraph=True, backend="aot_eager"):
        loss = function(hidden, weight, target)
        for _ in range(2):
            gradients = torch.autograd.grad(loss, (hidden, weight), retain_graph=True)
            assert_same_bits((loss, *gradients), want)


def test_a_compiled_step_adds_to_the_buffer_and_takes_new_counts(schedule):
    torch.compiler.reset()
    hidden, weight, target = draw(150, 64, 600, BF16)
    compiled = torch.compile(vp_xent.linear_cross_entropy, fullgraph=True, backend="aot_eager")
    buffers = [torch.ones_like(weight, dtype=torch.float32) for _ in range(2)]
    for function, buffer in zip((vp_xent.linear_cross_entropy, compiled), buffers, strict=True):
        for count in range(100, 112):  # more than torch.compile would trace again for
            function(hidden, weight, target, normalizer=count, weight_grad_buffer=buffer).backward()
    assert weight.grad is None
    assert torch.equal(*buffers)
    assert (buffers[0] != 1).any()
