"""Train a small transformer whose tied embedding and head are sharded over torchrun's ranks."""

import argparse
import io
import json
import logging
import re
import statistics
import time
import warnings
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import charset_normalizer
import torch
import torch.distributed as dist
from torch import Tensor
from tqdm import tqdm

from vp_xent.cli.model import CONTEXT, Learner, Transformer
from vp_xent.cli.ranks import World, joined
from vp_xent.cli.usage import CommandError, number, positive_int

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_TOLERANCE = {"fp32": 1e-4, "bf16": 2e-2, "fp16": 3e-3}  # in 16 bits, every layer rounds
_BATCH = 16
_MOST_WORDS = 32767  # rarer words share one more id


def configure(parser: argparse.ArgumentParser) -> None:
    add, norm = parser.add_argument, number(float, lambda x: x > 0, "a number above 0, or inf")
    add("--text", type=Path, metavar="FILE", help="what to learn (default: Python's documentation)")
    add("--steps", type=positive_int, default=100, help="counting resumed ones (default: 100)")
    about = "the GEMMs' dtype under autocast; fp16 also scales the loss (default: fp32)"
    add("--precision", choices=_DTYPES, default="fp32", help=about)
    about = "clip the gradients to this 2-norm, or with inf not at all (default: 1)"
    add("--max-norm", type=norm, default=1.0, metavar="X", help=about)
    add("--losses", type=Path, metavar="FILE", help="write each step's loss there, one to a line")
    about = "resume from the latest one there, on any number of ranks, and save one at the end"
    add("--checkpoints", type=Path, metavar="DIR", help=about)
    add("--save-every", type=positive_int, metavar="N", help="also save one after every N steps")
    parser.set_defaults(check=_prepare, run=run)


def run(flags: argparse.Namespace) -> None:
    tokens = _prepare(flags)
    with joined() as world:
        losses = _train(tokens, flags, world)
    if flags.losses and world.rank == 0:
        with _explained(f"cannot write {flags.losses}"):
            flags.losses.write_text("".join(f"{loss}\n" for loss in losses))


def _prepare(flags: argparse.Namespace) -> Tensor:
    """Return the text's token ids, and fail now if an output cannot be written."""
    tokens = tokenize(flags.text)
    if losses := flags.losses:
        if flags.text and losses.exists() and losses.samefile(flags.text):
            raise CommandError(f"--losses would overwrite the text, {losses}")
        with _explained(f"cannot write {losses}"):
            losses.open("a").close()
    if flags.checkpoints:
        with _explained(f"cannot make the folder {flags.checkpoints}"):
            flags.checkpoints.mkdir(parents=True, exist_ok=True)
    elif flags.save_every:
        raise CommandError("--save-every needs --checkpoints")
    return tokens


def _train(tokens: Tensor, flags: argparse.Namespace, world: World) -> list[float]:
    """Run the training loop, and return the loss of every step, including resumed ones."""
    torch.manual_seed(0)
    batches = torch.Generator().manual_seed(0)  # every rank draws the same batches
    vocab_size, steps, precision = int(tokens.max()) + 1, flags.steps, flags.precision
    model = Transformer(vocab_size, world.group).to(world.device)
    learner = Learner(model, world, _DTYPES[precision])
    source = flags.text or "Python's documentation"
    world.say(f"text    {source}: {len(tokens):,} tokens, {vocab_size:,} classes")
    world.say(f"ranks   {world.describe()}; the first holds {len(model.head.weight):,} classes")

    losses: list[float] = []
    run_name = f"a run in {precision} on text {zlib.crc32(tokens.numpy().tobytes()):08x}"

    def state_dict() -> dict[str, Any]:
        own = {"run": run_name, "losses": json.dumps(losses), "batches": batches.get_state()}
        return learner.state_dict() | own

    if flags.checkpoints and (latest := _latest_checkpoint(flags.checkpoints, world)):
        _load_checkpoint(latest, state := state_dict())
        learner.load_state_dict(state)
        batches.set_state(state["batches"])
        losses += json.loads(state["losses"])
        world.say(f"resume  after step {len(losses)}")

    todo, began, speed, skipped = range(len(losses) + 1, steps + 1), 0.0, "", 0
    progress = tqdm(todo, "train", disable=world.rank > 0 or not todo, unit="step", mininterval=0.5)
    for done, step in enumerate(progress):
        ids, target = draw_batch(tokens, batches, world.device)
        loss = learner.forward_backward(ids, target)
        if done == skipped and not learner.overflowed():  # check the first step that is taken
            world.say(f"check   {_verdict(step, learner.errors(ids, target, loss), precision)}")
        skipped += not learner.update(flags.max_norm)
        losses.append(loss.item())
        if done == 0:  # this step compiled the kernels, so it is not timed
            began = time.perf_counter()
        else:
            speed = f", {done * ids.numel() / (time.perf_counter() - began):,.0f} tokens/s"
        progress.set_postfix_str(f"loss {losses[-1]:.3f}{speed}", refresh=False)
        if flags.checkpoints and (step == steps or step % (flags.save_every or steps) == 0):
            path = flags.checkpoints / f"step-{step:06d}"
            with _checkpointing(f"cannot write {path}") as dcp:
                dcp.save(state_dict(), checkpoint_id=path)
            world.say(f"saved   {path}")

    last = statistics.mean(losses[-max(min(steps // 10, 10), 1) :])
    if (scaler := learner.scaler).is_enabled():
        world.say(f"scale   {scaler.get_scale():g}, after {skipped} steps skipped for overflow")
    world.say(f"done    {len(losses)} {precision} steps, loss {losses[0]:.3f} -> {last:.3f}{speed}")
    return losses


def _verdict(step: int, errors: list[float], precision: str) -> str:
    report = "loss {:.0e}, tied weight's gradient {:.0e}, other gradients {:.0e}".format(*errors)
    if max(errors) > _TOLERANCE[precision]:
        raise CommandError(f"step {step} is off the dense float64 reference. Errors: {report}")
    return f"step {step} matches the dense float64 reference. Errors: {report}"


def tokenize(path: Path | None) -> Tensor:
    """Turn a file, or Python's documentation, into ids over a vocabulary of its own words."""
    from pydoc_data.topics import topics

    text = read_text(path) if path else "\n".join(topics[key] for key in sorted(topics))
    words = re.findall(r"\w+|[^\w\s]|\n", re.sub(r"\r\n?", "\n", text))
    if len(words) <= CONTEXT:
        raise CommandError(f"{path} has {len(words)} words and signs; training needs {CONTEXT + 1}")
    id_of = {word: id_ for id_, (word, _) in enumerate(Counter(words).most_common(_MOST_WORDS))}
    return torch.tensor([id_of.get(word, _MOST_WORDS) for word in words])


def read_text(path: Path) -> str:
    encodings = ["utf_8", "utf_16", "utf_16_le", "utf_16_be"]
    with _explained(f"cannot read {path}"):
        # The default threshold takes a text that is rich in symbols for noise.
        text = charset_normalizer.from_path(path, cp_isolation=encodings, threshold=1.0).best()
    if text is None:
        raise CommandError(f"{path} is not UTF-8 or UTF-16 text")
    return str(text)


def draw_batch(tokens: Tensor, rng: torch.Generator, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return windows from random places, [batch, CONTEXT], and the same one token later."""
    starts = torch.randint(len(tokens) - CONTEXT, (_BATCH, 1), generator=rng)
    windows = tokens[starts + torch.arange(CONTEXT + 1)]
    return windows[:, :-1].to(device), windows[:, 1:].to(device)


def _latest_checkpoint(folder: Path, world: World) -> Path | None:
    """Find the latest checkpoint that is complete, which it is once its metadata exists."""
    found = [[file.parent for file in folder.glob("step-[0-9]*/.metadata")]]
    if world.group is not None:  # all ranks must resume from the same step
        dist.broadcast_object_list(found, group=world.group)
    return max(found[0], key=lambda each: (len(each.name), each.name), default=None)


def _load_checkpoint(path: Path, state: dict[str, Any]) -> None:
    """Fill `state` in place, unless the checkpoint is damaged or belongs to another run."""
    with _checkpointing(f"cannot read {path}") as dcp:
        _check_crcs(path, dcp.FileSystemReader(path))
        dcp.load(saved := {"run": ""}, checkpoint_id=path)
        if saved["run"] != state["run"]:
            raise CommandError(f"{path} is of {saved['run']}, but this is {state['run']}")
        dcp.load(state, checkpoint_id=path)


def _check_crcs(path: Path, reader: Any) -> None:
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
    """Yield `dcp`, which is slow to import, and turn any rank's failure into one line on all."""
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


@contextmanager
def _explained(failure: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CommandError(f"{failure}: {error.strerror}") from error
