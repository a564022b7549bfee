"""The block operations as Triton kernels, each beside its launcher. `interface` defines them.

No kernel is specialised on a number of tokens, so a new batch recompiles nothing.
"""

from functools import cache

import torch
import triton.language as tl
from torch import Tensor

from vp_xent.kernels.api import (
    Backend,
    Rows,
    TileStats,
    Tokens,
    VocabBlock,
    fp16_shift,
    shifted_logits_dtype,
)
from vp_xent.kernels.triton import (
    columns,
    drift,
    gemm,
    lse,
    mending,
    prologue,
    rows,
    sorting,
    totals,
    wgrad,
)
from vp_xent.kernels.triton.common import triton_type
from vp_xent.kernels.triton.epilogue import EpilogueArgs
from vp_xent.kernels.triton.tiling import tiling_for
from vp_xent.sizes import ceil_div


class TritonBackend(Backend):
    reads_count = True

    sort = staticmethod(sorting.sort)
    gather = staticmethod(rows.gather)
    begin = staticmethod(prologue.begin)
    merge = staticmethod(lse.merge)
    finalize_lse = staticmethod(lse.finalize_lse)
    total = staticmethod(totals.total)
    factors = staticmethod(totals.factors)
    fix_dlogits = staticmethod(mending.fix_dlogits)
    wgrad_block_scaled = staticmethod(wgrad.wgrad_block_scaled)
    bias_grad = staticmethod(columns.bias_grad)
    scale = staticmethod(rows.scale)
    write_sketch = staticmethod(drift.write_sketch)
    write_stamp = staticmethod(drift.write_stamp)
    judge_stamp = staticmethod(drift.judge_stamp)
    _product = staticmethod(gemm.exp_product)

    def forward_gemm(
        self,
        x: Tensor,
        classes: VocabBlock,
        tokens: Tokens,
        reference: Tensor | None = None,
        e: Tensor | None = None,
    ) -> TileStats:
        form, width = classes.form, tiling_for(x.device, x.dtype).columns
        tiles = TileStats.allocate(x, ceil_div(classes.weight.shape[0], width), x.shape[0], form)
        if e is not None and form.moment:
            e = e.view(shifted_logits_dtype(e.dtype))
        task = _task(x, classes, tokens, e, reference, *tiles[:3])
        if tiles.leaders is not None:
            logits, ids = tiles.leaders
            task = task._replace(top_k=form.top_k, top_logits=logits, top_ids=ids)
        self._product(x, classes, tokens, e, task)
        return tiles

    def recompute(
        self, x: Tensor, classes: VocabBlock, tokens: Tokens, rows: Rows, e: Tensor
    ) -> None:
        task = _task(x, classes, tokens, e)._replace(scales=rows.scales, mix=rows.mix)
        # Fused into `u * gain - offset`, a huge logit would not round as the offset did.
        self._product(x, classes, tokens, e, task, enable_fp_fusion=False)


def _task(
    x: Tensor, classes: VocabBlock, tokens: Tokens, e: Tensor | None, *others: Tensor | None
) -> EpilogueArgs:
    return EpilogueArgs(
        *(tokens.summary, tokens.labels, tokens.gain, classes.bias, classes.class_weight),
        classes.form.softcap_scale,
        *_constants(classes.form.moment, (x if e is None else e).dtype, x.dtype),
        *others,
    )


@cache
def _constants(moment: str, stored: torch.dtype, operand: torch.dtype) -> list[tl.constexpr]:
    return [tl.constexpr(each) for each in (moment, triton_type(stored), fp16_shift(operand))]
