"""Measure a step's time, peak memory and error, on ranks that stay in step if one fails."""

import gc
import math
import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from benchmarking.peers import Peer
from benchmarking.problem import Problem, Results
from vp_xent.cli import ranks

T = TypeVar("T")
Figures = dict[str, Any]

# These rounds do not count. A GPU that has idled, as while a step was compiled, runs faster for
# longer than one burst, which would favour whatever comes first.
_SETTLING = 1


class Failure(Exception):
    """Says why there is no result. Every rank raises it together."""


@dataclass(frozen=True)
class Team:
    """Keeps the ranks of a run in step, whatever fails on one of them."""

    world: ranks.World
    group: dist.ProcessGroup  # for the steps; outside torchrun, a group of one
    control: dist.ProcessGroup | None  # for figures and failures, apart from the steps' traffic

    def synchronize(self) -> None:
        if self.world.device.type == "cuda":
            torch.cuda.synchronize()

    def gather(self, value: T) -> list[T]:
        """Return each rank's value once its device is idle, or raise if a rank has failed."""
        self.synchronize()
        return self._exchange(value)

    def attempt(self, work: Callable[[], T]) -> T:
        """Do `work` on every rank, and raise a `Failure` on all of them if it raises on any.

        A rank that fails tells the others at their next `gather`. If it has left them inside a
        step's collective, they never get there: the control group times out, and the run ends.
        """
        try:
            result = work()
            self.gather(None)
            return result
        except Failure:
            raise
        except Exception as error:
            failure = Failure(_describe(error))
        self._exchange(failure)
        raise failure

    def _exchange(self, value: Any) -> list[Any]:
        values = [value] * self.world.size
        if self.control is not None:
            dist.all_gather_object(values, value, self.control)
        for each in values:
            if isinstance(each, Failure):
                # A new one, as `each` and this frame would keep each other and the groups alive.
                raise Failure(*each.args)
        return values


@contextmanager
def assembled() -> Iterator[Team]:
    with ranks.joined() as world:
        if world.group is not None:
            control = dist.new_group(backend="gloo", timeout=timedelta(minutes=2))
            yield Team(world, world.group, control)
            return
        backend = "nccl" if world.device.type == "cuda" else "gloo"
        store = dist.HashStore()  # type: ignore[attr-defined]
        dist.init_process_group(backend, store=store, rank=0, world_size=1)
        assert dist.group.WORLD is not None
        try:
            yield Team(world, dist.group.WORLD, None)
        finally:
            dist.destroy_process_group()


def _describe(error: Exception) -> str:
    if isinstance(error, torch.OutOfMemoryError):
        return "out of memory"
    message = " ".join(str(error).split())[:200]
    if isinstance(error, ModuleNotFoundError):
        return f"missing: {message}"
    if isinstance(error, NotImplementedError):
        return f"not supported: {message}"
    return f"failed: {type(error).__name__}: {message}"


class Bench:
    """Measures steps on one problem. All ranks call each method together, and get one answer."""

    def __init__(self, problem: Problem, team: Team, rounds: int, burst: float) -> None:
        self._problem, self._team, self._rounds, self._burst = problem, team, rounds, burst
        self._exact = problem.exact()
        self._floor = problem.floor()
        self._floor()  # This lets cuBLAS choose its kernels.
        self._floor_seconds = self._seconds(self._floor, 2)

    def floor(self) -> Figures:
        self._floor_burst()
        return {"ms": 1e3 * self._floor_burst(), "time": 1.0}

    def peer(self, peer: Peer) -> Figures:
        with warnings.catch_warnings(action="ignore"):  # some list all that they do not find
            loss = peer.loss(self._problem, self._team.group)
        self._problem.reset()
        self._team.gather(None)  # no rank starts a step unless all can
        step: Callable[[], Any] = partial(self._problem.step, loss)
        on_gpu = self._problem.hidden.is_cuda
        gc.collect()
        torch.cuda.empty_cache()
        # Read before the first step, so that a workspace which is kept between steps counts.
        before = torch.cuda.memory_allocated() if on_gpu else 0
        with peer.context():
            results = step()
            errors = {name: self._error(results, name) for name in self._exact}
            before += self._problem.returned_bytes(results)
            del results
            if on_gpu:
                torch.cuda.reset_peak_memory_stats()
            seconds = self._seconds(step, 1)
            gib = None
            if on_gpu:
                gib = max(self._team.gather(torch.cuda.max_memory_allocated() - before)) / 2**30
            if self._problem.settings.graph:
                step = _captured(step)
            return self._times(step, seconds) | {"gib": gib, "errors": errors}

    def _times(self, step: Callable[[], object], seconds: float) -> Figures:
        """Time step and floor in alternating bursts, since a GPU's clock follows its power draw."""
        steps, floors = [], []
        for _ in range(_SETTLING + self._rounds):
            seconds = self._seconds(step, math.ceil(self._burst / seconds))
            steps.append(seconds)
            floors.append(self._floor_burst())
        del steps[:_SETTLING], floors[:_SETTLING]
        ratios = [ours / floor for ours, floor in zip(steps, floors, strict=True)]
        return {
            "ms": 1e3 * statistics.median(steps),
            "floor_ms": 1e3 * statistics.median(floors),
            "time": statistics.median(ratios),
            "spread": max(ratios) - min(ratios),
            "ratios": ratios,
        }

    def _floor_burst(self) -> float:
        repeats = math.ceil(self._burst / self._floor_seconds)
        self._floor_seconds = self._seconds(self._floor, repeats)
        return self._floor_seconds

    def _seconds(self, run: Callable[[], object], repeats: int) -> float:
        """Time one call on the slowest rank, so that all ranks derive the same counts from it."""
        self._team.gather(None)
        start = time.perf_counter()
        for _ in range(repeats):
            run()
        self._team.synchronize()
        return max(self._team.gather(time.perf_counter() - start)) / repeats

    def _error(self, results: Results, name: str) -> float | None:
        """Return the relative 2-norm error over all ranks, or None for NaN, which JSON lacks."""
        exact = self._exact[name]
        norms = self._team.gather([(results[name] - exact).norm().item(), exact.norm().item()])
        wrong, size = (math.hypot(*each) for each in zip(*norms, strict=True))
        return wrong / (size or 1) if math.isfinite(wrong) else None


def trace(problem: Problem, team: Team, file: Path) -> None:
    """Save the first rank's profile of three of our steps."""
    problem.step(problem.ours)
    team.gather(None)
    with torch.profiler.profile(acc_events=True) as profile:
        for _ in range(3):
            with torch.profiler.record_function("step"):
                problem.step(problem.ours)
        team.synchronize()
    if team.world.rank == 0:
        profile.export_chrome_trace(str(file))


def _captured(step: Callable[[], object]) -> Callable[[], None]:
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        step()  # cuBLAS takes a workspace for each stream
    with torch.cuda.graph(graph, stream=stream):
        step()
    return graph.replay
