"""Fills the cache with the GPU builds that later checks need, while the earlier checks run."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace

from legato.backends.megakernel.build import DecodeBuild
from legato.backends.megakernel.head import head_spec
from legato.jit.compiler import Cubin
from legato.oracle.coverage import Drafts
from legato.plan.limits import head_width
from legato.plan.planner import plan_unchecked
from legato.plan.program import Program
from legato.weights.codecs import BF16
from legato.weights.codecs.lossless import LOSSLESS


def start_compiling(
    loaded: DecodeBuild, programs: Sequence[Program], batches: Sequence[int], speculations: Sequence[Drafts]
) -> list[Future[Cubin]]:
    """`programs` go from narrow to wide. A compile that fails here fails again, aloud, in its check."""
    uses = [(rows, False, jitter) for rows in (1, *batches) for jitter in (False, True)]
    uses += [(shape.rows, True, shape.delayed) for shape in speculations]
    wanted = {}
    for rows, speculative, jitter in uses:
        fitting = (each for each in programs if each.speculative == speculative and each.width >= rows)
        if program := next(fitting, None):
            wanted[program.width, speculative, jitter] = replace(loaded, program=program, jitter=jitter)
    builds = [*wanted.values()]
    spec, machine = head_spec(loaded.program.spec), loaded.program.machine
    builds.append(replace(loaded, program=plan_unchecked(spec, machine, width=head_width(spec, machine))))
    if LOSSLESS in loaded.codecs:
        builds.append(replace(builds[0], codecs=(BF16,)))
    pool = ThreadPoolExecutor(len(builds))
    futures = [pool.submit(build.compile) for build in builds]
    pool.shutdown(wait=False)
    return futures
