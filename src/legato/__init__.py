"""Legato: LLM inference whose whole decode loop is one persistent GPU kernel."""

from typing import TYPE_CHECKING

from legato.engine.outputs import CompletionOutput, RequestOutput, TextPiece
from legato.engine.params import SamplingParams
from legato.errors import CheckpointError, DeviceError, InputError, KernelError, LegatoError

if TYPE_CHECKING:
    from legato.engine.llm import LLM
else:

    def __getattr__(name: str) -> type:
        # LLM brings torch, which takes seconds to import. The planner and --help do without it.
        if name == "LLM":
            from legato.engine.llm import LLM

            return LLM
        raise AttributeError(f"module 'legato' has no attribute {name!r}")


__version__ = "0.1.0"
__all__ = [
    "LLM",
    "CheckpointError",
    "CompletionOutput",
    "DeviceError",
    "InputError",
    "KernelError",
    "LegatoError",
    "RequestOutput",
    "SamplingParams",
    "TextPiece",
]
