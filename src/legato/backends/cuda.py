"""The decode kernel on a Hopper GPU."""

from collections.abc import Mapping

import torch
from torch import Tensor

from legato.backends.cuda_prefill import CudaPrefill
from legato.backends.kernel_backend import KernelBackend
from legato.backends.kernel_options import KernelOptions
from legato.backends.kernel_variant import Launcher
from legato.checkpoint.checkpoint import Checkpoint
from legato.errors import DeviceError
from legato.jit.compiler import compile_kernel
from legato.jit.header import DECODE_ENTRY
from legato.jit.launch import Kernel
from legato.plan import abi
from legato.plan.program import Machine, Program


class CudaBackend(KernelBackend):
    name = "cuda"

    def __init__(
        self,
        checkpoint: Checkpoint,
        device: torch.device,
        pool_pages: int,
        max_positions: int,
        options: KernelOptions = KernelOptions(),  # noqa: B008 (it is frozen)
    ) -> None:
        with torch.cuda.device(device):
            super().__init__(checkpoint, device, pool_pages, max_positions, options, CudaPrefill)

    def _machine(self, options: KernelOptions) -> Machine:
        sms = torch.cuda.get_device_properties(self.device).multi_processor_count
        if options.num_sms is not None and options.num_sms > sms:
            raise DeviceError(f"num_sms is {options.num_sms}, but this GPU has {sms} SMs")
        return Machine(sms if options.num_sms is None else options.num_sms)

    def _compile(self, program: Program, header: str, options: KernelOptions) -> Launcher:
        with torch.cuda.device(self.device):
            return _CudaLauncher(program, header, options)


class _CudaLauncher:
    """Launches on a stream of its own, so that other work in the process need not wait for the kernel."""

    def __init__(self, program: Program, header: str, options: KernelOptions) -> None:
        cubin = compile_kernel(DECODE_ENTRY, header, options.kernels)
        self._kernel = Kernel(cubin, "decode", program.shared.total_bytes)
        self._workers = program.machine.workers
        self._stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]

    def start(self, arguments: abi.Arguments, buffers: Mapping[str, Tensor]) -> None:
        self._stream.wait_stream(torch.cuda.current_stream(self._stream.device))
        with torch.cuda.stream(self._stream):
            self._kernel.launch(self._workers, abi.THREADS, arguments, cooperative=True)

    def done(self) -> bool:
        return self._stream.query()

    def wait(self) -> None:
        self._stream.synchronize()
