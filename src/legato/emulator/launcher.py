"""Runs a compiled kernel in slices, on the thread of whoever waits for it.

So a launch needs no thread of its own, a Ctrl-C arrives between two slices, and even the moment at which
the kernel sees the stop flag follows from the seed.
"""

import ctypes
import threading
import weakref
from collections.abc import Mapping, Sequence
from functools import cached_property

from torch import Tensor

from legato.emulator.build import build_library
from legato.emulator.effects import EffectsCheck
from legato.emulator.footprint import Footprint, Touch
from legato.emulator.report import explain
from legato.errors import DeviceError, KernelError
from legato.jit.build import Build
from legato.plan import abi
from legato.plan.program import Program

# The other buffers are matrices.
_POINTERS = {name: kind for name, kind, _ in (*abi.ARGUMENTS, *abi.DRAFT_ARGUMENTS) if kind.endswith("*")}
_WRITABLE = frozenset(name for name, kind in _POINTERS.items() if not kind.startswith("const "))
_GUARD_ELEMENTS = 1024
_RUNTIME_LOCK = threading.Lock()  # the runtime keeps the running machine in a global

RankLaunch = tuple[abi.Arguments, Mapping[str, Tensor]]


class _Buffer(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("data", ctypes.c_void_p),
        ("bytes", ctypes.c_uint64),
        ("rank", ctypes.c_uint32),
        ("writable", ctypes.c_bool),
        ("is_inbox", ctypes.c_bool),
    )


class _Launch(ctypes.Structure):
    _fields_ = (
        ("arguments", ctypes.c_void_p),
        ("buffers", ctypes.POINTER(_Buffer)),
        ("seed", ctypes.c_uint64),
        ("buffer_count", ctypes.c_uint32),
        ("ranks", ctypes.c_uint32),
        ("blocks", ctypes.c_uint32),
        ("threads", ctypes.c_uint32),
        ("shared_bytes", ctypes.c_uint32),
        ("tick_cycles", ctypes.c_uint32),
        ("deadlock_ticks", ctypes.c_uint32),
        ("records_touches", ctypes.c_bool),
    )


class _Touch(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int) for name in ("block", "step", "record", "buffer")),
        ("writes", ctypes.c_bool),
        ("start", ctypes.c_uint64),
        ("stop", ctypes.c_uint64),
    )


class EmulatorLauncher:
    check_effects = False
    footprint: Footprint | None = None  # of the last launch that checked them

    def __init__(self, program: Program, build: Build, run_watchdog: bool) -> None:
        self._program = program
        self._run_watchdog = run_watchdog
        self._path = build_library(build)
        try:
            self._library = library = ctypes.CDLL(str(self._path))
        except OSError as error:
            raise KernelError(f"cannot load the emulated kernel: {error}") from error
        library.emu_create.restype = ctypes.c_void_p
        library.emu_advance.restype = ctypes.c_char_p
        library.emu_touches.restype = ctypes.c_uint64
        self._run: _Run | None = None
        self._report = ""

    @cached_property
    def _effects(self) -> EffectsCheck:
        return EffectsCheck(self._program)

    def poison(self, tensor: Tensor) -> None:
        """Mark a contiguous tensor as unwritten."""
        self._library.emu_poison(ctypes.c_void_p(tensor.data_ptr()), ctypes.c_uint64(tensor.nbytes))

    def start(self, ranks: Sequence[RankLaunch]) -> None:
        arguments, _ = ranks[0]
        launch = _Launch(
            seed=arguments.jitter_seed,
            ranks=len(ranks),
            blocks=len(ranks) * self._program.machine.workers,
            threads=abi.THREADS,
            shared_bytes=self._program.shared.total_bytes,
            tick_cycles=abi.TICK_CYCLES,
            deadlock_ticks=arguments.patience + 1 if self._run_watchdog else 0,
            records_touches=self.check_effects,
        )
        self._report = ""
        self._run = _Run(self._library, launch, ranks, self._program.width)

    def precede(self) -> None:
        while not self.done():
            pass

    def done(self) -> bool:
        if self._run and (report := self._run.advance()) is not None:
            if self.check_effects and not report:
                self.footprint = self._run.footprint()
                report = next(self._effects.faults(self.footprint), "")
            self._run, self._report = None, report
        return self._run is None

    def wait(self) -> None:
        self.precede()
        report, self._report = self._report, ""
        if report:
            raise KernelError(explain(report, self._program, self._path))


class _Run:
    """One machine in the runtime, and everything that it points to."""

    def __init__(
        self, library: ctypes.CDLL, launch: _Launch, ranks: Sequence[RankLaunch], width: int
    ) -> None:
        self._library = library
        self._buffers = [(dict(buffers), _separate(buffers)) for _, buffers in ranks]
        self._given = abi.Arguments.from_buffer_copy(ranks[0][0])
        self._arguments = abi.launch_parameter([arguments for arguments, _ in ranks], width)
        launch.arguments = ctypes.addressof(self._arguments)
        table = []
        for rank, (buffers, stand_ins) in enumerate(self._buffers):
            table.append(_Buffer(b"arguments", launch.arguments, ctypes.sizeof(self._arguments), rank))
            for name, buffer in (buffers | stand_ins).items():
                if name in _POINTERS:
                    setattr(self._arguments[rank], name, buffer.data_ptr())
                uses = name in _WRITABLE, name == "inbox"
                table.append(_Buffer(name.encode(), buffer.data_ptr(), buffer.nbytes, rank, *uses))
        self._table = table, (_Buffer * len(table))(*table)
        launch.buffers, launch.buffer_count = self._table[1], len(table)
        with _RUNTIME_LOCK:
            self._machine = ctypes.c_void_p(library.emu_create(ctypes.byref(launch)))
        if not self._machine:
            raise DeviceError(f"there is not enough memory to emulate {launch.blocks} SMs")
        weakref.finalize(self, library.emu_destroy, self._machine).atexit = False

    def advance(self) -> str | None:
        """Run a slice. Once the launch has ended, returns its report, which is empty if all is well."""
        with _RUNTIME_LOCK:
            report: bytes | None = self._library.emu_advance(self._machine)
        if report is None:
            return None
        for buffers, stand_ins in self._buffers:
            for name in stand_ins.keys() & _WRITABLE:
                buffers[name].copy_(stand_ins[name])
        return report.decode()

    def footprint(self) -> Footprint:
        raw = (_Touch * self._library.emu_touches(self._machine, None))()
        self._library.emu_touches(self._machine, raw)
        buffers, touches = self._table[0], []
        for t in raw:
            name, owner = buffers[t.buffer].name.decode(), buffers[t.buffer].rank
            touches.append(Touch(t.block, t.step, t.record, name, owner, t.writes, t.start, t.stop))
        return Footprint(touches, self._given, self._buffers[0][0])


def _separate(buffers: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Padded copies of the buffers that share an allocation, where an overrun would land in a neighbour."""
    allocations = [buffer.untyped_storage().data_ptr() for buffer in buffers.values()]
    stand_ins = {}
    for (name, buffer), allocation in zip(buffers.items(), allocations, strict=True):
        if allocations.count(allocation) > 1:
            padded = buffer.new_empty(buffer.numel() + 2 * _GUARD_ELEMENTS)
            stand_ins[name] = padded[_GUARD_ELEMENTS:-_GUARD_ELEMENTS].view_as(buffer).copy_(buffer)
    return stand_ins
