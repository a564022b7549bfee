"""A small comparison of each Gluon kernel with its portable twin, for an untested Triton."""

import torch
from torch import Tensor

from vp_xent.kernels.api import Form, RowGather, Tokens, VocabBlock
from vp_xent.kernels.gluon import GluonBackend, dgrad
from vp_xent.kernels.triton import TritonBackend
from vp_xent.sizes import SCALE_BLOCK, ceil_div, pitch

# Each size ends inside a tile, and takes more steps than the pipeline has stages.
_N, _H, _V = 300, 272, 1101
_TOLERANCE = 2**-8  # relative, in the 2-norm: one rounding to bfloat16


def compare_with_portable_kernels(device: torch.device) -> None:
    """Raise if a Gluon kernel does not compile, or disagrees with the portable backend."""
    got, want = (_results(kernels, device) for kernels in (GluonBackend(), TritonBackend()))
    for name in want:
        error = (got[name].float() - want[name].float()).norm() / want[name].float().norm()
        if not error <= _TOLERANCE:
            raise ArithmeticError(f"{name} is off by {error:.1e}")


def _results(kernels: TritonBackend, device: torch.device) -> dict[str, Tensor]:
    generator = torch.Generator(device).manual_seed(0)

    def random(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        return torch.randn(shape, generator=generator, device=device, dtype=dtype) / 4

    x, weight, exp_logits = random(_N, _H), random(_V, _H), random(_N, pitch(_V))[:, :_V]
    rows, row_scale = torch.arange(_N, device=device), random(_N, dtype=torch.float32)
    tokens = Tokens(rows, labels=3 * rows, summary=rows.new_full((1,), _N))
    classes = VocabBlock(weight, start=0, form=Form(), bias=None, class_weight=None)
    tiles = kernels.forward_gemm(x, classes, tokens, e=exp_logits)

    dx, scaled_x = random(_N, _H), random(_N, _H)
    run = dgrad.fused if isinstance(kernels, GluonBackend) else dgrad.apart
    gather = RowGather(x, rows, tokens.labels, scaled_x, row_scale)
    run(exp_logits, weight, row_scale, gather, dx, tokens)

    sums = random(_V, _H, dtype=torch.float16)
    scales = random(_V, ceil_div(_H, SCALE_BLOCK), dtype=torch.float32)
    for add in False, True:
        kernels.wgrad_block_scaled(exp_logits, scaled_x, sums, scales, add=add, yields=False)
    dw = sums * scales.repeat_interleave(SCALE_BLOCK, 1)[:, :_H]
    return {"exp_logits": exp_logits, "the sum of exponentials": tiles.sums, "dX": dx, "dW": dw}
