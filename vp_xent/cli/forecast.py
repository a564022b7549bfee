"""Work out a step's schedule, memory and collectives on Hopper GPUs, without using any."""

from typing import NamedTuple

import torch

from vp_xent import validation
from vp_xent.config import Shapes, ceil_div, spans
from vp_xent.distributed.rank_check import HEADER_BYTES
from vp_xent.distributed.shard import VocabShard
from vp_xent.kernels.drift import stamp_rows
from vp_xent.planner import Plan, Problem, default_budget, gemms, make_plan, memory, problem_of

ALL_GATHER, ALL_REDUCE, REDUCE_SCATTER = "all-gather", "all-reduce", "reduce-scatter"


class Message(NamedTuple):
    collective: str
    content: str
    size: int  # bytes that each rank puts in
    beside: int = 0  # FLOPs of the wgrad that overlaps this collective


class Forecast(NamedTuple):
    """Describes the rank with the largest shard, when no token is ignored."""

    ranks: int
    classes: int
    plan: Plan
    schedule: str
    block_scaled: bool  # whether dW is summed in the block-scaled accumulator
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
            weight_grad_buffer=None,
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
        block_scaled=plan.block_scaled,
        recomputed=classes - plan.saved_cols,
        memory=memory(problem, plan),
        budget=default_budget(problem) if budget is None else budget,
        gemms=gemms(problem, plan),
        flops=gemms(problem, plan) * 2 * tokens * hidden_size * classes,
        messages=predict(problem, plan, hidden_mode, tokens) if ranks > 1 else [],
    )


def predict(problem: Problem, plan: Plan, hidden_mode: str, num_valid: int) -> list[Message]:
    """List the collectives of forward and backward, in the order in which they are sent.

    `num_valid` counts the tokens that are not ignored, or all of them with `host_sync=False`.
    """
    p, acc_bytes = problem, max(problem.operand_bytes, 4)
    chunks = [span.stop - span.start for span in spans(0, num_valid, plan.chunk_size)]
    last_columns = min(plan.saved_cols or plan.block_cols, p.classes) * p.needs_dw

    def stats(tokens: int) -> Message:
        return Message(ALL_GATHER, "partial stats", tokens * p.values_sent * acc_bytes)

    def dx(collective: str, tokens: int, chunk: int) -> Message:
        tokens += stamp_rows(p.hidden_size) * (p.ranks if collective == REDUCE_SCATTER else 1)
        beside = 2 * chunk * p.hidden_size * last_columns
        return Message(collective, "dX", tokens * p.hidden_size * acc_bytes, beside)

    sent = [Message(ALL_GATHER, "the header", HEADER_BYTES)]
    if hidden_mode == "sequence":
        sent.append(Message(ALL_GATHER, "hidden", p.local_tokens * p.hidden_size * p.operand_bytes))
    if not plan.grad_in_forward:
        sent += map(stats, chunks)
    for chunk in chunks:
        if plan.grad_in_forward:
            sent.append(stats(chunk))
        if p.needs_dx and hidden_mode == "replicated":
            sent.append(dx(ALL_REDUCE, chunk, chunk))
    if p.needs_dx and hidden_mode == "sequence" and chunks:
        sent.append(dx(REDUCE_SCATTER, p.tokens, chunks[-1]))
    return sent
