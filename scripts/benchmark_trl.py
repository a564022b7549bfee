#!/usr/bin/env python3
"""Measure whole steps of trl's SFT and distillation, and an evaluation, stock and patched.

The models are random, in bfloat16. A training step is the trainer's own loss on one fixed batch,
backward, and fused AdamW. A distillation's sampling is left out, since the patch does not touch it.
"""

import argparse
import gc
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # measure this checkout

import torch
import transformers
import trl
from datasets import Dataset
from tokenizers import Tokenizer, models
from torch import Tensor

from benchmark_model import MODELS, random_model
from vp_xent.cli.usage import positive_int
from vp_xent.integrations import transformers as model_patch
from vp_xent.integrations import trl as trl_patch

Step = Callable[[bool], Tensor]  # It takes whether to patch, and returns the loss.


def training(kind: str, make: Callable[[], Any], ids: Tensor, folder: str) -> Step:
    words = Tokenizer(models.WordLevel({"pad": 0, "end": 1}, "pad"))
    special = {"pad_token": "pad", "eos_token": "end"}
    given = {
        "processing_class": transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special)
    }
    settings = {"use_cpu": ids.is_cpu, "bf16": ids.is_cuda, "report_to": []}
    if kind == "sft":
        given |= {"train_dataset": Dataset.from_list([{"input_ids": [1, 1]}])}
        trainer = trl.SFTTrainer(make(), trl.SFTConfig(folder, **settings), **given)
        batch = {"input_ids": ids, "labels": ids, "attention_mask": torch.ones_like(ids)}
    else:
        given |= {"train_dataset": Dataset.from_list([{"prompt": "end"}])}
        config = trl.DistillationConfig(folder, **settings)
        trainer = trl.DistillationTrainer(make(), make(), config, **given)
        batch = {"prompt_ids": ids[:, :1], "completion_ids": ids[:, 1:]}
        batch |= {key.replace("ids", "mask"): torch.ones_like(x) for key, x in batch.items()}
    optimizer = torch.optim.AdamW(trainer.model.train().parameters(), 0.0, fused=True)

    def step(patched: bool) -> Tensor:
        (trl_patch.patch if patched else trl_patch.unpatch)()
        loss: Tensor = trainer.compute_loss(trainer.model, dict(batch))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


def evaluation(model: Any, ids: Tensor) -> Step:
    @torch.no_grad()
    def step(patched: bool) -> Any:
        (model_patch.patch if patched else model_patch.unpatch)(model)
        return model.eval()(ids, labels=ids).loss

    return step


def measure(name: str, step: Step, rounds: int, on_gpu: bool) -> None:
    """Let the two ways take turns, since a GPU's clock drifts. The first two rounds warm up."""
    taken: dict[bool, list[tuple[float, float, float]]] = {True: [], False: []}
    for _ in range(2 + rounds):
        for patched, steps in taken.items():
            if on_gpu:
                torch.cuda.reset_peak_memory_stats()
            start = time.perf_counter()
            loss = step(patched).item()  # which waits for all of it
            peak = torch.cuda.max_memory_allocated() if on_gpu else torch.nan
            steps.append((1e3 * (time.perf_counter() - start), peak / 2**30, loss))
    for patched, steps in taken.items():
        ms, gib, losses = zip(*steps[2:], strict=True)
        figures = f"{statistics.median(ms):9.1f}{max(ms) - min(ms):8.1f}{max(gib):10.2f}"
        print(
            f"{name:14}{'patched' if patched else 'stock':9}{figures}{losses[0]:10.4f}", flush=True
        )


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", choices=MODELS, default="qwen3-0.6b", help="default: %(default)s"
    )
    parser.add_argument("--rows", type=positive_int, default=4, help="default: %(default)s")
    parser.add_argument("--length", type=positive_int, default=2048, help="default: %(default)s")
    parser.add_argument("--rounds", type=positive_int, default=5, help="default: %(default)s")
    flags = parser.parse_args(arguments)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    where = torch.cuda.get_device_name() if device.type == "cuda" else "CPU"
    print(f"{where}, transformers {transformers.__version__}, trl {trl.__version__}")
    print(f"{'step':14}{'loss by':9}{'ms':>9}{'range':>8}{'peak GiB':>10}{'loss':>10}")

    def make() -> Any:
        return random_model(flags.model, flags.length, device)

    torch.manual_seed(0)
    ids = torch.randint(2, MODELS[flags.model][1], (flags.rows, flags.length), device=device)
    with tempfile.TemporaryDirectory() as folder:
        for name in "evaluation", "sft", "distillation":
            step = (
                evaluation(make(), ids)
                if name == "evaluation"
                else training(name, make, ids, folder)
            )
            measure(name, step, flags.rounds, ids.is_cuda)
            del step
            gc.collect()


if __name__ == "__main__":
    main(sys.argv[1:])
