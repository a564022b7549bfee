"""Compare trl's trainers and its two kernels, stock and patched."""

import inspect
import runpy
import sys

import pytest
import torch

from tests.frameworks.models import transformers
from tests.frameworks.trl_runs import TRAINERS, assert_like_stock, integration, patched, trl
from tests.harness import BF16, DEVICE, draw, each, error, leaf
from tests.recipes import blocks_of

ALL_OUTPUTS = "entropy", "log_sum_sq_probs", "mean_logits", "is_top1"


@pytest.mark.short
@each("name", *TRAINERS)
def test_a_trainer(name):
    assert_like_stock(name)


VARIANTS = {
    "sft with LoRA": ("sft", {"lora": {"target_modules": ["q_proj", "down_proj"]}}),
    "sft with a cap and a tied head": ("sft", {"architecture": "gemma2"}),
    "sft with a bias": ("sft", {"architecture": "phi"}),
    "sft in bfloat16": ("sft", {"bf16": True, "tolerance": 0.05}),
    "dpo with weighting": ("dpo", {"use_weighting": True, "architecture": "granite"}),
    "grpo with a float32 head": ("grpo", {"cast_lm_head_to_fp32": True}),
    "reverse distillation": ("distillation", {"beta": 1.0, "architecture": "gemma2"}),
    "mixed distillation": ("distillation", {"beta": 0.3, "architecture": "phi"}),
}


@each("variant", *VARIANTS)
def test_a_variant(variant):
    name, how = VARIANTS[variant]
    assert_like_stock(name, **how)


def seam():
    return trl.trainer.utils._ChunkedLogProbFunction


def assert_same_results(results):
    """Call `results` with trl's kernels and with ours, and compare the tensors that it returns."""
    want = results()
    with patched():
        got = results()
    assert [x.dtype for x in got] == [x.dtype for x in want]
    assert max(error(a, b.double()) for a, b in zip(got, want, strict=True)) < 2e-5


@pytest.mark.short
@each("scores", False, True)
@each("support", False, True)
def test_kept_ids_and_scores(support, scores):
    hidden, weight, target = draw(24, 16, 90, ignored=0)
    ids = torch.randint(-1, 12, (24, 7), generator=torch.Generator().manual_seed(0)).to(DEVICE)
    ids[:, 0], ids[0, 1:] = target, -1  # There are repeats, padding, and a support of one.
    others = (
        0.8,
        64,
        5.0,
        1.3,
        ALL_OUTPUTS,
        ids if support else None,
        ids[:, :4] if scores else None,
    )

    def results():
        leaves = leaf(hidden), leaf(weight), leaf(weight[:, 0])
        outputs = [x for x in seam().apply(*leaves, target, *others) if x is not None]
        loss = sum(x.sin().sum() for x in outputs if x.requires_grad)
        return *outputs, *torch.autograd.grad(loss, leaves)

    assert_same_results(results)


@pytest.mark.short
@pytest.mark.skipif(trl.__version__.startswith("1.20."), reason="its kernels take no vocab_size")
@each("kernel", "log-probabilities", "divergence")
def test_a_padded_head(kernel):
    from trl.trainer import distillation_trainer

    (hidden, weight, target), teacher = draw(24, 16, 90, ignored=0), draw(24, 8, 90, seed=1)[:2]

    def results():
        leaves = leaf(hidden), leaf(weight), leaf(weight[:, 0])
        if kernel == "divergence":
            others = *teacher, None, 0.3, 1.0, 1.0, None, 1.0, None, 70
            outputs = distillation_trainer.ChunkedDivergenceFunction.apply(*leaves, *others)
        else:
            others = target % 70, 1.0, 64, None, 1.0, ALL_OUTPUTS, None, None, 70
            outputs = seam().apply(*leaves, *others)[:5]
        return *outputs, *torch.autograd.grad(outputs[0].sin().sum(), leaves)

    assert_same_results(results)


def test_float32_hidden_states_beside_a_bfloat16_head():
    hidden, weight, target = draw(24, 16, 90, ignored=0)
    inputs = hidden, leaf(weight.to(BF16)), None, target, 1.0, 64
    want = seam().apply(*inputs)[0]
    with patched():
        got = seam().apply(*inputs)[0]
    assert error(got, want) < 2e-6
    assert error(*(torch.autograd.grad(x.sum(), inputs[1])[0] for x in (got, want))) < 1e-3


@pytest.mark.short
def test_options_and_unpatch():
    stock, (hidden, weight, target) = seam(), draw(9, 16, 90, ignored=0)
    with patched(memory_budget=2**21) as run:
        integration.patch(backend="torch")
        seam().apply(hidden, weight, None, target, 1.0, 64)
    assert (run.call_args.args[3].memory_budget, run.call_args.args[3].backend) == (2**21, "torch")
    with pytest.raises(TypeError, match="z_loss is not an option of patch"):
        integration.patch(z_loss=0.1)
    assert seam() is stock


OTHER_PARAMETERS = {
    "another parameter": ["x"],
    "too few parameters": ["student_hidden"],
    "one more parameter": [*inspect.signature(integration._Divergence.apply).parameters, "new"],
}


@pytest.mark.short
@each("change", "name", *OTHER_PARAMETERS)
def test_a_release_with_another_seam_raises_and_changes_nothing(change, monkeypatch):
    from trl.trainer import distillation_trainer

    stock = seam()
    if change == "name":
        monkeypatch.delattr(distillation_trainer, "ChunkedDivergenceFunction")
    else:
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        others = [inspect.Parameter(name, kind, default=None) for name in OTHER_PARAMETERS[change]]
        forward = distillation_trainer.ChunkedDivergenceFunction.forward
        monkeypatch.setattr(forward, "__signature__", inspect.Signature(others), raising=False)
    with pytest.raises(RuntimeError, match=r"ChunkedDivergenceFunction.* tested with trl 1\.20"):
        integration.patch()
    assert seam() is stock


def test_the_benchmarks_stock_and_patched_steps_have_the_same_loss(capsys):
    import benchmark_trl

    benchmark_trl.main(["--model=tiny", "--length=16", "--rounds=1"])
    lines = map(str.split, capsys.readouterr().out.splitlines())
    losses = [float(row[-1]) for row in lines if row[1:2] in (["patched"], ["stock"])]
    assert len(losses) == 6
    assert losses[::2] == pytest.approx(losses[1::2], abs=5e-3)


def test_the_examples(pytestconfig, monkeypatch, tmp_path):
    """Run the docs' example, and compare the script with its stock run. Both download SmolLM2."""
    try:
        transformers.AutoConfig.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    except OSError:
        pytest.skip("SmolLM2 cannot be downloaded")
    train = runpy.run_path(str(pytestconfig.rootpath / "examples/trl_sft.py"))["main"]
    monkeypatch.setattr(sys, "argv", ["trl_sft.py", "--steps=8", "--stock"])
    want = train()
    sys.argv.pop()
    with patched():
        assert train() == pytest.approx(want, abs=2e-3)
    monkeypatch.chdir(tmp_path)
    with patched():
        exec(blocks_of("docs/trl.md")[0], {})
