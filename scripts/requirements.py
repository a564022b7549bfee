"""Print what this interpreter lacks of pyproject.toml's requirements, one to a line.

Usage: requirements.py cpu|gpu [EXTRA ...]
"""

import sys
import tomllib
from importlib import metadata
from pathlib import Path

try:
    from packaging.requirements import Requirement
except ImportError:  # a new virtual environment has only the copy inside pip
    from pip._vendor.packaging.requirements import Requirement


def installed(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def main(machine: str, *extras: str) -> None:
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    lines = project["dependencies"]
    for extra in extras:
        lines += project["optional-dependencies"][extra]
    if machine == "cpu" and "test" in extras and (installed("triton") or "").startswith("3.6."):
        lines.append("numpy<2.4")  # for that release's interpreter
    for requirement in map(Requirement, lines):
        if requirement.marker and not requirement.marker.evaluate():
            continue
        version = installed(requirement.name)
        useless = machine == "gpu" and (version or "").endswith("+cpu")
        if version is None or useless or not requirement.specifier.contains(version, True):
            print(f"{requirement.name}{requirement.specifier}" + f",!={version}" * useless)


if __name__ == "__main__":
    if sys.argv[1:2] not in (["cpu"], ["gpu"]):
        sys.exit(__doc__)
    main(*sys.argv[1:])
