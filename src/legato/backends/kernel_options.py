"""The choices behind one build of the decode kernel."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Self

from legato.config import ModelConfig


@dataclass(frozen=True)
class KernelOptions:
    num_sms: int | None = None  # None: every SM of the card, or the emulator's default
    schedule_seed: int = 0  # seeds the emulator's scheduler, and injected delays
    kernels: Path | None = None  # a changed copy of the kernels folder
    trace: bool = False
    jitter: bool = False  # inject delays
    keep_activations: bool = False  # each layer has its own mailboxes, to read after a step
    record_routes: bool = False  # keep each step's chosen experts
    deadline_seconds: float = 5.0  # roughly how long any one wait in the kernel may last
    max_launch_steps: int | None = None  # None: as many as the tags allow
    check_effects: bool = False  # the emulator holds each task to the effects that its op declares

    @classmethod
    def of(cls, config: ModelConfig, **others: Any) -> Self:
        """A field that is named as one of the engine's options takes its value."""
        shared = config.options().keys() & {each.name for each in fields(cls)}
        return cls(**{name: getattr(config, name) for name in shared}, **others)
