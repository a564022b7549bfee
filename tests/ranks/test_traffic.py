"""Check all that a step sends, to the byte, and that the all-reduce of dX overlaps wgrad."""

import json
import re
from contextlib import ExitStack, contextmanager
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.profiler import ProfilerActivity, profile, record_function

import vp_xent
from tests.cases import own_rows
from tests.harness import BF16, FP32, FP64, cannot_take, draw, each, fused, leaf
from vp_xent import VocabShard, planner
from vp_xent.cli import forecast
from vp_xent.core.head import Head
from vp_xent.distributed import collectives
from vp_xent.distributed.collectives import all_gather_async

N, H = 300, 64  # 1 to 4 ranks divide N
GATHER, REDUCE, SCATTER = "all-gather", "all-reduce", "reduce-scatter"
HEADER = GATHER, 672
MODES = "replicated", "sequence", "partial"

# The group's own methods, under torch 2.11's names and 2.13's. Every function ends in these,
# however it was imported.
METHODS = {
    "allreduce": REDUCE,
    "_allgather_base": GATHER,
    "all_gather_single": GATHER,
    "_reduce_scatter_base": SCATTER,
    "reduce_scatter_single": SCATTER,
}


# "recomputed" sends as "saved" does, and cuts its columns as "chunked" does.
pytestmark = cannot_take("recomputed")


@contextmanager
def recorded(group):
    """List each collective, with the bytes that this rank puts in."""
    sent, before = [], group._get_sequence_number_for_group()

    def watched(method, collective):
        def send(self, *arguments):
            inputs = arguments[0] if collective == REDUCE else [arguments[1]]
            sent.append((collective, sum(tensor.nbytes for tensor in inputs)))
            return method(self, *arguments)

        return send

    with ExitStack() as stack:
        for name, collective in METHODS.items():
            if method := getattr(dist.ProcessGroup, name, None):
                wrapper = watched(method, collective)
                stack.enter_context(mock.patch.object(dist.ProcessGroup, name, wrapper))
        yield sent
    # The backend numbers its collectives, of whatever kind and from whatever caller.
    assert group._get_sequence_number_for_group() - before == len(sent), "one went unrecorded"


def sharded(world, mode, dtype=BF16, rows=72, ignored=0.0):
    shard = VocabShard.split(rows * world.size, world.group)
    hidden, weight, target = draw(N, H, shard.vocab_size, dtype, ignored=ignored)
    if mode == "sequence":
        hidden = leaf(hidden.chunk(world.size)[world.rank])
    return hidden, own_rows(weight, shard), target, shard


def statistics(*inputs, **options):
    stats = vp_xent.linear_token_stats(*inputs, **options)
    return (stats.logprob + stats.lse).sum()


def observe(world, mode, function=None, *, requires_grad=(True, True), drawn=None, **options):
    """Check one step's collectives against the forecast. Return them, its plan and `num_valid`."""
    hidden, weight, target, shard = sharded(world, mode, **drawn or {})
    inputs = leaf(hidden, requires_grad[0]), leaf(weight, requires_grad[1]), target
    function = function or vp_xent.linear_cross_entropy
    planning = mock.patch.object(planner, "make_plan", wraps=planner.make_plan)
    with planning as spy, recorded(world.group) as sent:
        result = function(*inputs, shard=shard, hidden_mode=mode, **options)
        if result.requires_grad:
            result.sum().backward()

    problem, plan = spy.call_args.args[0], planner.make_plan(*spy.call_args.args)
    valid = target >= 0 if options.get("host_sync", True) else None
    predicted = forecast.predict(problem, plan, mode, valid)
    assert sent == [(message.collective, message.size) for message in predicted]
    return sent, plan, N if valid is None else int(valid.sum())


def chunks(plan, num_valid):
    return [
        min(plan.chunk_size, num_valid - first) for first in range(0, num_valid, plan.chunk_size)
    ]


@each("ignored", 0.0, 0.4)
def test_replicated_sends_stats_and_dx_for_each_chunk(world, schedule, ignored):
    sent, plan, num_valid = observe(world, "replicated", drawn={"ignored": ignored})
    assert (num_valid < N) == (ignored > 0)
    assert plan.grad_in_forward == (schedule == "in_forward")
    stats = [(GATHER, n * 3 * 4) for n in chunks(plan, num_valid)]
    dx = [(REDUCE, (n + 1) * H * 4) for n in chunks(plan, num_valid)]
    in_turn = [message for pair in zip(stats, dx, strict=True) for message in pair]
    assert sent == [HEADER, *(in_turn if plan.grad_in_forward else stats + dx)]


@each("ignored", 0.0, 0.4)
def test_sequence_gathers_one_chunk_ahead_and_scatters_each(world, schedule, ignored):
    sent, plan, _ = observe(world, "sequence", drawn={"ignored": ignored})
    valid = (sharded(world, "sequence", ignored=ignored)[2] >= 0).view(world.size, -1)
    windows = valid.split(N if schedule == "saved" else 128 // world.size // 8 * 8, 1)
    hidden = [(GATHER, each.shape[1] * H * 2) for each in windows]
    stats = [(GATHER, int(each.sum()) * 3 * 4) for each in windows]
    dx = [(SCATTER, world.size * (each.shape[1] + 1) * H * 4) for each in windows]
    if schedule == "saved":
        assert sent == [HEADER, *hidden, *stats, *dx]
        return

    def one_ahead(*others):
        rounds = zip([*hidden[1:], None], *others, strict=True)
        return [hidden[0], *(message for each in rounds for message in each if message)]

    if plan.grad_in_forward:
        assert sent == [HEADER, *one_ahead(stats, dx)]
    else:
        assert sent == [HEADER, *one_ahead(stats), (REDUCE, 9 * 4), *one_ahead(dx)]


@each("ignored", 0.0, 0.4)
def test_partial_sends_only_stats(world, schedule, ignored):
    sent, plan, num_valid = observe(world, "partial", drawn={"ignored": ignored})
    assert sent == [HEADER, *[(GATHER, n * 3 * 4) for n in chunks(plan, num_valid)]]


@each("mode", *MODES)
def test_no_valid_token_sends_only_the_header(world, schedule, mode):
    sent, _, _ = observe(world, mode, drawn={"ignored": 1.1})
    assert sent == [HEADER]


def test_without_the_wait_ignored_tokens_are_sent_too(world, schedule):
    sent, _, _ = observe(world, "replicated", drawn={"ignored": 0.4}, host_sync=False)
    assert sent == observe(world, "replicated")[0]


@each("requires_grad", (True, False), (False, True), (False, False))
@cannot_take("saved", "in_forward", requires_grad=[(False, False)])
def test_sequence_gathers_again_only_for_a_backward_that_needs_it(world, schedule, requires_grad):
    with mock.patch.object(collectives, "all_gather_async", wraps=all_gather_async) as gather:
        observe(world, "sequence", requires_grad=requires_grad)
    passes = 1 + (schedule == "chunked" and any(requires_grad))
    assert sum(len(call.args[0]) for call in gather.call_args_list) == passes * N // world.size


def test_only_a_frozen_hidden_saves_traffic(world, schedule):
    everything, _, _ = observe(world, mode := "replicated")
    gathers = [message for message in everything if message[0] == GATHER]
    assert observe(world, mode, requires_grad=(True, False))[0] == everything
    assert observe(world, mode, requires_grad=(False, True))[0] == gathers
    assert observe(world, mode, requires_grad=(False, False))[0] == gathers


@pytest.mark.parametrize(("top_k", "num_candidates"), [(0, 0), (5, 0), (2, 3)])
@cannot_take("in_forward")
def test_statistics_lengthen_the_all_gather_and_add_no_collective(
    world, schedule, top_k, num_candidates
):
    candidates = (
        torch.arange(num_candidates, device=world.device).expand(N, -1) if num_candidates else None
    )
    options = {"entropy": True, "top_k": top_k, "candidates": candidates}
    sent, plan, num_valid = observe(
        world, "replicated", statistics, drawn={"ignored": 0.4}, **options
    )
    stats = [(GATHER, n * (7 + num_candidates + 2 * top_k) * 4) for n in chunks(plan, num_valid)]
    assert sent == [HEADER, *stats, *[(REDUCE, (n + 1) * H * 4) for n in chunks(plan, num_valid)]]


def test_float64_doubles_all_but_the_header(world, schedule):
    in_fp32, in_fp64 = (observe(world, "sequence", drawn={"dtype": t})[0] for t in (FP32, FP64))
    assert in_fp64 == [HEADER, *[(collective, 2 * size) for collective, size in in_fp32[1:]]]


@each("mode", *MODES)
def test_the_planners_own_choice_is_predicted(world, mode):
    observe(world, mode, memory_budget=0)
    observe(world, mode, reduction="none")


@each("mode", *MODES)
def test_no_message_grows_with_the_vocabulary(world, schedule, mode):
    small, large = (observe(world, mode, drawn={"rows": rows})[0] for rows in (72, 8 * 72))
    assert small == large


def test_the_recording_notices_any_other_collective(world):
    with pytest.raises(AssertionError, match="unrecorded"), recorded(world.group):
        dist.broadcast(torch.zeros(1, device=world.device), 0)


@each("mode", "replicated", "sequence")
def test_dw_is_issued_between_the_start_of_the_sum_and_the_wait(world, schedule, mode):
    """This uses the profiler, which unlike a dispatch mode sees inside the library's operators."""
    *inputs, shard = sharded(world, mode, FP32, rows=600)  # two blocks of columns, if "chunked"
    _, plan, _ = observe(world, mode, drawn={"dtype": FP32, "rows": 600}, backend="torch")
    sizes, wait = chunks(plan, N), dist.Work.wait
    if mode == "sequence" and len(sizes) > 1:
        sizes = chunks(plan._replace(chunk_size=128 // world.size // 8 * 8 * world.size), N)

    def marked(*arguments):
        with record_function("a wait"):
            return wait(*arguments)

    profiler = profile(activities=[ProfilerActivity.CPU], record_shapes=True)
    with mock.patch.object(dist.Work, "wait", marked), profiler:
        fused(*inputs, shard=shard, hidden_mode=mode, backend="torch")

    def word(event):
        if event.name() in ("aten::mm", "aten::addmm"):  # only dW's terms run over the tokens
            terms = event.shapes()[1 + (event.name() == "aten::addmm")][0]
            return "dW " * (terms in sizes)
        if event.name().startswith("c10d::"):
            return "sum " * ("reduce" in event.name())
        return "wait " * (event.name() == "a wait")

    events = sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    order = "".join(map(word, events))
    earlier = "(dW )*" * (schedule == "chunked")  # dX is whole only with the last block of columns.
    stamp = "(wait )+sum wait " * (mode == "sequence" and schedule == "chunked")
    assert re.fullmatch(f"{stamp}((wait )*{earlier}sum (dW )+wait ){{{len(sizes)}}}", order), order


@cannot_take("saved")
def test_a_chunks_gemms_are_issued_while_the_next_chunk_is_gathered(world, schedule):
    *inputs, shard = sharded(world, "sequence")
    order, gather = [], Head.row_gather

    def started(*arguments):
        out, work = all_gather_async(*arguments)
        order.append("start")
        return out, mock.Mock(wait=lambda: order.append("wait") or work.wait())

    with (
        mock.patch.object(collectives, "all_gather_async", started),
        mock.patch.object(Head, "row_gather", lambda *x: order.append("GEMM") or gather(*x)),
    ):
        fused(*inputs, shard=shard, hidden_mode="sequence")
    one_pass = "start (wait start (GEMM )+){2,}wait (GEMM )+"
    assert re.fullmatch(one_pass * (1 + (schedule == "chunked")), " ".join([*order, ""])), order


class Kernel(NamedTuple):
    start: float  # microseconds
    stop: float
    stream: int
    name: str


def last_kernel(trace, family, at_least=0):
    """Find a kernel in a Chrome trace, whose other categories repeat kernels' names and spans."""
    kernels = [
        Kernel(event["ts"], event["ts"] + event["dur"], event["args"]["stream"], event["name"])
        for event in trace["traceEvents"]
        if event.get("cat") == "kernel"
    ]
    named = [kernel for kernel in kernels if re.search(family, kernel.name, re.IGNORECASE)]
    found = [kernel for kernel in named if kernel.stop - kernel.start >= at_least]
    assert found, f"no {family} of {at_least} us or more among {kernels}"
    return max(found)


@pytest.mark.gpu
@each("budget", None, 2**28)  # save-and-recompute, and gradient-in-forward
def test_the_all_reduce_overlaps_dw_on_the_device(several, budget, tmp_path, capsys):
    shard = VocabShard.split(16032 * several.size, several.group)
    hidden, weight, target = draw(8192, 4096, 16032, BF16, ignored=0)
    for _ in range(2):  # loading a kernel, or a first allocation, may stall the other streams
        fused(hidden, weight, target, shard=shard, memory_budget=budget)
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as profiler:
        fused(hidden, weight, target, shard=shard, memory_budget=budget)
        torch.cuda.synchronize()
    path = tmp_path / f"rank{several.rank}.json"
    profiler.export_chrome_trace(str(path))
    trace = json.loads(path.read_bytes())

    # No GPU makes a chunk's dW in 200 us. Length alone would not tell it, since on a
    # shared GPU any kernel's span may include another rank's turn.
    dw = last_kernel(trace, "wgrad|gemm|nvjet|cutlass|matmul", at_least=200)
    total = last_kernel(trace, "nccl.*AllReduce")
    origin = min(dw.start, total.start)
    with capsys.disabled():
        for start, stop, stream, name in total, dw:
            span = f"{start - origin:.0f} to {stop - origin:.0f} us"
            print(f"\nrank {several.rank}: {span} on stream {stream}: {name[:60]}")
    assert total.stream != dw.stream
    assert max(total.start, dw.start) < min(total.stop, dw.stop)
