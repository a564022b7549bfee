"""Compare the sharded modules with the same modules on one device."""

import copy
import io

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

from tests.harness import BF16, FP32, assert_matches, draw, each, error, exact
from vp_xent import VocabParallelEmbedding, VocabParallelHead, reference


class Model(nn.Module):
    def __init__(self, classes, group, device, tied=True, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.embedding = VocabParallelEmbedding(classes, 64, group=group, device=device)
        self.body = nn.Linear(64, 64, device=device)
        self.head = VocabParallelHead(64, classes, bias=True, group=group, device=device)
        if tied:
            self.head.weight = self.embedding.weight

    def features(self, ids):
        return self.body(self.embedding(ids)) / 4


def assert_is_shard_of(model, whole, value, tolerance):
    rows = slice(model.head.shard.start, model.head.shard.stop)
    for (name, mine), theirs in zip(model.named_parameters(), whole.parameters(), strict=True):
        want = value(theirs) if name.startswith("body") else value(theirs)[rows]
        assert error(value(mine), want) <= tolerance, name


def test_the_same_seed_gives_the_same_model(world):
    model, whole = (Model(2500, group, world.device, False) for group in (world.group, None))
    assert_is_shard_of(model, whole, torch.Tensor.detach, 0)
    assert not torch.equal(
        Model(2500, None, world.device, seed=1).embedding.weight, whole.embedding.weight
    )


@each("classes", 2, 301)
@each("tied", True, False)
@each("through", "loss", "logits")
def test_gradients_reach_the_embedding_once(world, through, tied, classes):
    model = copy.deepcopy(Model(classes, world.group, world.device, tied))
    whole = Model(classes, None, world.device, tied).double()
    ids, target = (draw((2, 9), 1, classes, ignored=0, seed=seed)[2] for seed in (1, 2))
    options = {"logit_scale": 0.5, "softcap": 3.0, "temperature": 0.8}
    if through == "loss":
        loss = model.head(model.features(ids), target, **options)
    else:
        loss = F.cross_entropy(model.head(model.features(ids), **options).mT, target)
    hidden = whole.body(F.embedding(ids, whole.embedding.weight)) / 4
    want = reference.linear_cross_entropy(
        hidden, whole.head.weight, target, bias=whole.head.bias, **options
    )
    loss.backward()
    want.backward()
    assert error(loss, want) < 2e-5
    assert_is_shard_of(model, whole, lambda parameter: parameter.grad, 2e-5)


def test_a_16_bit_embedding_is_exact(world):
    model, whole = (Model(301, group, world.device).to(BF16) for group in (world.group, None))
    ids = torch.arange(301, device=world.device)
    assert torch.equal(model.embedding(ids), whole.embedding.weight)


@each("classes", 2, 301)
def test_state_dicts_hold_dtensors_and_load_those_or_whole_tensors(world, classes):
    whole = Model(classes, None, world.device, tied=False)
    state = Model(classes, world.group, world.device, tied=False).state_dict()
    assert list(state) == list(whole.state_dict())
    weight = state["head.weight"]
    assert isinstance(weight, DTensor)
    assert (weight.shape, weight.placements) == ((classes, 64), (Shard(0),))
    assert torch.equal(weight.full_tensor(), whole.head.weight)
    assert torch.equal(state["head.bias"].full_tensor(), whole.head.bias)

    replicated = distribute_tensor(whole.head.weight.detach(), weight.device_mesh, [Replicate()])
    for saved in state, whole.state_dict(), state | {"head.weight": replicated}:
        model = Model(classes, world.group, world.device, tied=False, seed=1)
        model.load_state_dict(saved)
        assert_is_shard_of(model, whole, torch.Tensor.detach, 0)


def test_one_ranks_file_is_not_anothers(several):
    model, file = Model(300, several.group, several.device), io.BytesIO()
    torch.save(model.state_dict(), file)
    files = [file.getvalue()]
    dist.broadcast_object_list(files, group=several.group, device=several.device)
    model.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    if several.rank:
        with pytest.raises(ValueError, match="holds another rank's rows"):
            model.load_state_dict(torch.load(io.BytesIO(files[0])))


def test_a_head_as_its_own_fsdp_unit_where_one_rank_has_no_valid_token(world, backend):
    torch.manual_seed(0)
    head = VocabParallelHead(64, 50, device=world.device)
    weight = head.weight.detach().clone().requires_grad_()
    fully_shard(head, mesh=DeviceMesh.from_group(world.group, world.device.type))
    head.load_state_dict(head.state_dict())

    hidden, _, target = draw(3, 64, 50, ignored=1.1 * (world.rank == 0), seed=world.rank)
    loss = head(hidden, target, backend=backend)
    loss.backward()
    want = exact(hidden, weight, target, 1.0)
    dist.all_reduce(want[2])
    got = loss.detach(), hidden.grad, head.weight.grad.full_tensor() * world.size
    assert_matches(got, want, FP32)
