"""The memory that a trained draft's passes use."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from legato.backends.protocol import Trained
from legato.model.draft_spec import AssistantSpec
from legato.model.spec import DraftSpec
from legato.plan import abi

# For each sequence as a step begins: its position at the launch's start, and the tokens that it has gained.
Round = list[tuple[int, int]]


class DraftBuffers:
    """A draft's logits lie in the row of the model's next pass that has that draft as its input."""

    def __init__(self, draft: DraftSpec, device: torch.device) -> None:
        self._logits = torch.zeros(abi.MAX_ROWS, draft.model.vocab, dtype=torch.float32, device=device)
        self._kept_logits: Tensor | None = None  # [step][row][token]
        self._tables: dict[str, Tensor] = {}
        if draft.tokens:
            self._tables["draft_tokens"] = torch.tensor(draft.tokens, dtype=torch.int32, device=device)
        if isinstance(draft, AssistantSpec) and draft.clusters:
            places = torch.tensor(draft.cluster_tokens, device=device).argsort()
            self._tables["draft_clusters"] = (places // (len(places) // draft.clusters)).int()

    def load(self, arguments: abi.Arguments) -> dict[str, Tensor]:
        """A launch's buffers."""
        buffers = {"draft_logits": self._logits}
        if self._kept_logits is not None:
            buffers["draft_logits"] = self._kept_logits
            arguments.draft_logits_stride = self._kept_logits.stride(0)
        return buffers | self._tables

    @contextmanager
    def observed(self, trained: Trained | None, rows: int, steps: int) -> Iterator[list[Round]]:
        """Around a launch, which lists the steps that it runs. Any observer then hears of their drafts."""
        rounds: list[Round] = []
        if not (trained and trained.observer):
            yield rounds
            return
        self._kept_logits = kept = self._logits.new_zeros(steps, rows, self._logits.shape[1])
        try:
            yield rounds
        finally:
            self._kept_logits = None
            for logits, seqs in zip(kept, rounds[1:], strict=False):
                by_sequence = logits.unflatten(0, (len(seqs), -1))
                for index, (position, gained) in enumerate(seqs):
                    if len(own := by_sequence[index, 1 : steps - gained]):
                        trained.observer(index, position + gained, own)
