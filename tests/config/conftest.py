import pytest

from workerkit.config import Sources, load
from workerkit.errors import ConfigError


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def loaded(tmp_path, monkeypatch):
    """Load a file's content with these variables (less their prefix) and sources."""

    def loaded(content="", env=None, **sources):
        content = content if isinstance(content, bytes) else content.encode()
        (tmp_path / "workerkit.toml").write_bytes(content)
        for name, value in (env or {}).items():
            monkeypatch.setenv(f"WORKERKIT_{name}", value)
        return load(Sources(**sources))

    return loaded


@pytest.fixture
def refusal(loaded):
    def refusal(*args, **kwargs):
        with pytest.raises(ConfigError) as caught:
            loaded(*args, **kwargs)
        assert caught.value.__context__ is None
        return str(caught.value)

    return refusal
