"""What torch code asks of a model's weights, however they are stored."""

from typing import Protocol

from torch import Tensor

from legato.weights.storage import Storage


class Weights(Protocol):
    """Names and shapes are those of the WeightLayout: fused, padded with zeros, and in bf16."""

    storage: Storage

    def matrix(self, name: str) -> Tensor:
        """Row-major [experts * rows, columns]."""

    def vector(self, name: str) -> Tensor | None:
        """A gain or bias, or None if the model has none of that name."""

    def embed(self, token_ids: Tensor) -> Tensor:
        """A new [tokens, columns] tensor of the embedding's rows."""
