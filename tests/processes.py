"""Start a script or torchrun's ranks from a test: over NCCL if there is a GPU, else over gloo."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def run(*command, check=True, **environment):
    """Run a command in the repository's root. With `check`, it must exit with 0."""
    defaults = {"PYTHON": sys.executable, "OMP_NUM_THREADS": "1", "PYTEST_ADDOPTS": ""}
    environment = os.environ | defaults | environment
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    print(result.stdout, result.stderr)  # pytest shows this if the test fails
    if check:
        result.check_returncode()
    return result


def torchrun(ranks, module, *arguments, **options):
    """Run a module on that many ranks. The options are those of `run`."""
    launcher = sys.executable, "-m", "torch.distributed.run", "--standalone"
    where = "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"
    return run(*launcher, *where, "-m", module, *arguments, **options)


def pytest_on_ranks(ranks, *arguments):
    """Run pytest on every rank, and require that each rank passes."""
    # A rank that fails exits at once, and torchrun then ends the others, which would wait for it.
    result = torchrun(ranks, "pytest", *arguments, "--exitfirst", "--quiet", "-pno:cacheprovider")
    assert result.stdout.count(" passed") == ranks, "not every rank reported a pass"
