"""Compare trl's trainers, stock and patched, under DDP and FSDP2."""

from torch.distributed.fsdp import fully_shard

from tests.frameworks.models import assert_same_step, batch, build, step
from tests.frameworks.trl_runs import assert_like_stock, patched, trl
from tests.harness import each


@each("name", "sft", "dpo", "distillation")
def test_ddp(world, name):
    assert_like_stock(name)


def test_a_dtensor_head_of_fsdp(world):
    """Accelerate has no FSDP on a CPU, so this calls trl's own forward on a sharded model."""

    def one_step(own_unit):
        trl.trainer.utils.add_fused_lm_head(model := build("phi"))
        if own_unit:
            fully_shard(model.lm_head)
        fully_shard(model)
        return step(model, batch(seed=world.rank) | {"fused_lm_head": True})

    for own_unit in False, True:
        want = one_step(own_unit)
        with patched():
            assert_same_step(one_step(own_unit), want)
