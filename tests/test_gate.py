"""`--quick` runs these few calls, which together launch every kernel, against float64."""

import ast
from pathlib import Path

import pytest

from tests import logit_cases, test_drift
from tests.cases import DIFFERENTIABLE, LOGGED, RANDOM, Case, check_case
from tests.harness import BF16, FP16, FP32, HOPPER, each, scheduled
from vp_xent import kernels
from vp_xent.kernels import drift, selection

pytestmark = pytest.mark.quick

ONLY_ON_HOPPER = {"_add_block_scaled_kernel"} | {
    f"_{x}_kernel" for x in ("gluon_forward_gemm", "gluon_dgrad", "gluon_wgrad", "wgrad")
}


def every_kernel():
    """Return the names of all kernels that the package passes to a `launch`."""
    files = Path(kernels.__file__).parent.rglob("*.py")
    nodes = [node for file in files for node in ast.walk(ast.parse(file.read_text()))]
    calls = [node for node in nodes if isinstance(node, ast.Call)]
    launches = [call for call in calls if ast.unparse(call.func).split(".")[-1] == "launch"]
    return {call.args[0].id for call in launches} - {"kernel"}


def fused(schedule, dtype=BF16, stats=None, gluon=True, objective=False, gap=None, **options):
    def check(monkeypatch):
        if not gluon:
            monkeypatch.setattr(selection, "_gluon_runs", lambda _: False)
        with scheduled(schedule, chunk=1152):
            kind = {"stats": stats, "objective": objective, "teacher": gap and {"gap": gap}}
            check_case(Case((3001,), 512, [9001], 9001, dtype, options, **kind))

    return check


def on_logits(monkeypatch):
    selection._triton_runs.cache_clear()
    logit_cases.check_loss(Case((70,), 8, [9008], 9001, BF16, {"backend": "triton"}))
    logit_cases.check_softmax(False, (30, 9001), -1, BF16, [9008], "auto")


def drift_kernels(monkeypatch):
    test_drift.test_the_backends_sketch_alike(300, 1100, BF16)
    test_drift.test_a_stamp("triton", 8, {"grad": 0.5}, drift.OTHER_SCALE)


# Each case, and kernels that it must launch.
STATS = {"entropy": True, "top_k": 4, "candidates": 3}
CASES = {
    "saved": (fused("saved"), "compact_tokens prologue gluon_forward_gemm gluon_dgrad"),
    "in_forward": (fused("in_forward"), "gluon_wgrad row_scales sum_losses scale_rows"),
    "recomputed": (fused("recomputed"), "gather_rows reduce_tiles finalize_lse"),
    "without Gluon": (fused("in_forward", gluon=False), "forward_gemm wgrad"),
    "float16": (fused("in_forward", FP16), ""),
    "float32": (fused("chunked", FP32), "forward_gemm fix_dlogits"),
    "options": (fused("saved", bias=RANDOM, softcap=30.0, z_loss=0.01), "bias_grad"),
    "smoothing": (
        fused("in_forward", label_smoothing=0.1, weight_grad_buffer=RANDOM),
        "add_block_scaled",
    ),
    "statistics": (fused("saved", BF16, DIFFERENTIABLE, **STATS), ""),
    "metrics": (fused("saved", BF16, ("logprob",), entropy=True, **LOGGED), ""),
    "token loss": (fused("in_forward", BF16, DIFFERENTIABLE, objective=True, entropy=True), ""),
    "distillation": (fused("in_forward", gap=1.0), "sweep_logits"),
    "mixed distillation": (fused("recomputed", gap=0.1, beta=0.5, hard_weight=0.1), ""),
    "drift": (drift_kernels, "sketch stamp judge"),
    "logits": (on_logits, "empty logits_stats logits_grad softmax_grad_sum softmax"),
}


def kernels_of(case):
    return {f"_{name}_kernel" for name in CASES[case][1].split()}


def test_the_cases_reach_every_kernel():
    assert set().union(*map(kernels_of, CASES)) == every_kernel()


@pytest.mark.gpu
@each("name", *CASES)
def test_case(name, monkeypatch):
    from vp_xent.kernels.triton import launcher, releases

    (check, _), launched = CASES[name], {}
    monkeypatch.setattr(launcher, "_compiled", launched)
    check(monkeypatch)
    check(monkeypatch)  # This time the launches skip Triton's dispatch.
    wanted = kernels_of(name) - (set() if HOPPER else ONLY_ON_HOPPER)
    assert wanted <= {key[0].__name__ for key in launched} or not releases.IS_TESTED
