"""The trainer's state in PyTorch's distributed format, which any number of ranks can load."""

import io
import json
import logging
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from vp_xent.cli.errors import CommandError
from vp_xent.cli.learner import Learner
from vp_xent.cli.ranks import World


class Checkpoints:
    """A folder with a subfolder for each saved step. All ranks call each method together."""

    def __init__(
        self, folder: Path, learner: Learner, batches: torch.Generator, world: World, run: str
    ) -> None:
        """`run` names what a resumed run must have in common with the one that saved."""
        self._folder, self._learner, self._batches = folder, learner, batches
        self._world, self._run = world, run

    def save(self, losses: list[float]) -> Path:
        path = self._folder / f"step-{len(losses):06d}"
        with _checkpointing(f"cannot write {path}") as dcp:
            dcp.save(self._state(losses), checkpoint_id=path)
        return path

    def resume(self) -> list[float]:
        """Load the latest whole checkpoint, if there is one. Returns each earlier step's loss."""
        # The metadata is written last. One rank looks, so that all take the same step.
        found = [[file.parent for file in self._folder.glob("step-[0-9]*/.metadata")]]
        if self._world.group is not None:
            dist.broadcast_object_list(found, group=self._world.group)
        if not found[0]:
            return []
        path = max(found[0], key=lambda each: (len(each.name), each.name))
        with _checkpointing(f"cannot read {path}") as dcp:
            _verify(path, dcp.FileSystemReader(path))
            state = {"run": ""}
            dcp.load(state, checkpoint_id=path)
            if state["run"] != self._run:
                raise CommandError(f"{path} is of {state['run']}, but this is {self._run}")
            whole = self._state([])
            dcp.load(whole, checkpoint_id=path)
        self._learner.load_state_dict(whole)
        self._batches.set_state(whole["batches"])
        losses: list[float] = json.loads(whole["losses"])
        return losses

    def _state(self, losses: list[float]) -> dict[str, Any]:
        own = {"run": self._run, "losses": json.dumps(losses), "batches": self._batches.get_state()}
        return self._learner.state_dict() | own


def _verify(path: Path, reader: Any) -> None:
    """Check each entry, a `torch.save` archive, against the CRCs in it, which loading ignores."""
    name = ".metadata"
    try:
        for entry in reader.read_metadata().storage_data.values():
            name = entry.relative_path
            with (path / name).open("rb") as file:
                file.seek(entry.offset)
                data = file.read(entry.length)
            if len(data) < entry.length:
                raise EOFError("it ends too soon")
            if zipfile.ZipFile(io.BytesIO(data)).testzip() is not None:
                raise zipfile.BadZipFile("a checksum does not match")
    except OSError as error:
        raise CommandError(f"cannot read {path / name}: {error.strerror or error}") from error
    except Exception as error:  # a damaged pickle can raise anything
        raise CommandError(
            f"cannot read {path}: {name} is truncated or damaged ({error}). "
            "Remove that folder to resume from the checkpoint before it"
        ) from error


@contextmanager
def _checkpointing(failure: str) -> Iterator[Any]:
    """The module, which is slow to import. It raises one rank's failure on all."""
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.api import CheckpointException

    logging.disable(logging.WARNING)  # it would log the traceback too
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            yield dcp
    except CheckpointException as error:
        cause, _ = next(iter(error.failures.values()))
        raise CommandError(f"{failure}: {str(cause) or type(cause).__name__}") from error
    finally:
        logging.disable(logging.NOTSET)
