"""Test every public function, sharded, with PyTorch's features and on non-finite input."""

import math

import pytest
import torch

import vp_xent
from tests.cases import own_rows
from tests.harness import FP16, FP32, assert_same_bits, cannot_take, draw, each, error, slow
from tests.ranks.test_errors import raises_everywhere
from tests.subjects import NAMES, UNPLANNED, Subject, every_function, plans_of_each_function
from tests.test_clipping import holding
from tests.test_compile import check_any_length, whole
from tests.test_gpu import check_replays
from tests.test_not_finite import MIXES, PLACES, shown_by_the_reference, spoilt, step
from tests.test_state import check_checkpointing, check_two_losses, nothing_stays
from vp_xent import VocabShard
from vp_xent.compat import megatron, verl


@pytest.fixture
def two(world):
    """Run on two ranks only, for a slow test that would learn nothing from another number."""
    if world.size != 2:
        pytest.skip("runs on two ranks")
    torch.compiler.reset()
    return world


@every_function
@each("host_sync", True, slow(False))
def test_one_graph_serves_any_length(two, name, host_sync):
    check_any_length(Subject(name, two.group, host_sync=host_sync))


@pytest.mark.usefixtures("uncached")
def test_inductor_keeps_independent_losses_in_order_on_unequal_ranks(two):
    """Unconstrained, the second rank would run its backwards in another order, and mix their dX."""
    rows = (3000, 3000, 3000) if two.rank == 0 else (10, 3000, 500)
    shards = [VocabShard.gather(count, two.group) for count in rows]
    drawn = [draw(300, 64, shard.vocab_size, seed=i) for i, shard in enumerate(shards)]
    hiddens, weights, targets = zip(*drawn, strict=True)
    weights = list(map(own_rows, weights, shards))

    def losses():
        heads = zip(hiddens, weights, targets, shards, strict=True)
        return [vp_xent.linear_cross_entropy(*inputs, shard=shard) for *inputs, shard in heads]

    got, want = (torch.autograd.grad(f(), hiddens) for f in (whole(losses, "inductor"), losses))
    assert_same_bits(got, want)


@pytest.mark.slow
@pytest.mark.usefixtures("uncached")
def test_inductor_keeps_the_order_where_a_shard_is_empty(two):
    head = vp_xent.VocabParallelHead(16, 1, group=two.group, device=two.device)
    hidden = draw(8, 16, 1)[0]
    with torch.no_grad():
        assert error(whole(head, "inductor")(hidden), head(hidden)) < 1e-6


@each("requires_grad", False, True)
def test_a_compiled_rank_sends_for_a_result_that_it_drops(two, requires_grad):
    subject = Subject("loss", two.group)
    hidden, target = subject.batch(9)

    def function(hidden, target):
        loss = subject.loss(hidden, target)
        with torch.no_grad():
            logged = subject.loss(2 * hidden, target)
        return loss, logged if two.rank == 0 else None

    results = []
    for each_way in whole(function), function:
        with torch.set_grad_enabled(requires_grad):
            loss, _ = each_way(hidden, target)
        results.append([loss, *(torch.autograd.grad(loss, hidden) if requires_grad else ())])
    assert_same_bits(*results)


def test_clipping_and_the_adapters_compile(two):
    subject, parameters = Subject("loss", two.group), [holding(3), holding(2 + two.rank)]
    hidden, target = subject.batch(9)

    def function():
        logits = hidden @ subject.weight.T
        return (
            vp_xent.clip_grad_norm_(parameters, 9.0, sharded=parameters[1], group=two.group),
            megatron.vocab_parallel_cross_entropy(logits, target, 0.1, two.group),
            *verl.linear_cross_entropy(hidden, subject.weight, target, 0.7, "none", two.group),
        )

    assert_same_bits(whole(function)(), function())


@each("name", "loss", "modules", slow("sampling"), slow("softmax"))
def test_compiled_ranks_that_disagree(two, name):
    subject = Subject(name, two.group)
    compiled = whole(subject.function)
    want = compiled(*subject.batch(5))
    with raises_everywhere(two, ValueError, r"ranks disagree: .*\[5.* on rank 0 but \[6"):
        compiled(*subject.batch(5 + two.rank))
    assert compiled(*subject.batch(5)) == want  # though N is now dynamic on one rank only


@pytest.mark.gpu
@every_function
@plans_of_each_function
def test_a_cuda_graph_replays_over_nccl(world, schedule, name):
    check_replays(Subject(name, world.group, FP16))


@every_function
@cannot_take("saved", "chunked", "in_forward", name=UNPLANNED)
@cannot_take("in_forward", name=["stats"])
def test_checkpointing_and_two_losses(two, schedule, name):
    subject = Subject(name, two.group, FP32)
    for reentrant in True, False:
        check_checkpointing(subject, reentrant)
    check_two_losses(subject)


@pytest.mark.parametrize(
    "schedule", [slow("saved"), "recomputed", slow("chunked"), "in_forward"], indirect=True
)
def test_no_step_leaves_anything(two, schedule):
    subjects = [Subject(name, two.group) for name in NAMES]
    batch = subjects[0].batch()

    def steps():
        for subject in subjects:
            subject.step(*batch)
            subject.function(*batch)

    steps()
    with nothing_stays(but=6):  # a group may still hold the tensors of its last collectives
        for _ in range(8):
            steps()


@every_function
def test_ranks_that_disagree_on_requires_grad_or_on_the_dtype(several, name):
    last = several.rank == several.size - 1
    subject = Subject(name, several.group)
    hidden, target = subject.batch(5)
    subject.weight.requires_grad_(not last)
    with raises_everywhere(several, ValueError, "gets a gradient is True on .* but False on"):
        subject.function(hidden.detach(), target)
    subject = Subject(name, several.group, FP16 if last else FP32)
    with raises_everywhere(several, ValueError, "is torch.float32 on .* but torch.float16 on"):
        subject.function(*subject.batch(5))


@each("name", *NAMES[2:])
def test_ranks_in_different_functions(several, name):
    subject = Subject(name if several.rank else "loss", several.group)
    with raises_everywhere(several, ValueError, "the function is linear_cross_entropy on [^;]*$"):
        subject.function(*subject.batch(5))


@each("option", "shard", "smoothing")
def test_one_rank_gives_the_head_a_stray_option(world, option):
    subject = Subject("modules", world.group)
    with raises_everywhere(world, TypeError, f"{option} is not an option"):
        subject.head(*subject.batch(5), **{} if world.rank else {option: None})


def test_without_the_wait_modules_that_disagree_give_nan(several):
    subject = Subject("modules", several.group)
    hidden, target = subject.batch(5, ignored=0)
    assert subject.embedding(target.roll(several.rank), host_sync=False).isnan().all()
    assert subject.head(hidden, temperature=1 + several.rank, host_sync=False).isnan().all()


@each("mix", *MIXES)
@cannot_take("in_forward", mix=["cap", "entropy"])
def test_what_is_not_finite_shows_as_on_one_device(world, schedule, mix):
    shard = VocabShard.gather(math.ceil(610 / world.size), world.group, 600)  # NaN for padding
    for index, place in enumerate(PLACES):
        inputs = hidden, weight, bias, target = spoilt(place, (math.inf, math.nan)[index % 2], FP16)
        own = hidden, own_rows(weight, shard), own_rows(bias, shard), target
        got = step(vp_xent, *own, shard=shard, **MIXES[mix])
        shown = shown_by_the_reference(*inputs, **MIXES[mix])
        shown[2:] = (each[shard.start : shard.stop] for each in shown[2:])
        for mine, theirs in zip(got, shown, strict=True):
            assert not (mine[: len(theirs)] if mine.dim() else mine)[theirs].isfinite().any(), place
        assert not got[2][len(shown[2]) :].any()


@each("name", "loss", "options", "stats", "logits", "softmax", "sampling")
def test_a_nan_on_one_rank_spoils_the_result_on_all(several, name):
    subject = Subject(name, several.group)
    hidden, target = subject.batch(5, ignored=0)
    hidden.detach()[1, 3] = math.nan if several.rank == 1 else 0
    assert subject.function(hidden, target).isnan()
