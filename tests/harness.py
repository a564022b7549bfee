"""These helpers draw inputs, force plans, and compare a step with float64."""

from contextlib import ExitStack, contextmanager
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import vp_xent
from vp_xent import planner
from vp_xent.distributed.dtensor import is_dtensor
from vp_xent.kernels import selection
from vp_xent.planner import MAX_BLOCK_SCALED_CHUNKS, MIB, Plan

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BF16, FP16, FP32, FP64 = torch.bfloat16, torch.float16, torch.float32, torch.float64
HOPPER = selection.choose_backend("auto", torch.device(DEVICE), BF16) == "gluon"
GLUON_DGRAD = "vp_xent.kernels.gluon.dgrad"

# Relative, in the 2-norm. One rounding to bfloat16 is 1.7e-3, and a gradient sees three at most.
LOSS_ERROR = {BF16: 2e-5, FP16: 2e-5, FP32: 2e-5, FP64: 1e-12}
GRADIENT_ERROR = {BF16: 3.5e-3, FP16: 7e-4, FP32: 2e-5, FP64: 1e-12}

MECHANICS = {"shard", "hidden_mode", "memory_budget", "weight_grad_buffer", "host_sync", "backend"}


def slow(*values):
    """Mark one case of a parametrised test, which a CPU then runs only with --slow."""
    return pytest.param(*values, marks=pytest.mark.slow)


def each(name, *values):
    """Parametrise a test, with ids that are readable and the same in every worker."""

    def id_of(value):
        return getattr(value, "__name__", None) or str(value).removeprefix("torch.")

    return pytest.mark.parametrize(name, values, ids=id_of)


def interpreted(backend):
    return backend == "triton" and DEVICE == "cpu"


@contextmanager
def scheduled(name, chunk=128, must_run=True):
    """Force a plan that the planner would pick only for inputs too large to test with.

    | name       | forward saves      | chunks  |
    | saved      | all exp_logits     | one     |
    | recomputed | some, or none      | one     |
    | chunked    | some, or none      | several |
    | in_forward | the gradients      | several |

    A call that cannot take the named plan gets the nearest one. But at least one call must have
    taken it, or the test would only repeat another.
    """
    taken = []

    def plan(problem, budget):
        chosen = layout(problem)
        is_whole = not chosen.grad_in_forward and chosen.chunk_size >= problem.tokens
        saves_hidden = is_whole and problem.gathered_bytes > 0
        return chosen._replace(strip_size=max(chunk // 2, 1), saves_hidden=saves_hidden)

    def layout(problem):
        tokens, classes = max(problem.tokens, 1), problem.classes
        stores = problem.needs_grad and problem.can_save
        some = 512 * (classes > 512 and stores)
        part = min(chunk, 1 << max((tokens - 1).bit_length() - 1, 0))  # fewer than all, if it can
        if name == "in_forward" and stores and problem.can_grad_in_forward:
            block_scaled = problem.can_block_scale and tokens <= MAX_BLOCK_SCALED_CHUNKS * part
            taken.append(name)
            return Plan(True, part, classes, 512, MIB, block_scaled=block_scaled)
        if name == "saved" and stores:
            taken.append(name)
            return Plan(False, tokens, classes, 1024, MIB)
        if name in ("saved", "recomputed") or tokens == 1:
            taken.append("recomputed")
            return Plan(False, tokens, some, 512, MIB)
        taken.append("chunked")
        return Plan(False, part, some, 512, MIB)

    with mock.patch.object(planner, "make_plan", plan), ExitStack() as stack:
        if HOPPER:  # likewise the fused dX, for all but a short last chunk
            stack.enter_context(mock.patch(f"{GLUON_DGRAD}.WIDTHS", range(1, 2**31)))
            stack.enter_context(mock.patch(f"{GLUON_DGRAD}._fills_its_waves", _is_not_short))
        yield taken
    assert name in taken or not must_run, f"no call took the {name} plan: {set(taken)}"


@contextmanager
def work_of(backend, logits):
    """Yield a function that says how many times a call's `logits` have been computed."""
    name = selection.choose_backend(backend, torch.device(DEVICE), BF16)
    kind, counts = type(selection.load_backend(name)), []

    def counted(method):
        original = getattr(kind, method)

        def run(*arguments):
            x, block, tokens, *others = arguments[name == "torch" :]
            if method == "recompute_dlogits" or others or block.epilogue.extra:  # not the sample
                counts.append(len(x) * len(block.weight) * bool(tokens.num_valid[0]))
            return original(*arguments)

        return mock.patch.object(kind, method, run if name == "torch" else staticmethod(run))

    with counted("forward_gemm"), counted("recompute_dlogits"):
        yield lambda: sum(counts) / logits


def cannot_take(*schedules, **when):
    """Leave those values of the `schedule` fixture out, where a parameter has a value in `when`."""
    return pytest.mark.cannot_take(*schedules, **when)


def _is_not_short(e, weight):
    return len(e) > 40


def draw(tokens, width, classes, dtype=FP32, *, spread=3.0, ignored=0.2, seed=0, device=DEVICE):
    """Draw hidden states and a weight whose logits have that `spread`, and labels, some ignored."""
    generator = torch.Generator().manual_seed(seed)
    shape = (tokens,) if isinstance(tokens, int) else tokens
    hidden = spread * torch.randn(*shape, width, generator=generator)
    weight = torch.randn(classes, width, generator=generator) / width**0.5
    target = torch.randint(classes, shape, generator=generator)
    target[torch.rand(shape, generator=generator) < ignored] = -100
    return leaf(hidden.to(device, dtype)), leaf(weight.to(device, dtype)), target.to(device)


def with_logits(logits, labels, width=1, dtype=FP32):
    """Make inputs that give each label these `logits`. A `width` of 64 suits the tuned kernel."""
    weight = F.pad(torch.as_tensor(logits, dtype=FP64)[:, None], (0, width - 1))
    hidden = F.pad(torch.ones(len(labels), 1), (0, width - 1))
    target = torch.tensor(labels, device=DEVICE)
    return leaf(hidden.to(DEVICE, dtype)), leaf(weight.to(DEVICE, dtype)), target


def leaf(tensor, requires_grad=True):
    return tensor.detach().requires_grad_(requires_grad)


def whole(tensor):
    """Return the full tensor of a DTensor, and any other tensor as it is."""
    return tensor.full_tensor() if is_dtensor(tensor) else tensor


def run(function, hidden, weight, target, grad_output=None, **options):
    """Return the loss, dX, dW and any bias's gradient. That of a frozen input is None."""
    leaves = [leaf(hidden, hidden.requires_grad), leaf(weight, weight.requires_grad)]
    if (bias := options.get("bias")) is not None:
        options["bias"] = leaf(bias, bias.requires_grad)
        leaves.append(options["bias"])
    loss = function(*leaves[:2], target, **options)
    if loss.requires_grad:
        grad_output = torch.as_tensor(0.37 if grad_output is None else grad_output, dtype=FP32)
        loss.backward(grad_output.to(loss).expand_as(loss))
    return loss.detach(), *(each.grad for each in leaves)


def fused(*inputs, **options):
    return run(vp_xent.linear_cross_entropy, *inputs, **options)


def for_reference(options):
    """Keep the options that change the result, and cast any bias to float64."""
    options = {name: value for name, value in options.items() if name not in MECHANICS}
    if teacher := options.get("teacher"):
        options["teacher"] = teacher._make(x.double() if torch.is_tensor(x) else x for x in teacher)
    return options | ({} if options.get("bias") is None else {"bias": options["bias"].double()})


def exact(hidden, weight, target, grad_output=None, **options):
    inputs = hidden.double(), weight.double(), target, grad_output
    return run(vp_xent.reference.linear_cross_entropy, *inputs, **for_reference(options))


def exact_in_strips(hidden, weight, target, grad_output):
    """Compute `exact` with reduction "none" in strips, where whole logits would take gigabytes."""
    strip = (2**21 if hidden.is_cpu else 2**25) // len(weight)
    losses, grad_hidden, grad_weight = [], [], 0
    for states, labels in zip(hidden.split(strip), target.split(strip), strict=True):
        loss, dx, dw = exact(states, weight, labels, grad_output, reduction="none")
        losses.append(loss)
        grad_hidden.append(dx)
        grad_weight += dw
    return torch.cat(losses), torch.cat(grad_hidden), grad_weight


def error(got, want):
    """Return the relative 2-norm error. Zero demands zero; NaN gives inf, which `max` keeps."""
    assert got.shape == want.shape
    relative = (got.double() - want).norm() / want.double().norm().clamp(min=1e-300)
    return relative.nan_to_num(torch.inf, torch.inf).item()


def assert_matches(got, want, dtype, slack=1):
    assert got[0].dtype == (FP64 if dtype == FP64 else FP32)
    assert error(got[0], want[0]) <= LOSS_ERROR[dtype], "loss"
    names = ("hidden", "weight", "bias")[: len(want) - 1]
    for name, mine, theirs in zip(names, got[1:], want[1:], strict=True):
        assert (mine is None) == (theirs is None), name
        if mine is not None:
            assert error(mine, theirs) <= slack * GRADIENT_ERROR[dtype], f"{name} gradient"


def check(hidden, weight, target, grad_output=None, *, slack=1, **options):
    """Compare one step with float64, and return its results."""
    got = fused(hidden, weight, target, grad_output, **options)
    assert_matches(got, exact(hidden, weight, target, grad_output, **options), hidden.dtype, slack)
    assert all(gradient is None or gradient.dtype == hidden.dtype for gradient in got[1:])
    return got


def assert_same_bits(first, second):
    for a, b in zip(first, second, strict=True):
        assert torch.equal(a, b)
