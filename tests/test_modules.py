"""Test the modules on one device. `ranks/test_modules.py` tests them sharded."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.harness import BF16, DEVICE, FP32, assert_matches, draw, each, error, exact
from vp_xent import VocabParallelEmbedding, VocabParallelHead, reference


def test_weights_are_drawn_as_pytorchs_modules_draw_them():
    torch.manual_seed(0)
    embedding, head = VocabParallelEmbedding(3000, 64).weight, VocabParallelHead(64, 3000).weight
    assert embedding.std().item() == pytest.approx(1, abs=0.01)
    assert head.abs().max().item() == pytest.approx(1 / 8, abs=1e-3)
    assert len(embedding.unique(dim=0)) == len(head.unique(dim=0)) == 3000


def test_state_dicts_are_those_of_pytorchs_modules():
    for ours, theirs in (
        (VocabParallelEmbedding(10, 4), nn.Embedding(10, 4)),
        (VocabParallelHead(4, 10), nn.Linear(4, 10, bias=False)),
        (VocabParallelHead(4, 10, bias=True), nn.Linear(4, 10)),
    ):
        ours.load_state_dict(theirs.state_dict())
        torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
        for twin in copy.deepcopy(ours), pickle.loads(pickle.dumps(ours)):
            assert twin.shard == ours.shard
            assert torch.equal(twin.weight, ours.weight)


def test_modules_can_start_on_the_meta_device():
    torch.manual_seed(0)
    want = VocabParallelHead(4, 10, device=DEVICE, dtype=BF16).weight
    with torch.device("meta"):
        head = VocabParallelHead(4, 10, dtype=BF16)
    torch.manual_seed(0)
    head.to_empty(device=DEVICE).reset_parameters()
    assert torch.equal(head.weight, want)


def test_the_head_gives_a_loss_or_logits():
    hidden, _, target = draw((2, 9), 16, 50)
    head = VocabParallelHead(16, 50, device=DEVICE)
    loss = head(hidden, target, reduction="sum")
    got = loss, *torch.autograd.grad(loss, (hidden, head.weight))
    assert_matches(got, exact(hidden, head.weight, target, 1.0, reduction="sum"), FP32)
    assert torch.equal(head(hidden), F.linear(hidden, head.weight))
    with pytest.raises(TypeError, match="reduction applies to the loss"):
        head(hidden, reduction="sum")


def test_a_rank_one_adapter_on_the_head_gets_its_gradients(backend, schedule):
    class Adapter(nn.Module):
        def __init__(self):
            super().__init__()
            self.up, self.down = nn.Parameter(torch.randn(50, 1)), nn.Parameter(torch.randn(1, 16))

        def forward(self, weight):
            return weight + 0.1 * self.up @ self.down

    hidden, _, target = draw(20, 16, 50)
    head, adapter = VocabParallelHead(16, 50, device=DEVICE), Adapter().to(DEVICE)
    head.weight.requires_grad_(False)
    nn.utils.parametrize.register_parametrization(head, "weight", adapter)
    trained = adapter.up, adapter.down
    got = torch.autograd.grad(head(hidden, target, backend=backend), trained)
    loss = reference.linear_cross_entropy(hidden.double(), head.weight.double(), target)
    for mine, theirs in zip(got, torch.autograd.grad(loss, trained), strict=True):
        assert error(mine, theirs) < 2e-5


@each("bad", 10, -1, -100, -(2**63))
def test_an_id_outside_the_vocabulary(bad):
    embedding = VocabParallelEmbedding(10, 4, device=DEVICE)
    ids = torch.tensor([3, bad], device=DEVICE)
    with pytest.raises(ValueError, match=r"ids holds -?\d+, outside the vocabulary"):
        embedding(ids)
    good, spoilt = embedding(ids, host_sync=False)
    assert torch.equal(good, embedding.weight[3])
    assert spoilt.isnan().all()


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="hidden_size must be at least 1"):
        VocabParallelHead(0, 10)
    with pytest.raises(TypeError, match="dtype must be bfloat16"):
        VocabParallelEmbedding(10, 4, dtype=torch.int32)
    with pytest.raises(TypeError, match="ids must hold class ids"):
        VocabParallelEmbedding(10, 4)(torch.zeros(3))
    with pytest.raises(ValueError, match="whole tensor of 10 rows"):
        VocabParallelHead(4, 10).load_state_dict({"weight": torch.zeros(11, 4)})
