"""The examples and the links in the docs. `ranks/test_options.py` runs the recipes sharded."""

import gc
import os
import re

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from tests.harness import draw, each, error, leaf
from tests.processes import torchrun
from tests.recipes import RECIPES, ROOT, blocks_of, check_recipe, code_of
from vp_xent import VocabParallelHead, compat

PAGES = ["README.md", *sorted(f"docs/{page.name}" for page in ROOT.glob("docs/*.md"))]
# These pages' examples need another framework, so `tests/frameworks` is the place to run them.
FRAMEWORKS = "docs/megatron.md", "docs/torchtitan.md", "docs/transformers.md", "docs/trl.md"
ON_THE_CPU = {"CUDA_VISIBLE_DEVICES": ""}


@each("page", *(page for page in PAGES if page not in FRAMEWORKS))
def test_the_first_example_runs(page, tmp_path, monkeypatch):
    blocks = blocks_of(page)
    if not blocks:
        assert blocks_of(page, "bash"), "the page has no example"
        pytest.skip("its examples are shell commands")
    if "init_process_group" in blocks[0]:
        # An example may write checkpoints, so it runs in `tmp_path`. It skips Python's shutdown,
        # which gloo's threads sometimes abort if a global shard still holds their group.
        program = f"import os; os.chdir({str(tmp_path)!r})\n{blocks[0]}os._exit(0)\n"
        (tmp_path / "example.py").write_text(program)
        path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
        torchrun(2, "example", PYTHONPATH=path, **ON_THE_CPU)
    else:
        monkeypatch.chdir(tmp_path)
        exec(compile(blocks[0], page, "exec"), {"__name__": "__main__"})


def test_the_method_and_the_initialisation_on_two_ranks():
    torchrun(2, "tests.test_docs", **ON_THE_CPU)  # This runs the two checks below.


def check_the_method():
    """Compare the PyTorch version in float32 with autograd in float64, on uneven shards."""
    step, rows = (
        code_of("docs/method.md")["step"],
        [slice(0, 100), slice(100, 301)][dist.get_rank()],
    )
    hidden, weight, random_labels = draw(50, 32, 301, ignored=0)
    for labels in random_labels, (hidden @ weight.T).argmax(1):
        loss, dx, dw = step(hidden.detach(), weight.detach()[rows], labels, rows.start)
        x, w = leaf(hidden.double()), leaf(weight.double())
        want = F.cross_entropy(x @ w.T, labels)
        want.backward()
        assert max(error(loss, want), error(dx, x.grad), error(dw, w.grad[rows])) < 5e-6


def check_the_initialisation():
    """One seed for all shards must raise as the training page says, and its recipe must not."""
    torch.manual_seed(0)
    head = VocabParallelHead(16, 100, group=dist.group.WORLD)
    hidden, _, labels = draw(9, 16, 100)
    torch.nn.init.normal_(head.weight)
    with pytest.raises(ValueError, match="ranks 0 and 1 hold the same rows of a sharded weight"):
        head(hidden, labels)
    code_of("docs/training.md")["init_shard"](head)
    assert head(hidden, labels).isfinite()


@each("name", *RECIPES)
def test_recipe(name, backend):
    check_recipe(name, None, backend)


def test_each_adapter_has_its_line_to_change():
    page = (ROOT / "docs/moving.md").read_text()
    lines = re.findall(
        r"^- from \S+ import (.*)\n\+ from vp_xent.compat.(\w+) import \1$", page, re.M
    )
    listed = {(module, name) for names, module in lines for name in names.split(", ")}
    assert listed == {(x, name) for x in compat.__all__ for name in getattr(compat, x).__all__}


def prose_of(file):
    return re.sub(r"```.*?```", "", file.read_text(), flags=re.DOTALL)


def anchors_of(file):
    """Return the anchors that GitHub makes of a page's headings."""
    headings = re.findall(r"^#+ (.*)", prose_of(file), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_relative_link_resolves():
    broken = []
    for page in PAGES:
        for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", prose_of(ROOT / page)):
            path, _, anchor = link.partition("#")
            file = (ROOT / page).parent / path if path else ROOT / page
            if not file.exists() or (anchor and anchor not in anchors_of(file)):
                broken.append(f"{page}: {link}")
    assert not broken


if __name__ == "__main__":
    # The training page imports this too. If that came first after `init_process_group`, default
    # arguments in `torch.distributed.nn` would keep the group alive.
    import torch.distributed.checkpoint

    dist.init_process_group("gloo")
    check_the_method()
    check_the_initialisation()
    gc.collect()  # A shard keeps its group's threads alive, and gloo's can abort an exiting Python.
    dist.destroy_process_group()
