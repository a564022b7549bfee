"""The ranks of a run, kept in step whatever fails on one of them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from vp_xent.cli import ranks

T = TypeVar("T")


class Failure(Exception):
    """Why there is no result. Every rank raises it together."""


@dataclass(frozen=True)
class Team:
    world: ranks.World
    group: dist.ProcessGroup  # for the steps; outside torchrun, a group of one
    control: dist.ProcessGroup | None  # for figures and failures, apart from the steps' traffic

    def synchronize(self) -> None:
        if self.world.device.type == "cuda":
            torch.cuda.synchronize()

    def gather(self, value: T) -> list[T]:
        """Each rank's value, once its device is idle. Raises if a rank has failed instead."""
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
