"""The examples in the README and the docs. `ranks/test_options.py` runs the recipes sharded."""

from tests.harness import each
from tests.recipes import RECIPES, check_recipe, code_of


def test_the_readmes_example():
    names = code_of("README.md")
    assert names["loss"].isfinite()
    assert names["hidden"].grad.any() and names["weight"].grad.any()


@each("name", *RECIPES)
def test_recipe(name, backend):
    check_recipe(name, None, backend)
