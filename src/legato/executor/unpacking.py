"""The scratch memory in which prefill holds packed matrices as bf16, one or two at a time."""

from itertools import pairwise

from torch import Tensor

from legato.model.graph import Epilogue, Linear
from legato.plan.abi import BLOCK_ROWS, FRAGMENT_COLUMNS
from legato.weights.tiled import TiledWeights


class Unpacker:
    """Each GEMM unpacks the `following` matrix meanwhile, to that one's place in `ahead`."""

    def __init__(self, weights: TiledWeights) -> None:
        graph = weights.layout.graph
        dense = (
            node for node in graph.of(Linear) if not node.op.experts and node.epilogue is not Epilogue.LOGITS
        )
        matrices = {
            name: weights.layout.matrices[name] for name in (node.weights["matrix"].name for node in dense)
        }
        # Beside experts, unpacking ahead is not worth the memory.
        self.following = {} if len(weights.codecs) == 1 or graph.spec.experts else dict(pairwise(matrices))
        self.slab_elements = max(matrix.elements for matrix in matrices.values())
        pairs = (
            matrices[first].elements + matrices[second].elements for first, second in self.following.items()
        )
        self.scratch = weights.vectors.new_empty(max(pairs, default=self.slab_elements))
        # The two ends of the scratch take turns. The very first matrix is unpacked to its start.
        self.ahead: dict[str, Tensor] = {}
        for turn, name in enumerate(self.following.values()):
            elements = matrices[name].elements
            place = self.scratch[:elements] if turn % 2 else self.scratch[-elements:]
            self.ahead[name] = place.view(matrices[name].blocks, -1, BLOCK_ROWS, FRAGMENT_COLUMNS)
