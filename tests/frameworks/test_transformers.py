"""Compare a patched Hugging Face model with the stock one."""

import copy
import inspect
import pickle

import pytest
import torch

from tests.frameworks.models import (
    ARCHITECTURES,
    V,
    assert_same_step,
    batch,
    build,
    step,
    stock_step,
    transformers,
)
from tests.harness import BF16, DEVICE, each, error
from tests.patching import fused, is_lazy, warns_once
from tests.recipes import code_of
from vp_xent.integrations.transformers import patch, unpatch


def check(model, inputs, **options):
    want = stock_step(model, inputs)
    with fused():
        assert_same_step(step(patch(model, **options), inputs), want)


@pytest.mark.short
@each("name", *ARCHITECTURES)
def test_architecture(name):
    model = build(name)
    check(model, batch(name))
    assert is_lazy(model(**batch(name))["logits"])


@pytest.mark.short
def test_the_example_in_the_docs():
    with fused():
        names = code_of("docs/transformers.md")
    assert names["model"].lm_head.weight.grad.any()


@each("name", "gemma2", "phi")
def test_triton(name):
    pytest.importorskip("triton")
    check(build(name), batch(name), backend="triton")


@pytest.mark.short
@each("extra", "count", "shifted", "saved", "ignored", "tuple")
def test_the_arguments_of_the_loss(extra):
    inputs = batch()
    labels = inputs["labels"]
    inputs |= {
        "count": {"num_items_in_batch": torch.tensor(100)},
        "shifted": {"shift_labels": labels.flip(1)},
        "saved": {"logits_to_keep": 5, "labels": labels[:, -5:]},
        "ignored": {"ignore_index": 9, "labels": labels.clamp(min=9)},
        "tuple": {"return_dict": False},
    }[extra]
    check(build(), inputs)


@pytest.mark.short
def test_an_encoder_and_decoder():
    config = transformers.T5Config(
        vocab_size=V, d_model=32, d_ff=32, num_layers=1, dropout_rate=0.0, decoder_start_token_id=0
    )
    check(transformers.T5ForConditionalGeneration(config).to(DEVICE).train(), batch())


@each("reentrant", True, False)
def test_gradient_checkpointing(reentrant):
    model = build("gemma2")
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    check(model, batch())


@each("name", "llama", "gemma2", "phi")
def test_it_compiles_whole_and_once(name, uncached):
    torch.compiler.reset()
    model, graphs = build(name, num_hidden_layers=1), []

    def backend(graph, inputs):
        graphs.append(str(graph.graph))
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    stock, compiled = (
        copy.deepcopy(model),
        torch.compile(patch(model), fullgraph=True, backend=backend),
    )
    for seed in 0, 1:
        inputs = batch(seed=seed) | {"use_cache": False}
        assert_same_step(step(model, inputs, compiled), stock_step(stock, inputs))
    (graph,) = graphs
    assert "vp_xent.LinearCrossEntropy" in graph
    with warns_once("its output's logits are read"):
        assert (
            error(
                torch.as_tensor(compiled(**inputs).logits, dtype=torch.float64),
                stock(**inputs).logits,
            )
            < 1e-5
        )


def test_inductor(uncached):
    torch.compiler.reset()
    model, inputs = build("gemma2", num_hidden_layers=1), batch() | {"use_cache": False}
    want = stock_step(model, inputs)
    assert_same_step(step(model, inputs, torch.compile(patch(model), fullgraph=True)), want)


COPIES = {"deepcopy": copy.deepcopy, "pickle": lambda model: pickle.loads(pickle.dumps(model))}


@pytest.mark.short
@each("copied", *COPIES)
def test_a_copy_is_patched_and_gets_its_own_gradients(copied):
    model = build()
    want, twin = stock_step(model, batch()), COPIES[copied](patch(model))
    with fused():
        assert_same_step(step(twin, batch()), want)
    assert all(each.grad is None for each in model.parameters())
    assert not is_lazy(unpatch(twin)(**batch()).logits)
    assert is_lazy(model(**batch()).logits)


@pytest.mark.short
def test_all_else_is_unchanged():
    stock, model, inputs = build("gemma2"), patch(build("gemma2")), batch()
    assert inspect.signature(model.forward) == inspect.signature(stock.forward)
    assert list(model.state_dict()) == list(stock.state_dict())
    assert repr(model) == repr(stock)
    with torch.no_grad():
        assert torch.equal(model.eval()(**inputs).logits, stock.eval()(**inputs).logits)
    ids = [each.train().generate(inputs["input_ids"], max_new_tokens=4) for each in (model, stock)]
    assert torch.equal(*ids)
    assert vars(unpatch(model)).keys() == vars(stock).keys()


def test_the_vocabulary_may_grow_after_the_patch():
    stock, model = build(), patch(build())
    for each_ in stock, model:
        torch.manual_seed(0)
        each_.resize_token_embeddings(V + 5)
    want = stock_step(stock, batch())
    with fused():
        assert_same_step(step(model, batch()), want)


def test_bfloat16_is_no_worse_than_stock():
    model = build("gemma2").to(BF16)
    want, stock = stock_step(model, batch()), step(model, batch())
    with fused():
        got = step(patch(model), batch())
    name = "model.norm.weight"
    assert error(got[1][name], want[1][name]) < 1.2 * error(stock[1][name], want[1][name]) < 0.1


def test_a_head_under_a_device_map():
    hooks = pytest.importorskip("accelerate.hooks")
    model = build("phi")
    want = stock_step(model, batch())
    for module in model, model.lm_head:
        hooks.add_hook_to_module(module, hooks.AlignDevicesHook(DEVICE, io_same_device=True))
    with fused():
        assert_same_step(step(patch(model), batch()), want)
    with warns_once("its output's logits are read"):
        assert torch.equal(model(**batch()).logits, build("phi")(**batch()).logits)


def test_an_offloaded_head_is_fused_and_its_logits_raise():
    hooks = pytest.importorskip("accelerate.hooks")
    model = build()
    want = model(**batch()).loss
    weights = dict(model.lm_head.state_dict())
    hook = hooks.AlignDevicesHook(DEVICE, offload=True, weights_map=weights)
    hooks.add_hook_to_module(model.lm_head, hook)
    with fused():
        output = patch(model)(**batch())
    assert error(output.loss, want) < 1e-6
    with pytest.raises(RuntimeError, match=r"vp_xent .* sharded or offloaded.* unpatch"):
        output.logits.sum()


def test_a_model_that_needs_its_logits_takes_the_stock_path():
    sizes = {"encoder_layers": 1, "decoder_layers": 1, "d_model": 32, "dropout": 0.0}
    model = transformers.BartForConditionalGeneration(
        transformers.BartConfig(vocab_size=V, **sizes)
    )
    want = step(model.to(DEVICE).train(), batch())
    with warns_once("`add`"):
        patch(model)
        for _ in range(2):
            assert_same_step(step(model, batch()), want, 1e-6)


# PEFT


def adapted(model, **settings):
    peft = pytest.importorskip("peft")
    settings = {"r": 1, "target_modules": ["q_proj", "lm_head"]} | settings
    config = peft.LoraConfig(task_type="CAUSAL_LM", lora_alpha=3, **settings)
    model = peft.get_peft_model(model, config)
    return stirred(model)


def stirred(model):
    for name, parameter in model.named_parameters():
        if "lora_B" in name or "modules_to_save" in name:
            torch.nn.init.normal_(parameter, std=0.2)
    return model.train()


ADAPTERS = {
    "on the body": {"target_modules": ["q_proj"]},
    "on the head": {},
    "with dropout": {"r": 8, "lora_dropout": 0.3, "use_rslora": True},
    "with a bias": {"lora_bias": True, "bias": "all"},
    "a saved head": {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]},
}


@each("order", "patched first", "wrapped first")
@each("name", "gemma2", "phi")
@each("adapter", *ADAPTERS)
def test_lora(adapter, name, order):
    want = step(adapted(build(name), **ADAPTERS[adapter]), batch())
    if order == "patched first":
        model = adapted(patch(build(name)), **ADAPTERS[adapter])
    else:
        model = patch(adapted(build(name), **ADAPTERS[adapter]))
    with fused():
        assert_same_step(step(model, batch()), want)


@pytest.mark.short
def test_two_adapters_at_once_and_none():
    model = adapted(build(), bias="none")
    model.add_adapter("second", copy.deepcopy(model.peft_config["default"]))
    stirred(model).base_model.set_adapter(["default", "second"])
    model.get_input_embeddings().requires_grad_()
    check(model, batch())
    with unpatch(model).disable_adapter():
        check(model, batch())


def test_lora_compiles_whole(uncached):
    torch.compiler.reset()
    model, inputs = adapted(build(num_hidden_layers=1)), batch() | {"use_cache": False}
    want = stock_step(model, inputs)
    compiled = torch.compile(patch(model), fullgraph=True, backend="aot_eager")
    assert_same_step(step(model, inputs, compiled), want)


def test_dora_takes_the_stock_path():
    model = adapted(build("qwen2"), use_dora=True)
    want = step(model, batch())
    with warns_once("DoraLinearVariant"):
        patch(model)
        for _ in range(2):
            assert_same_step(step(model, batch()), want, 1e-6)


def test_trainable_tokens_in_a_tied_head_are_fused():
    model = adapted(build("qwen2"), target_modules=["q_proj"], trainable_token_indices=[9, 10])
    assert type(model.get_output_embeddings()).__name__ == "TrainableTokensWrapper"
    want = step(model, batch())
    with fused():
        patch(model)
        for _ in range(2):
            assert_same_step(step(model, batch()), want, 1e-6)


def test_a_peft_wrapper_that_computes_its_own_loss_from_the_logits():
    from peft import CPTConfig, get_peft_model

    def wrapped(model):
        context = {"cpt_token_ids": [9, 10, 11], "cpt_tokens_type_mask": [1, 4, 1]}
        config = CPTConfig(task_type="CAUSAL_LM", cpt_mask=[1] * 3, **context)
        return get_peft_model(model, config).to(DEVICE).train()

    inputs = batch()
    inputs["attention_mask"] = torch.ones_like(inputs["labels"])
    want = step(wrapped(build()), inputs)
    with warns_once("its output's logits are read"):
        model = patch(wrapped(build()))
        for _ in range(2):
            assert_same_step(step(model, inputs), want, 1e-6)
