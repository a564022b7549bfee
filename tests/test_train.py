"""Test the trainer through the launcher that the README opens with."""

import functools
import itertools
import math
import sys

import pytest
import torch

from tests.harness import each, slow
from tests.processes import run, torchrun
from vp_xent import linear_cross_entropy, modules
from vp_xent.cli import main
from vp_xent.cli.train import read_text, tokenize

PROSE = "The loss falls, and the naïve model learns.\n" * 20


@pytest.fixture(scope="module")
def launched(tmp_path_factory):
    """Return a function that gives the losses on that many ranks, and trains once for each."""

    @functools.cache
    def launch(ranks):
        file = tmp_path_factory.mktemp("launched") / "losses"
        output = run("launch/run.sh", f"--ranks={ranks}", "--steps=20", f"--losses={file}").stdout
        assert f"ranks   {ranks} on" in output
        assert "step 1 matches the dense float64 reference" in output
        return read_losses(file)

    return launch


@each("ranks", 2, slow(3))
def test_losses_fall_and_agree_on_any_number_of_ranks(ranks, launched):
    alone = launched(1)
    assert len(alone) == 20
    assert alone[-1] < alone[0] - 2
    assert launched(ranks) == pytest.approx(alone, abs=1e-4, rel=0)


@pytest.mark.skipif(sys.platform != "linux", reason="it uses Linux's scheduler")
def test_a_slow_gloo_thread_cannot_abort_the_exit(tmp_path):
    (text := tmp_path / "text").write_text(PROSE, "utf-8")
    flags = "train", "--steps=2", f"--text={text}"
    assert "done" in torchrun(2, "tests.starved_rank", *flags, CUDA_VISIBLE_DEVICES="").stdout


def test_the_first_step_check_catches_a_wrong_gradient(monkeypatch, capsys):
    def skewed(hidden, *arguments, **options):
        return linear_cross_entropy(1.01 * hidden - 0.01 * hidden.detach(), *arguments, **options)

    monkeypatch.setattr(modules, "linear_cross_entropy", skewed)
    assert main(["train", "--steps=1"]) == 1
    assert "step 1 is off the dense float64 reference" in capsys.readouterr().err


@each("precision", "bf16", "fp16")
def test_a_16_bit_run_follows_the_float32_one(precision, tmp_path, capsys):
    curve = losses_of(tmp_path, f"--precision={precision}")
    assert "step 1 matches the dense float64 reference" in capsys.readouterr().out
    assert curve[-1] < curve[0] - 0.1
    assert curve != losses_of(tmp_path) == pytest.approx(curve, abs=3e-3)


def test_clipping_slows_the_first_steps(tmp_path):
    """Adam undoes any factor, but for its epsilon."""
    free, clipped = (losses_of(tmp_path, f"--max-norm={norm}") for norm in ("inf", 1e-9))
    assert clipped[0] - clipped[-1] < (free[0] - free[-1]) / 10


def test_steps_that_overflow_are_skipped_and_the_first_other_is_checked(
    tmp_path, monkeypatch, capsys
):
    calls = itertools.count()

    def overflowing(hidden, *arguments, **options):
        if next(calls) < 2:
            hidden.register_hook(lambda gradient: gradient * math.inf)
        return linear_cross_entropy(hidden, *arguments, **options)

    monkeypatch.setattr(modules, "linear_cross_entropy", overflowing)
    assert all(map(math.isfinite, losses_of(tmp_path, "--precision=fp16")))
    output = capsys.readouterr().out
    assert "step 3 matches" in output
    assert "scale   16384, after 2 steps skipped" in output


def losses_of(folder, *flags):
    (folder / "text").write_text(PROSE)
    files = f"--text={folder}/text", f"--losses={folder}/losses"
    assert main(["train", "--steps=4", *files, *flags]) == 0
    return read_losses(folder / "losses")


def read_losses(file):
    return [float(line) for line in file.read_text().split()]


@each("encoding", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be")
def test_text_reads_alike_however_it_was_saved(encoding, tmp_path):
    (tmp_path / "clean").write_bytes(PROSE.encode())
    (tmp_path / "other").write_bytes(PROSE.replace("\n", "\r\n").encode(encoding))
    clean, other = (tokenize(tmp_path / name) for name in ("clean", "other"))
    assert torch.equal(clean, other)
    assert (len(other), other.max() + 1) == (220, 11)


@each("encoding", "utf-8", "utf-16-le", "utf-16-be")
@each(
    "line",
    "这是一个最好的方法。",
    "これは\u3000いちばんの方法です。",
    "Это лучший способ.",
    "😀🎉 → ✓ ───",
)
def test_any_script_needs_no_mark(line, encoding, tmp_path):
    (tmp_path / "text").write_bytes(f"{line}\n".encode(encoding) * 50)
    assert read_text(tmp_path / "text") == f"{line}\n" * 50


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot read"),
        (b"", "has 0 words"),
        (b"too short", "has 2 words"),
        (b"caf\xe9 " * 99, "is not UTF-8"),
        (PROSE.encode("utf-32"), "is not UTF-8"),
        (bytes(range(256)) * 9, "is not UTF-8"),
    ],
    ids=["missing", "empty", "short", "latin-1", "utf-32", "binary"],
)
def test_an_unfit_text_gets_one_line(content, message, tmp_path, capsys):
    if content is not None:
        (tmp_path / "text").write_bytes(content)
    assert main(["train", "--text", str(tmp_path / "text")]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_the_launcher_names_a_mistake_once_and_spares_the_text(tmp_path):
    (tmp_path / "text").write_text(PROSE)
    result = run(
        "launch/run.sh", f"--text={tmp_path}/text", f"--losses={tmp_path}/text", check=False
    )
    assert result.returncode == 1
    assert result.stderr == f"vp_xent train: --losses would overwrite the text, {tmp_path}/text\n"
    assert (tmp_path / "text").read_text() == PROSE


def test_the_launchers_help_includes_the_trainers():
    output = run("launch/run.sh", "--help").stdout
    assert "--ranks N" in output and "--save-every N" in output
