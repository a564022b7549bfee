"""Compare a patched Megatron-core GPTModel with the stock one, with all ranks tensor-parallel."""

import contextlib
import inspect
from functools import partial, wraps
from unittest import mock

import pytest
import torch

pytest.importorskip("megatron.core")

from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import (
    get_gpt_layer_local_spec,
    get_gpt_mtp_block_spec,
)
from megatron.core.tensor_parallel import random
from megatron.core.transformer import TransformerConfig, multi_token_prediction

from tests.cases import all_rows
from tests.frameworks.models import assert_same_step
from tests.harness import BF16, DEVICE, FP32, each, error
from tests.patching import fused, warns_once
from vp_xent import VocabShard, functional, reference
from vp_xent.integrations.megatron import patch, unpatch

PADDED, REAL = 256, 101  # on 2 ranks, the second holds only padding


@pytest.fixture(scope="module", autouse=True)
def megatron(world):
    with contextlib.ExitStack() as stack:
        if DEVICE == "cpu":
            stack.enter_context(mock.patch("torch.cuda.current_device", lambda: "cpu"))
            fork = lambda *_: contextlib.nullcontext()  # noqa: E731
            stack.enter_context(mock.patch.object(random.CudaRNGStatesTracker, "fork", fork))
        parallel_state.initialize_model_parallel(world.size)
        if DEVICE == "cuda":
            tensor_parallel.model_parallel_cuda_manual_seed(0)
        yield
        parallel_state.destroy_model_parallel()


def build(tied=False, sequence=False, post_process=True, **settings):
    ranks = parallel_state.get_tensor_model_parallel_world_size()
    config = TransformerConfig(
        num_layers=1,
        hidden_size=32,
        num_attention_heads=4,
        tensor_model_parallel_size=ranks,
        use_cpu_initialization=True,
        init_method_std=0.2,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        **settings,
    )
    torch.manual_seed(0)
    # Without Apex, Megatron's norm rejects sequence parallelism, though it works token by token.
    with mock.patch("megatron.core.transformer.torch_norm.WrappedTorchNorm.__new__", norm):
        config.sequence_parallel = sequence and ranks > 1
        spec = get_gpt_layer_local_spec()
        model = GPTModel(
            config,
            spec,
            PADDED,
            8,
            share_embeddings_and_output_weights=tied,
            post_process=post_process,
            mtp_block_spec=config.mtp_num_layers and get_gpt_mtp_block_spec(config, spec, False),
        )
    return model.to(DEVICE).train()


def norm(_, config, hidden_size, eps=1e-5, **__):
    return torch.nn.LayerNorm(hidden_size, eps)


def batch(seed=0):
    ids, labels = torch.randint(REAL, (2, 3, 8), generator=torch.Generator().manual_seed(seed))
    future = torch.ones(1, 1, 8, 8, dtype=torch.bool).triu(1)
    inputs = ids, torch.arange(8).expand(3, 8), future, labels
    names = "input_ids", "position_ids", "attention_mask", "labels"
    return {name: each.to(DEVICE) for name, each in zip(names, inputs, strict=True)}


def step(model, seed=0):
    model.zero_grad()
    losses = model(**batch(seed))
    assert (losses.shape, losses.dtype, losses.is_contiguous()) == ((3, 8), FP32, True)
    losses.backward(torch.linspace(-1, 2, 24, device=DEVICE).view(3, 8))
    found = {name: each.grad for name, each in model.named_parameters()}
    return losses.detach(), {name: each for name, each in found.items() if each is not None}


@each("sequence", False, True)
@each("tied", False, True)
def test_the_loss_and_all_gradients(tied, sequence, backend):
    want, model = step(build(tied, sequence)), patch(build(tied, sequence), backend=backend)
    with fused():
        assert_same_step(step(model), want)
    assert_same_step(step(unpatch(model)), want, 1e-7)


def test_compiled(uncached, monkeypatch):
    # As the docs say: compiling this function deadlocks on a GPU, in the stock model too.
    setter = torch.compiler.disable(random._set_cuda_rng_state)
    monkeypatch.setattr(random, "_set_cuda_rng_state", setter)
    torch.compiler.reset()
    want, model = step(build()), patch(build(), z_loss=1e-12)  # with which the stock path raises
    model.compile(backend="aot_eager")
    assert_same_step(step(model), want)


def test_the_scale_of_mup():
    settings = {"use_mup": True, "mup_base_hidden_size": 8}
    want = step(build(**settings))
    with fused():
        assert_same_step(step(patch(build(**settings))), want)


def test_padding_counts_unless_the_real_size_is_given(world):
    model, seen = patch(build(), vocab_size=REAL), []
    model.output_layer.register_forward_pre_hook(lambda _, given: seen.append(given[0]))
    with fused():
        losses, gradients = step(model)
    shard = VocabShard.split(PADDED, world.group)
    weight = all_rows(model.output_layer.weight.detach(), shard)[:REAL].double().requires_grad_()
    (hidden,) = seen  # so the layer's hooks have run once
    want = reference.linear_cross_entropy(
        hidden.detach().double(), weight, batch()["labels"].T, reduction="none"
    ).T
    want.backward(torch.linspace(-1, 2, 24, device=DEVICE).view(3, 8))
    gradient = all_rows(gradients["output_layer.weight"], shard)
    assert max(error(losses, want), error(gradient[:REAL], weight.grad)) < 2e-5
    assert not gradient[REAL:].any()
    assert (step(build())[0] > losses).all()
    for evaluating in torch.no_grad, torch.inference_mode:
        with evaluating():
            assert error(model.eval()(**batch()), want) < 2e-5


def main_grads(model, fusion, in_fp32):
    """Run two micro-batches under Megatron's DDP, with only the output layer's fusion on."""
    model.output_layer.gradient_accumulation_fusion = fusion
    settings = DistributedDataParallelConfig(grad_reduce_in_fp32=in_fp32, overlap_grad_reduce=True)
    wrapped = DistributedDataParallel(model.config, settings, model)
    with wrapped.no_sync():
        losses = [step(wrapped, seed)[0] for seed in (0, 1)]
    return losses[1], {name: each.main_grad for name, each in model.named_parameters()}


@each("fusion", False, True)
@each("tied", False, True)
def test_main_grad(tied, fusion):
    want = main_grads(build(tied, True), False, True)
    with fused():
        assert_same_step(main_grads(patch(build(tied, True)), fusion, True), want)


@each("in_fp32", False, True)
def test_main_grad_of_a_bfloat16_model(in_fp32):
    want = main_grads(build(True), False, True)
    with fused():
        got = main_grads(patch(build(True, params_dtype=BF16).to(BF16)), True, in_fp32)
    name = "embedding.word_embeddings.weight"
    assert got[1][name].dtype == (FP32 if in_fp32 else BF16)
    assert error(got[1][name], want[1][name]) < 3e-2


def test_an_evaluation_is_fused_and_plain_and_other_stages_are_unchanged():
    stock, model, inputs = build().eval(), patch(build(), z_loss=0.1).eval(), batch()
    with torch.no_grad(), fused():
        assert error(model(**inputs), stock(**inputs)) < 2e-6
    del inputs["labels"]
    assert torch.equal(model(**inputs), stock(**inputs))
    first = patch(build(post_process=False), z_loss=0.1)
    assert torch.equal(first(**batch()), build(post_process=False)(**batch()))


def test_options_outlive_a_second_patch_and_evaluation_mode():
    want, model = step(patch(build(), z_loss=0.1)), patch(build(), z_loss=0.1)
    assert (want[0] > step(build())[0]).all()
    with fused():
        assert_same_step(step(patch(model, memory_budget=2**30).eval()), want)


def test_a_bypass_raises_or_warns_once():
    def bypassed(**options):
        model = patch(build(), **options)
        model.forward = partial(GPTModel.forward, model)
        return model

    with pytest.raises(ValueError, match=r"cannot apply vocab_size.* bypassed"):
        step(bypassed(vocab_size=REAL))
    with pytest.raises(ValueError, match=r"strict=True.* bypassed"):
        step(bypassed(strict=True))
    with warns_once("bypassed"):
        assert_same_step(step(bypassed()), step(build()), 1e-7)


def test_the_output_layer_alone_is_a_bypass():
    """A schedule plan runs the layers one by one, and never calls the decoder as a whole."""
    with pytest.raises(ValueError, match=r"cannot apply z_loss.* bypassed"):
        patch(build(), z_loss=0.1).output_layer(torch.ones(8, 3, 32, device=DEVICE))


def test_strict_raises_where_the_stock_path_would_warn():
    model = patch(build(), strict=True)
    with fused():
        assert_same_step(step(model), step(build()))
    model.output_layer.register_forward_hook(lambda *_: None)
    with pytest.raises(ValueError, match=r"strict=True.* has hooks"):
        step(model)


def test_what_is_not_understood_takes_the_stock_path():
    models = build(), patch(build())
    for model in models:
        model.output_layer.register_forward_hook(lambda _, __, result: (2 * result[0], None))
    with warns_once("has hooks"):
        assert_same_step(step(models[1]), step(models[0]), 1e-7)


def test_multi_token_prediction(monkeypatch):
    # Without Transformer Engine this question raises in Megatron 0.21, patched or not.
    question = "is_inference_column_parallel_linear"
    monkeypatch.setattr(multi_token_prediction, question, lambda _: False, raising=False)
    want = step(build(mtp_num_layers=1))
    assert any(name.startswith("mtp.") for name in want[1])
    counted = mock.patch.object(functional, "linear_ce", wraps=functional.linear_ce)
    with warns_once("its logits go into"), counted as fusion:
        assert_same_step(step(patch(build(mtp_num_layers=1))), want)
    assert fusion.call_count == 2

    with warns_once("its logits go into"):
        _, gradients = step(patch(build(mtp_num_layers=1), z_loss=1.0))
    extra = next(name for name in gradients if "eh_proj" in name)  # no main loss reaches it
    assert error(gradients[extra], want[1][extra]) > 0.1


def test_megatrons_fused_cross_entropies_are_supported():
    want, model = step(build()), patch(build(cross_entropy_loss_fusion=True))
    with fused():
        assert_same_step(step(model), want)

    # The form in which a model holds Transformer Engine's.
    plain = tensor_parallel.vocab_parallel_cross_entropy
    model.vocab_parallel_cross_entropy = partial(plain, cuda_graph_capturable=False)
    with fused():
        assert_same_step(step(model), want)


def smoothed(logits, labels, tp_group):
    return tensor_parallel.vocab_parallel_cross_entropy(logits, labels, 0.2, tp_group)


@pytest.mark.parametrize(
    "loss",
    [
        smoothed,
        partial(smoothed),
        wraps(tensor_parallel.vocab_parallel_cross_entropy)(lambda *given, **_: smoothed(*given)),
    ],
    ids=["function", "partial", "decorated"],
)
def test_a_models_own_cross_entropy_is_kept(loss):
    models = build(), patch(build())
    if not hasattr(models[0], "vocab_parallel_cross_entropy"):
        pytest.skip("a model holds one from Megatron 0.20 on")
    for model in models:
        model.vocab_parallel_cross_entropy = loss
    with warns_once("vocab_parallel_cross_entropy is not Megatron's own"):
        assert_same_step(step(models[1]), step(models[0]), 1e-7)


def test_batch_invariant_mode_takes_the_stock_path():
    model = patch(build())
    model.config.batch_invariant_mode = True
    with warns_once("batch_invariant_mode"):
        assert_same_step(step(model), step(build()), 1e-7)


@pytest.mark.parametrize(
    ("for_the_layer", "for_the_loss", "reason"),
    [
        ({"output_dtype": FP32}, {}, "not one that can be fused"),
        ({}, {"return_argmax": True}, "its logits go into its loss"),
    ],
    ids=["output_dtype", "return_argmax"],
)
def test_a_further_argument_takes_the_stock_path(for_the_layer, for_the_loss, reason):
    if "return_argmax" not in inspect.signature(GPTModel.compute_language_model_loss).parameters:
        pytest.skip("these are Megatron 0.21's")

    def ending(hidden_states, output_layer, labels, compute_language_model_loss, **_):
        logits, _ = output_layer(hidden_states, **for_the_layer)
        return compute_language_model_loss(labels, logits, **for_the_loss)

    with warns_once(reason):
        got, want = (each(**batch(), output_processor=ending) for each in (patch(build()), build()))
    torch.testing.assert_close(got, want, rtol=0, atol=0)


def test_what_cannot_work_is_rejected():
    model = build()
    with pytest.raises(ValueError, match="at most the model's 256"):
        patch(model, vocab_size=257)
    model.config.defer_embedding_wgrad_compute = True
    with pytest.raises(ValueError, match="defer_embedding_wgrad_compute must be False"):
        patch(model)
