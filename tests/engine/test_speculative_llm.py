"""`speculative_config` and `quantization` through LLM, on tiny models."""

import pytest
import torch
from fp8_models import KINDS
from speculating import SHAPES, priced_as_real
from tiny_models import TINY, write_config
from toy_text import ScriptedBackend, write_model

from legato import LLM, CheckpointError, DeviceError, InputError, SamplingParams
from legato.backends.choice import BackendChoice
from legato.backends.protocol import Lookup
from legato.backends.quantization import choose_quantization
from legato.checkpoint.checkpoint import open_checkpoint
from legato.engine import memory
from legato.engine.spec_decode.config import read_config
from legato.model.cost import position_bytes
from legato.plan.abi import PAGE_POSITIONS

NGRAM = {"method": "ngram"}
PROMPT = {"prompt_token_ids": [7, 8, 9, 10] * 3}
FEW_TOKENS = {7: 100, 8: 98, 9: 96}  # so that a random model repeats itself
GREEDY = {"temperature": 0, "frequency_penalty": 0.2, "logprobs": 2}
SAMPLED = {"seed": 1, "n": 2, "top_p": 0.95, "presence_penalty": 1}


def speculating(folder, config, **options):
    with priced_as_real():
        return LLM(folder, speculative_config=config, **{"device": "cpu", "max_model_len": 128, **options})


@pytest.mark.parametrize(
    ("device", "method", "tokens", "samplings"),
    [
        ("cpu", "ngram", 30, [GREEDY, SAMPLED]),
        ("cpu", "draft_model", 30, [GREEDY, SAMPLED]),
        pytest.param("emulator", "ngram", 30, [GREEDY], marks=pytest.mark.slow),
        # A tiny model may finish its first launch, of 256 tokens, before the host has judged any.
        pytest.param("cuda", "ngram", 400, [GREEDY, SAMPLED], marks=pytest.mark.gpu),
        pytest.param("cuda", "draft_model", 100, [GREEDY, SAMPLED], marks=pytest.mark.gpu),
    ],
)
def test_replies_and_logprobs_are_those_of_plain_decoding(tiny_model, device, method, tokens, samplings):
    # Under the bias, an unrelated model guesses right often but not always.
    draft = {"model": tiny_model("mistral")} if method == "draft_model" else {}
    options = {"device": device, "max_model_len": 512, "max_num_seqs": 2}
    llm = speculating(tiny_model("llama"), {"method": method, **draft}, **options)
    plain, outputs = LLM(tiny_model("llama"), **options), []
    for sampling in samplings:
        params = SamplingParams(max_tokens=tokens, logit_bias=FEW_TOKENS, **sampling)
        (result,) = llm.generate(PROMPT, params, use_tqdm=False)
        assert [result] == plain.generate(PROMPT, params, use_tqdm=False)
        outputs += result.outputs
    drafted, accepted, _ = map(sum, zip(*(output.acceptance for output in outputs), strict=True))
    assert accepted > 0
    assert accepted < drafted or device == "emulator"  # where few drafts are made, and timing decides which
    assert (llm.stats().drafted_tokens_total, llm.stats().accepted_tokens_total) == (drafted, accepted)
    llm._engine.call(llm._engine.prefill_replies).result()  # or its idle prefill may hold pages
    assert (llm.stats().kv_pages_used, plain.stats().drafted_tokens_total) == (0, 0)


def test_a_draft_that_is_the_model_shares_its_noise_until_the_weights_change(tiny_model, caplog):
    llm = speculating(tiny_model("llama"), {"model": tiny_model("llama"), "num_speculative_tokens": 3})
    assert "the torch backend checks drafts one at a time" in caplog.text
    llm.warm_up()
    params = SamplingParams(temperature=3, seed=0, max_tokens=21, repetition_penalty=1.5, ignore_eos=True)
    *_, last = llm.stream(PROMPT, params)
    assert last.acceptance == (15, 15, 5)
    assert last.acceptance.tokens_per_round == 4
    plain = LLM(tiny_model("llama"), device="cpu", max_model_len=128)
    for each in (llm, plain):
        each.update_weights({"model.norm.weight": torch.full([192], -9.0)})
    (result,) = llm.generate(PROMPT, params)
    assert [result] == plain.generate(PROMPT, params)
    assert result.outputs[0].acceptance.rate < 0.5


@pytest.mark.parametrize(("target", "draft"), [("llama", "mixtral"), ("mixtral", "llama")])
def test_neither_model_is_fed_an_id_beyond_its_vocabulary(tiny_model, target, draft):
    last = TINY[target]["vocab_size"] - 1
    prompt = {"prompt_token_ids": [last, 5, last]}
    params = SamplingParams(
        seed=0, max_tokens=12, logit_bias={last: 100}, stop_token_ids=[last - 1], repetition_penalty=1.1
    )
    (output,) = (
        speculating(tiny_model(target), {"model": tiny_model(draft)}).generate(prompt, params)[0].outputs
    )
    assert output.token_ids == [last] * 12
    assert output.acceptance.drafted > 0


def test_the_draft_shares_the_pools_bytes_and_warm_up_prepares_both(tmp_path, monkeypatch, caplog):
    backends = {"base": ScriptedBackend(), "spec_decode.loading": ScriptedBackend()}
    for module, backend in backends.items():
        monkeypatch.setattr(f"legato.engine.{module}.open_backend", lambda *_, backend=backend: backend)
    target = write_model(tmp_path / "target")
    draft = write_model(tmp_path / "draft", num_hidden_layers=1, max_position_embeddings=100, vocab_size=512)
    nbytes = 6 * PAGE_POSITIONS * position_bytes(open_checkpoint(target, "dummy").graph)
    options = {"load_format": "dummy", "max_model_len": 256, "kv_cache_memory_bytes": nbytes, "device": "cpu"}
    llm = LLM(target, speculative_config={"model": draft}, **options)
    assert llm.stats().kv_pages == 4
    assert "drafts stop at 100 tokens" in caplog.text
    assert "too slow beside the model for its drafts to pay" in caplog.text
    llm.warm_up()
    assert [(each.prepared, each.prepared_to_speculate) for each in backends.values()] == [
        (64, True),
        (8, False),
    ]
    assert all(each.prefills and each.launches for each in backends.values())
    with pytest.raises(DeviceError, match="the model and its draft need"):
        LLM(target, speculative_config={"model": draft}, **options | {"max_model_len": 300})


def test_a_draft_with_another_tokenizer_or_a_shape_for_another_backend_is_refused(tmp_path):
    target, other = write_model(tmp_path / "target"), write_model(tmp_path / "other", "sentencepiece")
    with pytest.raises(CheckpointError, match=r"tokenizers differ: only one has .* as token 4"):
        LLM(target, device="cpu", load_format="dummy", speculative_config={"model": other})
    odd = write_config(TINY["llama"] | {"head_dim": 32}, tmp_path / "odd")
    with pytest.raises(CheckpointError, match=r"cannot draft on the emulator.*head_dim"):
        LLM(target, device="emulator", load_format="dummy", speculative_config={"model": odd})


def test_drafts_can_be_turned_off_or_fixed_in_number(tiny_model):
    folder, params = tiny_model("llama"), SamplingParams(max_tokens=9, logit_bias={7: 100})
    off = LLM(folder, device="cpu", speculative_config={"method": "none"})
    assert (off.drafts, off.generate(PROMPT, params)[0].outputs[0].acceptance) == (None, (0, 0, 0))
    for source in (NGRAM, {"model": folder}):  # at their own prices, neither would pay
        config = source | {"adaptive": False, "num_speculative_tokens": 3}
        llm = LLM(folder, device="cpu", speculative_config=config)
        assert llm.generate({"prompt_token_ids": [7] * 9}, params)[0].outputs[0].acceptance == (6, 6, 2)


def test_a_draft_may_name_its_special_tokens_otherwise(tmp_path):
    target, draft = write_model(tmp_path / "target"), write_model(tmp_path / "draft")
    for file in draft.glob("tokenizer*.json"):
        file.write_text(file.read_text().replace("<end>", "<|eot|>"))
    llm = speculating(target, {"model": draft}, load_format="dummy")
    assert (
        llm.generate("Hello", SamplingParams(max_tokens=9, ignore_eos=True))[0].outputs[0].acceptance.drafted
    )


@pytest.mark.parametrize(
    ("config", "dense", "experts"),
    [
        (NGRAM, Lookup(7, 1, 16), Lookup(3, 4, 16)),
        ({"model": "ngram", "prompt_lookup_max": 2, "quantization": None}, Lookup(7, 1, 2), Lookup(3, 2, 2)),
        (
            NGRAM | {"num_speculative_tokens": 15, "prompt_lookup_min": 5},
            Lookup(15, 5, 16),
            Lookup(15, 5, 16),
        ),
    ],
)
def test_defaults_follow_the_model(tiny_model, config, dense, experts):
    specs = [open_checkpoint(tiny_model(name)).spec for name in ("llama", "mixtral")]
    assert [read_config(config).lookup(spec) for spec in specs] == [dense, experts]


@pytest.mark.parametrize(
    ("config", "complaint"),
    [
        ("ngram", "speculative_config must be a dict"),
        ({}, 'needs "method": "ngram" or "mtp", or a draft "model"'),
        ({"method": "draft_model"}, 'or a draft "model"'),
        ({"method": "eagle", "model": "a/b"}, "must be one of none, ngram, draft_model.*, not 'eagle'"),
        ({"method": "none", "model": "a/b"}, "no key 'model' for none"),
        (NGRAM | {"adaptive": 0}, "adaptive must be True or False"),
        ({"method": ["ngram"]}, "the speculative method must be"),
        ({"model": 5}, "the draft model must be a folder"),
        (NGRAM | {"model": "a/b"}, "takes no model"),
        (NGRAM | {"tokens": 3}, "no key 'tokens' for ngram; its keys are .*num_speculative_tokens"),
        ({"model": "a/b", "prompt_lookup_max": 3}, "no key 'prompt_lookup_max' for draft_model"),
        ({"model": "a/b", "quantization": "hqq"}, "quantization must be .*hqq"),
        (NGRAM | {"num_speculative_tokens": 0}, "num_speculative_tokens must be at least 1"),
        (NGRAM | {"num_speculative_tokens": 16}, "must be at most 15"),
        (NGRAM | {"num_speculative_tokens": "3"}, "must be an integer"),
        (NGRAM | {"prompt_lookup_max": 17}, "prompt_lookup_max must be at most 16"),
        (NGRAM | {"prompt_lookup_min": 4, "prompt_lookup_max": 3}, "is 4, which is above"),
    ],
)
def test_a_wrong_config_is_refused_before_the_model_is_sought(tmp_path, config, complaint):
    with pytest.raises(InputError, match=complaint):
        LLM(tmp_path / "absent", speculative_config=config)


def test_quantization_is_checked_first_applied_and_told(tiny_model, tmp_path):
    with pytest.raises(InputError, match=r"quantization must be .*hqq"):
        LLM(tmp_path / "absent", quantization="hqq")
    plain, fp8 = (LLM(tiny_model("llama"), device="cpu", quantization=name) for name in (None, "fp8"))
    assert (plain.quantization, fp8.quantization) == ("none", "fp8")
    assert not torch.equal(plain.logits([5, 6]), fp8.logits([5, 6]))


@pytest.mark.parametrize(
    ("backend", "changes", "requested", "held"),
    [
        ("cuda", {}, None, "lossless"),
        ("cuda", {}, "none", "none"),
        ("cuda", {"hidden_size": 192}, None, "none"),
        ("torch", {}, None, "none"),
        ("cuda", {"quantization_config": KINDS["blocks"][-1]}, None, "fp8"),
    ],
)
def test_the_default_quantization_changes_no_weight(tmp_path, backend, changes, requested, held):
    checkpoint = open_checkpoint(
        write_config(TINY["llama"] | {"hidden_size": 3072} | changes, tmp_path), "dummy"
    )
    choice = BackendChoice(backend, "cuda:0", "")
    assert choose_quantization(choice, checkpoint, requested).quantization == held


@pytest.mark.parametrize(
    ("shape", "held"),
    [
        ("Qwen3-0.6B", "lossless"),
        ("granite-3.1-1b-a400m", "none"),
        ("Qwen3-30B-A3B", "lossless"),
        ("Qwen2.5-0.5B", "none"),
        ("OLMoE-1B-7B", "none"),
        ("Mixtral-8x7B", "lossless"),
    ],
)
def test_the_default_packs_where_that_pays_or_makes_the_model_fit(shape, held):
    checkpoint = open_checkpoint(SHAPES / shape, "dummy")
    assert choose_quantization(BackendChoice("cuda", "cuda:0", ""), checkpoint, None).quantization == held


def test_mixtral_fits_80_gb_unless_it_is_bf16(monkeypatch):
    monkeypatch.setattr(memory, "free_bytes", lambda device: 80 * 10**9)
    mixtral, choice = open_checkpoint(SHAPES / "Mixtral-8x7B", "dummy"), BackendChoice("cuda", "cuda:0", "")

    def context(quantization):
        return memory.fit_context(choice, mixtral.with_quantization(quantization), None)

    assert context("fp8") == context("lossless") == mixtral.spec.max_positions
    with pytest.raises(DeviceError, match=r"93\.41 GB of weights"):
        context("none")
