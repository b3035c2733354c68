"""Carries tensors between ranks that have a GPU each."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import Store

from legato.distributed.gloo import FOREVER

# By default torch aborts the process, and the user would not learn which rank died.
_CLEAN_UP_ONLY = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "2"}
_INTERFACE = "NCCL_SOCKET_IFNAME"


class NcclChannel:
    """Its collectives are queued behind the current stream, which then waits for them."""

    def __init__(self, store: Store, rank: int, size: int, device: torch.device, loopback: bool) -> None:
        """It blocks until every rank has called it."""
        self._size, self._device = size, device
        self._is_unsettled = False
        options = dist.ProcessGroupNCCL.Options()
        options._timeout = FOREVER
        interface = {_INTERFACE: os.environ.get(_INTERFACE, "lo")} if loopback else {}
        with _environment(_CLEAN_UP_ONLY | interface), torch.cuda.device(device):  # no option sets these
            self._nccl: Any = dist.ProcessGroupNCCL(store, rank, size, options)
            # NCCL connects on first use, and no abort could end that.
            self.all_gather(trial := torch.zeros(size, device=device))
            self.all_to_all(trial)
            self.settle()

    def all_gather(self, tensor: Tensor) -> Tensor:
        """[rank, ...]."""
        gathered = tensor.new_empty(self._size, *tensor.shape)
        self._queue(self._nccl._allgather_base(gathered.view(-1), tensor.contiguous().view(-1)))
        return gathered

    def all_to_all(self, parts: Tensor) -> Tensor:
        """Row r goes to rank r, and row r of the result comes from it."""
        received = parts.new_empty(parts.shape)
        self._queue(self._nccl.alltoall_base(received, parts.contiguous(), [], []))
        return received

    def settle(self) -> None:
        """Wait for the collectives so far. Aborted ones end too, with nonsense and no error."""
        if self._is_unsettled:
            torch.cuda.current_stream(self._device).synchronize()
            self._is_unsettled = False

    def abort(self) -> None:
        """End the collectives that wait for other ranks, and free NCCL's memory. Any thread may call it."""
        with torch.cuda.device(self._device):
            self._nccl.abort()

    def _queue(self, work: dist.Work) -> None:
        work.wait()  # it holds up the stream, and not the host
        self._is_unsettled = True


@contextmanager
def _environment(variables: dict[str, str]) -> Iterator[None]:
    usual = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(usual)
