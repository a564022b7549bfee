"""Clipping, the losses and the optimizer's checkpoints all recognise a sharded parameter."""

import copy
import io
import math
import os
import shutil
import tempfile
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch import nn
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint

from tests.harness import (
    FP32,
    FP64,
    assert_matches,
    assert_same_bits,
    draw,
    each,
    error,
    exact,
    slow,
)
from tests.ranks.test_modules import Model, assert_is_shard_of
from tests.recipes import code_of
from vp_xent import (
    VocabParallelHead,
    VocabShard,
    clip_grad_norm_,
    linear_cross_entropy,
    linear_token_stats,
)
from vp_xent.compat import liger, unsloth, verl

pytestmark = pytest.mark.filterwarnings(
    "ignore:torch.distributed is disabled", "ignore:The .grad attribute"
)

OPTIMIZERS = {
    "AdamW": lambda given: torch.optim.AdamW(given, 0.01, foreach=True),
    "SGD": lambda given: torch.optim.SGD(given, 0.1, momentum=0.9),
    "NAdam": lambda given: torch.optim.NAdam(given, 0.01),
    "Adagrad": lambda given: torch.optim.Adagrad(given, 0.01, eps=1e-4),  # has state from the start
    "Adafactor": lambda given: torch.optim.Adafactor(given, 0.01),
}


@pytest.fixture
def folder(world):
    """Return one folder that all ranks see."""
    names = [tempfile.mkdtemp() if world.rank == 0 else None]
    dist.broadcast_object_list(names, group=world.group, device=world.device)
    yield names[0]
    dist.all_reduce(done := torch.zeros(1, device=world.device), group=world.group)
    done.item()  # NCCL returns before the other ranks have arrived.
    if world.rank == 0:
        shutil.rmtree(names[0])


def mesh_of(world):
    return DeviceMesh.from_group(world.group, world.device.type)


def forward_backward(model, seed=0):
    classes = model.head.vocab_size
    ids, target = (draw(9, 1, classes, ignored=0, seed=2 * seed + i)[2] for i in (0, 1))
    model.zero_grad()
    model.head(model.features(ids), target, z_loss=0.1, backend="torch").backward()


def start(name, classes, group, device, seed=0, dtype=FP64):
    model = Model(classes, group, device, seed=seed).to(dtype)
    return model, OPTIMIZERS[name](model.parameters())


def train(model, optimizer, steps):
    for step in steps:
        forward_backward(model, step)
        optimizer.step()


def state_of(model, optimizer, options=None):
    states = get_state_dict(model, optimizer, options=options)
    return dict(zip(("model_state_dict", "optim_state_dict"), states, strict=True))


def resume(model, optimizer, folder, options=None, **how):
    state = state_of(model, optimizer, options)
    dcp.load(state, checkpoint_id=folder, **how)
    set_state_dict(model, optimizer, **state, options=options)


def through_a_file(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()))


@each("flat", False, True)
@each("name", *OPTIMIZERS)
def test_a_resumed_optimizer_goes_on_bit_for_bit(world, folder, name, flat):
    options = StateDictOptions(flatten_optimizer_state_dict=flat)
    unbroken, resumed = (start(name, 31, world.group, world.device, seed, FP32) for seed in (0, 1))
    train(*unbroken, range(2))
    dcp.save(state_of(*unbroken, options), checkpoint_id=folder)
    resume(*resumed, folder, options)
    for run in unbroken, resumed:
        train(*run, range(2, 4))
    assert_same_bits(resumed[0].parameters(), unbroken[0].parameters())
    assert {type(each) for each in resumed[0].parameters()} == {nn.Parameter}


@each("classes", 1, 31)  # with one class, all shards but the first are empty
@each("name", "AdamW", "NAdam")
def test_optimizer_state_moves_to_one_device_and_back(world, folder, name, classes):
    unbroken = start(name, classes, None, world.device)
    train(*unbroken, range(6))
    first, last = (start(name, classes, world.group, world.device, seed) for seed in (0, 1))
    train(*first, range(2))
    dcp.save(state_of(*first), checkpoint_id=f"{folder}/sharded")
    alone = start(name, classes, None, world.device, seed=2)
    resume(*alone, f"{folder}/sharded", no_dist=True)
    train(*alone, range(2, 4))
    dcp.save(state_of(*alone), checkpoint_id=f"{folder}/whole")
    resume(*last, f"{folder}/whole")
    train(*last, range(4, 6))
    assert_is_shard_of(last[0], unbroken[0], torch.Tensor.detach, 1e-9)


def test_state_that_cannot_be_resharded_raises(several, folder):
    sharded, alone = (
        start("Adafactor", 31, each, several.device) for each in (several.group, None)
    )
    train(*sharded, range(1))
    dcp.save(state_of(*sharded), checkpoint_id=folder)
    with pytest.raises(CheckpointException, match=r"Missing key.*row_var"):
        resume(*alone, folder, no_dist=True)
    saved = sharded[1].state_dict()
    saved["state"][0]["col_var"] = {"rows of rank 7 of 8": torch.zeros(1, 64)}
    with pytest.raises(ValueError, match="col_var is for the rows of rank 7 of 8"):
        sharded[1].load_state_dict(saved)
    assert sharded[1].state[sharded[0].head.weight]["col_var"].any()


@each("layout", "plain local tensors", "state_dict")
@each("name", "AdamW", "Adafactor")
def test_a_file_for_each_rank_resumes(world, name, layout):
    unbroken, resumed = (start(name, 31, world.group, world.device, seed) for seed in (0, 1))
    train(*unbroken, range(2))
    saved = unbroken[1].state_dict()
    if layout == "plain local tensors":  # as PyTorch packs it, and as earlier releases saved it
        saved["state"] = dict(enumerate(map(unbroken[1].state.get, unbroken[0].parameters())))
    resumed[0].load_state_dict(unbroken[0].state_dict())
    resumed[1].load_state_dict(through_a_file(saved))
    for run in unbroken, resumed:
        train(*run, range(2, 4))
    assert_same_bits(resumed[0].parameters(), unbroken[0].parameters())


@pytest.mark.filterwarnings("ignore:.*(TorchScript|torch.jit.*).*deprecated")
def test_zero_redundancy_resumes_from_a_file_for_each_rank(world, alone):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    unbroken, resumed = (
        (model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, alone))
        for model in (Model(31, world.group, world.device, seed=seed) for seed in (0, 1))
    )
    train(*unbroken, range(2))
    unbroken[1].consolidate_state_dict()
    for mine, theirs in zip(resumed, unbroken, strict=True):
        mine.load_state_dict(through_a_file(theirs.state_dict()))
    for run in unbroken, resumed:
        train(*run, range(2, 4))
    assert_same_bits(resumed[0].parameters(), unbroken[0].parameters())


def test_a_whole_models_optimizer_state_loads(world):
    whole, sharded = (start("AdamW", 31, group, world.device) for group in (None, world.group))
    train(*whole, range(2))
    for mine, theirs in zip(sharded, whole, strict=True):
        mine.load_state_dict(through_a_file(theirs.state_dict()))
    for run in whole, sharded:
        train(*run, range(2, 4))
    assert_is_shard_of(sharded[0], whole[0], torch.Tensor.detach, 1e-9)


def rebuilt(model, how, world):
    if how == "to":
        return model.to(FP64).to(FP32)
    if how == "parametrized deepcopy":
        parametrize.register_parametrization(model.head, "weight", nn.Identity())
    if how.endswith("deepcopy"):
        return copy.deepcopy(model)
    if how == "new parameter":
        model.head.weight = nn.Parameter(model.head.weight.detach().clone())
        return model
    empty = Model(31, world.group, "meta", tied=False)
    if how == "to_empty":
        empty.to_empty(device=world.device)
    empty.load_state_dict(model.state_dict(), assign=how == "assign")
    return empty


@each("how", "to", "deepcopy", "parametrized deepcopy", "new parameter", "to_empty", "assign")
def test_clipping_finds_the_shards_and_their_group(world, how):
    model, whole = (Model(31, group, world.device, tied=False) for group in (world.group, None))
    model = rebuilt(model, how, world)
    for each_ in model, whole.double():
        forward_backward(each_)
    want = torch.nn.utils.clip_grad_norm_(whole.parameters(), 0.01)
    for group in world.group, mesh_of(world):
        assert error(clip_grad_norm_(model.parameters(), math.inf, group=group), want) < 2e-5
    assert error(clip_grad_norm_(model.parameters(), 0.01), want) < 2e-5
    assert error(model.body.weight.grad, whole.body.weight.grad) < 2e-5


def test_compiled_clipping_finds_the_shards(world):
    model = Model(31, world.group, world.device)
    forward_backward(model)
    clip = torch.compile(clip_grad_norm_, fullgraph=True, backend="aot_eager")
    assert clip(list(model.parameters()), math.inf) == clip_grad_norm_(model.parameters(), math.inf)


def test_clipping_over_other_ranks_than_the_shards_raises(several, alone):
    with pytest.raises(ValueError, match="a module is sharded over a group of ranks"):
        clip_grad_norm_(Model(31, several.group, several.device).parameters(), 1, group=alone)


def test_a_mesh_stands_for_its_group(world):
    want = VocabShard.split(31, world.group)
    assert VocabShard.split(31, mesh_of(world)) == want
    assert VocabShard.gather(want.stop - want.start, mesh_of(world)) == want


def heads(world, group=None):
    """Return a sharded head, the whole weight, and a batch with all labels in the first shard."""
    made = []
    for each_ in group or world.group, None:
        torch.manual_seed(0)
        made.append(VocabParallelHead(16, 31, group=each_, device=world.device))
    hidden, _, target = draw(9, 16, 4, ignored=0)
    return made[0], made[1].weight, hidden, target


LOSSES = {
    "loss": linear_cross_entropy,
    "stats": lambda *given: -linear_token_stats(*given).logprob.mean(),
    "liger": lambda h, w, y: liger.LigerFusedLinearCrossEntropyLoss()(w, h, y),
    "unsloth": lambda h, w, y: unsloth.unsloth_fused_ce_loss(
        None, h, w, None, y, shift_labels=False
    ),
    "verl": lambda *given: -verl.linear_cross_entropy(*given, reduction="mean")[0],
    "compiled": torch.compile(linear_cross_entropy, fullgraph=True, backend="aot_eager"),
}


@each("name", *LOSSES)
def test_a_loss_finds_the_shard(world, name):
    # A whole weight of the shard's shape comes first, so that a compiled graph could be reused.
    head, weight, hidden, target = heads(world)
    own, head = nn.Parameter(head.weight.detach().clone()), None
    assert error(LOSSES[name](hidden, own, target), exact(hidden, own, target)[0]) < 2e-5
    head, want = heads(world)[0], exact(hidden, weight, target, 1.0)
    loss = LOSSES[name](hidden, head.weight, target)
    loss.backward()
    rows = want[2][head.shard.start : head.shard.stop]
    assert_matches((loss, hidden.grad, head.weight.grad), (*want[:2], rows), FP32)


def test_a_loss_finds_the_shard_of_a_module_on_a_mesh(world):
    head, weight, hidden, target = heads(world, mesh_of(world))
    want = exact(hidden, weight, target)[0]
    assert error(linear_cross_entropy(hidden, head.weight, target), want) < 2e-5


DERIVED = {
    "detach": lambda w: w.detach(),
    "data": lambda w: w.data,
    "cast": lambda w: w.bfloat16().float(),
    "normalized": lambda w: 3 * F.normalize(w),
}


@each("where", "eager", "in the graph", "before the graph")
@each("name", *DERIVED)
def test_a_loss_finds_the_shard_of_a_derived_weight(world, name, where):
    (head, weight, hidden, target), derive = heads(world), DERIVED[name]
    torch.compiler.reset()

    def loss_of(given):
        return linear_cross_entropy(
            hidden, derive(given) if where == "in the graph" else given, target
        )

    step = loss_of if where == "eager" else torch.compile(loss_of, backend="aot_eager")
    if where == "in the graph" and name in ("detach", "data"):
        with pytest.raises(RuntimeError, match="made from a sharded parameter"):
            step(head.weight)
        return
    loss = step(head.weight if where == "in the graph" else derive(head.weight))
    assert error(loss, exact(hidden, derive(weight), target)[0]) < 2e-5


def test_a_whole_head_on_a_sharded_embedding_stays_whole(world):
    """This holds even if it is made from the embedding's output."""
    model = Model(36, world.group, world.device)  # 1 to 4 ranks get equal shards.
    ids = torch.arange(36, device=world.device)
    hidden, _, target = draw(9, 64, 4, ignored=0)
    for function in linear_cross_entropy, torch.compile(linear_cross_entropy, backend="aot_eager"):
        if world.size > 1:  # With the shape of the embedding's shard, it could be either.
            with pytest.raises(ValueError, match="If it is whole, pass"):
                function(hidden, model.embedding(ids[: len(model.embedding.weight)]), target)
        weight = model.embedding(ids)
        assert error(function(hidden, weight, target), exact(hidden, weight, target)[0]) < 2e-5


def test_a_sharded_weight_with_a_shard_of_one_device_raises(several):
    head, _, hidden, target = heads(several)
    shard = VocabShard.split(len(head.weight), None)
    with pytest.raises(ValueError, match=f"weight is sharded over {several.size} ranks"):
        linear_cross_entropy(hidden, head.weight, target, shard=shard)


def test_a_head_that_fsdp_shards_again_is_not_clipped_by_its_piece(several, alone):
    head, _, hidden, target = heads(several)
    fully_shard(head, mesh=DeviceMesh.from_group(alone, several.device.type))
    head(hidden, target).backward()
    with pytest.raises(ValueError, match="a DTensor in parameters is on a mesh of ranks"):
        clip_grad_norm_(head.parameters(), 1)


def test_a_tagged_parameter_pickles_as_its_values(world):
    head, _, hidden, target = heads(world)
    loaded = through_a_file(head.weight)
    assert type(loaded) is nn.Parameter and torch.equal(loaded, head.weight)
    assert linear_cross_entropy(hidden, loaded, target, shard=head.shard) == head(hidden, target)


def test_a_buffer_serves_the_weight_that_fsdp_gathers(world):
    torch.manual_seed(0)
    head, (hidden, _, target) = VocabParallelHead(16, 31, device=world.device), draw(9, 16, 31)
    want, buffer = exact(hidden, head.weight, target, 1.0)[2], torch.zeros_like(head.weight)
    fully_shard(head, mesh=mesh_of(world))(hidden, target, weight_grad_buffer=buffer).backward()
    assert error(buffer, want) < 2e-5


def test_the_training_loop_in_the_docs(world, folder):
    loop = code_of("docs/training.md")["train"]
    unbroken = loop(world.group, world.device, f"{folder}/unbroken", steps=6, save_every=3)
    assert unbroken[-1] < unbroken[0]
    loop(world.group, world.device, f"{folder}/broken", steps=4, save_every=3)
    assert (
        loop(world.group, world.device, f"{folder}/broken", steps=6, save_every=3) == unbroken[3:]
    )
    alone = loop(None, world.device, f"{folder}/alone", steps=6, save_every=7)
    assert unbroken == pytest.approx(alone, rel=1e-4)


class RoundThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, weight):
        return weight.bfloat16().float()

    @staticmethod
    def backward(ctx, grad_output):
        return grad_output


COPIES = {
    "no gradient": torch.no_grad()(F.normalize),
    "deepcopy": copy.deepcopy,
    "custom function": RoundThrough.apply,
}


@each("compiled", False, True)
@each("how", *COPIES)
@pytest.mark.filterwarnings("ignore:The .grad attribute")
def test_a_copy_that_cannot_be_traced_does_not_pass_for_whole(several, how, compiled):
    head = VocabParallelHead(16, 24 * several.size, group=several.group, device=several.device)
    hidden, _, target = draw(9, 16, 24)
    weight, loss = COPIES[how](head.weight), linear_cross_entropy
    if compiled:
        torch.compiler.reset()
        loss = torch.compile(loss, backend="aot_eager")
    with pytest.raises(ValueError, match="If it is a copy, pass that module's shard"):
        loss(hidden, weight, target)
    got = loss(hidden, weight, target, shard=VocabShard.split(24, None))
    assert error(got, exact(hidden, weight, target)[0]) < 2e-5


@each("how", "eager", "cast", "aot_eager", "checkpointed", slow("inductor"))
def test_clipping_sums_the_parts_of_a_parameter_that_came_with_a_shard(world, how):
    hidden, weight, target = draw(9, 16, 50)
    shard, dtype = VocabShard.split(50, world.group), FP64 if how == "cast" else FP32
    want = exact(hidden, weight, target, 1.0)[2].norm()

    def loss(own):
        return linear_cross_entropy(hidden.detach().to(dtype), own.to(dtype), target, shard=shard)

    step = partial(checkpoint, loss, use_reentrant=False) if how == "checkpointed" else loss
    if how not in ("eager", "cast"):
        torch.compiler.reset()
        step = torch.compile(step, backend=how.replace("checkpointed", "aot_eager"))
    for _ in range(2):  # The second parameter finds the graph compiled.
        step(own := nn.Parameter(weight.detach()[shard.start : shard.stop].clone())).backward()
        assert error(clip_grad_norm_(own, 1.0), want) < 2e-5


def test_a_whole_parameter_that_came_with_a_shard_by_mistake_stays_whole(several):
    hidden, weight, target = draw(9, 16, 50)
    whole = nn.Parameter(weight.detach())
    with pytest.raises(ValueError, match="weight"):
        linear_cross_entropy(hidden, whole, target, shard=VocabShard.split(50, several.group))
    whole.grad = torch.ones_like(whole)
    assert error(clip_grad_norm_(whole, math.inf), whole.grad.norm()) < 1e-6


@each("classes", 1, 48)  # with one class, all shards but the first are empty
@each("part", "weight", "moments", "master copy", "sharded again")
def test_a_checkpoint_that_would_drop_a_ranks_rows_is_not_written(
    several, alone, folder, part, classes
):
    head = VocabParallelHead(16, classes, group=several.group, device=several.device)
    own = nn.Parameter(head.weight.detach().clone())
    data_parallel = DeviceMesh.from_group(alone, several.device.type)
    own.grad, optimizer = own.detach(), torch.optim.AdamW([own], 0)
    optimizer.step()
    tensors = {
        "weight": own,
        "moments": optimizer.state_dict(),
        "master copy": head.weight.detach().to("cpu", FP64),
        "sharded again": DTensor.from_local(own.detach(), data_parallel, [Shard(0)]),
    }
    with pytest.raises(CheckpointException, match=f"{part}.* holds different rows"):
        dcp.save({part: tensors[part]}, checkpoint_id=folder)
    assert not os.listdir(folder)


def test_a_checkpoint_tells_shards_from_one_seed_apart_once_they_have_trained(several, folder):
    hidden, weight, target = draw(9, 16, 20)
    own, shard = nn.Parameter(weight.detach()), VocabShard.gather(20, several.group)
    linear_cross_entropy(hidden, own, target, shard=shard).backward()
    torch.optim.SGD([own], 1e-3).step()
    staged = own.detach().clone()  # as `async_save` copies it
    staged[0, 0] = torch.nan
    with pytest.raises(CheckpointException, match="weight holds different rows"):
        dcp.save({"weight": staged}, checkpoint_id=folder)


def test_a_view_of_a_parameter_that_has_been_updated_since_is_a_weight(world):
    head, whole, hidden, target = heads(world)
    with torch.no_grad():
        own, every = whole[head.shard.start : head.shard.stop], whole[:]
        want = exact(hidden, whole.mul_(0.9), target)[0]
        assert error(linear_cross_entropy(hidden, own, target, shard=head.shard), want) < 2e-5
        assert error(linear_cross_entropy(hidden, every, target), want) < 2e-5


def test_a_checkpoint_takes_replicas_and_a_key_for_each_rank(world, folder):
    head = VocabParallelHead(13, 48, group=world.group, device=world.device)
    own, replica = head.weight.detach().clone(), torch.ones_like(head.weight) + 0.01 * world.rank
    saved = {f"rows of rank {world.rank}": own, "replica": replica}
    running_mean = torch.full((len(own),), float(world.rank))  # Each rank has its own.
    dcp.save(saved | {"running_mean": running_mean}, checkpoint_id=folder)
    dcp.load(loaded := {key: torch.zeros_like(own) for key in saved}, checkpoint_id=folder)
    assert torch.equal(loaded[f"rows of rank {world.rank}"], own)
    assert error(loaded["replica"], replica) < 0.04


def test_weight_norm_keeps_the_sharding(world, folder):
    def build(group):
        torch.manual_seed(0)
        head = VocabParallelHead(16, 50, group=group, device=world.device, dtype=FP64)
        head = nn.utils.parametrizations.weight_norm(head)
        return head, torch.optim.AdamW(head.parameters(), 0.1)

    def step(head, optimizer):
        optimizer.zero_grad()
        hidden, _, target = draw(9, 16, 50, FP64)
        (loss := head(hidden, target)).backward()
        norm = clip_grad_norm_(head.parameters(), 0.1)
        optimizer.step()
        return torch.stack([loss.detach(), norm])

    whole, sharded, resumed = build(None), build(world.group), build(world.group)
    assert error(step(*sharded), step(*whole)) < 1e-9
    dcp.save(state_of(*sharded), checkpoint_id=folder)
    resume(*resumed, folder)
    assert (
        error(
            torch.stack([step(*resumed), step(*resumed)]), torch.stack([step(*whole), step(*whole)])
        )
        < 1e-9
    )
