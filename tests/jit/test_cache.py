import threading
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest

from legato.jit.cache import cache_folder, cached_file


def test_an_entry_is_built_once(cache):
    build = Mock(return_value=b"code")
    first, second = (cached_file(["source"], ".so", build) for _ in range(2))
    assert first == second
    assert (first.read_bytes(), first.suffix, build.call_count) == (b"code", ".so", 1)
    assert first.is_relative_to(cache)


def test_key_parts_do_not_run_together():
    cached_file(["ab", "c"], ".so", lambda: b"one")
    assert cached_file(["a", "bc"], ".so", lambda: b"two").read_bytes() == b"two"


@pytest.mark.parametrize("damaged", [b"", b"co", b"c0de", b"code and more"])
def test_a_damaged_entry_heals(damaged):
    build = Mock(return_value=b"code")
    cached_file(["source"], ".so", build).write_bytes(damaged)
    assert [cached_file(["source"], ".so", build).read_bytes() for _ in range(2)] == [b"code"] * 2
    assert build.call_count == 2


def test_concurrent_writers_each_get_a_whole_entry():
    writers = 8
    all_missed = threading.Barrier(writers)

    def write(writer):
        def build():
            all_missed.wait(timeout=30)
            return bytes([writer % 2]) * 100_000

        return cached_file(["source"], ".so", build)

    with ThreadPoolExecutor(writers) as pool:
        paths = list(pool.map(write, range(writers)))
    assert [path.read_bytes() for path in paths] == [bytes([w % 2]) * 100_000 for w in range(writers)]
    assert set(paths[0].parent.iterdir()) == set(paths)


def test_a_failed_build_leaves_nothing(cache):
    with pytest.raises(ZeroDivisionError):
        cached_file(["source"], ".so", Mock(side_effect=ZeroDivisionError))
    assert not cache.exists()


def test_an_unwritable_cache_is_a_warning(cache, caplog):
    cache.write_text("a file stands where the folder should be")
    assert cached_file(["source"], ".so", lambda: b"code").read_bytes() == b"code"
    assert "LEGATO_CACHE_DIR" in caplog.text


def test_the_default_folder_follows_xdg(monkeypatch, tmp_path):
    monkeypatch.delenv("LEGATO_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cache_folder() == tmp_path / "legato"
