"""Fills the cache with the GPU builds that later checks need, while the earlier checks run."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from legato.jit.compiler import Cubin, compile_kernel
from legato.jit.header import DECODE_ENTRY, decode_header
from legato.oracle.coverage import Drafts
from legato.plan.formats import Format
from legato.plan.program import Program


def start_compiling(
    programs: Sequence[Program],
    format: Format,
    speculations: Sequence[Drafts],
    kernels: Path | None,
    in_one_launch: bool,
) -> list[Future[Cubin]]:
    """`programs` go from narrow to wide. A compile that fails here fails again, aloud, in its check."""
    builds = [(each, jitter, format) for each in programs if not each.speculative for jitter in (False, True)]
    for shape in speculations:
        fitting = [each for each in programs if each.speculative and each.width >= shape.rows]
        builds += [(each, shape.delayed, format) for each in fitting[:1]]
    if format is Format.LOSSLESS:
        builds.append((programs[0], False, Format.BF16))
    headers = [
        decode_header(program, jitter=jitter, format=own, in_one_launch=in_one_launch)
        for program, jitter, own in builds
    ]
    pool = ThreadPoolExecutor(len(headers))
    futures = [pool.submit(compile_kernel, DECODE_ENTRY, header, kernels) for header in headers]
    pool.shutdown(wait=False)
    return futures
