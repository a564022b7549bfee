"""Pin the public names and signatures. Programs depend on public.txt, so only add to it."""

import importlib
import inspect
from pathlib import Path

import pytest

from vp_xent import VocabParallelEmbedding, VocabParallelHead, compat

MODULES = "vp_xent", "vp_xent.reference", "vp_xent.integrations.transformers"
MODULES += "vp_xent.integrations.trl", "vp_xent.integrations.verl"
MODULES += tuple(f"vp_xent.compat.{name}" for name in compat.__all__)
MEGATRON = "vp_xent.integrations.megatron"
ON_RECORD = Path(__file__).with_name("public.txt").read_text().splitlines()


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


def lines(*modules):
    for module in map(importlib.import_module, modules):
        for name in module.__all__:
            yield from described(f"{module.__name__}.{name}", getattr(module, name))


def test_the_public_interface_is_the_one_on_record():
    assert list(lines(*MODULES)) == [line for line in ON_RECORD if MEGATRON not in line]


def test_the_attributes_of_the_modules():
    for module in VocabParallelEmbedding(7, 3), VocabParallelHead(3, 7):
        assert (module.vocab_size, module.hidden_size, module.shard.stop) == (7, 3, 7)
        assert module.weight.shape == (7, 3)


def test_the_interface_of_the_megatron_patch():
    pytest.importorskip("megatron.core")
    assert list(lines(MEGATRON)) == [line for line in ON_RECORD if MEGATRON in line]
