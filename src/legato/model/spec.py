"""A model's sizes and switches, with no trace of the family that it came from."""

from dataclasses import dataclass, field, replace
from enum import Enum
from functools import cached_property
from typing import Self

from legato.errors import InputError

MAX_RANKS = 16
ROPE_PAIRS_MULTIPLE = 8  # that the kernels rotate at a time
_SHARD_MULTIPLE = 32  # of a rank's MLP columns and vocabulary, so that padding never lies between two ranks'


class Activation(Enum):
    """Each with its spellings in a config."""

    SILU = ("silu", "swish")
    GELU_TANH = ("gelu_pytorch_tanh", "gelu_python_tanh", "gelu_new", "gelu_fast", "gelu_accurate")
    # No config spells it. With g = min(gate, 7), it gives g * sigmoid(1.702 * g) * (clamp(up, -7, 7) + 1).
    CLAMPED_SWIGLU = ()


@dataclass(frozen=True)
class Split:
    """Ranks divide the heads, the vocabulary and each MLP's columns; or `by_experts`, take whole experts."""

    ranks: int = 1
    by_experts: bool = False

    def shard(self, count: int, scale_columns: int = 1) -> int:
        """What each rank takes of so many rows or columns. Runs of `scale_columns` stay together."""
        multiple = max(scale_columns, _SHARD_MULTIPLE)
        return count if self.ranks == 1 else -(-count // (self.ranks * multiple)) * multiple


class BlockSpec:
    """Something that adds to the residual stream: x += block(norm(x))."""

    def shard(self, split: Split, scale_columns: int) -> Self:
        """One rank's part. Raises InputError if the block does not divide so."""
        raise NotImplementedError


@dataclass(frozen=True)
class RopeSpec:
    """Dimension i rotates with dimension i + len(inv_freq), by position * inv_freq[i].

    A head's dimensions from 2 * len(inv_freq) on stay as they are: all of them, if there is no frequency.
    """

    inv_freq: tuple[float, ...]
    scale: float = 1.0  # multiplies both cosine and sine

    @cached_property
    def pairs(self) -> int:
        """Those that a table must hold. It leaves out the last ones if they never change."""
        moving = [index + 1 for index, frequency in enumerate(self.inv_freq) if frequency or self.scale != 1]
        rounded = -(-max(moving, default=0) // ROPE_PAIRS_MULTIPLE) * ROPE_PAIRS_MULTIPLE
        return min(rounded, len(self.inv_freq))


@dataclass(frozen=True)
class QueryScaling:
    """After RoPE, a query is multiplied by 1 + beta * ln(1 + position // period)."""

    beta: float
    period: int


@dataclass(frozen=True)
class AttentionSpec(BlockSpec):
    heads: int
    kv_heads: int
    head_dim: int
    scale: float  # multiplies q . k
    rope: RopeSpec
    window: int | None = None  # a key is seen if key > query - window
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm: bool = False  # RMS norm of each query and key head, before RoPE
    qk_norm_whole: bool = False  # that norm spans all query heads, and all key heads
    clip: float | None = None  # bounds queries, keys and values, after the norm and before RoPE
    gated: bool = False  # each query head is followed by its gate, whose sigmoid multiplies its output
    value_norm: bool = False  # RMS norm of each value head, with no weight
    keys_as_values: bool = False  # no value is projected: it starts as the key, before that is normed
    kv_source: int | None = None  # an earlier layer whose KV it reads; it projects and stores none itself
    sinks: bool = False  # each head has one more score, which is learnt, is not scaled and has no value
    query_scaling: QueryScaling | None = None
    causal: bool = True  # otherwise each row of a draft's block also sees the rows after it
    ahead: bool = False  # its queries rotate as those of the next position do, whose KV is not there yet

    @property
    def group(self) -> int:
        """The query heads that share one KV head."""
        return self.heads // self.kv_heads

    @property
    def q_width(self) -> int:
        return self.heads * self.head_dim

    @property
    def kv_width(self) -> int:
        return self.kv_heads * self.head_dim

    @property
    def projected(self) -> dict[str, int]:
        """The width of each part of attention's input, in their order."""
        roles = "" if self.kv_source is not None else "k" if self.keys_as_values else "kv"
        return {"q": self.q_width * (1 + self.gated)} | dict.fromkeys(roles, self.kv_width)

    @property
    def whole_normed_width(self) -> int:
        """The queries and keys that a norm takes together, if any does."""
        return (self.q_width + self.kv_width) * (self.qk_norm and self.qk_norm_whole)

    def shard(self, split: Split, scale_columns: int) -> Self:
        ranks = split.ranks
        if self.heads % ranks:
            raise InputError(f"it has {self.heads} attention heads")
        if self.kv_heads % ranks and ranks % self.kv_heads:
            raise InputError(f"its {self.kv_heads} KV heads can be neither divided nor replicated evenly")
        if self.q_width // ranks % scale_columns:
            raise InputError(f"a rank's heads would cut through {scale_columns} columns that share a scale")
        return replace(self, heads=self.heads // ranks, kv_heads=max(1, self.kv_heads // ranks))


@dataclass(frozen=True)
class DeltaNetSpec(BlockSpec):
    """Gated DeltaNet. Its input has the parts q, k, v, z, b and a. For each value head and position:

    q, k and v pass a causal depthwise convolution, then SiLU
    q and k are divided by sqrt(sum of squares + 1e-6), and q also by sqrt(key_dim)
    S *= exp(-exp(A_log) * softplus(a + dt_bias));  S += outer(k, sigmoid(b) * (v - k @ S))
    output = rms_norm(q @ S) * silu(z)
    """

    key_heads: int  # value head h uses the queries and keys of head h // group
    value_heads: int
    key_dim: int
    value_dim: int
    conv_taps: int  # the last is the position's own
    gates_apart: bool = False  # b and a have a matrix of their own, as quantised releases keep them in bf16

    @property
    def group(self) -> int:
        return self.value_heads // self.key_heads

    @property
    def key_width(self) -> int:
        return self.key_heads * self.key_dim

    @property
    def value_width(self) -> int:
        return self.value_heads * self.value_dim

    @property
    def conv_width(self) -> int:
        return 2 * self.key_width + self.value_width

    @property
    def projected(self) -> dict[str, int]:
        """The width of each part of its input, in their order."""
        widths = (self.key_width, self.value_width, self.value_heads)
        return {
            role: width for roles, width in zip(("qk", "vz", "ba"), widths, strict=True) for role in roles
        }

    def shard(self, split: Split, scale_columns: int) -> Self:
        ranks = split.ranks
        if self.key_heads % ranks:
            raise InputError(f"it has {self.key_heads} DeltaNet key heads")
        if self.value_width // ranks % scale_columns:
            raise InputError(f"a rank's heads would cut through {scale_columns} columns that share a scale")
        return replace(self, key_heads=self.key_heads // ranks, value_heads=self.value_heads // ranks)


@dataclass(frozen=True)
class MlpSpec(BlockSpec):
    """down(activation(gate(x)) * up(x))."""

    width: int
    bias: bool = False
    activation: Activation = Activation.SILU

    def shard(self, split: Split, scale_columns: int) -> Self:
        return replace(self, width=split.shard(self.width, scale_columns))


@dataclass(frozen=True)
class ExpertsSpec(BlockSpec):
    """The `top_k` MLPs with the highest router logits, weighted by the softmax. Ties go to the lowest."""

    count: int
    top_k: int
    width: int  # of each
    renormalize: bool  # the softmax is over the selected experts, not over all
    activation: Activation = Activation.SILU
    holders: int = 1  # the ranks that divide them, in consecutive runs
    bias: bool = False  # of the router and of each expert's projections
    paired: bool = False  # an expert's gate and up are one parameter, in which their rows alternate
    scaled: bool = False  # the router has its own norm and divides by sqrt(hidden); each expert has a factor
    shared: MlpSpec | None = None  # runs beside them for every token
    shared_gate: bool = False  # the router has one more logit, whose sigmoid multiplies that MLP's output

    @property
    def logits(self) -> int:
        return self.count + self.shared_gate

    @property
    def held(self) -> int:
        """By each of those."""
        return -(-self.count // self.holders)

    def shard(self, split: Split, scale_columns: int) -> Self:
        shared = self.shared and self.shared.shard(split, scale_columns)
        if split.by_experts:
            return replace(self, holders=split.ranks, shared=shared)
        return replace(self, width=split.shard(self.width, scale_columns), shared=shared)


@dataclass(frozen=True)
class LayerInputSpec(BlockSpec):
    """out(activation(gate(x)) * p), with no norm of x. p is the layer's own embedding of the token:

    p = (sqrt(width) * table[token] + rms_norm(projection(embedding) / sqrt(hidden))) / sqrt(2)
    """

    width: int
    activation: Activation

    def shard(self, split: Split, scale_columns: int) -> Self:
        return self


@dataclass(frozen=True)
class DraftSpec:
    """A trained draft, which guesses the next tokens from its target's stream. See draft_spec.py."""

    model: "ModelSpec"  # its own layers and switches; with `tied_head`, it has the target's head
    taps: tuple[int, ...]  # tap i is the stream as it enters the target's layer i, or at last the final norm
    drafts: int  # the most in a round
    # With a vocabulary of its own: the target's id of each of its tokens, in ascending order.
    tokens: tuple[int, ...] | None = field(default=None, repr=False, hash=False)
    copies_head: bool = field(default=False, kw_only=True)  # a tied head is then a narrower copy


@dataclass(frozen=True)
class ModelSpec:
    """With a `split`, the layers are one rank's shard. `vocab` and the count of experts stay the model's."""

    hidden: int
    vocab: int
    layers: tuple[tuple[BlockSpec, ...], ...]  # any blocks in any order; mostly attention, then an MLP
    norm_eps: float
    max_positions: int
    tied_head: bool = False
    norm_offset: float = 0.0  # added in float32 to the weight of every RMS norm but DeltaNet's own
    embedding_scale: float = 1.0
    residual_scale: float = 1.0  # multiplies what each block adds
    logit_scale: float = 1.0
    logit_cap: float | None = None  # the logits become cap * tanh(logits / cap)
    branch_norms: bool = False  # each block's output is normed before it is added
    layer_scalars: bool = False  # each layer ends by multiplying the whole stream; only with `branch_norms`
    fused_keys: bool = False  # a checkpoint has q, k and v as one tensor, and an MLP's gate and up too
    fp8_kv: bool = False  # keys and values are cached in e4m3, with a scale of each for every KV head
    split: Split = Split()
    draft: DraftSpec | None = None

    @property
    def vocab_shard(self) -> int:
        """The rows of the embedding and of the head."""
        return self.split.shard(self.vocab)

    @cached_property
    def experts(self) -> ExpertsSpec | None:
        """Those of the first block that has any."""
        return next((b for layer in self.layers for b in layer if isinstance(b, ExpertsSpec)), None)

    def shard(self, split: Split, scale_columns: int = 1) -> Self:
        """What each rank holds. All shards have one shape, so the last ranks' may end in zeros.

        No cut falls within a run of `scale_columns` columns, which share a scale.
        """
        if split.by_experts and not self.experts:
            raise InputError("enable_expert_parallel needs a model with experts, and this one is dense")
        if split.ranks == 1:
            return self
        if self.draft:
            raise InputError("a model that is split among ranks takes no trained draft")
        if obstacle := self._obstacle(split.ranks, scale_columns):
            sizes = ", ".join(map(str, self.dividing_sizes(scale_columns)))
            raise InputError(
                f"tensor_parallel_size={split.ranks} does not divide this model: {obstacle}; "
                f"the sizes that do are {sizes}"
            )
        layers = tuple(tuple(block.shard(split, scale_columns) for block in layer) for layer in self.layers)
        return replace(self, layers=layers, split=split)

    def dividing_sizes(self, scale_columns: int = 1) -> list[int]:
        return [1, *(ranks for ranks in range(2, MAX_RANKS + 1) if not self._obstacle(ranks, scale_columns))]

    def _obstacle(self, ranks: int, scale_columns: int) -> str | None:
        if ranks > MAX_RANKS:
            return f"there may be at most {MAX_RANKS} ranks"
        try:
            for block in dict.fromkeys(block for layer in self.layers for block in layer):
                block.shard(Split(ranks), scale_columns)
        except InputError as error:
            return str(error)
        return None
