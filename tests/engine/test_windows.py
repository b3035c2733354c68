"""An engine whose windows have a pool of their own gives the replies of one that keeps every page."""

import json
import random

import pytest
import torch
from speculating import SHAPES, priced_as_real
from tiny_models import TINY, write_config

from legato import LLM, SamplingParams
from legato.engine.cache import sizing

CONFIG = TINY["qwen2"] | {
    "hidden_size": 64,
    "num_attention_heads": 1,
    "intermediate_size": 32,
    "vocab_size": 99,
}
CONFIG |= {"sliding_window": 70}
TEXT = random.Random(0).choices(range(99), k=620)
PROMPTS = [TEXT[:380], TEXT, TEXT[:450] + TEXT[:50]]


def replies(llm, tokens):
    params = SamplingParams(max_tokens=tokens, seed=1, logprobs=0, ignore_eos=True)
    outputs = [llm.generate({"prompt_token_ids": PROMPTS[0]}, params)[0]]
    outputs += llm.generate([{"prompt_token_ids": prompt} for prompt in PROMPTS[1:]], params)
    return [(each.outputs[0].token_ids, each.outputs[0].cumulative_logprob) for each in outputs], outputs


@pytest.mark.parametrize(
    ("device", "tokens", "drafts"),
    [
        ("cpu", 30, False),
        ("cpu", 30, True),
        ("emulator", 6, False),
        pytest.param("cuda", 200, False, marks=pytest.mark.gpu),
        pytest.param("cuda", 200, True, marks=pytest.mark.gpu),
    ],
)
def test_freeing_pages_changes_no_bit(tmp_path, monkeypatch, device, tokens, drafts):
    folder = write_config(CONFIG, tmp_path)
    options = {"device": device, "load_format": "dummy", "max_model_len": 1024, "max_num_seqs": 1}
    keeping = LLM(folder, **options)
    monkeypatch.setattr(sizing, "CHUNK_PAGES", 0)
    speculation = {"model": str(folder), "num_speculative_tokens": 3} if drafts else None
    with priced_as_real():
        freeing = LLM(folder, speculative_config=speculation, **options)
    assert (keeping.stats().window_pages, freeing.stats().window_pages) == (0, 8)

    actual, outputs = replies(freeing, tokens)
    assert actual == replies(keeping, tokens)[0]
    assert outputs[1].num_cached_tokens >= 320
    stats = freeing.stats()
    assert stats.accepted_tokens_total >= 0.5 * stats.drafted_tokens_total >= drafts
    if device == "cpu" and not drafts:
        assert torch.equal(freeing.logits(TEXT[:530]), keeping.logits(TEXT[:530]))


@pytest.mark.gpu
@pytest.mark.slow
def test_a_context_of_131072_runs_in_the_memory_that_its_bytes_predict(tmp_path, room):
    """A fifth of gemma-4-26B-A4B's layers, with few experts."""
    room(4 * 10**9)
    config = json.loads((SHAPES / "gemma-4-26B-A4B/config.json").read_text())
    text = config["text_config"]
    text |= {"num_hidden_layers": 6, "layer_types": text["layer_types"][:6], "num_experts": 8}
    needed = 131_072 * 4096 + 50 * 64 * 5 * 8192
    options = {"load_format": "dummy", "max_model_len": 131_072, "kv_cache_memory_bytes": needed}
    llm = LLM(write_config(config, tmp_path), device="cuda", **options)
    assert (llm.stats().kv_pages, llm.stats().window_pages) == (2048, 50)
    prompt = {"prompt_token_ids": random.Random(0).choices(range(1000), k=131_000)}
    params = SamplingParams(max_tokens=72, seed=1, logprobs=0, ignore_eos=True)
    cold, warm = (llm.generate(prompt, params)[0] for _ in range(2))
    assert (len(cold.outputs[0].token_ids), warm.num_cached_tokens) == (72, 130_944)
    assert warm.outputs[0].logprobs == cold.outputs[0].logprobs
