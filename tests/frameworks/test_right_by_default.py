"""Ordinary code around a patched model gets the stock result, or an error that names the cause."""

import functools
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

from tests.frameworks.models import V, assert_same_step, batch, build, step, transformers
from tests.frameworks.test_trainer import assert_same_weights, examples, losses_of, trainer
from tests.frameworks.test_transformers import adapted
from tests.harness import DEVICE, each, error
from tests.patching import fused, warns_once
from vp_xent.integrations.transformers import patch, unpatch

pytestmark = pytest.mark.short
READ = "its output's logits are read"
FETCHES = {
    "attribute": lambda output: output.logits,
    "get": lambda output: output.get("logits"),
    "position": lambda output: output[1],
    "copy": lambda output: dict(output).get("logits"),
}


def with_term(model, fetch=FETCHES["attribute"], weight=0.1):
    """Add a z-loss if there are logits. `step` takes the first element of the result."""

    def call(**inputs):
        output = model(**inputs)
        loss = output[0]
        if (logits := fetch(output)) is not None:
            loss = loss + weight * logits.logsumexp(-1).square().mean()
        return (loss,)

    return call


def assert_like_stock(make, wrap, inputs=None):
    stock, model, inputs = make(), patch(make()), inputs or batch()
    want = step(stock, inputs, wrap(stock))
    with warns_once(READ):
        for _ in range(2):
            assert_same_step(step(model, inputs, wrap(model)), want)


@each("name", "llama", "qwen2", "gemma2", "phi")
@each("fetch", *FETCHES)
def test_a_guarded_term_is_kept(fetch, name):
    assert_like_stock(lambda: build(name), lambda model: with_term(model, FETCHES[fetch]))


@each(
    "settings",
    {},
    {"lora_dropout": 0.3},
    {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]},
)
def test_a_guarded_term_is_kept_with_an_adapter_on_the_head(settings):
    assert_like_stock(lambda: adapted(build(), **settings), with_term)


def test_logits_keep_the_adapters_that_their_forward_had():
    want, model = adapted(build())(**batch()).logits, patch(adapted(build()))
    output = model(**batch())
    with model.disable_adapter(), warns_once(READ):
        assert error(output.logits + 0, want) < 1e-5


def test_a_guarded_term_is_kept_under_mixed_precision(tmp_path):
    runs = [trainer(each, tmp_path, bf16=True) for each in (build(), patch(build()))]
    with warns_once(READ):
        for run in runs:
            run.compute_loss = lambda model, inputs, **_: with_term(model)(**inputs)[0]
            run.train()
    assert losses_of(runs[1]) == pytest.approx(losses_of(runs[0]), rel=5e-3)


def t5():
    torch.manual_seed(0)
    config = transformers.T5Config(
        vocab_size=V, d_model=32, d_ff=32, num_layers=1, dropout_rate=0.0, decoder_start_token_id=0
    )
    return transformers.T5ForConditionalGeneration(config).to(DEVICE).train()


@each("as_dict", True, False)
def test_outputs_keep_their_positions(as_dict):
    want, got = (each(**batch(), return_dict=as_dict) for each in (t5(), patch(t5())))
    assert len(got) == len(want)
    _, logits = got[:2]
    with warns_once(READ):
        assert torch.equal(logits, want[1])


@each("how", "the loss", "a further term too")
@each("hook", lambda grad: grad * 0, lambda grad: grad.clamp(-1e-3, 1e-3))
@each("name", "llama", "qwen2", "gemma2")
def test_a_hook_on_the_logits_sees_their_whole_gradient(name, hook, how):
    def hooked(model):
        def call(**inputs):
            output = model(**inputs)
            output.logits.register_hook(hook)
            term = 0 if how == "the loss" else output.logits.square().mean()
            return (output.loss + term + sum(each.square().sum() for each in model.parameters()),)

        return call

    assert_like_stock(lambda: build(name), hooked)


def test_the_gradient_of_the_logits_includes_the_options():
    logits = (output := build()(**batch())).logits
    labels = F.pad(batch()["labels"][:, 1:], (0, 1), value=-100)
    loss = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), label_smoothing=0.2)
    (want,) = torch.autograd.grad(loss, logits)
    model = patch(build(), label_smoothing=0.2)
    with warns_once(READ):
        output = model(**batch())
        assert error(torch.autograd.grad(output.loss, output.logits)[0], want) < 1e-5
    output = model(**batch())
    output.logits.retain_grad()
    output.loss.backward()
    assert error(output.logits.grad, want) < 1e-5


def replace_forward(model):
    """Do what trl's trainers do: call the backbone, and use the head's weight but not the head."""
    original = model.forward

    @functools.wraps(type(model).forward)
    def forward(self, *args, fused_lm_head=False, labels=None, **kwargs):
        if not fused_lm_head:
            return original(*args, labels=labels, **kwargs)
        logits = F.linear(self.base_model(*args, **kwargs)[0], self.get_output_embeddings().weight)
        return (F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()),)

    model.forward = types.MethodType(forward, model)
    return model


@each("wrap", lambda model: model, lambda model: adapted(model, target_modules=["q_proj"]))
def test_a_replaced_forward_raises_or_warns_once(wrap):
    """PEFT calls the model's `forward` directly, and so skips any hook on the model itself."""
    inputs = batch() | {"fused_lm_head": True}
    for options, message in ({"z_loss": 0.1}, "cannot apply z_loss"), ({"strict": True}, "strict"):
        with pytest.raises(ValueError, match=f"{message}.* bypassed"):
            step(wrap(replace_forward(patch(build(), **options))), inputs)
    want, model = step(wrap(build()), batch()), wrap(replace_forward(patch(build())))
    with warns_once("bypassed"):
        for _ in range(2):
            assert_same_step(step(model, inputs), want)
    with fused():
        assert_same_step(step(model, batch()), want)


def test_the_real_sft_trainer_cannot_drop_an_option(tmp_path):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    tokenizers = pytest.importorskip("tokenizers")
    words = tokenizers.models.WordLevel({str(i): i for i in range(V)}, unk_token="3")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), pad_token="0", eos_token="2"
    )
    rows = [{"input_ids": each["input_ids"].tolist()} for each in examples()]
    rows = datasets.Dataset(datasets.table.InMemoryTable.from_pylist(rows), fingerprint="examples")

    def trained(model):
        settings = trl.SFTConfig(tmp_path, max_steps=2, use_cpu=DEVICE == "cpu", bf16=False)
        trl.SFTTrainer(model, settings, train_dataset=rows, processing_class=tokenizer).train()
        return model

    with pytest.raises(ValueError, match=r"cannot apply z_loss.* bypassed"):
        trained(patch(build(), z_loss=0.1))
    with warns_once("bypassed"):
        assert_same_weights(trained(patch(build())), trained(build()))


def test_other_bypasses_raise_until_the_patch_is_undone():
    model, ids = patch(build(), z_loss=0.1), batch()["input_ids"]
    for bypass in model.model, functools.partial(type(model).forward, model, labels=ids):
        with pytest.raises(ValueError, match=r"cannot apply z_loss.* bypassed"):
            bypass(ids)
    with torch.no_grad():
        want = model.model(ids)[0]
    assert torch.equal(unpatch(model).model(ids)[0], want)


def z_loss_step(weight):
    """Compute the step with a z-loss on the valid tokens from a stock model's logits."""
    model = build()
    valid = F.pad(batch()["labels"][:, 1:], (0, 1), value=-100) != -100
    return step(model, batch(), with_term(model, lambda output: output.logits[valid], weight))


def test_a_second_patch_keeps_the_options_that_it_does_not_name():
    model = patch(patch(build(), z_loss=0.01), memory_budget=2**30)
    with fused():
        assert_same_step(step(model, batch()), z_loss_step(0.01))
        assert_same_step(step(patch(model, z_loss=0.5), batch()), z_loss_step(0.5))
        assert_same_step(step(patch(unpatch(model)), batch()), z_loss_step(0))
        assert_same_step(step(patch(patch(model, z_loss=1), z_loss=0), batch()), z_loss_step(0))


def test_options_apply_in_evaluation_mode_where_there_are_gradients():
    model = patch(build(), z_loss=0.01).eval()
    with fused():
        assert_same_step(step(model, batch()), z_loss_step(0.01))
    with torch.no_grad():
        assert error(model(**batch()).loss, build().eval()(**batch()).loss) < 1e-6


def test_smoothing_that_conflicts_with_the_models_own_raises():
    def smoothing(**options):
        model = build()
        model.loss_function = lambda logits, labels, **_: F.cross_entropy(
            logits.view(-1, V), labels.view(-1), label_smoothing=0.3
        )
        return patch(model, **options) if options else model

    with pytest.raises(ValueError, match=r"label_smoothing=0\.1, .* has label_smoothing=0\.3"):
        step(smoothing(label_smoothing=0.1), batch())
    with fused():
        assert_same_step(step(smoothing(label_smoothing=0.3), batch()), step(smoothing(), batch()))


@each("other", "trains", "evaluates")
def test_two_threads_in_one_forward(other):
    def run(model, seed):
        with torch.set_grad_enabled(seed == 0 or other == "trains"):
            loss = model(**batch(seed=seed)).loss
        return loss, torch.autograd.grad(loss, model.lm_head.weight)[0] if loss.grad_fn else loss

    want, model, both = (
        [run(build(), seed) for seed in (0, 1)],
        patch(build()),
        threading.Barrier(2),
    )
    model.model.norm.register_forward_hook(lambda *_: (both.wait(60), None)[1])
    with fused(), ThreadPoolExecutor(2) as pool:
        got = list(pool.map(functools.partial(run, model), (0, 1)))
    for ours, stock in zip(got, want, strict=True):
        assert max(map(error, ours, stock)) < 2e-5
    assert type(model.lm_head) is torch.nn.Linear
