"""What ranks send one another: MessagePack, read as the type that the receiver expects, and never as code."""

import importlib
import inspect
from array import array
from collections.abc import Callable
from functools import cache
from itertools import chain, repeat
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import torch
from msgspec import Raw
from torch import Tensor

from legato.distributed.group import MIRRORED, Rpc
from legato.errors import LegatoError

_PIECE_BYTES = 1 << 30  # a string of bytes must stay below 4 GiB, and an embedding may not
_MIRRORING_PACKAGES = ("legato.backends.", "legato.oracle.")  # a peer can have nothing else imported
_DTYPES = {str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}


class SentRpc(NamedTuple):
    """An RPC as it arrives. The annotations of the function that it names give its arguments' types."""

    module: str
    function: str
    args: list[Raw]
    kwargs: dict[str, Raw]

    def read(self) -> Rpc:
        call, kinds = _mirrored(self.module, self.function)
        in_order = chain(kinds.values(), repeat([*kinds.values()][-1]) if kinds else ())  # for *args
        kwargs = {name: decode(raw, kinds[name]) for name, raw in self.kwargs.items()}
        return Rpc(call, (*map(decode, self.args, in_order),), kwargs)


def encode(message: object) -> bytes:
    if isinstance(message, Rpc):
        message = message.call.__module__, message.call.__qualname__, message.args, message.kwargs
    return msgspec.msgpack.encode(message, enc_hook=_to_plain)


def decode(data: Raw | memoryview, kind: Any) -> Any:
    try:
        return _decoder(kind).decode(data)
    except msgspec.DecodeError as error:
        raise LegatoError(f"a peer sent what no rank of this version of Legato sends: {error}") from None


@cache
def _decoder(kind: Any) -> msgspec.msgpack.Decoder[Any]:
    return msgspec.msgpack.Decoder(kind, dec_hook=_from_plain)


@cache
def _mirrored(module: str, function: str) -> tuple[Callable[..., object], dict[str, Any]]:
    """The function, and the types of its parameters after the backend."""
    if module.startswith(_MIRRORING_PACKAGES):  # a follower has imported only its backend
        importlib.import_module(module)
    if (call := MIRRORED.get((module, function))) is None:
        raise LegatoError(f"a peer called {module}.{function}, which ranks do not run for one another")
    _, *parameters = inspect.signature(call).parameters.values()
    return call, {parameter.name: parameter.annotation for parameter in parameters}


def _to_plain(value: object) -> object:
    match value:
        case Tensor():
            flat = value.detach().cpu().contiguous().as_strided([value.numel()], [1])
            data = flat.view(torch.uint8).numpy().data
            pieces = [data[start : start + _PIECE_BYTES] for start in range(0, len(data), _PIECE_BYTES)]
            return str(value.dtype), [*value.shape], pieces
        case range() | array():
            return [*value]
        case Path() | torch.device():
            return str(value)
    raise TypeError(f"a {type(value).__name__} cannot be sent to another rank")


def _from_plain(kind: Any, plain: Any) -> Any:
    if kind is Tensor:
        dtype, shape, pieces = plain
        if not pieces:
            return torch.empty(0, dtype=_DTYPES[dtype]).view(shape)
        return torch.frombuffer(bytearray().join(pieces), dtype=_DTYPES[dtype]).view(shape)
    if kind in (Path, torch.device):
        return kind(plain)
    raise TypeError(f"a {kind} cannot come from another rank")
