"""Run steps on CPU tensors with every kernel compiled for a GPU, and not launched.

    python -m tests.compile_offline CAPABILITY

Prints a line of JSON for each distinct kernel. It patches Triton, so it needs its own process.
"""

import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

import vp_xent
from tests import harness
from vp_xent import kernels
from vp_xent.kernels.plain import PlainKernels
from vp_xent.kernels.triton import TritonKernels, exp_product, sorting, tiling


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
    ptx = kernel.asm["ptx"]
    return {
        "name": kernel.name,
        "shared": kernel.metadata.shared,
        "tensor memory": kernel.metadata.tmem_size or 0,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled": int(re.search(r"STACK:(\d+)", usage)[1]),
        "tma": "cp.async.bulk.tensor" in ptx,
        "mma": next((op for op in ("tcgen05.mma", "wgmma", "mma.sync") if op in ptx), None),
    }


def main(capability):
    seen, launch, case = set(), JITFunction.run, None

    def compile_only(self, *args, warmup, **kwargs):
        kernel = launch(self, *args, warmup=True, **kwargs)
        if kernel.hash not in seen:
            seen.add(kernel.hash)
            print(json.dumps({"case": case, **describe(kernel)}), flush=True)

    def sort(self, *args):
        sorting.sort(*args)
        return PlainKernels(0).sort(*args)  # the schedules index with the result

    TritonKernels.sort = sort
    triton.runtime.driver.set_active(NoDriver(capability))
    JITFunction.run = compile_only
    tiling.card_of = exp_product.card_of = lambda device: tiling.Card(capability // 10, 132)
    kernels.choose = lambda *_: "triton"

    def step(dtype, schedule, tokens=300, width=64, classes=1301, stats=False, **options):
        inputs = harness.draw(tokens, width, classes, dtype, device="cpu")
        options["host_sync"] = (
            False  # nothing is computed, so there is nothing for the host to read
        )
        with harness.scheduled(schedule):
            if stats:
                vp_xent.linear_token_stats(
                    *inputs, entropy=True, **options
                ).entropy.sum().backward()
            else:
                vp_xent.linear_cross_entropy(*inputs, **options).backward()

    case = "bfloat16"
    step(torch.bfloat16, "recomputed")
    step(torch.bfloat16, "streamed")
    case = "other token counts"
    for tokens in (1, 16, 129, 1024):
        step(torch.bfloat16, "recomputed", tokens)
        step(torch.bfloat16, "streamed", tokens)
    case = "float16"
    step(torch.float16, "kept")
    case = "float32"
    step(torch.float32, "kept")
    case = "odd width"
    step(torch.bfloat16, "kept", width=77)
    case = "every option of the loss"
    bias, weights = harness.leaf(torch.zeros(1301, dtype=torch.bfloat16)), torch.ones(1301)
    options = {"bias": bias, "class_weight": weights, "softcap": 30, "label_smoothing": 0.1}
    step(torch.bfloat16, "recomputed", **options)
    case = "every statistic"
    step(torch.bfloat16, "recomputed", stats=True, top_k=5, candidates=torch.zeros(300, 3).long())


if __name__ == "__main__":
    main(int(sys.argv[1]))
