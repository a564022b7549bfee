"""The public names and signatures. Programs depend on each line of public.txt: only add to it."""

import importlib
import inspect
from pathlib import Path

from vp_xent import compat

MODULES = "vp_xent", "vp_xent.reference", "vp_xent.integrations.transformers"
MODULES += tuple(f"vp_xent.compat.{name}" for name in compat.__all__)


def described(path, value):
    if inspect.isclass(value):
        fields = getattr(value, "__dataclass_fields__", ())  # such a class has its own constructors
        for name in [*fields, *vars(value)]:
            if (name == "__init__" and not fields) or not name.startswith("_"):
                yield from described(f"{path}.{name}", getattr(value, name, None))
    elif callable(value):
        parameters = inspect.signature(value).parameters.values()
        bare = [each.replace(annotation=each.empty) for each in parameters]
        yield f"{path}{inspect.Signature(bare)}"
    else:
        yield path


def lines():
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            yield from described(f"{module.__name__}.{name}", getattr(module, name))


def test_the_public_interface_is_the_one_on_record():
    assert list(lines()) == Path(__file__).with_name("public.txt").read_text().splitlines()
