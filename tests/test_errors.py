"""Test bad input on one device. `ranks/test_errors.py` does the same on several."""

import math
from inspect import signature

import pytest
import torch

import vp_xent
from tests.harness import DEVICE, FP64, check, draw, each, fused
from vp_xent import VocabShard


def ones(shape):
    return torch.ones(shape, device=DEVICE)


BAD_ARGUMENTS = [
    ("hidden", lambda h: h.tolist(), TypeError, "hidden must be a tensor"),
    ("hidden", lambda h: h.long(), TypeError, "hidden must be bfloat16.*int64"),
    (
        "hidden",
        lambda h: h.half(),
        TypeError,
        "hidden is torch.float16 but weight is torch.float32",
    ),
    ("hidden", lambda h: h[:, :7], ValueError, r"hidden must be \[..., 8\].*got \[6, 7\]"),
    ("hidden", lambda h: h[0, 0], ValueError, "hidden must be"),
    ("hidden", lambda h: h.to("meta"), ValueError, "hidden is on meta but weight is on"),
    ("hidden", lambda h: h.to_sparse(), TypeError, "hidden must be a dense tensor"),
    ("weight", lambda w: None, TypeError, "weight must be a tensor, got NoneType"),
    ("weight", lambda w: w.flatten(), ValueError, "weight must be.*FSDP and ZeRO-3"),
    ("weight", lambda w: w[:0], ValueError, "weight must be.*FSDP and ZeRO-3"),
    ("weight", lambda w: w[None], ValueError, r"weight must be a \[rows, H\] matrix"),
    ("target", lambda t: t.float(), TypeError, "target must hold class ids"),
    ("target", lambda t: t > 0, TypeError, "target must hold class ids"),
    ("target", lambda t: t.view(2, 3), ValueError, r"target must be \[6\].*got \[2, 3\]"),
    ("target", lambda t: t.to("meta"), ValueError, "target is on meta"),
    ("shard", (0, 4), TypeError, "shard must be a VocabShard"),
    ("shard", VocabShard.split(5, None), ValueError, "weight has 4 rows, but shard gives .* 5"),
    ("reduction", "avg", ValueError, "reduction must be one of.*'avg'"),
    ("reduction", None, TypeError, "reduction must be one of"),
    ("ignore_index", None, TypeError, "ignore_index must be an integer"),
    ("ignore_index", 2**63, ValueError, "ignore_index must .* 64 bits"),
    ("memory_budget", -1, ValueError, "memory_budget must be 0 bytes or more"),
    ("memory_budget", float("nan"), ValueError, "memory_budget must be 0 bytes or more"),
    ("memory_budget", "1GB", TypeError, "memory_budget must be a number"),
    ("host_sync", 1, TypeError, "host_sync must be True or False"),
    ("backend", "cuda", ValueError, "backend must be one of"),
    ("bias", ones(5), ValueError, r"bias must be \[4\].*got \[5\]"),
    ("bias", ones(4).half(), TypeError, "bias is torch.float16 but weight is"),
    ("bias", ones(4).to("meta"), ValueError, "bias is on meta"),
    ("hidden_mode", "sharded", ValueError, "hidden_mode must be one of"),
    ("sequence_dim", 1, ValueError, "sequence_dim must be a dimension of target, from -1 to 0"),
    ("shift", 1, TypeError, "shift must be True or False"),
    ("logit_scale", 0, ValueError, "logit_scale must be a number from 1e-09"),
    ("logit_scale", ones(()), TypeError, "logit_scale must be a number, got Tensor"),
    ("softcap", -30, ValueError, "softcap must be a number from"),
    ("softcap", math.inf, ValueError, "softcap must be a number from"),
    ("temperature", 0.0, ValueError, "temperature must be a number from.*got 0.0"),
    ("temperature", math.nan, ValueError, "temperature must be a number from"),
    ("temperature", ones(5), ValueError, r"temperature must be \[6\], like target"),
    ("temperature", -2 * ones(6), ValueError, "temperature holds -2: it must lie from"),
    ("temperature", math.nan * ones(()), ValueError, "temperature holds nan"),
    ("temperature", ones(6).requires_grad_(), ValueError, "temperature gets no gradient"),
    ("label_smoothing", 1.5, ValueError, "label_smoothing must be a number from 0 to 1,"),
    ("z_loss", -1e-4, ValueError, "z_loss must be a number from 0"),
    ("normalizer", -1, ValueError, "normalizer must be a number from 0"),
    ("normalizer", math.inf * ones(()), ValueError, "normalizer holds inf"),
    ("normalizer", ones(1), ValueError, r"normalizer must be \[\], a number or a 0-d tensor"),
    ("normalizer", ones(()).requires_grad_(), ValueError, "normalizer gets no gradient"),
    ("token_weight", 2.0, TypeError, "token_weight must be a tensor"),
    ("token_weight", ones((6, 1)), ValueError, r"token_weight must be \[6\]"),
    ("token_weight", ones(6).cfloat(), TypeError, "token_weight must hold real numbers"),
    ("token_weight", ones(6).requires_grad_(), ValueError, "token_weight gets no gradient"),
    ("class_weight", ones(3), ValueError, r"class_weight must be \[4\], the whole vocabulary"),
    ("class_weight", -ones(4), ValueError, "class_weight holds -1: it must lie from 0"),
    ("class_weight", math.nan * ones(4), ValueError, "class_weight holds nan"),
    ("class_weight", ones(4).requires_grad_(), ValueError, "class_weight gets no gradient"),
    ("weight_grad_buffer", ones((8, 4)), ValueError, r"weight_grad_buffer must be \[4, 8\]"),
    ("weight_grad_buffer", ones((4, 8)).half(), TypeError, "weight_grad_buffer must be float32"),
    ("weight_grad_buffer", ones(8).expand(4, 8), ValueError, "weight_grad_buffer .* expanded"),
    ("entropy", 1, TypeError, "entropy must be True or False"),
    ("top_k", 5, ValueError, "top_k must be at most 1024, and at most the 4 classes, got 5"),
    ("top_k", -1, ValueError, "top_k must be at least 0"),
    ("candidates", ones((6, 2)), TypeError, "candidates must hold class ids"),
    ("candidates", ones(6).long(), ValueError, r"candidates must be \[6, K\].*got \[6\]"),
    ("candidates", 4 * ones((6, 2)).long(), ValueError, "candidates holds 4: .* from -1 to 3"),
    ("candidates", -2 * ones((6, 2)).long(), ValueError, "candidates holds -2"),
]


@pytest.mark.parametrize(("name", "value", "kind", "message"), BAD_ARGUMENTS)
def test_the_error_names_the_argument(name, value, kind, message):
    arguments = dict(zip(("hidden", "weight", "target"), draw(6, 8, 4), strict=True))
    arguments[name] = value(arguments[name]) if callable(value) else value
    functions = vp_xent.linear_cross_entropy, vp_xent.linear_token_stats
    for function in (one for one in functions if name in signature(one).parameters):
        with pytest.raises(kind, match=message):
            function(**arguments)


def test_options_that_do_not_go_together():
    hidden, weight, target = draw(6, 8, 40)
    with pytest.raises(ValueError, match="normalizer needs reduction='mean'"):
        fused(hidden, weight, target, reduction="sum", normalizer=3)
    with pytest.raises(ValueError, match="shift needs a sequence"):
        fused(hidden[0], weight, target[0], shift=True)
    with pytest.raises(ValueError, match="top_k must be at most 1024"):
        vp_xent.linear_token_stats(*draw(6, 8, 2000), top_k=1025)


@each("name", "temperature", "candidates")
def test_without_the_wait_a_bad_value_gives_nan(backend, name):
    hidden, weight, target = draw(6, 8, 4, ignored=0)
    options = {"temperature": ones(6), "candidates": ones((6, 2)).long()}
    options[name][3] = -2
    options |= {"is_top1": True, "mean_logit": True, "log_sum_sq_prob": True}
    options |= {"entropy": True, "top_k": 2, "host_sync": False, "backend": backend}
    stats = vp_xent.linear_token_stats(hidden, weight, target, **options)
    loss, _ = vp_xent.linear_token_loss(hidden, weight, target, lambda s: s.lse, **options)
    assert (stats.top_ids == -1).all() and not stats.is_top1.any()
    values = [loss, *[each for each in stats if each.is_floating_point()]]
    for scalar in stats.entropy.sum(), loss:
        values += torch.autograd.grad(scalar, (hidden, weight))
    assert all(each.isnan().all() for each in values)


def test_triton_rejects_float64():
    with pytest.raises(ValueError, match="backend='triton' does not support float64"):
        fused(*draw(6, 8, 4, FP64), backend="triton")


def test_triton_rejects_the_cpu_without_its_interpreter(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(ValueError, match="TRITON_INTERPRET=1; the tensors are on cpu"):
        fused(*draw(6, 8, 4, device="cpu"), backend="triton")


@each("label", 4, -1, 2**32 + 1, -(2**63))
def test_a_label_outside_the_vocabulary(backend, schedule, label):
    hidden, weight, target = draw(6, 8, 4)
    bad = target.index_fill(0, torch.tensor([2], device=DEVICE), label)
    with pytest.raises(ValueError, match=f"target holds {label}, outside the vocabulary.* 0 to 3"):
        fused(hidden, weight, bad, backend=backend)
    for reduction in "mean", "sum", "none":
        loss, *gradients = fused(
            hidden, weight, bad, backend=backend, reduction=reduction, host_sync=False
        )
        assert loss.isnan().all()
        assert all(gradient.isnan().any() for gradient in gradients)
    check(hidden, weight, target, backend=backend)


@pytest.mark.parametrize(
    ("make", "kind", "message"),
    [
        (lambda: VocabShard.split(0, None), ValueError, "vocab_size must be at least 1"),
        (lambda: VocabShard.split(8.0, None), TypeError, "vocab_size must be an integer"),
        (lambda: VocabShard.split(8, "world"), TypeError, "group must be a ProcessGroup"),
        (lambda: VocabShard.gather(-1, None), ValueError, "local_rows must be at least 0"),
        (lambda: VocabShard.gather(0, None), ValueError, "local_rows add up to 0"),
        (lambda: VocabShard.gather(4, None, 5), ValueError, "add up to 4.*vocab_size of 5"),
    ],
)
def test_a_shard_that_cannot_be(make, kind, message):
    with pytest.raises(kind, match=message):
        make()


def test_without_the_wait_no_result_depends_on_what_new_memory_holds(monkeypatch):
    inputs = draw(9, 16, 40)
    want = fused(*inputs)
    monkeypatch.setattr(torch, "empty", torch.zeros)
    assert torch.allclose(fused(*inputs, host_sync=False)[0], want[0])


def test_the_weight_cannot_be_its_own_gradient_buffer():
    hidden, weight, target = draw(5, 8, 9)
    with pytest.raises(ValueError, match="weight_grad_buffer must have memory of its own"):
        vp_xent.linear_cross_entropy(hidden, weight, target, weight_grad_buffer=weight.data)
