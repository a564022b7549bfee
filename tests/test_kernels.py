"""Check what the Triton kernels compile to, and where they write."""

import json
import os
import subprocess
import sys

import pytest
import torch

from tests import cases, logit_cases
from tests.cases import DIFFERENTIABLE, LOGGED, RANDOM, Case, check_case
from tests.harness import BF16, DEVICE, FP16, FP32, cannot_take, draw, each, error, leaf, slow
from tests.test_gate import ONLY_ON_HOPPER, every_kernel
from vp_xent.kernels.api import LOSS, NUM_ROW_STATS, ROW_SCALE
from vp_xent.kernels.selection import load_backend

pytest.importorskip("triton")

SHARED_MEMORY = {80: 99 * 1024, 90: 227 * 1024, 100: 227 * 1024}  # sm_86 uses sm_80's tiles
PASSES = {f"_{x}_kernel" for x in ("logits_stats", "logits_grad", "softmax_grad_sum", "softmax")}
PASSES.add("_sweep_logits_kernel")
TENSOR_CORES = {80: "mma.sync", 90: "wgmma", 100: "tcgen05.mma"}
WITHOUT_TMA = "odd width", "transposed"
REACH_EVERY_KERNEL = "in_forward", "without Gluon", "transposed", "every option", "drift", "logits"
REACH_EVERY_KERNEL += ("portable statistics", "forward KL", "a buffer and a cap")


@each("capability", slow(80), 90, slow(100))
def test_kernels_compile_without_a_gpu(capability, pytestconfig):
    """CI runs this under the oldest and the newest release of Triton."""
    environment = os.environ | {"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", "tests.compile_offline", str(capability)]
    if DEVICE == "cpu" and not pytestconfig.getoption("slow"):
        command += REACH_EVERY_KERNEL
    result = subprocess.run(
        command, env=environment, cwd=pytestconfig.rootpath, text=True, capture_output=True
    )
    assert (result.returncode, result.stderr) == (0, "")  # neither Triton nor we print anything
    kernels = [json.loads(line) for line in result.stdout.splitlines()]

    names = every_kernel() - (set() if capability == 90 else ONLY_ON_HOPPER)
    assert {kernel["name"] for kernel in kernels} == names
    assert not [kernel for kernel in kernels if kernel["unfenced"]]
    assert all(kernel["shared"] <= SHARED_MEMORY[capability] for kernel in kernels)
    assert all(kernel["tensor memory"] <= 512 for kernel in kernels)
    assert not [kernel for kernel in kernels if kernel["case"] == "other token counts"]
    for kernel in kernels:
        if kernel["name"] in PASSES:
            assert not kernel["spilled"]
            assert kernel["vector loads"] or kernel["case"] == "odd logits"
            assert kernel["short loads"] <= 1  # the label's
        if kernel["name"].endswith(("gemm_kernel", "dgrad_kernel", "wgrad_kernel")):
            assert not kernel["serialised"]
            assert not kernel["spilled"] or kernel["case"] != "in_forward"
            assert kernel["mma"] == TENSOR_CORES[capability]
            assert kernel["tma"] == (capability >= 90 and kernel["case"] not in WITHOUT_TMA)


@each("tokens", 0, 1, 2048, 4100)
def test_both_backends_compact_alike(tokens):
    target = draw(tokens, 1, 1000, ignored=0.4)[2]
    plain_summary, summary = target.new_zeros(2, 4)
    plain = load_backend("torch", 2**20).compact_tokens(target, -100, plain_summary)
    ours = load_backend("triton", 2**20).compact_tokens(target, -100, summary)
    assert torch.equal(summary, plain_summary)
    assert ours.mean_divisor == plain.mean_divisor == max((target >= 0).sum(), 1)
    assert torch.equal(ours.labels, plain.labels)
    assert torch.equal(target[ours.positions].clamp(min=-1), ours.labels)
    assert torch.equal(ours.positions.sort().values, torch.arange(tokens, device=DEVICE))


@each("tokens", 0, 1, 8192, 20001)
def test_the_two_ends_of_a_plain_loss(backend, tokens):
    scales = torch.rand(tokens, NUM_ROW_STATS, device=DEVICE)
    grad_output, divisor = torch.tensor([0, -0.37], device=DEVICE)[1], scales.new_tensor(77)
    kernels, exact = load_backend(backend, 2**20), scales.double() / 77
    assert error(kernels.sum_losses(scales, divisor), exact[:, LOSS].sum()) < 3e-7
    assert (
        error(kernels.row_scales(scales, grad_output, divisor), -0.37 * exact[:, ROW_SCALE]) < 2e-7
    )


MIXES = {
    "plain": {},
    "loss": {"bias": RANDOM, "class_weight": RANDOM, "temperature": RANDOM, "label_smoothing": 0.1},
    "stats": {"softcap": 30.0, "entropy": True, "top_k": 3, "candidates": 2} | LOGGED,
    "distillation": {"softcap": 30.0, "beta": 0.5, "hard_weight": 0.1},
}


@pytest.fixture
def guarded(monkeypatch):
    """Every buffer, the inputs too, starts as NaN and lies between two bands of it."""
    band, buffers = 4096, []

    def new_empty(like, *shape, dtype=None, original=torch.Tensor.new_empty, **others):
        if others:  # the interpreter's own
            return original(like, *shape, dtype=dtype, **others)
        shape = torch.Size(shape[0] if shape and not isinstance(shape[0], int) else shape)
        dtype = dtype or like.dtype
        size = 2 * band + shape.numel() * dtype.itemsize
        buffers.append(torch.full((size,), 255, dtype=torch.uint8, device=like.device))
        storage, offset = buffers[-1].untyped_storage(), band // dtype.itemsize
        return torch.empty(0, dtype=dtype, device=like.device).set_(storage, offset, shape)

    def copied(tensor, requires_grad=True):
        return leaf(tensor.new_empty(tensor.shape).copy_(tensor), requires_grad)

    monkeypatch.setattr(torch.Tensor, "new_empty", new_empty)
    monkeypatch.setattr(cases, "leaf", copied)
    monkeypatch.setattr(logit_cases, "leaf", copied)
    yield
    assert len(buffers) > 10
    assert all((memory[:band] == 255).all() and (memory[-band:] == 255).all() for memory in buffers)


@each("mix", *MIXES)
@pytest.mark.parametrize(("width", "dtype"), [(72, BF16), (77, FP16), slow(72, FP32)])
@cannot_take("in_forward", mix=["stats"])
def test_nothing_outside_a_buffer_is_written_or_believed(schedule, width, dtype, mix, guarded):
    options, stats = MIXES[mix] | {"backend": "triton"}, DIFFERENTIABLE if mix == "stats" else None
    case = Case((141,), width, [777], 777, dtype, options, stats, spread=15, ignored=0.05)
    case.teacher = {"gap": 1.0} if mix == "distillation" else None
    check_case(case)


@each("classes", 777, 8203)
@each("mix", "plain", "loss")
def test_the_passes_with_a_gpus_tiles_keep_to_their_buffers(mix, classes, guarded, monkeypatch):
    from vp_xent.kernels.triton import logits

    monkeypatch.setattr(logits, "TILE_ROWS", 1)
    monkeypatch.setattr(logits, "MAX_TILE_COLS", 8192)
    options = MIXES[mix] | {"backend": "triton", "inplace_backward": True}
    logit_cases.check_loss(Case((7,), 8, [classes + 5], classes, BF16, options))
    logit_cases.check_softmax(mix == "loss", (3, classes), -1, BF16, [classes + 5], "triton")


def test_a_launch_is_reused_only_where_triton_would_reuse_the_kernel():
    from triton._C.libtriton import native_specialize_impl
    from triton.backends.nvidia.compiler import CUDABackend

    from vp_xent.kernels.triton.launcher import specialization_of

    numbers = [
        sign * (2**bits + step) for sign in (1, -1) for bits in range(63) for step in (-1, 0, 1)
    ]
    tensors = [
        torch.empty(64, dtype=dtype)[skip:] for dtype in (BF16, FP16, FP32) for skip in range(33)
    ]
    theirs = {}
    for value in *numbers, *tensors, None, 1.0, 16.0, 0.5:
        specialised = native_specialize_impl(CUDABackend, value, False, True, True)
        assert theirs.setdefault(specialization_of(value), specialised) == specialised, value
