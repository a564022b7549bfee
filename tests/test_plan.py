"""Test the planner at sizes that no test could run."""

import itertools
import random
from unittest import mock

import torch

import vp_xent
from tests.harness import BF16, each
from vp_xent import planner
from vp_xent.cli.forecast import forecast
from vp_xent.planner import GIB, MIB, Plan, Problem, cost, default_budget, make_plan, memory

LARGE = Problem(
    tokens=16384,
    local_tokens=16384,
    hidden_size=4096,
    classes=128256,
    ranks=1,
    operand_bytes=2,
    hidden_bytes=2,
    weight_bytes=2,
    casts_weight=False,
    needs_dx=True,
    needs_dw=True,
    needs_dbias=False,
    has_grad_buffer=False,
    can_save=True,
    can_grad_in_forward=True,
    can_block_scale=True,
    fixes_in_backward=False,
    copies_saved=False,
    values_per_tile=2,
    values_sent=4,
    option_bytes=0,
)


def problems(count):
    rng = random.Random(0)
    for _ in range(count):
        operand, passed = rng.choice([(2, 2), (2, 4), (4, 4), (8, 8)])
        tokens, *sizes = (int(2 ** rng.uniform(0, bits)) for bits in (18, 14, 19, 6))
        hidden, weight, bias, has_grad_buffer, *flags = (rng.random() < 0.7 for _ in range(9))
        yield Problem(
            *(tokens, tokens, *sizes, operand, passed, passed, operand != passed),
            *(hidden, weight, bias, has_grad_buffer and weight, *flags),
            *(rng.randint(2, 67), rng.randint(4, 100), rng.choice([0, 3 * MIB])),
        )


def test_a_shard_that_fits_is_saved_whole():
    plan = make_plan(LARGE._replace(classes=16032, ranks=8), None)
    assert (plan.grad_in_forward, plan.chunk_size, plan.saved_cols) == (False, 16384, 16032)


def test_a_whole_vocabulary_takes_gradient_in_forward_at_any_length():
    for tokens in 16384, 163840, 1638400:
        problem = LARGE._replace(tokens=tokens, local_tokens=tokens)
        plan = make_plan(problem, None)
        assert plan.grad_in_forward
        assert memory(problem, plan) <= 2.5 * GIB


def test_only_a_few_chunks_are_summed_in_16_bits():
    for tokens, budget in itertools.product((16384, 131072, 131073, 10**6), (GIB // 2, None)):
        problem = LARGE._replace(tokens=tokens, local_tokens=tokens)
        plan = make_plan(problem, budget)
        assert plan.block_scaled == (tokens <= (16384 if budget else 131072))
        assert tokens <= 16 * plan.chunk_size or not plan.block_scaled
        assert not make_plan(problem._replace(can_block_scale=False), budget).block_scaled


def test_a_budget_that_only_the_block_scaled_accumulator_can_meet_is_met():
    used = {mib: memory(LARGE, make_plan(LARGE, mib * MIB)) / MIB for mib in range(0, 640, 20)}
    assert all(used[mib] <= max(mib, 320) for mib in used)
    assert list(used.values()) == sorted(used.values())


def test_a_large_weight_takes_gradient_in_forward_in_half_again_its_size():
    problem = LARGE._replace(hidden_size=8192)
    assert default_budget(problem) == 1.5 * 128256 * 8192 * 2
    assert make_plan(problem, None).grad_in_forward


@each("trainable", "nothing", "weight", "bias")
def test_gradient_in_forward_with_per_token_grad_outputs_needs_a_frozen_head(trainable):
    hidden, weight, bias = (
        torch.empty(shape, dtype=BF16, device="meta", requires_grad=name in ("hidden", trainable))
        for name, shape in (("hidden", (16384, 4096)), ("weight", (128256, 4096)), ("bias", 128256))
    )
    target = torch.empty(16384, dtype=torch.int64, device="meta")
    with mock.patch.object(planner, "make_plan", wraps=make_plan) as spy:
        vp_xent.linear_cross_entropy(hidden, weight, target, bias=bias, reduction="none")
    assert make_plan(*spy.call_args.args).grad_in_forward == (trainable == "nothing")


@each("tokens", 16384, 163840)
@each("call", "frozen statistics", "token loss")
def test_no_logit_is_recomputed_at_any_length(call, tokens):
    hidden = torch.empty(tokens, 4096, dtype=BF16, device="meta", requires_grad=True)
    weight = hidden.new_empty(128256, 4096).requires_grad_(call == "token loss")
    inputs = hidden, weight, hidden.new_empty(tokens, dtype=torch.int64)
    with mock.patch.object(planner, "make_plan", wraps=make_plan) as spy:
        if call == "token loss":
            vp_xent.linear_token_loss(*inputs, lambda stats: stats.entropy, entropy=True)
        else:
            vp_xent.linear_token_stats(*inputs, entropy=True, is_top1=True)
    problem, budget = spy.call_args.args
    assert planner.gemms(problem, make_plan(problem, budget)) == 2 + weight.requires_grad


def test_without_gradients_nothing_is_stored():
    problem = LARGE._replace(needs_dx=False, needs_dw=False)
    plan = make_plan(problem, None)
    assert (plan.grad_in_forward, plan.saved_cols) == (False, 0)
    assert memory(problem, plan) < 0.25 * GIB


def test_a_plan_fits_whenever_a_small_one_would():
    for problem, budget in itertools.product(problems(300), (0, 4 * MIB, 200 * MIB, 3 * GIB)):
        plan = make_plan(problem, budget)
        chunks = problem.tokens, min(problem.tokens, 128)
        least = min(memory(problem, Plan(False, n, 0, 512, plan.scratch)) for n in chunks)
        assert memory(problem, plan) <= (budget if least <= budget else 1.125 * least)
        assert 1 <= plan.chunk_size <= problem.tokens
        assert plan.chunk_size == problem.tokens or plan.chunk_size % 128 == 0
        assert plan.saved_cols == problem.classes or plan.saved_cols % 512 == 0
        assert plan.saved_cols == problem.classes or not plan.grad_in_forward


HEADS = (16384, 4096, 128256), (8192, 2304, 256000), (16384, 1024, 151936), (10000, 1152, 262144)


def head_of(tokens, hidden_size, classes):
    return LARGE._replace(
        tokens=tokens, local_tokens=tokens, hidden_size=hidden_size, classes=classes
    )


@each("shape", *HEADS)
@each("in_forward", True, False)
def test_more_memory_is_never_slower_and_no_step_is_a_cliff(shape, in_forward):
    problem = head_of(*shape)._replace(can_grad_in_forward=in_forward)
    plans = {x: make_plan(problem, x) for x in (int(2 ** (k / 4) * MIB) for k in range(24, 53))}
    assert max(cost(problem, plan) for plan in plans.values()) < 4.5
    costs = [cost(problem, plan) for x, plan in plans.items() if memory(problem, plan) <= x]
    assert costs == sorted(costs, reverse=True)
    assert costs[-1] == 3


@each("shape", *HEADS)
def test_the_default_keeps_to_a_gibibyte_where_that_costs_under_two_percent(shape):
    problem = head_of(*shape)
    default, small, large = (make_plan(problem, x) for x in (None, GIB, default_budget(problem)))
    assert default == (small if shape == HEADS[0] else large)
    assert cost(problem, default) <= 1.02 * cost(problem, large)


def test_a_chunk_fills_whole_waves_where_that_makes_fewer_chunks():
    assert make_plan(LARGE, GIB).chunk_size == 3072
    assert make_plan(LARGE, 3 * GIB).chunk_size == 8192  # 10240 tokens would make two chunks too.


def test_a_buffer_gets_the_block_scaled_accumulator_and_three_gemms():
    problem = LARGE._replace(has_grad_buffer=True)
    plan = make_plan(problem, None)
    assert plan.grad_in_forward
    assert plan.block_scaled
    assert memory(problem, plan) <= 2.5 * GIB


def test_recomputed_blocks_cover_the_classes_and_borrow_only_unwritten_rows():
    for classes, saved, rows in itertools.product((700, 50257), (0, 512), (None, 0.3, 16)):
        blocks = planner.recomputed_blocks(Plan(False, 1, saved, 512, MIB), classes, rows)
        assert [x.stop for x in blocks] == [classes, *(x.start for x in blocks[:-1])]
        assert blocks[-1].start == saved
        wide = [x for x in blocks if x.stop - x.start > 512]
        assert bool(wide) == (rows is not None and classes > 700)
        assert all((x.stop - x.start + 63) // 64 * 64 * rows <= x.start for x in wide)


@each("reduction", "mean", "none")
def test_sequence_mode_keeps_a_budget_that_all_tokens_hidden_states_would_break(reduction):
    options = {"hidden_mode": "sequence", "reduction": reduction, "budget": GIB // 2}
    step = forecast(131072, 4096, 128256, 8, **options)  # The hidden states alone take 1 GiB.
    assert step.memory <= GIB // 2
    assert max(message.size for message in step.messages) < GIB // 4
