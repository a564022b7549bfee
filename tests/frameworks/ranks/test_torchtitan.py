"""Test the recipe in the docs on torchtitan's own modules and sharding plans."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.fsdp import fully_shard

pytest.importorskip("torchtitan.models.common", exc_type=ImportError)

from torchtitan.components.loss import ChunkedLossWrapper, CrossEntropyLoss
from torchtitan.distributed import parallelism_context
from torchtitan.models.base.module import Module
from torchtitan.models.common import Embedding, Linear, RMSNorm, decoder_sharding

from tests.harness import DEVICE, draw, each, error
from tests.recipes import code_of
from vp_xent import VocabShard

V, H = 202, 16


class Model(Module):
    def __init__(self, sequence):
        super().__init__()
        torch.manual_seed(0)
        self.tok_embeddings = Embedding.Config(
            num_embeddings=V,
            embedding_dim=H,
            sharding_config=decoder_sharding.token_embedding_sharding_config(enable_sp=sequence),
        ).build()
        self.norm = RMSNorm.Config(
            normalized_shape=H,
            sharding_config=decoder_sharding.pre_lm_head_norm_sharding_config(enable_sp=sequence),
        ).build()
        self.lm_head = Linear.Config(
            in_features=H,
            out_features=V,
            sharding_config=decoder_sharding.lm_head_sharding_config(),
        ).build()
        for each_ in self.parameters():
            torch.nn.init.normal_(each_)
        self.to(DEVICE)

    def forward(self, ids):
        return self.norm(self.tok_embeddings(ids))


@each("sequence", False, True)
@each("kind", "FusedLoss", "ChunkedLossWrapper")
@each("tp", 1, 2)
def test_the_recipe_and_the_stock_loss_equal_one_process(several, tp, kind, sequence):
    replicas = several.size // tp
    context = parallelism_context.ParallelismContext(
        1, replicas, 1, tp, 1, 1, several.size, sequence
    )
    with mock.patch.object(parallelism_context, "device_type", DEVICE):
        context.build_mesh()
    ids, labels = draw(64, 1, V, ignored=0)[2], draw(64, 1, V, seed=1)[2]
    dense = Model(sequence).double()
    want = F.cross_entropy(F.linear(dense(ids), dense.lm_head.weight), labels)
    want.backward()

    model, inner = Model(sequence), CrossEntropyLoss.Config(global_vocab_size=V)
    loss_fn = code_of("docs/torchtitan.md")[kind].Config(loss_fn=inner).build()
    assert isinstance(loss_fn, ChunkedLossWrapper)
    with context.activate_spmd():
        model._parallelize(context)
        if replicas > 1:
            mesh = context.get_mesh("dp_shard")
            for unit in model.tok_embeddings, [model.norm, model.lm_head], model:
                fully_shard(unit, mesh=mesh, reshard_after_forward=True)
        loss_fn.set_lm_head(model.lm_head)
        own = [each_.chunk(replicas)[several.rank // tp] for each_ in (ids, labels)]
        loss, metrics = loss_fn(model(own[0]), own[1], (labels != -100).sum())
        loss.backward()

    total = loss.detach() / tp
    dist.all_reduce(total)
    assert error(total, want) < 2e-5
    assert not metrics
    shard = VocabShard.split(V, context.get_mesh("tp").get_group() if tp > 1 else None)
    for name in "tok_embeddings", "lm_head":
        got = model.get_submodule(name).weight.grad
        got = got.full_tensor() * replicas if replicas > 1 else got  # FSDP takes the mean
        assert error(got, dense.get_submodule(name).weight.grad[shard.start : shard.stop]) < 2e-5
