"""What a step of the plain loss would do on Hopper GPUs, worked out without any."""

from typing import NamedTuple

import torch

from vp_xent import arguments
from vp_xent.cli import traffic
from vp_xent.distributed.shard import VocabShard
from vp_xent.kernels.api import Form
from vp_xent.planner import Plan, default_budget, make_plan, memory, products
from vp_xent.schedules.demands import problem_of
from vp_xent.sizes import ceil_div


class Forecast(NamedTuple):
    """Of the rank with the widest shard, when no token is ignored."""

    ranks: int
    classes: int
    plan: Plan
    memory: int
    budget: int
    products: float  # of all tokens with all of the shard's classes
    operations: float
    messages: list[traffic.Message]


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
    """Meta tensors take a real call's way to the planner, so that the two cannot drift apart."""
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
        memory=memory(problem, plan),
        budget=default_budget(problem) if budget is None else budget,
        products=products(problem, plan),
        operations=products(problem, plan) * 2 * tokens * hidden_size * classes,
        messages=traffic.predict(problem, plan, hidden_mode, tokens) if ranks > 1 else [],
    )
