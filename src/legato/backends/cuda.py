"""The decode kernel on a GPU."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch

from legato.backends.kernel_options import KernelOptions
from legato.backends.megakernel.backend import KernelBackend
from legato.backends.megakernel.build import DecodeBuild
from legato.backends.megakernel.executable import Launcher, RankLaunch
from legato.checkpoint.checkpoint import Checkpoint
from legato.distributed.group import Group
from legato.errors import DeviceError
from legato.executor.cuda import CudaExecutor
from legato.executor.pools import PoolSizes
from legato.jit.bindings import device_attribute
from legato.jit.build import precompile
from legato.jit.launch import Kernel, architecture_of, sm_count
from legato.plan import abi
from legato.plan.program import Machine

# A card that drives a display draws nothing during a launch, and may kill one after 2 s.
_DISPLAY_LAUNCH_SECONDS = 0.05
_DISPLAY_DEADLINE_SECONDS = 1.0


class CudaBackend(KernelBackend):
    name = "cuda"

    def __init__(
        self,
        checkpoint: Checkpoint,
        device: torch.device,
        pool_pages: int | PoolSizes,
        max_positions: int,
        options: KernelOptions = KernelOptions(),  # noqa: B008 (it is frozen)
        group: Group | None = None,
    ) -> None:
        with torch.cuda.device(device):
            if device_attribute(torch.cuda.current_device(), "KERNEL_EXEC_TIMEOUT"):
                self.max_launch_seconds = _DISPLAY_LAUNCH_SECONDS
                options = replace(
                    options, deadline_seconds=min(options.deadline_seconds, _DISPLAY_DEADLINE_SECONDS)
                )
            super().__init__(checkpoint, device, pool_pages, max_positions, options, group, CudaExecutor)

    def _machine(self, options: KernelOptions) -> Machine:
        sms = sm_count(self.device)
        sharing = self.group.size if self.group.in_one_launch else 1
        sms = min(self.group.collect(sms)) // sharing  # every rank must plan alike
        if options.num_sms is not None and options.num_sms > sms:
            each = f" for each of {sharing} ranks" * (sharing > 1)
            raise DeviceError(f"num_sms is {options.num_sms}, but this GPU has {sms} SMs{each}")
        return Machine.of(architecture_of(self.device), sms if options.num_sms is None else options.num_sms)

    def _launcher(self, build: DecodeBuild, options: KernelOptions) -> Launcher:
        return _CudaLauncher(build, self.device)

    def _precompile(self, builds: Iterable[DecodeBuild]) -> None:
        precompile(builds)


class _CudaLauncher:
    """Launches on a stream of its own, so that other work in the process need not wait for the kernel."""

    def __init__(self, build: DecodeBuild, device: torch.device) -> None:
        self._kernel = Kernel(build, "decode", device)
        self._workers, self._width = build.program.machine.workers, build.program.width
        # Torch reuses each priority's streams, and the head must not share one with the launch behind it.
        priority = 0 if build.program.spec.layers else -1
        self._stream = torch.cuda.Stream(device, priority)  # type: ignore[no-untyped-call]
        self._device = self._stream.device_index
        self._event = torch.cuda.Event()  # type: ignore[no-untyped-call]

    def start(self, ranks: Sequence[RankLaunch]) -> None:
        launch = abi.launch_parameter([rank.arguments for rank in ranks], self._width)
        self._order(torch.cuda.current_stream(self._device), self._stream)
        blocks = len(ranks) * self._workers
        self._kernel.launch(blocks, abi.THREADS, launch, cooperative=True, stream=self._stream)

    def precede(self) -> None:
        self._order(self._stream, torch.cuda.current_stream(self._device))

    def done(self) -> bool:
        return self._stream.query()

    def wait(self) -> None:
        self._stream.synchronize()

    def _order(self, first: torch.cuda.Stream, then: torch.cuda.Stream) -> None:
        """A wait is for what the event holds as it is queued, so one event serves them all."""
        self._event.record(first)
        self._event.wait(then)
