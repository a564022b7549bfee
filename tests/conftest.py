import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when the kernels are imported

pytest.register_assert_rewrite("tests.harness")

# `test_torchrun` starts the tests in that folder, on every rank.
collect_ignore = [] if "TORCHELASTIC_RUN_ID" in os.environ else ["ranks"]

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(params=["torch", "triton"])
def backend(request):
    if request.param == "triton":
        pytest.importorskip("triton")
    return request.param


@pytest.fixture(params=["kept", "recomputed", "chunked", "streamed"])
def schedule(request):
    from tests.harness import scheduled

    with scheduled(request.param):
        yield request.param
