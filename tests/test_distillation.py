"""Test distillation where it is hard, and its errors. `test_properties.py` draws its options."""

import math

import pytest
import torch
import torch.nn.functional as F

import vp_xent
from tests.cases import RANDOM, Case, check_case, inputs_of
from tests.harness import (
    BF16,
    DEVICE,
    FP16,
    FP32,
    FP64,
    GRADIENT_ERROR,
    assert_same_bits,
    cannot_take,
    draw,
    each,
    error,
    for_reference,
    interpreted,
    leaf,
    run,
    scheduled,
    slow,
)
from tests.test_memory import VARIANTS, measure
from vp_xent import Teacher, VocabShard, linear_distillation_loss, planner, reference, validation
from vp_xent.compat.liger import LigerFusedLinearJSD
from vp_xent.planner import GIB, MIB

every_divergence = each("beta", 0.0, 1.0, 0.3)


def loss_of(library):
    return lambda *inputs, **options: library.linear_distillation_loss(*inputs, **options).loss


def both(hidden, weight, target, grad_output=None, **options):
    """Return the loss and the gradients: ours, and those in float64."""
    got = run(loss_of(vp_xent), hidden, weight, target, grad_output, **options)
    inputs = hidden.double(), weight.double(), target, grad_output
    return got, run(loss_of(reference), *inputs, **for_reference(options))


def a_teacher(tokens, classes, dtype=FP32, width=40):
    hidden, weight, _ = draw(tokens, width, classes, dtype, seed=5)
    return Teacher(hidden, weight)


def with_exact_logits(dtype, gap, lead=0.0, offset=0.0, tokens=96, classes=700):
    """Draw small whole numbers times powers of two, so that no GEMM rounds a logit.

    The teacher's logits differ by about `gap`. Both heads give each label `lead` more, and the
    student gives all classes `offset` more.
    """
    generator = torch.Generator().manual_seed(0)

    def whole_numbers(*shape):
        return torch.randint(-2, 3, shape, generator=generator).float()

    target = torch.randint(32, (tokens,), generator=generator)
    hidden = torch.cat([whole_numbers(tokens, 31), lead * F.one_hot(target, 32)], 1)
    weight = torch.cat([whole_numbers(classes, 31) / 4, torch.eye(classes, 32)], 1)
    more = gap * whole_numbers(tokens, 1), whole_numbers(classes, 1) / 2
    teacher = [torch.cat(pair, 1) for pair in zip((hidden, weight), more, strict=True)]
    student = F.pad(hidden, (0, 1), value=offset), F.pad(weight, (0, 1), value=1 / 64)
    student, teacher = ([leaf(x.to(DEVICE, dtype)) for x in each] for each in (student, teacher))
    return *student, target.to(DEVICE), Teacher(*teacher)


HARD = {
    "near": {"gap": 2**-10},
    "far": {"gap": 32},
    "offset": {"gap": 2**-3, "offset": 2**19},
    "confident": {"gap": 1, "lead": 32},
    "confident and near": {"gap": 2**-7, "lead": 28},
}


@every_divergence
@each("case", *HARD)
@each("dtype", BF16, slow(FP16))
def test_a_hard_pair(backend, dtype, case, beta):
    if dtype == FP16 and case == "offset":
        pytest.skip("out of float16's range")
    *inputs, teacher = with_exact_logits(dtype, **HARD[case])
    options = {"teacher": teacher, "beta": beta, "backend": backend, "reduction": "sum"}
    size = both(*inputs, 1.0, **options | {"backend": "torch"})[1][1].abs().max()
    got, want = both(*inputs, 2 ** -size.log2().round(), **options)  # as a loss scale would
    assert error(got[0], want[0]) < 2e-4
    assert max(map(error, got[1:], want[1:])) < GRADIENT_ERROR[dtype]


def test_two_tokens_with_large_logits_near_the_teacher(backend):
    """Logits of 60 round by 4e-6 in float32, which moves a divergence of 2e-5 by 4e-8."""
    options = {"backend": backend, "softcap": 500.0, "temperature": 0.7}
    drawn = {"spread": 10.0, "ignored": 0.3, "seed": 90079633, "teacher": {"gap": 0.01}}
    check_case(Case((3, 1), 5, [1187], 1187, BF16, options, **drawn))


@each("beta", 0.0, 1.0, 0.5)
def test_a_confident_student_with_an_unsure_teacher(backend, beta):
    *inputs, _ = with_exact_logits(FP32, gap=0, lead=32)
    options = {"teacher": with_exact_logits(FP32, gap=1)[-1], "beta": beta, "backend": backend}
    assert max(map(error, *both(*inputs, **options))) < 2e-5


@each("temperature", 0.5, 4.0)
def test_the_hard_term_of_a_confident_student(backend, temperature):
    *inputs, teacher = with_exact_logits(FP32, gap=1, lead=32)
    options = {"teacher": teacher, "hard_weight": 1.0, "temperature": temperature}
    assert max(map(error, *both(*inputs, backend=backend, **options))) < 2e-5


@each("beta", 1e-6, 1 - 1e-6)
def test_a_mixture_that_is_nearly_one_head(backend, beta):
    *inputs, teacher = with_exact_logits(FP32, gap=2)
    assert max(map(error, *both(*inputs, teacher=teacher, beta=beta, backend=backend))) < 2e-5


@every_divergence
def test_a_student_that_is_its_own_teacher(backend, schedule, beta):
    hidden, weight, target = draw(70, 64, 700, BF16)
    options = {"softcap": 20.0, "logit_scale": 0.7, "bias": leaf(weight[:, 0])}
    teacher = Teacher(hidden, weight, **options)
    options |= {"beta": beta, "temperature": 1.3, "backend": backend}
    out = linear_distillation_loss(hidden, weight, target, teacher, **options)
    gradients = torch.autograd.grad(out.loss, (hidden, weight, options["bias"]))
    assert not any(each.any() for each in (out.loss, out.divergence, *gradients))


@every_divergence
@each("hard_weight", 0.0, 0.4)
@each("reduction", "mean", "none")
@cannot_take("in_forward", reduction=["none"])
@cannot_take("saved", "recomputed", reduction=["mean"])
def test_gradcheck(schedule, reduction, hard_weight, beta):
    options = {"bias": RANDOM, "softcap": 4.0, "temperature": 1.5, "shift": True}
    options |= {"reduction": reduction, "hard_weight": hard_weight, "beta": beta}
    case = Case((2, 4), 3, [5], 5, FP64, options, teacher={"gap": None, "bias": True})
    hidden, weight, target, options = inputs_of(case)

    def function(hidden, weight, bias):
        return linear_distillation_loss(hidden, weight, target, **options | {"bias": bias}).loss

    inputs = hidden.detach().nan_to_num(0).requires_grad_(), weight, options["bias"]
    assert torch.autograd.gradcheck(function, inputs, fast_mode=DEVICE != "cpu")


@pytest.mark.parametrize(("tokens", "classes"), [(2, 2), (67, 1025), slow(130, 4101)])
def test_sizes_end_anywhere(backend, schedule, tokens, classes):
    options = {"backend": backend, "beta": 0.3, "hard_weight": 0.2}
    check_case(
        Case((tokens,), 72, [classes], classes, BF16, options, ignored=0, teacher={"gap": 1})
    )


def test_float16_chunks_whose_gradients_grow(backend):
    """Each chunk raises the scale of dW's sums, after a first chunk that has no gradient."""
    hidden, weight, target = draw(256, 64, 300, FP16, ignored=0)
    weights = 2 ** torch.linspace(-20, -14, 256, device=DEVICE) * (torch.arange(256) >= 64).to(
        DEVICE
    )
    options = {"teacher": a_teacher(256, 300, FP16), "token_weight": weights, "reduction": "sum"}
    with scheduled("in_forward", chunk=64):
        got, want = both(hidden, weight, target, 2.0**18, beta=1.0, backend=backend, **options)
    assert max(map(error, got[1:], want[1:])) < GRADIENT_ERROR[FP16]


def test_a_float16_token_without_a_gradient_does_not_set_the_scale(backend):
    hidden, weight, target, teacher = with_exact_logits(FP16, gap=1, lead=32)
    teacher.hidden.data[0, -1] = 0
    options = {"teacher": teacher, "reduction": "sum", "backend": backend}
    got, want = both(hidden, weight, target, 2.0**26, **options)
    assert error(got[2], want[2]) < GRADIENT_ERROR[FP16]


@every_divergence
@each("masks", "student", "teacher", "both")
def test_a_masked_class(backend, masks, beta):
    hidden, weight, target = draw(40, 64, 300, ignored=0)
    mask = torch.zeros(300, device=DEVICE).index_fill(0, target[:3], -math.inf)
    teacher = a_teacher(40, 300)._replace(bias=None if masks == "student" else mask)
    options = {"teacher": teacher, "beta": beta, "bias": None if masks == "teacher" else mask}
    got, want = both(hidden, weight, target, backend=backend, **options)
    if (masks, beta) in {("student", 0), ("teacher", 1)}:
        assert got[0] == want[0] == math.inf
    else:
        assert max(map(error, got[:3], want[:3])) < 2e-5


@every_divergence
@each("where", "hidden", "weight", "teacher.hidden", "teacher.weight")
@each("value", math.nan, slow(math.inf))
def test_a_value_that_is_not_finite_shows(backend, value, where, beta):
    (hidden, weight, target), teacher = draw(40, 64, 300, ignored=0), a_teacher(40, 300)
    spoilt = {"hidden": hidden, "weight": weight, "teacher.hidden": teacher.hidden}
    spoilt.get(where, teacher.weight).data[7, 3] = value
    got = run(loss_of(vp_xent), hidden, weight, target, teacher=teacher, beta=beta, backend=backend)
    assert not any(each.isfinite().all() for each in got)


def test_heads_that_pad_differently(backend):
    (hidden, weight, target), teacher = draw(40, 64, 300), a_teacher(40, 300)
    options = {"teacher": teacher, "hard_weight": 0.5, "backend": backend}
    want = both(hidden, weight, target, **options)[1]
    for own, other in (20, 84), (84, 20), (0, 20), (20, 0):
        padded = leaf(F.pad(weight, (0, 0, 0, own), value=math.nan))
        rows = F.pad(teacher.weight, (0, 0, 0, other), value=math.nan)
        options["teacher"] = teacher._replace(weight=rows)
        with pytest.raises(ValueError, match="pass its vocab_size"):
            linear_distillation_loss(hidden, padded, target, **options)
        for how in {"vocab_size": 300}, {"shard": VocabShard.gather(300 + own, None, 300)}:
            if own or "vocab_size" in how:
                loss, dx, dw = run(loss_of(vp_xent), hidden, padded, target, **options, **how)
                assert max(map(error, (loss, dx, dw[:300]), want)) < 2e-5
                assert not dw[300:].any()


def test_the_teacher_gets_no_gradient_and_may_come_from_inference_mode():
    (hidden, weight, target), teacher = draw(9, 16, 50), a_teacher(9, 50)
    want = run(loss_of(vp_xent), hidden, weight, target, teacher=teacher)
    assert teacher.hidden.grad is teacher.weight.grad is None
    with torch.inference_mode():
        teacher = Teacher(teacher.hidden.clone(), teacher.weight.clone())
    assert_same_bits(run(loss_of(vp_xent), hidden, weight, target, teacher=teacher), want)
    assert validation._detached(teacher.weight).data_ptr() == teacher.weight.data_ptr()


def test_autocast_rounds_both_heads(backend):
    (hidden, weight, target), teacher = draw(70, 64, 300), a_teacher(70, 300)
    with torch.autocast(DEVICE, BF16):
        loss = linear_distillation_loss(hidden, weight, target, teacher, backend=backend).loss
    got = loss, *torch.autograd.grad(loss, (hidden, weight))
    rounded = Teacher(*(x.to(BF16) for x in teacher[:2]))
    want = both(hidden.to(BF16), weight.to(BF16), target, 1.0, teacher=rounded)[1]
    assert error(loss, want[0]) < 2e-5
    assert max(map(error, got[1:], want[1:])) < GRADIENT_ERROR[BF16]


@each("part", "weight", "bias")
@each("name", "recomputed", "in_forward")
def test_a_teacher_that_was_freed_before_a_recomputation_raises(name, part):
    (hidden, weight, target), teacher = draw(9, 16, 50), a_teacher(9, 50)
    teacher = teacher._replace(bias=teacher.weight[:, 0].clone())
    with scheduled(name):
        loss = linear_distillation_loss(hidden, weight, target, teacher).loss
        getattr(teacher, part).untyped_storage().resize_(0)  # as FSDP does
        if name == "in_forward":  # Only a second pass has to run the forward again.
            loss.backward(retain_graph=True)
        with pytest.raises(RuntimeError, match="teacher's memory was freed"):
            loss.backward()


BAD = {
    "teacher must be a vp_xent.Teacher, got tuple": lambda t: {"teacher": tuple(t)},
    r"teacher.hidden must be \[9, 40\]": lambda t: {"teacher": t._replace(hidden=t.hidden[1:])},
    r"teacher.hidden must be \[..., 39\]": lambda t: {
        "teacher": t._replace(weight=t.weight[:, 1:])
    },
    "teacher.hidden is torch.float16": lambda t: {"teacher": t._replace(hidden=t.hidden.half())},
    "teacher.hidden must be a tensor": lambda t: {"teacher": t._replace(hidden=None)},
    "teacher.weight must be a tensor": lambda t: {"teacher": t._replace(weight=None)},
    r"teacher.weight must be a \[rows, H\]": lambda t: {"teacher": t._replace(weight=t.weight[0])},
    r"teacher.bias must be \[50\]": lambda t: {"teacher": t._replace(bias=t.weight[0])},
    "teacher.softcap must be a number from": lambda t: {"teacher": t._replace(softcap=0)},
    "teacher.temperature must be a number": lambda t: {"teacher": t._replace(temperature=-1)},
    "teacher.logit_scale must be a number": lambda t: {"teacher": t._replace(logit_scale=None)},
    "teacher.weight has 40 rows": lambda t: {
        "teacher": t._replace(weight=t.weight[:40]),
        "vocab_size": 45,
    },
    "beta must be a number from 0 to 1": lambda t: {"beta": 1.5},
    "hard_weight must be a number from 0 to 1": lambda t: {"hard_weight": math.nan},
    "temperature must be a number for": lambda t: {"temperature": t.hidden.new_ones(9)},
    "vocab_size must be at most 50": lambda t: {"vocab_size": 51},
    "target holds .*, outside the vocabulary": lambda t: {"vocab_size": 2},
}


@each("message", *BAD)
def test_a_bad_argument(message):
    teacher = a_teacher(9, 50)
    with pytest.raises((TypeError, ValueError), match=message):
        linear_distillation_loss(*draw(9, 16, 50), **{"teacher": teacher} | BAD[message](teacher))


def test_without_a_valid_token(backend, schedule):
    hidden, weight, target = draw(9, 16, 50, FP16, ignored=1)
    out = linear_distillation_loss(hidden, weight, target, a_teacher(9, 50), backend=backend)
    assert not any(x.any() for x in (*out[:2], *torch.autograd.grad(out.loss, (hidden, weight))))


@each("reduction", "mean", "none")
@each("variant", *VARIANTS)
def test_the_budget_holds(backend, variant, reduction):
    if interpreted(backend):
        pytest.skip("too large for the interpreter")
    hidden, weight, target = draw((2, 256), 64, 4200, ignored=0.02)  # 16 MiB of both heads' logits
    hidden, weight, options = VARIANTS[variant](hidden, weight)
    options = {"backend": backend, "reduction": reduction, "memory_budget": 6 * MIB} | options
    options |= {"teacher": a_teacher((2, 256), 4200, hidden.dtype), "beta": 0.5, "hard_weight": 0.5}
    inputs = leaf(hidden, hidden.requires_grad), leaf(weight, weight.requires_grad), target
    assert measure(*inputs, function=loss_of(vp_xent), **options)[1] <= 6 * MIB


@each("tokens,width,reduction", (2**20, 4096, "mean"), (16384, 1024, "sum"), (8192, 2048, "none"))
def test_a_real_size_takes_four_gemms(tokens, width, reduction):
    def meta(*shape):
        return torch.empty(shape, device="meta", dtype=BF16, requires_grad=True)

    teacher, target = Teacher(meta(tokens, 4096), meta(128256, 4096)), meta(tokens).long()
    with pytest.MonkeyPatch.context() as patch:
        made, make_plan = [], planner.make_plan
        patch.setattr(planner, "make_plan", lambda *x: made.append(x) or make_plan(*x))
        inputs = meta(tokens, width), meta(128256, width), target, teacher
        linear_distillation_loss(*inputs, reduction=reduction)
    problem, plan = made[0][0], make_plan(*made[0])
    assert plan.saved_cols == 128256 and plan.strip_size >= 256
    assert planner.memory(problem, plan) <= 2.5 * GIB


@each("labelled", False, True)
def test_ligers_jsd(labelled):
    (hidden, weight, target), teacher = draw(40, 64, 300), a_teacher(40, 300)
    labels = target.masked_fill(target < 0, -1) if labelled else None
    function = LigerFusedLinearJSD(0.2, ignore_index=-1, temperature=2.0)
    got = run(lambda x, w, y: function(x, w, *teacher[:2], y), hidden, weight, labels)
    options = {"teacher": teacher, "beta": 0.2, "temperature": 2.0}
    want = both(hidden, weight, target if labelled else target.abs(), **options)[1]
    assert max(map(error, got, want)) < 2e-5


def test_the_reference_against_pytorchs_kl_div():
    (hidden, weight, target), teacher = draw(9, 16, 50, FP64, ignored=0), a_teacher(9, 50, FP64)
    z = hidden @ weight.T
    log_s, log_t = (z / 2).log_softmax(1), (teacher.hidden @ teacher.weight.T / 2).log_softmax(1)
    log_m = (0.3 * log_t.exp() + 0.7 * log_s.exp()).log()

    def kl(log_p, log_q):
        return F.kl_div(log_q, log_p, reduction="batchmean", log_target=True)

    mixed = 0.3 * kl(log_t, log_m) + 0.7 * kl(log_s, log_m)
    for beta, want in (0, kl(log_t, log_s)), (1, kl(log_s, log_t)), (0.3, mixed):
        options = {"beta": beta, "temperature": 2, "hard_weight": 0.1}
        got = reference.linear_distillation_loss(hidden, weight, target, teacher, **options).loss
        assert error(got, 0.9 * want + 0.1 * F.cross_entropy(z, target)) < 1e-13
