"""Adds a step up by op."""

from dataclasses import dataclass

import numpy as np

from legato.oracle.trace.timeline import Trace


@dataclass(frozen=True)
class OpTime:
    """Microseconds, summed over the op's stages."""

    label: str
    stages: int
    workers: float  # the mean number that have work in a stage
    wall: float
    read: float | None  # what its bytes take at the ceiling
    split: list[float]  # into the STATES: the mean over the workers that have work


def breakdown(trace: Trace) -> list[OpTime]:
    """The ops that ran, in order. Their `wall` adds up to the step, and their `read` to the ceiling."""
    step_bytes, rows = sum(trace.op_bytes.values()), []
    for label in dict.fromkeys(stage.label for stage in trace.stages):
        stages = [stage for stage in trace.stages if stage.label == label]
        splits = [np.mean([span.split for span in stage.spans], axis=0) for stage in stages]
        rows.append(
            OpTime(
                label,
                stages=len(stages),
                workers=sum(len(stage.spans) for stage in stages) / len(stages),
                wall=sum(stage.end - stage.start for stage in stages),
                read=trace.ceiling and trace.ceiling * trace.op_bytes.get(label, 0) / step_bytes,
                split=np.sum(splits, axis=0).tolist(),
            )
        )
    return rows
