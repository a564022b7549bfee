"""Compare `python -m vp_xent plan` with arithmetic done by hand."""

import re

import pytest

from tests.harness import each
from vp_xent.cli import main
from vp_xent.cli.forecast import Message, forecast
from vp_xent.cli.plan import Link, ring_seconds
from vp_xent.cli.usage import read_bytes, show_bytes

LLAMA = "--tokens 16384 --hidden 4096 --vocab 128256"
# A GEMM is 2e12 FLOPs on each of 4 ranks, and so 5 ms at 400 TFLOP/s. dX is 160 MB.
ROUND = "--tokens 10000 --hidden 4000 --vocab 100000 --budget 1TiB"


@pytest.fixture
def plan(capsys):
    """Return a runner of the command. It gives each row's entries by label, and all as "text"."""

    def run(line):
        assert main(["plan", *line.split()]) == 0
        text = capsys.readouterr().out
        rows = (re.split(" {2,}", row) for row in text.splitlines())
        return {label: entries for label, *entries in rows} | {"text": text}

    return run


def test_a_shard_that_fits_whole(plan):
    rows = plan(f"{LLAMA} --ranks 8 --budget 4GiB")
    assert rows["classes"] == ["16,032"]
    assert (rows["schedule"], rows["classes recomputed"]) == (["save-and-recompute"], ["0"])
    assert rows["block-scaled accumulator"] == ["no"]
    assert (rows["budget"], rows["budget holds"]) == (["4 GiB"], ["yes"])
    assert 16384 * 16032 * 2 < read_bytes(*rows["memory, at most"]) < 2**30  # exp_logits and dX
    assert (rows["GEMMs"], rows["TFLOP"]) == (["3"], ["6.455"])
    assert rows["all-gather of the header"] == ["1 x 672 B"]
    assert rows["all-gather of partial stats"] == ["1 x 192 KiB"]
    assert rows["all-reduce of dX"] == ["1 x 256.02 MiB"]  # with one more row, for the stamp
    assert "model" not in rows["text"]


def test_a_buffer_needs_a_temporary_until_the_budget_holds_all_exp_logits(plan):
    plain, buffered = (plan(f"{LLAMA} --budget 2.5GiB {flag}") for flag in ("", "--grad-buffer"))
    assert plain["tokens in a chunk"] != buffered["tokens in a chunk"]
    assert buffered["block-scaled accumulator"] == ["yes"]
    chunk = int(buffered["tokens in a chunk"][0].replace(",", ""))
    assert read_bytes(*buffered["memory, at most"]) > 2 * 128256 * (4096 + chunk)
    assert plan(f"{LLAMA} --budget 5GiB --grad-buffer")["block-scaled accumulator"] == ["no"]


def test_gradient_in_forward_sends_each_chunk_and_what_is_left(plan):
    rows = plan("--tokens 50001 --hidden 4096 --vocab 128256 --ranks 2")
    assert (rows["schedule"], rows["GEMMs"]) == (["gradient-in-forward"], ["3"])
    assert rows["block-scaled accumulator"] == ["yes"]
    chunk = int(rows["tokens in a chunk"][0].replace(",", ""))
    whole, left = divmod(50001, chunk)
    messages = ("all-gather of partial stats", 12, 0), ("all-reduce of dX", 4 * 4096, 1)
    for label, row_bytes, stamp_rows in messages:
        sizes = [show_bytes((tokens + stamp_rows) * row_bytes) for tokens in (chunk, left)]
        assert rows[label] == [f"{whole} x {sizes[0]}" + f" + 1 x {sizes[1]}" * (left > 0)]


def test_recomputed_classes_count_towards_a_fourth_gemm(plan):
    rows = plan(f"{LLAMA} --reduction none --budget 2GiB")
    recomputed = int(rows["classes recomputed"][0].replace(",", "")) / 128256
    assert 0.5 < recomputed <= 1  # all of exp_logits is 3.9 GiB
    assert float(*rows["GEMMs"]) == pytest.approx(3 + recomputed, abs=0.005)
    assert float(*rows["TFLOP"]) == pytest.approx((3 + recomputed) * 17.214, abs=0.01)


def test_a_budget_that_cannot_hold(plan):
    rows = plan(f"{LLAMA} --budget 0")
    assert (rows["budget"], rows["budget holds"]) == (["0 B"], ["NO"])


def test_one_rank_sends_nothing_and_an_uneven_split_shows_its_largest_shard(plan):
    rows = plan("--tokens 64 --hidden 8 --vocab 9 --ranks 1 4")
    assert rows["classes"] == ["9", "3"]
    assert rows["all-reduce of dX"] == ["-", "1 x 2.03 KiB"]  # 65 rows of 32 bytes


@pytest.mark.parametrize(("dtype", "size"), [("float16", "16 MiB"), ("float32", "32 MiB")])
def test_sequence_mode(plan, dtype, size):
    rows = plan(f"{LLAMA} --ranks 8 --hidden-mode sequence --dtype {dtype}")
    assert rows["all-gather of hidden"] == [f"1 x {size}"]
    assert rows["reduce-scatter of dX"] == ["1 x 256.12 MiB"]  # with a stamp row for each rank
    assert "all-reduce of dX" not in rows


@pytest.mark.parametrize(
    ("collective", "seconds"),
    [("all-gather", 3 * (2 + 80)), ("reduce-scatter", 3 * (2 + 20)), ("all-reduce", 6 * (2 + 20))],
)
def test_ring_costs(collective, seconds):
    assert ring_seconds(Message(collective, "", 800), 4, Link(10, 2, "")) == seconds


# At 10 GB/s and 100 us, in ms: the header takes 3 * 0.1, and the stats 3 * (0.1 + 0.012), which is
# 0.636 together. An all-reduce takes 6 * (0.1 + 4), a reduce-scatter half of that, and the
# all-gather of hidden 3 * (0.1 + 2).
@pytest.mark.parametrize(
    ("options", "own", "exposed"),
    [
        ("--tflops 400", 15, 0.636 + 24.6 - 5),
        ("--shard-ms 15", 15, 0.636 + 24.6 - 5),
        ("--shard-ms 90", 90, 0.636),
        ("--tflops 400 --frozen-head", 10, 0.636 + 24.6),
        ("--tflops 400 --hidden-mode sequence", 15, 0.636 + 6.3 + 12.3 - 5),
        ("--tflops 400 --hidden-mode partial", 15, 0.636),
    ],
)
def test_only_what_outlasts_wgrad_is_exposed(plan, options, own, exposed):
    rows = plan(f"{ROUND} --ranks 4 --bandwidth 10 --latency 100 {options}")
    assert rows["a rank's own time, ms"] == [f"{own:.2f}"]
    assert rows["exposed traffic, ms"] == [f"{exposed:.2f}"]
    assert rows["modelled step, ms"] == [f"{own + exposed:.2f}"]
    assert rows["modelled efficiency"] == [f"{own / (own + exposed):.0%}"]
    assert "A model, not a measurement" in rows["text"]
    assert "10 GB/s and 100 us" in rows["text"]


@each("speed", "--tflops 400", "--shard-ms 60 15 3.75")
def test_several_numbers_of_ranks(plan, speed):
    """In ms, the all-gathers take 0.0407 and 0.2034, and the all-reduces 5.3633 and 6.8167."""
    rows = plan(f"{ROUND} --ranks 1 4 16 --link ib400 {speed}")
    assert rows["modelled step, ms"] == ["60.00", "15.40", "9.51"]
    assert rows["modelled efficiency"] == ["100%", "97%", "39%"]


@each("budget", 0, 2**28, 2**30)
def test_the_sum_of_dx_has_only_the_last_block_of_wgrad_beside_it(budget):
    step = forecast(16384, 4096, 128256, 2, budget=budget, reduction="none")
    columns = step.plan.saved_cols or step.plan.block_cols
    assert columns < step.classes
    assert sum(message.beside for message in step.messages) == 2 * 16384 * 4096 * columns


@pytest.mark.parametrize(
    ("link", "words"),
    [("", "360 GB/s and 2 us a hop: NVLink 4"), ("--link ib400", "45 GB/s and 5 us a hop: Infini")],
)
def test_a_preset_states_its_assumptions(plan, link, words):
    assert words in plan(f"{ROUND} --ranks 4 --tflops 400 {link}")["text"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--tokens 8 --hidden 8", "required: --vocab"),
        (f"{LLAMA} --tokens 0", "--tokens: must be a whole number from 1"),
        (f"{LLAMA} --vocab {10**30}", "--vocab: must be a whole number from 1"),
        (f"{LLAMA} --hidden 2000000", "--hidden: must be a whole number from 1"),
        (f"{LLAMA} --hidden {2**20 + 1}", "got '1048577'"),
        (f"{LLAMA} --ranks 2 2.5", "got '2.5'"),
        (f"{LLAMA} --ranks 4097", "got '4097'"),
        (f"{LLAMA} --budget 2G", "must be a size such as 512MiB"),
        (f"{LLAMA} --budget=-1GiB", "must be a size such as 512MiB"),
        (f"{LLAMA} --dtype int8", "invalid choice: 'int8'"),
        (f"{LLAMA} --colour", "unrecognized arguments: --colour"),
        (f"{LLAMA} --ranks 2 3 --hidden-mode sequence", "3 ranks do not divide 16384 tokens"),
        (f"{LLAMA} --ranks 2 4 --shard-ms 9", "a time for each of --ranks"),
        (f"{LLAMA} --shard-ms 9 --tflops 600", "not allowed with"),
        (f"{LLAMA} --tflops nan", "--tflops: must be a number"),
        (f"{LLAMA} --tflops 600 --bandwidth 0", "--bandwidth: must be a number"),
        (f"{LLAMA} --latency 0", "--latency needs --shard-ms or --tflops"),
    ],
)
def test_a_mistake_gets_one_line(line, message, capsys):
    with pytest.raises(SystemExit) as stop:
        raise SystemExit(main(["plan", *line.split()]))
    printed, complaint = capsys.readouterr()
    assert stop.value.code and not printed
    assert message in complaint and complaint.count("\n") == 1


def test_sizes_are_read_and_shown_in_their_units():
    words = "512MiB", "2.5GiB", "2.5 gib", "2GB", "1000", ".5KiB"
    assert [*map(read_bytes, words)] == [2**29, 5 * 2**29, 5 * 2**29, 2 * 10**9, 1000, 512]
    assert [*map(show_bytes, (0, 1023, 1536, 5 * 2**29))] == ["0 B", "1023 B", "1.5 KiB", "2.5 GiB"]
