"""The engine on a model with recurrent state: snapshots, their budget, and tokens that are taken back."""

import random
from contextlib import closing

import pytest
import torch
from tiny_models import NEWER, TINY, write_config
from toy_text import TEMPLATE, write_model

from legato import LLM, SamplingParams
from legato.checkpoint.checkpoint import open_checkpoint
from legato.engine.cache.sizing import PoolCosts
from legato.engine.cache.snapshots import snapshot_positions
from legato.engine.spec_decode.length_policy import DraftLengthPolicy
from legato.engine.spec_decode.ngram_policy import NgramPolicy
from legato.model.cost import position_bytes
from legato.plan.recurrent import slot_bytes

CONFIG = (TINY | NEWER)["qwen3.5"] | {"hidden_size": 64, "intermediate_size": 32, "head_dim": 64}
CONFIG |= {"linear_num_value_heads": 2, "linear_key_head_dim": 32, "linear_value_head_dim": 32}
# As Qwen3.5's, it opens the reasoning of the reply, and leaves that of earlier turns out.
THINKER = TEMPLATE.replace("}}:{% endif %}", "}}: <think>{% endif %}")
TEXT = random.Random(0).choices(range(9, 400), k=400)
CONTEXT = 448


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_config(CONFIG, write_model(tmp_path_factory.mktemp("hybrid"), template=THINKER))


def load(folder, **options):
    llm = LLM(folder, device="cpu", load_format="dummy", max_model_len=CONTEXT, **options)
    llm._engine.scheduler.replies.add = lambda *_: None  # or hits would depend on how long it is idle
    return closing(llm)


@pytest.fixture(scope="module")
def cold(folder):
    with load(folder, enable_prefix_caching=False) as llm:
        yield llm


def params(**changes):
    return SamplingParams(**{"max_tokens": 3, "seed": 1, "logprobs": 1, "ignore_eos": True} | changes)


def generate(llm, *prompts, **changes):
    return llm.generate([{"prompt_token_ids": ids} for ids in prompts], params(**changes), use_tqdm=False)


def bits(results):
    return [(each.token_ids, [*map(dict, each.logprobs)]) for result in results for each in result.outputs]


def hit(llm, cold, prompt):
    """How much of it was cached. Its reply is that of a cold engine."""
    results = generate(llm, prompt)
    assert bits(results) == bits(generate(cold, prompt))
    return results[0].num_cached_tokens


def test_a_prompt_goes_on_from_its_end_and_from_where_an_earlier_one_parted(folder, cold):
    with load(folder) as llm:
        assert [hit(llm, cold, TEXT[:length]) for length in (230, 230, 300)] == [0, 192, 192]
        assert [hit(llm, cold, [*TEXT[:140], end, *TEXT[:90]]) for end in (1, 2)] == [0, 128]
        assert (llm.stats().kv_pages_used, llm.stats().recurrent_slots_used) == (0, 0)


def test_a_chat_goes_on_from_before_its_generation_prompt(folder, cold):
    def ask(engine, length, *later):
        messages = [{"role": "user", "content": "x" * length}, *later]
        return engine.chat(messages, params(), chat_template_kwargs={"speaker": "assistant"})

    with load(folder) as llm:
        # A page ends within the <think>, which the next turn lacks.
        length = 130 - len(ask(cold, 0)[0].prompt_token_ids)
        ask(llm, length)
        later = {"role": "assistant", "content": "Hello"}, {"role": "user", "content": "the cat"}
        second = ask(llm, length, *later)
        assert second[0].num_cached_tokens == 64
        assert bits(second) == bits(ask(cold, length, *later))


def test_a_long_prompt_has_snapshots_at_intervals_but_only_a_few():
    assert {2048, 4096, 4992} <= snapshot_positions(5000, 4999, parting=0)
    assert 4 < len(snapshot_positions(262_000, 261_999, parting=640)) < 12


def test_snapshots_count_in_the_budget_and_give_way(folder, cold):
    graph = open_checkpoint(folder, "dummy").graph
    budget = CONTEXT * position_bytes(graph) + 6 * slot_bytes(graph)
    with load(folder, kv_cache_memory_bytes=budget) as llm:
        backend = llm._backend
        assert backend.executor.recurrent.data.nbytes + sum(p.nbytes for p in backend.kv.parts) <= budget
        assert llm.stats().recurrent_slots == 3
        first, second, third = (TEXT[start : start + 90] for start in range(3))
        hits = [hit(llm, cold, prompt) for prompt in (first, second, first, third, first, second)]
        assert hits == [0, 0, 64, 0, 64, 0]
        assert bits(generate(llm, first, second, n=3)) == bits(generate(cold, first, second, n=3))


def test_slots_take_half_of_what_a_context_leaves_and_what_pages_cannot_use():
    costs = PoolCosts(page_bytes=1, slot_bytes=10)
    assert costs.within(1100, 100) == (600, None, 50)
    assert costs.within(1100, 10, sequences=30) == (300, None, 80)
    assert costs.within(1100, 10, sequences=2) == (20, None, 8)
    assert (costs.least(100).slots, costs.longest_context(110)) == (1, 100)


def test_tokens_that_a_launch_made_past_a_thinking_budget_are_taken_back(folder, cold):
    def think(llm):
        replies = [params(max_tokens=30, thinking_token_budget=budget) for budget in (3, 20, None)]
        return bits(llm.chat([[{"role": "user", "content": "Hello"}]] * 3, replies, use_tqdm=False))

    with load(folder) as llm:
        decode = llm._backend.decode_batch
        # As a kernel may, it has run all its steps before the host reads the first.
        llm._backend.decode_batch = lambda seqs, steps, *_: (each for each in [*decode(seqs, steps)])
        early, late, free = replies = think(llm)
    assert replies == think(cold)
    for (token_ids, _), budget in zip((early, late), (3, 20), strict=True):
        assert token_ids[:budget] == free[0][:budget]
        assert token_ids[budget] != free[0][budget]


@pytest.mark.parametrize("draft", ["ngram", "itself", "another"])
def test_drafts_change_no_bit(folder, cold, tmp_path, monkeypatch, draft):
    for policy in (DraftLengthPolicy, NgramPolicy):
        monkeypatch.setattr(policy, "choose", lambda _, seqs, positions, max_drafts: max_drafts)
        monkeypatch.setattr(policy, "observe", lambda *_: None)
    monkeypatch.setattr(DraftLengthPolicy, "repays", lambda *_: True)
    another = write_config(CONFIG | {"hidden_size": 32}, tmp_path)
    model = {"ngram": "ngram", "itself": folder, "another": another}[draft]
    prompts, changes = (
        (TEXT[:90], TEXT[5:10]),
        {"max_tokens": 20, "logit_bias": dict.fromkeys((20, 21, 22), 100)},
    )
    with load(folder, speculative_config={"model": model, "num_speculative_tokens": 3}) as llm:
        for _ in range(2):  # the draft model's state comes from the snapshot too
            assert bits(generate(llm, *prompts, **changes)) == bits(generate(cold, *prompts, **changes))
        stats = llm.stats()
    assert 0 < stats.accepted_tokens_total <= stats.drafted_tokens_total
    assert (stats.accepted_tokens_total == stats.drafted_tokens_total) == (draft == "itself")


def test_a_reply_that_is_paused_beyond_a_page_end_gets_its_state_back(folder):
    """Logprobs are rounded too often to show a state's last bits at once."""
    with load(folder) as llm:
        scheduler, store, states = llm._engine.scheduler, llm._backend.executor.recurrent, []

        def decode(steps, seconds, _, usual=scheduler._decode_next_batch):
            if (seq := scheduler.running[0]).computed == 66:
                slot = seq.allocation.row(0).slot
                states.append(store.heads(llm._backend.graph.recurrent_states[0], slot)["matrix"].clone())
                if len(states) == 1:
                    scheduler._preempt_last()
            usual(1, seconds, lambda: False)

        scheduler._decode_next_batch = decode
        generate(llm, TEXT[:50], max_tokens=19)
    assert torch.equal(*states)


def test_new_weights_leave_no_snapshot(folder):
    update = {"model.layers.0.linear_attn.A_log": torch.tensor([2.0, -3.0])}
    with load(folder) as llm, load(folder, enable_prefix_caching=False) as fresh:
        before = bits(generate(llm, TEXT[:90]))
        for each in (llm, fresh):
            each.update_weights(update)
        assert hit(llm, fresh, TEXT[:90]) == 0
        assert bits(generate(llm, TEXT[:90])) != before
