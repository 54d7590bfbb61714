"""The pytest fixtures.

pytest imports this in every run of every project, so it is installed as a module of its own,
`_workerkit_pytest`, and imports workerkit only when a fixture is used.
"""

from collections.abc import AsyncIterator, Iterator
from typing import TYPE_CHECKING, Any, NoReturn

import pytest

if TYPE_CHECKING:
    from workerkit import App
    from workerkit.testing import AsyncHarness, Harness


@pytest.fixture
def workerkit_app() -> NoReturn:
    """Override this to name the app under test."""
    pytest.fail("define a `workerkit_app` fixture that returns your App", pytrace=False)


@pytest.fixture
def workerkit_state() -> Any:
    """Override this to give `app.state` without running the lifespan."""
    from workerkit.testing.harnesses import NO_STATE

    return NO_STATE


@pytest.fixture
def workerkit_harness(workerkit_app: "App[Any]", workerkit_state: Any) -> Iterator["Harness"]:
    """The app in memory on a virtual clock, for a plain test."""
    from workerkit.testing import harness

    with harness(workerkit_app, state=workerkit_state) as entered:
        yield entered


@pytest.fixture
async def workerkit_async_harness(
    workerkit_app: "App[Any]", workerkit_state: Any
) -> AsyncIterator["AsyncHarness"]:
    """The app in memory on a virtual clock, for an async test."""
    from workerkit.testing import harness

    async with harness(workerkit_app, state=workerkit_state) as entered:
        yield entered
