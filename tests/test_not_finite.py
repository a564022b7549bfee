"""NaN and infinity show wherever they do in the reference, and never from an ignored token."""

import math

import torch

import vp_xent
from tests.harness import (
    BF16,
    DEVICE,
    FP16,
    cannot_take,
    draw,
    each,
    fused,
    interpreted,
    leaf,
    run,
    slow,
)
from vp_xent import reference

PLACES = {  # token 1 has the label 9, token 2 is ignored, and no label is 2 or 555
    "a valid token": ("hidden", (1, 3)),
    "a label's row": ("weight", (9, 3)),
    "a sampled row": ("weight", (2, 3)),
    "a late row": ("weight", (555, 3)),
    "a row that every token weighs down": ("weight", (555, 4)),
    "the bias": ("bias", 555),
}
MIXES = {
    "plain": {},
    "cap": {"softcap": 5.0, "reduction": "none"},  # a finite loss, and gradients that are not
    "smoothing": {"label_smoothing": 0.1, "z_loss": 0.1},
    "no weight": {"token_weight": torch.tensor([1, 0, 1, 1], device=DEVICE)},
    "entropy": {"entropy": True},
}


def spoilt(place, value, dtype):
    hidden, weight, _ = draw(4, 64, 600, dtype)
    inputs = {"hidden": hidden.detach(), "weight": weight.detach()}
    inputs["bias"], inputs["hidden"][:, 4] = weight[:, 0].detach().clone(), -1
    name, index = PLACES[place]
    inputs[name][index] = value
    return *map(leaf, inputs.values()), torch.tensor([7, 9, -100, 300], device=DEVICE)


def step(library, hidden, weight, bias, target, **options):
    def both(*inputs, **options):
        stats = library.linear_token_stats(*inputs, **options)
        return stats.logprob + stats.entropy

    function = both if "entropy" in options else library.linear_cross_entropy
    return run(function, hidden, weight, target, bias=bias, **options)


def shown_by_the_reference(*inputs, **options):
    fp64 = [each.double() if each.is_floating_point() else each for each in inputs]
    return [~each.isfinite() for each in step(reference, *fp64, **options)]


@each("mix", "plain", "cap", *map(slow, list(MIXES)[2:]))
@cannot_take("in_forward", mix=["cap", "entropy"])
def test_it_shows_in_each_element_where_the_reference_has_it(backend, schedule, mix):
    for index, place in enumerate(PLACES):
        for value in [math.nan, math.inf][index % 2 if interpreted(backend) else 0 :]:
            inputs = spoilt(place, value, FP16 if index % 3 else BF16)
            got = step(vp_xent, *inputs, backend=backend, **MIXES[mix])
            for mine, shown in zip(got, shown_by_the_reference(*inputs, **MIXES[mix]), strict=True):
                assert not mine[shown].isfinite().any(), (place, value)
                assert shown.any() or mine.isfinite().all(), (place, value)
            assert not got[1][2].any()


@each("value", math.nan, math.inf)
@cannot_take("in_forward")
def test_an_ignored_token_reaches_nothing(backend, schedule, value):
    hidden, weight, target = draw(40, 64, 600, FP16)
    grad_output, ignored = torch.ones(40, device=DEVICE), target == -100
    options = {"backend": backend, "reduction": "none", "host_sync": False}
    want = fused(hidden, weight, target, grad_output, **options)
    hidden = leaf(hidden.masked_fill(ignored[:, None], value))
    got = fused(hidden, weight, target, grad_output.masked_fill(ignored, value), **options)
    assert all(map(torch.equal, got, want))


@each("cause", "a loss scale that is too large", "an infinite state under a cap")
def test_a_grad_scaler_skips_the_step(backend, schedule, cause):
    hidden, weight, target = draw(40, 64, 600, FP16, ignored=0)
    weight, scale = leaf(weight.float()), 2.0**40 if "scale" in cause else 1.0
    if "state" in cause:
        hidden.detach()[5, 3] = math.inf
    before, scaler = weight.clone(), torch.amp.GradScaler(DEVICE, scale)
    loss = vp_xent.linear_cross_entropy(hidden, weight.half(), target, softcap=9, backend=backend)
    scaler.scale(loss).backward()
    scaler.step(torch.optim.SGD([weight], 0.1))
    scaler.update()
    assert loss.isfinite() and scaler.get_scale() == scale / 2 and torch.equal(weight, before)
