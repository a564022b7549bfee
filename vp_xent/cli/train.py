"""Train a small transformer whose tied embedding and head are cut over torchrun's ranks."""

import argparse
import statistics
import time
import zlib
from contextlib import suppress
from pathlib import Path

import torch
from tqdm import tqdm

from vp_xent.cli import first_step, ranks, text
from vp_xent.cli.checkpoints import Checkpoints
from vp_xent.cli.errors import CommandError
from vp_xent.cli.learner import PRECISIONS, Learner
from vp_xent.cli.model import CONTEXT, Transformer

_BATCH = 16


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--text", type=Path, metavar="FILE", help="what to learn (default: Python's documentation)"
    )
    parser.add_argument(
        "--steps", type=_positive, default=100, help="in all (default: %(default)s)"
    )
    parser.add_argument(
        "--precision",
        choices=PRECISIONS,
        default="fp32",
        help="of the products, by autocast; fp16 also scales the loss (default: %(default)s)",
    )
    parser.add_argument(
        "--max-norm",
        type=_norm,
        default=1.0,
        metavar="X",
        help="clip the gradients to this 2-norm, or with inf not at all (default: %(default)s)",
    )
    parser.add_argument(
        "--losses", type=Path, metavar="FILE", help="write each step's loss there, one to a line"
    )
    parser.add_argument(
        "--checkpoints",
        type=Path,
        metavar="DIR",
        help="resume from the latest one there, on any number of ranks, and save one at the end",
    )
    parser.add_argument(
        "--save-every", type=_positive, metavar="N", help="also save one after every N steps"
    )
    parser.set_defaults(check=_prepare, run=run)


def _prepare(arguments: argparse.Namespace) -> text.Corpus:
    corpus = text.load(arguments.text, least=CONTEXT + 1)
    if losses := arguments.losses:
        if arguments.text and losses.exists() and losses.samefile(arguments.text):
            raise CommandError(f"--losses would overwrite the text, {losses}")
        _write(losses, [], "a")  # to fail now, if at all
    if folder := arguments.checkpoints:
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise CommandError(f"cannot make the folder {folder}: {error.strerror}") from error
    elif arguments.save_every:
        raise CommandError("--save-every needs --checkpoints")
    return corpus


def run(arguments: argparse.Namespace) -> None:
    corpus = _prepare(arguments)
    with ranks.joined() as world:
        losses = _train(corpus, arguments, world)
    if arguments.losses and world.rank == 0:
        _write(arguments.losses, losses)


def _train(corpus: text.Corpus, arguments: argparse.Namespace, world: ranks.World) -> list[float]:
    def say(line: str) -> None:
        if world.rank == 0:
            tqdm.write(line)

    torch.manual_seed(0)
    batches = torch.Generator().manual_seed(0)  # every rank draws the same ones
    model = Transformer(corpus.vocab_size, world.group).to(world.device)
    steps, precision = arguments.steps, arguments.precision
    learner = Learner(model, world, PRECISIONS[precision])
    say(f"text    {corpus.name}: {len(corpus.ids):,} tokens, {corpus.vocab_size:,} classes")
    say(f"ranks   {ranks.describe(world)}; the first holds {len(model.head.weight):,} classes")

    losses: list[float] = []
    checkpoints = None
    if arguments.checkpoints:
        name = f"a run in {precision} on text {zlib.crc32(corpus.ids.numpy().tobytes()):08x}"
        checkpoints = Checkpoints(arguments.checkpoints, learner, batches, world, name)
        if losses := checkpoints.resume():
            say(f"resume  after step {len(losses)}")
    first, began, speed, skipped = len(losses), 0.0, "", 0
    quiet = world.rank != 0 or first >= steps
    progress = tqdm(range(first, steps), "train", disable=quiet, unit="step", mininterval=0.5)
    for done, step in enumerate(progress):
        ids, target = (part.to(world.device) for part in corpus.batch(_BATCH, CONTEXT, batches))
        loss = learner.differentiate(ids, target)
        if done == skipped and not learner.overflowed():  # the first that counts
            verdict = first_step.check(model, ids, target, loss, world, step + 1, precision)
            say(f"check   {verdict}")
        skipped += not learner.update(arguments.max_norm)
        losses.append(loss.item())
        if done == 0:  # which compiled the kernels and made the check
            began = time.perf_counter()
        else:
            speed = f", {done * ids.numel() / (time.perf_counter() - began):,.0f} tokens/s"
        progress.set_postfix_str(f"loss {losses[-1]:.3f}{speed}", refresh=False)
        if checkpoints and (step + 1 == steps or (step + 1) % (arguments.save_every or steps) == 0):
            say(f"saved   {checkpoints.save(losses)}")

    last = statistics.mean(losses[-max(min(steps // 10, 10), 1) :])
    if learner.scaler.is_enabled():
        say(f"scale   {learner.scaler.get_scale():g}, after {skipped} steps skipped for overflow")
    say(f"done    {len(losses)} {precision} steps, loss {losses[0]:.3f} -> {last:.3f}{speed}")
    return losses


def _write(path: Path, losses: list[float], mode: str = "w") -> None:
    try:
        with path.open(mode) as file:
            file.writelines(f"{loss}\n" for loss in losses)
    except OSError as error:
        raise CommandError(f"cannot write {path}: {error.strerror}") from error


def _positive(word: str) -> int:
    if not word.isdecimal() or int(word) == 0:
        raise argparse.ArgumentTypeError(f"must be a whole number from 1 up, got {word!r}")
    return int(word)


def _norm(word: str) -> float:
    with suppress(ValueError):
        if float(word) > 0:
            return float(word)
    raise argparse.ArgumentTypeError(f"must be a number above 0, or inf, got {word!r}")
