"""Backward computes what was asked for, once: dX and then dW, as in a zero-bubble pipeline."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import vp_xent
from tests.harness import (
    BF16,
    FP32,
    GRADIENT_ERROR,
    cannot_take,
    draw,
    each,
    error,
    leaf,
    scheduled,
)
from tests.test_loss import gemm_sizes  # noqa: F401
from vp_xent import reference
from vp_xent.ops import linear_ce

OPTIONS = {"plain": {}, "z_loss": {"z_loss": 0.1}, "smoothing": {"label_smoothing": 0.1}}


def loss_of(library, name, *inputs, **options):
    if name != "stats":
        return library.linear_cross_entropy(*inputs, **OPTIONS[name], **options)
    stats = library.linear_token_stats(*inputs, entropy=True, **options)
    return (stats.logprob + 0.3 * stats.entropy).mean()


def exact_gradients(name, hidden, weight, target, bias):
    fp64 = [leaf(each.double()) for each in (hidden, weight, bias)]
    return torch.autograd.grad(loss_of(reference, name, *fp64[:2], target, bias=fp64[2]), fp64)


@each("buffered", False, True)
@each("name", *OPTIONS, "stats")
@cannot_take("in_forward", name=["stats"])
def test_each_gradient_in_a_pass_of_its_own(schedule, name, buffered, gemm_sizes):  # noqa: F811
    hidden, weight, target = draw(150, 64, 600, BF16, ignored=0)
    bias, buffer = leaf(weight[:, 0]), torch.zeros_like(weight, dtype=FP32) if buffered else None
    with mock.patch.object(linear_ce, "begin_batch", wraps=linear_ce.begin_batch) as forward:
        loss = loss_of(vp_xent, name, hidden, weight, target, bias=bias, weight_grad_buffer=buffer)
        loss.backward(inputs=[hidden], retain_graph=True)
        assert not (buffered and buffer.any())
        loss.backward(inputs=[weight], retain_graph=True)
        (grad_bias,) = torch.autograd.grad(loss, bias)
    got = hidden.grad, buffer if buffered else weight.grad, grad_bias
    want = exact_gradients(name, hidden, weight, target, bias)
    assert max(map(error, got, want)) < GRADIENT_ERROR[BF16]
    assert forward.call_count == 1
    assert gemm_sizes["dx"] == 150 * 64 * 600
    assert gemm_sizes["dw"] == 150 * 64 * 600


@each("checkpointed", False, True)
@each("factor", 1, -3)
@each("name", "plain", "smoothing")
def test_dw_first_and_then_dx_for_any_grad_output(schedule, name, factor, checkpointed):
    hidden, weight, target = draw(150, 64, 600)
    bias = weight.detach()[:, 0]

    def function():
        return loss_of(vp_xent, name, hidden, weight, target, bias=bias)

    loss = checkpoint(function, use_reentrant=False) if checkpointed else function()
    (dw,) = torch.autograd.grad(loss, weight, retain_graph=True)
    (dx,) = torch.autograd.grad(factor * loss, hidden, retain_graph=True)
    both = torch.autograd.grad(loss, (hidden, weight))
    want = exact_gradients(name, hidden, weight, target, bias)[:2]
    assert max(map(error, (dx / factor, dw, *both), want * 2)) < 2e-5


@each("name", "saved", "in_forward")
def test_a_compiled_split_backward_never_adds_dw_twice(name):
    torch.compiler.reset()
    hidden, weight, target = draw(150, 64, 600)
    buffer = torch.zeros_like(weight)
    compiled = torch.compile(vp_xent.linear_cross_entropy, fullgraph=True, backend="aot_eager")
    with scheduled(name):
        loss = compiled(hidden, weight, target, weight_grad_buffer=buffer)
        with pytest.raises(RuntimeError, match=r"inplace operation|donated buffer"):
            loss.backward(inputs=[hidden], retain_graph=True)
            loss.backward(inputs=[weight])


@each("wanted", slice(0, 2), slice(0, 1))
def test_a_flop_counter_counts_what_it_does_for_the_dense_head(schedule, wanted):
    *leaves, target = draw((3, 50), 64, 600)

    def flops(function):
        with FlopCounterMode(display=False) as counter:
            hidden, weight = (each * 1 for each in leaves)
            torch.autograd.grad(function(hidden, weight), (hidden, weight)[wanted])
        return counter.get_total_flops()

    got = flops(lambda x, w: vp_xent.linear_cross_entropy(x, w, target))
    assert got == flops(
        lambda x, w: F.cross_entropy(F.linear(x, w).flatten(0, 1), target.flatten())
    )
    assert got == (1 + wanted.stop) * 2 * 150 * 64 * 600
