"""Loads a model and traces the step at one position."""

import random
from contextlib import closing

from legato.backends.kernel_options import KernelOptions
from legato.backends.loader import check_quantization, choose_quantization, open_backend
from legato.backends.placement import place_ranks
from legato.backends.protocol import Row
from legato.checkpoint.checkpoint import open_checkpoint
from legato.engine import checks
from legato.engine.cache.pages import pages_for
from legato.engine.memory import explain_out_of_memory, fit_context
from legato.errors import InputError
from legato.oracle.trace.record import STEPS, record
from legato.oracle.trace.timeline import Trace
from legato.plan.abi import MAX_ROWS


def trace_model(
    model: str,
    position: int,
    *,
    batch: int = 1,
    device: str = "auto",
    load_format: str = "auto",
    quantization: str | None = None,
    num_sms: int | None = None,
    tensor_parallel_size: int = 1,
    enable_expert_parallel: bool = False,
) -> Trace:
    """In each row, a prompt of its own random tokens and a run of decode steps lead up to `position`."""
    context = checks.integer("position", position, 1) + 1
    batch = checks.integer("batch", batch, 1, MAX_ROWS)
    sms = None if num_sms is None else checks.integer("num_sms", num_sms, 1)
    options = KernelOptions(sms, trace=True)  # the emulator then needs no other build
    check_quantization(quantization)
    choice = place_ranks(device, checks.split(tensor_parallel_size, enable_expert_parallel))
    checkpoint = open_checkpoint(model, load_format)
    spec = checkpoint.spec
    if context > spec.max_positions:
        raise InputError(f"position is {position:,}, and the model's last is {spec.max_positions - 1:,}")
    choice = choice.for_model(checkpoint, quantization)
    checkpoint = choose_quantization(choice, checkpoint, quantization)
    fit_context(choice, checkpoint, context)

    pages, steps = pages_for(context), min(STEPS[choice.name], context)
    rows = [Row(context - steps, range(index * pages, (index + 1) * pages)) for index in range(batch)]
    name = f"{model}, random weights" if checkpoint.dummy else model
    name += f", {checkpoint.quantization}" * (checkpoint.quantization != "none")
    with explain_out_of_memory("tracing"):
        backend = open_backend(choice, checkpoint, batch * pages, context, options)
        with closing(backend.group):
            if batch > (most := backend.max_rows):
                raise InputError(f"batch is {batch}, and shared memory holds {most} on so few SMs")
            for seed, row in enumerate(rows):
                if prompt := random.Random(seed).choices(range(spec.vocab), k=row.position):
                    backend.prefill(Row(0, row.pages), prompt)
            return record(backend, rows, steps=steps, model=name)
