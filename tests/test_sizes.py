"""Test the limits on sizes, and sizes far above the usual."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import vp_xent
from tests.harness import BF16, DEVICE, draw, each, error, leaf, slow
from tests.test_memory import measure
from vp_xent import VocabShard
from vp_xent.cli.forecast import forecast
from vp_xent.planner import MIB


def zeros(*shape, dtype=BF16):
    """Return zeros of any shape, without allocating them."""
    return torch.zeros((), dtype=dtype, device=DEVICE).expand(shape)


def loss(tokens, width, classes):
    inputs = zeros(tokens, width), zeros(classes, width), zeros(tokens, dtype=torch.int8)
    return vp_xent.linear_cross_entropy(*inputs)


OVER = 2**30 + 1
TOO_LARGE = {
    "target has 1073741825 tokens": lambda: loss(OVER, 8, 8),
    "weight has 1073741825 rows": lambda: loss(8, 8, OVER),
    "weight has 1048577 columns": lambda: loss(8, 2**20 + 1, 8),
    "logits has 1073741825 classes": lambda: vp_xent.cross_entropy(zeros(OVER), zeros().long()),
    "logits has 2147483648 tokens": lambda: vp_xent.softmax(zeros(2**16, 4, 2**15), 1),
    "vocab_size must be": lambda: vp_xent.VocabParallelEmbedding(OVER, 2**20),
    "hidden_size must be": lambda: vp_xent.VocabParallelHead(2**20 + 1, 2**30),
    "the sum of local_rows must be": lambda: VocabShard.gather(OVER, None, 8),
}


@each("message", *TOO_LARGE)
def test_a_size_beyond_the_limits_is_rejected_before_any_work(message):
    with pytest.raises(ValueError, match=f"{message}.* at most 10"):
        TOO_LARGE[message]()


def test_too_many_ranks_are_rejected(monkeypatch):
    monkeypatch.setattr("vp_xent.distributed.collectives.size", lambda group: 4097)
    with pytest.raises(ValueError, match="size of group must be at most 4096, got 4097"):
        VocabShard.split(10**6, None)


def test_the_planner_serves_the_limits_themselves():
    assert forecast(2**30, 2**20, 2**30, 2**12).gemms == 3


def test_ids_that_float32_cannot_tell_apart():
    classes = 2**24 + 4
    weight = torch.full((classes, 1), -30.0, device=DEVICE)
    weight[-3], weight[-1] = 0, 1
    hidden, target = leaf(weight.new_ones(1, 1)), torch.tensor([classes - 3], device=DEVICE)
    got = vp_xent.linear_token_stats(hidden, leaf(weight), target, top_k=2)
    assert got.top_ids.tolist() == [[classes - 1, classes - 3]]
    assert error(got.logprob, weight.double().log_softmax(0)[-3]) < 2e-5


@each("reduction", slow("mean"), "none")
def test_ten_times_the_tokens_take_ten_times_the_work_in_the_same_budget(reduction, monkeypatch):
    monkeypatch.setattr("vp_xent.ops.library.is_traced", lambda *_: False)  # to see inside
    options, work = {"reduction": reduction, "memory_budget": 6 * MIB, "backend": "torch"}, []
    for tokens in 1024, 10240:
        inputs = draw(tokens, 32, 4100, ignored=0)
        assert measure(*inputs, **options)[1] <= 6 * MIB
        with FlopCounterMode(display=False) as counter:
            vp_xent.linear_cross_entropy(*inputs, **options).sum().backward()
        work.append(counter.get_total_flops() / (2 * tokens * 32 * 4100))
    assert 2.9 < work[0] < 4.2 and work[1] < (work[0] + 0.1 if reduction == "mean" else 4.2)
