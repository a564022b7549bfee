"""The block operations as Triton kernels, each beside its launcher. `interface` defines them.

No kernel is specialised on a number of tokens, so a new batch recompiles nothing.
"""

from functools import cache

import torch
import triton.language as tl
from torch import Tensor

from vp_xent.kernels.interface import Classes, Kernels, Rows, Tiles, Tokens, drop_type, headroom
from vp_xent.kernels.triton import (
    beginning,
    columns,
    drift,
    exp_product,
    mending,
    packed_product,
    rows,
    sorting,
    sums,
    totals,
)
from vp_xent.kernels.triton.common import triton_type
from vp_xent.kernels.triton.epilogue import Task
from vp_xent.kernels.triton.tiling import tiling_for
from vp_xent.sizes import ceil_div


class TritonKernels(Kernels):
    reads_count = True

    sort = staticmethod(sorting.sort)
    gather = staticmethod(rows.gather)
    begin = staticmethod(beginning.begin)
    merge = staticmethod(sums.merge)
    conclude = staticmethod(sums.conclude)
    total = staticmethod(totals.total)
    factors = staticmethod(totals.factors)
    mend = staticmethod(mending.mend)
    add_packed = staticmethod(packed_product.add_packed)
    add_columns = staticmethod(columns.add_columns)
    scale = staticmethod(rows.scale)
    write_sketch = staticmethod(drift.write_sketch)
    write_stamp = staticmethod(drift.write_stamp)
    judge_stamp = staticmethod(drift.judge_stamp)
    _product = staticmethod(exp_product.exp_product)

    def exponentiate(
        self,
        x: Tensor,
        classes: Classes,
        tokens: Tokens,
        reference: Tensor | None = None,
        e: Tensor | None = None,
    ) -> Tiles:
        form, width = classes.form, tiling_for(x.device, x.dtype).columns
        tiles = Tiles.allocate(x, ceil_div(classes.weight.shape[0], width), x.shape[0], form)
        if e is not None and form.moment:
            e = e.view(drop_type(e.dtype))
        task = _task(x, classes, tokens, e, reference, *tiles[:3])
        if tiles.leaders is not None:
            logits, ids = tiles.leaders
            task = task._replace(top_k=form.top_k, top_logits=logits, top_ids=ids)
        self._product(x, classes, tokens, e, task)
        return tiles

    def recompute(self, x: Tensor, classes: Classes, tokens: Tokens, rows: Rows, e: Tensor) -> None:
        task = _task(x, classes, tokens, e)._replace(scales=rows.scales, mix=rows.mix)
        # Fused into `u * gain - offset`, a huge logit would not round as the offset did.
        self._product(x, classes, tokens, e, task, enable_fp_fusion=False)


def _task(
    x: Tensor, classes: Classes, tokens: Tokens, e: Tensor | None, *others: Tensor | None
) -> Task:
    return Task(
        *(tokens.summary, tokens.labels, tokens.gain, classes.bias, classes.class_weight),
        classes.form.squash,
        *_constants(classes.form.moment, (x if e is None else e).dtype, x.dtype),
        *others,
    )


@cache
def _constants(moment: str, stored: torch.dtype, operand: torch.dtype) -> list[tl.constexpr]:
    return [tl.constexpr(each) for each in (moment, triton_type(stored), headroom(operand))]
