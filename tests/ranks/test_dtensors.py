"""Test DTensor arguments, the modules on a mesh, and FSDP2 on top of them."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import vp_xent
from tests.harness import BF16, FP32, assert_matches, draw, each, error, exact, leaf, whole
from tests.ranks.test_modules import Model
from vp_xent import VocabParallelHead, VocabShard, linear_cross_entropy, reference

PLACEMENTS = {"plain": None, "replicated": Replicate(), "batch": Shard(0), "sequence": Shard(1)}


@pytest.fixture(scope="module")
def mesh(world):
    return DeviceMesh.from_group(world.group, world.device.type)


@pytest.fixture(scope="module")
def square(world):
    if world.size != 4:
        pytest.skip("needs four ranks")
    return init_device_mesh(world.device.type, (2, 2), mesh_dim_names=("dp", "tp"))


def placed(tensor, mesh, placement):
    if placement is None:
        return leaf(tensor)
    return leaf(distribute_tensor(tensor.detach(), mesh, [placement], src_data_rank=None))


@each("classes", 2, 301)
@each("tokens", (12, 12), (1, 7))
@each("placement", *PLACEMENTS)
def test_the_loss_on_dtensors(mesh, placement, tokens, classes):
    """With (1, 7) the slices are uneven or empty. A shift runs across shards, or within them."""
    hidden, weight, target = draw(tokens, 16, classes)
    bias = leaf(torch.linspace(-1, 1, classes).to(weight))
    ramp = torch.linspace(0.5, 2, target.numel()).view(tokens).to(weight)
    options = {"shift": True, "reduction": "none", "token_weight": ramp, "temperature": ramp}
    given = placed(hidden, mesh, PLACEMENTS[placement]), placed(weight, mesh, Shard(0))
    given += (placed(bias, mesh, Shard(0)),)

    shard = VocabShard.split(classes, mesh.get_group())
    loss = linear_cross_entropy(*given[:2], target, bias=given[2], shard=shard, **options)
    loss.backward(ramp - 1)
    assert type(loss) is torch.Tensor
    for each_ in given:
        assert getattr(each_.grad, "placements", None) == getattr(each_, "placements", None)
    got = loss.detach(), *(whole(each_.grad) for each_ in given)
    assert_matches(got, exact(hidden, weight, target, ramp - 1, bias=bias, **options), FP32)


def test_statistics_and_a_gradient_buffer(mesh):
    hidden, weight, target = draw((2, 7), 16, 50)
    options = {"top_k": 3, "candidates": target.abs()[..., None] % 50}
    buffer = placed(torch.ones_like(weight), mesh, Shard(0)).detach()
    got = vp_xent.linear_token_stats(
        placed(hidden, mesh, Shard(1)),
        placed(weight, mesh, Shard(0)),
        target,
        shard=VocabShard.split(50, mesh.get_group()),
        weight_grad_buffer=buffer,
        **options,
    )
    fp64 = leaf(weight.double())
    want = reference.linear_token_stats(hidden.double(), fp64, target, **options)
    for stats in got, want:
        (stats.logprob.sum() + 2 * stats.candidate_logprobs.sum()).backward()
    assert torch.equal(got.top_ids, want.top_ids)
    assert error(got.candidate_logprobs, want.candidate_logprobs) < 2e-5
    assert error(buffer.full_tensor() - 1, fp64.grad) < 2e-5


@each("placement", "replicated", "sequence")
def test_dtensors_compile_whole(mesh, placement, uncached):
    hidden, weight, target = draw((2, 7), 16, 51)
    given = placed(hidden, mesh, PLACEMENTS[placement]), placed(weight, mesh, Shard(0))
    step = torch.compile(linear_cross_entropy, fullgraph=True, dynamic=True, backend="aot_eager")
    loss = step(*given, target, shard=VocabShard.split(51, mesh.get_group()))
    loss.backward()
    got = loss.detach(), *(each_.grad.full_tensor() for each_ in given)
    assert_matches(got, exact(hidden, weight, target, 1.0), FP32)


def test_a_wrong_placement_is_named(several, mesh):
    hidden, weight, target = draw((12, 12), 12, 48)
    rows, shard = placed(weight, mesh, Shard(0)), VocabShard.split(48, mesh.get_group())
    summed = DTensor.from_local(hidden, mesh, [Partial()])
    for message, given, options in [
        ("shard is needed.*FSDP", (hidden, rows), {"shard": None}),
        (r"weight must be placed Shard\(0\)", (hidden, placed(weight, mesh, Shard(1))), {}),
        ("48 rows, but shard has 47", (hidden, rows), {"shard": shard.split(47, shard.group)}),
        ("hidden must be placed", (placed(hidden, mesh, Shard(2)), rows), {}),
        ("hidden must be placed", (summed, rows), {}),
        ("is its mode", (placed(hidden, mesh, Shard(1)), rows), {"hidden_mode": "partial"}),
        ("is its mode", (placed(hidden, mesh, Replicate()), rows), {"hidden_mode": "sequence"}),
        ("ranks disagree", (placed(hidden, mesh, Shard(1)) if several.rank else hidden, rows), {}),
    ]:
        with pytest.raises(ValueError, match=message):
            linear_cross_entropy(*given, target, **{"shard": shard} | options)


def test_an_fsdp_weight_taken_for_a_shard_is_named(several, mesh):
    hidden, _, target = draw(9, 16, 48, seed=several.rank)
    head = fully_shard(torch.nn.Linear(16, 48, device=several.device), mesh=mesh)
    with pytest.raises(ValueError, match=r"ranks disagree on target.*FSDP"):
        linear_cross_entropy(hidden, head.weight, target, shard=VocabShard.split(48, several.group))


class Whole(Model):
    def forward(self, ids, target, through="loss"):
        if through == "loss":
            return self.head(self.features(ids), target)
        return F.cross_entropy(self.head(self.features(ids)).mT, target)


def assert_same(model, dense, value, tolerance):
    for (name, mine), theirs in zip(model.named_parameters(), dense.parameters(), strict=True):
        assert error(whole(value(mine)), value(theirs)) <= tolerance, name


def batch(classes):
    return [draw((4, 9), 1, classes, ignored=0, seed=seed)[2] for seed in (1, 2)]


@each("classes", 2, 1301)
@each("through", "loss", "logits")
def test_modules_on_a_mesh_train_and_clip(world, mesh, through, classes):
    model = copy.deepcopy(Whole(classes, mesh, world.device))
    dense = Whole(classes, None, world.device)
    assert model.head.weight is model.embedding.weight
    assert model.head.weight.placements == model.head.bias.placements == (Shard(0),)
    assert_same(model, dense, torch.Tensor.detach, 0)

    losses = [each_(*batch(classes), through) for each_ in (model, dense.double())]
    sum(losses).backward()
    assert error(*losses) < 2e-5
    norm = vp_xent.clip_grad_norm_(model.parameters(), 0.01, group=world.group)
    assert error(norm, torch.nn.utils.clip_grad_norm_(dense.parameters(), 0.01)) < 2e-5
    assert_same(model, dense, lambda parameter: parameter.grad, 2e-5)
    for group in mesh, None:
        norm = vp_xent.clip_grad_norm_(model.parameters(), math.inf, group=group)
        assert norm.item() == pytest.approx(0.01, rel=1e-4)
    with pytest.raises(ValueError, match="whose group is passed as group"):
        vp_xent.clip_grad_norm_(placed(dense.body.weight, mesh, Shard(0)), math.inf)


def test_modules_on_a_mesh_load_any_state(world, mesh):
    dense = Whole(301, None, world.device, tied=False)
    for group in None, world.group, mesh:
        state = Whole(301, group, world.device, tied=False).state_dict()
        model = Whole(301, mesh, world.device, tied=False, seed=1)
        model.load_state_dict(state)
        assert_same(model, dense, torch.Tensor.detach, 0)
    assert list(model.state_dict()) == list(dense.state_dict())


def sharded_twice(classes, square, device, tied, seed=0):
    model = Whole(classes, square["tp"], device, tied, seed)
    if not tied:
        for unit in model.embedding, model.head:
            fully_shard(unit, mesh=square["dp"])
    return fully_shard(model, mesh=square["dp"])


@each("classes", 300, 301, 302)
@each("tied", True, False)
def test_fsdp_with_tensor_parallelism(world, square, tied, classes):
    model = sharded_twice(classes, square, world.device, tied)
    dense = Whole(classes, None, world.device, tied).double()
    ids, target = batch(classes)
    own = slice(2 * square.get_local_rank("dp"), 2 * square.get_local_rank("dp") + 2)
    loss = model(ids[own], target[own])
    loss.backward()
    dense(ids, target).backward()
    assert error(loss, dense(ids[own], target[own])) < 2e-5
    assert_same(model, dense, lambda parameter: parameter.grad, 2e-5)


@each("classes", 2300, 2301)
def test_fsdp_with_tensor_parallelism_loads_and_initialises(world, square, classes):
    model = sharded_twice(classes, square, world.device, False, seed=1)
    dense = Whole(classes, None, world.device, False)
    model.head.load_state_dict(dense.head.state_dict())
    model.load_state_dict(model.state_dict())
    assert_same(model.head, dense.head, torch.Tensor.detach, 0)
    for each_ in model, dense:  # as after making it on the meta device
        torch.manual_seed(5)
        each_.head.reset_parameters()
    assert_same(model.head, dense.head, torch.Tensor.detach, 0)


def test_the_wrong_dimension_of_a_mesh_is_named(world, square):
    hidden, weight, target = draw(9, 16, 48)
    with pytest.raises(ValueError, match="group must be a 1-D mesh"):
        VocabParallelHead(16, 48, group=square)
    shard = VocabShard.split(48, square.get_group("dp"))
    with pytest.raises(ValueError, match="weight is on a mesh of ranks"):
        linear_cross_entropy(hidden, placed(weight, square["tp"], Shard(0)), target, shard=shard)
    head = fully_shard(VocabParallelHead(16, 48, group=square["tp"]), mesh=square["dp"])
    with pytest.raises(ValueError, match="FSDP"):
        linear_cross_entropy(hidden, head.weight, target, shard=head.shard)


@each("method", "token_stats", "token_loss")
def test_the_heads_methods_under_fsdp(mesh, method):
    """FSDP casts a module's floating-point inputs, which must not reach the per-token tensors."""
    hidden, weight, target = draw((2, 12), 16, 40, BF16)
    head = VocabParallelHead(16, 40, device=hidden.device)
    head.load_state_dict({"weight": weight.detach()})
    fully_shard(head, mesh=mesh, mp_policy=MixedPrecisionPolicy(BF16, FP32))
    ramp = torch.linspace(0.5, 2, 24, device=hidden.device).view(2, 12)

    def function(stats, ramp):
        return ramp * stats.logprob

    if method == "token_stats":
        loss = function(head.token_stats(hidden, target, temperature=ramp), ramp).sum()
    else:
        loss, _ = head.token_loss(hidden, target, function, ramp, temperature=ramp, normalizer=1)
    loss.backward()
    want = exact(hidden, weight, target, -ramp, temperature=ramp, reduction="none")
    assert error(loss, -(ramp * want[0]).sum()) < 2e-5
    assert error(whole(head.weight.grad), want[2]) < 4.5e-3
