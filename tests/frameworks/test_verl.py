"""Compare verl's own fused forward functions, patched, with a stock Hugging Face model."""

import sys
from unittest import mock

import pytest
import torch

from tests.frameworks.models import assert_same_step, batch, build, step
from tests.harness import draw, each, error
from tests.processes import run
from tests.test_compat import parameters_of
from vp_xent import functional
from vp_xent.compat.verl import FusedLinearForPPO
from vp_xent.integrations import verl as integration

dense_common = pytest.importorskip("verl.models.transformers.dense_common")
theirs = pytest.importorskip("verl.utils.experimental.torch_functional")
FORWARDS = "forward_with_torch_backend", "forward_with_triton_backend"


@pytest.fixture
def patched():
    integration.patch(memory_budget=2**22)
    with mock.patch.object(functional, "linear_ce", wraps=functional.linear_ce) as operator:
        yield
    integration.unpatch()
    assert operator.call_args.args[3].memory_budget == 2**22


def objective(logprobs, entropy):
    return [(logprobs.flatten().sin() + 0.3 * entropy.flatten()).mean()]


@each("name", "llama", "qwen2")
@each("forward", *FORWARDS)
def test_a_forward_of_verls(forward, name, patched):
    model, exact = build(name), build(name).double()

    def fused(input_ids, labels):
        out = getattr(dense_common, forward)(model, input_ids, temperature=0.7, return_dict=True)
        return objective(out.log_probs, out.entropy)

    def dense(input_ids, labels):
        logprobs = (exact(input_ids).logits / 0.7).log_softmax(-1)
        picked = logprobs.gather(2, input_ids.roll(-1, 1)[..., None])
        return objective(picked, -(logprobs.exp() * logprobs).sum(-1))

    assert_same_step(step(model, batch(), fused), step(exact, batch(), dense))


@each("tokens", 9, (2, 9))
def test_the_adapter_against_verls_module(tokens):
    assert parameters_of(FusedLinearForPPO) == parameters_of(theirs.FusedLinearForPPO)
    inputs = draw(tokens, 16, 90, ignored=0)

    def results(kind):
        outputs = kind()(*inputs, temperature=0.7)
        return *outputs, *torch.autograd.grad(objective(*outputs), inputs[:2])

    assert max(map(error, results(FusedLinearForPPO), results(theirs.FusedLinearForPPO))) < 2e-5


def test_unpatch_restores_verls_names():
    stock = theirs.FusedLinearForPPO
    integration.patch()
    integration.patch()
    integration.unpatch()
    assert theirs.FusedLinearForPPO is stock


def test_verl_imports_the_auto_module_by_itself():
    code = "from verl.utils.experimental.torch_functional import FusedLinearForPPO as F; print(F)"
    printed = run(
        sys.executable, "-c", code, VERL_USE_EXTERNAL_MODULES=f"{integration.__name__}.auto"
    )
    assert "vp_xent" in printed.stdout.splitlines()[-1]
