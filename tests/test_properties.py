"""Compare random combinations of options with float64. `ranks/test_properties.py` shards them."""

import random

import torch
from hypothesis import given, seed

import vp_xent
from tests.cases import (
    DIFFERENTIABLE,
    RANDOM,
    Case,
    cases,
    check_case,
    draw_case,
    draw_distillation,
    inputs_of,
    objective_of,
    seeded,
)
from tests.harness import DEVICE, FP64, cannot_take, each, interpreted, slow


@each("part", 0, slow(1), slow(2), slow(3))
def test_random_calls(backend, part):
    # On a GPU each new mix compiles kernels, and in the interpreter each call is slow.
    examples = 12 if interpreted(backend) else 25 if backend == "triton" else 100

    @seed(part)
    @seeded(examples)
    @given(cases(backend))
    def check(case):
        check_case(case)

    check()


@each("part", 0, slow(1))
def test_random_distillations(backend, part):
    @seed(part)
    @seeded(12 if interpreted(backend) else 20 if backend == "triton" else 80)
    @given(cases(backend, draw=draw_distillation))
    def check(case):
        check_case(case)

    check()


def pytest_generate_tests(metafunc):
    if "draw_number" in metafunc.fixturenames:
        metafunc.parametrize("draw_number", range(metafunc.config.getoption("random_calls")))


def test_numbered_draws(draw_number):
    """This needs --random-calls. Ten draws in a row share options, dtype and H, and so kernels."""
    mix, sizes = random.Random(draw_number // 10), random.Random(f"sizes {draw_number}")
    draw = draw_distillation if draw_number // 10 % 4 == 3 else draw_case
    case = draw(mix, "torch" if DEVICE == "cpu" else "triton", sizes=sizes)
    print(case)
    check_case(case)


SHARED = {"bias": RANDOM, "logit_scale": 0.7, "temperature": RANDOM, "shift": True}
OF_THE_LOSS = {
    "token_weight": RANDOM,
    "class_weight": RANDOM,
    "label_smoothing": 0.2,
    "z_loss": 0.1,
}
MIXES = {
    "mean": SHARED | OF_THE_LOSS,
    "none": SHARED | OF_THE_LOSS | {"reduction": "none"},
    "stats": SHARED | {"entropy": True, "candidates": 3, "top_k": 2},
    "objective": SHARED | {"entropy": True, "candidates": 3},
}


@each("softcap", None, 2.0)
@each("mix", *MIXES)
@cannot_take("in_forward", mix=["none", "stats"])
def test_gradcheck(schedule, mix, softcap):
    case = Case((2, 4), 3, [5], 5, FP64, MIXES[mix] | {"softcap": softcap}, spread=1.0)
    hidden, weight, target, options = inputs_of(case)

    def function(hidden, weight, bias):
        if mix == "objective":
            arguments = hidden, weight, target, *objective_of(case, DIFFERENTIABLE)
            return vp_xent.linear_token_loss(*arguments, **options | {"bias": bias})[0]
        if mix != "stats":
            return vp_xent.linear_cross_entropy(hidden, weight, target, **options | {"bias": bias})
        stats = vp_xent.linear_token_stats(hidden, weight, target, **options | {"bias": bias})
        return tuple(getattr(stats, name).nan_to_num(neginf=0) for name in DIFFERENTIABLE)

    inputs = hidden.detach().nan_to_num(0).requires_grad_(), weight, options["bias"]
    assert torch.autograd.gradcheck(function, inputs, fast_mode=DEVICE != "cpu")
