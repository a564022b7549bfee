"""Test the loss with autograd's features, such as retained graphs and checkpointing."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import vp_xent
from tests.harness import (
    BF16,
    DEVICE,
    FP16,
    FP32,
    assert_matches,
    assert_same_bits,
    cannot_take,
    draw,
    each,
    error,
    exact,
    fused,
    run,
)
from tests.subjects import Subject, every_function


@each("dtype", BF16, FP16)
def test_a_retained_graph_runs_again(backend, schedule, dtype):
    hidden, weight, target = draw(150, 64, 600, dtype)
    loss = vp_xent.linear_cross_entropy(hidden, weight, target, backend=backend)
    first, other, again = (
        torch.autograd.grad(loss * grad_output, (hidden, weight), retain_graph=True)
        for grad_output in (37.0, -500.0, 37.0)
    )
    assert_matches((loss, *first), exact(hidden, weight, target, 37.0), dtype)
    assert_matches((loss, *other), exact(hidden, weight, target, -500.0), dtype)
    assert_same_bits(first, again)


def test_two_losses_before_one_backward(backend, schedule):
    hidden, weight, target = draw(150, 64, 600)
    labels = target, target.roll(1)
    loss = sum(vp_xent.linear_cross_entropy(hidden, weight, y, backend=backend) for y in labels)
    loss.backward()
    want = [a + b for a, b in zip(*(exact(hidden, weight, y, 1.0) for y in labels), strict=True)]
    assert_matches((loss, hidden.grad, weight.grad), want, hidden.dtype)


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


def test_selective_checkpointing_does_not_replay_the_gemms_inside(schedule):
    def contexts():
        return create_selective_checkpoint_contexts(
            [torch.ops.aten.addmm.out, torch.ops.aten.mm.out]
        )

    def checkpointed(*inputs):
        function = vp_xent.linear_cross_entropy
        return checkpoint(function, *inputs, use_reentrant=False, context_fn=contexts)

    inputs = draw(150, 64, 600, BF16)
    assert_same_bits(run(checkpointed, *inputs), fused(*inputs))


def negated_lazily(tensor):
    """Return the same values, as a lazily negated view of their opposites."""
    view = torch.complex(tensor, -tensor).conj().imag
    assert view.is_neg()
    return view


@every_function
def test_tensors_that_are_negated_lazily(backend, name):
    subject = Subject(name, dtype=FP32, backend=backend)
    hidden, target = subject.batch(20)
    grad_output = torch.tensor(3.0, device=DEVICE)

    def step(view):
        value = subject.function(view(hidden), target)
        return value, *torch.autograd.grad(value, (hidden, subject.weight), view(grad_output))

    assert max(map(error, step(negated_lazily), step(torch.clone))) < 1e-6


@each("name", "softmax", "log_softmax", "cross_entropy")
def test_logits_and_grad_outputs_that_are_lazy(backend, name):
    logits, _, target = draw(5, 16, 16)
    function, labels = getattr(vp_xent, name), [target] * (name == "cross_entropy")

    def step(view):
        result = function(view(logits), *labels, backend=backend)
        return result, *torch.autograd.grad(result, logits, view(result.detach()))

    assert max(map(error, step(negated_lazily), step(torch.clone))) < 1e-6
    function(logits, *labels, backend=backend).sgn().backward(step(torch.clone)[0])
    assert not logits.grad.any()


@each("reduction", "mean", "none")
@cannot_take("in_forward", reduction=["none"])
def test_a_grad_output_of_zeros_that_has_no_memory(backend, schedule, reduction):
    hidden, weight, target = draw(20, 64, 600, BF16)
    loss = vp_xent.linear_cross_entropy(
        hidden, weight, target, reduction=reduction, backend=backend
    )
    torch.stack([torch.ones_like(loss), loss]).sgn().sum().backward()  # a view of such zeros
    assert not hidden.grad.any()
    assert not weight.grad.any()


def test_a_buffer_that_is_negated_lazily_is_rejected():
    hidden, weight, target = draw(6, 8, 4)
    with pytest.raises(ValueError, match="weight_grad_buffer must hold its own values"):
        fused(hidden, weight, target, weight_grad_buffer=negated_lazily(weight.detach()))
