"""Compare the adapters with the libraries that they replace. Each test needs that library."""

import pytest
import torch

from tests.harness import DEVICE, draw, each, error, leaf, run
from tests.test_compat import Liger, parameters_of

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
