"""Build tiny random Hugging Face models, and compare a patched one with the stock one."""

import copy

import pytest
import torch

from tests.harness import DEVICE, error, whole

transformers = pytest.importorskip("transformers")
RELEASE = tuple(int(part) for part in transformers.__version__.split(".")[:2])

V, IMAGE = 211, 7
SIZES = {
    "vocab_size": V,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.2,  # so that the logits are far from flat
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
EXPERTS = {"num_experts_per_tok": 2, "output_router_logits": True, "router_aux_loss_coef": 0.5}
SEQ2SEQ = {"decoder_layers": 1, "encoder_layers": 1, "decoder_attention_heads": 4, "init_std": 0.2}
ARCHITECTURES = {
    "llama": {},
    "mistral": {},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {"head_dim": 8},
    "gemma2": {"head_dim": 8, "final_logit_softcapping": 2.0},
    "gemma3_text": {"head_dim": 8, "final_logit_softcapping": 2.0},
    "cohere": {"logit_scale": 0.3},
    "granite": {"logits_scaling": 3.0},
    "phi": {},
    "gpt2": {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0},
    "gpt_neox": {},
    "olmo2": {},
    "mixtral": EXPERTS | {"num_local_experts": 4},
    "qwen3_moe": EXPERTS | {"num_experts": 4, "moe_intermediate_size": 16},
    "mamba": {"state_size": 4},
    "bart": SEQ2SEQ | {"dropout": 0.0, "decoder_ffn_dim": 48},  # with a loss of its own
    "llava": {},
}


def build(name="llama", **changes):
    torch.manual_seed(0)
    if name == "llava":
        vision = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
        config = transformers.LlavaConfig(
            vision_config=transformers.CLIPVisionConfig(
                image_size=8, patch_size=4, num_hidden_layers=1, **vision
            ),
            text_config=transformers.LlamaConfig(**SIZES),
            image_token_index=IMAGE,
            vision_feature_layer=-1,
        )
        model = transformers.LlavaForConditionalGeneration(config)
    else:
        config = transformers.AutoConfig.for_model(name, **SIZES | ARCHITECTURES[name] | changes)
        experts = {"experts_implementation": "eager"} if RELEASE >= (5, 0) else {}
        model = transformers.AutoModelForCausalLM.from_config(config, **experts)
    if (bias := model.get_output_embeddings().bias) is not None:
        torch.nn.init.normal_(bias)
    return model.to(DEVICE).train()


def batch(name="llama", rows=4, length=12, seed=0):
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(IMAGE + 1, V, (rows, length), generator=generator)
    inputs = {"input_ids": ids, "labels": ids.clone()}
    inputs["labels"][:, :3] = -100
    if name == "llava":
        ids[:, :4] = IMAGE
        inputs["pixel_values"] = torch.randn(rows, 3, 8, 8, generator=generator)
    return {key: value.to(DEVICE) for key, value in inputs.items()}


def step(model, inputs, call=None):
    """Return the loss, and each gradient by its name."""
    model.zero_grad()
    torch.manual_seed(1)  # for dropout
    loss = (model if call is None else call)(**inputs)[0]
    (0.37 * loss).backward()
    return loss.detach(), gradients_of(model)


def gradients_of(model):
    found = {name: each.grad for name, each in model.named_parameters() if each.grad is not None}
    return {name: whole(gradient) for name, gradient in found.items()}


def stock_step(model, inputs):
    """Run the stock step in float64, except where the model itself casts to float32."""
    return step(copy.deepcopy(model).double(), inputs)


def assert_same_step(got, want, tolerance=2e-5):
    assert error(got[0], want[0]) < tolerance
    assert list(got[1]) == list(want[1])
    largest = max(gradient.norm() for gradient in want[1].values())
    for name, gradient in want[1].items():
        size = max(gradient.norm(), 1e-2 * largest)  # that of a key's bias is 0 but for rounding
        assert (got[1][name] - gradient).norm() < tolerance * size, name
