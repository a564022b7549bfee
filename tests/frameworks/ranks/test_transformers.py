"""Compare a patched Hugging Face model under DDP, FSDP2 and tensor parallelism with one process."""

import os
import tempfile
from functools import wraps
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

from tests.frameworks.models import (
    RELEASE,
    assert_same_step,
    batch,
    build,
    step,
    stock_step,
    transformers,
)
from tests.frameworks.test_right_by_default import READ, with_term
from tests.frameworks.test_transformers import adapted
from tests.harness import BF16, each, error
from tests.patching import fused, is_lazy, warns_once
from vp_xent.integrations.transformers import patch

ROWS = 211 if RELEASE >= (5, 27) else 212  # Transformers 5.17 cannot split an odd vocabulary.


def own_step(model, parts, part, call=None):
    """Run a step on this rank's rows of the batch, with the loss averaged over all ranks."""
    inputs = {key: value.chunk(parts)[part] for key, value in batch().items()}
    loss, gradients = step(model, inputs, call)
    dist.all_reduce(loss)
    return loss / dist.get_world_size(), gradients


WALKS = {}, {"find_unused_parameters": True}, {"static_graph": True}


@each("settings", *WALKS)
def test_ddp(world, settings):
    model = build("gemma2")
    want, wrapped = stock_step(model, batch()), patch(DistributedDataParallel(model, **settings))
    for _ in range(3):
        with fused():
            assert_same_step(own_step(model, world.size, world.rank, wrapped), want)


@each("settings", *WALKS)
def test_ddp_keeps_a_guarded_term(world, settings):
    stock, model = build("qwen2"), build("qwen2")
    want = step(stock, batch(), with_term(stock))
    call = with_term(patch(DistributedDataParallel(model, **settings)))
    with warns_once(READ):
        for _ in range(3):
            assert_same_step(own_step(model, world.size, world.rank, call), want)


def in_units(model, head):
    for layer in model.model.layers:
        fully_shard(layer)
    if head != "in the root":
        unit = model.lm_head if head == "alone" else [model.model.norm, model.lm_head]
        fully_shard(unit, reshard_after_forward=True)
    return fully_shard(model)


@each("order", "patched first", "sharded first")
@each("head", "in the root", "alone", "with the norm")
def test_fsdp(world, head, order):
    model = build("granite")
    want = stock_step(model, batch())
    model = (
        in_units(patch(model), head) if order == "patched first" else patch(in_units(model, head))
    )
    for _ in range(2):
        with fused():
            assert_same_step(own_step(model, world.size, world.rank), want)


@each("head", "in the root", "alone")
def test_under_fsdp_a_guarded_term_raises(world, head):
    model = patch(in_units(build(), head))
    with pytest.raises(RuntimeError, match=r"vp_xent .* sharded or offloaded.* unpatch"):
        with_term(model)(**batch())


def test_a_hook_may_change_the_gradient_of_a_head_that_fsdp_gathers_again(world):
    model = build()
    model.lm_head.register_full_backward_pre_hook(lambda _, grads: (grads[0].flip(-1),))
    want = stock_step(model, batch())
    with warns_once(READ):
        patch(fully_shard(model, reshard_after_forward=True))
        assert_same_step(own_step(model, world.size, world.rank), want)


def test_fsdps_cast_of_the_outputs_computes_no_logits(world):
    policy = MixedPrecisionPolicy(BF16, output_dtype=torch.float32)
    with fused():
        output = fully_shard(patch(build()), mp_policy=policy)(**batch())
        output.loss.backward()
    assert (output.logits.shape, output.logits.dtype) == ((4, 12, 211), torch.float32)


@each("head", "in the root", "alone")
def test_fsdp_compiled(world, head, uncached):
    torch.compiler.reset()
    model = build("granite", num_hidden_layers=1)
    want = stock_step(model, batch())
    compiled = torch.compile(patch(in_units(model, head)), backend="aot_eager")
    for _ in range(2):
        assert_same_step(own_step(model, world.size, world.rank, compiled), want)
    assert is_lazy(compiled(**batch()).logits)


def test_fsdp_does_not_round_the_loss_with_the_heads_output(world):
    losses = []
    for output in None, BF16:
        model = patch(build())
        fully_shard(model.lm_head, mp_policy=MixedPrecisionPolicy(BF16, output_dtype=output))
        with fused():
            losses.append(step(fully_shard(model), batch())[0])
    assert torch.equal(*losses)
    assert error(losses[0], stock_step(build(), batch())[0]) < 2e-3


@each("unit", "the head", "its adapter")
def test_fsdp_with_lora_on_the_head(world, unit):
    model = adapted(build(), r=4)
    want, head = stock_step(model, batch()), model.get_output_embeddings()
    fully_shard(head if unit == "the head" else head.lora_B["default"])
    with fused() if unit == "the head" else warns_once("by itself"):
        assert_same_step(own_step(patch(fully_shard(model)), world.size, world.rank), want)


def loaded(model, world, **parallel):
    """Return `model` as transformers itself shards it."""
    if not hasattr(transformers.distributed.DistributedConfig, "fsdp_size"):
        pytest.skip("fused tensor parallelism needs a newer transformers, such as 5.17")
    with tempfile.TemporaryDirectory() as folder:
        names = [folder]
        dist.broadcast_object_list(names, device=world.device)
        model.save_pretrained(names[0])
        dist.barrier()
        settings = transformers.distributed.DistributedConfig(**parallel)
        # It takes LOCAL_RANK for the GPU, which ranks may share.
        with mock.patch.dict(os.environ, LOCAL_RANK=str(world.device.index or 0)):
            model = type(model).from_pretrained(
                names[0], distributed_config=settings, use_kernels=False
            )
        dist.barrier()
    return model.train()


@each("name", "llama", "gemma2", "phi")
def test_tensor_parallelism_and_on_four_ranks_fsdp_too(several, name):
    model, replicas = build(name, vocab_size=212 if name == "gemma2" else ROWS), several.size // 2
    want, model = stock_step(model, batch()), loaded(model, several, tp_size=2, fsdp_size=replicas)
    assert len(model.lm_head.weight.to_local()) <= 106
    with fused():
        assert_same_step(own_step(patch(model), replicas, several.rank // 2), want)


@each("how", "in the root", "alone", "hooked", "tensor parallel")
def test_an_evaluation_makes_no_logits_until_one_rank_reads_them(several, how):
    model, inputs = build("phi", vocab_size=ROWS).eval(), batch()
    want = model(**inputs)
    if how == "tensor parallel":
        model = loaded(model, several, tp_size=2, fsdp_size=several.size // 2).eval()
    else:
        model = in_units(model, "alone" if how == "alone" else "in the root")
    if how == "hooked":
        model.lm_head.register_forward_hook(lambda *_: None)
    with torch.no_grad(), fused():
        output = patch(model, z_loss=0.1)(**inputs)
        assert torch.equal(output.logits[:, :-1].argmax(-1), want.logits[:, :-1].argmax(-1))
    assert error(output.loss, want.loss) < 2e-6
    for module in model.modules():
        getattr(module, "reshard", lambda: None)()
    if several.rank == 0:
        assert error(output.logits, want.logits) < 2e-6


def test_tensor_parallelism_compiled(several, uncached):
    if several.size != 2:
        pytest.skip("needs two ranks")
    torch.compiler.reset()
    model = build(num_hidden_layers=1, vocab_size=ROWS)
    want, model = stock_step(model, batch()), patch(loaded(model, several, tp_size=2))
    compiled = torch.compile(model, backend="aot_eager")
    assert_same_step(step(model, batch(), compiled), want)
    assert is_lazy(compiled(**batch()).logits)


def test_a_head_that_is_split_by_features_takes_the_stock_path(several):
    plan = {"lm_head": "rowwise_split_input"}
    want, replicas = stock_step(build(), batch()), several.size // 2
    model = loaded(build(), several, tp_size=2, fsdp_size=replicas, tp_plan=plan)
    with pytest.warns(match="computes whole logits"):
        assert_same_step(own_step(patch(model), replicas, several.rank // 2), want)


def test_a_decorator_around_a_split_head_is_kept(several):
    doubled, replicas = build(vocab_size=ROWS), several.size // 2
    doubled.lm_head.register_forward_hook(lambda _, __, logits: 2 * logits)
    want = stock_step(doubled, batch())
    model = loaded(build(vocab_size=ROWS), several, tp_size=2, fsdp_size=replicas)
    forward = model.lm_head.forward
    model.lm_head.forward = wraps(forward)(lambda hidden: 2 * forward(hidden))
    with warns_once("not one that can be fused" if replicas == 1 else "hooks or wrappers"):
        assert_same_step(own_step(patch(model), replicas, several.rank // 2), want)
