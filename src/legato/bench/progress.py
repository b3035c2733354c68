"""Says what a benchmark is doing, in plain lines: a spinner's thread would slow the one being timed."""

import sys
import time

_START = time.perf_counter()


def progress(doing: str) -> None:
    print(f"[{time.perf_counter() - _START:6.1f} s] {doing}", file=sys.stderr, flush=True)
