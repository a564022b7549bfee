"""Compare the adapters with the libraries that they replace. Each test needs that library."""

import pytest
import torch

from tests.harness import DEVICE, draw, each, error, leaf, run
from tests.test_compat import Liger, parameters_of
from vp_xent.compat import liger

MIXES = {
    "plain": {},
    "capped": {"softcap": 5.0, "lse_square_scale": 0.01, "label_smoothing": 0.1},
    "weighted": {"ce_weight": True, "label_smoothing": 0.1},
    "summed": {"ce_weight": True, "lse_square_scale": 0.01, "reduction": "sum"},
    "per token": {"reduction": "none"},
}


@pytest.mark.gpu
@each("mix", *MIXES)
def test_liger(mix):
    theirs = pytest.importorskip("liger_kernel.transformers").LigerFusedLinearCrossEntropyLoss
    assert parameters_of(theirs) == parameters_of(Liger)
    inputs, options = draw(40, 64, 301), dict(MIXES[mix])
    bias = leaf(torch.linspace(-1, 1, 301, device=DEVICE))
    if "ce_weight" in options:
        options["ce_weight"] = torch.linspace(0.5, 3, 301, device=DEVICE)

    def results(kind):
        return run(lambda h, w, y, bias: kind(**options)(w, h, y, bias), *inputs, bias=bias)

    assert max(map(error, results(Liger), results(theirs))) < 2e-5


@pytest.mark.gpu
@each("scaling", False, True)
@each("mix", *MIXES)
def test_ligers_further_results(mix, scaling):
    theirs = pytest.importorskip("liger_kernel.transformers.functional")
    functions = theirs.liger_fused_linear_cross_entropy, liger.liger_fused_linear_cross_entropy
    assert parameters_of(functions[0]) == parameters_of(functions[1])
    (hidden, weight, target), options = (
        draw(40, 64, 301),
        MIXES[mix] | {"use_token_scaling": scaling},
    )
    target[::3] = (hidden @ weight.T).argmax(1)[::3]
    options |= {f"return_{name}": True for name in ("z_loss", "token_accuracy", "predicted_tokens")}
    if "ce_weight" in options:
        options["ce_weight"] = torch.linspace(0.5, 3, 301, device=DEVICE)

    def results(function):
        out = function(hidden, weight, target, **options)
        return *vars(out).values(), *torch.autograd.grad(out.loss.sum(), (hidden, weight))

    want, got = map(results, functions)
    assert max(map(error, got, want)) < 2e-5


@pytest.mark.gpu
@each("beta", 0.0, 0.3, 1.0)
def test_ligers_jsd(beta):
    theirs = pytest.importorskip("liger_kernel.transformers").LigerFusedLinearJSD
    assert parameters_of(theirs) == parameters_of(liger.LigerFusedLinearJSD)
    inputs, teacher = draw(40, 64, 301), [x.detach() for x in draw(40, 96, 301, seed=1)[:2]]

    def results(kind):
        return run(lambda h, w, y: kind(beta, temperature=2.0)(h, w, *teacher, y), *inputs)

    assert max(map(error, results(liger.LigerFusedLinearJSD), results(theirs))) < 2e-5
