"""The two orders in which a step can run `forward_chunk` and `backward_chunk`.

*Save and recompute.* Forward saves the columns of `exp_logits` that fit the budget, and backward
recomputes the others. This serves any `grad_output`. It takes three GEMMs if all columns are saved,
and four if none is.

*Gradient in forward.* Forward takes each chunk backward at once, and reuses its `exp_logits` for
the next. This takes three GEMMs at any N. But `grad_output` comes too late to enter dW's sum, so it
must be one number, or the weight and the bias must be frozen. Backward only scales the gradients.
For the statistics of a frozen head, forward assumes that only `logprob` will get a gradient. If
another does, backward falls back on the other schedule, with no column saved.

The options' arithmetic is left to the `objective`. It turns forward's statistics into results, and
their gradients into `dlogits`. `Saved` and `Grads` give the shapes of what the schedules return.
"""

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import takewhile
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from vp_xent.config import ROW_ALIGNMENT, STATS, Operands, ceil_div, round_up, spans
from vp_xent.core import accumulators
from vp_xent.core.accumulators import WgradAccumulator, wgrad_scale
from vp_xent.core.backward import DgradReducer, GradSinks, backward_chunk
from vp_xent.core.batch import Batch
from vp_xent.core.forward import SoftmaxStats
from vp_xent.core.head import Head
from vp_xent.core.objectives import Objective, Results
from vp_xent.core.sequence import all_gather_each
from vp_xent.distributed import collectives
from vp_xent.distributed.rank_check import Header, call_number, may_wait, stamped_all_reduce
from vp_xent.kernels.api import DlogitsCoefs, StoredLogits, Tokens, cut
from vp_xent.planner import MIN_BLOCK_N, widest_shard

_known_counts = WeakTensorKeyDictionary()  # the values of `Saved.num_rows` that are on a device


class Saved(NamedTuple):
    """Holds what backward needs. The plan gives the sizes, however many tokens are ignored."""

    positions: Tensor  # These three are the batch's `Tokens`.
    labels: Tensor
    num_valid: Tensor
    divisor: Tensor
    # Save and recompute has these. Forward fixes up `dlogits` itself, unless they depend on
    # `grad_output`. It then leaves `exp_logits`, [N, saved classes], and their maxima.
    dlogits: Tensor | None = None
    exp_logits: Tensor | None = None
    maxima: Tensor | None = None  # [1 + tiles, N]: max_estimate, then each tile_max
    # Save and recompute also has the next six. A frozen head's statistics need them on either
    # schedule, in case backward has to recompute.
    row_stats: Tensor | None = None  # These two are the `SoftmaxStats`.
    extra_stats: Tensor | None = None
    gathered_hidden: Tensor | None = None  # [ranks, ..., H], if the plan `saves_hidden`
    gathered_teacher: Tensor | None = None
    num_rows: Tensor | None = None  # 0-d: the valid tokens, or all if forward could not wait
    headers: Tensor | None = None  # all ranks', for the stamp on dX
    # Gradient in forward has these: the gradients for a `grad_output` of 1.
    grad_hidden: Tensor | None = None  # [local tokens, H]
    # These bytes hold the accumulator's sums. A compiler's copy of 16-bit floats could alter them.
    grad_weight: Tensor | None = None
    buffer_sums: Tensor | None = None  # dW's sums, which backward adds to a `weight_grad_buffer`
    wgrad_storage: Tensor | None = None  # from `allocate_side_storage`
    grad_bias: Tensor | None = None
    hidden_scales: Tensor | None = None  # [N]: multiplies each row of dX; 0 if it is ignored
    weight_scale: Tensor | None = None  # 0-d: dW's fp16 scale


class Grads(NamedTuple):
    hidden: Tensor | None  # [..., H]
    weight: Tensor | None  # [V, H]
    bias: Tensor | None  # [V], in acc_dtype


def forward_and_save(
    batch: Batch, head: Head, header: Header, objective: Objective
) -> tuple[Results, Saved]:
    """Run forward for save and recompute."""
    stats, divisor = objective.allocate_stats(), header.nan_if_invalid(objective.divisor())
    saved = allocate_saved(batch, head, stats, header.all_fields, divisor)
    for tokens in _forward_chunks(head, header, saved):
        exp_logits = _saved_rows(head, saved, tokens)
        tokens, stored = objective.forward_chunk(head, tokens, header, exp_logits, stats)
        if stored is not None and saved.maxima is not None:
            _save_maxima(stored, saved.maxima[:, tokens.rows])
        del stored
        if tokens.size:
            objective.after_forward(tokens, stats.chunk(tokens.rows), header.waits)
    _finish_forward(batch, header.num_valid, stats, saved)
    return objective.results(stats, divisor), saved


def backward_and_recompute(
    batch: Batch,
    head: Head,
    objective: Objective,
    saved: Saved,
    grad_outputs: Results,
    buffer: Tensor | None,
) -> Grads:
    """Run backward for save and recompute."""
    assert saved.row_stats is not None and saved.num_rows is not None
    config = batch.config
    if config.compiled:
        num_rows, divisor = _rows_of_compiled_forward(batch, saved.num_rows, saved.divisor)
    else:
        num_rows, divisor = int(saved.num_rows), saved.divisor
    has_gaps = head.is_sequence and not head.windows.is_whole  # Each chunk is compacted by itself.
    used = batch.tokens if has_gaps else batch.tokens.chunk(0, num_rows)
    stats = SoftmaxStats(saved.row_stats, saved.extra_stats).chunk(used.rows)
    coefs, row_scale = objective.dlogits(used, stats, grad_outputs, divisor, head)
    chunks, gathers = _backward_chunks(head, saved, num_rows)
    if gathers and saved.headers is not None:
        # If the ranks are in different calls, they will mix up their hidden states. This adds NaN.
        group, number = collectives.require(config.group), call_number(saved.headers)
        row_scale = row_scale + stamped_all_reduce(
            batch.empty().zero_(), number, None, group, config.host_sync
        )

    dx, grad_weight = None, None
    dw: WgradAccumulator | None = None
    if config.hidden_requires_grad:
        stamped = None if saved.headers is None else batch.flat_grad_output(used, grad_outputs)
        dx = DgradReducer(head, saved.headers, stamped, saved.grad_hidden)
    scale = wgrad_scale(head, used, row_scale) if head.fp16_shift else None
    if buffer is not None:
        dw = accumulators.BufferAccumulator(head, buffer, scale)
    elif config.weight_requires_grad:
        grad_weight = batch.empty(*head.weight.shape, dtype=head.weight.dtype)
        dw = accumulators.DenseAccumulator(head, grad_weight, scale)
    dbias = batch.empty(head.weight.shape[0]).zero_() if config.bias_requires_grad else None

    for tokens in chunks:
        dlogits = _saved_rows(head, saved, tokens)
        own = coefs if tokens.size == used.size else coefs.chunk(tokens.rows)
        if saved.exp_logits is not None and saved.maxima is not None and head.saved_cols.stop:
            table = saved.maxima[:, tokens.rows]
            estimate = table[0] if head.uses_max_estimate else None
            stored = StoredLogits(head.fp16_shift, max_estimate=estimate, tile_maxima=table[1:])
            _fix_dlogits(head, tokens, dlogits, own, stored)
        recompute = None
        if head.recomputes:
            own_stats = stats.chunk(tokens.rows)
            recompute = partial(objective.recompute_dlogits, head, tokens, own_stats, own)
        sinks = GradSinks(dx, dw, dbias)
        backward_chunk(head, tokens, dlogits, cut(row_scale, tokens.rows), sinks, recompute)
        if dx is not None:
            dx.wait_and_store()

    if dw is not None:
        if not num_rows:
            dw.clear()
        dw.finish()
    grad_hidden = None if dx is None else dx.finish(num_rows)
    return Grads(grad_hidden if saved.grad_hidden is None else None, grad_weight, dbias)


def forward_with_grads(
    batch: Batch, head: Head, header: Header, objective: Objective
) -> tuple[Results, Saved]:
    """Run forward for gradient in forward, which does all the work."""
    stats, divisor = objective.allocate_stats(), header.nan_if_invalid(objective.divisor())
    saved = allocate_saved(batch, head, stats, header.all_fields, divisor)
    all_tokens, one = batch.tokens, batch.empty().fill_(1)
    chunks = _forward_chunks(head, header, saved)
    unit_grad = Results(logprob=one) if batch.config.reduction == STATS else Results(loss=one)

    dx = None
    if saved.hidden_scales is not None:
        saved.hidden_scales[all_tokens.positions] = (all_tokens.labels >= 0).to(batch.acc_dtype)
        scales = saved.hidden_scales if head.hidden.dtype == torch.float16 else None
        dx = DgradReducer(head, header.all_fields, None, saved.grad_hidden, scales)
    # A float16 dW has one scale for all chunks. It comes from a bound, or else grows as they come.
    bound = None if saved.weight_scale is None else objective.row_scale_bound(divisor)
    if saved.weight_scale is not None and bound is not None:
        scale = wgrad_scale(head, all_tokens, bound / 2**head.fp16_shift)
        saved.weight_scale.fill_(1 if scale is None else scale)
    elif saved.weight_scale is not None:
        saved.weight_scale.zero_()
    dw = _accumulator_in(head, saved)
    sinks = GradSinks(dx, dw, None if saved.grad_bias is None else saved.grad_bias.zero_())

    # In sequence mode a chunk has at least one token from each rank.
    exp_logits = head.new_matrix(max(head.plan.chunk_size, batch.num_ranks), batch.local_vocab)
    for tokens in chunks:
        tokens, stored = objective.forward_chunk(head, tokens, header, exp_logits, stats)
        if not tokens.size:
            break
        dlogits = cut(exp_logits, slice(0, tokens.size))
        objective.after_forward(tokens, own := stats.chunk(tokens.rows), header.waits)
        coefs, row_scale = objective.dlogits(tokens, own, unit_grad, divisor, head)
        if stored is not None:
            _fix_dlogits(head, tokens, dlogits, coefs, stored)
        del stored
        if bound is None and isinstance(dw, accumulators.DenseAccumulator) and head.fp16_shift:
            dw.raise_scale(wgrad_scale(head, tokens, row_scale))
        backward_chunk(head, tokens, dlogits, row_scale, sinks)
        if dx is not None:
            dx.wait_and_store()

    if dx is not None:
        dx.finish(header.num_valid)
    if dw is not None and not header.num_valid:
        dw.clear()
    _finish_forward(batch, header.num_valid, stats, saved)
    return objective.results(stats, divisor), saved


def backward_by_scaling(
    batch: Batch, head: Head, saved: Saved, grad_outputs: Results, buffer: Tensor | None
) -> Grads:
    """Run gradient-in-forward's backward, which scales the saved gradients in place."""
    grad = grad_outputs.logprob if grad_outputs.loss is None else grad_outputs.loss
    grad = batch.empty().zero_() if grad is None else grad
    if saved.grad_hidden is not None and saved.hidden_scales is not None and head.local_tokens:
        scales = torch.where(saved.hidden_scales == 0, 0, saved.hidden_scales * grad.flatten())
        batch.backend.scale_rows(saved.grad_hidden, scales[head.local_positions], saved.grad_hidden)
    if (dw := _accumulator_in(head, saved)) is not None:
        if buffer is not None:
            dw.add_to(buffer, grad)
        elif saved.grad_weight is not None:
            dw.finish(grad)
    if saved.grad_bias is None or not batch.config.bias_requires_grad:
        return Grads(None, None, None)
    grad_bias = saved.grad_bias * grad
    grad_bias[batch.local_vocab :].zero_()  # The padding gets 0 even if `grad` is not finite.
    return Grads(None, None, grad_bias)


def backward_of_frozen_stats(
    batch: Batch, head: Head, objective: Objective, saved: Saved, grad_outputs: Results
) -> Grads:
    """Scale the dX that forward computed for `logprob`, or recompute it for other gradients."""
    recomputes = not (
        grad_outputs.lse is grad_outputs.entropy is grad_outputs.candidate_logprobs is None
    )
    if batch.group is not None and saved.headers is not None:
        # Only a recomputation sums dX. The ranks first compare stamps, so that none sums it alone.
        stamped = batch.flat_grad_output(batch.tokens, grad_outputs)
        number, host_sync = call_number(saved.headers), batch.config.host_sync
        vote = batch.empty().fill_(recomputes)
        agree = stamped_all_reduce(vote, number, stamped, batch.group, host_sync)
        agree = agree == recomputes * batch.num_ranks
        if not recomputes or (may_wait(agree.device, host_sync) and not agree):
            grad = 0 if grad_outputs.logprob is None else grad_outputs.logprob
            recomputes, grad_outputs = False, Results(logprob=torch.where(agree, grad, torch.nan))
    if not recomputes:
        return backward_by_scaling(batch, head, saved, grad_outputs, None)
    operands = Operands(head.hidden, head.weight, head.bias)
    head = Head(batch, operands, head.plan.as_recomputed())
    return backward_and_recompute(batch, head, objective, saved, grad_outputs, None)


def allocate_saved(
    batch: Batch, head: Head, stats: SoftmaxStats, headers: Tensor, divisor: Tensor
) -> Saved:
    """Return the `Saved` of the plan's schedule, unfilled. The operator's fake uses it too."""
    config, tokens, n = batch.config, batch.tokens, batch.num_tokens
    fields: dict[str, Tensor | None] = {}
    if head.plan.grad_in_forward:
        rows, row_bytes = head.weight.shape[0], head.hidden_size * head.weight.itemsize
        if config.hidden_requires_grad:
            dx_shape = head.local_tokens, head.hidden_size
            fields["grad_hidden"] = batch.empty(*dx_shape, dtype=head.hidden.dtype)
            fields["hidden_scales"] = batch.empty(n)
        if config.has_grad_buffer:
            sum_bytes = head.hidden_size * _dtype_of_buffer_sums(head).itemsize
            fields["buffer_sums"] = batch.empty(batch.local_vocab, sum_bytes, dtype=torch.uint8)
        elif config.weight_requires_grad:
            fields["grad_weight"] = batch.empty(rows, row_bytes, dtype=torch.uint8)
        if config.weight_requires_grad and head.fp16_shift:
            fields["weight_scale"] = batch.empty()
        if config.bias_requires_grad:
            fields["grad_bias"] = batch.empty(rows)
        fields["wgrad_storage"] = accumulators.allocate_side_storage(head)

    if not head.plan.grad_in_forward or config.reduction == STATS:
        saves = not head.plan.grad_in_forward
        width = round_up(head.saved_cols.stop * saves, ROW_ALIGNMENT)
        # The plan decides this, and not this rank's classes. A retained graph repeats the forward
        # if it has overwritten `exp_logits`, and all ranks must do that together.
        if saves and batch.epilogue.extra and head.plan.saved_cols > 0:
            fields["exp_logits"] = batch.empty(n, width, dtype=head.dtype)
            fields["maxima"] = batch.empty(1 + ceil_div(head.saved_cols.stop, MIN_BLOCK_N), n)
        else:
            fields["dlogits"] = batch.empty(n, width, dtype=head.dtype)
        fields["row_stats"], fields["extra_stats"] = stats.row_stats, stats.extra
        if head.plan.saves_hidden:
            for name, each in _heads_by_field(head).items():
                fields[name] = batch.empty(batch.num_ranks, *each.hidden.shape, dtype=each.dtype)
        count_device = divisor.device if config.compiled else "cpu"
        fields["num_rows"] = torch.empty((), dtype=torch.int64, device=count_device)
        if head.is_sequence or (config.hidden_requires_grad and config.hidden_mode != "partial"):
            fields["headers"] = headers
    return Saved(tokens.positions, tokens.labels, tokens.num_valid, divisor, **fields)


def _heads_by_field(head: Head) -> dict[str, Head]:
    """Return the call's heads, each by the field of `Saved` for its gathered hidden states."""
    if head.batch.targets.teacher_weight is None:
        return {"gathered_hidden": head}
    return {"gathered_hidden": head, "gathered_teacher": head.teacher}


def _forward_chunks(head: Head, header: Header, saved: Saved) -> Iterator[Tokens]:
    """Return the chunks that may hold a valid token. Sequence mode gathers each as it comes."""
    tokens, size = head.batch.tokens, head.plan.chunk_size
    if not head.is_sequence:  # The wait, in the first chunk, may lower `num_valid`.
        starts = takewhile(lambda start: start < header.num_valid, range(0, tokens.size, size))
        return (tokens.chunk(start, min(start + size, header.num_valid)) for start in starts)
    sources = []
    for name, each in _heads_by_field(head).items():
        each.gathered.saved = getattr(saved, name)
        sources.append(each.gathered)
    header.wait()  # The ranks must agree before any collective whose size could differ.
    return all_gather_each(head.windows.chunks(tokens, header.num_valid, in_forward=True), sources)


def _backward_chunks(head: Head, saved: Saved, num_valid: int) -> tuple[Iterable[Tokens], bool]:
    """Return the chunks that forward worked on, and whether their hidden states are gathered again.

    All ranks decide that alike, though one with a narrow shard may have nothing to recompute.
    """
    tokens, config, plan = head.batch.tokens, head.batch.config, head.plan
    if not head.is_sequence:
        return [tokens.chunk(x.start, x.stop) for x in spans(0, num_valid, plan.chunk_size)], False
    chunks, heads = head.windows.chunks(tokens, num_valid, in_forward=False), _heads_by_field(head)
    if plan.saves_hidden:
        for name, each in heads.items():
            each.gathered.use_saved(getattr(saved, name))
    elif plan.saved_cols < widest_shard(config):
        return all_gather_each(chunks, [each.gathered for each in heads.values()]), bool(chunks)
    elif config.weight_requires_grad or (config.entropy and config.returns_stats):
        # Only wgrad or `_fix_dlogits` reads them.
        return all_gather_each(chunks, [head.gathered]), bool(chunks)
    return chunks, False


def _finish_forward(batch: Batch, num_rows: int, stats: SoftmaxStats, saved: Saved) -> None:
    """Note how many rows forward has worked on, and give the ignored ones a loss of 0."""
    if saved.num_rows is not None:
        saved.num_rows.fill_(num_rows)
        if batch.config.compiled:
            _known_counts[saved.num_rows] = num_rows
    if num_rows < batch.num_tokens:
        stats.row_stats.masked_fill_(batch.tokens.labels[:, None] < 0, 0)


def _saved_rows(head: Head, saved: Saved, tokens: Tokens) -> Tensor:
    """Return a chunk of the saved matrix, without its rows' padding."""
    matrix = cut(saved.dlogits if saved.exp_logits is None else saved.exp_logits, tokens.rows)
    assert matrix is not None
    width = head.saved_cols.stop
    return matrix if matrix.shape[1] == width else matrix.narrow(1, 0, width)


def _fix_dlogits(
    head: Head, tokens: Tokens, exp_logits: Tensor, coefs: DlogitsCoefs, stored: StoredLogits
) -> None:
    """Write the target's gradient into `exp_logits`, and rescale the rows that need it."""
    block = head.block(head.saved_cols, cast=False)
    head.batch.backend.fix_dlogits(exp_logits, block, tokens, coefs, stored)
    if coefs.needs_logits is not None:
        # The entropy's gradient may need the logits again. If it does not, the GEMM gets 0 rows.
        head.batch.backend.gather_rows(x := head.row_gather(tokens))
        tokens = tokens._replace(num_valid=tokens.num_valid[:1] * coefs.needs_logits)
        head.batch.backend.recompute_dlogits(
            x.out, head.block(head.saved_cols), tokens, coefs, exp_logits
        )
        head.batch.backend.fix_dlogits(exp_logits, block, tokens, coefs)


def _save_maxima(stored: StoredLogits, table: Tensor) -> None:
    if stored.tile_maxima is not None:
        table[1 : 1 + len(stored.tile_maxima)] = stored.tile_maxima[:, : table.shape[1]]
    if stored.max_estimate is not None:
        table[0] = stored.max_estimate


def _rows_of_compiled_forward(batch: Batch, count: Tensor, divisor: Tensor) -> tuple[int, Tensor]:
    """Return how many rows backward works on, and its divisor.

    A compiler may put forward in a CUDA graph, whose replay cannot write to the host. So a compiled
    call saves the count on the device. Backward finds that very tensor in `_known_counts`, unless
    the compiler has copied it. Only then does it wait to read the count.
    """
    if not may_wait(count.device, batch.config.host_sync):
        # A forward that did wait has left some rows unwritten, which must not pass for gradients.
        return batch.num_tokens, torch.where(count == batch.num_tokens, divisor, torch.nan)
    known = _known_counts.get(count)
    return int(count) if known is None else known, divisor


def _accumulator_in(head: Head, saved: Saved) -> WgradAccumulator | None:
    """Return the accumulator over the tensors that gradient in forward saves."""
    side_storage, scale = saved.wgrad_storage, saved.weight_scale
    if saved.buffer_sums is not None:
        out = saved.buffer_sums.view(_dtype_of_buffer_sums(head))
    elif saved.grad_weight is not None:
        out = saved.grad_weight.view(head.weight.dtype)
    else:
        return None
    if head.plan.block_scaled and side_storage is not None:
        return accumulators.BlockScaledAccumulator(head, out, side_storage)
    return accumulators.DenseAccumulator(head, out, scale, side_storage)


def _dtype_of_buffer_sums(head: Head) -> torch.dtype:
    return torch.float16 if head.plan.block_scaled else head.batch.acc_dtype
