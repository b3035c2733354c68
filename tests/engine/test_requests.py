"""What a request may ask for, and what it gets where it is silent."""

import math

import numpy as np
import pytest
import torch
from toy_text import write_model

from legato import LLM, CheckpointError, InputError, SamplingParams


@pytest.fixture(scope="module")
def toy(scripted):
    return scripted(max_model_len=100)


def ids(count):
    return {"prompt_token_ids": [9] * count}


@pytest.mark.parametrize(
    ("field", "values"),
    {
        "temperature": [-0.1, math.nan, math.inf, "1", True],
        "top_p": [-1, 1.01, math.nan],
        "top_k": [-2, 1.5],
        "min_p": [-0.1, 1.1],
        "seed": [0.5, "0"],
        "max_tokens": [0, -1, 2.0, True],
        "stop": ["", ["a", ""], [1], 1],
        "stop_token_ids": [1, ["a"], "12", [True]],
        "thinking_token_budget": [-2, 1.5, True],
        "logprob_token_ids": [1, [True], range(129)],
        "ignore_eos": ["false"],
        "n": [0, 1025, 1.0],
        "repetition_penalty": [0, -1, 1e-60, 1e60],
        "presence_penalty": [2.1, "1"],
        "frequency_penalty": [-2.1, math.nan, 10**400],
        "logit_bias": [[1], {"5": 1}, {5: 101}, {5: math.nan}, {True: 1}],
        "min_tokens": [-1, 17],
        "logprobs": [-1, 21, True],
        "prompt_logprobs": [-1, 21],
        "structured_outputs": [{"json_object": True}],
    }.items(),
)
def test_a_bad_parameter_is_named(field, values):
    for value in values:
        with pytest.raises(InputError, match=f"{field} must be"):
            SamplingParams(**{field: value})


def test_a_parameter_changed_afterwards_is_checked_too(toy):
    params = SamplingParams()
    params.top_p = 7
    with pytest.raises(InputError, match="top_p"):
        toy[0].generate("Hello", params)


@pytest.mark.parametrize(
    ("prompt", "params", "complaint"),
    [
        ("", None, "the prompt is empty"),
        (ids(0), None, "the prompt is empty"),
        ("a\udcff", None, "not valid Unicode at the end of 'a"),
        (None, None, "a prompt must be a string or"),
        ({"prompt_token_ids": [1.0]}, None, "list of integers"),
        ({"prompt_token_ids": [5, True]}, None, "list of integers"),
        ({"prompt_token_ids": torch.tensor([True])}, None, "list of integers"),
        ({"prompt_token_ids": [torch.tensor(True)]}, None, "list of integers"),
        ({"prompt": "Hello", "cache_salt": 7}, None, "cache_salt must be a string"),
        (ids(1), SamplingParams(logprob_token_ids=[1003]), "in logprob_token_ids is outside"),
        ({"prompt_token_ids": [5, 1003]}, None, "id 1003 in the prompt is outside the vocabulary, 0 to 1002"),
        ({"prompt_token_ids": [-1]}, None, "id -1 in the prompt"),
        (ids(1), SamplingParams(stop_token_ids=[2**40]), "in stop_token_ids is outside"),
        (ids(1), SamplingParams(logit_bias={1003: 1}), "in logit_bias is outside"),
        (ids(90), SamplingParams(min_tokens=11, max_tokens=None), "min_tokens is 11, .* room for 10"),
        (ids(1), {"temperature": 0}, "must be a SamplingParams"),
        (ids(90), SamplingParams(max_tokens=11), "has 90 tokens .* holds 100, .* at most 10, not 11"),
        (ids(100), SamplingParams(max_tokens=None), "no room for a reply"),
        (ids(5000), None, "has 5,000 tokens and the context holds 100"),
    ],
)
def test_a_bad_request_is_refused_before_any_work_and_the_next_is_served(toy, prompt, params, complaint):
    llm, backend = toy
    launches = len(backend.launches)
    with pytest.raises(InputError, match=complaint):
        llm.stream(prompt, params)
    with pytest.raises(InputError, match=complaint):
        llm.generate([ids(1), prompt], [None, params])
    assert len(backend.launches) == launches
    assert len(llm.generate(ids(1))[0].outputs[0].token_ids) == 16


def test_a_long_text_of_long_tokens_may_fill_the_context(scripted):
    llm, _ = scripted(max_model_len=1000)
    word = "xyz" * 33
    llm.get_tokenizer().add_tokens([word])
    assert len(llm.generate(word * 998, SamplingParams(max_tokens=1))[0].prompt_token_ids) == 999


def test_a_callers_truncation_does_not_stick_to_the_tokenizer(toy):
    whole = toy[0].generate("Hello world the cat")[0].prompt_token_ids
    assert whole == toy[0].get_tokenizer().encode("Hello world the cat")
    toy[0].get_tokenizer()("Hello world", truncation=True, max_length=2)
    assert toy[0].generate("Hello world the cat")[0].prompt_token_ids == whole


def test_params_must_be_one_or_one_each(toy):
    with pytest.raises(InputError, match="3 prompts and 2 SamplingParams"):
        toy[0].generate(["a", "b", "c"], [SamplingParams()] * 2)


@pytest.mark.parametrize(("length", "max_tokens", "expected"), [(99, None, 1), (99, 1, 1), (1, None, 99)])
def test_a_reply_may_fill_the_context(toy, length, max_tokens, expected):
    output = toy[0].generate(ids(length), SamplingParams(max_tokens=max_tokens))[0].outputs[0]
    assert (len(output.token_ids), output.finish_reason) == (expected, "length")


def test_logits_take_a_whole_context_and_no_more(toy):
    assert len(toy[0].logits([9] * 100)) == 100
    for token_ids in ([9] * 101, [], [1003]):
        with pytest.raises(InputError, match="the prompt"):
            toy[0].logits(token_ids)


@pytest.mark.parametrize("container", [tuple, np.array, torch.tensor])
def test_ids_may_come_in_any_sequence(toy, container):
    assert toy[0].generate({"prompt_token_ids": container([9, 8])})[0].prompt_token_ids == [9, 8]


def test_unset_fields_come_from_the_generation_config(scripted):
    llm, backend = scripted(
        generation={"temperature": 0.6, "top_p": 0.9, "top_k": 20, "repetition_penalty": 1.1}
    )

    def sampling(**params):
        llm.generate("Hello", SamplingParams(**params))
        draw = backend.launches[-1][0][0].sampling
        return draw.temperature, draw.top_k, draw.top_p, draw.min_p, draw.repetition_penalty

    assert sampling() == (0.6, 20, 0.9, 0, 1.1)
    assert sampling(temperature=2, top_k=0, min_p=0.1) == (2, 0, 0.9, 0.1, 1.1)
    assert sampling(top_k=-1, top_p=1, repetition_penalty=1) == (0.6, 0, 1, 0, 1)
    assert sampling(top_k=1)[0] == 0
    assert sampling(temperature=0)[0] == sampling(temperature=1e-40)[0] == 0
    assert np.float32(1 / sampling(temperature=1e308)[0]) > 0  # the kernel takes 0 for greedy


def test_the_models_penalties_and_stop_strings_hold_unless_a_request_says_otherwise(scripted):
    llm, backend = scripted(generation={"presence_penalty": 1.5, "stop_strings": "world"})

    def reply(**params):
        backend.say(llm.get_tokenizer().encode("Hello world the cat", add_special_tokens=False))
        (output,) = llm.generate("Hello", SamplingParams(stop="cat", **params))[0].outputs
        return output.text, backend.launches[-1][0][0].sampling.presence_penalty

    assert reply() == ("Hello ", 1.5)
    assert reply(presence_penalty=0, ignore_eos=True) == ("Hello world the ", 0)


def test_a_salt_in_a_prompts_dict_keeps_its_pages_apart(toy):
    def cached(**salt):
        return toy[0].generate({"prompt": "x" * 70, **salt})[0].num_cached_tokens

    assert [cached(cache_salt=salt) for salt in ("a", "b", "\udcff", "a", None)] == [0, 0, 0, 64, 0]
    assert cached() == 64


def test_suppressed_tokens_are_never_sampled_and_some_not_first(tmp_path):
    generation = {"suppress_tokens": [70, 5000], "begin_suppress_tokens": [71]}
    llm = LLM(
        write_model(tmp_path, generation=generation), device="cpu", load_format="dummy", max_model_len=64
    )
    params = SamplingParams(n=2, max_tokens=3, logit_bias={70: 100, 71: 60, 72: 30})
    assert [output.token_ids for output in llm.generate("Hello", params)[0].outputs] == [[72, 71, 71]] * 2


def test_the_models_sequence_bias_adds_to_the_requests(tmp_path):
    folder = write_model(tmp_path, generation={"sequence_bias": [[[72], 100.0]]})
    llm = LLM(folder, device="cpu", load_format="dummy", max_model_len=64)
    for bias, token in [(None, 72), ({72: -20, 73: 50}, 72), ({72: -80, 73: 50}, 73)]:
        params = SamplingParams(max_tokens=2, logit_bias=bias)
        assert llm.generate("Hello", params)[0].outputs[0].token_ids == [token] * 2


def test_settings_that_are_not_applied_are_named_at_load(scripted, caplog):
    scripted(
        generation={
            "num_beams": 1,
            "min_length": 0,
            "bad_words_ids": [],
            "do_sample": True,
            "use_cache": False,
        }
    )
    assert "generation_config" not in caplog.text
    scripted(generation={"max_length": 4, "min_length": 1, "forced_eos_token_id": 0})
    assert "not applied: min_length, max_length, forced_eos_token_id" in caplog.text
    with pytest.raises(CheckpointError, match="suppress_tokens must be a token id or a list"):
        scripted(generation={"suppress_tokens": [True]})


@pytest.mark.parametrize(
    ("key", "value", "off"),
    [("num_beams", 4, 1), ("typical_p", 0.9, None), ("sequence_bias", [[[5, 6], 2.0], [[6, 7], 1]], None)],
)
def test_a_setting_that_would_choose_other_tokens_is_refused_with_the_way_out(scripted, key, value, off):
    with pytest.raises(CheckpointError, match=f'override_generation_config to {{"{key}": null}}'):
        scripted(generation={key: value})
    for options in {"override_generation_config": {key: off}}, {"generation_config": "vllm"}:
        assert scripted(generation={key: value}, options=options)[0].generate("Hello")


@pytest.mark.parametrize("logprobs", [None, 30])
def test_logprob_token_ids_are_reported_in_place_of_the_likeliest(tiny_model, logprobs):
    llm, named = LLM(tiny_model("llama"), device="cpu", max_model_len=64), list(range(60, 30, -1))
    params = SamplingParams(max_tokens=2, seed=0, logprobs=logprobs, logprob_token_ids=named, ignore_eos=True)
    (output,) = llm.generate(ids(1), params)[0].outputs
    expected = llm.logits([9, output.token_ids[0]]).log_softmax(-1)
    for token, reported, row in zip(output.token_ids, output.logprobs, expected, strict=True):
        assert [*reported] == [*dict.fromkeys([token, *named])]
        assert [each.logprob for each in reported.values()] == pytest.approx(
            row[[*reported]].tolist(), abs=1e-4
        )


def test_a_stream_is_one_reply(toy):
    for params in (SamplingParams(n=2), SamplingParams(prompt_logprobs=0)):
        with pytest.raises(InputError, match="a stream is one reply"):
            toy[0].stream("Hello", params)


@pytest.mark.parametrize(
    ("argument", "complaint"),
    [
        ({"device": "gpu"}, "device must be auto, cuda"),
        ({"max_model_len": 0}, "max_model_len must be at least 2"),
        ({"max_model_len": 5000}, "5,000, and the model's limit is 4,096"),
        ({"load_format": "pickle"}, "load_format must be"),
        ({"max_num_seqs": 0}, "max_num_seqs must be at least 1"),
        ({"gpu_memory_utilization": 90}, "gpu_memory_utilization must be from 0 to 1"),
        ({"kv_cache_memory_bytes": "1G"}, "kv_cache_memory_bytes must be an integer"),
        ({"max_launch_seconds": 0}, "max_launch_seconds must be above 0"),
        ({"enable_prefix_caching": "no"}, "enable_prefix_caching must be True or False"),
        ({"num_sms": 0}, "num_sms must be at least 1"),
    ],
)
def test_a_bad_argument_is_named(tiny_model, argument, complaint):
    with pytest.raises(InputError, match=complaint):
        LLM(tiny_model("llama"), **argument)
