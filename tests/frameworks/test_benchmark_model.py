import pytest

pytest.importorskip("transformers")

import benchmark_model


def test_the_stock_and_the_patched_step_have_the_same_loss(capsys):
    benchmark_model.main(["--models", "tiny", "--length=16", "--rounds=1"])
    rows = {row[1]: row for row in map(str.split, capsys.readouterr().out.splitlines()[2:])}
    assert rows.keys() == {"stock", "liger", "patched"}
    assert float(rows["patched"][-1]) == pytest.approx(float(rows["stock"][-1]), abs=5e-3)
