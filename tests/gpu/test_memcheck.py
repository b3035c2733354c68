"""compute-sanitizer finds no bad access in a tiny model's prefill and decode."""

import pytest

pytestmark = pytest.mark.gpu


def test_memcheck_is_clean(memcheck):
    if memcheck is None:
        pytest.skip("needs compute-sanitizer")
    process, log = memcheck
    status = process.wait(timeout=150)
    output = log.read_text()
    print(f"\n{output[-4000:]}")
    assert status == 0
    assert "the cuda backend made 3 tokens" in output
    assert "ERROR SUMMARY: 0 errors" in output
