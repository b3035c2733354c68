"""Plain bf16, whose tiles are its fragments."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from legato.plan.layout import Matrix
from legato.weights.codec import Codec
from legato.weights.packed import Packed

if TYPE_CHECKING:
    from legato.checkpoint.checkpoint import Checkpoint


class Bf16Codec(Codec):
    def takes(self, checkpoint: "Checkpoint", matrix: Matrix) -> bool:
        return True

    def read(self, packed: Packed, keep: bool = True) -> tuple[Tensor]:
        """A view."""
        return (packed.data.view(torch.bfloat16).view(packed.shape),)

    def write(self, packed: Packed, *planes: Tensor) -> None:
        """The plane itself becomes the tiles."""
        packed.codec, packed.data, packed.counts = self, planes[0].flatten().view(torch.uint8), {}


BF16 = Bf16Codec("bf16", "Bf16Codec", bits=16, header_bytes=0)
