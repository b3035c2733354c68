"""Fills the cache with the GPU builds that later checks need, while the earlier checks run."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from legato.jit.compiler import Cubin, compile_kernel
from legato.jit.header import DECODE_ENTRY, decode_header
from legato.plan.program import Program


def start_compiling(programs: Sequence[Program], kernels: Path | None) -> list[Future[Cubin]]:
    """With and without delays. A compile that fails here fails again in its check, which reports it."""
    headers = [decode_header(program, jitter=jitter) for program in programs for jitter in (False, True)]
    pool = ThreadPoolExecutor(len(headers))
    builds = [pool.submit(compile_kernel, DECODE_ENTRY, header, kernels) for header in headers]
    pool.shutdown(wait=False)
    return builds
