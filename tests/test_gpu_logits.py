"""These tests check what only a GPU can show of the functions on existing logits."""

import pytest
import torch

from tests.harness import BF16, FP16, FP32, assert_same_bits, each, error, leaf
from tests.logit_cases import check_softmax, compare_loss, draw_logits
from tests.test_gpu import captured, needs
from tests.test_logits import step
from vp_xent import cross_entropy, log_softmax

pytestmark = pytest.mark.gpu


@each("in_place", False, True)
@pytest.mark.parametrize(("classes", "dtype"), [(128256, BF16), (50257, FP16), (16032, FP32)])
def test_real_vocabularies(classes, dtype, in_place):
    logits, target = draw_logits((301, classes), dtype)
    first = compare_loss(logits.clone(), target, inplace_backward=in_place)
    assert_same_bits(first, compare_loss(logits, target))
    check_softmax(in_place, (301, classes), -1, dtype, [classes], "triton")


def test_offsets_past_32_bits():
    needs(20)
    logits = torch.randn(16385 + 64, 131072, dtype=BF16, device="cuda")
    target = torch.randint(131072, (len(logits),), device="cuda")
    last = logits[-8:].clone()
    assert torch.equal(log_softmax(logits)[-8:], log_softmax(last))
    got = step(logits, target, reduction="none", inplace_backward=True)
    assert_same_bits([each[-8:] for each in got], step(last, target[-8:], reduction="none"))
    del logits, got
    torch.cuda.empty_cache()


def test_a_cuda_graph_replays_with_other_labels(backend):
    logits, target = draw_logits((300, 9000), BF16)

    def both():
        loss = cross_entropy(
            log_softmax(logits, backend=backend), target, z_loss=0.1, backend=backend
        )
        return loss.detach(), *torch.autograd.grad(loss, logits)

    graph, _, results = captured(both)
    for ignored in 0.0, 0.7:
        target.copy_(draw_logits((300, 9000), ignored=ignored, seed=1)[1])
        graph.replay()
        assert_same_bits(results, both())


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_a_device_that_is_not_current(backend):
    logits, target = draw_logits((300, 9000), BF16)
    with torch.cuda.device(0):
        got = step(leaf(logits.to(1)), target.to(1), backend=backend)
        assert torch.cuda.current_device() == 0
    assert max(map(error, (each.to(0) for each in got), step(logits, target, backend=backend))) == 0
