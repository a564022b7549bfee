"""Check whether a patched model took the fused path or the stock path."""

import warnings
from contextlib import contextmanager
from unittest import mock

from vp_xent import functional
from vp_xent.integrations._deferral import HeadCall
from vp_xent.integrations._logits import LazyLogits


@contextmanager
def fused():
    """Assert that the fused loss runs, that no logits are computed, and that nothing warns."""
    with (
        warnings.catch_warnings(),
        mock.patch.object(functional, "linear_ce", wraps=functional.linear_ce) as run,
        mock.patch.object(HeadCall, "_replay", side_effect=AssertionError("logits were made")),
    ):
        warnings.filterwarnings("error", "vp_xent")
        yield
    assert run.called


def is_lazy(logits):
    return type(logits) is LazyLogits and not (
        logits.state.call.attached or logits.state.call.detached
    )


@contextmanager
def warns_once(reason):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    (message,) = (str(each.message) for each in caught if "vp_xent:" in str(each.message))
    assert reason in message
