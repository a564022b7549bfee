"""A call in the planner's terms, which are sizes and know no option by name."""

import torch

from vp_xent.config import STATS, LossConfig, Operands, Targets
from vp_xent.kernels import PACKING
from vp_xent.kernels.api import GATHERED, Form, acc_dtype_of
from vp_xent.planner import Problem

# Upper bounds in wide values, temporaries included, for what an option gives each token or class.
_PER_WEIGHT, _PER_DETAIL, _PER_CANDIDATE, _PER_LEADER, _PER_CLASS = 16, 40, 28, 16, 10


def problem_of(
    tokens: int, operands: Operands, targets: Targets, call: LossConfig, form: Form, widest: int
) -> Problem:
    """Of the call, were it on that many `tokens`. Any other size that is symbolic gets fixed."""
    hidden, weight = operands.hidden, operands.weight
    hidden_size, ranks = int(weight.shape[1]), len(call.bounds) - 1
    wide = acc_dtype_of(call.dtype).itemsize
    candidates = 0 if targets.candidates is None else int(targets.candidates.shape[-1])
    weights = targets.temperatures, targets.token_weight, targets.class_weight

    per_token = _PER_WEIGHT * any(each is not None for each in weights)
    per_token += (
        _PER_DETAIL * call.detailed + _PER_CANDIDATE * candidates + _PER_LEADER * form.top_k
    )
    per_class = 3 * widest * (operands.bias is not None)
    per_class += _PER_CLASS * call.vocab_size * (targets.class_weight is not None)
    besides = wide * (tokens * per_token + per_class)

    own_tokens = tokens
    if call.hidden_mode == "sequence":  # all tokens' states and gradients, and this rank's
        own_tokens, copies = tokens // ranks, 1 + hidden.is_cpu  # gloo copies what it sends
        each = hidden_size * (call.dtype.itemsize + wide * call.hidden_requires_grad)
        besides += each * (copies * tokens + own_tokens)

    # Smoothing gives weight to classes near the lower cap, where 16 bits do not tell the slope.
    loses_slope = (
        form.moment == "weighted" and form.softcap_scale is not None and call.dtype.itemsize == 2
    )
    sums_over_tokens = call.weight_requires_grad or call.bias_requires_grad
    # Packed sums are finer than a bfloat16 gradient, but no finer than a float16 one. Nor do they
    # suit signed weights, under which the chunks may cancel and leave only their roundings.
    packs = call.backend in PACKING and weight.dtype == call.dtype == torch.bfloat16
    packs = packs and targets.token_weight is None
    return Problem(
        tokens=tokens,
        own_tokens=own_tokens,
        hidden_size=hidden_size,
        classes=widest,
        ranks=ranks,
        operand_bytes=call.dtype.itemsize,
        hidden_bytes=hidden.itemsize,
        weight_bytes=weight.itemsize,
        casts_weight=weight.dtype != call.dtype,
        hidden_requires_grad=call.hidden_requires_grad,
        weight_requires_grad=call.weight_requires_grad,
        bias_requires_grad=call.bias_requires_grad,
        buffered=call.buffered,
        can_store=not loses_slope,
        can_stream=call.reduction != STATS and not (call.reduction == "none" and sums_over_tokens),
        can_pack=call.returns_weight and packs and hidden_size % 8 == 0,
        mends_late=call.detailed,
        copies_saved=call.compiled,
        tile_values=2 + bool(form.moment) + 2 * form.top_k,
        share_values=GATHERED + 1 + candidates + 2 * form.top_k,
        besides=besides,
    )
