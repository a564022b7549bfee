import gc
import os
import sys
from contextlib import suppress

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when the kernels are imported

pytest.register_assert_rewrite(
    "tests.cases",
    "tests.frameworks.models",
    "tests.harness",
    "tests.logit_cases",
    "tests.patching",
    "tests.recipes",
    "tests.subjects",
    "tests.workloads",
)

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # for the processes that tests start


def pytest_addoption(parser):
    parser.addoption("--random-calls", type=int, default=0, help="how many numbered draws to run")
    parser.addoption("--slow", action="store_true", help="on a CPU, also run those marked slow")
    parser.addoption("--quick", action="store_true", help="run only those marked quick")
    parser.addoption("--frameworks", action="store_true", help="also run tests/frameworks")


def pytest_sessionstart():
    if torch.cuda.is_available():
        settle_cache_keys()
    else:
        with suppress(ImportError):
            hasten_the_interpreter()


def hasten_the_interpreter():
    """At each call in a kernel, Triton 3.6 searches the language for builtins to replace.

    That is a quarter of its time, and finds nothing until the launch's end has put them back.
    """
    import triton
    from triton.runtime import interpreter

    if not triton.__version__.startswith("3.6."):
        return
    replace = interpreter._patch_builtin

    def replace_once(namespace, builder, scope):
        if "_replaced" not in vars(namespace):
            replace(namespace, builder, scope)
            scope.set_attr(namespace, "_replaced", True)

    interpreter._patch_builtin = replace_once


def settle_cache_keys():
    """Triton 3.6's key for a kernel depends on which of its callees were hashed before it.

    Workers meet the kernels in different orders, and so would not share what they compile.
    """
    import vp_xent.kernels.gluon  # noqa: F401

    for name in sorted(name for name in sys.modules if name.startswith("vp_xent.kernels.")):
        for value in vars(sys.modules[name]).values():
            if not isinstance(value, type):
                getattr(value, "cache_key", None)


def pytest_ignore_collect(collection_path, config):
    """`test_torchrun` starts the tests in each `ranks` folder, on every rank."""
    wanted = {
        "ranks": "TORCHELASTIC_RUN_ID" in os.environ,
        "frameworks": config.getoption("frameworks"),
    }
    return None if wanted.get(collection_path.name, True) else True


def parameters_of(item):
    return item.callspec.params if hasattr(item, "callspec") else {}


def is_wanted(item):
    given = parameters_of(item)
    for mark in item.iter_markers("cannot_take"):
        applies = all(given[name] in values for name, values in mark.kwargs.items())
        if applies and given.get("schedule") in mark.args:
            return False
    return not item.config.getoption("quick") or item.get_closest_marker("quick")


def pytest_collection_modifyitems(items):
    items[:] = filter(is_wanted, items)
    if torch.cuda.is_available():
        return
    # The interpreter is slow, and "recomputed" runs the kernels of "saved" and "chunked" too.
    for item in items:
        given = parameters_of(item)
        triton = given.get("backend") == "triton" or item.path.name == "test_kernels.py"
        if triton and item.originalname != "test_matches_float64":
            if given.get("schedule") == "chunked":
                item.add_marker(pytest.mark.skip("slow in the interpreter; runs on a GPU"))
            elif given.get("schedule") == "saved":
                item.add_marker(pytest.mark.slow)


def pytest_collection_finish():
    """Keep the garbage collector from scanning the objects that the imports created."""
    if not torch.cuda.is_available():
        gc.freeze()
        gc.set_threshold(20_000)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    wanted = item.config.getoption("slow") or torch.cuda.is_available()
    if item.get_closest_marker("slow") and not wanted:
        pytest.skip("needs --slow, or a GPU")


PASSED = pytest.StashKey[bool]()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    result = yield
    item.stash[PASSED] = True
    return result


@pytest.fixture(params=["torch", "triton"])
def backend(request):
    if request.param == "triton":
        pytest.importorskip("triton")
    return request.param


@pytest.fixture(params=["saved", "recomputed", "chunked", "in_forward"])
def schedule(request):
    from tests.harness import scheduled

    with scheduled(request.param, must_run=False) as taken:
        yield request.param
    # A function that makes no plan at all runs once, under "recomputed".
    if request.node.stash.get(PASSED, False) and (taken or request.param != "recomputed"):
        assert request.param in taken, f"no call took the {request.param} plan: {set(taken)}"


@pytest.fixture(params=["h1", "h64", "h64-bfloat16"])
def given(request):
    """Return a maker of inputs with given logits and labels, for pointer loads or tuned loads."""
    from tests.harness import BF16, FP32, with_logits

    width, dtype = 1 if request.param == "h1" else 64, BF16 if "16" in request.param else FP32
    return lambda logits, labels: with_logits(logits, labels, width, dtype)


@pytest.fixture
def uncached():
    """Inductor's caches would outlive a change to the library, or to a plan that a test forces."""
    with torch.compiler.config.patch(force_disable_caches=True):
        yield
