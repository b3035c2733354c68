"""What takes tens of gigabytes: models of about 8B and up, and a KV pool beyond 32-bit indices."""

import pytest
import torch
from repetition import assert_generations_repeat

from legato.backends.protocol import Row
from legato.plan.abi import PAGE_POSITIONS

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("name", ["Qwen3-30B-A3B", "Qwen3-8B"])
def test_verify_passes(name, assert_verifies, one_width):
    assert_verifies(name, quantization="lossless")  # which loads bf16 too


def test_a_thousand_generations_with_experts_end_in_the_same_logits(open_cuda):
    assert_generations_repeat(open_cuda, "Qwen3-30B-A3B", steps=3)


def test_pages_at_the_far_end_of_a_huge_pool_give_the_same_bits(open_cuda, room):
    layers, page_elements = 2, 2 * PAGE_POSITIONS * 64
    pool_pages = 2**32 // page_elements + 16  # in each layer, since the prefill addresses one at a time
    room(2 * layers * pool_pages * page_elements)
    backend, near = open_cuda("llama", 320, pool_pages)
    assert backend.kv.parts[0][: -len(near)].numel() > 2**32
    far = [pool_pages - 1 - page for page in near]
    tokens, results = list(range(260)), []
    for pages in (near, far):
        backend.kv.data.fill_(torch.nan)
        backend.prefill(Row(0, pages), tokens[:200])
        backend.prefill(Row(200, pages), tokens[200:252])
        logits = backend.logits(Row(252, pages), tokens[252:])
        # An index that wrapped alike in every write and read would still give the right logits.
        results.append(
            (logits, torch.stack([part[list(pages)] for part in backend.kv.parts]).view(torch.int16))
        )
    assert results[0][0].isfinite().all()
    assert all(map(torch.equal, *results))
