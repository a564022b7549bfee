"""Compare training under DeepSpeed's ZeRO, stock and patched."""

from contextlib import nullcontext

import pytest
import torch

from tests.frameworks.models import batch, build
from tests.harness import each, error
from tests.patching import fused
from vp_xent.integrations.transformers import patch

deepspeed = pytest.importorskip("deepspeed")


def config_of(stage, accumulation=1):
    # A tiny head would otherwise stay whole on every rank.
    keep_nothing = {"stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0}
    return {
        "zero_optimization": {"stage": stage, **keep_nothing},
        "zero_allow_untested_optimizer": True,
        "train_micro_batch_size_per_gpu": 4,
        "gradient_accumulation_steps": accumulation,
    }


def train(world, model, stage):
    """Return an evaluation's logits, the losses of four steps and of it, and the weights."""
    optimizer = torch.optim.SGD([x for x in model.parameters() if x.requires_grad], lr=0.1)
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config_of(stage, 2))[0]
    losses = []
    for step in range(4):
        losses.append(loss := engine(**batch(seed=10 * step + world.rank)).loss)
        engine.backward(loss)
        engine.step()
    with torch.no_grad():
        engine.eval()
        output = engine(**batch())
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        weights = torch.cat([x.detach().flatten() for x in model.parameters()])
    engine.destroy()
    return output.logits, torch.stack([*losses, output.loss]).detach(), weights


@each("variant", "llama", "qwen2", "phi", "frozen head", "ZeRO-2")
def test_a_patched_model(world, variant):
    def results(patches):
        model = build(
            variant if variant.isalnum() else "gemma2", tie_word_embeddings=variant == "qwen2"
        )
        model.lm_head.requires_grad_(variant != "frozen head")
        with fused() if patches else nullcontext():
            return train(world, patch(model) if patches else model, 2 if variant == "ZeRO-2" else 3)

    assert max(map(error, results(True), results(False))) < 2e-5


@each("lora", None, {"target_modules": ["q_proj"]})
@each("name", "sft", "dpo", "distillation")
def test_a_trainer_of_trl_under_zero_3(world, name, lora):
    from tests.frameworks.trl_runs import assert_like_stock

    gathered = deepspeed.zero.GatheredParameters
    assert_like_stock(name, lora=lora, deepspeed=config_of(3), gathered=gathered)
