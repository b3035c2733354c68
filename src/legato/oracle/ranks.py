"""How a model was split, for a report or a trace to say."""

from dataclasses import dataclass
from typing import Self

from legato.backends.select import BackendChoice


@dataclass(frozen=True)
class Ranks:
    count: int = 1
    expert_parallel: bool = False
    processes: tuple[str, ...] = ()  # the device of each rank, unless all share one process

    @classmethod
    def of(cls, choice: BackendChoice) -> Self:
        return cls(choice.split.ranks, choice.split.by_experts, choice.devices)

    def __str__(self) -> str:
        devices = ", ".join(dict.fromkeys(self.processes))
        where = f"in processes on {devices}" if devices else "in one process"
        return f"{self.count} ranks {where}{', with expert parallelism' * self.expert_parallel}"
