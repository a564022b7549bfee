"""`--quick` runs these on ranks: each collective on both schedules, and the choice of backend."""

from unittest import mock

import pytest
import torch.distributed as dist

from tests.cases import Case, check_case
from tests.harness import BF16, HOPPER, each, scheduled
from vp_xent.kernels import selection

pytestmark = pytest.mark.quick


def check_uneven_shards(group, **options):
    rows = [700 + 77 * rank for rank in range(group.size())]
    check_case(Case((300,), 64, rows, sum(rows), BF16, options), group)


@each("mode", "replicated", "sequence")
@each("name", "saved", "in_forward")
def test_a_step(world, name, mode):
    with scheduled(name):
        check_uneven_shards(world.group, hidden_mode=mode)


@each("self_test", "_triton_runs", "_gluon_runs")
def test_all_ranks_fall_back_where_one_must(several, self_test, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr(selection, "choose_backend", lambda *_: "gluon")
    monkeypatch.setattr(selection, "_gluon_runs", lambda _: HOPPER)
    if several.rank == 1:
        monkeypatch.setattr(selection, self_test, lambda _: False)
    group, want = dist.new_group(), "torch" if self_test == "_triton_runs" else "triton"
    for first_call in True, False:
        with (
            mock.patch.object(selection, "load_backend", wraps=selection.load_backend) as load,
            scheduled("in_forward"),
        ):
            check_uneven_shards(group)
        # Before the vote, a rank only compacts the tokens with its own kernels.
        assert {call.args[0] for call in load.call_args_list[first_call:]} == {want}
    dist.destroy_process_group(group)
