"""Run the benchmark at shapes so small that only its errors and its bookkeeping mean anything."""

import itertools
import json
import os
import sys
from importlib.util import find_spec

import pytest
import torch

import benchmark
from benchmarking.measure import Bench
from benchmarking.peers import PEERS, Peer
from tests.harness import DEVICE, each, slow
from tests.processes import ROOT, torchrun

QUICK = "--burst=0.001", "--rounds=2"


@pytest.fixture
def run(tmp_path):
    """Return a function that runs the benchmark in this process, and gives its rows by peer."""

    def run(*flags, shape="40,16,101"):
        assert benchmark.main([shape, *QUICK, f"--json={tmp_path}/saved.json", *flags]) == 0
        return {row["peer"]: row for row in saved(tmp_path)["rows"]}

    return run


def saved(folder):
    return json.loads((folder / "saved.json").read_text())


def test_prints_and_saves_a_row_for_each_peer(run, tmp_path, capsys):
    rows = run("--peers=vp_xent,eager", "--ignored=0.5", f"--trace={tmp_path}/trace.json")
    assert list(rows) == ["floor", "vp_xent", "eager"]
    ours, eager = rows["vp_xent"], rows["eager"]
    assert 1e-3 < ours["errors"]["dX"] < 4.5e-3 < eager["errors"]["dX"] < 5e-2
    assert ours["time"] == pytest.approx(sum(ours["ratios"]) / 2)
    assert (ours["gib"] is None) == (DEVICE == "cpu")
    assert f"dW {ours['errors']['dW']:.1e}" in capsys.readouterr().out
    assert saved(tmp_path)["versions"]["torch"].startswith(torch.__version__.split("+")[0])
    assert "--ignored=0.5" in saved(tmp_path)["command"]
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert sum(e["name"] == "step" and e["cat"] == "user_annotation" for e in events) == 3


@pytest.mark.parametrize(
    ("flags", "results"),
    [
        ("--frozen --option reduction=sum", "loss dX"),
        ("--no-grad --option top_k=2", "loss"),
        ("--bias --option z_loss=0.01 --option label_smoothing=0.1", "loss dX dW dbias"),
        ("--option reduction=none --option softcap=9 --option memory_budget=1GiB", "loss dX dW"),
        ("--entropy --candidates=3 --ignored=0.3 --option logit_scale=0.5", "loss dX dW"),
        ("--logprob --grad-buffer", "loss dX dW"),
    ],
)
def test_the_step_and_its_reference_take_the_same_options(run, flags, results):
    rows = run("--dtype=float32", *flags.split(), shape="1030,8,21")  # two blocks of reference
    assert list(rows) == ["floor", "vp_xent"]
    assert list(rows["vp_xent"]["errors"]) == results.split()
    assert max(rows["vp_xent"]["errors"].values()) < 2e-5


def test_a_large_top_k_is_judged_by_the_shape_that_is_measured(run):
    rows = run("--no-grad", "--option=top_k=256", shape="8,8,300")
    assert rows["vp_xent"]["errors"]["loss"] < 2e-5


def test_each_budget_gets_a_row_and_a_point_on_one_line(run, tmp_path):
    rows = run("--peers=vp_xent", "--budgets=1MiB,2GiB")
    assert [row.get("budget_gib") for row in rows.values()] == [None, None, 2**-10, 2]
    assert rows["vp_xent 1MiB"]["errors"]["dX"] < 4.5e-3
    pytest.importorskip("matplotlib")
    record = saved(tmp_path)
    record["rows"] = [row | {"gib": 0.5} for row in record["rows"][1:]]
    (tmp_path / "saved.json").write_text(json.dumps(record))
    assert benchmark.main([f"--load={tmp_path}/saved.json", f"--plot={tmp_path}/plot.svg"]) == 0
    assert (plot := (tmp_path / "plot.svg").read_text()).count("by memory_budget") == 1
    assert "1MiB" not in plot


@each("beta", 0.0, slow(0.3), slow(1.0))
def test_each_peer_computes_the_same_divergence(run, beta):
    peers = ["vp_xent", "compile"] + ["trl"] * bool(find_spec("trl"))
    flags = f"--beta={beta}", "--dtype=float32", "--ignored=0.3", f"--peers={','.join(peers)}"
    rows = run("--teacher=12", *flags, shape="1030,8,21")
    assert all(max(rows[name]["errors"].values()) < 2e-5 for name in peers)


@each("call", "sft", slow("rl"))
def test_each_peer_makes_the_same_call_for_a_trainer(run, call):
    peers = ["vp_xent", "vp_xent-stats", "compile"] + ["trl"] * bool(find_spec("trl"))
    flags = f"--call={call}", "--dtype=float32", "--ignored=0.3", f"--peers={','.join(peers)}"
    rows = run(*flags, shape="1030,8,21")
    for name in peers:
        assert list(rows[name]["errors"]) == ["loss", "dX", "dW"]
        assert max(rows[name]["errors"].values()) < 2e-5


@each("flags", "--ignored=0.3 --peers=vp_xent-inplace,vp_xent,eager", "--option=z_loss=0.1")
def test_on_logits_each_peer_gets_them_afresh(run, flags):
    rows = run("--logits", *flags.split(), shape="1030,8,21")
    assert {"floor", "vp_xent", "vp_xent-inplace"} <= rows.keys()
    for name in rows.keys() - {"floor"}:
        assert rows[name]["errors"]["loss"] < 1e-6
        assert 1e-4 < rows[name]["errors"]["dlogits"] < 2e-3  # one rounding


def test_a_peer_that_fails_gets_a_row_and_the_run_goes_on(run, monkeypatch, tmp_path):
    saved_by_then = []

    def raising(error):
        def mean(*_):
            saved_by_then.append(len(saved(tmp_path)["rows"]))
            raise error

        return Peer(lambda *_: mean)

    def doubled(hidden, weight, target):
        return 2 * torch.nn.functional.cross_entropy(hidden @ weight.T, target)

    monkeypatch.setitem(sys.modules, "quack.linear_cross_entropy", None)
    monkeypatch.setitem(PEERS, "greedy", raising(torch.OutOfMemoryError()))
    monkeypatch.setitem(PEERS, "broken", raising(RuntimeError("two\nlines")))
    monkeypatch.setitem(PEERS, "wrong", Peer(lambda *_: doubled))
    rows = run("--dtype=float32", "--peers=quack,greedy,broken,wrong")
    assert rows["quack"]["failure"].startswith("missing")
    assert rows["greedy"]["failure"] == "out of memory"
    assert rows["broken"]["failure"] == "failed: RuntimeError: two lines"
    assert list(rows["wrong"]["errors"].values()) == pytest.approx([1, 1, 1], abs=1e-4)
    assert saved_by_then == [2, 3]


def test_the_first_round_does_not_count_and_neighbouring_bursts_are_compared(run, monkeypatch):
    ticks = itertools.count(1)  # three time the floor alone, and one goes with the step's memory
    monkeypatch.setattr(Bench, "_seconds", lambda *_: next(ticks))
    assert run("--peers=eager")["eager"]["ratios"] == [7 / 8, 9 / 10]


ON_RANKS = """
import os, sys
import benchmark
from benchmarking.peers import PEERS, Peer

def mean(hidden, weight, target):
    assert os.environ["RANK"] == "0", "only here"
    return hidden.sum() + weight.sum()

PEERS["lopsided"] = Peer(lambda *_: mean, shards=True)
sys.exit(benchmark.main(sys.argv[1:]))
"""


def test_two_ranks_stay_in_step_when_one_fails(tmp_path):
    (tmp_path / "lopsided.py").write_text(ON_RANKS)
    flags = "40,16,102", "--dtype=float32", "--peers=lopsided,vp_xent,dtensor,eager", *QUICK
    path = os.pathsep.join([str(tmp_path), str(ROOT / "scripts"), os.getenv("PYTHONPATH", "")])
    output = torchrun(
        2, "lopsided", *flags, f"--json={tmp_path}/saved.json", PYTHONPATH=path
    ).stdout
    _, lopsided, ours, dtensor, eager = saved(tmp_path)["rows"]
    assert lopsided["failure"] == "failed: AssertionError: only here"
    assert max(*ours["errors"].values(), *dtensor["errors"].values()) < 2e-5
    assert "cannot shard" in eager["failure"]
    assert output.count("2 ranks on") == 1
    assert ("MEAN NOTHING" in output) == (torch.cuda.device_count() == 1)


@pytest.mark.slow
def test_in_sequence_mode_each_rank_gets_its_own_tokens(tmp_path):
    path = os.pathsep.join([str(ROOT / "scripts"), os.getenv("PYTHONPATH", "")])
    options = "--option=hidden_mode=sequence", "--option=reduction=none", "--grad-buffer"
    flags = "40,16,102", "--dtype=float32", *options, *QUICK, f"--json={tmp_path}/saved.json"
    torchrun(2, "benchmark", *flags, PYTHONPATH=path)
    _, ours = saved(tmp_path)["rows"]
    assert list(ours["errors"]) == ["loss", "dX", "dW"]
    assert max(ours["errors"].values()) < 2e-5


def test_draws_saved_results(run, tmp_path):
    pytest.importorskip("matplotlib")
    run("--peers=vp_xent,eager", f"--plot={tmp_path}/plot.png")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    record = saved(tmp_path)
    record["rows"][1] |= {"gib": 0.0}
    record["rows"][2] |= {"gib": 4.0, "peer": "cce", "exact": False}
    (tmp_path / "saved.json").write_text(json.dumps(record))
    assert benchmark.main(["--load", f"{tmp_path}/saved.json", f"--plot={tmp_path}/plot.svg"]) == 0
    for label in "N=40, H=16, V=101", "vp_xent", "cce (approximate)":
        assert f">{label}<" in (tmp_path / "plot.svg").read_text()


def test_labels_a_narrow_range_with_plain_numbers(run, tmp_path):
    pytest.importorskip("matplotlib")
    run("--peers=vp_xent,eager")
    record = saved(tmp_path)
    record["rows"][1] |= {"time": 1.05, "gib": 0.4}
    record["rows"][2] |= {"time": 1.35, "gib": 0.6}
    (tmp_path / "saved.json").write_text(json.dumps(record))
    assert benchmark.main(["--load", f"{tmp_path}/saved.json", f"--plot={tmp_path}/plot.svg"]) == 0
    for label in "1.1", "1.3", "0.5":
        assert f">{label}<" in (tmp_path / "plot.svg").read_text()


@each(
    "mistake",
    "llama-9b",
    "8,0,8",
    "--peers=ligre",
    "--rounds=0",
    "--ignored=1",
    "--option=softcap",
    "--option=softcap=-1",
    "--option=z_loss=1 --entropy",
    "--option=hidden_mode=partial",
    "--frozen --no-grad",
    "--logits --entropy",
    "--peers=cce --logits",
    "--option=memory_budget=1GiB --logits",
    "--plot=plot.gif",
    "--json=/no/such/folder/saved.json",
)
def test_a_mistake_gets_one_line(mistake, capsys):
    with pytest.raises(SystemExit) as stop:
        benchmark.main(["8,8,8", *mistake.split()])
    assert stop.value.code == 2
    output, errors = capsys.readouterr()
    assert (output, errors.count("\n")) == ("", 1)
    assert mistake.split()[0].split("=")[0] in errors
