"""The portable Triton backend. `api.Backend` defines each method.

Each kernel stands next to the function that launches it. No kernel is specialised on a number of
tokens, so a new batch recompiles nothing.
"""

from vp_xent.kernels.api import Backend
from vp_xent.kernels.triton import divergence, drift, gemm, logits, lse, prologue, rows, wgrad


class TritonBackend(Backend):
    name, skips_ignored_rows = "triton", True

    compact_tokens = staticmethod(prologue.compact_tokens)
    prologue = staticmethod(prologue.prologue)
    forward_gemm = staticmethod(gemm.forward_gemm)
    reduce_tiles = staticmethod(lse.reduce_tiles)
    finalize_lse = staticmethod(lse.finalize_lse)
    fix_dlogits = staticmethod(rows.fix_dlogits)
    sum_losses = staticmethod(lse.sum_losses)
    row_scales = staticmethod(lse.row_scales)
    recompute_dlogits = staticmethod(gemm.recompute_dlogits)
    dgrad = staticmethod(rows.dgrad)
    gather_rows = staticmethod(rows.gather_rows)
    scale_rows = staticmethod(rows.scale_rows)
    wgrad_block_scaled = staticmethod(wgrad.wgrad_block_scaled)
    add_block_scaled = staticmethod(wgrad.add_block_scaled)
    bias_grad = staticmethod(wgrad.bias_grad)
    sweep_logits = staticmethod(divergence.sweep_logits)
    logits_stats = staticmethod(logits.logits_stats)
    logits_grad = staticmethod(logits.logits_grad)
    softmax_grad_sum = staticmethod(logits.softmax_grad_sum)
    softmax = staticmethod(logits.softmax)
    write_sketch = staticmethod(drift.write_sketch)
    write_stamp = staticmethod(drift.write_stamp)
    judge_stamp = staticmethod(drift.judge_stamp)
