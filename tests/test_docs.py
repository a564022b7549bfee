"""The examples in the README and the docs. `ranks/test_options.py` runs the recipes sharded."""

import re

from tests.harness import each
from tests.recipes import RECIPES, ROOT, check_recipe, code_of
from vp_xent import compat


def test_the_readmes_example():
    names = code_of("README.md")
    assert names["loss"].isfinite()
    assert names["hidden"].grad.any() and names["weight"].grad.any()


@each("name", *RECIPES)
def test_recipe(name, backend):
    check_recipe(name, None, backend)


def test_each_adapter_has_its_line_to_change():
    page = (ROOT / "docs/moving.md").read_text()
    lines = re.findall(
        r"^- from \S+ import (.*)\n\+ from vp_xent.compat.(\w+) import \1$", page, re.M
    )
    listed = {module: names.split(", ") for names, module in lines}
    assert listed == {module: getattr(compat, module).__all__ for module in compat.__all__}
