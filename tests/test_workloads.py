"""Run whole workloads of other libraries' users: at full size on a GPU, and otherwise reduced."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from tests.harness import DEVICE, FP16, each, leaf
from tests.workloads import FULL_SIZE, check_stability, check_tied_head
from vp_xent.compat import apex, popxl, unsloth


@pytest.mark.parametrize(
    ("shape", "width", "classes", "scaling", "logits", "ignored", "requires_grad"),
    [
        ((1, 123), 513, 16384, 1, {"logit_softcapping": 10}, 0.0, (False, False)),
        ((2, 323), 1023, 32768, 16, {"logit_scale_multiply": 1}, 0.1, (False, True)),
        ((1, 123), 877, 32768, 2, {"logit_scale_divide": 2}, 0.2, (True, False)),
        ((2, 323), 1111, 65536, 4, {"logit_softcapping": 50}, 0.3, (True, True)),
    ],
)
def test_unsloth(shape, width, classes, scaling, logits, ignored, requires_grad):
    torch.manual_seed(0)
    classes //= 1 if FULL_SIZE else 64
    with torch.device(DEVICE):
        head = torch.randn(*shape, width), torch.randn(classes, width), torch.randn(classes)
        labels = torch.randint(classes, shape).masked_fill(torch.rand(shape) < ignored, -100)
    options = {"n_items": (labels[:, 1:] != -100).sum(), "scaling": scaling, **logits}

    def fused(*head):
        loss = unsloth.unsloth_fused_ce_loss(None, *head, labels, target_gb=0.001, **options)
        return loss, loss

    def computed(*head):
        scaled, (loss,) = unsloth.compute_fused_ce_loss(*head, labels, **options)
        return scaled, loss

    def exact(*head):
        z = F.linear(*(each.double() for each in head)) / logits.get("logit_scale_divide", 1)
        if cap := logits.get("logit_softcapping"):
            z = cap * torch.tanh(z / cap)
        loss = F.cross_entropy(z[:, :-1].flatten(0, 1), labels[:, 1:].flatten())
        return loss * scaling, loss.float()

    def results(function):
        leaves = [leaf(*pair) for pair in zip(head, (True, *requires_grad), strict=True)]
        root, loss = function(*leaves)
        root.backward()
        assert [each.grad is not None for each in leaves] == [True, *requires_grad]
        return loss, *(each.grad for each in leaves)

    got, want = results(fused), results(exact)
    assert_close(got, want)
    assert_close(other := results(computed), want)
    assert_close(got, other)


def test_apex():
    torch.manual_seed(0)
    rows = 9472 if FULL_SIZE else 72
    with torch.device(DEVICE):
        logits, labels = torch.randn(rows, 32320).to(FP16), torch.randint(32320, (rows,))
        labels[torch.randperm(rows)[: rows // 6]] = 0
    ours, theirs = leaf(logits), leaf(logits)
    got = apex.SoftmaxCrossEntropyLoss.apply(ours, labels, 0.1, 0, True).sum()
    logprobs = theirs.float().log_softmax(1)
    losses = -0.9 * logprobs.gather(1, labels[:, None])[:, 0] - 0.1 * logprobs.mean(1)
    want = losses[labels != 0].sum()
    torch.autograd.backward([got, want])
    assert_close((got, ours.grad), (want, theirs.grad), atol=1e-5, rtol=1e-5)


def test_popxl():
    torch.manual_seed(0)
    x, labels = torch.randn(8, 100, device=DEVICE), torch.randint(100, (8,), device=DEVICE)
    want = F.cross_entropy(theirs := leaf(x), labels)
    want.backward()
    labels = labels.to(torch.uint32)
    assert_close(popxl.cross_entropy(x, labels), want)
    assert_close(
        popxl.cross_entropy_with_grad(x, labels, loss_scaling=64), (want, 64 * theirs.grad)
    )


def test_stability(backend):
    check_stability(None, backend)


@each("master_gradients", False, True)
def test_a_tied_head_under_float16(backend, master_gradients):
    check_tied_head(None, backend, master_gradients)
