import pytest

from tests.support import make_app

QUICK_RETRIES = """
[policies.default]
max_attempts = 3
backoff = { kind = "fixed", initial = "10ms" }
"""


@pytest.fixture
def new_app(broker, tmp_path):
    """Makes apps on the broker under test, whose failures come back at once, three times."""
    return lambda toml="", **arguments: make_app(
        broker.url, tmp_path, QUICK_RETRIES + toml, **arguments
    )


@pytest.fixture
async def app(new_app):
    return new_app()


@pytest.fixture
def local_app(memory_url, tmp_path):
    """For what no backend has a part in."""
    return make_app(memory_url, tmp_path, QUICK_RETRIES)
