"""Loads a model and traces the step at one position."""

import random
from collections.abc import Mapping
from contextlib import closing
from typing import Any

from legato.backends.choice import BackendChoice
from legato.backends.kernel_options import KernelOptions
from legato.backends.loader import open_backend
from legato.backends.protocol import Row
from legato.backends.resolve import resolve_model
from legato.checkpoint.checkpoint import Checkpoint
from legato.config import ModelConfig
from legato.engine.cache.pages import pages_for
from legato.engine.memory import explain_out_of_memory, fit_context
from legato.engine.spec_decode.config import read_config
from legato.engine.spec_decode.loading import open_drafts
from legato.errors import InputError, checks
from legato.oracle.trace.launches import Rounds
from legato.oracle.trace.record import STEPS, record
from legato.oracle.trace.timeline import Trace
from legato.plan.abi import MAX_ROWS


def trace_model(
    model: str,
    position: int,
    *,
    batch: int = 1,
    speculative_config: Mapping[str, Any] | None = None,
    **options: Any,
) -> Trace:
    """In each row, a prompt of its own random tokens and a run of decode steps lead up to `position`."""
    context = checks.integer("position", position, 1) + 1
    batch = checks.integer("batch", batch, 1, MAX_ROWS)
    config = ModelConfig.read(model, options)
    choice, checkpoint, _ = resolve_model(config)
    if speculative_config is not None:
        checkpoint = _with_draft(speculative_config, config, choice, checkpoint)
    spec = checkpoint.spec
    if context > spec.max_positions:
        raise InputError(f"position is {position:,}, and the model's last is {spec.max_positions - 1:,}")
    fit_context(choice, checkpoint, context)

    steps, drafts = min(STEPS[choice.name], context), spec.draft.drafts if spec.draft else 0
    room = context + (Rounds.overrun(steps, drafts) if drafts else 0)
    pages = pages_for(room)
    if (width := batch * (1 + drafts)) > MAX_ROWS:
        raise InputError(
            f"a batch of {batch} with {drafts} drafts each has {width} rows, of {MAX_ROWS} at most"
        )
    rows = [Row(context - steps, range(i * pages, (i + 1) * pages), slot=i) for i in range(batch)]
    name = f"{model}, random weights" if checkpoint.dummy else model
    name += f", {checkpoint.quantization}" * (checkpoint.quantization != "none")
    name += ", FP8 KV" * spec.fp8_kv
    with explain_out_of_memory("tracing"):
        kernel = KernelOptions.of(config, trace=True)  # the emulator then needs no other build
        backend = open_backend(choice, checkpoint, batch * pages, room, kernel)
        with closing(backend.group):
            if width > (most := backend.max_rows):
                each = f", of {1 + drafts} rows each" * bool(drafts)
                raise InputError(f"batch is {batch}{each}, and a pass takes {most} rows here")
            backend.resize_slots(batch)
            for seed, row in enumerate(rows):
                if prompt := random.Random(seed).choices(range(spec.vocab), k=row.position):
                    backend.prefill(row.after(-row.position), prompt)
            return record(backend, rows, steps=steps, model=name)


def _with_draft(
    settings: Mapping[str, Any], config: ModelConfig, choice: BackendChoice, checkpoint: Checkpoint
) -> Checkpoint:
    if not (speculation := read_config(settings)):
        return checkpoint
    if choice.name == "torch":
        raise InputError("the torch backend checks drafts one at a time, so it has no round to trace")
    both, _ = open_drafts(speculation, config, choice, checkpoint, None)
    if not both.spec.draft:
        raise InputError(f"only a trained draft's round can be traced, and not one of {speculation.source}")
    return both
