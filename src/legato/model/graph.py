"""What a graph is made of. A node is an optional RMS norm of the residual, then an op, then an epilogue."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, IntEnum, auto
from functools import cached_property
from typing import Any, Generic, Literal, NamedTuple, TypeVar

from legato.model.spec import Activation, AttentionSpec, ExpertsSpec, ModelSpec, RopeSpec

Op = TypeVar("Op")

DRAFT_PREFIX = "draft."  # of the names of a trained draft's nodes and weights


class Sharding(Enum):
    """How ranks divide a parameter, or a part of a node's output."""

    REPLICATED = auto()
    ROWS = auto()  # in consecutive runs, with zeros past the end
    HEADS = auto()  # the same, but ranks that outnumber the heads replicate them
    COLUMNS = auto()
    FIRST_RANK = auto()  # a bias of a sum over the ranks; the others hold zeros
    EXPERTS = auto()  # a rank holds whole experts


class Parameter(NamedTuple):
    """One tensor of a checkpoint, or one expert's part of it."""

    name: str
    shape: tuple[int, ...]
    key: str  # in transformers' state dict; a {role} in it depends on how the experts are laid out
    sharding: Sharding = Sharding.REPLICATED
    scale: float = 1.0  # of its outputs in a trained model, which dummy weights imitate
    expert: int | None = None
    offset: float = 0.0  # what is added to it where it is used


@dataclass(frozen=True, eq=False)
class Weight:
    """Parameters fused by rows, to be read as one matrix or vector."""

    name: str
    parts: tuple[Parameter, ...]  # of each expert in turn
    interleaved: bool = False  # the parts' rows alternate, instead of following one another
    experts: int = 1


def whole(parameter: Parameter) -> Weight:
    return Weight(parameter.name, (parameter,))


class Epilogue(IntEnum):
    """What becomes of an op's float32 results. Each has a bit of its own, so a sum is a set."""

    STORE = 1  # rounded to bf16
    FLOAT32 = 2  # kept as they are
    GATED = 4  # activation(gate) * up, where gates and ups alternate
    EXPERT_GATED = 8  # the same for each selected expert, times its routing weight
    START = 16  # they start the residual stream
    RESIDUAL = 32  # added to the residual stream
    EXPERT_RESIDUAL = 64  # the same, summed over the selected experts
    LOGITS = 128  # scaled, and sampled from
    INPUT_GATED = 256  # activation(y), times the layer's part of the second input


@dataclass(frozen=True)
class Embed:
    """The op that looks up each token's row of the matrix."""

    scale: float = 1.0  # of rows that it stores; those that start the stream have the model's
    row: int = 0  # with an input, which is a draft's block: that row of it multiplies what is looked up


@dataclass(frozen=True)
class Linear:
    """The op that multiplies by the matrix and adds any bias.

    With experts, its second input is a `TopK`. That of a gated shared expert is the router.
    """

    activation: Activation | None = None  # of a gated epilogue
    experts: ExpertsSpec | None = None
    gathered: int = 0  # so many of its first outputs are read by every rank
    scale: float = 1.0  # of a router's logits
    is_tail: bool = False  # the node that has it as its second input gives these results after its own


@dataclass(frozen=True)
class TopK:
    """The op that selects each token's experts from the router's logits."""

    experts: ExpertsSpec


@dataclass(frozen=True)
class BranchNorm:
    """The op that norms each of one or two `kept` branches, and adds them.

    Any weight `scalar` multiplies the whole stream, once that sum has joined it.
    """


@dataclass(frozen=True)
class LayerInputs:
    """The op that makes p of `LayerInputSpec` for all layers, from their projections and its table."""

    width: int  # of each layer's


@dataclass(frozen=True)
class Join:
    """The op that puts its inputs side by side. Each is as wide as the stream, and may be any layer's."""

    norms: tuple[tuple[str, ...], ...]  # for each input, the roles of the RMS norms that it passes in turn


@dataclass(frozen=True)
class Restart:
    """The op that starts the stream anew, from one of the parts that a `Join` has put together."""

    part: int


@dataclass(frozen=True)
class RowConv:
    """The op that makes row i of a draft's block the sum over t of row i - t, times a factor.

    That is the weight `taps` of each channel, plus a value of row i's second input, which `group` channels
    share. Both have a half for each `side` of a block.
    """

    taps: int
    group: int
    side: int = 0


@dataclass(frozen=True)
class Shortlist:
    """The op that finds the clusters with the highest logits. The head after it drafts only their tokens."""

    top: int


@dataclass(frozen=True)
class StoreKv:
    """The op that norms, rotates and caches keys and values as that attention does, and no more."""

    attention: AttentionSpec
    first: int  # the column of its input at which the keys start; the values follow them


@dataclass(frozen=True)
class KvState:
    """The keys and values that a node keeps for each position."""

    index: int  # of its part of the KV cache
    kv_heads: int
    head_dim: int
    window: int | None  # it reads only so many of the latest positions
    fp8: bool = False  # it holds e4m3 codes, and its nodes have the weight `kv_scales`


class StateField(NamedTuple):
    """An array that each head of a recurrent state keeps."""

    name: str
    dtype: Literal["float32", "int32", "bfloat16"]
    shape: tuple[int, ...]
    # A log has that shape for each position that a sequence can go back over, and for so many more.
    log: int | None = None


@dataclass(frozen=True)
class RecurrentState:
    """What a node keeps for a whole sequence, however long."""

    index: int  # among the recurrent states
    heads: int
    fields: tuple[StateField, ...]
    step_bytes: int  # that a step cannot avoid reading and writing


State = KvState | RecurrentState


class Hook(NamedTuple):
    """Where transformers has the same values as a node's output."""

    module: str
    side: Literal["input", "output"]


@dataclass(frozen=True, eq=False)
class Node(Generic[Op]):
    """A node that writes the residual stream has the whole stream as its output."""

    name: str  # of its output too, such as layers.3.qkv
    layer: int  # the head carries the number of layers
    op: Op  # its type says what is computed: Embed, Linear, TopK, or a mixer's spec
    inputs: tuple[str, ...]
    outputs: tuple[tuple[int, Sharding], ...]  # the width of each part, side by side; of one expert
    epilogue: Epilogue = Epilogue.STORE
    weights: Mapping[str, Weight] = field(default_factory=dict)  # norm, matrix, bias, and any of the op's own
    state: State | None = None
    hooks: tuple[Hook, ...] = ()  # side by side, they give the output
    kept: bool = False  # what it would add to the residual goes to a `BranchNorm` or a `RowConv` instead
    section: int | None = None  # of a draft's node: 0 is the context, and the passes count from 1

    @property
    def label(self) -> str:
        """What reports and traces call it, in any layer."""
        return self.name.rpartition(".")[2].upper()

    @property
    def sum_label(self) -> str:
        """The same for the all-reduce that follows it, with several ranks."""
        return "SUM_" + self.label.rpartition("_")[2]

    @property
    def width(self) -> int:
        return sum(width for width, _ in self.outputs)

    @property
    def writes_state(self) -> bool:
        shares = isinstance(self.op, AttentionSpec) and self.op.kv_source is not None
        return self.state is not None and not shares

    @property
    def is_branch(self) -> bool:
        """Whether its results are for the residual stream, at once or after a norm."""
        return self.epilogue in (Epilogue.START, Epilogue.RESIDUAL, Epilogue.EXPERT_RESIDUAL)

    @property
    def is_summed(self) -> bool:
        """Whether several ranks would each have just a term of its results."""
        return self.is_branch and "matrix" in self.weights

    @property
    def writes_residual(self) -> bool:
        return self.is_branch and not self.kept


Nodes = dict[str, Node[Any]]  # in the order that they run


@dataclass(frozen=True, eq=False)
class Graph:
    """A trained draft adds sections after the model's `nodes`, which may read those and one another.

    Its `context` writes its KV of every position that the model runs. There an `Embed` looks up the token
    after each position. Each of its `passes` ends with a draft's logits. The weights and the states are
    those of all sections.
    """

    spec: ModelSpec
    nodes: Nodes
    context: Nodes = field(default_factory=dict)
    passes: tuple[Nodes, ...] = ()

    @cached_property
    def all_nodes(self) -> Nodes:
        return {name: node for own in (self.nodes, self.context, *self.passes) for name, node in own.items()}

    def spec_of(self, node: Node[Any]) -> ModelSpec:
        """Whose switches it obeys: the model's, or the draft's."""
        return self.spec.draft.model if self.spec.draft and node.section is not None else self.spec

    def all_of(self, op: type[Op]) -> list[Node[Op]]:
        return [node for node in self.all_nodes.values() if isinstance(node.op, op)]

    @property
    def head(self) -> Node[Linear]:
        return next(reversed(self.nodes.values()))

    @property
    def head_name(self) -> str:
        """Of its matrix, which may be the embedding."""
        return self.head.weights["matrix"].name

    def of(self, op: type[Op]) -> list[Node[Op]]:
        return [node for node in self.nodes.values() if isinstance(node.op, op)]

    @cached_property
    def readers(self) -> dict[str, Node[Any]]:
        """The last node that reads each output. The stream after a shared expert has none."""
        return {name: node for node in self.all_nodes.values() for name in node.inputs}

    @cached_property
    def kept_branches(self) -> int:
        """The most that wait at one time: for a norm or a convolution, or as a shared expert does."""
        one_waits = self.all_of(RowConv) or any(node.op.experts.shared for node in self.all_of(TopK))
        return max((len(node.inputs) for node in self.of(BranchNorm)), default=int(bool(one_waits)))

    @cached_property
    def weights(self) -> dict[str, Weight]:
        """Each once: a tied head has the embedding's."""
        return {weight.name: weight for node in self.all_nodes.values() for weight in node.weights.values()}

    @cached_property
    def parameters(self) -> dict[str, Parameter]:
        return {part.name: part for weight in self.weights.values() for part in weight.parts}

    @cached_property
    def kv_scales(self) -> dict[str, Parameter]:
        """The parameters that transformers does not have."""
        weights = (node.weights.get("kv_scales") for node in self.all_nodes.values())
        return {part.name: part for weight in weights if weight for part in weight.parts}

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: parameter.shape for name, parameter in self.parameters.items()}

    @cached_property
    def ropes(self) -> list[RopeSpec]:
        return list(dict.fromkeys(node.op.rope for node in self.all_of(AttentionSpec)))

    @cached_property
    def states(self) -> list[State]:
        """Each once: nodes that share KV have the same."""
        return list(dict.fromkeys(node.state for node in self.all_nodes.values() if node.state))

    @cached_property
    def kv_states(self) -> list[KvState]:
        return [state for state in self.states if isinstance(state, KvState)]

    @cached_property
    def recurrent_states(self) -> list[RecurrentState]:
        return [state for state in self.states if isinstance(state, RecurrentState)]
