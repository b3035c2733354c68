"""What a model computes, with no trace of the family that it came from."""

from dataclasses import dataclass
from typing import Literal

SHARE_MULTIPLE = 32  # of a rank's MLP columns and vocabulary, so that padding never lies between two ranks'


@dataclass(frozen=True)
class RopeSpec:
    """Dimension i turns with dimension i + len(inv_freq), by position * inv_freq[i]."""

    inv_freq: tuple[float, ...]
    scale: float = 1.0  # multiplies both cosine and sine


@dataclass(frozen=True)
class AttentionSpec:
    heads: int
    kv_heads: int
    head_dim: int
    scale: float  # multiplies q . k
    rope: RopeSpec
    window: int | None = None  # a key is seen if key > query - window
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm: bool = False  # RMS norm of each query and key head, before RoPE
    qk_norm_whole: bool = False  # that norm spans all query heads, and all key heads, with a gain for each
    clip: float | None = None  # bounds queries, keys and values, after the norm and before RoPE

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


@dataclass(frozen=True)
class MlpSpec:
    """down(activation(gate(x)) * up(x))."""

    width: int
    bias: bool = False
    activation: Literal["silu"] = "silu"


@dataclass(frozen=True)
class ExpertsSpec:
    """The `chosen` MLPs with the highest router logits, weighted by the softmax. Ties go to the lowest."""

    count: int
    chosen: int
    width: int  # of each
    renormalize: bool  # the softmax is over the chosen experts, not over all
    activation: Literal["silu"] = "silu"
    holders: int = 1  # the ranks that they are dealt to, in consecutive runs

    @property
    def held(self) -> int:
        """By each of those."""
        return -(-self.count // self.holders)


@dataclass(frozen=True)
class LayerSpec:
    """x += mixer(norm(x)), then x += mlp(norm(x))."""

    mixer: AttentionSpec
    mlp: MlpSpec | ExpertsSpec

    def tensor_shapes(self, hidden: int) -> dict[str, tuple[int, ...]]:
        mixer, mlp = self.mixer, self.mlp
        shapes: dict[str, tuple[int, ...]] = {
            "mixer_norm": (hidden,),
            "q": (mixer.q_width, hidden),
            "k": (mixer.kv_width, hidden),
            "v": (mixer.kv_width, hidden),
            "out": (hidden, mixer.q_width),
            "mlp_norm": (hidden,),
        }
        biased = ["q", "k", "v"] * mixer.qkv_bias + ["out"] * mixer.out_bias
        mlp_shapes = {"gate": (mlp.width, hidden), "up": (mlp.width, hidden), "down": (hidden, mlp.width)}
        if isinstance(mlp, ExpertsSpec):
            shapes["router"] = (mlp.count, hidden)
            shapes |= {f"experts.{e}.{name}": s for e in range(mlp.held) for name, s in mlp_shapes.items()}
        else:
            shapes |= mlp_shapes
            biased += [*mlp_shapes] * mlp.bias
        shapes |= {f"{name}_bias": shapes[name][:1] for name in biased}
        if mixer.qk_norm and mixer.qk_norm_whole:
            shapes |= {"q_norm": (mixer.q_width,), "k_norm": (mixer.kv_width,)}
        elif mixer.qk_norm:
            shapes |= {"q_norm": (mixer.head_dim,), "k_norm": (mixer.head_dim,)}
        return shapes


@dataclass(frozen=True)
class Split:
    """Ranks divide the heads, the vocabulary and each MLP's columns; or `by_experts`, take whole experts."""

    ranks: int = 1
    by_experts: bool = False

    def share(self, count: int, multiple: int = SHARE_MULTIPLE) -> int:
        """What each rank takes of so many rows or columns."""
        return count if self.ranks == 1 else -(-count // (self.ranks * multiple)) * multiple


@dataclass(frozen=True)
class ModelSpec:
    """With a `split`, the layers are one rank's share. `vocab` and the count of experts stay the model's."""

    hidden: int
    vocab: int
    layers: tuple[LayerSpec, ...]
    norm_eps: float
    max_positions: int
    tied_head: bool = False
    embedding_scale: float = 1.0
    residual_scale: float = 1.0  # multiplies what each mixer and MLP adds
    logit_scale: float = 1.0
    split: Split = Split()

    @property
    def vocab_share(self) -> int:
        """The rows of the embedding and of the head."""
        return self.split.share(self.vocab)

    @property
    def experts(self) -> ExpertsSpec | None:
        """Those of the first layer that has any."""
        return next((layer.mlp for layer in self.layers if isinstance(layer.mlp, ExpertsSpec)), None)

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        """Every tensor of the model, under the names that the rest of Legato uses."""
        shapes: dict[str, tuple[int, ...]] = {"embedding": (self.vocab_share, self.hidden)}
        for index, layer in enumerate(self.layers):
            shapes |= {f"layers.{index}.{name}": s for name, s in layer.tensor_shapes(self.hidden).items()}
        shapes["final_norm"] = (self.hidden,)
        if not self.tied_head:
            shapes["head"] = (self.vocab_share, self.hidden)
        return shapes
