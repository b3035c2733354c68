import pytest

from legato.errors import InputError
from legato.jit.sources import read_sources


def test_sources_are_keyed_by_their_include_path(kernels):
    root = kernels({"ptx/a.cuh": "a", "decode/b.cu": "b", "README.md": "prose", "ptx/.#a.cuh": "lock"})
    assert read_sources(root) == {"decode/b.cu": "b", "ptx/a.cuh": "a"}


def test_another_folder_is_refused(tmp_path):
    with pytest.raises(InputError, match="not a copy of"):
        read_sources(tmp_path)


def test_a_source_that_is_not_text_is_named(kernels):
    root = kernels({})
    (root / "ptx/a.cuh").write_bytes(b"\xff\xfe")
    with pytest.raises(InputError, match=r"a\.cuh"):
        read_sources(root)
