"""What GPU this machine has, and whether torch and the kernel can use it."""

import functools
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

import torch

from legato.errors import DeviceError
from legato.jit import bindings
from legato.jit.self_check import self_check
from legato.plan.cards import ARCHITECTURES, HOPPER, Card, named_card


@dataclass(frozen=True)
class GpuReport:
    """A field is None where the machine lacks the thing, or where nothing stands in the way."""

    card: str | None = None
    capability: tuple[int, int] | None = None
    sms: int | None = None
    memory_bytes: int | None = None
    driver: str | None = None  # the newest CUDA version that it supports
    nvrtc: str | None = None
    torch_refusal: str | None = None  # why torch cannot use the GPU
    kernel_refusal: str | None = None  # why the kernel cannot run on it

    def as_card(self) -> Card:
        """What the kernels are built for: this card, or the one that LEGATO_AS_CARD has it stand in for."""
        if self.capability not in ARCHITECTURES:
            known, own = ", ".join(map(_dotted, ARCHITECTURES)), _dotted(self.capability or ())
            raise DeviceError(f"the kernel needs a compute capability of {known}, and {self.card} has {own}")
        real, named = Card(str(self.card), ARCHITECTURES[self.capability], self.sms or 0), named_card()
        return named.played_by(real) if named else real


@functools.cache
def card_of(device: torch.device) -> Card:
    return _card_from_torch(torch.cuda.current_device() if device.index is None else device.index).as_card()


def probe_gpu(index: int | None = None) -> GpuReport:
    """Report on GPU `index`, or on torch's current one. It creates no CUDA context.

    The first time on a card other than Hopper, it waits for the self-check.
    It raises only InputError, for a LEGATO_AS_CARD that this GPU cannot stand in for.
    """
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns of the very things that the report explains
        if index is None:
            index = torch.cuda.current_device() if torch.cuda.is_initialized() else 0  # type: ignore[no-untyped-call]
        try:
            report = _card_from_torch(index)
        except DeviceError as error:
            report = replace(_card_from_driver(index), torch_refusal=str(error))
    return replace(
        report,
        driver=_version(bindings.driver_version),
        nvrtc=_version(bindings.nvrtc_version),
        kernel_refusal=report.torch_refusal or _kernel_refusal(report, index),
    )


def _card_from_torch(index: int) -> GpuReport:
    if not torch.cuda.is_available():
        raise DeviceError(_why_torch_sees_no_gpu())
    if not 0 <= index < (count := torch.cuda.device_count()):
        raise DeviceError(f"there is no GPU {index}: torch sees {count}")
    try:
        card = torch.cuda.get_device_properties(index)
    except Exception as error:  # torch's start-up fails with several unrelated types
        first_line = str(error).strip().partition("\n")[0]
        raise DeviceError(f"torch cannot start CUDA: {first_line}") from error
    return GpuReport(card.name, (card.major, card.minor), card.multi_processor_count, card.total_memory)


def _card_from_driver(index: int) -> GpuReport:
    """The driver may know a card that torch cannot use."""
    with suppress(RuntimeError, OverflowError):
        cuda = bindings.driver()
        bindings.call(cuda.cuInit, 0)
        device = bindings.call(cuda.cuDeviceGet, index)
        name = bindings.call(cuda.cuDeviceGetName, 256, device).partition(b"\0")[0].decode()
        major, minor, sms = (
            bindings.device_attribute(index, attribute)
            for attribute in ("COMPUTE_CAPABILITY_MAJOR", "COMPUTE_CAPABILITY_MINOR", "MULTIPROCESSOR_COUNT")
        )
        return GpuReport(name, (major, minor), sms, bindings.call(cuda.cuDeviceTotalMem, device))
    return GpuReport()


def _why_torch_sees_no_gpu() -> str:
    built_for = torch.version.cuda
    if built_for is None:
        return f"torch {torch.__version__} is built without CUDA"
    try:
        supported = bindings.driver_version()
    except DeviceError as error:
        return str(error)
    # A driver runs any CUDA of its own major version.
    if supported[0] < int(built_for.partition(".")[0]):
        return _too_old(supported, f"this torch, which is built for CUDA {built_for}")
    return "the NVIDIA driver shows no GPU; check nvidia-smi and CUDA_VISIBLE_DEVICES"


def _kernel_refusal(report: GpuReport, index: int) -> str | None:
    if torch.version.cuda is None:
        return f"the kernel needs an NVIDIA GPU, not {report.card}"
    try:
        card = report.as_card()
        oldest = card.architecture.oldest_nvrtc
        supported, compiler = bindings.driver_version(), bindings.nvrtc_version()
        if compiler < oldest:
            return f"the kernel needs NVRTC {_dotted(oldest)} or later, not {_dotted(compiler)}"
        if supported[0] < compiler[0]:
            return _too_old(supported, f"kernels from NVRTC {_dotted(compiler)}")
        if not bindings.device_attribute(index, "COOPERATIVE_LAUNCH"):
            return f"{report.card} allows no cooperative launch here"
    except RuntimeError as error:
        return str(error)
    if card.architecture == HOPPER:
        return None
    return self_check(f"cuda:{index}", card.name, f"{card} {supported} {compiler} {torch.__version__}")


def _too_old(supported: tuple[int, int], user: str) -> str:
    return f"the NVIDIA driver supports CUDA {_dotted(supported)}, too old for {user}: update the driver"


def _version(read: Callable[[], tuple[int, int]]) -> str | None:
    try:
        return _dotted(read())
    except DeviceError:
        return None


def _dotted(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))
