"""Test `cross_entropy` on logits that already exist."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, seed
from torch.utils.checkpoint import checkpoint

from tests.cases import seeded
from tests.harness import BF16, DEVICE, FP16, FP32, FP64, assert_same_bits, each, error, leaf
from tests.logit_cases import check_loss, compare_loss, draw_logits, logit_cases
from tests.test_memory import peak_of
from vp_xent import VocabShard, cross_entropy

INF = math.inf


def step(logits, target, function=cross_entropy, **options):
    logits = leaf(logits)
    loss = function(logits, target, **options)
    return loss.detach(), torch.autograd.grad(loss.sum(), logits)[0]


@each("part", *range(2))
def test_random_calls(backend, part):
    @seed(part)
    @seeded(100 if backend == "torch" else 15)
    @given(logit_cases(backend))
    def check(case):
        check_loss(case)

    check()


@each("dtype", BF16, FP16, FP32)
@each("classes", 1, 100, 1024, 2100, 8192 + 16)
def test_rows_may_end_anywhere(backend, dtype, classes):
    logits, target = draw_logits((9, classes), dtype)
    target[:2] = torch.tensor([0, classes - 1])
    compare_loss(logits, target, reduction="none", backend=backend)


@each("options", {}, {"label_smoothing": 0.2, "z_loss": 0.1, "softcap": 2.0, "shift": True})
def test_gradcheck(options):
    logits, target = draw_logits((2, 4, 5), FP64)
    assert torch.autograd.gradcheck(partial(cross_entropy, target=target, **options), logits)


@pytest.mark.parametrize(
    ("logits", "label", "options", "loss"),
    [
        ([8, 0], 1, {"logit_scale": 1 / 8}, math.log1p(math.e)),
        ([100, 0], 1, {"softcap": 30}, 30 * math.tanh(100 / 30)),
        ([-30] * 3, 0, {}, math.log(3)),
        ([0] * 3, 0, {"softcap": 1}, math.log(3)),
        ([-INF] * 9000 + [2], 9000, {}, 0),
        ([0, -INF, 0], 0, {}, math.log(2)),
        ([0, -INF], 0, {"softcap": 1}, math.log1p(1 / math.e)),
        ([0, torch.finfo(FP32).min, 0], 0, {"temperature": 0.5}, math.log(2)),
        ([32904] * 256, 7, {}, math.log(256)),
        ([3e30] * 4, 1, {"logit_scale": 1.7}, math.log(4)),
        ([0, -1e9, 0], 1, {}, 1e9),
        ([0, -INF, 0], 1, {}, INF),
        ([18, 0], 0, {}, math.exp(-18)),
        ([100, 0], 0, {"label_smoothing": 0.1}, 5),
        ([100, 0], 0, {"z_loss": 1e-4}, 1),
        ([0] * 4, 0, {"z_loss": 0.1}, math.log(4) + 0.1 * math.log(4) ** 2),
    ],
)
def test_hard_inputs(backend, logits, label, options, loss):
    inputs = torch.tensor([logits], dtype=FP32, device=DEVICE), torch.tensor([label], device=DEVICE)
    got, _ = compare_loss(*inputs, backend=backend, **options)
    assert got.item() == pytest.approx(loss, rel=2e-6, abs=0)


@each("value", math.nan, INF)
@each("column", 0, 3, 2099)
def test_a_logit_that_is_not_finite_shows_in_its_own_token_only(backend, value, column):
    logits = draw_logits((3, 2100))[0].detach()
    logits[1:, column] = value
    target = torch.tensor([3, 3, -100], device=DEVICE)
    loss, gradient = step(logits, target, reduction="none", backend=backend)
    assert loss.isfinite().tolist() == gradient.isfinite().all(1).tolist() == [True, False, True]
    assert not loss[2] and not gradient[2].any()


@each("shape", (0, 7), (2, 0, 7), (5, 7))
def test_no_valid_token(backend, shape):
    logits, target = draw_logits(shape, ignored=1)
    loss, gradient = step(logits, target, backend=backend)
    assert loss == 0 and gradient.shape == shape and not gradient.any()


def test_a_single_token(backend):
    compare_loss(*draw_logits((7,), ignored=0), backend=backend)


def test_float16_does_not_underflow_before_the_loss_scale(backend):
    logits, target = draw_logits((4, 4096), FP16, spread=0.1, ignored=0)
    loss = cross_entropy(logits, target, normalizer=2**16, backend=backend)
    want = 4 * step(logits.double(), target, F.cross_entropy)[1]
    assert error(torch.autograd.grad(2**16 * loss, logits)[0].relu(), want.relu()) < 4e-4


VIEWS = {
    "transposed": lambda whole: whole.transpose(0, 1),
    "shifted": lambda whole: whole[:, :-1],
    "cut": lambda whole: whole[..., 3:-4],
    "classes first": lambda whole: whole.movedim(0, -1),
    "every other": lambda whole: whole[::2, :, ::2],
}


@each("in_place", False, True)
@each("view", *VIEWS)
def test_any_strides(backend, view, in_place):
    whole = draw_logits((6, 5, 40), BF16)[0].detach()
    before, logits = whole.clone(), VIEWS[view](whole)
    target = draw_logits(logits.shape)[1]
    want = step(logits.contiguous(), target, backend=backend)
    got = step(logits, target, backend=backend, inplace_backward=in_place)
    assert_same_bits(got, want)
    if in_place:
        VIEWS[view](before).copy_(want[1])
    assert torch.equal(whole, before)


def test_expanded_logits_are_read_but_never_written(backend):
    row, target = draw_logits((1, 40))[0], draw_logits((6, 40))[1]
    compare_loss(row.expand(6, 40), target, backend=backend)
    for logits in row.expand(6, 40), row[0].unfold(0, 35, 1):
        with pytest.raises(ValueError, match="inplace_backward, must have memory for each element"):
            cross_entropy(logits, target, inplace_backward=True)


def test_a_retained_graph_and_a_second_loss_give_the_same_bits(backend):
    logits, target = draw_logits((9, 300), BF16)
    first, second = (cross_entropy(logits, target, z_loss=0.1, backend=backend) for _ in range(2))
    gradients = [
        torch.autograd.grad(x, logits, retain_graph=True)[0] for x in (first, first, second)
    ]
    assert_same_bits(gradients[1:], gradients[:2])
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(first, logits, create_graph=True)


def test_in_place_a_second_backward_raises(backend):
    logits, target = draw_logits((9, 300))
    loss = cross_entropy(logits * 1, target, inplace_backward=True, backend=backend)
    loss.backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="a second needs inplace_backward=False"):
        loss.backward()


def test_in_place_a_producer_that_saved_the_logits_raises(backend):
    source, target = draw_logits((9, 300))
    loss = cross_entropy(source.tanh(), target, inplace_backward=True, backend=backend)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@each("other", "producer", "producer of the base", "second loss", "offloaded", "checkpointed")
def test_in_place_whatever_else_needs_the_logits_gets_them(other):
    source, target = draw_logits((9, 300))

    def gradient(in_place):
        # Unlike `save_on_cpu`, these hooks keep the very memory on a GPU too.
        hooks = torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved)
        with hooks:
            logits = source.tanh() if "producer" in other else None
        logits, term = source * 1 if logits is None else logits, 0
        if other == "producer of the base":
            logits = logits.view(3, 3, 300).view(9, 300)
        elif other == "second loss":
            term = cross_entropy(logits, target.roll(1))
        elif other == "offloaded":
            with hooks:
                term = logits.logsumexp(1).square().mean()
        elif other == "checkpointed":
            term = checkpoint(lambda: logits.sin().cos().mean(), use_reentrant=False)
        loss = term + cross_entropy(logits, target, inplace_backward=in_place)
        return torch.autograd.grad(loss, source)[0]

    assert error(gradient(True), gradient(False)) < 1e-6


def test_in_place_after_a_tanh_under_save_on_cpu():
    source, target = draw_logits((9, 300))
    with torch.autograd.graph.save_on_cpu():
        logits = source.tanh()
    cross_entropy(logits, target, inplace_backward=True).backward()
    want = torch.autograd.grad(F.cross_entropy(source.double().tanh(), target), source)[0]
    assert error(source.grad, want) < 2e-5


@each("reentrant", False, True)
def test_in_place_under_checkpointing(reentrant):
    """Without reentry autograd checks no version, so tanh would take a gradient for its result."""
    source, target = draw_logits((9, 300))

    def loss_of(source, in_place):
        logits = source * 2 if reentrant else source.tanh()
        return cross_entropy(logits, target, inplace_backward=in_place)

    checkpoint(loss_of, source, True, use_reentrant=reentrant).backward()
    assert torch.equal(source.grad, torch.autograd.grad(loss_of(source, False), source)[0])


@each("in_place", False, True)
@each("backend", *["torch"] + ["triton"] * (DEVICE == "cuda"))
def test_no_float32_copy_and_in_place_no_copy_at_all(backend, in_place):
    tokens = 8192 if DEVICE == "cuda" else 512
    logits, target = draw_logits((2, tokens + 1, 32768 // 2), BF16)
    logits, target = logits[:, :-1], target[:, 1:]
    options = {"label_smoothing": 0.1, "softcap": 30, "inplace_backward": in_place}
    _, peak = peak_of(lambda: step(logits, target, backend=backend, **options), DEVICE)
    assert 0 < peak / logits.nbytes - (not in_place) < (0.01 if backend == "triton" else 0.25)


def test_autocast_changes_nothing(backend):
    logits, target = draw_logits((9, 300))
    with torch.autocast(DEVICE, BF16):
        got = step(logits, target, backend=backend)
    assert_same_bits(got, step(logits, target, backend=backend))


@each("label", 300, -1, 2**32 + 5)
def test_a_bad_label(backend, label):
    logits, target = draw_logits((9, 300), ignored=0)
    target[4] = label
    with pytest.raises(ValueError, match=f"target holds {label}, outside the vocabulary"):
        cross_entropy(logits, target, backend=backend)
    assert all(x.isnan().all() for x in step(logits, target, host_sync=False, backend=backend))


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        ({"logits": [[1.0]]}, TypeError, "logits must be a tensor"),
        ({"logits": torch.zeros(4, 6).long()}, TypeError, "logits must be bfloat16"),
        ({"logits": torch.zeros(())}, ValueError, "1 or more classes"),
        ({"logits": torch.zeros(4, 0)}, ValueError, "1 or more classes"),
        ({"logits": torch.zeros(4, 6, 2)}, ValueError, r"target must be \[4, 6\].* in logits"),
        ({"target": torch.zeros(4, 6)}, TypeError, "target must hold class ids"),
        ({"target": torch.zeros(4, device="meta").long()}, ValueError, "but logits is on cpu"),
        ({"shard": VocabShard.split(7, None)}, ValueError, "logits has 6 classes, but shard"),
        ({"shard": 6}, TypeError, "shard must be a VocabShard"),
        ({"inplace_backward": 1}, TypeError, "inplace_backward must be True or False"),
        ({"label_smoothing": 2}, ValueError, "label_smoothing must be"),
        ({"class_weight": torch.ones(4)}, ValueError, r"class_weight must be \[6\]"),
        ({"temperature": -torch.ones(4)}, ValueError, "temperature holds -1"),
        ({"backend": "cuda"}, ValueError, "backend must be one of"),
    ],
)
def test_a_bad_argument_is_named(change, kind, message):
    with pytest.raises(kind, match=message):
        cross_entropy(**{"logits": torch.zeros(4, 6), "target": torch.zeros(4).long()} | change)


@each("compiler", "aot_eager", *["inductor"] * (DEVICE == "cuda"))  # which on a CPU takes 30 s
def test_compiles_whole_and_once_for_any_length(compiler):
    def function(logits, target):
        return cross_entropy(logits * 2, target, shift=True, z_loss=0.1, inplace_backward=True)

    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, backend=compiler)
    for length, stance in (5, "default"), (7, "default"), (11, "fail_on_recompile"):
        inputs = draw_logits((3, length, 40))
        with torch.compiler.set_stance(stance):
            assert_same_bits(step(*inputs, compiled), step(*inputs, function))
