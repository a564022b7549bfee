"""Run the tests in `ranks/` on every rank."""

from importlib.util import find_spec

import pytest
import torch

from tests.harness import each
from tests.processes import pytest_on_ranks


@each("ranks", 2, 4)
@each("framework", "transformers", "megatron", "torchtitan", "trl", "deepspeed")
def test_on_ranks(framework, ranks):
    if find_spec(framework) is None:
        pytest.skip(f"{framework} is not installed")
    if framework in ("trl", "deepspeed") and ranks != 2:
        pytest.skip("two ranks show all that these tests can")
    if framework == "torchtitan" and torch.__version__ < "2.13.0.dev0":
        pytest.skip("torchtitan cannot be imported with so early a torch")
    flags = ["--frameworks", *["-k", "not compiled"] * (ranks == 4)]
    pytest_on_ranks(ranks, f"tests/frameworks/ranks/test_{framework}.py", *flags)
