"""The collectives that a step will send, foretold from its plan. Tests hold the two together."""

from typing import NamedTuple

from vp_xent.distributed.rank_check import HEADER_BYTES
from vp_xent.kernels.drift import stamp_rows
from vp_xent.planner import Plan, Problem
from vp_xent.sizes import spans

ALL_GATHER, ALL_REDUCE, REDUCE_SCATTER = "all-gather", "all-reduce", "reduce-scatter"


class Message(NamedTuple):
    collective: str
    content: str
    size: int  # bytes that each rank puts in
    beside: int = 0  # operations of the dW product that is queued before the wait for it


def predict(problem: Problem, plan: Plan, hidden_mode: str, live: int) -> list[Message]:
    """Forward's and backward's, in order, in a group of any size.

    `live` counts the tokens that are not ignored, or all of them in a call that may not wait.
    """
    p, wide = problem, max(problem.operand_bytes, 4)
    chunks = [span.stop - span.start for span in spans(0, live, plan.chunk)]
    last_columns = min(plan.kept or plan.block, p.classes) * p.weight_requires_grad

    def sums(tokens: int) -> Message:
        return Message(ALL_GATHER, "sums", tokens * p.share_values * wide)

    def dx(collective: str, tokens: int, chunk: int) -> Message:
        tokens += stamp_rows(p.hidden_size) * (p.ranks if collective == REDUCE_SCATTER else 1)
        beside = 2 * chunk * p.hidden_size * last_columns
        return Message(collective, "dX", tokens * p.hidden_size * wide, beside)

    sent = [Message(ALL_GATHER, "a record", HEADER_BYTES)]
    if hidden_mode == "sequence":
        sent.append(Message(ALL_GATHER, "hidden", p.own_tokens * p.hidden_size * p.operand_bytes))
    if not plan.streamed:
        sent += map(sums, chunks)
    for chunk in chunks:
        if plan.streamed:
            sent.append(sums(chunk))
        if p.hidden_requires_grad and hidden_mode == "replicated":
            sent.append(dx(ALL_REDUCE, chunk, chunk))
    if p.hidden_requires_grad and hidden_mode == "sequence" and chunks:
        sent.append(dx(REDUCE_SCATTER, p.tokens, chunks[-1]))
    return sent
