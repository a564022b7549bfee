"""Compare what a step really allocates with its budget."""

import itertools
from functools import cache
from unittest import mock

import pytest
import torch

import vp_xent
from tests.cases import LOGGED
from tests.harness import (
    BF16,
    FP16,
    FP32,
    FP64,
    assert_matches,
    draw,
    each,
    exact,
    exact_in_strips,
    interpreted,
    leaf,
    slow,
)
from vp_xent import planner
from vp_xent.planner import MIB, Plan, memory


@cache
def workspace_of_each_gemm():
    """Return the bytes that cuBLAS takes anew in each call, or 0 if torch keeps its workspace."""
    a, out = torch.ones(2, 256, 256, device="cuda", dtype=BF16)
    torch.mm(a, a, out=out)
    torch.cuda.reset_peak_memory_stats()
    torch.mm(a, a, out=out)
    stats = torch.cuda.memory_stats()
    return stats["requested_bytes.all.peak"] - stats["requested_bytes.all.current"]


def peak_of(step, device):
    """Return the result of `step`, and the most that it has allocated at once."""
    if device == "cuda":
        # Autograd's own thread would free one step's tensors during the next, and hide the peak.
        with torch.autograd.set_multithreading_enabled(False):
            step()  # where cuBLAS keeps a workspace, it takes it now
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_stats()["requested_bytes.all.current"]
            results = step()
        peak = torch.cuda.memory_stats()["requested_bytes.all.peak"] - before
        peak -= workspace_of_each_gemm()
    else:
        with torch.profiler.profile(
            activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True
        ) as profile:
            results = step()
        events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
        events.sort(key=lambda event: event.start_ns())
        peak = max(itertools.accumulate(event.nbytes() for event in events))
    return results, peak


def measure(
    hidden, weight, target, autocast=None, function=vp_xent.linear_cross_entropy, **options
):
    """Return a step's results, and its peak allocation beyond the gradients that it returns."""

    def step():
        with torch.autocast(hidden.device.type, autocast or BF16, enabled=autocast is not None):
            loss = function(hidden, weight, target, **options)
        inputs = hidden, None if "weight_grad_buffer" in options else weight, options.get("bias")
        trained = [each for each in inputs if each is not None and each.requires_grad]
        return loss.detach(), *(torch.autograd.grad(100 * loss.sum(), trained) if trained else ())

    results, peak = peak_of(step, hidden.device.type)
    return results, peak - sum(gradient.nbytes for gradient in results[1:])


@pytest.mark.slow
@each("reduction", "mean", "none")
def test_a_gibibyte_of_logits_in_128_mib_on_the_cpu(reduction):
    hidden, weight, target = draw(2048, 16, 131072, FP32, ignored=0, device="cpu")
    got, peak = measure(hidden, weight, target, reduction=reduction, memory_budget=128 * MIB)
    assert 32 * MIB < peak <= 128 * MIB  # the lower bound shows that the measurement sees it

    grad_output = 100 / 2048 if reduction == "mean" else 100
    losses, *gradients = exact_in_strips(hidden, weight, target, grad_output)
    assert_matches(got, (losses.mean() if reduction == "mean" else losses, *gradients), FP32)


VARIANTS = {
    "bfloat16": lambda h, w: (h.to(BF16), w.to(BF16), {}),
    "float16": lambda h, w: (h.to(FP16), w.to(FP16), {}),
    "float32": lambda h, w: (h, w, {}),
    "float64": lambda h, w: (h.to(FP64), w.to(FP64), {"backend": "torch"}),
    "autocast": lambda h, w: (h, w, {"autocast": BF16}),
    "frozen weight": lambda h, w: (h.to(BF16), w.to(BF16).detach(), {}),
    "frozen hidden": lambda h, w: (h.to(BF16).detach(), w.to(BF16), {}),
    "no gradients": lambda h, w: (h.to(BF16).detach(), w.to(BF16).detach(), {}),
    "strided": lambda h, w: (
        h.to(BF16).transpose(0, 1).contiguous().transpose(0, 1),
        w.to(BF16).repeat_interleave(2, 1)[:, ::2],
        {},
    ),
}


@each("variant", *VARIANTS)
@each("reduction", "mean", "none")
@pytest.mark.parametrize(
    ("shape", "mib"),
    [
        pytest.param(((2, 768), 128, 8200), 6, id="tight"),
        pytest.param(((2, 768), 128, 8200), 16, id="roomy", marks=pytest.mark.gpu),
        pytest.param(((4, 1024), 512, 1030), 10, id="many-tokens", marks=pytest.mark.slow),
    ],
)
def test_the_budget_holds(backend, shape, mib, reduction, variant):
    if interpreted(backend):
        pytest.skip("too large for the interpreter")
    hidden, weight, target = draw(*shape, ignored=0.02)
    hidden, weight, options = VARIANTS[variant](hidden, weight)
    inputs = leaf(hidden, hidden.requires_grad), leaf(weight, weight.requires_grad), target
    options = {"backend": backend, "reduction": reduction, "memory_budget": mib * MIB} | options
    assert measure(*inputs, **options)[1] <= mib * MIB


def every_statistic(*inputs, reduction, **options):
    return sum(
        each.sum()
        for each in vp_xent.linear_token_stats(*inputs, **options)[:4]
        if each is not None
    )


def token_loss(*inputs, reduction, **options):
    return vp_xent.linear_token_loss(*inputs, lambda s: s.logprob.exp() + s.entropy, **options)[0]


MIXES = {
    "every option": lambda w, t: {
        **{"bias": leaf(w[:, 0]), "class_weight": w[:, 1].detach().abs(), "token_weight": t},
        **{"temperature": 1 + t.abs(), "label_smoothing": 0.1, "z_loss": 0.1, "shift": True},
    },
    "cap": lambda w, t: {"softcap": 5, "z_loss": 0.1},
    "cap and smoothing": lambda w, t: {"softcap": 5, "label_smoothing": 0.1},
    "buffer": lambda w, t: {"weight_grad_buffer": torch.zeros_like(w, dtype=FP32)},
    "entropy": lambda w, t: {"function": every_statistic, "entropy": True, "softcap": 5},
    "top k": lambda w, t: {"function": every_statistic, "top_k": 32},
    "top 1024": lambda w, t: {
        "function": every_statistic,
        "top_k": 1024,
        "memory_budget": 96 * MIB,
    },
    "logged": lambda w, t: {"function": every_statistic, "entropy": True, **LOGGED},
    "token loss": lambda w, t: {"function": token_loss, "entropy": True, **LOGGED},
    "candidates": lambda w, t: {
        "function": every_statistic,
        "candidates": t.abs()[:, None].repeat(1, 24),
    },
}


@each("mix", *MIXES)
@pytest.mark.parametrize(
    ("dtype", "reduction", "mib"),
    [(BF16, "mean", 7), slow(FP16, "none", 12), slow(FP16, "mean", 20)],
)
def test_no_mix_of_options_breaks_the_budget(backend, dtype, reduction, mib, mix):
    if interpreted(backend):
        pytest.skip("too large for the interpreter")
    hidden, weight, target = draw(1024, 64, 8200, dtype, ignored=0.02)  # 32 MiB of logits
    options = {"backend": backend, "reduction": reduction, "memory_budget": mib * MIB}
    options |= MIXES[mix](weight, target)
    assert measure(hidden, weight, target, **options)[1] <= options["memory_budget"]


@each("entropy", False, True)
def test_a_frozen_heads_statistics_keep_the_budget_whichever_gets_a_gradient(entropy):
    def function(*inputs, **options):
        stats = vp_xent.linear_token_stats(*inputs, entropy=True, **options)
        return stats.entropy if entropy else stats.logprob

    hidden, weight, target = draw(1024, 64, 8200, BF16, ignored=0.02)
    _, peak = measure(hidden, weight.detach(), target, function=function, memory_budget=7 * MIB)
    assert peak <= 7 * MIB


def test_a_block_scaled_accumulator_of_a_few_features_keeps_the_budget():
    inputs = draw(2048, 8, 6500, BF16, ignored=0)
    assert measure(*inputs, memory_budget=5.5 * MIB, backend="torch")[1] <= 5.5 * MIB


@each("budget", 0, 2e6, 3 * MIB, float("inf"))
def test_results_do_not_depend_on_the_budget(backend, budget):
    inputs = draw(260, 32, 2100)
    got = vp_xent.linear_cross_entropy(*inputs, memory_budget=budget, backend=backend)
    assert_matches((got, *torch.autograd.grad(got, inputs[:2])), exact(*inputs, 1.0), FP32)


@each("variant", "bfloat16", "float16", "float32", "autocast")
def test_a_recomputed_block_borrows_the_weights_gradient(backend, variant):
    if interpreted(backend):
        pytest.skip("too large for the interpreter")
    hidden, weight, target = draw(512, 512, 4200, ignored=0)
    hidden, weight, options = VARIANTS[variant](hidden.to(BF16).float(), weight.to(BF16).float())
    inputs, size = (leaf(hidden), leaf(weight), target), 2 if options else hidden.itemsize
    enough, peaks = 2048 * size // weight.itemsize, []  # rows of dW, to hold the block
    for saved_cols in 0, enough:
        plan = Plan(False, 512, saved_cols, 2048, MIB)
        with mock.patch.object(planner, "make_plan", return_value=plan) as spy:
            got, peak = measure(*inputs, reduction="none", backend=backend, **options)
        assert peak <= memory(spy.call_args.args[0], plan)
        assert_matches(
            got, exact(*inputs, 100, reduction="none"), options.get("autocast", hidden.dtype)
        )
        peaks.append(peak)
    assert peaks[1] - enough * 512 * size < peaks[0] - 512 * 1024 * size
