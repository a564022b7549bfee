"""The planner: shapes and a budget in, block sizes out.

It sees no tensor, no free memory and nothing that is one rank's own, so all ranks make the same
plan and run the same sequence of collectives.
"""

from bisect import bisect_left
from collections.abc import Callable
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple

from vp_xent.sizes import MAX_TOKENS, SCALE_BLOCK, ceil_div, pitch, round_up

MIB, GIB = 2**20, 2**30

_TOKEN_STEP = 128  # chunks and blocks are whole tiles of every backend
_COLUMN_STEP = 512
MIN_BLOCK_N = 128  # decides how many offsets and sums a block of columns leaves
_BYTES_PER_TOKEN = 192  # labels, positions, scales, losses and the temporaries that make them
_AMPLE = 8192  # tokens or columns from which a larger block gains less than its memory is worth
_AMPLE_BYTES = GIB  # the same for a chunk of E, where no accumulator is read again for each chunk
# Each chunk rounds packed sums to 11 bits. So many add up to a third of one rounding to bfloat16.
MAX_BLOCK_SCALED_CHUNKS = 16


class Problem(NamedTuple):
    tokens: int
    own_tokens: int  # of which this rank returns the hidden gradient
    hidden_size: int
    classes: int  # real rows of the widest shard
    ranks: int
    operand_bytes: int  # per element, of the products' operands and of E
    hidden_bytes: int  # per element, as passed in: wider than an operand under autocast
    weight_bytes: int
    casts_weight: bool
    hidden_requires_grad: bool
    weight_requires_grad: bool
    bias_requires_grad: bool
    buffered: bool  # dW is added to a buffer of the caller's
    can_store: bool  # backward can use what forward would store
    can_stream: bool  # the upstream gradient can be applied after the products
    can_pack: bool  # a streamed dW may be summed in 16 bits
    mends_late: bool  # a kept E is finished by backward, in place
    copies_saved: bool  # backward gets copies of what it overwrites, as under torch.compile
    tile_values: int  # that each tile of columns leaves for each token
    share_values: int  # that each rank sends for each token
    besides: int  # bytes that the options take, whatever the plan

    @property
    def trains(self) -> bool:
        return self.hidden_requires_grad or self.weight_requires_grad or self.bias_requires_grad


class Plan(NamedTuple):
    streamed: bool  # forward computes the gradients too, one chunk at a time
    chunk: int  # tokens handled at a time
    kept: int  # leading columns of E that forward stores
    block: int  # columns handled at a time beyond those
    scratch: int  # bytes that a block operation may take for temporaries
    packed: bool = False  # dW is summed in float16, in the gradient's own memory

    @property
    def layout(self) -> tuple[object, ...]:
        """All that the shapes of the saved tensors depend on."""
        return self.streamed, self.kept, self.packed


def default_budget(problem: Problem) -> int:
    shard = problem.classes * problem.hidden_size * problem.weight_bytes
    return max(5 * GIB // 2, 3 * shard // 2, 2 * problem.besides)


@lru_cache(maxsize=1024)
def make_plan(problem: Problem, budget: int | None) -> Plan:
    """The fastest plan within `budget`; failing that, one within an eighth of the least memory.

    Without that eighth, a large accumulator would be paired with blocks so small that they save
    next to nothing and cost a hundredfold in time.
    """
    if budget is None:
        budget = default_budget(problem)
    scratch = min(max(budget // 32, MIB), 64 * MIB)
    whole = Plan(False, max(problem.tokens, 1), problem.classes, _COLUMN_STEP, scratch)
    if problem.trains and problem.can_store and memory(problem, whole) <= budget:
        return whole

    narrow = whole._replace(kept=0)
    small = narrow._replace(chunk=min(whole.chunk, _TOKEN_STEP))
    packs = problem.can_store and problem.can_stream and problem.can_pack
    fewest = (
        1 << max(ceil_div(whole.chunk, MAX_BLOCK_SCALED_CHUNKS) - 1, _TOKEN_STEP - 1).bit_length()
    )
    packed = whole._replace(streamed=True, chunk=min(fewest, whole.chunk), packed=True)
    least = min(memory(problem, plan) for plan in [narrow, small] + [packed] * packs)
    limit = budget if least <= budget else least + least // 8

    def fits(plan: Plan) -> bool:
        return memory(problem, plan) <= limit

    def grow(sized: Callable[[int], Plan], step: int, most: int) -> Plan:
        """The largest `sized(size)` that fits, else the smallest."""
        sizes = range(step, round_up(max(most, 1), step) + 1, step)
        too_large = bisect_left(sizes, True, key=lambda size: not fits(sized(size)))
        return sized(sizes[max(too_large - 1, 0)])

    def widen(plan: Plan, most: int) -> Plan:
        return grow(lambda size: plan._replace(block=size), _COLUMN_STEP, min(most, whole.kept))

    def keep(plan: Plan) -> Plan:
        more = grow(
            lambda size: plan._replace(kept=min(size, whole.kept)), _COLUMN_STEP, whole.kept
        )
        return more if fits(more) else plan

    def square(side: int) -> Plan:
        block = round_up(min(side, whole.kept), _COLUMN_STEP)
        return small._replace(chunk=_chunk(whole.chunk, side), block=block)

    def stream(chunk: int) -> Plan:
        return whole._replace(streamed=True, chunk=_chunk(whole.chunk, chunk))

    chunked = grow(square, _TOKEN_STEP, _AMPLE)
    if not problem.trains:
        return widen(chunked, whole.kept)
    plans = [widen(narrow, _AMPLE), widen(chunked, _AMPLE)]
    if problem.can_store:
        plans = [whole, *map(keep, plans)]
    if problem.can_store and problem.can_stream:
        ample = _AMPLE_BYTES // (whole.kept * problem.operand_bytes)
        plans.append(
            grow(stream, _TOKEN_STEP, whole.chunk if problem.weight_requires_grad else ample)
        )
    if packs:
        plans.append(grow(lambda size: stream(size)._replace(packed=True), fewest, whole.chunk))
    return min(plans, key=lambda plan: (not fits(plan), cost(problem, plan)))


def shared_plan(plan_for: Callable[[int], Plan], tokens: int) -> Plan:
    """That for the next power of two, so that one compiled graph can serve many lengths.

    `tokens` may be symbolic. It is then compared only with the lengths at which the layout
    changes, since each comparison narrows what the graph serves, and only the layout is right.
    """
    lengths = [1 << k for k in range(_TOKEN_STEP.bit_length() - 1, MAX_TOKENS.bit_length())]
    if isinstance(tokens, int):
        plan = plan_for(lengths[bisect_left(lengths, tokens)])
        return plan._replace(chunk=min(plan.chunk, max(tokens, 1)))
    longest = (max(alike) for _, alike in groupby(lengths, lambda n: plan_for(n).layout))
    return plan_for(next(length for length in longest if tokens <= length))


def _chunk(tokens: int, most: int) -> int:
    """All `tokens`, or else the largest power of two up to `most`.

    A chunk's dX has few tiles, so it matters that they fill the last wave of multiprocessors.
    Cards have a power of two of those, or a few more.
    """
    return tokens if tokens <= most else 1 << most.bit_length() - 1


def memory(problem: Problem, plan: Plan) -> int:
    """An upper bound on the bytes that a step allocates beyond the gradients it returns."""
    p, wide = problem, max(problem.operand_bytes, 4)
    chunked = plan.chunk < p.tokens
    block = min(plan.block, p.classes - plan.kept)

    # For each token of a chunk:
    x = pitch(p.hidden_size) * p.operand_bytes
    kept_tiles = ceil_div(plan.kept, MIN_BLOCK_N)
    tiles = p.tile_values * (kept_tiles + ceil_div(block, MIN_BLOCK_N))
    forward = x + wide * (tiles + 3 * p.share_values * p.ranks)
    dx = p.hidden_size * wide * p.hidden_requires_grad
    operands = x * p.weight_requires_grad + x * (block > 0 and p.trains)

    e = (plan.chunk if plan.streamed else p.tokens) * pitch(plan.kept) * p.operand_bytes
    if p.mends_late and not plan.streamed:
        e += e * p.copies_saved + p.tokens * (1 + kept_tiles) * wide
    cast = max(plan.kept, block) * p.hidden_size * p.operand_bytes * p.casts_weight
    grad_hidden = p.own_tokens * p.hidden_size * p.hidden_bytes * p.hidden_requires_grad
    grad_weight = p.classes * p.hidden_size * p.weight_bytes * (p.weight_requires_grad - p.buffered)
    spill = 0  # the float32 sums that the gradient's own memory cannot hold
    if p.buffered:
        spill = p.classes * p.hidden_size * wide * plan.streamed
    elif plan.packed:  # the units, and their product with the upstream gradient
        spill = 2 * p.classes * ceil_div(p.hidden_size, SCALE_BLOCK) * wide
    elif p.weight_requires_grad and p.weight_bytes < wide and (chunked or plan.streamed):
        spill = min(p.classes, p.classes // 2 + _TOKEN_STEP) * p.hidden_size * wide

    backward = plan.chunk * operands
    if block and p.trains:
        recomputed = plan.chunk * pitch(block) * p.operand_bytes
        # A lone chunk writes both gradients last. Until then dW's kept rows can hold the block.
        lent = grad_weight // p.classes * plan.kept * (not chunked)
        backward += recomputed * (recomputed > lent)
        backward = max(backward - grad_hidden * (not chunked), 0)

    peak = e + cast + max(plan.chunk * forward, plan.chunk * dx + backward)
    if plan.streamed:
        peak = max(peak, (grad_hidden + grad_weight) * p.copies_saved)
    return peak + spill + plan.scratch + p.tokens * _BYTES_PER_TOKEN + p.besides


def products(problem: Problem, plan: Plan) -> float:
    """How many a step takes, of all tokens with all classes."""
    if not problem.trains:
        return 1
    return (
        2
        + problem.hidden_requires_grad
        + problem.weight_requires_grad
        - plan.kept / problem.classes
    )


def cost(problem: Problem, plan: Plan) -> float:
    """Roughly the time of a step, in products of all tokens with all classes."""
    # A product that adds into float32 moves as many bytes as this many more terms would take.
    traffic = 512 if problem.operand_bytes == 2 else 64
    recomputed = 1 - plan.kept / problem.classes
    revisits_dw = traffic / (1 + plan.packed) / plan.chunk if plan.chunk < problem.tokens else 0
    return products(problem, plan) + revisits_dw + recomputed * traffic / plan.block
