"""Where each tensor lies once it is fused, padded and packed. It depends on the model alone."""

from dataclasses import dataclass

from legato.checkpoint.spec import ExpertsSpec, ModelSpec
from legato.plan.abi import BLOCK_ROWS, FRAGMENT_COLUMNS, TILE_COLUMNS


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def padded(width: int) -> int:
    """The length of an activation in its mailbox: whole fragments, the tail being zeros."""
    return round_up(width, FRAGMENT_COLUMNS)


def expert_pitch(experts: ExpertsSpec) -> int:
    """The values from one chosen expert's activation to the next in their mailbox: whole tiles."""
    return round_up(experts.width, TILE_COLUMNS)


@dataclass(frozen=True)
class Matrix:
    """Checkpoint tensors joined by rows and padded with zeros at the end of both axes."""

    parts: tuple[str, ...]
    interleaved: bool  # the parts' rows alternate, instead of following one another
    rows: int
    columns: int
    index: int  # in `WeightLayout.distinct`
    experts: int = 1  # so many such matrices follow one another; `parts` lists each one's in turn

    @property
    def blocks(self) -> int:
        """Of one expert, like `rows`."""
        return self.rows // BLOCK_ROWS

    @property
    def elements(self) -> int:
        return self.experts * self.rows * self.columns


@dataclass(frozen=True)
class Vector:
    """Gains or biases, joined and padded like the rows of a Matrix."""

    parts: tuple[str, ...]
    interleaved: bool
    length: int
    offset: int  # in bf16 elements


class WeightLayout:
    """Matrices: embedding, head, and layers.N.{qkv, out, gate_up, down}; a tied head is the embedding.
    A layer with experts has router, expert_gate_up and expert_down in place of the last two.

    Vectors: final_norm, layers.N.{mixer_norm, mlp_norm}, and where the model has them,
    layers.N.qk_norm and a matrix's name followed by _bias.
    """

    def __init__(self, spec: ModelSpec) -> None:
        self.matrices: dict[str, Matrix] = {}
        self.distinct: list[Matrix] = []  # each once
        self.vectors: dict[str, Vector] = {}
        self.vector_elements = 0
        self._shapes = spec.tensor_shapes()
        hidden = padded(spec.hidden)
        for index, layer in enumerate(spec.layers):
            at = f"layers.{index}."
            qkv_width = layer.mixer.q_width + 2 * layer.mixer.kv_width
            self._add_vector(at + "mixer_norm", hidden)
            self._add_matrix(at + "qkv", round_up(qkv_width, BLOCK_ROWS), (at + "q", at + "k", at + "v"))
            if layer.mixer.qk_norm:
                gains = (at + "q_norm", at + "k_norm")
                self._add_vector(at + "qk_norm", sum(self._shapes[gain][0] for gain in gains), gains)
            self._add_matrix(at + "out", hidden)
            self._add_vector(at + "mlp_norm", hidden)
            gate_up_rows = 2 * padded(layer.mlp.width)
            if isinstance(layer.mlp, ExpertsSpec):
                experts = [f"{at}experts.{expert}." for expert in range(layer.mlp.held)]
                gate_ups = tuple(expert + role for expert in experts for role in ("gate", "up"))
                downs = tuple(expert + "down" for expert in experts)
                self._add_matrix(at + "router", round_up(layer.mlp.count, BLOCK_ROWS))
                self._add_matrix(at + "expert_gate_up", gate_up_rows, gate_ups, True, len(experts))
                self._add_matrix(at + "expert_down", hidden, downs, False, len(experts))
            else:
                self._add_matrix(at + "gate_up", gate_up_rows, (at + "gate", at + "up"), True)
                self._add_matrix(at + "down", hidden)
        self._add_vector("final_norm", hidden)
        self._add_matrix("embedding", round_up(spec.vocab_share, BLOCK_ROWS))
        if spec.tied_head:
            self.matrices["head"] = self.matrices["embedding"]
        else:
            self._add_matrix("head", round_up(spec.vocab_share, BLOCK_ROWS))

    @property
    def nbytes(self) -> int:
        """In bf16."""
        return 2 * (sum(matrix.elements for matrix in self.distinct) + self.vector_elements)

    def _add_matrix(
        self, name: str, rows: int, parts: tuple[str, ...] = (), interleaved: bool = False, experts: int = 1
    ) -> None:
        parts = parts or (name,)
        columns = padded(self._shapes[parts[0]][1])
        self.matrices[name] = Matrix(parts, interleaved, rows, columns, len(self.distinct), experts)
        self.distinct.append(self.matrices[name])
        if f"{parts[0]}_bias" in self._shapes:
            self._add_vector(f"{name}_bias", rows, tuple(f"{part}_bias" for part in parts), interleaved)

    def _add_vector(
        self, name: str, length: int, parts: tuple[str, ...] = (), interleaved: bool = False
    ) -> None:
        self.vectors[name] = Vector(parts or (name,), interleaved, length, self.vector_elements)
        self.vector_elements += padded(length)
