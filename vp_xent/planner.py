"""The planner: shapes and a memory budget go in, and a schedule with its block sizes comes out.

It sees no tensor, no free memory and nothing that is one rank's own. So all ranks make the same
plan, and run the same sequence of collectives.
"""

from bisect import bisect_left
from collections.abc import Callable
from functools import lru_cache
from itertools import groupby, pairwise
from typing import NamedTuple

import torch

from vp_xent.config import (
    MAX_TOKENS,
    ROW_ALIGNMENT,
    SCALE_BLOCK,
    STATS,
    SWEEP_COPIES,
    TOKEN_LOSS,
    LossConfig,
    Shapes,
    acc_dtype_of,
    ceil_div,
    round_up,
)

MIB, GIB = 2**20, 2**30

_TOKEN_STEP, _COLUMN_STEP = 128, 512  # Chunks and blocks are whole tiles of every backend.
MIN_BLOCK_N = 128  # The narrowest tile decides how many offsets and sums a block leaves.
_BYTES_PER_TOKEN = 192  # for labels, positions, scales, losses, and the temporaries that make them
# These bound what an option takes for each token or class, in values of acc_dtype.
_PER_WEIGHT, _PER_EXTRA_STATS, _PER_CANDIDATE, _PER_TOP_K, _PER_CLASS = 16, 56, 28, 16, 10
_AMPLE = 8192  # From this many tokens or classes on, a larger block is not worth its memory.
_AMPLE_BYTES = GIB  # The same holds for a chunk of dlogits, where there is no dW to add to.
# A wave of dgrad computes this many elements of dX: a tile of 128 x 256 on each of about 128 SMs.
_WAVE_ELEMENTS = 128 * 128 * 256
_SMALL_BUDGET, _SMALL_BUDGETS_COST = GIB, 1.02  # See `make_plan`.
_STRIP_SIZES = 8192, 4096, 2048, 1024, 512, 384, 256, 128, 64, 32, 16, 8
# Each chunk rounds the block-scaled sums to 11 bits. Sixteen such errors add up to a third of
# one rounding to bfloat16.
MAX_BLOCK_SCALED_CHUNKS = 16


class Problem(NamedTuple):
    """Describes a call in sizes alone, with no option by name."""

    tokens: int
    local_tokens: int  # those whose dX this rank returns
    hidden_size: int
    classes: int  # the real rows of the widest shard
    ranks: int
    operand_bytes: int  # for each element of the GEMMs' operands
    hidden_bytes: int  # for each element as passed in, which is more under autocast
    weight_bytes: int
    casts_weight: bool
    needs_dx: bool
    needs_dw: bool
    needs_dbias: bool
    has_grad_buffer: bool
    can_save: bool  # Backward can use the `exp_logits` that forward would save.
    can_grad_in_forward: bool  # `grad_output` can be applied after the GEMMs.
    can_block_scale: bool  # dW may be summed in the block-scaled accumulator.
    fixes_in_backward: bool  # Backward turns the saved `exp_logits` into `dlogits`, in place.
    copies_saved: bool  # Backward gets copies of what it overwrites, as under torch.compile.
    values_per_tile: int  # that the epilogue writes for each token
    values_sent: int  # that each rank all-gathers for each token
    option_bytes: int  # that the options take, whatever the plan
    stores_logits: bool = False  # Forward stores a block's logits, to search them for the top k.
    # These describe a distillation, which holds two heads' logits for a strip of tokens at a time.
    teacher_hidden_size: int = 0
    strip_bytes: int = 0  # for each token of a strip
    # In sequence mode, each token of a chunk takes so much to all-gather, and to reduce-scatter.
    gathered_bytes: int = 0
    scattered_bytes: int = 0

    @property
    def needs_grad(self) -> bool:
        return self.needs_dx or self.needs_dw or self.needs_dbias


class Plan(NamedTuple):
    grad_in_forward: bool  # the schedule; otherwise it is save and recompute
    chunk_size: int  # the tokens that are handled at a time
    saved_cols: int  # the first classes, whose `exp_logits` forward stores
    block_cols: int  # the further classes that are recomputed at a time
    scratch: int  # the bytes that one of the backend's methods may take for temporaries
    block_scaled: bool = False  # dW is summed in the block-scaled accumulator.
    top_k_bytes: int = MIB  # the bytes for the search for a top k. Its logits get twice as many.
    strip_size: int = _TOKEN_STEP  # the tokens whose logits a distillation holds at a time
    forward_cols: int = 0  # Forward stores no block, so it may take more than `block_cols` at once.
    saves_hidden: bool = False  # Sequence mode gathers only once, and saves that for backward.

    def top_k_cols(self, acc_bytes: int) -> int:
        """Return the classes whose logits are stored at a time."""
        fitting = 2 * self.top_k_bytes // (self.chunk_size * acc_bytes)
        return max(fitting // _COLUMN_STEP, 1) * _COLUMN_STEP

    def as_recomputed(self) -> "Plan":
        """Return the plan for a backward that cannot use the gradients that forward computed."""
        return self._replace(grad_in_forward=False, saved_cols=0)


def widest_shard(config: LossConfig) -> int:
    """Return the most real classes that any rank holds."""
    return max(min(stop, config.vocab_size) - start for start, stop in pairwise(config.bounds))


@lru_cache(maxsize=1024)
def problem_of(config: LossConfig, shapes: Shapes, tokens: int) -> Problem:
    """Describe a fused call, as it would be on that many `tokens`."""
    assert shapes.hidden and shapes.hidden_dtype and shapes.weight_dtype
    hidden_size, ranks, dtype = shapes.hidden[-1], len(config.bounds) - 1, config.dtype
    classes, acc_bytes = widest_shard(config), acc_dtype_of(dtype).itemsize

    per_token = _PER_WEIGHT * any(
        x in shapes.given for x in ("temperatures", "token_weight", "class_weight")
    )
    per_token += _PER_EXTRA_STATS * config.has_extra_stats + _PER_TOP_K * config.top_k
    per_token += _PER_CANDIDATE * shapes.num_candidates
    per_class = 3 * classes * (shapes.bias_dtype is not None)
    per_class += _PER_CLASS * config.vocab_size * ("class_weight" in shapes.given)
    option_bytes, local_tokens = acc_bytes * (tokens * per_token + per_class), tokens
    # Sequence mode holds a chunk of all ranks, this rank's part, and one more copy under gloo.
    copies = 0.0
    if config.hidden_mode == "sequence":
        local_tokens, copies = tokens // ranks, 1 + 1 / ranks + shapes.on_cpu
    gathered_row = hidden_size * dtype.itemsize

    strip_bytes = 0
    if teacher_hidden_size := shapes.teacher_hidden_size:
        teacher_row = round_up(teacher_hidden_size, ROW_ALIGNMENT) * config.teacher_dtype.itemsize
        padded = round_up(classes, _COLUMN_STEP)
        values = 2 * padded + 6 * padded // MIN_BLOCK_N  # both logits, and all tiles' sums
        strip_bytes = teacher_row + hidden_size * dtype.itemsize
        strip_bytes += acc_bytes * (values + 8 * ranks + 16)
        option_bytes += acc_bytes * (tokens * _PER_EXTRA_STATS + (SWEEP_COPIES + 3) * classes)
        option_bytes += (
            teacher_row * classes * (shapes.teacher_weight_dtype != config.teacher_dtype)
        )
        gathered_row += teacher_row

    # Smoothing gives weight to classes near the lower cap, where 16 bits do not tell tanh's slope.
    loses_slope = config.label_smoothing > 0 and config.softcap is not None and dtype.itemsize == 2
    sums_over_tokens = config.weight_requires_grad or config.bias_requires_grad
    if config.reduction == STATS:  # Candidates are nearly always asked for to be differentiated.
        can_grad_in_forward = not (sums_over_tokens or shapes.num_candidates)
    elif config.reduction == TOKEN_LOSS:  # A float16 dW needs a bound on all tokens' gradients.
        can_grad_in_forward = not (config.weight_requires_grad and dtype == torch.float16)
    else:
        can_grad_in_forward = config.reduction != "none" or not sums_over_tokens
    # Block-scaled sums are finer than a bfloat16 gradient, but not than a float16 one. Under signed
    # token weights, the chunks could cancel and leave only their roundings. Their kernel needs
    # Hopper's TMA, and its rows must be 16-byte aligned.
    suits_block_scales = shapes.weight_dtype == dtype == torch.bfloat16 and hidden_size % 8 == 0
    is_signed = "token_weight" in shapes.given or config.reduction == TOKEN_LOSS
    suits_block_scales &= config.backend != "triton" and config.weight_requires_grad
    sums = config.entropy, config.mean_logit or config.label_smoothing > 0, config.log_sum_sq_prob
    return Problem(
        tokens=tokens,
        local_tokens=local_tokens,
        hidden_size=hidden_size,
        classes=classes,
        ranks=ranks,
        operand_bytes=dtype.itemsize,
        hidden_bytes=shapes.hidden_dtype.itemsize,
        weight_bytes=shapes.weight_dtype.itemsize,
        casts_weight=shapes.weight_dtype != dtype,
        needs_dx=config.hidden_requires_grad,
        needs_dw=config.weight_requires_grad,
        needs_dbias=config.bias_requires_grad,
        has_grad_buffer=config.has_grad_buffer,
        can_save=not loses_slope,
        can_grad_in_forward=can_grad_in_forward,
        can_block_scale=suits_block_scales and not is_signed,
        fixes_in_backward=config.has_extra_stats,
        copies_saved=config.compiled,
        values_per_tile=2 + sum(sums) + (config.is_top1 or config.top_k > 0) + (config.top_k > 0),
        values_sent=(7 + shapes.num_candidates if config.has_extra_stats else 3) + 2 * config.top_k,
        option_bytes=option_bytes,
        stores_logits=config.top_k > 0,
        teacher_hidden_size=teacher_hidden_size,
        strip_bytes=strip_bytes,
        gathered_bytes=int(copies * gathered_row),
        scattered_bytes=int(copies * hidden_size * acc_bytes * config.hidden_requires_grad),
    )


def default_budget(problem: Problem) -> int:
    shard_bytes = problem.classes * problem.hidden_size * problem.weight_bytes
    return max(5 * GIB // 2, 3 * shard_bytes // 2, 2 * problem.option_bytes)


@lru_cache(maxsize=1024)
def make_plan(problem: Problem, budget: int | None) -> Plan:
    """Return the fastest plan within `budget`, or else within the least memory plus an eighth.

    Without that eighth, a large accumulator would be paired with blocks so small that they save
    next to nothing and cost a hundredfold in time. Without a `budget`, a gradient-in-forward step
    keeps to 1 GiB wherever that is estimated to cost under 2% of its time.
    """
    if budget is not None:
        return _plan_within(problem, budget)
    plan = _plan_within(problem, default_budget(problem))
    if not plan.grad_in_forward or problem.teacher_hidden_size or problem.stores_logits:
        return plan
    small = _plan_within(problem, _SMALL_BUDGET)
    return small if cost(problem, small) <= _SMALL_BUDGETS_COST * cost(problem, plan) else plan


def _plan_within(problem: Problem, budget: int) -> Plan:
    if problem.teacher_hidden_size:
        plan = _best_distillation(problem, budget)
    else:
        plan = _best_plan(problem, budget, _TOKEN_STEP)
    is_whole = not plan.grad_in_forward and plan.chunk_size >= problem.tokens
    return plan._replace(saves_hidden=is_whole and problem.gathered_bytes > 0)


def _best_distillation(problem: Problem, budget: int) -> Plan:
    """Return the best of the plans for each size of strip."""
    sizes = [x for x in _STRIP_SIZES if x <= _AMPLE // 4 or x * problem.strip_bytes <= _AMPLE_BYTES]
    plans = [_best_plan(problem, budget, size) for size in sizes]
    least = min(memory(problem, plan) for plan in plans)
    limit = budget if least <= budget else least + least // 8

    def order(plan: Plan) -> tuple[bool, bool, float]:
        # Prefer a plan that recomputes nothing, unless its strips are too short for a fast GEMM.
        saves_all = plan.saved_cols == problem.classes and plan.strip_size > _TOKEN_STEP
        return memory(problem, plan) > limit, not saves_all, cost(problem, plan)

    return min(plans, key=order)


def _best_plan(problem: Problem, budget: int, strip_size: int) -> Plan:
    """Do the work of `make_plan` for one `strip_size`, which only a distillation reads."""
    tokens, classes = max(problem.tokens, 1), problem.classes
    scratch = min(max(budget // 32, MIB), 64 * MIB)
    # A top k gets a share of the budget: two thirds of it for logits, and one third for the search.
    share = min(budget // (15 if problem.needs_grad else 5), _AMPLE_BYTES // 2)
    save_all = Plan(
        grad_in_forward=False,
        chunk_size=tokens,
        saved_cols=classes,
        block_cols=_COLUMN_STEP,
        scratch=scratch,
        top_k_bytes=max(share, MIB) if problem.stores_logits else MIB,
        strip_size=strip_size,
    )
    if problem.needs_grad and problem.can_save and memory(problem, save_all) <= budget:
        return save_all

    save_none = save_all._replace(saved_cols=0)
    smallest = save_none._replace(chunk_size=min(tokens, _TOKEN_STEP))
    in_forward = problem.can_save and problem.can_grad_in_forward
    block_scales = in_forward and problem.can_block_scale
    least_chunk = max(ceil_div(tokens, MAX_BLOCK_SCALED_CHUNKS), _TOKEN_STEP)
    least_chunk = 1 << (least_chunk - 1).bit_length()  # rounded up to a power of two

    def grad_in_forward(size: int, block_scaled: bool = False) -> Plan:
        block_cols = round_up(min(ceil_div(classes, 2), _AMPLE), _COLUMN_STEP)
        return save_all._replace(
            grad_in_forward=True,
            chunk_size=_chunk_size(problem, size),
            block_cols=block_cols,  # Only `as_recomputed` needs these.
            block_scaled=block_scaled,
        )

    frugal = [save_none, smallest] + [grad_in_forward(least_chunk, True)] * block_scales
    least = min(memory(problem, plan) for plan in frugal)
    limit = budget if least <= budget else least + least // 8

    def fits(plan: Plan) -> bool:
        return memory(problem, plan) <= limit

    def largest(plan_of_size: Callable[[int], Plan], step: int, most: int) -> Plan:
        """Return the plan of the largest size that fits, or else of the smallest."""
        sizes = range(step, round_up(max(most, 1), step) + 1, step)
        too_large = bisect_left(sizes, True, key=lambda size: not fits(plan_of_size(size)))
        return plan_of_size(sizes[max(too_large - 1, 0)])

    def widen_blocks(plan: Plan, most: int) -> Plan:
        return largest(
            lambda size: plan._replace(block_cols=size), _COLUMN_STEP, min(most, classes)
        )

    def save_more(plan: Plan) -> Plan:
        more = largest(
            lambda size: plan._replace(saved_cols=min(size, classes)), _COLUMN_STEP, classes
        )
        return more if fits(more) else plan

    def square_blocks(side: int) -> Plan:
        block_cols = round_up(min(side, classes), _COLUMN_STEP)
        return smallest._replace(chunk_size=_chunk_size(problem, side), block_cols=block_cols)

    only_searches = problem.stores_logits and not problem.needs_grad  # Wide blocks suit a search.
    chunked = largest(square_blocks, _TOKEN_STEP, _AMPLE // 4 if only_searches else _AMPLE)
    if not problem.needs_grad:
        return widen_blocks(chunked, classes)
    # A single chunk can do with the least `block_cols`, since most of its blocks borrow from dW.
    narrow = largest(lambda size: save_none._replace(forward_cols=size), _COLUMN_STEP, _AMPLE)
    plans = [narrow, widen_blocks(narrow, _AMPLE), widen_blocks(chunked, _AMPLE)]
    if problem.can_save:
        plans = [save_all, *map(save_more, plans)]
    if in_forward:
        ample = tokens if problem.needs_dw else _AMPLE_BYTES // (classes * problem.operand_bytes)
        plans.append(largest(grad_in_forward, _TOKEN_STEP, ample))
    if block_scales:
        plans.append(
            largest(lambda size: grad_in_forward(max(size, least_chunk), True), _TOKEN_STEP, tokens)
        )
    return min(plans, key=lambda plan: (not fits(plan), cost(problem, plan)))


def recomputed_blocks(plan: Plan, classes: int, dw_rows_per_class: float | None) -> list[slice]:
    """Return the blocks of classes that backward recomputes, from the last to the first.

    Given how many of dW's rows would hold one class's `dlogits`, a block is as wide as the
    unwritten rows before it can hold, or else `block_cols`.
    """
    blocks, stop = [], classes
    while stop > plan.saved_cols:
        width = plan.block_cols
        if dw_rows_per_class is not None:
            borrowed = int(stop / (1 + dw_rows_per_class)) // _COLUMN_STEP * _COLUMN_STEP
            width = max(width, min(borrowed, _AMPLE))
        blocks.append(slice(max(round_up(stop - width, _COLUMN_STEP), plan.saved_cols), stop))
        stop = blocks[-1].start
    return blocks


def plan_for_many_lengths(config: LossConfig, shapes: Shapes, tokens: int) -> Plan:
    """Return the plan of the next power of two, so that one compiled graph serves many lengths.

    `tokens` may be symbolic, and each comparison with it narrows what the graph serves. So it is
    compared only with the lengths at which the saved tensors change. Only the fields that fix
    those tensors' shapes are then valid.
    """
    assert shapes.hidden is not None
    static = shapes._replace(target=(), hidden=(int(shapes.hidden[-1]),))

    def plan_for(length: int) -> Plan:
        return make_plan(problem_of(config, static, length), config.memory_budget)

    def saved_layout(length: int) -> tuple[object, ...]:
        plan = plan_for(length)
        return plan.grad_in_forward, plan.saved_cols, plan.block_scaled, plan.saves_hidden

    lengths = [1 << k for k in range(_TOKEN_STEP.bit_length() - 1, MAX_TOKENS.bit_length())]
    if isinstance(tokens, int):
        plan = plan_for(lengths[bisect_left(lengths, tokens)])
        return plan._replace(chunk_size=min(plan.chunk_size, max(tokens, 1)))
    longest = (max(alike) for _, alike in groupby(lengths, saved_layout))
    return plan_for(next(length for length in longest if tokens <= length))


def _chunk_size(problem: Problem, most: int) -> int:
    """Return all tokens, or else a good size up to `most`.

    A chunk's dgrad has few tiles, so it matters that they fill the last wave of SMs. A power of two
    does, and so do whole waves. Those are taken only where they make fewer chunks.
    """
    tokens, power = max(problem.tokens, 1), 1 << most.bit_length() - 1
    if tokens <= most:
        return tokens
    wave_tokens = _WAVE_ELEMENTS // round_up(problem.hidden_size, 256)
    wave_tokens = max(wave_tokens // _TOKEN_STEP, 1) * _TOKEN_STEP
    num_chunks = ceil_div(tokens, max(most // wave_tokens * wave_tokens, power))
    if num_chunks == ceil_div(tokens, power):
        return power
    return round_up(ceil_div(tokens, num_chunks), wave_tokens)


def memory(problem: Problem, plan: Plan) -> int:
    """Return an upper bound on the bytes that a step allocates beyond the gradients it returns."""
    p, acc_bytes = problem, max(problem.operand_bytes, 4)
    is_chunked, unsaved_cols = plan.chunk_size < p.tokens, p.classes - plan.saved_cols
    block = min(plan.block_cols, unsaved_cols)
    forward_block = min(max(plan.forward_cols, block), unsaved_cols)

    def row_bytes(cols: int) -> int:
        return round_up(cols, ROW_ALIGNMENT) * p.operand_bytes

    # These are for each token of a chunk.
    x, saved_tiles = row_bytes(p.hidden_size), ceil_div(plan.saved_cols, MIN_BLOCK_N)
    tile_stats = p.values_per_tile * (saved_tiles + ceil_div(forward_block, MIN_BLOCK_N))
    forward = x + acc_bytes * (tile_stats + 3 * p.values_sent * p.ranks)
    search = 0
    if p.stores_logits:
        cols = min(plan.top_k_cols(acc_bytes), max(plan.saved_cols, forward_block))
        forward, search = forward + acc_bytes * round_up(cols, _COLUMN_STEP), plan.top_k_bytes
    strip = p.strip_bytes * min(plan.strip_size, plan.chunk_size)
    if p.teacher_hidden_size:
        forward = 8 * acc_bytes * (p.ranks + 1)
    dx = p.hidden_size * acc_bytes * p.needs_dx + p.scattered_bytes
    may_recompute = block > 0 or (p.fixes_in_backward and not p.needs_dw)
    operands = x * p.needs_dw + x * (may_recompute and p.needs_grad)

    # These are held throughout the step.
    saved_rows = plan.chunk_size if plan.grad_in_forward else p.tokens
    exp_logits = saved_rows * row_bytes(plan.saved_cols)
    if p.fixes_in_backward and not plan.grad_in_forward:
        exp_logits += exp_logits * p.copies_saved + p.tokens * (1 + saved_tiles) * acc_bytes
    cast_rows = p.classes if p.teacher_hidden_size else max(plan.saved_cols, forward_block)
    cast_weight = cast_rows * p.hidden_size * p.operand_bytes * p.casts_weight
    grad_hidden = p.local_tokens * p.hidden_size * p.hidden_bytes * p.needs_dx
    returns_dw = p.needs_dw and not p.has_grad_buffer
    grad_weight = p.classes * p.hidden_size * p.weight_bytes * returns_dw
    side_storage = 0  # as in `accumulators.allocate_side_storage`
    if plan.block_scaled:  # the scales, those times `grad_output`, and any sums for a buffer
        side_storage = 2 * p.classes * ceil_div(p.hidden_size, SCALE_BLOCK) * acc_bytes
        side_storage += 2 * p.classes * p.hidden_size * p.has_grad_buffer
    elif p.has_grad_buffer:
        side_storage = p.classes * p.hidden_size * acc_bytes * plan.grad_in_forward
    elif p.needs_dw and p.weight_bytes < acc_bytes and (is_chunked or plan.grad_in_forward):
        side_storage = min(p.classes, p.classes // 2 + _TOKEN_STEP) * p.hidden_size * acc_bytes

    backward = plan.chunk_size * operands
    if block and p.needs_grad:
        # A single chunk writes both gradients last. Until then, dW's rows can hold the block.
        recomputed = plan.chunk_size * row_bytes(block)
        lent = grad_weight // p.classes * plan.saved_cols * (not is_chunked)
        backward += recomputed * (recomputed > lent)
        backward = max(backward - grad_hidden * (not is_chunked), 0) + strip

    busiest = max(plan.chunk_size * forward + search + strip, plan.chunk_size * dx + backward)
    gathered = plan.chunk_size * p.gathered_bytes * (1 + is_chunked)  # The next is on its way.
    peak = exp_logits + cast_weight + gathered + busiest
    if plan.grad_in_forward:
        peak = max(peak, (grad_hidden + grad_weight) * p.copies_saved)
    return peak + side_storage + plan.scratch + p.tokens * _BYTES_PER_TOKEN + p.option_bytes


def gemms(problem: Problem, plan: Plan) -> float:
    """Return how many GEMMs of all tokens with all classes a step takes."""
    if not problem.needs_grad:
        return 1
    return 2 + problem.needs_dx + problem.needs_dw - plan.saved_cols / problem.classes


def cost(problem: Problem, plan: Plan) -> float:
    """Estimate the time of a step, in GEMMs of all tokens with all classes."""
    # A GEMM that adds into float32 pays for that traffic as if its K were longer by this much.
    traffic = 512 if problem.operand_bytes == 2 else 64
    is_chunked, recomputed = plan.chunk_size < problem.tokens, 1 - plan.saved_cols / problem.classes
    revisits_dw = traffic / (1 + plan.block_scaled) / plan.chunk_size if is_chunked else 0
    returns_dw = problem.needs_dw and not problem.has_grad_buffer
    borrows = returns_dw and not (is_chunked or problem.casts_weight)
    rows = problem.tokens / problem.hidden_size if borrows else None
    revisits_dx = traffic * len(recomputed_blocks(plan, problem.classes, rows)) / problem.classes
    total = gemms(problem, plan) + revisits_dw + revisits_dx
    if problem.teacher_hidden_size:  # Each strip reads both weights, and may not fill a tile.
        teacher = problem.teacher_hidden_size / problem.hidden_size
        reads = (0.75 * _TOKEN_STEP / min(plan.strip_size, plan.chunk_size)) ** 2
        total += recomputed * teacher * problem.needs_grad + (1 + teacher) * reads
    return total
