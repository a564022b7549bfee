"""Save the modules and the trainer on some number of ranks, and load them on another."""

import json
import zlib

import pytest
import torch
import torch.distributed.checkpoint as dcp

from tests.harness import DEVICE, FP32, each, slow
from tests.processes import torchrun
from tests.test_train import PROSE, losses_of, read_losses
from vp_xent.cli import main
from vp_xent.cli.model import Learner, Transformer
from vp_xent.cli.ranks import World
from vp_xent.cli.train import draw_batch, tokenize


@pytest.mark.slow
def test_a_checkpoint_of_2_ranks_loads_on_1_and_on_3(tmp_path):
    torchrun(2, "tests.checkpointing_rank", "save", tmp_path)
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
    """The text has 11 classes. Had the ranks' moments been mixed up, later losses would differ."""
    unbroken, flag = losses_of(tmp_path), f"--checkpoints={tmp_path}/run"
    torchrun(2, "vp_xent", "train", f"--text={tmp_path}/text", "--steps=2", flag)
    assert losses_of(tmp_path, flag) == pytest.approx(unbroken, abs=2e-6, rel=0)


@pytest.mark.slow
def test_a_run_of_one_process_goes_on_with_3_ranks(tmp_path):
    unbroken, flag = losses_of(tmp_path), f"--checkpoints={tmp_path}/run"
    losses_of(tmp_path, flag, "--steps=2")
    files = f"--text={tmp_path}/text", f"--losses={tmp_path}/losses"
    assert (
        "resume  after step 2" in torchrun(3, "vp_xent", "train", "--steps=4", flag, *files).stdout
    )
    losses = read_losses(tmp_path / "losses")
    assert losses == pytest.approx(unbroken, abs=2e-6, rel=0)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_checkpoint_in_the_first_releases_layout_resumes(tmp_path, capsys):
    """The layout is spelled out here, so that a change to the trainer's cannot move it."""
    unbroken, tokens = losses_of(tmp_path), tokenize(tmp_path / "text")
    torch.manual_seed(0)
    model, batches = Transformer(11, None).to(DEVICE), torch.Generator().manual_seed(0)
    learner = Learner(model, World(torch.device(DEVICE), None), FP32)
    for _ in range(2):
        learner.forward_backward(*draw_batch(tokens, batches, DEVICE))
        learner.update(1.0)
    warm_up = {"start_factor": 0.05, "end_factor": 1.0, "total_iters": 20, "base_lrs": [0.003]}
    warm_up |= {"last_epoch": 2, "_step_count": 3, "_last_lr": [0.000435]}
    saved = {
        "model": model.state_dict(),
        "moments": {
            name: {
                key: learner.optimizer.state[each][key] for key in ("step", "exp_avg", "exp_avg_sq")
            }
            for name, each in model.named_parameters()
        },
        "rates": json.dumps({"warm_up": warm_up, "scaler": {}}),
        "run": f"a run in fp32 on text {zlib.crc32(tokens.numpy().tobytes()):08x}",
        "losses": json.dumps(unbroken[:2]),
        "batches": batches.get_state(),
    }
    dcp.save(saved, checkpoint_id=tmp_path / "run/step-000002")
    resumed = losses_of(tmp_path, f"--checkpoints={tmp_path}/run")
    assert "resume  after step 2" in capsys.readouterr().out
    assert resumed == pytest.approx(unbroken, abs=2e-6, rel=0)


def test_a_damaged_checkpoint_is_named_and_not_resumed(tmp_path, capsys):
    flag = f"--checkpoints={tmp_path}/run"
    losses_of(tmp_path, flag, "--steps=1")
    for name in "__0_0.distcp", ".metadata":
        file = tmp_path / "run/step-000001" / name
        intact = file.read_bytes()
        half = len(intact) // 2
        damaged = [intact[:half], b"", intact[:half] + bytes(4096) + intact[half + 4096 :]]
        if name != ".metadata":  # one bit of a tensor
            damaged.append(intact[:half] + bytes([intact[half] ^ 1]) + intact[half + 1 :])
        for content in damaged:
            file.write_bytes(content)
            capsys.readouterr()
            assert main(["train", f"--text={tmp_path}/text", "--steps=2", flag]) == 1
            (line,) = capsys.readouterr().err.splitlines()
            assert f"{name} is truncated or damaged" in line
        file.write_bytes(intact)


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
