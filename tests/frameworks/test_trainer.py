"""Test a patched model under Hugging Face's Trainer."""

import copy
import functools
import inspect
import os
import re
import runpy
import sys

import pytest
import torch

from tests.frameworks.models import RELEASE, assert_same_step, batch, build, step, transformers
from tests.harness import DEVICE, each, error
from tests.patching import fused, is_lazy, warns_once
from tests.processes import torchrun
from vp_xent.integrations.transformers import patch, unpatch

accelerate = pytest.importorskip("accelerate")


def examples():
    """Make examples with ever fewer labels, so that a mean of micro-batch means would be wrong."""
    inputs = {key: value.cpu() for key, value in batch(rows=8).items()}
    for row, labels in enumerate(inputs["labels"]):
        labels[: 3 + row] = -100
    return [{"unused": 0} | {key: value[row] for key, value in inputs.items()} for row in range(8)]


def trainer(model, folder, **changes):
    os.environ.pop("ACCELERATE_MIXED_PRECISION", None)  # Transformers 4 leaves it set.
    settings = {
        "max_steps": 4,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "optim": "sgd",  # Adam would hide a wrong scale
        "learning_rate": 0.05,
        "max_grad_norm": 0,
        "logging_steps": 1,
        "save_steps": 2,
        "use_cpu": DEVICE == "cpu",
        "report_to": [],  # Transformers 4 would log to every tracker that is installed.
        "disable_tqdm": True,
    }
    return transformers.Trainer(
        model,
        transformers.TrainingArguments(folder, **settings | changes),
        train_dataset=examples(),
        eval_dataset=examples(),
        compute_metrics=lambda result: {"top": float(result.predictions.max())},
    )


def losses_of(run):
    return [entry["loss"] for entry in run.state.log_history if "loss" in entry]


def assert_same_weights(model, stock, tolerance=1e-5):
    assert max(map(error, model.parameters(), stock.parameters())) < tolerance


@pytest.mark.short
def test_accumulation_evaluation_saving_and_resuming(tmp_path):
    stock = trainer(build("gemma2"), tmp_path / "stock")
    stock.train()
    ours = trainer(patch(build("gemma2")), tmp_path / "ours")
    with fused():
        ours.train()
    assert losses_of(ours) == pytest.approx(losses_of(stock), rel=1e-4)
    assert_same_weights(ours.model, stock.model)
    got, want = ours.evaluate(), stock.evaluate()
    for key in "eval_loss", "eval_top":
        assert got[key] == pytest.approx(want[key], rel=1e-5)

    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "ours/checkpoint-4")
    assert all(map(torch.equal, loaded.to(DEVICE).parameters(), ours.model.parameters()))
    resumed = trainer(patch(build("gemma2")), tmp_path / "resumed")
    with fused():
        resumed.train(str(tmp_path / "ours/checkpoint-2"))
    assert_same_weights(resumed.model, ours.model)


@pytest.mark.short
def test_mixed_precision_wraps_the_patch_and_it_can_still_be_copied_and_undone(tmp_path):
    stock, ours = (trainer(each, tmp_path, bf16=True) for each in (build(), patch(build())))
    stock.train()
    with fused():
        ours.train()
    assert losses_of(ours) == pytest.approx(losses_of(stock), rel=5e-3)

    model, twin = ours.model.train(), copy.deepcopy(ours.model).train()
    model.zero_grad()
    with fused():
        got = step(twin, batch())
    assert all(each.grad is None for each in model.parameters())
    assert unpatch(model)(**batch()).logits.isfinite().all()
    assert_same_step(got, step(model, batch()), 3e-2)
    with fused():
        assert_same_step(step(patch(model), batch()), got, 1e-7)


def test_mixed_precision_compiles_whole_and_its_cast_stays_lazy(uncached):
    torch.compiler.reset()
    for state in accelerate.state.AcceleratorState, accelerate.state.PartialState:
        state._reset_state()
    accelerator = accelerate.Accelerator(mixed_precision="bf16", cpu=DEVICE == "cpu")
    stock, model = (accelerator.prepare(build(num_hidden_layers=1)) for _ in range(2))
    inputs = batch() | {"use_cache": False}
    output = torch.compile(patch(model), fullgraph=True, backend="aot_eager")(**inputs)
    assert is_lazy(output.logits)
    assert output.logits.dtype == torch.float32
    with warns_once("its output's logits are read"):
        assert error(output.logits + 0, stock(**inputs).logits) < 1e-2


@each("first", "patch", "prepare")
def test_accelerate_keeps_the_patch_and_a_wrapper_above_it(first):
    def raised(forward):
        return functools.wraps(forward)(lambda **inputs: (forward(**inputs).loss + 100,))

    model = build()
    for state in accelerate.state.AcceleratorState, accelerate.state.PartialState:
        state._reset_state()
    accelerator = accelerate.Accelerator(mixed_precision="bf16", cpu=DEVICE == "cpu")
    signature = inspect.signature(model.forward)
    if first == "prepare":
        model = accelerator.unwrap_model(patch(accelerator.prepare(model)), keep_fp32_wrapper=False)
    else:
        model.forward = raised(patch(model).forward)
        accelerator.prepare(model)
    assert inspect.signature(model.forward) == signature
    with fused():
        assert (step(model, batch())[0] > 100) == (first == "patch")


def test_the_trainers_own_smoothing_warns_and_ours_equals_it(tmp_path):
    # In transformers 4, the Trainer's smoothing ignores the token count of other micro-batches.
    steps = {"gradient_accumulation_steps": 2 if RELEASE >= (5, 0) else 1}
    stock = trainer(patch(build()), tmp_path, label_smoothing_factor=0.1, **steps)
    with warns_once("without labels"):
        stock.train()
    ours = trainer(patch(build(), label_smoothing=0.1), tmp_path, **steps)
    with fused():
        ours.train()
    assert_same_weights(ours.model, stock.model)


@pytest.mark.short
@each("bf16", False, True)
def test_an_evaluation_of_the_loss_or_of_the_accuracy_makes_no_logits(tmp_path, bf16):
    def accuracy(result):
        return {"accuracy": (result.predictions[:, :-1] == result.label_ids[:, 1:]).mean()}

    def evaluated(model):
        run = trainer(model, tmp_path, bf16=bf16)
        run.compute_metrics = None
        of_the_loss = run.evaluate()["eval_loss"]
        run.compute_metrics = lambda result: accuracy(result) | {"ids": result.predictions.sum()}
        run.preprocess_logits_for_metrics = lambda logits, _: logits.argmax(-1)
        return of_the_loss, run.evaluate()

    want = evaluated(build("gemma2"))
    with fused():
        got = evaluated(patch(build("gemma2"), z_loss=0.1))
    assert got[0] == pytest.approx(want[0], rel=2e-3 if bf16 else 1e-6)
    assert all(got[1][key] == want[1][key] for key in ("eval_accuracy", "eval_ids"))


def test_lightning(tmp_path):
    lightning = pytest.importorskip("lightning")

    class Module(lightning.LightningModule):
        def __init__(self, model):
            super().__init__()
            self.model = model

        def training_step(self, inputs):
            return self.model(inputs["input_ids"], labels=inputs["labels"]).loss

        validation_step = training_step

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.05)

    def trained(model):
        settings = {"max_epochs": 1, "devices": 1, "logger": False, "enable_checkpointing": False}
        loader = torch.utils.data.DataLoader(examples(), batch_size=2)
        lightning.Trainer(default_root_dir=tmp_path, **settings).fit(Module(model), loader, loader)
        return model

    stock = trained(build())
    with fused():
        assert_same_weights(trained(patch(build())), stock)


def test_qlora(tmp_path):
    pytest.importorskip("bitsandbytes")
    peft = pytest.importorskip("peft")
    build(hidden_size=64, intermediate_size=64).save_pretrained(tmp_path)

    def loaded():
        four_bits = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        load = transformers.AutoModelForCausalLM.from_pretrained
        model = peft.prepare_model_for_kbit_training(load(tmp_path, quantization_config=four_bits))
        torch.manual_seed(0)
        return peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False)).train()

    want = step(loaded(), batch())
    with fused():
        assert_same_step(step(patch(loaded()), batch()), want)


def test_the_example_follows_the_stock_curve(pytestconfig, monkeypatch):
    """This test downloads the real distilgpt2."""
    try:
        transformers.AutoConfig.from_pretrained("distilbert/distilgpt2")
    except OSError:
        pytest.skip("distilgpt2 cannot be downloaded")
    train = runpy.run_path(str(pytestconfig.rootpath / "examples/finetune.py"))["main"]
    monkeypatch.setattr(sys, "argv", ["finetune.py", "--steps=12", "--stock"])
    want = train()
    sys.argv.pop()
    with fused():
        got = train()
    print(got, want)
    assert got == pytest.approx(want, abs=1e-3)
    assert got[-1] < got[0] - 0.1


def test_the_distillation_example_follows_the_dense_curve(pytestconfig, monkeypatch):
    """This test downloads the real GPT-2."""
    try:
        transformers.AutoConfig.from_pretrained("openai-community/gpt2")
    except OSError:
        pytest.skip("GPT-2 cannot be downloaded")
    train = runpy.run_path(str(pytestconfig.rootpath / "examples/distill.py"))["main"]
    monkeypatch.setattr(sys, "argv", ["distill.py", "--steps=12", "--dense"])
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)  # Each device has its own seeds.
    want = train()
    sys.argv.pop()
    assert train() == pytest.approx(want, abs=1e-3)
    printed = torchrun(2, "examples.distill", "--steps=12", CUDA_VISIBLE_DEVICES="").stdout
    assert list(map(float, re.findall(r"KL (.*)", printed))) == pytest.approx(want, abs=1e-3)
    assert want[-1] < want[0] - 2
