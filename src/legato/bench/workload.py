"""What a benchmark is asked to time, and the prompts that it uses."""

import random
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from legato.bench.report import Runs
from legato.errors import checks

PEERS = ("transformers", "graph", "int4", "cublas")
SERVING_CASES = ("sampling", "schema", "prefix", "pause", "cancel", "dialects", "http")

SHORT_PROMPT = 32
LONG_PROMPT = 4096
LONGEST_BATCH_PROMPT = 256
FEWEST_TOKENS = 2  # a time per token needs a first and a last
MAX_BATCH = 64


@dataclass
class Workload:
    """One sequence after the short prompt is always timed, and is the first of `positions`."""

    positions: Sequence[int] = ()
    batches: Sequence[int] = ()
    serving: Collection[str] = ()
    compare: Collection[str] = ()
    new_tokens: int = 128
    repeats: int = 5
    quantizations: Sequence[str] = ()  # by default the model's own, and after lossless, none as well
    speculation: bool = False
    first_token: bool = False
    clients: Sequence[int] = ()  # how many stream through HTTP at once, for each such case
    prompts: Sequence[int] = ()  # further lengths, after which only the first token is timed

    def __post_init__(self) -> None:
        checks.integer("new_tokens", self.new_tokens, FEWEST_TOKENS)
        checks.integer("repeats", self.repeats, 1)
        positions = {checks.integer("a position", position, 1) for position in self.positions}
        self.positions = [SHORT_PROMPT, *sorted(positions - {SHORT_PROMPT})]
        self.batches = sorted({checks.integer("a batch", size, 1, MAX_BATCH) for size in self.batches})
        self.clients = sorted({checks.integer("clients", count, 1, MAX_BATCH) for count in self.clients})
        self.prompts = sorted({checks.integer("a prompt", size, 1) for size in self.prompts} - {SHORT_PROMPT})
        self.quantizations = list(dict.fromkeys(self.quantizations))
        for peer in self.compare:
            if peer not in PEERS:
                raise checks.must_be("the peer to compare with", f"one of {', '.join(PEERS)}", peer)
        for case in self.serving:
            if case not in (*SERVING_CASES, "all"):
                raise checks.must_be("a serving case", f"{', '.join(SERVING_CASES)} or all", case)
        if "all" in self.serving:
            self.serving = SERVING_CASES

    @property
    def runs(self) -> Runs:
        return Runs(self.new_tokens, self.repeats)


class Prompts:
    """Random ids from one generator, so that no prompt begins like an earlier one and finds its KV cached."""

    def __init__(self, token_ids: range, seed: int | None) -> None:
        self._token_ids = token_ids
        self._random = random.Random(seed)

    def fresh(self, length: int) -> list[int]:
        return self._random.choices(self._token_ids, k=length)

    def covering(self, alphabet: int, length: int) -> list[int]:
        """Ids below `alphabet`, each at least once if there is room."""
        each = self._random.sample(range(alphabet), min(alphabet, length))
        return each + self._random.choices(range(alphabet), k=length - len(each))

    def batch(self, sequences: int) -> list[list[int]]:
        """Evenly spread in length, so that each sequence is at its own position."""
        gap = (LONGEST_BATCH_PROMPT - SHORT_PROMPT) / max(sequences - 1, 1)
        return [self.fresh(SHORT_PROMPT + round(index * gap)) for index in range(sequences)]
