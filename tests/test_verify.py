"""Test `python -m vp_xent verify`."""

from unittest import mock

import pytest
import torch

from tests.harness import DEVICE, each
from tests.processes import torchrun
from vp_xent.cli import main
from vp_xent.cli.verify import TRIALS
from vp_xent.core.objectives import Objective
from vp_xent.ops import linear_ce


def verdicts(output):
    return [line.split()[0] for line in output.splitlines() if line.startswith(("ok", "MISMATCH"))]


def test_alone_it_names_the_machine_and_takes_every_schedule(capsys):
    with mock.patch.object(linear_ce, "Head", wraps=linear_ce.Head) as head:
        assert main(["verify"]) == 0
    output = capsys.readouterr().out
    assert verdicts(output) == ["ok"] * len(TRIALS)
    assert f"torch {torch.__version__}" in output
    assert {"versions", "device", "backend"} < {line.split()[0] for line in output.splitlines()}
    heads = [linear_ce.Head(*call.args) for call in head.call_args_list]
    kinds = {(each.plan.grad_in_forward, each.recomputes) for each in heads}
    assert kinds == {(False, False), (False, True), (True, False)}


def test_under_torchrun():
    result = torchrun(3, "vp_xent", "verify")
    assert verdicts(result.stdout) == ["ok"] * len(TRIALS)


@each("factor", 1.01, torch.nan)
def test_a_gradient_that_is_off_is_a_mismatch(factor, monkeypatch, capsys):
    def dlogits(*given, original=Objective.dlogits):
        coefs, row_scale = original(*given)
        return coefs, factor * row_scale

    monkeypatch.setattr(Objective, "dlogits", dlogits)
    assert main(["verify"]) == 1
    output = capsys.readouterr()
    assert verdicts(output.out)[:8] == ["MISMATCH"] * 8
    assert "off the float64 reference" in output.err


@pytest.mark.skipif(DEVICE == "cuda", reason="needs a machine that Triton does not support")
def test_a_backend_that_cannot_run_is_named(monkeypatch, capsys):
    monkeypatch.delenv("TRITON_INTERPRET")
    assert main(["verify", "--backend", "triton"]) == 1
    assert "needs an NVIDIA GPU" in capsys.readouterr().out
