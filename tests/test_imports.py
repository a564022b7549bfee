"""Imports point down the map of the code in docs/method.md, and form no cycle."""

import ast
import re
from collections import defaultdict
from graphlib import TopologicalSorter
from pathlib import Path

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "vp_xent"


def levels():
    rows = (ROOT / "docs/method.md").read_text().split("## The code")[1].splitlines()
    cells = [row.split("|")[1] for row in rows if row.startswith("| `")]
    return {name: at for at, cell in enumerate(cells) for name in re.findall(r"`(\w+)", cell)}


def imports():
    """What each module imports, as paths of names within the package."""
    files = {
        file.relative_to(PACKAGE).with_suffix("").parts: file for file in PACKAGE.rglob("*.py")
    }
    found = defaultdict(set)
    for module, file in files.items():
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "vp_xent":
                source = tuple(node.module.split(".")[1:])
                for name in (alias.name for alias in node.names):
                    ways = (*source, name), (*source, name, "__init__"), source
                    found[module].add(next((w for w in ways if w in files), (*source, "__init__")))
    return found


def test_the_map_names_everything():
    folders = [file.relative_to(PACKAGE).parents[-2] for file in PACKAGE.glob("*/**/*.py")]
    assert set(levels()) == {each.stem for each in [*PACKAGE.glob("*.py"), *folders]}


def test_imports_point_down():
    level = levels()
    upward = [(a, b) for a, used in imports().items() for b in used if level[b[0]] < level[a[0]]]
    assert not upward


def test_there_is_no_cycle():
    assert len(list(TopologicalSorter(imports()).static_order())) > 50  # a cycle would raise
