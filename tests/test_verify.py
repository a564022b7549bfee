"""`python -m vp_xent verify`."""

from unittest import mock

import pytest
import torch

from tests.harness import DEVICE, each
from tests.processes import torchrun
from vp_xent.cli import main
from vp_xent.cli.verify import TRIALS
from vp_xent.schedules import directions, operators


def verdicts(output):
    return [line.split()[0] for line in output.splitlines() if line.startswith(("ok", "MISMATCH"))]


def test_alone_it_names_the_machine_and_takes_every_schedule(capsys):
    with mock.patch.object(operators, "run_forward", wraps=operators.run_forward) as forward:
        assert main(["verify"]) == 0
    output = capsys.readouterr().out
    assert verdicts(output) == ["ok"] * len(TRIALS)
    assert f"torch {torch.__version__}" in output
    assert {"versions", "device", "backend"} < {line.split()[0] for line in output.splitlines()}
    steps = [call.args[0] for call in forward.call_args_list]
    kinds = {(step.plan.streamed, bool(step.blocks)) for step in steps}
    assert kinds == {(False, False), (False, True), (True, False)}


def test_under_torchrun():
    result = torchrun(3, "vp_xent", "verify")
    assert verdicts(result.stdout) == ["ok"] * len(TRIALS)


@each("factor", 1.01, torch.nan)
def test_a_gradient_that_is_off_is_a_mismatch(factor, monkeypatch, capsys):
    chained = directions.chained
    monkeypatch.setattr(directions, "chained", lambda *given: factor * chained(*given))
    assert main(["verify"]) == 1
    output = capsys.readouterr()
    assert verdicts(output.out)[:8] == ["MISMATCH"] * 8
    assert "off the float64 reference" in output.err


@pytest.mark.skipif(DEVICE == "cuda", reason="needs a machine that Triton does not serve")
def test_a_backend_that_cannot_run_is_named(monkeypatch, capsys):
    monkeypatch.delenv("TRITON_INTERPRET")
    assert main(["verify", "--backend", "triton"]) == 1
    assert "needs an NVIDIA GPU" in capsys.readouterr().out
