import pytest


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """An empty cache for each test."""
    monkeypatch.setenv("LEGATO_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def kernels(tmp_path):
    """Writes sources into a kernels folder of the test's own, and returns the folder."""
    root = tmp_path / "kernels"
    for folder in ("decode", "ptx"):
        (root / folder).mkdir(parents=True)

    def write(sources):
        for name, text in sources.items():
            (root / name).write_text(text)
        return root

    return write
