"""Define the whole workloads that take a shard. A `group` of `None` is one device."""

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.testing import assert_close

import vp_xent
from tests.harness import DEVICE, FP16, error, leaf
from tests.logit_cases import draw_logits, own_classes

FULL_SIZE = DEVICE == "cuda"


def check_stability(group, backend):
    shape = (4096, 50257) if FULL_SIZE else (8, 1301)
    shard = vp_xent.VocabShard.split(shape[1], group)
    options = {"shard": shard, "backend": backend}
    logits, target = draw_logits(shape, spread=1.0)
    logits = (logits.detach() * 2**12).round() / 2**12  # so that adding 100 is exact
    own = own_classes(logits, shard)

    assert torch.equal(vp_xent.softmax(own + 100, **options), vp_xent.softmax(own, **options))
    want = own_classes(logits.double().softmax(1), shard).float()
    assert_close(vp_xent.softmax(own + 100, **options), want, rtol=5e-6, atol=0)

    own, whole = leaf(own * 1000), leaf(logits * 1000)
    got, want = vp_xent.cross_entropy(own, target, **options), F.cross_entropy(whole, target)
    torch.autograd.backward([got, want])
    assert_close(got, want)
    assert_close(own.grad, own_classes(whole.grad, shard), rtol=1e-5, atol=1e-6 / shape[0])

    def others():
        replicated, frozen = leaf(torch.ones(3, device=DEVICE)), torch.ones(3, device=DEVICE)
        replicated.grad = torch.full_like(frozen, whole.grad.abs().max())
        return [frozen, replicated]

    ours, theirs = [own, *others()], [whole, *others()]
    norm = vp_xent.clip_grad_norm_(ours, 0.01, sharded=[own], group=group)
    assert_close(norm, torch.nn.utils.clip_grad_norm_(theirs, 0.01), rtol=1e-5, atol=0)
    assert norm > 0.01 and ours[1].grad is None
    assert error(own.grad, own_classes(whole.grad, shard)) < 1e-5
    assert error(ours[2].grad, theirs[2].grad) < 1e-5


def check_tied_head(group, backend, master_gradients):
    torch.manual_seed(0)
    table, mixer = torch.randn(2, 64, 64, device=DEVICE) / 8
    ids = torch.randint(64, (4, 32), device=DEVICE)
    target, steps = (5 * ids + 1) % 64, 30 if FULL_SIZE or backend == "torch" else 4
    place = {"group": group, "device": DEVICE, "dtype": FP16 if master_gradients else None}
    embedding = vp_xent.VocabParallelEmbedding(64, 64, **place)
    head = vp_xent.VocabParallelHead(64, 64, **place)
    head.weight = embedding.weight
    rows = slice(head.shard.start, head.shard.stop)

    def fused(weight, mixer, buffer):
        hidden = 8 * F.linear(embedding(ids), mixer).tanh()
        return head(hidden, target, weight_grad_buffer=buffer, backend=backend)

    def unfused(weight, mixer, buffer):
        hidden = 8 * F.linear(F.embedding(ids, weight), mixer).tanh()
        return F.cross_entropy(F.linear(hidden, weight).float().mT, target)

    def train(loss_of, weight, start, scaler):
        working = [weight, leaf(mixer.to(weight.dtype, copy=True))]
        masters = [leaf(start.clone()), leaf(mixer.clone())]
        optimizer = torch.optim.SGD(masters, lr=0.1)
        for _ in range(steps):
            for master, parameter in zip(masters, working, strict=True):
                parameter.data.copy_(master)
                parameter.grad, master.grad = None, torch.zeros_like(master)
            with torch.autocast(DEVICE, FP16, enabled=not master_gradients):
                loss = loss_of(*working, masters[0].grad if master_gradients else None)
            scaler.scale(loss).backward()
            for master, parameter in zip(masters, working, strict=True):
                master.grad += parameter.grad  # with a buffer, the weight's is the embedding's part
            scaler.step(optimizer)
            scaler.update()
            yield loss.item(), scaler.get_scale(), *(master.grad for master in masters)

    scalers = [torch.amp.GradScaler(DEVICE, 32768) for _ in range(2)]
    if group is not None:
        scalers[0] = ShardedGradScaler(DEVICE, 32768, process_group=group)
    ours = [*train(fused, head.weight, table[rows], scalers[0])]
    theirs = train(unfused, leaf(table.to(head.weight.dtype, copy=True)), table, scalers[1])
    for got, want in zip(ours, theirs, strict=True):
        assert got[:2] == pytest.approx(want[:2], rel=1e-3)
        assert error(got[2], want[2][rows]) < 3e-3 and error(got[3], want[3]) < 3e-3
    assert ours[-1][0] < ours[0][0] * 0.97**steps
