"""Cuts a prompt into chunks for the executor. Its last token goes through decode, which makes the logits."""

from collections.abc import Iterator, Sequence

import torch

from legato.backends.protocol import Row, SampledToken
from legato.backends.sampling.logprobs import score_tokens
from legato.executor.layer import Chunk
from legato.executor.torch import Executor
from legato.ops.kv_cache import covering_pages

SCORED_LOGITS = 1 << 24  # the most that exist at a time


@torch.no_grad()
def prefill(executor: Executor, row: Row, token_ids: Sequence[int]) -> None:
    for chunk in _chunks(executor, row, token_ids):
        executor.write_state(chunk)


@torch.no_grad()
def prefill_scored(
    executor: Executor,
    row: Row,
    token_ids: Sequence[int],
    next_token_ids: Sequence[int],
    top_n: int,
    vocab_limit: int,
) -> list[SampledToken]:
    """See `Backend.prefill_scored`."""
    if len(next_token_ids) != len(token_ids):
        raise ValueError(f"{len(token_ids)} inputs need as many next tokens, not {len(next_token_ids)}")
    samples: list[SampledToken] = []
    for chunk in _chunks(executor, row, token_ids):
        for hidden in torch.split(
            executor.hidden_states(chunk), max(1, SCORED_LOGITS // executor.graph.spec.vocab)
        ):
            following = next_token_ids[len(samples) : len(samples) + len(hidden)]
            logits = executor.logits(chunk, hidden)[:, :vocab_limit]
            samples += score_tokens(logits, following, top_n, row.position + len(samples))
    return samples


def _chunks(executor: Executor, row: Row, token_ids: Sequence[int]) -> Iterator[Chunk]:
    stop, step = row.position + len(token_ids), executor.chunk_positions
    if stop > executor.max_positions:
        raise ValueError(f"{stop} positions exceed the {executor.max_positions} of the RoPE table")
    pages = covering_pages(row.pages, stop)
    for done in range(0, len(token_ids), step):
        yield executor.stage(token_ids[done : done + step], row.position + done, pages)
