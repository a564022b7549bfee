"""Test what only a sharded distillation can get wrong. `test_properties.py` draws its options."""

import pytest
import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import vp_xent
from tests.cases import own_rows
from tests.harness import BF16, GRADIENT_ERROR, draw, each, error, run, scheduled, whole
from tests.ranks.test_errors import raises_everywhere
from tests.ranks.test_traffic import recorded
from tests.test_distillation import HARD, a_teacher, both, loss_of, with_exact_logits
from vp_xent import Teacher, VocabParallelHead, VocabShard, linear_distillation_loss


def sharded(world, hidden, weight, target, teacher):
    shard = VocabShard.split(len(weight), world.group)
    own = teacher._replace(weight=own_rows(teacher.weight, shard))
    return (hidden, own_rows(weight, shard), target), {"teacher": own, "shard": shard}


@each("case", *HARD)
def test_a_hard_pair(world, backend, case):
    *inputs, teacher = with_exact_logits(BF16, **HARD[case])
    own, options = sharded(world, *inputs, teacher)
    for beta in 0.0, 1.0:
        got = run(loss_of(vp_xent), *own, beta=beta, backend=backend, **options)
        want = both(*inputs, teacher=teacher, beta=beta, backend="torch")[1]
        assert error(got[0], want[0]) < 2e-4
        assert error(got[1], want[1]) < GRADIENT_ERROR[BF16]


def test_no_message_grows_with_the_vocabulary(world):
    def traffic(classes):
        own, options = sharded(world, *draw(100, 16, classes, ignored=0), a_teacher(100, classes))
        with scheduled("in_forward"), recorded(world.group) as sent:
            run(loss_of(vp_xent), *own, beta=0.5, backend="torch", **options)
        return sent

    assert traffic(40) == traffic(4000)


@each("placement", Replicate(), Shard(1))
def test_dtensors(world, placement):
    mesh = DeviceMesh.from_group(world.group, world.device.type)
    (hidden, weight, target), teacher = draw((2, 7), 16, 50), a_teacher((2, 7), 50)

    def placed(states, rows):
        return distribute_tensor(states, mesh, [placement]), distribute_tensor(
            rows, mesh, [Shard(0)]
        )

    options = {"teacher": Teacher(*placed(*teacher[:2])), "shard": VocabShard.split(50, mesh)}
    got = run(loss_of(vp_xent), *placed(hidden, weight), target, beta=1.0, **options)
    want = both(hidden, weight, target, teacher=teacher, beta=1.0)[1]
    assert max(map(error, map(whole, got), want)) < 2e-5


def test_modules_and_a_teacher_with_more_padding(world):
    torch.manual_seed(0)
    head = VocabParallelHead(16, 60, bias=True, group=world.group, device=world.device)
    torch.manual_seed(0)
    dense = VocabParallelHead(16, 60, bias=True, device=world.device)
    (hidden, _, target), teacher = draw(9, 16, 58), a_teacher(9, 64)
    rows = teacher.weight[head.shard.start : 64 if head.shard.stop == 60 else head.shard.stop]
    got = head.distillation_loss(hidden, target, teacher._replace(weight=rows), vocab_size=58)
    options = {"bias": dense.bias, "vocab_size": 58}
    want = vp_xent.reference.linear_distillation_loss(
        hidden, dense.weight, target, teacher, **options
    )
    assert max(map(error, got[:2], want[:2])) < 2e-5


def test_a_rank_that_holds_only_the_students_padding(several):
    shard = VocabShard.gather(50 if several.rank == 0 else 8, several.group, 50)
    (hidden, weight, target), teacher = draw(9, 16, 50), a_teacher(9, 50)
    own = teacher._replace(weight=teacher.weight[shard.start : shard.stop])
    got = run(loss_of(vp_xent), hidden, own_rows(weight, shard), target, teacher=own, shard=shard)
    assert max(map(error, got[:2], both(hidden, weight, target, teacher=teacher)[1])) < 2e-5


CHANGES = {
    "ranks disagree: beta is": lambda t: {"beta": 0.5},
    "ranks disagree: teacher.softcap is": lambda t: {"teacher": t._replace(softcap=9.0)},
    "ranks disagree on teacher.hidden": lambda t: {"teacher": t._replace(hidden=t.hidden.flip(0))},
    r"on rank \d: teacher.weight has 1 rows": lambda t: {
        "teacher": t._replace(weight=t.weight[:1])
    },
}


@each("message", *CHANGES)
def test_one_rank_differs(several, message):
    own, options = sharded(several, *draw(40, 16, 50, ignored=0), a_teacher(40, 50))
    if several.rank == 1:
        options |= CHANGES[message](options["teacher"])
    with raises_everywhere(several, ValueError, message):
        linear_distillation_loss(*own, **options)
    if "hidden" in message:
        assert linear_distillation_loss(*own, host_sync=False, **options).divergence.isnan().all()


def test_a_teacher_module_that_is_sharded_elsewhere(several):
    teacher = VocabParallelHead(8, 120, group=several.group, device=several.device)
    hidden, weight, target = draw(9, 8, 120 // several.size)
    with pytest.raises(ValueError, match=r"teacher\.weight is sharded at"):
        options = {"shard": VocabShard.split(len(weight), None)}
        linear_distillation_loss(hidden, weight, target, Teacher(hidden, teacher.weight), **options)
