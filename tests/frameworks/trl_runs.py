"""Run each of trl's trainers on a tiny model, with trl's kernels and with ours."""

import random
import tempfile
from contextlib import contextmanager, nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tests.frameworks.models import RELEASE, V, build, transformers
from tests.harness import DEVICE, whole
from vp_xent import functional
from vp_xent.integrations import trl as integration

if RELEASE < (5, 0):
    pytest.skip("trl is tested with transformers 5", allow_module_level=True)
trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")

TRAINERS = "sft", "dpo", "kto", "grpo", "distillation"
NOT_COMPARED = "runtime", "per_second", "time", "flos"


@contextmanager
def patched(**options):
    """Patch trl, and assert that our operator has run."""
    integration.patch(**options)
    try:
        with mock.patch.object(functional, "linear_ce", wraps=functional.linear_ce) as run:
            yield run
        assert run.called
    finally:
        integration.unpatch()


@contextmanager
def shared_folder():
    with tempfile.TemporaryDirectory() as folder:
        names = [folder]
        if dist.is_initialized():
            dist.broadcast_object_list(names)
        yield names[0]
        if dist.is_initialized():
            dist.barrier()


def tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({f"w{index}": index for index in range(V)}, "w3"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "w0", "bos_token": "w1", "eos_token": "w2"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special)


def rows(*columns):
    rng = random.Random(0)

    def value(name, index):
        words = [f"w{rng.randrange(20, V)}" for _ in range(rng.randint(3, 9))]
        return index % 2 == 0 if name == "label" else " " + " ".join(words)

    return datasets.Dataset.from_list([{x: value(x, i) for x in columns} for i in range(32)])


def reward(completions, **_):
    return [float(text.count("1")) for text in completions]


def trainer_of(name, folder, make, peft_config, settings):
    settings = {
        **{"max_steps": 3, "logging_steps": 1, "save_strategy": "no", "report_to": []},
        **{"per_device_train_batch_size": 4, "learning_rate": 0.05, "optim": "sgd"},
        **{"use_cpu": DEVICE == "cpu", "bf16": False, "disable_tqdm": True},
    } | settings
    kind = "Distillation" if name == "distillation" else name.upper()
    if name in ("grpo", "distillation"):
        settings |= {"max_completion_length": 8, "temperature": 0.9}
    if name == "grpo":
        settings = {"num_generations": 4, "beta": 0.1} | settings
    arguments = getattr(trl, f"{kind}Config")(folder, **settings)  # ZeRO-3 needs these first.
    others = {
        "sft": lambda: {"train_dataset": rows("prompt", "completion")},
        "dpo": lambda: {"train_dataset": rows("prompt", "chosen", "rejected")},
        "kto": lambda: {"train_dataset": rows("prompt", "completion", "label")},
        "grpo": lambda: {"train_dataset": rows("prompt"), "reward_funcs": reward},
        "distillation": lambda: {"train_dataset": rows("prompt"), "teacher_model": make(48)},
    }[name]()
    others |= {"args": arguments, "processing_class": tokenizer(), "peft_config": peft_config}
    return getattr(trl, f"{kind}Trainer")(model=make(32), **others)


def train(name, architecture="llama", lora=None, gathered=None, **settings):
    """Return the logged metrics of each step, and how far each weight has moved."""
    with shared_folder() as folder:
        transformers.integrations.deepspeed.unset_hf_deepspeed_config()  # An earlier run's stays.
        initial = {}
        for width in 32, 48:  # trl loads a reference model by its folder's name.
            model = build(architecture, hidden_size=width)
            model.save_pretrained(f"{folder}/{width}")
            initial = initial or {key: x.detach().cpu() for key, x in model.named_parameters()}
        if dist.is_initialized():
            dist.barrier()

        def make(width):
            return transformers.AutoModelForCausalLM.from_pretrained(f"{folder}/{width}")

        peft_config = lora and pytest.importorskip("peft").LoraConfig(r=4, **lora)
        trainer = trainer_of(name, folder, make, peft_config, settings)
        trainer.train()
    logs = [
        {key: x for key, x in log.items() if not any(word in key for word in NOT_COMPARED)}
        for log in trainer.state.log_history
    ]
    trained = {key: x for key, x in trainer.model.named_parameters() if x.requires_grad}
    with nullcontext() if gathered is None else gathered(list(trained.values())):
        moves = [whole(x.detach()).cpu() - initial.get(key, 0) for key, x in trained.items()]
    return logs, torch.cat([move.flatten() for move in moves])


def assert_like_stock(name, tolerance=1e-3, **how):
    want_logs, want = train(name, **how)
    with patched():
        logs, got = train(name, **how)
    assert len(logs) == len(want_logs) > 3
    for log, want_log in zip(logs, want_logs, strict=True):
        assert log == pytest.approx(want_log, rel=tolerance, abs=tolerance / 50, nan_ok=True)
    assert (got - want).norm() < tolerance * want.norm()
