"""These tests check what only a GPU can show."""

import gc
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

import vp_xent
from tests.cases import DIFFERENTIABLE, LOGGED, RANDOM, Case, check_case
from tests.harness import (
    BF16,
    FP16,
    FP32,
    FP64,
    assert_matches,
    assert_same_bits,
    cannot_take,
    check,
    draw,
    each,
    error,
    exact,
    fused,
    leaf,
    run,
    scheduled,
)
from tests.subjects import Subject, every_function, plans_of_each_function
from vp_xent.kernels import selection
from vp_xent.planner import GIB

pytestmark = pytest.mark.gpu


def needs(gib):
    if torch.cuda.get_device_properties(0).total_memory < gib * GIB:
        pytest.skip(f"needs {gib} GiB of GPU memory")


@each("dtype", BF16, FP16, FP32, FP64)
def test_auto_is_triton_but_for_float64(dtype):
    with mock.patch.object(selection, "load_backend", wraps=selection.load_backend) as load:
        check(*draw(300, 64, 1101, dtype), 100.0)
    (backend,) = {call.args[0] for call in load.call_args_list}
    assert (backend == "torch") == (dtype == FP64)


@each("dtype", BF16, FP16, FP32)
@each("width", 1024, 1001)
@each("name", "saved", "recomputed", "chunked", "in_forward")
def test_programs_that_walk_many_tiles(name, width, dtype):
    with scheduled(name, chunk=1152):
        check(*draw(3001, width, 9001, dtype), 1000.0)


MIXES = {
    "cap": {"softcap": 30.0, "z_loss": 0.01, "bias": RANDOM, "weight_grad_buffer": RANDOM},
    "smoothing": {"label_smoothing": 0.1, "class_weight": RANDOM, "temperature": RANDOM},
    "best": {"top_k": 1} | LOGGED,
    "stats": {"entropy": True, "top_k": 32, "candidates": 20},
}


@each("mix", *MIXES)
@each("in_chunks", False, True)
def test_options_in_programs_that_walk_many_tiles(in_chunks, mix):
    stats = DIFFERENTIABLE if "top_k" in MIXES[mix] else None
    name = ("chunked" if stats else "in_forward") if in_chunks else "recomputed"
    with scheduled(name, chunk=1152):
        check_case(Case((3001,), 512, [9001], 9001, BF16, MIXES[mix], stats))


@each("mix", "cap", "stats")
def test_the_portable_kernel_on_hopper(mix, monkeypatch):
    monkeypatch.setattr(selection, "_gluon_runs", lambda device: False)
    stats = DIFFERENTIABLE if "top_k" in MIXES[mix] else None
    with scheduled("chunked" if stats else "in_forward", chunk=1152):
        check_case(Case((3001,), 512, [9001], 9001, BF16, MIXES[mix], stats))


@each("budget", None, 96 * 2**20)
def test_a_new_count_of_tokens_compiles_nothing(budget, monkeypatch):
    """This uses the planner's own plans, with the last wave of tiles both full and partial."""
    import triton

    hidden, weight, target = draw(8448, 512, 8200, BF16, ignored=0)
    check(hidden, weight, target, memory_budget=budget)
    compiled = []
    monkeypatch.setattr(
        triton.knobs.runtime, "jit_cache_hook", lambda **k: compiled.append(k["repr"])
    )
    for tokens, ignored in (8448, 1), (8448, 4100), (8448, 8447), (8191, 0), (9 * 769, 16):
        labels = target[:tokens].index_fill(0, torch.arange(ignored, device="cuda"), -100)
        check(
            leaf(hidden[:tokens]), weight, labels, memory_budget=budget, slack=1 + (ignored > 8000)
        )
    assert not compiled


def test_a_profilers_hook_sees_every_launch():
    import triton

    inputs, names = draw(300, 64, 1101, BF16), []
    want, hooks = fused(*inputs), triton.knobs.runtime.launch_enter_hook
    hooks.add(note := lambda launch: names.append(launch.get()["name"]))
    try:
        assert_same_bits(fused(*inputs), want)
    finally:
        hooks.remove(note)
    assert {
        "_compact_tokens_kernel",
        "_prologue_kernel",
        "_finalize_lse_kernel",
        "_sum_losses_kernel",
        "_row_scales_kernel",
        "_scale_rows_kernel",
    } <= set(names)


def test_the_tiles_and_loads_of_a_gpu_without_tma(schedule, monkeypatch):
    from vp_xent.kernels.triton import gemm, launcher, lse, prologue, rows

    monkeypatch.setattr(selection, "_gluon_runs", lambda device: False)
    for module in gemm, lse, prologue, rows:
        monkeypatch.setattr(module, "gpu_of", lambda device: launcher.Gpu(8, 20))
    check(*draw(700, 256, 3001, BF16, spread=15))


def test_weight_offsets_past_32_bits():
    needs(40)
    weight = torch.randn(262145, 8192, device="cuda", dtype=BF16).mul_(0.01)
    hidden, target = torch.randn_like(weight[:1]), torch.tensor([262144], device="cuda")
    loss, grad_hidden, grad_weight = fused(leaf(hidden), leaf(weight), target, 1.0)

    blocks = weight.split(16384)
    logits = torch.cat([block.double() @ hidden[0].double() for block in blocks])
    dlogits = logits.softmax(0)
    dlogits[-1] -= 1
    want = sum(d @ block.double() for d, block in zip(dlogits.split(16384), blocks, strict=True))
    assert error(loss, -logits.log_softmax(0)[-1]) < 2e-5
    assert error(grad_hidden[0], want) < 8e-3
    for rows in slice(-100, -1), slice(-1, None):
        assert error(grad_weight[rows], dlogits[rows, None] * hidden.double()) < 8e-3
    del weight, grad_weight, blocks
    torch.cuda.empty_cache()


@each("dtype", BF16, FP16)
def test_offsets_into_e_past_32_bits(dtype):
    needs(20)
    hidden, weight, target = draw(16385, 64, 131072, dtype, ignored=0)
    grad_output = torch.zeros(16385).index_fill(0, torch.arange(16385 - 64, 16385), 1)
    got = fused(hidden, weight, target, grad_output, reduction="none", memory_budget=16 * GIB)
    want = exact(hidden[-64:], weight, target[-64:], 1.0, reduction="none")
    assert_matches((got[0][-64:], got[1][-64:], got[2]), want, dtype)
    torch.cuda.empty_cache()


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_a_device_that_is_not_current(backend, schedule):
    with torch.cuda.device(0):
        check(*draw(300, 64, 1101, BF16, device="cuda:1"), backend=backend)
        assert torch.cuda.current_device() == 0


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@every_function
def test_every_function_on_a_device_that_is_not_current(name):
    with torch.cuda.device(1):
        subject = Subject(name)
        batch = subject.batch()
        want = subject.step(*batch)
    with torch.cuda.device(0):
        assert_same_bits(subject.step(*batch), want)
        assert torch.cuda.current_device() == 0


def test_tf32_follows_pytorchs_switch(backend):
    inputs = draw(512, 256, 2000)
    want = exact(*inputs)
    torch.set_float32_matmul_precision("high")
    try:
        got = fused(*inputs, backend=backend)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert 2e-5 < error(got[1], want[1]) < 2e-3
    assert error(got[0], want[0]) < 5e-5  # truncated operands would bias it by 7e-4
    assert_matches(fused(*inputs, backend=backend), want, FP32)


def test_pytorchs_switch_for_float16_accumulation_changes_nothing(backend, schedule, monkeypatch):
    inputs = draw(300, 64, 1101, FP16)
    want = fused(*inputs, 100.0, backend=backend)
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_fp16_accumulation", True)
    assert_same_bits(fused(*inputs, 100.0, backend=backend), want)
    assert torch.backends.cuda.matmul.allow_fp16_accumulation


def test_the_wait_ends_while_the_first_gemm_runs():
    inputs = draw(8192, 1024, 65536, BF16)
    fused(*inputs)
    torch.cuda.synchronize()

    backend = type(selection.load_backend(selection.choose_backend("auto", inputs[0].device, BF16)))

    def slow(*arguments, original=backend.forward_gemm):
        torch.cuda._sleep(10**9)
        return original(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(backend, "forward_gemm", staticmethod(slow))
        vp_xent.linear_cross_entropy(*inputs).backward()
    assert not torch.cuda.current_stream().query()


def test_threads_and_inference_mode_each_read_their_own_header():
    """Calls share the pinned memory that their counts of tokens come back in."""
    hidden, weight, target = draw(300, 64, 1101, BF16, ignored=0)

    def losses(num_valid):
        labels = target.masked_fill(torch.arange(300, device="cuda") >= num_valid, -100)
        with torch.inference_mode(num_valid == 10):
            got = [vp_xent.linear_cross_entropy(hidden, weight, labels) for _ in range(30)]
        return torch.stack(got).detach(), exact(hidden, weight, labels)[0]

    with ThreadPoolExecutor(4) as pool:
        for got, want in losses(10), losses(20), *pool.map(losses, (10, 100, 200, 300)):
            assert error(got, want.expand(30)) < 2e-5


def captured(step):
    """Return a CUDA graph of `step`, its result before capture, and what a replay writes to."""
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        before = step()
    with torch.cuda.graph(graph, stream=side):
        return graph, before, step()


@each("dtype", pytest.param(BF16, marks=pytest.mark.quick), FP16)
def test_a_cuda_graph_replays_with_other_labels(backend, schedule, dtype):
    """Capture fails at any wait for the device, so this also shows that there is none."""
    hidden, weight, target = draw(300, 64, 1101, dtype)

    def step():
        loss = vp_xent.linear_cross_entropy(hidden, weight, target, backend=backend)
        return loss.detach(), *torch.autograd.grad(100 * loss, (hidden, weight))

    graph, _, results = captured(step)
    for ignored in 0.0, 0.7:
        target.copy_(draw(300, 64, 1101, ignored=ignored, seed=1)[2])
        graph.replay()
        assert_matches(results, exact(hidden, weight, target, 100.0), dtype)


def check_replays(subject):
    """Replay the graph with other labels, and other counts of ignored tokens."""
    hidden, target = subject.batch(300)
    graph, _, got = captured(lambda: subject.step(hidden, target))
    for seed, ignored in enumerate([0.0, 0.7]):
        target.copy_(subject.batch(300, ignored=ignored, seed=seed)[1])
        graph.replay()
        assert max(map(error, got, subject.step(hidden, target))) < 8e-4


@every_function
@plans_of_each_function
def test_no_function_or_option_waits_under_capture(backend, schedule, name):
    check_replays(Subject(name, dtype=FP16, backend=backend))


@cannot_take("recomputed", "chunked")
def test_a_token_loss_under_capture(schedule):
    subject = Subject("loss", dtype=FP32)

    def one_token(stats, weight):
        return weight * stats.logprob.exp() + stats.entropy

    subject.function = lambda hidden, target: vp_xent.linear_token_loss(
        hidden, subject.weight, target, one_token, target % 3, entropy=True
    )[0]
    check_replays(subject)


@every_function
def test_a_side_stream(backend, name):
    """Work on any other stream would read the inputs before they are written."""
    subject, side = Subject(name, backend=backend), torch.cuda.Stream()
    hidden, target = subject.batch()
    want, late = subject.step(hidden, target), torch.full_like(hidden, torch.nan)
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        torch.cuda._sleep(10**8)
        got = subject.step(late.copy_(hidden.detach()), target)
    side.synchronize()
    assert_same_bits(got, want)


def test_a_call_works_after_the_gpu_has_run_out_of_memory():
    hidden, weight, target = draw(300, 64, 2**20, BF16, ignored=0)
    tokens = (
        torch.cuda.get_device_properties(0).total_memory // 2**20
    )  # exp_logits would fill it twice
    many = leaf(hidden[:1].expand(tokens, 64)), weight, target[:1].expand(tokens)
    gc.collect()  # of what earlier tests have left
    want, before = fused(hidden, weight, target), torch.cuda.memory_allocated()
    with pytest.raises(torch.OutOfMemoryError):
        fused(*many, memory_budget=float("inf"))
    assert torch.cuda.memory_allocated() == before
    assert_same_bits(fused(hidden, weight, target), want)


@each("name", "saved", "in_forward")
@pytest.mark.usefixtures("uncached")
def test_inductor_adds_to_the_buffer(name):
    torch.compiler.reset()
    inputs = draw(300, 64, 1101, BF16)
    buffer = torch.zeros_like(inputs[1], dtype=FP32)
    with scheduled(name):
        compiled = torch.compile(vp_xent.linear_cross_entropy, fullgraph=True)
        for _ in range(2):
            run(compiled, *inputs, z_loss=0.01, weight_grad_buffer=buffer)
    assert error(buffer / 2, exact(*inputs, z_loss=0.01)[2]) < 3.5e-3


@each("name", "saved", "in_forward")
@pytest.mark.usefixtures("uncached")
def test_inductor_gives_the_same_bits(name):
    torch.compiler.reset()
    inputs = draw(300, 64, 1101, BF16)
    with scheduled(name):
        compiled = torch.compile(vp_xent.linear_cross_entropy, fullgraph=True)
        assert_same_bits(run(compiled, *inputs), fused(*inputs))
