"""If one rank is wrong or differs, all ranks raise the same error, and the next call works."""

from contextlib import contextmanager

import pytest
import torch

from tests.cases import own_rows
from tests.harness import assert_same_bits, draw, each, fused, leaf, scheduled
from tests.ranks.test_loss import check_sharded
from vp_xent import (
    VocabParallelEmbedding,
    VocabParallelHead,
    VocabShard,
    linear_cross_entropy,
    linear_token_loss,
    linear_token_stats,
)
from vp_xent.distributed import collectives


@contextmanager
def raises_everywhere(world, kind, message):
    with pytest.raises(kind, match=message) as raised:
        yield
    messages = collectives.all_gather_text(str(raised.value), world.group, world.device)
    assert len(set(messages)) == 1
    check_sharded(VocabShard.split(16, world.group), *draw(5, 64, 16), backend="torch")


def arguments(world, **changes):
    shard = VocabShard.split(16, world.group)
    hidden, weight, target = draw(5, 64, 16, ignored=0)
    return {
        "hidden": hidden,
        "weight": own_rows(weight, shard),
        "target": target,
        "shard": shard,
        **changes,
    }


def on_last_rank(world, arguments, change):
    return arguments | change(**arguments) if world.rank == world.size - 1 else arguments


BAD_ARGUMENTS = {
    "weight has 1 rows": (ValueError, lambda weight, **_: {"weight": weight[:1]}),
    "FSDP and ZeRO-3": (ValueError, lambda weight, **_: {"weight": weight[:0]}),
    "target must hold class ids": (TypeError, lambda target, **_: {"target": target.float()}),
    "target is on meta": (ValueError, lambda target, **_: {"target": target.to("meta")}),
    "hidden must be": (ValueError, lambda hidden, **_: {"hidden": hidden[:, :3]}),
    "reduction must be": (ValueError, lambda **_: {"reduction": "avg"}),
    "softcap must be": (ValueError, lambda **_: {"softcap": 0}),
    "target holds 16": (ValueError, lambda target, **_: {"target": target * 0 + 16}),
    "target holds -1": (ValueError, lambda target, **_: {"target": target * 0 - 1}),
}


@each("message", *BAD_ARGUMENTS)
def test_one_rank_has_a_bad_argument(world, backend, message):
    kind, change = BAD_ARGUMENTS[message]
    with raises_everywhere(world, kind, message):
        fused(**on_last_rank(world, arguments(world, backend=backend), change))


def test_one_rank_has_a_bad_argument_under_compile(world):
    torch.compiler.reset()
    compiled = torch.compile(linear_cross_entropy, backend="aot_eager")
    with raises_everywhere(world, TypeError, "target must hold class ids"):
        compiled(
            **on_last_rank(world, arguments(world), BAD_ARGUMENTS["target must hold class ids"][1])
        )
    torch.compiler.reset()


DIFFERENCES = {
    r"shape is \[5, 64\] on .* but \[2, 64\] on rank": lambda hidden, target, **_: {
        "hidden": hidden[:2],
        "target": target[:2],
    },
    r"hidden's shape .*\[0, 64\]": lambda hidden, target, **_: {
        "hidden": hidden[:0],
        "target": target[:0],
    },
    "disagree on target.*same order.*FSDP": lambda target, **_: {"target": target.flip(0)},
    "disagree on target: 5 ids.* but 0 ids": lambda target, **_: {"target": target * 0 - 100},
    "the dtype of hidden": lambda hidden, weight, **_: {
        "hidden": hidden.double(),
        "weight": weight.double(),
        "backend": "torch",
    },
    "whether weight gets a gradient": lambda weight, **_: {"weight": leaf(weight, False)},
    "reduction is mean on .* but sum on": lambda **_: {"reduction": "sum"},
    "memory_budget is None on .* but 0 on": lambda **_: {"memory_budget": 0},
    "softcap is None on .* but 30.0 on": lambda **_: {"softcap": 30},
    "which tensors are given.*token_weight": lambda target, **_: {"token_weight": target},
    "hidden_mode is replicated on .* but partial": lambda **_: {"hidden_mode": "partial"},
    "target must be .* on each of . ranks": lambda **_: {"hidden_mode": "sequence"},
}


@each("message", *DIFFERENCES)
def test_ranks_that_disagree(several, backend, message):
    with raises_everywhere(several, ValueError, message):
        fused(**on_last_rank(several, arguments(several, backend=backend), DIFFERENCES[message]))


def test_ranks_agree_on_one_value_however_it_is_written(several):
    alike = arguments(several, z_loss=0.0, softcap=11.0)
    written = on_last_rank(several, alike, lambda **_: {"z_loss": -0.0, "softcap": 11})
    assert_same_bits(fused(**written), fused(**alike))


@each("name", "temperature", "token_weight", "class_weight", "normalizer")
def test_ranks_whose_other_tensors_differ(several, name):
    shape = {"class_weight": (16,), "normalizer": ()}.get(name, (5,))
    alike = arguments(several, **{name: torch.ones(shape, device=several.device)})
    unalike = on_last_rank(several, alike, lambda **given: {name: 2 * given[name]})
    with raises_everywhere(several, ValueError, f"ranks disagree on {name}"):
        fused(**unalike)
    assert fused(**unalike, host_sync=False)[0].isnan()


def test_one_ranks_candidates_are_bad_or_differ(several):
    last, candidates = (
        several.rank == several.size - 1,
        torch.ones(5, 3, device=several.device).long(),
    )
    for message, own in {
        "candidates holds 17 on rank": candidates + 16,
        "ranks disagree on candidates": candidates + 1,
        "the number of candidates is 3 on .* but 2 on": candidates[:, :2],
    }.items():
        with raises_everywhere(several, ValueError, message):
            linear_token_stats(**arguments(several), candidates=own if last else candidates)
    with raises_everywhere(
        several, ValueError, "function is linear_cross_entropy on .* but .*_stats"
    ):
        (linear_token_stats if last else fused)(**arguments(several))


def fails_in_its_second_call(calls):
    """The call on 0 tokens, which looks for the entropy, comes before the first."""
    return lambda stats: stats.lse * (1 / (len(calls.append(1) or calls) != 3))


FUNCTIONS = {
    "on rank .: the function raised ZeroDivisionError": lambda: fails_in_its_second_call([]),
    "on rank .: the function raised ValueError: .* scalar": lambda: lambda s: s.lse[None],
    "disagree on what the function returns": lambda: lambda stats: 2 * stats.lse,
    "disagree: what the function differentiates": lambda: lambda stats: stats.logprob,
}


@each("message", *FUNCTIONS)
@each("plan", "chunked", "in_forward")
def test_one_ranks_function_fails_or_differs(several, plan, message):
    inputs = arguments(several)
    is_last, buffer = several.rank == several.size - 1, torch.zeros_like(inputs["weight"])

    def call(**options):
        function = FUNCTIONS[message]() if is_last else lambda stats: stats.lse
        with scheduled(plan, must_run=False):
            return linear_token_loss(**inputs, function=function, entropy=True, **options)[0]

    with raises_everywhere(several, ValueError, message):
        call(weight_grad_buffer=buffer)
    assert not buffer.any()
    if is_last and "raised" in message:
        with pytest.raises((ZeroDivisionError, ValueError)):
            call(host_sync=False)
    else:
        assert call(host_sync=False).isnan()


@each("term", "logprob", "entropy")
def test_one_rank_adds_a_term_to_a_frozen_heads_loss(several, term):
    """For the entropy, that rank alone would recompute dX, and wait for the others to sum it."""
    inputs = arguments(several)
    with scheduled("in_forward"):
        stats = linear_token_stats(**inputs | {"weight": inputs["weight"].detach()}, entropy=True)
        loss = stats.logprob + getattr(stats, term) if several.rank == 0 else stats.logprob
        assert torch.autograd.grad(loss.sum(), inputs["hidden"])[0].isnan().all()
    with raises_everywhere(several, RuntimeError, "an earlier backward gave NaN"):
        fused(**inputs)


def test_a_nan_in_one_ranks_function(several):
    def function(stats):
        return stats.lse * 0 + (torch.nan if several.rank else 0)

    with raises_everywhere(several, ValueError, "disagree on what the function returns"):
        linear_token_loss(**arguments(several), function=function)


def test_a_function_that_fails_on_every_rank_keeps_its_own_error(world):
    with raises_everywhere(world, KeyError, "advantage"):
        linear_token_loss(**arguments(world), function=lambda stats: {}["advantage"])
    inputs = arguments(world)
    tensors = [inputs.pop(name) for name in ("hidden", "weight", "target")]
    own = torch.ones(5 + (world.rank == 0), device=world.device)
    with raises_everywhere(world, ValueError, "tensor 1 after the function must start with"):
        linear_token_loss(*tensors, lambda stats, x: x * stats.lse, own, **inputs)


@each("label", 16, -1)
def test_a_bad_label_on_every_rank(world, backend, schedule, label):
    bad = arguments(world, backend=backend)
    bad["target"][3] = label
    with raises_everywhere(world, ValueError, f"^target holds {label}, outside"):
        fused(**bad)
    assert fused(**bad, host_sync=False)[0].isnan()


@each("shift", 1, 100)
def test_without_the_wait_one_ranks_labels_spoil_every_result(several, backend, shift):
    def change(target, **_):
        return {"target": target.roll(1) if shift == 1 else target + shift}

    results = fused(
        **on_last_rank(several, arguments(several, backend=backend, host_sync=False), change)
    )
    assert all(result.isnan().all() for result in results)


def test_gathering_a_shard(several):
    last = several.rank == several.size - 1
    with raises_everywhere(several, ValueError, f"on rank {several.size - 1}: local_rows must be"):
        VocabShard.gather(-1 if last else 4, several.group)
    with raises_everywhere(several, ValueError, "vocab_size is 4 on .* but 5 on"):
        VocabShard.gather(4, several.group, 4 + last)
    with raises_everywhere(several, ValueError, "must cover a vocab_size of 99"):
        VocabShard.gather(4, several.group, 99)


def test_the_modules(several):
    last, place = (
        several.rank == several.size - 1,
        {"group": several.group, "device": several.device},
    )
    embedding, head = VocabParallelEmbedding(16, 8, **place), VocabParallelHead(8, 16, **place)
    ids = torch.arange(5, device=several.device)
    with raises_everywhere(several, ValueError, "ids holds 104 on rank"):
        embedding(ids + 100 * last)
    with raises_everywhere(several, ValueError, "disagree on ids"):
        embedding(ids + last)
    with raises_everywhere(several, ValueError, "the shape of ids"):
        embedding(ids[: 2 + last])
    with raises_everywhere(several, TypeError, "ids must be a tensor"):
        embedding([1, 2] if last else ids)
    with raises_everywhere(several, ValueError, "the shape of hidden"):
        head(torch.zeros(2 + last, 8, device=several.device))
