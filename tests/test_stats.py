"""Test `linear_token_stats` on one device, on inputs whose right value is known."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.distributions import Categorical

import vp_xent
from tests.cases import DIFFERENTIABLE, GRADIENT_ERROR, LOGGED, Case, check_case
from tests.harness import (
    BF16,
    DEVICE,
    FP16,
    FP32,
    FP64,
    assert_same_bits,
    cannot_take,
    draw,
    each,
    error,
    leaf,
    scheduled,
    with_logits,
    work_of,
)
from vp_xent import linear_token_stats, reference


def ids(values):
    return torch.tensor(values, device=DEVICE)


def test_the_reference_agrees_with_pytorch():
    hidden, weight, target = draw((3, 7), 5, 11, FP64, ignored=0)
    z, candidates = hidden @ weight.T, torch.stack([target, 10 - target], -1)
    logprobs, best = z.log_softmax(-1), z.log_softmax(-1).topk(3)
    want = (
        -F.cross_entropy(z.mT, target, reduction="none"),
        z.logsumexp(-1),
        Categorical(logits=z).entropy(),
    )
    want += logprobs.gather(-1, candidates), best.indices, best.values
    want += z.argmax(-1) == target, z.mean(-1), z.softmax(-1).square().sum(-1).log()
    got = reference.linear_token_stats(
        hidden, weight, target, entropy=True, top_k=3, candidates=candidates, **LOGGED
    )
    torch.testing.assert_close(tuple(got), want)


def test_what_was_not_asked_for_is_none():
    stats = linear_token_stats(*draw(5, 8, 9))
    assert isinstance(stats, vp_xent.TokenStats)
    assert [field is None for field in stats] == [False, False] + 7 * [True]
    stats = linear_token_stats(*draw(5, 8, 9), top_k=2, entropy=True, **LOGGED)
    trained = [name for name, x in stats._asdict().items() if x is not None and x.requires_grad]
    assert trained == ["logprob", "lse", "entropy"]


@pytest.mark.parametrize(("dtype", "softcap"), [(BF16, None), (FP16, 5.0)])
@each("name", *DIFFERENTIABLE)
@cannot_take("in_forward")
def test_each_gradient_alone(backend, schedule, name, softcap, dtype):
    options = {
        "entropy": name == "entropy",
        "candidates": 4,
        "softcap": softcap,
        "backend": backend,
    }
    check_case(Case((140,), 64, [600], 600, dtype, options, stats=(name,), ignored=0.05))


@each("spread", 0.02, 20.0)
def test_entropys_gradient_for_flat_and_for_peaked_distributions(backend, spread):
    """There log(p) and the entropy cancel, and log(p) from a 16-bit p would not do."""
    options = {"entropy": True, "backend": backend}
    check_case(Case((100,), 64, [600], 600, BF16, options, stats=("entropy",), spread=spread))


@each("label", 0, 1)
@cannot_take("chunked", "in_forward")
def test_entropy_where_a_class_is_impossible(backend, schedule, given, label):
    hidden, weight, target = given([1.0, 5.0, 1.0], [label])
    bias = leaf(torch.tensor([0, -math.inf, 0]).to(weight))
    stats = linear_token_stats(hidden, weight, target, bias=bias, entropy=True, backend=backend)
    assert stats.entropy.item() == pytest.approx(math.log(2), rel=1e-6)
    for gradient in torch.autograd.grad(stats.entropy, (hidden, weight, bias)):
        assert gradient.abs().max() < 1e-6  # it is at its maximum


def test_a_confident_token_keeps_its_relative_accuracy(backend, given):
    options = {"entropy": True, "top_k": 2, "candidates": ids([[0, 1]]), "backend": backend}
    stats = linear_token_stats(*given([30.0, 0.0], [0]), **options)
    miss = math.exp(-30)
    assert stats.entropy.item() == pytest.approx(31 * miss, rel=1e-5, abs=0)
    for logprobs in stats.candidate_logprobs, stats.top_logprobs:
        assert logprobs[0].tolist() == pytest.approx([-miss, -30], rel=1e-5, abs=0)


def test_huge_equal_logits(backend, given):
    options = {"entropy": True, "top_k": 1, "candidates": ids([[9]]), "backend": backend}
    stats = linear_token_stats(*given([2.0**20] * 256, [5]), **options)
    for value in -stats.logprob, stats.entropy, -stats.candidate_logprobs, -stats.top_logprobs:
        assert value.item() == pytest.approx(math.log(256), rel=1e-6)


@cannot_take("in_forward")
def test_a_student_that_nearly_matches_its_teacher(backend, schedule):
    """The candidates' gradient is then a small difference, which 16-bit terms would bury."""
    hidden, weight, target = draw(40, 64, 12, BF16, spread=1, ignored=0)
    everyone = torch.arange(12, device=DEVICE).expand(40, 12)
    teacher = (1.01 * hidden.detach().double() @ weight.detach().double().T).softmax(1)

    def gradient(function, hidden, weight, **options):
        student = function(
            hidden, weight, target, candidates=everyone, **options
        ).candidate_logprobs
        return torch.autograd.grad((teacher * student).sum(), weight)[0]

    want = gradient(reference.linear_token_stats, hidden.double(), leaf(weight.double()))
    assert (
        error(gradient(linear_token_stats, hidden, weight, backend=backend), want)
        < GRADIENT_ERROR[BF16]
    )


@each("top_k", 1, 2, 32, 1024)
@cannot_take("in_forward")
def test_ties_go_to_the_lower_id(backend, schedule, top_k):
    generator = torch.Generator().manual_seed(0)  # small integers, whose products are exact
    hidden, weight = (
        torch.randint(-1, 2, (n, 8), generator=generator).to(DEVICE, BF16) for n in (130, 1100)
    )
    target = (hidden.float() @ weight.float().T).flip(1).argmax(
        1
    ).neg() + 1099  # the last of the best
    got = linear_token_stats(leaf(hidden), weight, target, top_k=top_k, backend=backend)
    want = reference.linear_token_stats(hidden.double(), weight.double(), target, top_k=top_k)
    assert torch.equal(got.top_ids, want.top_ids)
    assert error(got.top_logprobs, want.top_logprobs) < 2e-5
    assert (got.top_logprobs.diff() <= 0).all()


def test_the_top_k_tells_apart_logits_that_16_bits_would_not(backend):
    hidden, weight, target = with_logits([100.0] * 600, [0], 64, BF16)
    bias = (
        torch.zeros(600).index_put((torch.tensor([577, 3]),), torch.tensor([2e-4, 1e-4])).to(weight)
    )
    stats = linear_token_stats(hidden, weight, target, bias=bias, top_k=3, backend=backend)
    assert stats.top_ids.tolist() == [[577, 3, 0]]


@cannot_take("chunked", "in_forward")
def test_masked_classes_come_last_in_the_top_k(backend, schedule):
    hidden, weight, target = with_logits([0.0] * 600, [550], 64)
    bias = torch.full((600,), -math.inf, device=DEVICE).index_fill(0, target, 0)
    stats = linear_token_stats(hidden, weight, target, bias=bias, top_k=3, backend=backend)
    assert stats.top_ids.tolist() == [[550, 0, 1]]
    assert stats.top_logprobs.tolist() == [[0, -math.inf, -math.inf]]


def test_a_nan_logit_shows_in_every_statistic(backend, given):
    options = {"entropy": True, "top_k": 3, "candidates": ids([[1]]), "backend": backend}
    stats = linear_token_stats(*given([2.0, 1.0, math.nan], [0]), **options, **LOGGED)
    assert not stats.is_top1
    assert sorted(stats.top_ids[0].tolist()) == [0, 1, 2]
    assert all(field.isnan().all() for field in stats if field.is_floating_point())


@each("host_sync", True, False)
@each("shape", (0,), (2, 3), ())
@each("candidates", 0, 2)
def test_ignored_tokens(backend, shape, candidates, host_sync):
    hidden, weight, target = draw(shape, 64, 40, FP16, ignored=1.1)
    hidden, outside = leaf(hidden * math.nan), target.new_full((*shape, candidates), 99)
    options = {"entropy": True, "top_k": 3, "candidates": outside, "host_sync": host_sync}
    stats = linear_token_stats(hidden, weight, target, backend=backend, **options, **LOGGED)
    values, (top_ids, top_logprobs) = stats[:4], stats[4:6]
    assert all(each.shape == shape and not each.any() for each in stats[6:])
    assert [each.shape for each in values] == [shape, shape, shape, outside.shape]
    assert top_ids.shape == top_logprobs.shape == (*shape, 3)
    assert (top_ids == -1).all()
    gradients = torch.autograd.grad(math.nan * sum(each.sum() for each in values), (hidden, weight))
    assert not any(each.any() for each in (*values, top_logprobs, *gradients))


@each("dtype", BF16, FP32)
@cannot_take("in_forward")
def test_same_bits_twice_with_candidates_that_repeat(backend, schedule, dtype):
    hidden, weight, target = draw(130, 64, 600, dtype)
    candidates, grad_output = (
        draw((130, 11), 1, 3, ignored=0)[2],
        torch.randn(130, 11, device=DEVICE),
    )

    def step():
        stats = linear_token_stats(hidden, weight, target, candidates=candidates, backend=backend)
        return torch.autograd.grad(stats.candidate_logprobs, (hidden, weight), grad_output)

    assert_same_bits(step(), step())


@cannot_take("in_forward")
def test_a_tie_for_first_place_is_not_top1(backend, schedule):
    """The label's own logit comes from a dot product, which rounds differently from the GEMM."""
    hidden, weight, target = draw(130, 72, 512, BF16, ignored=0)
    weight = weight.detach().repeat(2, 1)  # Each row has a twin, at the same place in its tile.
    hidden = leaf(hidden + 60 * weight[target])
    options = {"is_top1": True, "backend": backend}
    assert linear_token_stats(hidden, weight[:512], target, **options).is_top1.all()
    for head, labels in (weight, target), (weight, target + 512), (0 * weight, 0 * target):
        assert not linear_token_stats(hidden, leaf(head), labels, **options).is_top1.any()


@each("dtype", BF16, FP16, FP32)
def test_the_logged_statistics_of_a_row_that_is_rescaled(backend, dtype):
    logits = [0.0] * 590 + [90.0, 90.0, 89.0]  # far above the estimate, which sees only zeros
    inputs, options = with_logits(logits, [590, 592, 0], 64, dtype), LOGGED | {"entropy": True}
    got = linear_token_stats(*inputs, backend=backend, **options)
    want = reference.linear_token_stats(*(x.double() for x in inputs[:2]), inputs[2], **options)
    assert not got.is_top1.any()
    for name in "entropy", "mean_logit", "log_sum_sq_prob":
        assert error(getattr(got, name), getattr(want, name)) < 2e-6


def test_padding_among_the_candidates(backend, given):
    hidden, weight, target = given([0.0, 1.0, 2.0, 3.0], [1, 2])
    kept = ids([[1, -1, 3], [-1, -1, -1]])
    stats = linear_token_stats(hidden, weight, target, candidates=kept, backend=backend)
    assert torch.equal(stats.candidate_logprobs.isneginf(), kept == -1)
    among_kept = stats.logprob - stats.candidate_logprobs.logsumexp(-1)
    assert among_kept[0].item() == pytest.approx(-math.log(1 + math.e**2), rel=1e-6)
    (grad,) = torch.autograd.grad(among_kept[0], weight)  # logsumexp gives the second row NaN
    share = 1 / (1 + math.e**-2)
    assert grad[:, 0].tolist() == pytest.approx([0, share, 0, -share], abs=4e-3)
    with pytest.raises(ValueError, match="candidates holds -2"):
        linear_token_stats(hidden, weight, target, candidates=kept - 1, backend=backend)


@each("top_k", 3, 40, 1024)
def test_a_top_k_that_lies_in_one_tile(backend, top_k):
    """A trained model's likely classes have low ids, and the search must not assume otherwise."""
    hidden, weight, target = draw(20, 64, 5000, BF16)
    bias = torch.linspace(0, -1000, 5000).to(weight)
    got = linear_token_stats(hidden, weight, target, bias=bias, top_k=top_k, backend=backend)
    z = F.linear(hidden.double(), weight.double(), bias.double())[target >= 0]
    assert error(z.gather(1, got.top_ids[target >= 0]), z.topk(top_k).values) < 1e-6


ALL_LOGGED = LOGGED | {"entropy": True, "top_k": 2}


@each("dtype", BF16, FP32)
def test_a_logged_statistic_changes_no_bit_of_the_gradients(backend, dtype):
    """So forward stored the same exponentials, and no pass has rounded them again."""
    hidden, weight, target = draw(130, 64, 600, dtype)

    def step(**options):
        logprob = linear_token_stats(hidden, weight, target, backend=backend, **options).logprob
        return logprob, *torch.autograd.grad(logprob.sum(), (hidden, weight))

    assert_same_bits(step(), step(**LOGGED, entropy=True))


@pytest.mark.parametrize(
    ("bonus", "softcap", "gemms"), [(0.1, None, 3), (100, None, 4), (0.1, 5.0, 4), (0, 5.0, 3)]
)
def test_an_entropys_gradient_recomputes_only_where_it_must(backend, bonus, softcap, gemms):
    hidden, weight, target = draw(130, 64, 600, BF16, spread=0.3, ignored=0)

    def step(function, hidden, weight, **options):
        stats = function(hidden, weight, target, entropy=True, softcap=softcap, **options)
        return torch.autograd.grad((stats.logprob + bonus * stats.entropy).sum(), (hidden, weight))

    with work_of(backend, 130 * 600) as work:
        got = step(linear_token_stats, hidden, weight, backend=backend)
    want = step(reference.linear_token_stats, leaf(hidden.double()), leaf(weight.double()))
    assert max(map(error, got, want)) < GRADIENT_ERROR[BF16]
    assert 2 + work() == gemms


@each("dtype", BF16, FP16)
@pytest.mark.parametrize(
    ("names", "logit_gemms"), [(("logprob",), 1), (("logprob", "entropy"), 2), (("lse",), 2)]
)
def test_a_frozen_head_recomputes_only_for_another_gradient(backend, names, logit_gemms, dtype):
    options, frozen = ALL_LOGGED | {"backend": backend}, (True, False, False)
    case = Case((140,), 64, [600], 600, dtype, options, names, frozen, ignored=0)
    with scheduled("in_forward"), work_of(backend, 140 * 600) as work:
        check_case(case)
    assert work() == logit_gemms


def test_a_frozen_head_on_a_retained_graph(backend):
    hidden, weight, target = draw(140, 16, 600)

    def gradients(function, hidden, weight, **options):
        stats = function(hidden, weight.detach(), target, entropy=True, **options)
        losses = stats.logprob, stats.entropy, stats.logprob.exp()
        return [torch.autograd.grad(x.sum(), hidden, retain_graph=True)[0] for x in losses]

    with scheduled("in_forward"):
        got = gradients(linear_token_stats, hidden, weight, backend=backend)
    want = gradients(reference.linear_token_stats, leaf(hidden.double()), weight.double())
    assert max(map(error, got, want)) < 2e-5
