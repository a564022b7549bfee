"""Bad input on one device. `ranks/test_errors.py` has the same on several."""

import pytest
import torch

import vp_xent
from tests.harness import DEVICE, FP64, check, draw, each, fused
from vp_xent import VocabShard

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
]


@pytest.mark.parametrize(("name", "value", "kind", "message"), BAD_ARGUMENTS)
def test_the_error_names_the_argument(name, value, kind, message):
    arguments = dict(zip(("hidden", "weight", "target"), draw(6, 8, 4), strict=True))
    arguments[name] = value(arguments[name]) if callable(value) else value
    with pytest.raises(kind, match=message):
        vp_xent.linear_cross_entropy(**arguments)


def test_triton_refuses_float64():
    with pytest.raises(ValueError, match="backend='triton' does not serve float64"):
        fused(*draw(6, 8, 4, FP64), backend="triton")


def test_triton_refuses_the_cpu_without_its_interpreter(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(ValueError, match="TRITON_INTERPRET=1; hidden is on cpu"):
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
