"""A model's builds of the decode kernel, each made when first needed and linked to the weights."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from legato.backends.kernel_options import KernelOptions
from legato.backends.megakernel.build import DecodeBuild, fitted
from legato.backends.megakernel.executable import Executable, Launcher
from legato.backends.megakernel.head import HeadWeights, head_spec
from legato.backends.prefill import ExecutorBackend
from legato.checkpoint.checkpoint import Checkpoint
from legato.distributed.group import Group, mirrored
from legato.errors import CheckpointError
from legato.model.spec import ModelSpec
from legato.plan import abi
from legato.plan.layout import WeightLayout
from legato.plan.limits import head_width, kernel_refusal, widest, width_refusal
from legato.plan.planner import plan
from legato.plan.program import Machine
from legato.weights.codec import Codec
from legato.weights.codecs import build_codecs
from legato.weights.tiled import TiledWeights

_log = logging.getLogger("legato")


class KernelBuilds(ExecutorBackend):
    """Owns the weights, and an executable for each width, for drafts, and for the head alone."""

    def __init__(
        self, checkpoint: Checkpoint, device: torch.device, options: KernelOptions, group: Group
    ) -> None:
        self.group = group
        self.spec = spec = checkpoint.spec
        self.graph = graph = checkpoint.graph
        if refusal := kernel_refusal(spec):
            raise CheckpointError(refusal)
        self.device = device
        self._codecs = build_codecs(checkpoint)
        self._compiled(spec, options, 1)  # what cannot run should fail before a long load
        self.weights = TiledWeights(checkpoint, WeightLayout(graph), device)
        self._head_weights = HeadWeights(self.weights)
        self._linked = self._places()
        self._configure(options)
        if (
            (reason := self.rows_refusal(self.max_rows + 1))
            and self.max_rows < abi.MAX_ROWS
            and not self.group.rank
        ):
            _log.warning(
                f"a pass takes up to {self.max_rows} rows, and further sequences take turns: {reason}"
            )

    def _machine(self, options: KernelOptions) -> Machine:
        raise NotImplementedError

    def _launcher(self, build: DecodeBuild, options: KernelOptions) -> Launcher:
        raise NotImplementedError

    def _precompile(self, builds: Iterable[DecodeBuild]) -> None:
        """Fill the cache with them all at once, if that is quicker than one by one."""

    def rows_refusal(self, rows: int) -> str | None:
        """Why no pass has so many rows."""
        if rows > abi.MAX_ROWS:
            return f"no build takes more than {abi.MAX_ROWS} rows"
        return width_refusal(self.spec, self.program.machine, kind_of(rows, False)[0], self._launch_ranks)

    @property
    def _launch_ranks(self) -> int:
        return self.group.size if self.group.in_one_launch else 1

    @mirrored
    def configure(self, options: KernelOptions) -> None:
        """Plan and compile anew, keeping the weights and the KV."""
        self._configure(options)

    def _configure(self, options: KernelOptions) -> None:
        self.executable = self._new_executable(options, 1, speculative=False)
        self._executables = {(1, False): self.executable}
        self._head: Executable | None = None
        self.build, self.program, self.options = self.executable.build, self.executable.program, options
        self.max_rows = widest(self.spec, self.program.machine, self._launch_ranks)
        self._head_width = head_width(head_spec(self.spec), self.program.machine)
        self._launch_steps = min(options.max_launch_steps or abi.MAX_TAG, self.program.max_steps)
        self._launches = 0

    @mirrored
    def prepare(self, rows: int, speculative: bool = False) -> None:
        kinds = {kind_of(count, False) for count in range(1, min(rows, self.max_rows) + 1)}
        if speculative:
            kinds |= {
                kind_of(count, True) for count in range(2, min(rows * abi.MAX_DEPTH, self.max_rows) + 1)
            }
        missing = sorted(kinds - self._executables.keys(), reverse=True)  # the slowest to compile first
        if self.group.rank == 0 or not self.group.in_one_launch:
            self._precompile(
                self._build(self.spec, self.program.machine, self.options, *kind) for kind in missing
            )
        for kind in missing:
            self._executable_for(*kind)
        self.executor.warm_up()

    @mirrored
    def update_weights(self, update: Mapping[str, Tensor]) -> None:
        self.weights.update(update)
        if self._places() != self._linked:  # an update that failed may have moved some too
            self.relink()

    def relink(self) -> None:
        self._linked = []
        self.executor.forget_addresses()
        for executable in self._executables.values():
            executable.link(self.weights)
        if self._head:
            self._head.link(self._head_weights)
        self._linked = self._places()

    def _places(self) -> list[tuple[Codec, int]]:
        return [(packed.codec, packed.data.data_ptr()) for packed in self.weights.packed.values()]

    @mirrored
    def _load_head(self, first: int) -> int:
        """Give the head the residuals from that one on, and return how many it takes."""
        if self._head is None:
            spec, options = head_spec(self.spec), replace(self.options, trace=False, keep_activations=False)
            compiled = self._compiled(spec, options, self._head_width)
            self._head = Executable(*compiled, self._head_weights, self.group)
        self._head_weights.load(self._residuals[first : first + self._head.program.width])
        return self._head.program.width

    def _compiled(
        self, spec: ModelSpec, options: KernelOptions, width: int, speculative: bool = False
    ) -> tuple[DecodeBuild, Launcher]:
        group, machine, compiled = self.group, fitted(self._machine(options), self._codecs), None
        if group.rank == 0 or not group.in_one_launch:
            build = self._build(spec, machine, options, width, speculative)
            compiled = build, self._launcher(build, options)
        if group.in_one_launch:
            compiled = group.collect(compiled)[0]
        assert compiled
        return compiled

    def _build(
        self, spec: ModelSpec, machine: Machine, options: KernelOptions, width: int, speculative: bool
    ) -> DecodeBuild:
        program = plan(spec, machine, options.keep_activations, width, speculative)
        switches = options.trace, options.jitter, self.group.in_one_launch
        return DecodeBuild(program, self._codecs, *switches, folder=options.kernels)

    def _new_executable(self, options: KernelOptions, width: int, speculative: bool) -> Executable:
        return Executable(*self._compiled(self.spec, options, width, speculative), self.weights, self.group)

    def _is_built(self, rows: int, speculative: bool) -> bool:
        return rows <= self.max_rows and kind_of(rows, speculative) in self._executables

    def _executable_for(self, rows: int, speculative: bool) -> Executable:
        if (kind := kind_of(rows, speculative)) not in self._executables:
            self._executables[kind] = self._new_executable(self.options, *kind)
        return self._executables[kind]


def kind_of(rows: int, speculative: bool) -> tuple[int, bool]:
    """Of the executable for so many rows."""
    return next(width for width in abi.WIDTHS if width >= rows), speculative
