"""Test the fallbacks where Triton or Gluon cannot run, and that no kernel runs on a fake tensor."""

import os
import subprocess
import sys
import warnings
from unittest import mock

import pytest
import torch
from torch._subclasses import fake_tensor

from tests.harness import BF16, DEVICE, HOPPER, check, draw, each, scheduled
from tests.subjects import Subject, every_function
from vp_xent.kernels import selection

pytest.importorskip("triton")
pytestmark = pytest.mark.quick


@pytest.fixture(autouse=True)
def unprobed(monkeypatch):
    monkeypatch.setattr(selection, "_self_tests", {})
    selection._triton_runs.cache_clear()
    yield
    selection._triton_runs.cache_clear()


def backends_of_two_steps():
    """Return the backends that ran, and the library's warnings."""
    with (
        warnings.catch_warnings(record=True) as caught,
        mock.patch.object(selection, "load_backend", wraps=selection.load_backend) as load,
        scheduled("in_forward"),
    ):
        warnings.simplefilter("always")
        for _ in range(2):
            check(*draw(300, 64, 600, BF16))
    messages = [str(each.message) for each in caught if "vp_xent:" in str(each.message)]
    return {call.args[0] for call in load.call_args_list}, messages


@pytest.fixture
def untested_release(monkeypatch):
    monkeypatch.setattr(selection, "choose_backend", lambda *_: "gluon")
    monkeypatch.setattr("vp_xent.kernels.triton.releases.IS_TESTED", False)


def test_auto_takes_the_torch_backend_where_no_kernel_launches(monkeypatch):
    fail = mock.Mock(side_effect=RuntimeError("Failed to find C compiler"))
    monkeypatch.setattr("vp_xent.kernels.triton.launcher.launch_empty_kernel", fail)
    monkeypatch.setattr(selection, "choose_backend", lambda *_: "gluon" if HOPPER else "triton")
    backends, (message,) = backends_of_two_steps()
    assert backends == {"torch"}
    assert "Failed to find C compiler" in message and "set CC" in message


@pytest.mark.gpu
def test_without_a_c_compiler(tmp_path, pytestconfig):
    program = """if True:
        import pytest
        from tests.harness import BF16, check, draw
        for _ in range(2):
            check(*draw(300, 64, 600, BF16))
        with pytest.raises(Exception, match="C compiler"):
            check(*draw(300, 64, 600, BF16), backend="triton")
    """
    environment = {name: value for name, value in os.environ.items() if name != "CC"}
    environment |= {"PATH": str(tmp_path), "TRITON_CACHE_DIR": str(tmp_path)}
    how = {"env": environment, "cwd": pytestconfig.rootpath, "capture_output": True, "text": True}
    result = subprocess.run([sys.executable, "-c", program], **how)
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("vp_xent: Triton cannot run here") == 1


def test_an_untested_release_on_which_gluon_does_not_import(untested_release, monkeypatch):
    monkeypatch.setitem(sys.modules, "vp_xent.kernels.gluon.self_test", None)
    backends, (message,) = backends_of_two_steps()
    assert backends == {"triton"}
    assert "Gluon kernels do not work" in message


@pytest.mark.skipif(not HOPPER, reason="needs a Hopper GPU")
@each("factor", 1, 1.02, torch.nan)
def test_an_untested_release_gets_gluon_if_it_is_right(untested_release, factor, monkeypatch):
    from vp_xent.kernels.gluon import dgrad

    def off(e, weight, row_scale, *others, original=dgrad.with_gluon):
        original(e, weight, factor * row_scale, *others)

    monkeypatch.setattr(dgrad, "with_gluon", off)
    backends, messages = backends_of_two_steps()
    assert backends == {"gluon" if factor == 1 else "triton"}
    assert ["dX is off" in message for message in messages] == [True] * (factor != 1)


@every_function
@each("mode", "FakeTensorMode", "CppFakeTensorMode")
def test_no_kernel_is_launched_on_fake_tensors(mode, name, monkeypatch):
    if not hasattr(fake_tensor, mode):
        pytest.skip("needs torch 2.16")

    def torch_only(name, *others, load_backend=selection.load_backend):
        assert name == "torch"
        return load_backend(name, *others)

    monkeypatch.setattr(selection, "load_backend", torch_only)
    subject = Subject(name, backend="triton")
    with getattr(fake_tensor, mode)(allow_non_fake_inputs=True):
        hidden = torch.empty(20, 64, dtype=BF16, device=DEVICE)
        _, dx, dw = subject.step(hidden, torch.empty(20, dtype=torch.int64, device=DEVICE))
    assert (dx.shape, dw.shape) == (hidden.shape, subject.weight.shape)
