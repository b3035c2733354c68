"""The kinds of trained draft. `DraftSpec` has what they share, and model/drafts.py makes their nodes."""

from dataclasses import dataclass, field

from legato.model.graph import RowConv
from legato.model.spec import DraftSpec


@dataclass(frozen=True)
class MtpSpec(DraftSpec):
    """A chain. Position i pairs the target's last tap with token i + 1, and guesses token i + 2:

    stream = fc([norm_e(embedding), norm_h(final_norm(tap))])

    The next pass has the draft's own stream and final norm in place of the target's.
    """


@dataclass(frozen=True)
class Eagle3Spec(DraftSpec):
    """A chain too, whose stream starts as fc(taps), and goes on from pass to pass.

    Its first attention reads [input_norm(embedding), hidden_norm(stream)].
    """

    norm_before_residual: bool = False  # the stream goes on from that normed value
    norm_output: bool = False  # the next pass starts from the stream after the final norm
    tap_norms: bool = False  # each tap has a norm before fc
    own_embedding: bool = False


@dataclass(frozen=True)
class BlockDraftSpec(DraftSpec):
    """One pass over the anchor and mask tokens gives all drafts, as in DFlash.

    Every layer's keys and values of the context come from hidden_norm(fc(taps)).
    """

    mask_token: int = 0
    from_anchor: bool = False  # row j guesses the token after its position; otherwise that at it, from row 1
    markov_rank: int = 0  # left to right, a row's logits gain markov_w2 @ markov_w1[the token before]
    own_embedding: bool = False

    @property
    def has_markov_head(self) -> bool:
        """Whether a short pass for each draft adds a term that follows the token before."""
        return self.markov_rank > 0


@dataclass(frozen=True, kw_only=True)
class DFlash2Spec(BlockDraftSpec):
    """A `RowConv` stands before and after each block of a layer.

    Left to right, only a row's `top_k` tokens may be drafted, and the logit of each gains
    sum(predecessor[the token before] * projection(row) * successor[token]).
    """

    conv: RowConv
    selector_rank: int
    top_k: int

    @property
    def has_markov_head(self) -> bool:
        return True


@dataclass(frozen=True)
class AssistantSpec(DraftSpec):
    """Gemma 4's: a chain of its own width and with no context, as its layers read the target's KV.

    stream = pre_projection([the target's scaled embedding, final_norm(tap)])

    The next pass has post_projection(norm(stream)) in place of that last part. All have the same position.
    """

    clusters: int = 0  # of equally many tokens; if there are any, it drafts only from the `top_clusters`
    top_clusters: int = 0
    cluster_tokens: tuple[int, ...] = field(default=(), repr=False, hash=False)  # of each in turn
