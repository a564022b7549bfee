"""Run steps on CPU tensors with every kernel compiled for a GPU, and not launched.

    python -m tests.compile_offline CAPABILITY [CASE...]

Prints a line of JSON for each distinct kernel. It patches Triton, so it needs its own process.
"""

import json
import re
import subprocess
import sys
import tempfile
from functools import partial
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

import vp_xent
from tests import harness
from tests.harness import BF16, FP16, FP32
from vp_xent.kernels import selection
from vp_xent.kernels.api import IndexedRows
from vp_xent.kernels.torch_backend import TorchBackend
from vp_xent.kernels.triton import TritonBackend, prologue

UNFENCED = r"cp\.async\.wait_group(?:(?!fence\.proxy\.async).)*?(?:wgmma\.mma_async|tcgen05\.mma)"


class NoDriver:
    def __init__(self, capability):
        self.target = GPUTarget("cuda", capability, 32)

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def describe(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        tool = triton.knobs.nvidia.cuobjdump.path
        usage = subprocess.check_output([tool, "-res-usage", cubin.name], text=True)
        code = subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, cubin.name], text=True)
    ptx = kernel.asm["ptx"]
    return {
        "name": kernel.name,
        "shared": kernel.metadata.shared,
        "tensor memory": kernel.metadata.tmem_size or 0,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled": int(re.search(r"STACK:(\d+)", usage)[1]),
        # Where ptxas doubts who owns the accumulator, it waits after each MMA instruction.
        "serialised": len(re.findall(r"HGMMA.*gsb0", code)) == code.count("HGMMA") > 0,
        "vector loads": "ld.global.v4.b32" in ptx,
        "short loads": ptx.count("ld.global.b16"),
        "tma": "cp.async.bulk.tensor" in ptx,
        # Tensor cores must not read what cp.async has written before a proxy fence.
        "unfenced": bool(re.search(UNFENCED, ptx, re.DOTALL)),
        "mma": next((op for op in ("tcgen05.mma", "wgmma", "mma.sync") if op in ptx), None),
    }


def main(capability, chosen):
    seen, launch, case = set(), JITFunction.run, None

    def compile_only(self, *args, warmup, **kwargs):
        kernel = launch(self, *args, warmup=True, **kwargs)
        if kernel.hash not in seen:
            seen.add(kernel.hash)
            print(json.dumps({"case": case, **describe(kernel)}), flush=True)

    def compact_tokens(*args):
        prologue.compact_tokens(*args)
        return TorchBackend(0).compact_tokens(*args)  # The schedules index with the result.

    TritonBackend.compact_tokens = staticmethod(compact_tokens)
    triton.runtime.driver.set_active(NoDriver(capability))
    JITFunction.run = compile_only
    torch.cuda.get_device_properties = lambda _: SimpleNamespace(
        major=capability // 10, multi_processor_count=132
    )
    torch._C._cuda_getDevice = lambda: 0
    harness.HOPPER = capability // 10 == 9
    selection._gluon_runs = lambda _: True  # on an untested release too
    selection.choose_backend = lambda *_: "gluon" if harness.HOPPER else "triton"

    def step(tokens, dtype, schedule, width=64, candidates=0, transposed=False, **options):
        hidden, weight, target = harness.draw(tokens, width, 1301, dtype, device="cpu")
        if transposed:  # TMA cannot load this weight, but cp.async can
            weight = harness.leaf(torch.zeros(width, 1312, dtype=dtype).T[:1301])
        inputs = hidden, weight, target
        options["host_sync"] = False  # nothing is computed, so the host has nothing to read
        with harness.scheduled(schedule, must_run=tokens > 1):
            if "beta" in options:
                teacher = vp_xent.Teacher(hidden, weight)
                result = vp_xent.linear_distillation_loss(*inputs, teacher, **options).loss
            elif candidates:
                options["candidates"] = torch.zeros(tokens, candidates).long()
                result = vp_xent.linear_token_stats(*inputs, entropy=True, **options).entropy
            else:
                result = vp_xent.linear_cross_entropy(*inputs, **options)
            result.sum().backward()

    def portably(*args, **kwargs):
        with mock.patch.object(selection, "_gluon_runs", return_value=False):
            step(*args, **kwargs)

    def drift_kernels(tokens):
        hidden, weight, target = harness.draw(tokens, 64, 1301, BF16, device="cpu")
        backend, out = TritonBackend(), torch.zeros(1, 80)
        backend.write_sketch(IndexedRows(hidden, target), target, weight, out[0])
        backend.write_stamp(target[0], torch.zeros(tokens), out)
        backend.judge_stamp(out[0], tokens)

    def on_logits(tokens, dtype, classes, functions=(), padding=0, **options):
        logits, target = (
            harness.leaf(torch.zeros(tokens, classes, dtype=dtype)),
            torch.zeros(tokens),
        )
        shard = vp_xent.VocabShard.gather(classes, None, classes - padding)
        loss = vp_xent.cross_entropy(logits, target.long(), shard=shard, host_sync=False, **options)
        loss.backward()
        for function in functions:
            function(logits, shard=shard).backward(logits.detach())

    bias, weights = harness.leaf(torch.zeros(1301, dtype=BF16)), torch.ones(1301)
    on_tokens = {"class_weight": weights, "softcap": 30, "label_smoothing": 0.1}
    options = on_tokens | {"bias": bias}
    buffered = {"weight_grad_buffer": torch.zeros(1301, 64), "softcap": 30}
    statistics = {"top_k": 5, "candidates": 3, "is_top1": True}
    statistics |= {"mean_logit": True, "log_sum_sq_prob": True}
    cases = {
        "recomputed": partial(step, dtype=BF16, schedule="recomputed"),
        "in_forward": partial(step, dtype=BF16, schedule="in_forward"),
        "a buffer and a cap": partial(step, dtype=BF16, schedule="in_forward", **buffered),
        "without Gluon": partial(portably, dtype=BF16, schedule="in_forward"),
        "drift": drift_kernels,
        "float16": partial(step, dtype=FP16, schedule="saved"),
        "float32": partial(step, dtype=FP32, schedule="saved"),
        "odd width": partial(step, dtype=BF16, schedule="saved", width=77),
        "transposed": partial(step, dtype=BF16, schedule="saved", transposed=True),
        "every option": partial(step, dtype=BF16, schedule="recomputed", **options),
        "every statistic": partial(step, dtype=BF16, schedule="recomputed", **statistics),
        "metrics": partial(step, dtype=BF16, schedule="saved", candidates=1, is_top1=True),
        "portable statistics": partial(portably, dtype=BF16, schedule="recomputed", **statistics),
        "float32 statistics": partial(step, dtype=FP32, schedule="recomputed", **statistics),
        "forward KL": partial(step, dtype=BF16, schedule="in_forward", beta=0.0),
        "reverse KL": partial(step, dtype=FP16, schedule="recomputed", beta=1.0, softcap=9.0),
        "mixture": partial(step, dtype=FP32, schedule="saved", beta=0.5, hard_weight=0.5),
        "logits": partial(on_logits, dtype=BF16, classes=16032, functions=[vp_xent.softmax]),
        "padded logits": partial(
            on_logits, dtype=BF16, classes=16032, padding=47, functions=[vp_xent.softmax]
        ),
        "odd logits": partial(
            on_logits, dtype=FP32, classes=1301, functions=[vp_xent.log_softmax], **on_tokens
        ),
    }
    for name in chosen or cases:
        for tokens in 300, 1, 16, 64, 129, 1023:
            case = name if tokens == 300 else "other token counts"
            cases[name](tokens)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
