"""Ranks that torchrun has started. Rank 0 runs the program, and the others serve its models until it ends."""

import gc
import os
import signal
import sys
import threading
import weakref
from functools import cache
from typing import NoReturn

import torch
from torch._C._distributed_c10d import PrefixStore, Store
from torch.distributed.rendezvous import rendezvous

from legato.distributed.process_group import ProcessGroup
from legato.distributed.processes import Openable, serve_rpcs
from legato.errors import InputError

_GPU_NUMBERING = ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER")


class _TorchrunProcesses(ProcessGroup):
    is_lent = False
    numbers_gpus_alike = True  # or else rank 0 cannot tell which cards the others have

    def release(self) -> None:
        self.is_lent = False
        if self.rank:  # rank 0 may need the same GPU, and the program may run on for long
            gc.collect()
            torch.cuda.empty_cache()


def lead_or_follow(size: int, kind: type[Openable]) -> _TorchrunProcesses:
    """It returns only on rank 0. Another raises SystemExit(0) when rank 0 ends, or exits on a failure."""
    processes = _processes_of(size)
    if processes.rank:
        _follow(processes, kind)
    return processes


def borrow_processes(size: int) -> ProcessGroup:
    """For one model, whose group releases it."""
    processes = _processes_of(size)
    processes.check()
    if processes.is_lent:
        gc.collect()  # the last model may be garbage
    if processes.is_lent:
        raise InputError("under torchrun the ranks serve one split model at a time: close the other first")
    processes.is_lent = True
    return processes


def _processes_of(size: int) -> _TorchrunProcesses:
    if (started := int(os.environ["WORLD_SIZE"])) != size:
        raise InputError(f"tensor_parallel_size is {size}, but torchrun has started {started} processes")
    return _connected_processes()


@cache
def _connected_processes() -> _TorchrunProcesses:
    rank, size, store = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), _open_store()

    def of_every_rank(variable: str) -> list[bytes]:
        store.set(f"{variable} {rank}", os.environ.get(variable, "unset"))
        return [store.get(f"{variable} {each}") for each in range(size)]

    processes = _TorchrunProcesses(rank, [*map(int, of_every_rank("GROUP_RANK"))], _open_store)
    processes.numbers_gpus_alike = all(len({*of_every_rank(name)}) == 1 for name in _GPU_NUMBERING)
    processes.connect()
    weakref.finalize(
        processes, processes.shut_down
    )  # at exit, after the finalizers of the models, which are younger
    return processes


def _open_store() -> Store:
    """torchrun's store outlives a restart, and the user's own groups meet there too."""
    store, _, _ = next(rendezvous("env://"))
    return PrefixStore(f"legato {os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)


def _follow(processes: ProcessGroup, kind: type[Openable]) -> NoReturn:
    def end_on_failure(cause: str) -> NoReturn:
        print(f"legato: error: rank {processes.rank} is ending, as {cause}", file=sys.stderr, flush=True)
        os._exit(1)  # the main thread may be in a load or a kernel

    # torchrun passes these to every rank, but rank 0 needs the others to finish its requests.
    if threading.current_thread() is threading.main_thread():
        for ending in (signal.SIGINT, signal.SIGTERM):
            signal.signal(ending, signal.SIG_IGN)
    processes.watch(end_on_failure)
    with torch.inference_mode(False):
        serve_rpcs(processes, kind)
    raise SystemExit(0)
