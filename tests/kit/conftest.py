import pytest

from workerkit import App


@pytest.fixture
def new_app(tmp_path):
    """Makes apps that name no broker at all."""

    def new(toml="", **arguments):
        config = tmp_path / "workerkit.toml"
        config.write_text(toml, encoding="utf-8")
        return App(config, **arguments)

    return new


@pytest.fixture
def app(new_app):
    return new_app()
