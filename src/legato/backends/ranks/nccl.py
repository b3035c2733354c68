"""Carries tensors between ranks that have a GPU each."""

import os
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import Store

from legato.backends.ranks.gloo import FOREVER

_ERROR_HANDLING = "TORCH_NCCL_ASYNC_ERROR_HANDLING"
_CLEAN_UP_ONLY = "2"  # by default torch aborts the process, and the user would not learn which rank died


class NcclChannel:
    """Its collectives are queued behind the current stream, which then waits for them."""

    def __init__(self, store: Store, rank: int, size: int, device: torch.device) -> None:
        """It blocks until every rank has called it."""
        self._size, self._device = size, device
        self._is_unsettled = False
        self._nccl = _open_nccl(store, rank, size)
        with torch.cuda.device(device):  # NCCL connects on first use, and no abort could end that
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


def _open_nccl(store: Store, rank: int, size: int) -> Any:
    options = dist.ProcessGroupNCCL.Options()
    options._timeout = FOREVER
    usual = os.environ.get(_ERROR_HANDLING)
    os.environ[_ERROR_HANDLING] = _CLEAN_UP_ONLY  # the constructor reads it, and no option sets it
    try:
        return dist.ProcessGroupNCCL(store, rank, size, options)
    finally:
        if usual is None:
            os.environ.pop(_ERROR_HANDLING, None)
        else:
            os.environ[_ERROR_HANDLING] = usual
