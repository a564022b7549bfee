#!/usr/bin/env python3
"""Measure the time and peak memory of a random Hugging Face model's training step, on one device.

A step is forward, backward and fused AdamW, all in bfloat16. It runs with the stock loss, with
Liger's fused loss alone, and patched. These take turns on one model, since a GPU's clock drifts.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # measure this checkout

import torch
import transformers
from torch import Tensor

from vp_xent.cli.usage import positive_int
from vp_xent.integrations.transformers import patch, unpatch

_SIZES = "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"
_HEADS = "num_attention_heads", "num_key_value_heads", "head_dim"
MODELS = {  # all tied
    "llama-3.2-1b": ("llama", 128256, 2048, 8192, 16, 32, 8, 64),
    "gemma-2-2b": ("gemma2", 256000, 2304, 9216, 26, 8, 4, 256),
    "qwen2.5-0.5b": ("qwen2", 151936, 896, 4864, 24, 14, 2, 64),
    "qwen3-0.6b": ("qwen3", 151936, 1024, 3072, 28, 16, 8, 128),
    "tiny": ("gemma2", 1024, 64, 128, 1, 4, 2, 16),
}


def own_loss(model: Any, ids: Tensor) -> Any:
    return model(ids, labels=ids).loss


def ligers_loss(model: Any, ids: Tensor) -> Any:
    from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy

    hidden = model.model(ids).last_hidden_state.flatten(0, 1)
    labels = torch.nn.functional.pad(ids[:, 1:], (0, 1), value=-100).flatten()
    softcap = getattr(model.config, "final_logit_softcapping", None)
    return liger_fused_linear_cross_entropy(hidden, model.lm_head.weight, labels, softcap=softcap)


def random_model(name: str, length: int, device: torch.device) -> Any:
    kind, *numbers = MODELS[name]
    sizes = dict(zip(_SIZES + _HEADS, numbers, strict=True))
    config = transformers.AutoConfig.for_model(
        kind,
        **sizes,
        tie_word_embeddings=True,
        use_cache=False,
        max_position_embeddings=length,
    )
    with device:
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()


def measure(name: str, flags: argparse.Namespace, device: torch.device) -> None:
    torch.manual_seed(0)
    model = random_model(name, flags.length, device)
    ids = torch.randint(model.config.vocab_size, (flags.rows, flags.length), device=device)
    optimizer = torch.optim.AdamW(model.parameters(), 0.0, fused=True)  # so all see the same model

    def step(way: str) -> tuple[float, float, float]:
        """Run one step, and return its milliseconds, its peak GiB and its loss."""
        (patch if way == "patched" else unpatch)(model)
        optimizer.zero_grad()
        if ids.is_cuda:
            torch.cuda.reset_peak_memory_stats()
        start = time.perf_counter()
        loss = (ligers_loss if way == "liger" else own_loss)(model, ids)
        loss.backward()
        optimizer.step()
        value = loss.item()  # which waits for all of it
        peak = torch.cuda.max_memory_allocated() if ids.is_cuda else torch.nan
        return 1e3 * (time.perf_counter() - start), peak / 2**30, value

    taken: dict[str, list[tuple[float, float, float]]] = {"patched": [], "liger": [], "stock": []}
    for _ in range(2 + flags.rounds):  # the first two compile, and fill the allocator
        for way in list(taken):
            try:
                taken[way].append(step(way))
            except Exception as error:  # not installed, or out of memory
                if way == "patched":
                    raise
                print(f"{name:14}{way:9}{type(error).__name__}: {error}".splitlines()[0])
                del taken[way]
    for way, steps in taken.items():
        ms, gib, losses = zip(*steps[2:], strict=True)
        figures = f"{statistics.median(ms):9.1f}{max(ms) - min(ms):8.1f}{max(gib):10.2f}"
        print(f"{name:14}{way:9}{figures}{losses[0]:10.4f}", flush=True)


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS)[:2])
    parser.add_argument("--rows", type=positive_int, default=4, help="default: %(default)s")
    parser.add_argument("--length", type=positive_int, default=2048, help="default: %(default)s")
    parser.add_argument("--rounds", type=positive_int, default=7, help="default: %(default)s")
    flags = parser.parse_args(arguments)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    where = torch.cuda.get_device_name() if device.type == "cuda" else "CPU"
    print(f"{where}, torch {torch.__version__}, transformers {transformers.__version__}")
    print(f"{'model':14}{'loss by':9}{'ms':>9}{'range':>8}{'peak GiB':>10}{'loss':>10}")
    for name in flags.models:
        measure(name, flags, device)


if __name__ == "__main__":
    main(sys.argv[1:])
