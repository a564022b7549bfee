from tests.ranks.conftest import several, world  # noqa: F401
