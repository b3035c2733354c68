"""What the executor asks of an op. Each file in executor/layers answers for one."""

from typing import TYPE_CHECKING, Any, ClassVar, Generic, Literal, TypeVar

from torch import Tensor

from legato.errors import CheckpointError
from legato.executor.chunk import Chunk as Chunk
from legato.jit.build import Build
from legato.model.graph import Node, Op

if TYPE_CHECKING:
    from legato.executor.torch import Executor

Ops = Literal["torch", "cuda"]
AnyExecutor = TypeVar("AnyExecutor", bound="Executor")

_LAYERS: dict[tuple[type, Ops], "type[Layer[Any, Any]]"] = {}


class Layer(Generic[Op, AnyExecutor]):
    """One node's op and epilogue. The executor applies any norm before it, and any addition to the residual.

    With `runs=`, a subclass serves every node whose op has that type, under those `ops`.
    Activations are bf16 [tokens, padded width].
    """

    headers: ClassVar[tuple[str, ...]] = ()  # in kernels/prefill, of the kernels that it launches

    def __init_subclass__(cls, runs: type | None = None, ops: Ops = "torch") -> None:
        super().__init_subclass__()
        if runs:
            _LAYERS[runs, ops] = cls

    def __init__(self, node: Node[Op], executor: AnyExecutor) -> None:
        self.node = node
        self.executor = executor

    @staticmethod
    def type_of(node: Node[Any], ops: Ops) -> "type[Layer[Any, Any]]":
        if (key := (type(node.op), ops)) not in _LAYERS:
            raise CheckpointError(f"there is no {ops} layer for {node.name}, a {key[0].__name__}")
        return _LAYERS[key]

    def __call__(self, chunk: Chunk, *inputs: Any) -> Any:
        raise NotImplementedError

    def write_state(self, chunk: Chunk, *inputs: Any) -> None:
        """For a node with state, when nothing needs its output."""
        self(chunk, *inputs)

    def build_for(self, tokens: int) -> Build | None:
        """Its kernel, if that depends on a chunk's length. It is then compiled ahead, beside the others."""
        return None

    def vector(self, role: str) -> Tensor | None:
        weight = self.node.weights.get(role)
        return self.executor.weights.vector(weight.name) if weight else None
