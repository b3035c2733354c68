"""How a model was split, for a report or a trace to say."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Ranks:
    count: int = 1
    expert_parallel: bool = False
    processes: tuple[str, ...] = ()  # the device of each rank, unless all are in one launch

    def __str__(self) -> str:
        devices = ", ".join(dict.fromkeys(self.processes))
        where = f"in processes on {devices}" if devices else "in one launch"
        return f"{self.count} ranks {where}{', with expert parallelism' * self.expert_parallel}"
