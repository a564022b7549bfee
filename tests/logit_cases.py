"""Run calls on existing logits, and compare them with float64 on any number of ranks."""

import math
from dataclasses import replace

import torch

import vp_xent
from tests.cases import VALUE_ERROR, cases, inputs_of
from tests.harness import DEVICE, FP32, FP64, MECHANICS, leaf
from vp_xent import VocabShard, reference
from vp_xent.distributed import collectives

_OF_A_HEAD = "bias", "hidden_mode", "memory_budget", "weight_grad_buffer"


def logit_cases(backend, ranks=1):
    """Draw the fused loss's own cases, and make half of them work in place."""

    def in_place(case):
        return replace(case, options=case.options | {"inplace_backward": case.seed % 2 == 0})

    return cases(backend, ranks).filter(lambda case: case.stats is None).map(in_place)


def draw_logits(shape, dtype=FP32, *, spread=3.0, ignored=0.2, seed=0):
    """Draw logits, with their classes last, and labels of which some are ignored."""
    generator = torch.Generator().manual_seed(seed)
    logits = spread * torch.randn(shape, generator=generator)
    target = torch.randint(shape[-1], shape[:-1], generator=generator)
    target[torch.rand(shape[:-1], generator=generator) < ignored] = -100
    return leaf(logits.to(DEVICE, dtype)), target.to(DEVICE)


def own_classes(whole, shard, dim=-1):
    """Return this rank's slice of the classes, with NaN for padding."""
    padding = whole.new_full((shard.stop, *whole.movedim(dim, 0).shape[1:]), math.nan)
    padded = torch.cat([whole.detach(), padding.movedim(0, dim)], dim)
    return padded.narrow(dim, shard.start, shard.stop - shard.start).contiguous()


def assert_rounded(got, want, size, dtype):
    """Assert that each element is `want` rounded once, up to float32's error on terms of `size`."""
    assert got.dtype == dtype and got.shape == want.shape
    kind = torch.finfo(dtype)
    allowed = (want.abs() + kind.smallest_normal) * kind.eps / 2 + size * VALUE_ERROR[dtype]
    wrong = ~(((got.double() - want).abs() <= allowed) | (got == want))
    assert not wrong.any(), (wrong.nonzero()[0], got[wrong][0].item(), want[wrong][0].item())


def dense_loss(logits, target, **options):
    """Return the reference's loss. The logits enter as a per-token bias, which may hold -inf."""
    valid = options.get("ignore_index", -100) != target
    if options.get("shift"):
        dim = options.get("sequence_dim", -1)
        valid = valid.roll(-1, dim).index_fill(dim, target.new_tensor(valid.shape[dim] - 1), False)
    nothing = logits.new_zeros(*target.shape, 1), logits.new_zeros(logits.shape[-1], 1)
    options = {k: v for k, v in options.items() if k not in (*MECHANICS, "inplace_backward")}
    return reference.linear_cross_entropy(*nothing, target, bias=logits[valid], **options)


def compare_loss(logits, target, rows=None, group=None, **options):
    """Compare one step with float64, with `rows` classes on each rank, and return our results."""
    fp64, own, classes = leaf(logits.double()), leaf(logits), logits.shape[-1]
    if rows is not None:
        options["shard"] = shard = VocabShard.gather(rows[collectives.rank(group)], group, classes)
        own = leaf(own_classes(logits, shard))
    want = dense_loss(fp64, target, **options)
    got = vp_xent.cross_entropy(own, target, **options)
    grad_output = 8 * torch.randn(want.shape, generator=torch.Generator().manual_seed(1)).to(DEVICE)
    (gradient,) = torch.autograd.grad(got, own, grad_output.to(got))
    (exact,) = torch.autograd.grad(want, fp64, grad_output.to(want))

    size = want.detach().abs()
    if "token_weight" in options:  # whose signs make the terms cancel
        size = dense_loss(fp64, target, **options | {"token_weight": options["token_weight"].abs()})
    assert_rounded(got, want, size, FP64 if logits.dtype == FP64 else FP32)
    assert (collectives.all_gather(got.detach(), group) == got).all()
    size = exact.abs().amax(-1, keepdim=True)
    if cap := options.get("softcap"):  # 1 - tanh**2 is good to a few units in the last place of 1
        scale, uncapped = options.get("logit_scale", 1), options | {"softcap": None}
        capped = leaf(cap / scale * torch.tanh(fp64 * scale / cap))
        (unsloped,) = torch.autograd.grad(
            dense_loss(capped, target, **uncapped), capped, grad_output.to(want)
        )
        size = size + unsloped.abs() / 40
    if rows is not None:
        exact, size = (own_classes(x.expand_as(fp64), shard).nan_to_num(0) for x in (exact, size))
    assert_rounded(gradient, exact, size, logits.dtype)
    assert not gradient[..., max(classes - (shard.start if rows else 0), 0) :].any()
    return got.detach(), gradient


def check_loss(case, group=None):
    hidden, weight, target, options = inputs_of(case)
    logits = (hidden.double() @ weight.double().T).to(case.dtype)  # NaN for an ignored token
    options = {name: value for name, value in options.items() if name not in _OF_A_HEAD}
    compare_loss(logits, target, case.rows, group, **options)


def check_softmax(log, shape, dim, dtype, rows, backend, group=None):
    logits, grad_output = (draw_logits(shape, dtype, seed=seed)[0].detach() for seed in (0, 1))
    fp64 = leaf(logits.double())
    want = fp64.log_softmax(dim) if log else fp64.softmax(dim)
    (exact,) = torch.autograd.grad(want, fp64, grad_output.double())
    terms = (grad_output * (1 if log else want)).detach().abs()
    size = terms + fp64.detach().softmax(dim) * terms.sum(dim, keepdim=True)

    shard = VocabShard.gather(rows[collectives.rank(group)], group, shape[dim])
    own = leaf(own_classes(logits, shard, dim))
    got = (vp_xent.log_softmax if log else vp_xent.softmax)(own, dim, shard=shard, backend=backend)
    (gradient,) = torch.autograd.grad(got, own, own_classes(grad_output, shard, dim))
    want = own_classes(want, shard, dim).nan_to_num(-math.inf if log else 0, neginf=-math.inf)
    assert got.is_contiguous()
    assert torch.equal(got.isinf(), want.isinf())
    assert_rounded(got, want, 0.1 if log else want / 4, dtype)
    exact, size = (own_classes(each, shard, dim).nan_to_num(0) for each in (exact, size))
    assert_rounded(gradient, exact, size / 4, dtype)
