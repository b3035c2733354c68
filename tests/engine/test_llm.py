"""LLM on real backends."""

import math
import shutil

import pytest
import torch
from reference import assert_within_tolerance
from safetensors.torch import load_file, save_file
from toy_text import write_model

from legato import LLM, KernelError, SamplingParams

PROMPT = {"prompt_token_ids": [5, 17, 300, 42, 8]}


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="module")
def llm(tiny_model, device):
    return LLM(tiny_model("llama"), device=device, max_model_len=128)


def reply(llm, prompt=PROMPT, **params):
    return llm.generate(prompt, SamplingParams(ignore_eos=True, **params))[0].outputs[0].token_ids


def edited_copy(source, folder, edit):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    tensors = load_file(source / "model.safetensors")
    edit(tensors)
    save_file(tensors, folder / "model.safetensors")
    return folder


def test_logits_match_the_reference(llm, tiny_model):
    token_ids = list(range(10, 80))
    logits = llm.logits(token_ids)
    assert (logits.dtype, logits.device.type) == (torch.float32, "cpu")
    assert_within_tolerance(logits, tiny_model("llama"), token_ids)


def test_greedy_follows_the_logits(llm):
    token_ids = reply(llm, {"prompt_token_ids": [5]}, temperature=0, max_tokens=70)
    assert llm.logits([5, *token_ids[:-1]]).argmax(-1).tolist() == token_ids


@pytest.mark.parametrize("filters", [{}, {"top_p": 0.9}])
def test_a_seed_repeats_and_no_seed_does_not(llm, filters):
    replies = [tuple(reply(llm, temperature=3, seed=seed, **filters)) for seed in (0, 0, 1, -5, None, None)]
    assert replies[0] == replies[1]
    assert len(set(replies)) == 5


@pytest.mark.parametrize("narrowest", [{"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1}])
def test_the_narrowest_filter_is_greedy(llm, narrowest):
    assert reply(llm, temperature=3, **narrowest) == reply(llm, temperature=0)


def test_a_filter_that_drops_nothing_draws_what_the_decode_loop_draws(llm):
    assert reply(llm, temperature=3, seed=7, min_p=1e-30) == reply(llm, temperature=3, seed=7)


def test_overlapping_requests_draw_as_they_do_alone(llm):
    settings = [{"temperature": 3, "seed": 0}, {"temperature": 3, "seed": 0, "top_k": 40}]
    streams = [llm.stream(PROMPT, SamplingParams(ignore_eos=True, **each)) for each in settings]
    together = [[piece.token_ids[0] for piece in pieces] for pieces in zip(*streams, strict=True)]
    assert together == list(map(list, zip(*(reply(llm, **each) for each in settings), strict=True)))


def test_a_dropped_stream_leaves_no_trace(llm):
    before = reply(llm, temperature=0)
    next(llm.stream({"prompt_token_ids": [3, 4]}, SamplingParams(max_tokens=None, ignore_eos=True)))
    assert reply(llm, temperature=0) == before


def test_a_padding_row_is_never_sampled(tiny_model, tmp_path, device):
    def favour_padding(tensors):
        tensors["model.embed_tokens.weight"][900:] *= 50

    write_model(edited_copy(tiny_model("llama"), tmp_path, favour_padding))
    llm = LLM(tmp_path, device=device, max_model_len=64)
    assert llm.logits([5, 17])[-1].argmax() >= 900
    for params in ({"temperature": 0}, {"temperature": 1}, {"top_k": 5}):
        assert max(reply(llm, {"prompt_token_ids": [5, 17]}, **params)) < len(llm.get_tokenizer())


def test_nan_logits_are_an_error(tiny_model, tmp_path, device):
    def spoil(tensors):
        tensors["model.norm.weight"][3] = math.nan

    llm = LLM(edited_copy(tiny_model("llama"), tmp_path, spoil), device=device, max_model_len=64)
    for params in ({"temperature": 0}, {"temperature": 1}, {"top_k": 5}):
        with pytest.raises(KernelError, match="finite"):
            reply(llm, **params)


@pytest.mark.slow
def test_a_trained_model_answers_and_its_text_is_the_tokenizers(smollm2):
    llm = LLM(smollm2, device="cpu", max_model_len=256)
    question = [{"role": "user", "content": "What is the capital of France?"}]
    answer = llm.chat(question, SamplingParams(temperature=0, max_tokens=40))[0].outputs[0]
    assert "Paris" in answer.text
    assert answer.finish_reason == "stop"

    tokenizer = llm.get_tokenizer()
    assert answer.text == tokenizer.decode(answer.token_ids, skip_special_tokens=True)
    sample = "  naïve 日本語 🎵\n\tdon't , stop ."
    assert b"".join(map(llm._tokenizer.token_bytes, tokenizer.encode(sample))).decode() == sample
