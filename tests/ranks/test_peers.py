"""Compare the adapter with Megatron's own loss, where that is installed."""

import pytest

from tests.harness import each, error
from tests.logit_cases import draw_logits, own_classes
from tests.test_compat import parameters_of
from tests.test_logits import step
from vp_xent import VocabShard
from vp_xent.compat.megatron import vocab_parallel_cross_entropy as ours


@each("smoothing", 0.0, 0.1)
def test_megatron(world, smoothing):
    theirs = pytest.importorskip("megatron.core.tensor_parallel").vocab_parallel_cross_entropy
    assert parameters_of(ours).startswith(parameters_of(theirs))  # 0.21 has added one
    logits, target = draw_logits((9, 2, 240), ignored=0)
    own = own_classes(logits, VocabShard.split(240, world.group))

    def results(function):  # Megatron overwrites float32 logits
        return step(own, target, lambda x, y: function(x * 1, y, smoothing, world.group))

    agree = max(map(error, results(ours), results(theirs))) < 2e-5
    assert agree or (smoothing and world.size > 1)  # it smooths over its own shard only
