"""A small transformer. Its tied embedding and head are sharded, and the rest is replicated."""

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.nn.attention import SDPBackend, sdpa_kernel

from vp_xent import VocabParallelEmbedding, VocabParallelHead

CONTEXT, WIDTH, LAYERS, HEADS = 64, 128, 2, 4


class Transformer(nn.Module):
    def __init__(self, vocab_size: int, group: ProcessGroup | None) -> None:
        super().__init__()
        self.embedding = VocabParallelEmbedding(vocab_size, WIDTH, group=group)
        self.positions = nn.Parameter(0.02 * torch.randn(CONTEXT, WIDTH))
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(
                WIDTH, HEADS, 4 * WIDTH, 0.0, "gelu", batch_first=True, norm_first=True
            )
            for _ in range(LAYERS)
        )
        self.norm = nn.LayerNorm(WIDTH)
        self.head = VocabParallelHead(WIDTH, vocab_size, group=group)
        self.head.weight = self.embedding.weight
        with torch.no_grad():
            self.embedding.weight.mul_(0.02)

    def features(self, ids: Tensor) -> Tensor:
        hidden = self.embedding(ids) + self.positions
        future = torch.ones(CONTEXT, CONTEXT, dtype=torch.bool, device=ids.device).triu(1)
        # Nothing synchronises the replicas: they stay equal because each computes the same bits.
        # The fused attention kernels, whose backward adds in any order, would let them drift.
        with sdpa_kernel(SDPBackend.MATH):
            for layer in self.layers:
                hidden = layer(hidden, future, is_causal=True)
        features: Tensor = self.norm(hidden)
        return features

    def forward(self, ids: Tensor, target: Tensor) -> Tensor:
        loss: Tensor = self.head(self.features(ids), target)
        return loss
