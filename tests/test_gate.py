"""The core of `--quick`: a few calls that launch every kernel between them, against float64."""

import ast
from pathlib import Path

import pytest

from tests import logit_cases, test_drift
from tests.cases import DIFFERENTIABLE, RANDOM, Case, check_case
from tests.harness import BF16, FP16, FP32, HOPPER, each, scheduled
from vp_xent import kernels
from vp_xent.kernels import drift, selection

pytestmark = pytest.mark.quick

ONLY_ON_HOPPER = {
    "_gluon_forward_gemm_kernel",
    "_gluon_dgrad_kernel",
    "_gluon_wgrad_kernel",
    "_wgrad_kernel",
}


def every_kernel():
    """The names of all kernels that the package passes to a `launch`."""
    files = Path(kernels.__file__).parent.rglob("*.py")
    nodes = [node for file in files for node in ast.walk(ast.parse(file.read_text()))]
    calls = [node for node in nodes if isinstance(node, ast.Call)]
    launches = [call for call in calls if ast.unparse(call.func).split(".")[-1] == "launch"]
    return {call.args[0].id for call in launches} - {"kernel"}


def fused(schedule, dtype=BF16, stats=None, gluon=True, **options):
    def check(monkeypatch):
        if not gluon:
            monkeypatch.setattr(selection, "_gluon_runs", lambda _: False)
        with scheduled(schedule, chunk=1152):
            check_case(Case((3001,), 512, [9001], 9001, dtype, options, stats))

    return check


def on_logits(monkeypatch):
    selection._triton_runs.cache_clear()
    logit_cases.check_loss(Case((70,), 8, [9008], 9001, BF16, {"backend": "triton"}))
    logit_cases.check_softmax(False, (30, 9001), -1, BF16, [9008], "auto")


def drift_kernels(monkeypatch):
    test_drift.test_the_backends_sketch_alike(300, 1100, BF16)
    test_drift.test_a_stamp("triton", 8, {"grad": 0.5}, drift.OTHER_SCALE)


# Each case, and kernels that it must launch.
CASES = {
    "kept": (
        fused("kept"),
        "_compact_tokens_kernel _prologue_kernel _gluon_forward_gemm_kernel _reduce_tiles_kernel _finalize_lse_kernel _gluon_dgrad_kernel",
    ),
    "streamed": (
        fused("streamed"),
        "_gluon_wgrad_kernel _row_scales_kernel _sum_losses_kernel _fix_dlogits_kernel _scale",
    ),
    "recomputed": (fused("recomputed"), "_gather"),
    "without Gluon": (fused("streamed", gluon=False), "_forward_gemm_kernel _wgrad_kernel"),
    "float16": (fused("streamed", FP16), "_fix_dlogits_kernel"),
    "float32": (fused("chunked", FP32), "_forward_gemm_kernel"),
    "options": (fused("kept", bias=RANDOM, softcap=30.0, z_loss=0.01), "_bias_grad_kernel"),
    "smoothing": (
        fused("streamed", label_smoothing=0.1, weight_grad_buffer=RANDOM),
        "_fix_dlogits_kernel",
    ),
    "statistics": (
        fused("kept", BF16, DIFFERENTIABLE, entropy=True, top_k=4, candidates=3),
        "_fix_dlogits_kernel",
    ),
    "drift": (drift_kernels, "_sketch _stamp _judge"),
    "logits": (on_logits, "_empty _read _differentiate _weigh _normalise"),
}


def test_the_cases_reach_every_kernel():
    assert {name for _, names in CASES.values() for name in names.split()} == every_kernel()


@pytest.mark.gpu
@each("name", *CASES)
def test_case(name, monkeypatch):
    from vp_xent.kernels.triton import launcher, releases

    (check, names), launched = CASES[name], {}
    monkeypatch.setattr(launcher, "_compiled", launched)
    check(monkeypatch)
    check(monkeypatch)  # This time the launches skip Triton's dispatch.
    wanted = set(names.split()) - (set() if HOPPER else ONLY_ON_HOPPER)
    assert wanted <= {key[0].__name__ for key in launched} or not releases.IS_TESTED
