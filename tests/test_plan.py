"""The planner, at sizes that no test could run."""

import itertools
import random

from vp_xent.plan import GIB, MIB, Plan, Problem, cost, default_budget, make_plan, memory

LARGE = Problem(
    tokens=16384,
    hidden_size=4096,
    classes=128256,
    ranks=1,
    operand_bytes=2,
    hidden_bytes=2,
    weight_bytes=2,
    casts_weight=False,
    trains_hidden=True,
    trains_weight=True,
    per_token=False,
    copies_saved=False,
)


def problems(count):
    rng = random.Random(0)
    for _ in range(count):
        operand, passed = rng.choice([(2, 2), (2, 4), (4, 4), (8, 8)])
        sizes = (int(2 ** rng.uniform(0, bits)) for bits in (18, 14, 19, 6))
        flags = (rng.random() < 0.7 for _ in range(4))
        yield Problem(*sizes, operand, passed, passed, operand != passed, *flags)


def test_a_shard_that_fits_is_kept_whole():
    plan = make_plan(LARGE._replace(classes=16032, ranks=8), None)
    assert (plan.streamed, plan.chunk, plan.kept) == (False, 16384, 16032)


def test_a_whole_vocabulary_streams_at_any_length():
    for tokens in 16384, 163840, 1638400:
        problem = LARGE._replace(tokens=tokens)
        plan = make_plan(problem, None)
        assert plan.streamed
        assert memory(problem, plan) <= 2.5 * GIB


def test_a_large_weight_streams_in_half_again_its_size():
    problem = LARGE._replace(hidden_size=8192)
    assert default_budget(problem) == 1.5 * 128256 * 8192 * 2
    assert make_plan(problem, None).streamed


def test_an_upstream_for_each_token_streams_only_past_a_frozen_weight():
    per_token = LARGE._replace(per_token=True)
    assert not make_plan(per_token, None).streamed
    assert make_plan(per_token._replace(trains_weight=False), None).streamed


def test_without_gradients_nothing_is_stored():
    problem = LARGE._replace(trains_hidden=False, trains_weight=False)
    plan = make_plan(problem, None)
    assert (plan.streamed, plan.kept) == (False, 0)
    assert memory(problem, plan) < 0.25 * GIB


def test_a_plan_fits_whenever_a_small_one_would():
    for problem, budget in itertools.product(problems(300), (0, 4 * MIB, 200 * MIB, 3 * GIB)):
        plan = make_plan(problem, budget)
        chunks = problem.tokens, min(problem.tokens, 128)
        least = min(memory(problem, Plan(False, n, 0, 512, plan.scratch)) for n in chunks)
        assert memory(problem, plan) <= (budget if least <= budget else 1.125 * least)
        assert 1 <= plan.chunk <= problem.tokens
        assert plan.chunk == problem.tokens or plan.chunk % 128 == 0
        assert plan.kept == problem.classes or plan.kept % 512 == 0
        assert plan.kept == problem.classes or not plan.streamed


def test_more_memory_is_never_slower():
    costs = [cost(LARGE, make_plan(LARGE, mib * MIB)) for mib in range(512, 8192, 256)]
    assert costs == sorted(costs, reverse=True)
    assert costs[-1] == 3
