"""Compare the adapters with float64. `test_peers.py` compares them with the real libraries."""

import copy
import inspect
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

from tests.harness import BF16, DEVICE, FP32, assert_matches, draw, each, error, exact, leaf, run
from tests.logit_cases import draw_logits
from tests.test_logits import step
from vp_xent.compat import apex, liger, megatron, popxl, unsloth, verl

Liger = liger.LigerFusedLinearCrossEntropyLoss

SIGNATURES = {
    unsloth.unsloth_fused_ce_loss: "trainer hidden_states lm_head_weight lm_head_bias labels "
    "mask=None n_items=None scaling=None target_gb=None torch_compile=True overwrite=False "
    "shift_labels=True lm_head_module=None **kwargs",
    unsloth.compute_fused_ce_loss: "hidden_states lm_head_weight lm_head_bias labels n_items=None "
    "scaling=None shift_labels=True **kwargs",
    apex.SoftmaxCrossEntropyLoss.apply: "logits labels smoothing=0.0 padding_idx=0 "
    "half_to_float=False",
    popxl.cross_entropy: "x labels ignore_index=None reduction='mean'",
    popxl.cross_entropy_with_grad: "x labels loss_scaling=1 ignore_index=None reduction='mean'",
    megatron.vocab_parallel_cross_entropy: "vocab_parallel_logits target label_smoothing=0.0 "
    "tp_group=None batch_invariant_tp_shards=None",
    Liger: "ce_weight=None ignore_index=-100 lse_square_scale=0.0 label_smoothing=0.0 "
    "reduction='mean' softcap=None return_z_loss=False accum_dtype=None use_token_scaling=False "
    "return_token_accuracy=False return_predicted_tokens=False",
    Liger.forward: "self lin_weight _input target bias=None",
    verl.linear_cross_entropy: "hidden weight labels temperature=1.0 reduction='none' "
    "dist_process_group=None",
}


def parameters_of(function):
    given = inspect.signature(function).parameters.values()
    return " ".join(str(each.replace(annotation=each.empty)) for each in given)


@pytest.mark.parametrize("function", SIGNATURES)
def test_each_keeps_its_librarys_arguments(function):
    assert parameters_of(function) == SIGNATURES[function]


def test_importing_them_imports_no_other_library():
    others = "{'apex', 'liger_kernel', 'megatron', 'popxl', 'triton', 'unsloth_zoo', 'verl'}"
    code = f"import sys, vp_xent.compat; print(sorted({others} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


def unsloths(hidden, weight, target, bias=None, **options):
    return unsloth.unsloth_fused_ce_loss(None, hidden, weight, bias, target, **options)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"logit_scale_multiply": 0, "logit_scale_divide": None, "logit_softcapping": 0}, {}),
        (
            {"logit_scale_multiply": 3, "logit_scale_divide": 2, "logit_softcapping": 5},
            {"logit_scale": 1.5, "softcap": 5},
        ),
        ({"label_smoothing": 0.1, "n_chunks": 3, "logits_bias": None}, {"label_smoothing": 0.1}),
        ({"ignore_index": 3, "overwrite": True}, {"ignore_index": 3}),
        ({"n_items": 7, "shift_labels": False}, {"normalizer": 7, "shift": False}),
        ({"n_items": torch.tensor([7, 7])}, {"normalizer": 7}),
        ({"scaling": torch.amp.GradScaler("cpu")}, {}),
    ],
)
def test_unsloths_options(theirs, ours):
    inputs = draw((2, 20), 16, 9, ignored=0)
    assert_matches(run(unsloths, *inputs, **theirs), exact(*inputs, **{"shift": True} | ours), FP32)


@each("shift", True, False)
def test_unsloths_mask_goes_with_its_label(shift):
    hidden, weight, target = draw((2, 20), 16, 9, ignored=0)
    mask = (target % 3).int()
    got = run(unsloths, hidden, weight, target.byte(), mask=mask, shift_labels=shift)
    assert_matches(got, exact(hidden, weight, target.where(mask != 0, -100), shift=shift), FP32)


def test_unsloths_plain_head_module_leaves_the_weight_that_was_passed():
    inputs, module = draw((2, 20), 16, 50), torch.nn.Linear(16, 50, device=DEVICE)
    assert_matches(run(unsloths, *inputs, lm_head_module=module), exact(*inputs, shift=True), FP32)


@each("kind", "lora", "two adapters", "merged", "disabled", "dora", "hooked", "modules_to_save")
def test_unsloths_head_module_keeps_its_adapter(kind, monkeypatch):
    peft = pytest.importorskip("peft")
    torch.manual_seed(0)
    model = torch.nn.ModuleDict({"body": torch.nn.Linear(2, 2), "head": torch.nn.Linear(16, 50)})
    config = peft.LoraConfig(r=4, target_modules=["head"], use_dora=kind == "dora")
    if kind == "modules_to_save":
        config = peft.LoraConfig(target_modules=["body"], modules_to_save=["head"])
    model = peft.get_peft_model(model, config)
    if kind == "two adapters":
        model.add_adapter("second", peft.LoraConfig(r=2, target_modules=["head"], lora_bias=True))
        model.base_model.set_adapter(["default", "second"])
    head = model.to(DEVICE).head
    for parameter in head.parameters():
        if parameter.requires_grad:
            torch.nn.init.normal_(parameter, std=0.3)
    if kind == "merged":
        head.merge()
    if kind == "disabled":
        head.enable_adapters(False)
    if kind == "hooked":
        head.register_forward_hook(lambda module, inputs, logits: 2 * logits)
    dense, (hidden, _, target) = copy.deepcopy(head).double(), draw((2, 20), 16, 50)
    fp64 = leaf(hidden.double())
    want = F.cross_entropy(dense(fp64)[:, :-1].mT / 2, target[:, 1:])
    if kind in ("lora", "two adapters", "merged", "disabled"):
        monkeypatch.delattr(unsloth, "cross_entropy")  # these never make the logits
    got = unsloth.unsloth_fused_ce_loss(
        None, hidden, head.weight, head.bias, target, lm_head_module=head, logit_scale_divide=2
    )
    (got + want).backward()
    assert error(got, want) < 2e-5
    for mine, theirs in zip([hidden, *head.parameters()], [fp64, *dense.parameters()], strict=True):
        assert mine.grad is theirs.grad is None or error(mine.grad, theirs.grad) < 2e-5


@each("scaling", 16, torch.tensor([16.0]))
def test_unsloths_scaling_is_in_the_gradients_only(scaling):
    def in_place_too(*inputs):
        loss = unsloths(*inputs, scaling=scaling)
        loss /= 1
        return loss

    inputs = draw((2, 20), 16, 9)
    assert_matches(run(in_place_too, *inputs, 0.5), exact(*inputs, 8, shift=True), FP32)


@pytest.mark.parametrize(
    ("scaling", "grad_output", "factor"),
    [
        (1024, 1, 1024),
        (1024, 1024, 1024),
        (1024, 1024 / 8, 128),
        (1024, 1 / 8, 128),
        (0.5, 0.5, 0.5),
    ],
)
def test_unsloths_scaling_is_applied_once(scaling, grad_output, factor):
    """This holds whether or not the caller also scales the loss, or divides it by 8."""
    inputs = draw((2, 20), 16, 9)
    got = run(unsloths, *inputs, grad_output, scaling=scaling)
    assert_matches(got, exact(*inputs, factor, shift=True), FP32)


def test_unsloth_casts_hidden_to_the_head_and_takes_flat_labels():
    hidden, weight, target = draw((2, 20), 16, 50, BF16)
    got = run(unsloths, hidden.float(), weight, target.flatten(), shift_labels=False)
    assert_matches(got, exact(hidden, weight, target), BF16)


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"logits_bias": 1.0}, TypeError, "logits_bias is not supported"),
        ({"mask": torch.ones(20)}, ValueError, r"mask must be \[2, 20\]"),
        ({"logit_scale_divide": -2}, ValueError, "logit_scale_divide must be"),
        ({"scaling": torch.ones(2)}, ValueError, "scaling must be one number"),
        ({"lm_head_module": "lm_head"}, TypeError, "lm_head_module must be a module"),
        ({"target_gb": "1"}, TypeError, "target_gb must be a number"),
    ],
)
def test_unsloth_rejects(options, kind, message):
    with pytest.raises(kind, match=message):
        unsloths(*draw((2, 20), 16, 9), **options)


def test_apex_ignores_class_0_by_default():
    logits, target = draw_logits((30, 4), ignored=0)
    got = step(logits, target, apex.SoftmaxCrossEntropyLoss.apply)
    want = step(logits.double(), target, F.cross_entropy, ignore_index=0, reduction="none")
    assert max(map(error, got, want)) < 1e-6


@each("mode", torch.enable_grad, torch.no_grad, torch.inference_mode)
@each("reduction", "sum", "none")
def test_popxl_gives_a_gradient_in_any_mode(mode, reduction):
    logits, target = draw_logits((2, 15, 4), ignored=0)
    options = {"ignore_index": 2, "reduction": reduction}
    with mode():
        got = popxl.cross_entropy_with_grad(logits * 1, target + 0, torch.tensor(8.0), **options)
    want = step(logits.double().mT, target, F.cross_entropy, **options)
    assert error(got[0], want[0]) < 1e-6 and error(got[1], 8 * want[1].mT) < 1e-6
    assert not any(each.requires_grad for each in got) and logits.grad is None


def test_popxl_ignores_no_label_by_default():
    with pytest.raises(ValueError, match="target holds -100"):
        popxl.cross_entropy(*draw_logits((30, 4)))


def smoothed_over_the_others(logits, target, share):
    label = F.one_hot(target, logits.shape[-1]).double()
    wanted = (1 - share) * label + share / (logits.shape[-1] - 1) * (1 - label)
    return -(wanted * logits.log_softmax(-1)).sum(-1)


@each("share", 0, 0.3, 0.75)
def test_megatrons_smoothing_leaves_the_label_out(share):
    logits, target = draw_logits((5, 2, 4), ignored=0)
    got = step(logits, target, megatron.vocab_parallel_cross_entropy, label_smoothing=share)
    want = step(logits.double(), target, smoothed_over_the_others, share=share)
    assert max(map(error, got, want)) < 1e-6


def test_megatrons_batch_invariance_is_rejected():
    with pytest.raises(ValueError, match="batch_invariant_tp_shards is not supported"):
        megatron.vocab_parallel_cross_entropy(*draw_logits((5, 2, 4)), batch_invariant_tp_shards=8)


@each("reduction", "mean", "sum", "none")
def test_ligers_options(reduction):
    inputs = draw(30, 16, 9, ignored=0)
    weights, bias = 1 + torch.arange(9.0, device=DEVICE), leaf(torch.linspace(-1, 1, 9).to(DEVICE))
    z_loss = 0.0 if reduction == "mean" else 0.01
    module = Liger(weights, 3, z_loss, 0.1, reduction, 5.0, False, FP32)
    got = run(lambda h, w, y, bias: module(w, h, y, bias), *inputs, bias=bias)
    options = {"class_weight": weights, "ignore_index": 3, "z_loss": z_loss, "softcap": 5}
    want = exact(*inputs, bias=bias, label_smoothing=0.1, reduction=reduction, **options)
    assert_matches(got, want, FP32)
    assert not module.state_dict()


@each("scaling", False, True)
@each("reduction", "mean", "sum", "none")
@each("mix", "plain", "z-loss", "smoothing", "weights")
def test_ligers_further_results(mix, reduction, scaling):
    hidden, weight, target = draw(30, 16, 9)
    weights = 1 + torch.arange(9.0, device=DEVICE) if mix == "weights" else None
    z_weight, smoothing = 0.01 * (mix in ("z-loss", "smoothing")), 0.1 * (mix == "smoothing")
    arguments = None, weights, -100, z_weight, smoothing, reduction, 5.0, True, None, scaling
    got = liger.liger_fused_linear_cross_entropy(hidden, weight, target, *arguments, True, True)

    x, w, valid = leaf(hidden.double()), leaf(weight.double()), target >= 0
    z, labels = 5 * torch.tanh(x @ w.T / 5), target.clamp(min=0)
    factor = valid * (z.detach().softmax(1).gather(1, labels[:, None])[:, 0] if scaling else 1)
    weights = torch.ones_like(z[0]) if weights is None else weights.double()
    losses = F.cross_entropy(z, target, weights, reduction="none", label_smoothing=smoothing)
    z_losses, correct = factor * z_weight * z.logsumexp(1) ** 2, (z.argmax(1) == target).double()
    want = [factor * losses + z_losses, z_losses, correct]
    if reduction != "none":
        divisors = weights[target[valid]].sum(), valid.sum(), valid.sum()
        divisors = divisors if reduction == "mean" else (1, 1, valid.sum())
        want = [values.sum() / divisor for values, divisor in zip(want, divisors, strict=True)]
    assert max(map(error, (got.loss, got.z_loss, got.token_accuracy), want)) < 2e-6
    assert torch.equal(got.predicted_tokens, z.argmax(1).masked_fill(~valid, -1))
    assert not got.z_loss.requires_grad
    gradients = torch.autograd.grad(got.loss.sum(), (hidden, weight))
    assert max(map(error, gradients, torch.autograd.grad(want[0].sum(), (x, w)))) < 2e-5


def test_ligers_three_spellings_agree():
    hidden, weight, target = draw(30, 16, 9)
    out = Liger(return_token_accuracy=True)(weight, hidden, target)
    assert out.z_loss is out.predicted_tokens is None
    apply = liger.LigerFusedLinearCrossEntropyFunction.apply
    loss, *others = apply(hidden, weight, target)
    assert error(loss, out.loss) < 1e-6 and others == [None] * 3
    defaults = None, None, -100, 0.0, 0.0, "mean", None, False, None, False
    got = apply(hidden, weight, target, *defaults, True, False, None, None, 8)
    assert (got[0], got[2]) == (out.loss, out.token_accuracy)


@each(
    "options",
    {"accum_dtype": torch.float64},
    {"lse_square_scale": 0.1, "ce_weight": torch.ones(9)},
)
def test_what_of_liger_is_not_supported_raises(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        Liger(**options)
    module, (hidden, weight, target) = Liger(), draw(30, 16, 9)
    vars(module).update(options)
    with pytest.raises(ValueError, match=next(iter(options))):
        module(weight, hidden, target)


def verls(logits, target):
    logprobs = logits.flatten(0, -2).log_softmax(1)
    return logprobs.gather(1, target.view(-1, 1))[:, 0], -(logprobs.exp() * logprobs).sum(1)


@each("flat", "hidden", "labels", "neither")
@each("reduction", "none", "sum", "Mean")
def test_verl_is_flat_and_reduces_the_logprobs_only(flat, reduction):
    hidden, weight, target = draw((2, 5), 8, 24, ignored=0)
    logprobs, entropy = verls(F.linear(hidden.double(), weight.double()) / 0.7, target)
    want = {"sum": logprobs.sum(), "Mean": logprobs.mean()}.get(reduction, logprobs), entropy
    hidden = hidden.flatten(0, 1) if flat == "hidden" else hidden
    target = target.flatten() if flat == "labels" else target
    got = verl.linear_cross_entropy(hidden, weight, target, 0.7, reduction)
    assert max(map(error, got, want)) < 1e-6


def test_popxls_loss_scaling_is_one_number():
    x, labels = torch.zeros(2, 4), torch.tensor([0, 1])
    assert popxl.cross_entropy_with_grad(x, labels, torch.tensor([64.0]))[1][
        0, 1
    ].item() == pytest.approx(8)
    for bad in None, "64", torch.nan, torch.ones(2):
        with pytest.raises((TypeError, ValueError), match="loss_scaling must be"):
            popxl.cross_entropy_with_grad(x, labels, bad)
