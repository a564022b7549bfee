"""Test `linear_token_loss` on one device. The property tests draw its objectives at random."""

import math
from functools import partial

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import vp_xent
from tests.cases import GRADIENT_ERROR
from tests.harness import (
    BF16,
    DEVICE,
    FP16,
    FP32,
    assert_same_bits,
    cannot_take,
    draw,
    each,
    error,
    leaf,
    scheduled,
    work_of,
)
from vp_xent import linear_token_loss, linear_token_stats, planner, reference


def grpo(stats, old_logprob, advantage):
    ratio = (stats.logprob - old_logprob).exp()
    surrogate = torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
    return -surrogate - 0.01 * stats.entropy


def nll(stats):
    return -stats.logprob


def rollout(dtype=FP32, classes=600, **options):
    """Return a call's arguments for `grpo`. The old policy is clipped on either side, or not."""
    hidden, weight, target = draw((3, 50), 32, classes, dtype, **options)
    with torch.no_grad():
        logprob = reference.linear_token_stats(hidden.double(), weight.double(), target).logprob
    old = logprob.float() + torch.tensor([-0.5, 0.1, 0.5, -0.1, 0], device=DEVICE).repeat(10)
    return hidden, weight, target, grpo, old, torch.tensor([[1.0], [-2.0], [0.5]], device=DEVICE)


def step(function, hidden, weight, *others, **options):
    loss, _ = function(hidden, weight, *others, **{"entropy": True} | options)
    return loss.detach(), *torch.autograd.grad(100 * loss, (hidden, weight))


def assert_right(got, hidden, weight, *others, **options):
    wide = leaf(hidden.double()), leaf(weight.double())
    want = step(reference.linear_token_loss, *wide, *others, **options)
    assert error(got[0], want[0]) < 2e-5
    assert max(map(error, got[1:], want[1:])) < GRADIENT_ERROR[hidden.dtype]


def test_the_reference_is_the_mean_over_the_valid_tokens():
    hidden, weight, target, _, old, advantage = inputs = rollout()
    stats = reference.linear_token_stats(hidden, weight, target, entropy=True)
    want = grpo(stats, old, advantage)[target >= 0].mean()
    torch.testing.assert_close(reference.linear_token_loss(*inputs, entropy=True)[0], want)


@each("dtype", BF16, FP16, FP32)
@cannot_take("in_forward", dtype=[FP16])
def test_grpo(backend, schedule, dtype):
    inputs = rollout(dtype)
    assert_right(got := step(linear_token_loss, *inputs, backend=backend), *inputs)
    assert_same_bits(got, step(linear_token_loss, *inputs, backend=backend))


@each("softcap", None, 5.0)
@each("plan", "saved", "in_forward")
def test_even_the_entropy_alone_computes_the_logits_once(backend, plan, softcap):
    inputs = *draw(150, 32, 600, BF16, spread=0.3, ignored=0), lambda stats: stats.entropy
    with scheduled(plan), work_of(backend, 150 * 600) as work:
        got = step(linear_token_loss, *inputs, softcap=softcap, backend=backend)
    assert_right(got, *inputs, softcap=softcap)
    assert work() == 1


def test_the_statistics_are_those_of_linear_token_stats(backend):
    hidden, weight, target = draw((3, 20), 16, 90)
    options = {"top_k": 2, "is_top1": True, "entropy": True, "shift": True, "backend": backend}
    _, got = linear_token_loss(hidden, weight, target, nll, **options)
    for ours, want in zip(got, linear_token_stats(hidden, weight, target, **options), strict=True):
        assert ours is want is None or (torch.equal(ours, want) and not ours.requires_grad)


@each("host_sync", True, False)
@cannot_take("recomputed")
def test_the_function_never_sees_an_ignored_token(backend, schedule, host_sync):
    hidden, weight, target = draw(150, 16, 90, ignored=0.6)
    seen = []

    def function(stats, position):
        seen.extend(torch._C._functorch.get_unwrapped(position).tolist())
        return -stats.logprob

    positions = torch.arange(150, device=DEVICE)
    options = {"entropy": True, "host_sync": host_sync, "backend": backend}
    loss, _ = linear_token_loss(hidden, weight, target, function, positions, **options)
    assert set(seen) == set(positions[target >= 0].tolist())
    assert error(loss, reference.linear_cross_entropy(hidden, weight, target)) < 2e-5


@each("host_sync", True, False)
@each("shape", (0,), (2, 3), ())
def test_without_a_valid_token_everything_is_zero(backend, shape, host_sync):
    hidden, weight, target = draw(shape, 16, 90, ignored=1.1)
    inputs = leaf(hidden * math.nan), weight, target, lambda stats: stats.entropy.log()
    got = step(linear_token_loss, *inputs, host_sync=host_sync, backend=backend)
    assert not any(each.any() for each in got)


@each("shape", (), (20,), (3, 1), (1, 20), (3, 20), (3, 1, 4), (3, 20, 2, 2))
def test_a_tensor_broadcasts_to_the_target_and_stays_with_its_position(shape):
    hidden, weight, target = draw((3, 20), 16, 90)
    values = torch.rand(shape, device=DEVICE)
    loss, stats = linear_token_loss(
        hidden, weight, target, lambda s, x: x.sum() * s.logprob, values, shift=True, normalizer=2
    )
    weights = values.flatten(2).sum(2) if len(shape) > 2 else values
    assert error(loss, (weights * stats.logprob).sum() / 2) < 1e-6


@cannot_take("recomputed", "chunked")
def test_backward_uses_what_the_function_was_in_forward(schedule):
    hidden, weight, target = draw(150, 16, 90)
    want, factor = step(linear_token_loss, hidden, weight, target, nll), [1]
    loss, _ = linear_token_loss(hidden, weight, target, lambda stats: factor[0] * nll(stats))
    factor[0] = math.nan
    for _ in range(2):  # The second pass repeats the forward.
        got = torch.autograd.grad(100 * loss, (hidden, weight), retain_graph=True)
        assert_same_bits(got, want[1:])


@each("how", "checkpoint", "reentrant", "flops", "compile", "autocast", "offload")
@cannot_take("recomputed", "chunked")
def test_inside_other_machinery(schedule, how):
    hidden, weight, *others = inputs = rollout(BF16 if how == "autocast" else FP32, classes=90)

    def loss_of(hidden, weight):
        return linear_token_loss(hidden, weight, *others, entropy=True)[0]

    def inside(context):
        with context:
            return loss_of(hidden, weight)

    loss = {
        "checkpoint": partial(checkpoint, loss_of, hidden, weight, use_reentrant=False),
        "reentrant": partial(checkpoint, loss_of, hidden, weight, use_reentrant=True),
        "flops": partial(inside, FlopCounterMode(display=False)),
        "compile": partial(torch.compile(loss_of, backend="aot_eager"), hidden, weight),
        "autocast": partial(inside, torch.autocast(DEVICE, BF16)),
        "offload": partial(inside, torch.autograd.graph.save_on_cpu()),
    }[how]()
    (100 * loss).backward()
    assert_right((loss, hidden.grad, weight.grad), *inputs)


@each("mode", torch.no_grad, torch.inference_mode)
def test_without_gradients(mode):
    inputs = rollout(classes=90)
    with mode():
        loss, _ = linear_token_loss(*inputs, entropy=True)
    assert error(loss, reference.linear_token_loss(*inputs, entropy=True)[0]) < 2e-5


def test_a_second_call_reuses_the_plan():
    inputs = draw(9, 16, 20)
    losses = [linear_token_loss(*inputs, nll)]  # Each live graph has a key of its own.
    misses = planner.problem_of.cache_info().misses
    losses.append(linear_token_loss(*inputs, nll))
    assert planner.problem_of.cache_info().misses == misses


def test_on_fake_tensors():
    with FakeTensorMode():
        hidden, weight = (leaf(torch.empty(n, 8, device=DEVICE)) for n in (5, 9))
        target = torch.zeros(5, dtype=torch.int64, device=DEVICE)
        got = step(linear_token_loss, hidden, weight, target, nll)
    assert [each.shape for each in got] == [(), (5, 8), (9, 8)]


def test_a_function_that_refuses_an_empty_batch():
    def function(stats):
        assert torch._C._functorch.get_unwrapped(stats.lse).numel()
        return stats.entropy

    inputs = *draw(50, 16, 90), function
    assert_right(step(linear_token_loss, *inputs), *inputs)


def test_a_function_may_write_to_its_statistics():
    def function(stats):
        return stats.logprob.mul_(-2)

    inputs = draw(50, 16, 90)
    loss, stats = linear_token_loss(*inputs, function)
    assert error(loss, 2 * reference.linear_cross_entropy(*inputs)) < 2e-5
    assert (stats.logprob <= 0).all()


def test_a_loss_of_logged_statistics_alone_has_no_gradient():
    loss, _ = linear_token_loss(*draw(50, 16, 90), lambda s: s.mean_logit, mean_logit=True)
    assert not loss.requires_grad


def test_a_tensor_that_could_be_by_sequence_or_by_position_raises():
    with pytest.raises(ValueError, match="could be the first or the last dimensions"):
        linear_token_loss(*draw((4, 4), 16, 90), grpo, torch.ones(4, device=DEVICE))


def test_a_captured_parameter_raises_beside_a_frozen_model():
    hidden, weight, target = draw(50, 16, 90)
    with pytest.raises(ValueError, match="captures a tensor"):
        linear_token_loss(hidden.detach(), weight.detach(), target, lambda s: TRAINED * s.lse)


TRAINED = torch.ones((), device=DEVICE, requires_grad=True)
BAD = {
    "not callable": ([3], TypeError, "function must be callable"),
    "raises": ([lambda stats: 1 / 0], ZeroDivisionError, "division by zero"),
    "a vector": ([lambda s: s.lse.expand(2)], ValueError, r"scalar .* got \[2\]"),
    "a number": ([lambda stats: 1.0], TypeError, "floating-point tensor, got float"),
    "a tuple": ([lambda s: (s.lse, s.lse)], TypeError, "got tuple"),
    "a bool": ([lambda s: s.lse > 0], TypeError, "got torch.bool"),
    "captures": ([lambda s: 2 * TRAINED * s.lse], ValueError, "captures a tensor"),
    "only captures": ([lambda s: TRAINED], ValueError, "captures a tensor"),
    "trained": ([grpo, TRAINED], ValueError, "tensor 1 after the function gets no grad"),
    "no tensor": ([grpo, TRAINED.detach(), 2], TypeError, "tensor 2 .* must be a tensor"),
    "[B]": ([grpo, torch.ones(3, device=DEVICE)], ValueError, r"\[3, 50\], .* got \[3\]"),
}


@each("name", *BAD)
def test_a_bad_function_or_tensor_raises_and_changes_nothing(name):
    (hidden, weight, target, *_), (arguments, kind, message) = rollout(classes=90), BAD[name]
    buffer = torch.zeros_like(weight)
    with scheduled("in_forward", must_run=False), pytest.raises(kind, match=message):
        linear_token_loss(hidden, weight, target, *arguments, weight_grad_buffer=buffer)
    assert not buffer.any() and hidden.grad is None


def test_the_heads_methods_run_inside_its_hooks():
    hidden, _, target = draw((3, 20), 16, 90)
    head, calls = vp_xent.VocabParallelHead(16, 90, bias=True, device=DEVICE), []
    head.register_forward_pre_hook(
        lambda _, inputs: calls.append(inputs) or (2 * inputs[0], target)
    )
    want = reference.linear_token_stats(2 * hidden, head.weight, target, bias=head.bias).logprob
    assert error(head.token_stats(hidden, target).logprob, want) < 2e-5
    assert error(head.token_loss(hidden, target, nll, normalizer=1)[0], -want.sum()) < 2e-5
    assert len(calls) == 2
    with pytest.raises(TypeError, match="z_loss is not an option of this head's token_stats"):
        head.token_stats(hidden, target, z_loss=0.1)
