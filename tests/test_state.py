"""No call leaves state behind, and none depends on the mode that PyTorch is in."""

import gc
import itertools
import math
import sys
from contextlib import contextmanager, suppress
from unittest import mock

import pytest
import torch
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.utils.checkpoint import checkpoint

import vp_xent
from tests.harness import (
    FP32,
    assert_same_bits,
    cannot_take,
    draw,
    each,
    error,
    interpreted,
    leaf,
    scheduled,
)
from tests.subjects import UNPLANNED, Subject, every_function, plans_of_each_function
from vp_xent.core.batch import Batch


@contextmanager
def nothing_stays(but=0):
    """Assert that tensors are freed without the cycle collector, which may run too late."""

    def held():
        tensors = list(map(type, gc.get_objects())).count(torch.Tensor)
        return tensors, torch.cuda.memory_allocated() if torch.cuda.is_available() else 0

    gc.collect()
    gc.disable()
    try:
        before = held()
        yield
        tensors, size = (now - then for now, then in zip(held(), before, strict=True))
        assert tensors <= but and size <= but * 2**16
    finally:
        gc.enable()


@every_function
def test_inference_mode(backend, name):
    subject = Subject(name, backend=backend)
    batch = subject.batch(20)
    with torch.no_grad():
        want = subject.function(*batch)
    with torch.inference_mode():
        made_inside = Subject(name, backend=backend)
        assert subject.function(*batch) == made_inside.function(*made_inside.batch(20)) == want
    assert error(subject.step(*batch)[0], want) < 1e-6  # and training goes on


@every_function
@plans_of_each_function
def test_deterministic_mode(backend, schedule, name, monkeypatch):
    """It also fills new memory with NaN, so nothing may depend on what was there."""
    if (
        interpreted(backend)
        and name not in ("loss", "options", "stats")
        and schedule != "recomputed"
    ):
        pytest.skip("slow in the interpreter; runs on a GPU")
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    subject = Subject(name, backend=backend)
    batch = subject.batch(140)
    want = subject.step(*batch)
    torch.use_deterministic_algorithms(True)
    try:
        got = subject.step(*batch)
    finally:
        torch.use_deterministic_algorithms(False)
    assert max(map(error, got, want)) < 1e-3


def check_checkpointing(subject, reentrant):
    def checkpointed(*batch):
        return checkpoint(subject.function, *batch, use_reentrant=reentrant)

    batch = subject.batch()
    assert_same_bits(subject.step(*batch, checkpointed)[1:], subject.step(*batch)[1:])


@every_function
@each("reentrant", True, False)
@plans_of_each_function
def test_activation_checkpointing(schedule, name, reentrant):
    check_checkpointing(Subject(name), reentrant)


def check_two_losses(subject):
    first, second = subject.batch(), subject.batch(70, ignored=0.6, seed=1)
    apart = subject.step(*first), subject.step(*second)
    (100 * subject.function(*first) + 100 * subject.function(*second)).backward()
    assert_same_bits((first[0].grad, second[0].grad), (apart[0][1], apart[1][1]))
    assert error(subject.weight.grad, apart[0][2] + apart[1][2]) < 1e-6


@every_function
@cannot_take("saved", "chunked", "in_forward", name=UNPLANNED)
@cannot_take("in_forward", name=["stats"])
def test_two_losses_before_one_backward(schedule, name):
    check_two_losses(Subject(name, dtype=FP32))


@each("name", "saved", "in_forward")
def test_a_thousand_steps_leave_nothing(name):
    subject = Subject("loss", dtype=FP32)
    hidden, target = subject.batch(24)

    def steps(count):
        for index in range(count):
            subject.step(hidden[: 5 + index % 20], target[: 5 + index % 20])

    with scheduled(name):
        steps(200)
        with nothing_stays():
            blocks = sys.getallocatedblocks()
            steps(1000)
            gc.collect()
            assert sys.getallocatedblocks() < blocks + 500  # of Python's own memory


@every_function
@plans_of_each_function
def test_no_step_leaves_anything_with_or_without_its_backward(schedule, name):
    subject = Subject(name)
    batch = subject.batch()
    subject.step(*batch)
    with nothing_stays():
        subject.step(*batch)
        assert subject.function(*batch).requires_grad


@each("name", "loss", "options", "stats", "logits")
@plans_of_each_function
def test_the_next_call_works_wherever_memory_runs_out(schedule, name):
    subject, empty = Subject(name), Batch.empty
    hidden, target = subject.batch()
    want = subject.step(hidden, target)

    def attempt(allowed):
        asked = itertools.count()

        def scarce(*arguments, **named):
            if next(asked) == allowed:
                raise torch.OutOfMemoryError
            return empty(*arguments, **named)

        with mock.patch.object(Batch, "empty", scarce), suppress(torch.OutOfMemoryError):
            subject.step(leaf(hidden), target)
        return next(asked)

    allocations = attempt(math.inf)
    with nothing_stays():
        for allowed in range(allocations):
            assert attempt(allowed) == allowed + 1
            assert_same_bits(subject.step(hidden, target), want)


def storageless(tensor):
    """Wrap a tensor as the functional collectives return it, with a `data_ptr` of 0."""
    return AsyncCollectiveTensor(tensor.detach())


@each("which", "target", "weight", "bias", "class_weight", "grad_output")
def test_any_tensor_may_be_a_subclass_without_memory(backend, which):
    hidden, weight, target = draw(20, 64, 130)
    given = {"weight": weight.detach(), "target": target, "grad_output": hidden.new_ones(20)}
    given |= {"bias": weight.detach()[:, 0].clone(), "class_weight": weight.detach()[:, 1].abs()}

    def results(weight, target, bias, class_weight, grad_output):
        options = {"class_weight": class_weight, "label_smoothing": 0.1, "reduction": "none"}
        options["backend"], logits = backend, leaf(hidden @ given["weight"].T)
        losses = (
            vp_xent.linear_cross_entropy(hidden, weight, target, bias=bias, **options),
            vp_xent.cross_entropy(logits, target, **options),
        )
        return *losses, *torch.autograd.grad(losses, (hidden, logits), [grad_output] * 2)

    assert_same_bits(results(**given | {which: storageless(given[which])}), results(**given))


def test_so_may_the_logits_of_a_softmax(backend):
    logits, grad_output = draw(20, 130, 20)[:2]
    results = []
    for given in logits, storageless(logits).requires_grad_():
        result = vp_xent.softmax(given, backend=backend)
        results.append([result, *torch.autograd.grad(result, given, grad_output)])
    assert_same_bits(*results)
