"""Finds which experts a timed batch chose, by feeding its tokens again with the clock stopped."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import cast

import torch
from torch import Tensor

from legato.backends.megakernel.backend import KernelBackend
from legato.backends.protocol import Backend, Row, SamplingMetadata, SequenceInput
from legato.backends.torch_backend import TorchBackend
from legato.bench.batch import SteadyRun, Stream
from legato.engine.llm import LLM
from legato.engine.scheduler import Scheduler


def experts_used(llm: LLM, run: SteadyRun) -> float:
    """The distinct experts that the sequences of a timed step chose in a layer, on average."""
    worker, width = llm._engine, llm._backend.max_rows
    routes: list[Tensor] = []
    for first in range(0, len(run.streams), width):
        routes += worker.call(partial(_replay, worker.scheduler, run.streams[first : first + width])).result()
    steps = min(map(len, run.timed))
    timed = [own[span.start : span.start + steps] for own, span in zip(routes, run.timed, strict=True)]
    chosen = torch.cat(timed, dim=-1).sort().values
    return 1 + (chosen.diff() > 0).sum(-1).double().mean().item()


def _replay(scheduler: Scheduler, streams: Sequence[Stream]) -> list[Tensor]:
    """For each stream, the experts behind each token of its reply: [token, expert layer, chosen]."""
    backend, steps = scheduler.backend, []
    sampling = SamplingMetadata(backend.graph.spec.vocab)
    with ExitStack() as loans:
        tables = [loans.enter_context(scheduler.borrow(len(s.prompt) + len(s.reply))) for s in streams]
        for stream, pages in zip(streams, tables, strict=True):
            backend.prefill(Row(0, pages), stream.prompt[:-1])
        for step in range(len(streams[0].reply)):
            seqs = [
                SequenceInput(
                    Row(len(s.prompt) - 1 + step, pages),
                    [s.reply[step - 1] if step else s.prompt[-1]],
                    sampling,
                )
                for s, pages in zip(streams, tables, strict=True)
            ]
            steps.append(_step_routes(backend, seqs))
    return list(torch.stack(steps, dim=1))


def _step_routes(backend: Backend, seqs: Sequence[SequenceInput]) -> Tensor:
    """[row, expert layer, chosen]."""
    if isinstance(backend, KernelBackend):
        return _kernel_routes(backend, seqs)
    return _torch_routes(cast(TorchBackend, backend), seqs)


def _kernel_routes(backend: KernelBackend, seqs: Sequence[SequenceInput]) -> Tensor:
    # The option only decides whether a launch gets a buffer, so nothing need be planned or compiled anew.
    options = backend.options
    backend.options = replace(options, record_routes=True)
    try:
        list(backend.decode_batch(seqs, 1))
    finally:
        backend.options = options
    layers = cast(Tensor, backend.routes)[0].cpu()
    return layers[layers[:, 0, 0] >= 0].transpose(0, 1)


def _torch_routes(backend: TorchBackend, seqs: Sequence[SequenceInput]) -> Tensor:
    heard: list[Tensor] = []  # row by row, and in each the layers
    backend.executor.route_observer = lambda _layer, _position, experts: heard.append(
        experts.to("cpu", copy=True)
    )
    try:
        list(backend.decode_batch(seqs, 1))
    finally:
        backend.executor.route_observer = None
    return torch.cat(heard).unflatten(0, (len(seqs), -1))  # type: ignore[no-untyped-call,no-any-return]
