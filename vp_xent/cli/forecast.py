"""Work out a step's schedule, memory and collectives on Hopper GPUs, without using any."""

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from vp_xent import validation
from vp_xent.config import Shapes, ceil_div, spans
from vp_xent.core.sequence import Windows
from vp_xent.distributed.rank_check import HEADER_BYTES
from vp_xent.distributed.shard import VocabShard
from vp_xent.kernels.drift import STAMP_SIZE, stamp_rows
from vp_xent.planner import Plan, Problem, default_budget, gemms, make_plan, memory, problem_of

ALL_GATHER, ALL_REDUCE, REDUCE_SCATTER = "all-gather", "all-reduce", "reduce-scatter"


class Message(NamedTuple):
    collective: str
    content: str
    size: int  # bytes that each rank puts in
    beside: int = 0  # FLOPs of the GEMM that overlaps this collective


class _Chunk(NamedTuple):
    tokens: int  # the valid ones
    window: int = 0  # in sequence mode, the tokens that it takes of each rank


class Forecast(NamedTuple):
    """Describes the rank with the largest shard, when no token is ignored."""

    ranks: int
    classes: int
    plan: Plan
    schedule: str
    recomputed: int  # classes whose logits backward computes again
    memory: int
    budget: int
    gemms: float  # GEMMs of all tokens with all of the shard's classes
    flops: float
    messages: list[Message]


def forecast(
    tokens: int,
    hidden_size: int,
    vocab_size: int,
    ranks: int,
    *,
    budget: int | None = None,
    dtype: torch.dtype = torch.bfloat16,
    reduction: str = "mean",
    hidden_mode: str = "replicated",
    frozen_head: bool = False,
    grad_buffer: bool = False,
) -> Forecast:
    """Plan a step on meta tensors, through the code of a real call so that the two agree."""
    classes = ceil_div(vocab_size, ranks)
    bounds = (min(rank * classes, vocab_size) for rank in range(ranks + 1))
    local_tokens = tokens // ranks if hidden_mode == "sequence" else tokens
    with torch.device("meta"), torch.enable_grad():
        call = validation.check_linear_call(
            torch.empty(local_tokens, hidden_size, dtype=dtype, requires_grad=True),
            torch.empty(classes, hidden_size, dtype=dtype, requires_grad=not frozen_head),
            torch.empty(tokens, dtype=torch.int64),
            function="linear_cross_entropy",
            bias=None,
            shard=VocabShard._from_bounds(bounds, vocab_size, None),
            hidden_mode=hidden_mode,
            sequence_dim=-1,
            ignore_index=-100,
            shift=False,
            logit_scale=1.0,
            softcap=None,
            temperature=1.0,
            memory_budget=budget,
            weight_grad_buffer=torch.empty(classes, hidden_size) if grad_buffer else None,
            host_sync=True,
            backend="torch",
            reduction=reduction,
        )
    # The checks saw neither a GPU nor a group.
    config = call.config._replace(
        backend="gluon", hidden_mode=hidden_mode if ranks > 1 else "partial"
    )
    problem = problem_of(config, Shapes.of(call.targets, call.operands), tokens)
    plan = make_plan(problem, config.memory_budget)
    return Forecast(
        ranks=ranks,
        classes=classes,
        plan=plan,
        schedule="gradient-in-forward" if plan.grad_in_forward else "save-and-recompute",
        recomputed=classes - plan.saved_cols,
        memory=memory(problem, plan),
        budget=default_budget(problem) if budget is None else budget,
        gemms=gemms(problem, plan),
        flops=gemms(problem, plan) * 2 * tokens * hidden_size * classes,
        messages=predict(problem, plan, hidden_mode) if ranks > 1 else [],
    )


def predict(
    problem: Problem, plan: Plan, hidden_mode: str, valid: Tensor | None = None
) -> list[Message]:
    """List the collectives of a loss's forward and backward, in the order in which they are sent.

    `valid`, [N] in rank order, marks the tokens that are not ignored. It is None if all are valid,
    or with `host_sync=False`. A float16 dW in sequence mode sends one more number for each token.
    """
    p, acc_bytes = problem, max(problem.operand_bytes, 4)
    chunks, flops = _chunks(problem, plan, hidden_mode, valid), 2 * p.hidden_size
    last_columns = min(plan.saved_cols or plan.block_cols, p.classes) * p.needs_dw

    def stats(chunk: _Chunk) -> list[Message]:
        return [Message(ALL_GATHER, "partial stats", chunk.tokens * p.values_sent * acc_bytes)]

    def dx(chunk: _Chunk) -> list[Message]:
        collective, rows = ALL_REDUCE, chunk.tokens + stamp_rows(p.hidden_size)
        if hidden_mode == "sequence":
            collective, rows = REDUCE_SCATTER, p.ranks * (chunk.window + stamp_rows(p.hidden_size))
        beside = flops * chunk.tokens * last_columns
        message = Message(collective, "dX", rows * p.hidden_size * acc_bytes, beside)
        return [message] * (p.needs_dx and hidden_mode != "partial")

    def each_chunk(send: Callable[[_Chunk], list[Message]], gathers: bool) -> list[Message]:
        """Start each chunk's all-gather of `hidden` before the work on the chunk before it."""
        sent = []
        for present, following in pairwise([None, *chunks, None]):
            if gathers and following is not None:
                size = following.window * p.hidden_size * p.operand_bytes
                beside = 0 if present is None else flops * present.tokens * p.classes
                sent.append(Message(ALL_GATHER, "hidden", size, beside))
            sent += [] if present is None else send(present)
        return sent

    sent, gathers = [Message(ALL_GATHER, "the header", HEADER_BYTES)], hidden_mode == "sequence"
    if plan.grad_in_forward:
        return sent + each_chunk(lambda chunk: stats(chunk) + dx(chunk), gathers)
    sent += each_chunk(stats, gathers)
    needs_x = p.needs_dw or (p.needs_grad and plan.saved_cols < p.classes)
    gathers &= needs_x and not plan.saves_hidden
    if gathers and chunks:
        sent.append(Message(ALL_REDUCE, "a stamp", (1 + STAMP_SIZE) * acc_bytes))
    return sent + each_chunk(dx, gathers)


def _chunks(problem: Problem, plan: Plan, hidden_mode: str, valid: Tensor | None) -> list[_Chunk]:
    if hidden_mode != "sequence":
        num_valid = problem.tokens if valid is None else int(valid.sum())
        return [_Chunk(rows.stop - rows.start) for rows in spans(0, num_valid, plan.chunk_size)]
    windows, ranks = Windows.of(problem.tokens, problem.ranks, plan.chunk_size), problem.ranks
    chunks = []
    for window in spans(0, windows.local_tokens, windows.length):
        length = window.stop - window.start
        count = ranks * length if valid is None else int(valid.view(ranks, -1)[:, window].sum())
        chunks += [_Chunk(count, length)] * (count > 0)
    return chunks
