"""Compare each language model that runs from a shrunken default config, patched and stock."""

import contextlib
import warnings

import pytest
import torch

from tests.frameworks.models import V, assert_same_step, batch, step, transformers
from tests.harness import DEVICE
from vp_xent.integrations.transformers import patch

AUTO = transformers.models.auto.modeling_auto
TASKS = "CAUSAL_LM", "IMAGE_TEXT_TO_TEXT", "SEQ_TO_SEQ_CAUSAL_LM"
CLASSES = {
    name: kind
    for task in TASKS
    for kind, name in getattr(AUTO, f"MODEL_FOR_{task}_MAPPING_NAMES").items()
}
SMALL = {
    V: "vocab_size vocab_size_per_layer_input",
    64: "max_position_embeddings",
    32: """hidden_size d_model n_embd embed_dim out_hidden_size intermediate_size ffn_dim d_ff
        encoder_ffn_dim decoder_ffn_dim""",
    16: "moe_intermediate_size shared_expert_intermediate_size",
    8: """head_dim num_experts num_local_experts n_routed_experts kv_lora_rank q_lora_rank
        mamba_n_heads mamba_d_head mamba_d_state mamba_chunk_size""",
    4: """num_attention_heads num_key_value_heads num_heads encoder_attention_heads
        decoder_attention_heads rotary_dim""",
    2: "num_experts_per_tok",
    1: "n_group topk_group decoder_start_token_id",
    0: "pad_token_id",
}


def shrink(config):
    for value, names in SMALL.items():
        for name in names.split():
            derived = name == "head_dim" and hasattr(config, "qk_rope_head_dim")
            with contextlib.suppress(Exception):  # it has no such field, or cannot set it
                if not derived and not isinstance(getattr(config, name), (list, tuple)):
                    setattr(config, name, value)
    with contextlib.suppress(Exception):
        if config.num_hidden_layers > 4 and not hasattr(config, "layers_block_type"):
            config.num_hidden_layers = 4
            for name in "layer_types", "mlp_layer_types":
                if getattr(config, name, None):
                    setattr(config, name, getattr(config, name)[:4])
    for name in config.sub_configs:
        if isinstance(part := getattr(config, name, None), transformers.PretrainedConfig):
            shrink(part)
    return config


def stock_run(name, inputs):
    kind, config = (
        getattr(transformers, name),
        shrink(transformers.AutoConfig.for_model(CLASSES[name])),
    )
    config = config if type(config) is kind.config_class else config.get_text_config()
    with torch.device("meta"):
        assert kind(config).num_parameters() < 3e7
    model = kind(config).to(DEVICE, torch.float32).train()
    want = step(model, inputs)
    assert_same_step(step(model, inputs), want, 1e-4)
    return model, want


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", sorted(CLASSES))
def test_it_gets_the_stock_gradients(name):
    inputs = batch(rows=2)
    inputs["labels"] = inputs["input_ids"].clone()
    try:
        model, want = stock_run(name, inputs)
    except Exception:
        pytest.skip("the stock model does not run in this size, or on text alone")
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert_same_step(step(patch(model), inputs), want, 1e-4)
    reasons = [str(each.message) for each in caught if "vp_xent:" in str(each.message)]
    assert len(reasons) <= 1
    print(*reasons or [f"{name} is fused"])
