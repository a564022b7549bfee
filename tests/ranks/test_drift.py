"""Ranks that have drifted apart get an error on all of them, and rounding raises none."""

import copy
import gc
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.nn.parallel import DistributedDataParallel

import vp_xent
from tests.harness import BF16, DEVICE, FP32, FP64, cannot_take, draw, each, error, leaf, scheduled
from tests.ranks.test_errors import raises_everywhere
from tests.subjects import Subject
from vp_xent.distributed import collectives, rank_check


class Model(nn.Module):
    def __init__(self, group, seed=0, dropout=0.0, sharded_embedding=True):
        super().__init__()
        torch.manual_seed(0)
        self.head = vp_xent.VocabParallelHead(16, 72, group=group)
        self.embedding = vp_xent.VocabParallelEmbedding(
            72, 16, group=group if sharded_embedding else None
        )
        torch.manual_seed(seed)
        self.body = nn.Sequential(nn.Linear(16, 16), nn.Dropout(dropout))
        self.to(DEVICE)

    def forward(self, with_target=True, **options):
        ids = torch.arange(48, device=DEVICE)
        hidden = self.body(self.embedding(ids))
        return self.head(hidden, ids.roll(1) if with_target else None, **options)


@each("with_target", True, False)
@each("cause", "seeds", "dropout")
def test_replicas_that_differ(several, cause, with_target):
    model = Model(several.group, several.rank * (cause == "seeds"), 0.1 * (cause == "dropout"))
    torch.manual_seed(several.rank)
    with raises_everywhere(several, ValueError, "ranks disagree on hidden: rank .'s is about"):
        model(with_target)
    assert model(with_target, host_sync=False).isnan().all()


@pytest.mark.quick
@each("mode", "replicated", "partial")
def test_replicas_may_differ_by_rounding_and_where_they_are_ignored(several, backend, mode):
    subject = Subject("loss", several.group, backend=backend, hidden_mode=mode)
    hidden, target = subject.batch(ignored=0.7)
    hidden.data[:, 3] *= 300
    torch.manual_seed(several.rank)
    own = (hidden * (1 + 2**-8 * torch.randn_like(hidden, dtype=FP32))).to(BF16)
    own = torch.where(target[:, None] < 0, torch.randn_like(own), own)
    assert error(subject.step(own, target)[0], subject.step(hidden, target)[0]) < 0.01
    with raises_everywhere(several, ValueError, "ranks disagree on hidden"):
        subject.step(hidden * (1 + several.rank), target)


def test_replicas_that_pytorchs_clipping_lets_drift(several):
    model = Model(several.group)
    model.head.weight.data *= 1 + 4 * several.rank
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    with raises_everywhere(several, ValueError, "clip with vp_xent.clip_grad_norm_"):
        for _ in range(200):
            optimizer.zero_grad()
            model().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()


@each("sharded_embedding", True, False)
@each("wrapper", "DDP", "fully_shard", "broadcast")
def test_shards_that_are_overwritten(several, wrapper, sharded_embedding):
    model = Model(several.group, sharded_embedding=sharded_embedding)
    if wrapper == "DDP":
        model = DistributedDataParallel(model)
    elif wrapper == "fully_shard":
        fully_shard(model)
    else:
        dist.broadcast(model.head.weight.data, 0)
    with raises_everywhere(several, ValueError, "ranks 0 and 1 hold the same rows.*DDP"):
        model(True)


def test_a_head_of_zeros_trains_and_plain_tensors_may_be_equal(several):
    model = Model(several.group)
    nn.init.zeros_(model.head.weight)
    optimizer, losses = torch.optim.SGD(model.parameters(), 1.0), []
    for _ in range(3):
        losses.append(model())
        losses[-1].backward()
        optimizer.step()
    assert losses[2] < losses[1] < losses[0]
    hidden, weight, target = draw(9, 16, 20)
    shard = vp_xent.VocabShard.split(20 * several.size, several.group)
    got = vp_xent.linear_cross_entropy(hidden, weight, target, shard=shard)
    assert error(got, F.cross_entropy(hidden @ weight.repeat(several.size, 1).T, target)) < 1e-5


class ShardedByHand(nn.Module):
    """Every rank draws its rows from the same seed, which is allowed."""

    def __init__(self, group):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.head = nn.Linear(16, 16), nn.Linear(16, 20)
        self.shard = vp_xent.VocabShard.gather(20, group)
        self.to(DEVICE)

    def forward(self, x, target, dtype=FP32):
        hidden, weight, bias = (each.to(dtype) for each in (self.body(x), *self.head.parameters()))
        return vp_xent.linear_cross_entropy(hidden, weight, target, bias=bias, shard=self.shard)


@pytest.mark.parametrize(
    ("wrapper", "dtype"),
    [
        ("DDP", FP32),
        ("DDP", FP64),
        ("fully_shard", FP32),
        ("fully_shard", FP64),
        ("compiled DDP", FP32),
        ("DDP after a first loss", FP32),
        ("DDP with a frozen head", FP32),
        ("DDP that ignores only the weight", FP32),
    ],
)
def test_a_wrapper_over_the_ranks_of_a_parameter_sharded_by_hand(several, wrapper, dtype):
    model, (x, _, target) = ShardedByHand(several.group), draw(9, 16, 20)
    model.head.requires_grad_("frozen" not in wrapper)
    if "first loss" in wrapper:
        model(x, target)
    if wrapper == "fully_shard":
        fully_shard(model)
    else:
        model._ddp_params_and_buffers_to_ignore = ["head.weight"] * ("ignores" in wrapper)
        model = DistributedDataParallel(model)
    if "compiled" in wrapper:
        torch.compiler.reset()
        model = torch.compile(model, backend="aot_eager")
    with raises_everywhere(
        several, ValueError, r"a \[20.* is sharded over .* takes it for a replica"
    ):
        model(x, target, dtype)


@each("wrapper", "DDP", "fully_shard", "ignored", "frozen, with no broadcast", "frozen, reloaded")
def test_a_wrapper_that_leaves_the_shards_apart_trains(several, alone, wrapper):
    model, (x, _, target) = ShardedByHand(several.group), draw(9, 16, 20)
    want = F.cross_entropy(model.head(model.body(x)).repeat(1, several.size), target)
    if wrapper == "fully_shard":
        fully_shard(model, mesh=DeviceMesh.from_group(alone, several.device.type))
    elif wrapper == "DDP":
        model = DistributedDataParallel(model, process_group=alone)
    elif wrapper == "ignored":
        model._ddp_params_and_buffers_to_ignore = ["head.weight", "head.bias"]
        model = DistributedDataParallel(model)
    else:
        rows = copy.deepcopy(model.head.requires_grad_(False).state_dict())
        model = DistributedDataParallel(model, init_sync="reloaded" in wrapper)
        if "reloaded" in wrapper:
            model.module.head.load_state_dict(rows)
    (got := model(x, target)).backward()
    assert error(got, want) < 1e-5


def test_a_model_built_in_inference_mode_can_be_wrapped(several, alone):
    x, _, target = draw(9, 16, 20)
    with torch.inference_mode():
        model = ShardedByHand(several.group)
        model.head.requires_grad_(False)
        want = F.cross_entropy(model.head(model.body(x)).repeat(1, several.size), target)
        assert error(DistributedDataParallel(model, process_group=alone)(x, target), want) < 1e-5


def test_parameters_can_still_be_swapped_after_ddp_and_a_loss(several, alone):
    """`Module.to` and `load_state_dict` may swap a parameter, which a weak reference forbids."""
    model, (x, _, target) = ShardedByHand(several.group), draw(9, 16, 20)
    with torch.no_grad():
        DistributedDataParallel(model, process_group=alone)(x, target)
    gc.collect()
    for parameter in model.parameters():
        torch.utils.swap_tensors(parameter, nn.Parameter(torch.zeros_like(parameter)))
    assert error(model(x, target), torch.tensor(20.0 * several.size).log().to(x)) < 1e-6


def subject_of(world, name, mode="replicated", **options):
    subject = Subject(name, world.group, FP32, **options)
    if mode == "sequence":
        subject.options_given["hidden_mode"] = mode
    hidden, target = subject.batch(24, ignored=0)
    return subject, hidden.chunk(world.size)[world.rank] if mode == "sequence" else hidden, target


CALLS = [
    *(("loss", mode) for mode in ("replicated", "sequence")),
    *((name, "replicated") for name in ("stats", "sampling")),
]


@pytest.mark.parametrize(("name", "mode"), [*CALLS, ("softmax", "replicated")])
def test_backward_in_another_order(several, name, mode):
    subject, hidden, target = subject_of(several, name, mode)
    states = [leaf(hidden), leaf(-hidden)]
    losses = [subject.function(each, target) for each in states]
    for loss in losses[:: -1 if several.rank == 1 else 1]:
        loss.backward()
    assert all(each.grad[0].isnan().all() for each in states)
    with raises_everywhere(several, RuntimeError, "NaN gradients, since .* different calls"):
        subject.function(hidden, target)


@pytest.mark.quick
@pytest.mark.parametrize(("name", "mode"), CALLS)
def test_backward_at_another_scale(several, name, mode):
    subject, hidden, target = subject_of(several, name, mode)
    hidden = leaf(hidden)
    ((1 + 0.004 * (several.rank % 2)) * subject.function(hidden, target)).backward()
    assert hidden.grad.isfinite().all()
    (2**several.rank * subject.function(hidden, target)).backward()
    assert hidden.grad[0].isnan().all()
    with raises_everywhere(several, RuntimeError, "different grad_outputs.*ShardedGradScaler"):
        vp_xent.clip_grad_norm_(subject.weight, 1.0)


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        pytest.param("loss", "replicated", marks=pytest.mark.quick),
        ("loss", "sequence"),
        ("distillation", "replicated"),
    ],
)
def test_gradient_in_forward_at_another_scale(several, name, mode):
    """Its backward sends nothing, so each rank gets the exact gradients for its own scale."""
    subject, hidden, target = subject_of(several, name, mode, hidden_mode=mode)
    with scheduled("in_forward"):
        _, want, _ = subject.step(hidden, target)  # This scales the loss by 100.
        hidden, loss = leaf(hidden), lambda: subject.function(hidden, target)
        ((1 + 0.004 * (several.rank % 2)) * loss()).backward()
        hidden.grad = None
        (2**several.rank * loss()).backward()
    assert error(hidden.grad, want * 2**several.rank / 100) < 1e-5
    with raises_everywhere(several, RuntimeError, "earlier backward.*ShardedGradScaler"):
        vp_xent.clip_grad_norm_(subject.weight, 1.0)


WITHOUT_A_SUM_OF_DX = {
    "logits": ("logits", {}, True),
    "partial": ("loss", {"hidden_mode": "partial"}, True),
    "partial statistics": ("stats", {"hidden_mode": "partial"}, True),
    "a frozen body": ("loss", {}, False),
}


@each("case", *WITHOUT_A_SUM_OF_DX)
@each("scale", 1e-10, 1e10)
def test_a_backward_without_a_sum_of_dx_at_another_scale(several, backend, case, scale):
    name, options, trains_body = WITHOUT_A_SUM_OF_DX[case]
    subject, hidden, target = subject_of(several, name, backend=backend, **options)
    hidden = hidden.detach().requires_grad_(trains_body)
    (scale * subject.function(hidden, target)).backward()
    (scale * 1.1**several.rank * subject.function(hidden, target)).backward()
    # This call's wait reads the stamp, and the next call sends it.
    (scale * 1.1**several.rank * subject.function(hidden, target)).backward()
    with raises_everywhere(several, RuntimeError, "earlier backward.*different grad_outputs"):
        subject.function(hidden, target)
    assert subject.function(hidden, target).isfinite()  # The fault is reported only once.


@each("fault", "own tokens only", "opposite signs")
def test_grad_outputs_of_one_norm_on_existing_logits(several, fault):
    subject, hidden, target = subject_of(several, "logits", reduction="none")
    losses = subject.function(hidden, target)
    if fault == "own tokens only":
        losses.chunk(several.size)[several.rank].sum().backward()
    else:
        ((-1) ** several.rank * losses.sum()).backward()
    with raises_everywhere(several, RuntimeError, "earlier backward.*different grad_outputs"):
        vp_xent.clip_grad_norm_(subject.weight, 1.0)


def test_a_loss_reads_nothing_from_the_device_before_it_sends_its_header(several):
    subject, hidden, target = subject_of(several, "loss", hidden_mode="partial")
    subject.step(hidden, target)
    events, read, gather = [], rank_check._HostCopy.read, collectives.all_gather
    with (
        mock.patch.object(rank_check._HostCopy, "read", lambda x: events.append("read") or read(x)),
        mock.patch.object(
            collectives, "all_gather", lambda *x: events.append("send") or gather(*x)
        ),
    ):
        subject.function(hidden, target)
    assert events[:3] == ["send", "read", "read"]  # the header, and then the deferred stamp


def test_what_may_differ_in_a_backward_that_sends_nothing(several):
    """The order and an ignored token's `grad_output` may differ, and a rank may run one alone."""
    subject = Subject("logits", several.group, FP32, reduction="none")
    hidden, target = subject.batch(24, ignored=0.5)
    _, _, want = subject.step(hidden, target, lambda *batch: subject.function(*batch).sum())
    subject.weight.grad = None
    losses = [(scale, subject.function(hidden, target)) for scale in (1.0, 99.0)]
    for scale, loss in losses[:: -1 if several.rank == 1 else 1]:
        loss.backward(torch.where(target < 0, 1e3 * several.rank, scale))
    assert error(subject.weight.grad, want) < 1e-5

    for everyone_follows in True, False:
        loss = subject.function(hidden, target).sum()
        if several.rank == 0:
            torch.autograd.grad(loss, subject.weight, retain_graph=True)
        if everyone_follows:
            loss.backward()
    assert vp_xent.clip_grad_norm_(subject.weight, 1.0).isfinite()


@each("sharded", False, True)
@cannot_take("recomputed", "chunked")
def test_a_grad_scaler_after_an_overflow_on_one_rank(several, schedule, sharded):
    model = Model(several.group)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    scaler = ShardedGradScaler(DEVICE) if sharded else torch.amp.GradScaler(DEVICE)

    def train():
        for step in range(3):
            optimizer.zero_grad()
            scaler.scale(model()).backward()
            if step == 0 and several.rank == 1:
                model.head.weight.grad[0, 0] = torch.inf
            scaler.step(optimizer)
            scaler.update()

    if sharded:
        train()
    else:
        with raises_everywhere(several, RuntimeError, "use ShardedGradScaler"):
            train()
    assert all(each.isfinite().all() for each in model.parameters())


@each("mode", "replicated", "sequence")
@cannot_take("recomputed", "chunked")
def test_a_collective_that_is_aborted_leaves_nothing_believable(several, schedule, mode):
    """As NCCL does on an abort, each collective in turn returns without writing its output."""
    subject, hidden, target = subject_of(several, "loss", mode)
    done = mock.Mock()

    def attempt(aborted):
        sent = []

        def unless_aborted(collective):
            def send(*arguments, **named):
                sent.append(collective)
                return done if len(sent) == aborted else collective(*arguments, **named)

            return send

        with (
            mock.patch.object(collectives, "_all_gather", unless_aborted(collectives._all_gather)),
            mock.patch.object(
                collectives, "_reduce_scatter", unless_aborted(collectives._reduce_scatter)
            ),
            mock.patch.object(dist, "all_reduce", unless_aborted(dist.all_reduce)),
        ):
            return subject.step(hidden, target), len(sent)

    count = attempt(0)[1]
    with raises_everywhere(several, RuntimeError, "a collective was aborted"):
        attempt(1)
    for aborted in range(2, count + 1):
        (loss, grad_hidden, _), _ = attempt(aborted)
        nan = torch.stack([loss.isnan(), grad_hidden.isnan().any()]).float()
        dist.all_reduce(nan)  # in sequence mode, a chunk's tokens may all be another rank's
        assert nan.any()
        if not nan[0]:
            with raises_everywhere(several, RuntimeError, "its collective was aborted"):
                subject.function(hidden, target)


def test_an_embedding_whose_sum_is_aborted(several):
    model = Model(several.group)
    with mock.patch.object(dist, "all_reduce"):
        assert model.embedding(torch.arange(5, device=DEVICE)).isnan().all()


def test_ranks_that_weight_other_tokens(several):
    subject, hidden, target = subject_of(several, "loss", reduction="none")
    hidden, advantages = leaf(hidden), torch.tensor([1.0, -1.0], device=DEVICE).repeat(12)
    (subject.function(hidden, target) * advantages.roll(several.rank)).sum().backward()
    assert hidden.grad.isnan().all()
    with raises_everywhere(several, RuntimeError, "different grad_outputs"):
        subject.function(hidden, target)
