"""Work out a step's schedule, memory and collectives on Hopper GPUs, without using any."""

from typing import NamedTuple

import torch

from vp_xent import arguments
from vp_xent.distributed.rank_check import HEADER_BYTES
from vp_xent.distributed.shard import VocabShard
from vp_xent.kernels.api import Form
from vp_xent.kernels.drift import stamp_rows
from vp_xent.planner import Plan, Problem, default_budget, make_plan, memory, products
from vp_xent.schedules.demands import problem_of
from vp_xent.sizes import ceil_div, spans

ALL_GATHER, ALL_REDUCE, REDUCE_SCATTER = "all-gather", "all-reduce", "reduce-scatter"


class Message(NamedTuple):
    collective: str
    content: str
    size: int  # bytes that each rank puts in
    beside: int = 0  # FLOPs of the wgrad that overlaps this collective


class Forecast(NamedTuple):
    """Describes the rank with the widest shard, when no token is ignored."""

    ranks: int
    classes: int
    plan: Plan
    schedule: str
    block_scaled: bool  # whether dW is summed in the block-scaled accumulator
    recomputed: int  # classes whose logits backward computes again
    memory: int
    budget: int
    products: float  # GEMMs of all tokens with all of the shard's classes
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
) -> Forecast:
    """Plan a step on meta tensors, through the code of a real call so that the two agree."""
    classes = ceil_div(vocab_size, ranks)
    bounds = (min(rank * classes, vocab_size) for rank in range(ranks + 1))
    own_tokens = tokens // ranks if hidden_mode == "sequence" else tokens
    with torch.device("meta"), torch.enable_grad():
        operands, targets, _, call, _ = arguments.of_head(
            torch.empty(own_tokens, hidden_size, dtype=dtype, requires_grad=True),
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
            weight_grad_buffer=None,
            host_sync=True,
            backend="torch",
            reduction=reduction,
        )
    # `of_head` saw neither a GPU nor a group.
    call = call._replace(backend="gluon", hidden_mode=hidden_mode if ranks > 1 else "partial")
    problem = problem_of(tokens, operands, targets, call, Form(), classes)
    plan = make_plan(problem, call.memory_budget)
    return Forecast(
        ranks=ranks,
        classes=classes,
        plan=plan,
        schedule="gradient-in-forward" if plan.streamed else "save-and-recompute",
        block_scaled=plan.packed,
        recomputed=classes - plan.kept,
        memory=memory(problem, plan),
        budget=default_budget(problem) if budget is None else budget,
        products=products(problem, plan),
        flops=products(problem, plan) * 2 * tokens * hidden_size * classes,
        messages=predict(problem, plan, hidden_mode, tokens) if ranks > 1 else [],
    )


def predict(problem: Problem, plan: Plan, hidden_mode: str, live: int) -> list[Message]:
    """List the collectives of forward and backward, in the order in which they are sent.

    `live` counts the tokens that are not ignored, or all of them with `host_sync=False`.
    """
    p, wide = problem, max(problem.operand_bytes, 4)
    chunks = [span.stop - span.start for span in spans(0, live, plan.chunk)]
    last_columns = min(plan.kept or plan.block, p.classes) * p.weight_requires_grad

    def stats(tokens: int) -> Message:
        return Message(ALL_GATHER, "partial stats", tokens * p.share_values * wide)

    def dx(collective: str, tokens: int, chunk: int) -> Message:
        tokens += stamp_rows(p.hidden_size) * (p.ranks if collective == REDUCE_SCATTER else 1)
        beside = 2 * chunk * p.hidden_size * last_columns
        return Message(collective, "dX", tokens * p.hidden_size * wide, beside)

    sent = [Message(ALL_GATHER, "the header", HEADER_BYTES)]
    if hidden_mode == "sequence":
        sent.append(Message(ALL_GATHER, "hidden", p.own_tokens * p.hidden_size * p.operand_bytes))
    if not plan.streamed:
        sent += map(stats, chunks)
    for chunk in chunks:
        if plan.streamed:
            sent.append(stats(chunk))
        if p.hidden_requires_grad and hidden_mode == "replicated":
            sent.append(dx(ALL_REDUCE, chunk, chunk))
    if p.hidden_requires_grad and hidden_mode == "sequence" and chunks:
        sent.append(dx(REDUCE_SCATTER, p.tokens, chunks[-1]))
    return sent
