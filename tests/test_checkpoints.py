"""Saving on some ranks and loading on others: the modules, and the trainer."""

import pytest

from tests.harness import each, slow
from tests.test_torchrun import torchrun
from tests.test_train import PROSE, losses_of
from vp_xent.cli import main


@pytest.mark.slow
def test_a_checkpoint_of_2_ranks_loads_on_1_and_on_3(tmp_path):
    assert torchrun(2, "tests.checkpointing_rank", "save", tmp_path).returncode == 0
    for ranks in 1, 3:
        result = torchrun(ranks, "tests.checkpointing_rank", "load", tmp_path)
        assert result.stdout.count("loaded bit for bit") == ranks


@each("precision", "fp32", slow("fp16"))
def test_a_resumed_run_is_the_unbroken_one(precision, tmp_path, capsys):
    flags = f"--precision={precision}", f"--checkpoints={tmp_path}/run"
    unbroken = losses_of(tmp_path, *flags, "--save-every=2")
    (tmp_path / "run/step-000004/.metadata").unlink()  # as if it had died while saving
    assert losses_of(tmp_path, *flags) == unbroken
    assert "resume  after step 2" in capsys.readouterr().out
    assert losses_of(tmp_path, *flags) == unbroken
    assert "saved" not in capsys.readouterr().out


def test_a_run_of_2_ranks_goes_on_alone(tmp_path):
    """With 11 classes. Had the ranks' moments been mixed up, the later losses would differ."""
    unbroken, flag = losses_of(tmp_path), f"--checkpoints={tmp_path}/run"
    result = torchrun(2, "vp_xent", "train", f"--text={tmp_path}/text", "--steps=2", flag)
    assert result.returncode == 0
    assert losses_of(tmp_path, flag) == pytest.approx(unbroken, abs=2e-6, rel=0)


@pytest.mark.slow
def test_a_run_of_one_process_goes_on_with_3_ranks(tmp_path):
    unbroken, flag = losses_of(tmp_path), f"--checkpoints={tmp_path}/run"
    losses_of(tmp_path, flag, "--steps=2")
    files = f"--text={tmp_path}/text", f"--losses={tmp_path}/losses"
    assert (
        "resume  after step 2" in torchrun(3, "vp_xent", "train", "--steps=4", flag, *files).stdout
    )
    losses = [float(line) for line in (tmp_path / "losses").read_text().split()]
    assert losses == pytest.approx(unbroken, abs=2e-6, rel=0)


def test_an_unfit_checkpoint_gets_one_line(tmp_path, capsys):
    def complaint(*flags):
        capsys.readouterr()
        assert main(["train", f"--text={tmp_path}/text", *flags]) == 1
        (line,) = capsys.readouterr().err.splitlines()
        return line

    flag = f"--checkpoints={tmp_path}/run"
    losses_of(tmp_path, flag, "--steps=1")
    assert "is of a run in fp32" in complaint(flag, "--precision=bf16")
    assert "needs --checkpoints" in complaint("--save-every=2")
    assert "cannot make the folder" in complaint(f"--checkpoints={tmp_path}/text")
    (tmp_path / "text").write_text(PROSE + "loss")
    assert "on text" in complaint(flag)
    (tmp_path / "run/step-000001/__0_0.distcp").unlink()
    assert "cannot read" in complaint(flag)
    (tmp_path / "run/step-000001/.metadata").write_bytes(b"")
    assert "cannot read" in complaint(flag, f"--losses={tmp_path}/losses")
    assert (tmp_path / "losses").read_text()
