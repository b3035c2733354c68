"""What the decode kernel holds on a device for the rows of its passes, known before anything is loaded."""

from functools import lru_cache

from legato.model.spec import ModelSpec
from legato.plan.abi import MAX_ROWS, WIDTHS
from legato.plan.limits import kernel_refusal
from legato.plan.planner import plan_unchecked
from legato.plan.program import Machine

_ROOMY = Machine(1, 1 << 40)  # a row's mail hardly depends on the SMs, and one is quick to plan for
_TABLE_BYTES = 8 + 8  # for each token: its candidate and its adjustment
_DRAFT_TABLE_BYTES = 8 + 4  # and a draft's candidate and logit


@lru_cache(maxsize=8)
def buffer_bytes(spec: ModelSpec) -> int:
    """Of one rank, once it has made every build, with and without drafts: mail, logits and sampling."""
    if kernel_refusal(spec):
        return 0
    program = plan_unchecked(spec, _ROOMY, width=MAX_ROWS, speculative=True)
    mail = 4 * (program.mail_words + 2 * program.ranks * program.inbox_words)  # an inbox has two halves
    tables = (_TABLE_BYTES + _DRAFT_TABLE_BYTES * bool(spec.draft)) * program.ranks * spec.vocab_shard
    return 2 * sum(WIDTHS) * mail // MAX_ROWS + MAX_ROWS * (tables + 4 * spec.vocab_shard)
