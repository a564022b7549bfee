"""Test every public function under torch.compile, and the operators that the compiler sees."""

import itertools
from collections import defaultdict
from contextlib import nullcontext
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

import vp_xent
from tests.harness import (
    BF16,
    DEVICE,
    FP32,
    assert_matches,
    assert_same_bits,
    draw,
    each,
    error,
    exact,
    leaf,
    run,
    scheduled,
)
from tests.subjects import NAMES, UNPLANNED, Subject, every_function, plans_of_each_function
from tests.test_memory import measure
from vp_xent.compat import apex, liger, popxl, unsloth
from vp_xent.core import schedules
from vp_xent.distributed import rank_check
from vp_xent.ops import library
from vp_xent.planner import MIB


@pytest.fixture(autouse=True)
def afresh():
    torch.compiler.reset()


def whole(function, backend="aot_eager", **options):
    return torch.compile(function, fullgraph=True, backend=backend, **options)


def check_any_length(subject, lengths=(150, 70, 333)):
    """One graph gives eager's bits for every length and count of ignored tokens."""
    torch.compiler.reset()
    compiled = whole(subject.function)
    for index, tokens in enumerate(lengths):
        hidden, target = subject.batch(tokens, ignored=index / 4)

        def marked(*inputs):
            for tensor in inputs:
                torch._dynamo.mark_dynamic(tensor, 0)
            return compiled(*inputs)

        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            got = subject.step(hidden, target, marked)
        assert_same_bits(got, subject.step(hidden, target))


@every_function
@each("host_sync", True, False)
def test_one_graph_serves_any_length(name, host_sync):
    check_any_length(Subject(name, host_sync=host_sync))


@each("name", "loss", "options", "stats")
@plans_of_each_function
def test_each_schedule_compiles_and_runs_again(schedule, name):
    subject = Subject(name)
    hidden, target = subject.batch((3, 50))
    want = subject.step(hidden, target)
    for function in subject.function, whole(subject.function):
        value = function(hidden, target)
        for _ in range(2):
            gradients = torch.autograd.grad(
                100 * value, (hidden, subject.weight), retain_graph=True
            )
            assert_same_bits((value, *gradients), want)


@each("reduction", "mean", "none")
def test_lengths_beyond_the_budget_share_a_few_graphs(reduction):
    """With a graph for each, fullgraph would fail at the ninth."""
    counter, options = CompileCounterWithBackend("aot_eager"), {"reduction": reduction}
    compiled = whole(vp_xent.linear_cross_entropy, counter)
    for tokens in range(50, 2000, 130):
        inputs = draw(tokens, 64, 3000, BF16)
        got = run(compiled, *inputs, memory_budget=4 * MIB, **options)
        assert_matches(got, exact(*inputs, **options), BF16)
    assert 3 <= counter.frame_count <= 5  # the first length; those that fit whole; the others
    inputs = draw(1025, 64, 3000, BF16, ignored=0)
    assert measure(*inputs, function=compiled, memory_budget=4 * MIB, **options)[1] <= 4 * MIB


def test_a_compiled_step_adds_to_the_buffer_and_takes_new_counts(schedule):
    hidden, weight, target = draw(150, 64, 600, BF16)
    functions = vp_xent.linear_cross_entropy, whole(vp_xent.linear_cross_entropy)
    buffers = [torch.ones_like(weight, dtype=FP32) for _ in functions]
    for function, buffer in zip(functions, buffers, strict=True):
        for count in range(100, 112):  # more than torch.compile would trace again for
            function(hidden, weight, target, normalizer=count, weight_grad_buffer=buffer).backward()
    assert weight.grad is None
    assert torch.equal(*buffers)
    assert (buffers[0] != 1).any()


@every_function
def test_checkpointing_inside_the_graph(name):
    subject = Subject(name)
    compiled = whole(lambda *batch: checkpoint(subject.function, *batch, use_reentrant=False))
    assert_same_bits(subject.step(*subject.batch(), compiled), subject.step(*subject.batch()))


def test_a_compiled_embedding_rejects_a_bad_id():
    subject = Subject("modules")
    with pytest.raises(ValueError, match="ids holds 600, outside the vocabulary"):
        whole(subject.embedding)(subject.batch()[1].clamp(min=600))


@pytest.mark.slow
@pytest.mark.usefixtures("uncached")
def test_inductor_with_reduced_overhead():
    """On a GPU the first calls warm up and record, and the others replay."""
    subject = Subject("loss", dtype=FP32)
    functions = [getattr(subject, name) for name in NAMES]

    def everything(hidden, target):
        return sum([function(hidden, target) for function in functions])

    skips = torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    compiled = torch.compile(everything, fullgraph=True, mode="reduce-overhead")
    for seed, ignored in enumerate([0.5, 0.1, 0.8, 0.0, 0.3]):
        batch = subject.batch(ignored=ignored, seed=seed)
        want = subject.step(*batch, everything)
        assert max(map(error, subject.step(*batch, compiled), want)) < 2e-5
    assert DEVICE == "cpu" or torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] == skips


class Recording(TorchDispatchMode):
    """Records the arguments and the results of this library's operators."""

    def __init__(self):
        super().__init__()
        self.calls = defaultdict(list)

    def __torch_dispatch__(self, operator, types, arguments=(), named=None):
        if operator.namespace != "vp_xent":
            return operator(*arguments, **named or {})
        before = tree_map_only(torch.Tensor, lambda each: each.detach().clone(), arguments)
        self.calls[operator].append((before, results := operator(*arguments)))
        return results


@each("name", "loss", "options")
@each("checkpointed", False, True)
@plans_of_each_function
def test_a_mode_that_sees_only_one_of_forward_and_backward(schedule, name, checkpointed):
    subject = Subject(name)
    function = partial(checkpoint, subject.function, use_reentrant=False)
    hidden, target = subject.batch()
    want = subject.step(hidden, target)
    for first, second in (Recording(), nullcontext()), (nullcontext(), Recording()):
        with first:
            value = (function if checkpointed else subject.function)(hidden, target)
        with second:
            gradients = torch.autograd.grad(100 * value, (hidden, subject.weight))
        assert_same_bits((value, *gradients), want)


def test_compiled_autograd_after_an_eager_forward():
    subject, counter = Subject("loss"), CompileCounterWithBackend("aot_eager")
    for ignored in 0.0, 0.3, 0.6:
        batch = subject.batch(ignored=ignored)
        want = subject.step(*batch)
        with torch._dynamo.compiled_autograd._enable(partial(whole, backend=counter)):
            assert_same_bits(subject.step(*batch), want)
    assert counter.frame_count == 1


def test_what_a_compiled_forward_saves_is_on_its_device(schedule):
    """The replay of a CUDA graph could not write to the host."""
    hidden, weight, target = draw(150, 64, 600, BF16, device="meta")
    with Recording() as recording, mock.patch("torch.compiler.is_compiling", return_value=True):
        vp_xent.linear_cross_entropy(hidden, weight, target)
    ((_, outputs),) = recording.calls[torch.ops.vp_xent.linear_ce_forward_after.default]
    assert all(each.is_meta for each in outputs)


def test_a_compiled_backward_learns_the_number_of_valid_tokens(monkeypatch):
    subject = Subject("loss")
    hidden, target = subject.batch(ignored=0.5)
    compiled, want = whole(subject.function), subject.step(hidden, target)

    with mock.patch.object(torch.Tensor, "__int__", side_effect=AssertionError("a second wait")):
        assert_same_bits(subject.step(hidden, target, compiled), want)
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda saved: saved):
        assert_same_bits(subject.step(hidden, target, compiled), want)
    monkeypatch.setattr(
        schedules, "may_wait", lambda *_: False
    )  # as if backward alone were captured
    assert all(each.isnan().any() for each in subject.step(hidden, target, compiled)[1:])


def calls_of(function, *inputs):
    """Return each operator's arguments, from a compiled forward and from a step under a mode."""
    calls = {}

    def note(graph, _):
        class Noting(torch.fx.Interpreter):
            def call_function(self, operator, arguments, named):
                if str(operator).startswith("vp_xent."):
                    calls[getattr(operator, "default", operator)] = tree_map_only(
                        torch.Tensor, lambda each: leaf(each.clone(), each.requires_grad), arguments
                    )
                return super().call_function(operator, arguments, named)

        return Noting(graph).run

    whole(function, note)(*inputs)
    with Recording() as recording:
        if (result := function(*inputs)).requires_grad:
            result.backward()
    for operator, ((arguments, _), *_) in recording.calls.items():
        calls[operator] = arguments
        if (name := operator.__name__).endswith("_after.default"):
            calls[getattr(torch.ops.vp_xent, name.removesuffix("_after.default")).default] = (
                arguments[1:]
            )
    return calls


@pytest.fixture
def group():
    """Make a group of this process alone, since some operators are for sharded calls only."""
    backend = "nccl" if DEVICE == "cuda" else "gloo"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    yield dist.group.WORLD
    dist.destroy_process_group()


def test_every_operator_passes_opcheck(group, monkeypatch):
    # It compares whole outputs, of which some have memory that nothing writes or reads.
    monkeypatch.setattr(torch.Tensor, "new_empty", torch.Tensor.new_zeros)
    monkeypatch.setattr(rank_check, "_call_numbers", itertools.repeat(0))  # A header holds one.
    # It adds all outputs to the first in place, so a missing one must not be an integer tensor.
    monkeypatch.setattr(library, "_NONE", torch.bfloat16)
    checked = set()

    def check(function, *inputs):
        torch.compiler.reset()
        for operator, arguments in calls_of(function, *inputs).items():
            assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}
            checked.add(operator.name())

    plans = {"loss": "in_forward", "options": "chunked"}
    for name in NAMES:
        subject, plan = Subject(name, group, FP32), plans.get(name, "saved")
        ignored = 0 if name == "logits" else 0.3  # what is saved for such a token may be NaN
        with scheduled(plan, must_run=name not in UNPLANNED):
            check(subject.function, *subject.batch((3, 50), ignored=ignored))
    check(lambda: vp_xent.clip_grad_norm_(subject.weight, 1.0))
    names = torch._C._dispatch_get_all_op_names()
    assert checked == {name for name in names if name.startswith("vp_xent::")} - {"vp_xent::probe"}


def test_the_adapters_compile():
    hidden, weight, target = draw((2, 9), 64, 600, ignored=0)

    def function(hidden, weight, target):
        flat, labels = hidden.flatten(0, 1), target.flatten()
        return (
            unsloth.unsloth_fused_ce_loss(None, hidden, weight, None, target, scaling=8.0)
            + liger.LigerFusedLinearCrossEntropyLoss()(weight, flat, labels)
            + apex.SoftmaxCrossEntropyLoss.apply(flat @ weight.T, labels).mean()
            + popxl.cross_entropy(flat @ weight.T, labels)
        )

    got, want = (run(each, hidden, weight, target) for each in (whole(function), function))
    assert max(map(error, got, want)) < 1e-6
