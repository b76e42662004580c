"""The chaos suite, with pods beside the other backends."""

import pytest

from poolkeeper.backends.registry import PROVIDERS
from tests.integration.test_chaos import test_nothing_is_lost_repeated_or_leaked  # noqa: F401


@pytest.fixture
def backends():
    return tuple(PROVIDERS)
