"""A trained draft's tensors, which may lie in files of its own or among its target's."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from legato.checkpoint.dummy import DummyWeights
from legato.checkpoint.quantized import QuantizedWeights, Scheme, chosen_at_load, quantizing
from legato.checkpoint.stored import StoredWeights
from legato.model.build import build_graph
from legato.model.draft_spec import MtpSpec
from legato.model.drafts import HEAD_COPY
from legato.model.graph import DRAFT_PREFIX
from legato.model.spec import ModelSpec

HeadSlices = Callable[[torch.device, range | None], Iterator[Tensor]]  # None is all the rows


@dataclass(frozen=True)
class DraftWeights:
    """It answers for the graph's parameters whose names start with DRAFT_PREFIX."""

    spec: ModelSpec  # the target's, with the draft
    stored: StoredWeights | DummyWeights
    quantized: QuantizedWeights | None = None  # in place of those of `stored`

    def with_scheme(self, scheme: Scheme, head: HeadSlices | None) -> Self:
        """Given the target's `head`, a draft that shares that gets a copy in the scheme too."""
        spec = self.spec
        if head and spec.draft and spec.draft.model.tied_head:
            spec = replace(spec, draft=replace(spec.draft, copies_head=True))
        names = (name for name in chosen_at_load(spec, scheme) if name.startswith(DRAFT_PREFIX))

        def read(name: str, device: torch.device, rows: range | None) -> Iterator[Tensor]:
            runs = head(device, rows) if head and name == HEAD_COPY else self.slices(name, device, rows)
            return (run.bfloat16() for run in runs)

        own = quantizing(read, dict.fromkeys(names, scheme))
        return replace(self, spec=spec, quantized=own.over(self.quantized))

    def slices(self, name: str, device: torch.device, rows: range | None) -> Iterator[Tensor]:
        if self.quantized and name in self.quantized.schemes:
            return (run.dequantize() for run in self.quantized.slices(name, device, rows))
        runs = self.stored.slices(name, device, rows)
        if isinstance(self.stored, DummyWeights) or isinstance(self.spec.draft, MtpSpec):
            return runs
        # Its norms store their gains, and it runs with those of the target, which may add 1.
        offset = build_graph(self.spec).parameters[name].offset
        return (run.float() - offset for run in runs) if offset else runs
