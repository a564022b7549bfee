"""A small comparison of each Gluon kernel with its portable twin, for an untested Triton."""

import torch
from torch import Tensor

from vp_xent.config import ROW_ALIGNMENT, SCALE_BLOCK, ceil_div, round_up
from vp_xent.kernels.api import Backend, Epilogue, RowGather, Tokens, VocabBlock
from vp_xent.kernels.gluon import GluonBackend, dgrad
from vp_xent.kernels.triton import TritonBackend

# Each size ends inside a tile, and takes more steps than the pipeline has stages.
_N, _H, _V = 300, 272, 1101
_TOLERANCE = 2**-8  # relative, in the 2-norm: one rounding to bfloat16


def compare_with_portable_kernels(device: torch.device) -> None:
    """Raise if a Gluon kernel does not compile, or disagrees with the portable backend."""
    got, want = (_results(backend, device) for backend in (GluonBackend(), TritonBackend()))
    for name in want:
        error = (got[name].float() - want[name].float()).norm() / want[name].float().norm()
        if not error <= _TOLERANCE:
            raise ArithmeticError(f"{name} is off by {error:.1e}")


def _results(backend: Backend, device: torch.device) -> dict[str, Tensor]:
    generator = torch.Generator(device).manual_seed(0)

    def random(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        return torch.randn(shape, generator=generator, device=device, dtype=dtype) / 4

    x, weight, exps = (
        random(_N, _H),
        random(_V, _H),
        random(_N, round_up(_V, ROW_ALIGNMENT))[:, :_V],
    )
    rows, row_scale = torch.arange(_N, device=device), random(_N, dtype=torch.float32)
    tokens = Tokens(rows, labels=3 * rows, num_valid=rows.new_full((1,), _N), size=_N)
    tiles = backend.forward_gemm(x, VocabBlock(weight, 0, Epilogue()), tokens, exp_logits=exps)
    logits = backend.forward_gemm(x, VocabBlock(weight, 0, Epilogue(logits=True)), tokens).logits
    assert logits is not None

    dx, scaled_x = random(_N, _H), random(_N, _H)
    run = dgrad.with_gluon if backend.name == "gluon" else backend.dgrad
    gather = RowGather(x, rows, tokens.labels, scaled_x, row_scale)
    run(exps, weight, row_scale, gather, 2**20, dx, tokens)

    acc = random(_V, _H, dtype=torch.float16)
    scales = random(_V, ceil_div(_H, SCALE_BLOCK), dtype=torch.float32)
    for add in False, True:
        backend.wgrad_block_scaled(exps, scaled_x, acc, scales, add=add, shares_sms=False)
    dw = acc * scales.repeat_interleave(SCALE_BLOCK, 1)[:, :_H]
    forward = {"exp_logits": exps, "sum_exp": tiles.sum_exp, "logits": logits.flatten(1)[:, :_V]}
    return forward | {"dX": dx, "dW": dw}
