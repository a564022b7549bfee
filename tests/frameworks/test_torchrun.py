"""The tests in `ranks/`, on every rank."""

from tests.harness import each
from tests.test_torchrun import torchrun


@each("ranks", 2, 4)
def test_on_ranks(ranks):
    tests = ["pytest", "tests/frameworks/ranks", "--exitfirst", "-q", "-p", "no:cacheprovider"]
    result = torchrun(ranks, *tests, "--frameworks", "-rs", *["-k", "not compiled"] * (ranks == 4))
    assert result.returncode == 0
    assert result.stdout.count(" passed") == ranks
