"""The fields of vLLM's that shape a prompt or rule out a reply."""

import random
import re

import pytest
import torch
from toy_text import BOS, END_OF_TURN, write_model
from transformers import NoRepeatNGramLogitsProcessor

from legato import LLM, InputError, SamplingParams, StructuredOutputsParams
from legato.engine.bad_words import BadWords, Words

TEXT = "Hello world the cat " * 200
CHAT = [{"role": "user", "content": TEXT}]


@pytest.fixture(scope="module")
def toy(scripted):
    return scripted()


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    return real(tmp_path_factory.mktemp("toy"))


def real(folder, **model):
    return LLM(write_model(folder, **model), device="cpu", load_format="dummy", max_model_len=64)


def prompt_ids(llm, prompt, **params):
    run = llm.chat if isinstance(prompt, list) else llm.generate
    return run(prompt, SamplingParams(max_tokens=2, **params))[0].prompt_token_ids


def reply(llm, prompt="Hello", **params):
    return llm.generate(prompt, SamplingParams(**params))[0].outputs[0]


def test_truncation_keeps_what_the_tokenizer_itself_would(toy):
    llm, _ = toy
    tokenizer = llm.get_tokenizer()
    for side in ("left", "right"):
        tokenizer.truncation_side = side
        for kept, length in ((2, 2), (10, 10), (-1, llm.max_model_len - 2)):
            expected = tokenizer.encode(TEXT, truncation=True, max_length=length)
            assert prompt_ids(llm, TEXT, truncate_prompt_tokens=kept, truncation_side=side) == expected
    assert prompt_ids(llm, "Hello", truncate_prompt_tokens=100) == tokenizer.encode("Hello")
    assert prompt_ids(llm, {"prompt_token_ids": [1, 5, 6, 7]}, truncate_prompt_tokens=2) == [6, 7]
    whole = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    assert prompt_ids(llm, CHAT, truncate_prompt_tokens=20) == whole[-20:]
    with pytest.raises(InputError, match="even to be truncated"):
        prompt_ids(llm, "a" * 2**23, truncate_prompt_tokens=20)


def test_special_tokens_are_added_as_asked(toy):
    llm, chat = toy[0], [{"role": "user", "content": "Hello"}]
    assert prompt_ids(llm, "Hello") == [BOS, *prompt_ids(llm, "Hello", add_special_tokens=False)]
    assert prompt_ids(llm, chat, add_special_tokens=True) == [BOS, *prompt_ids(llm, chat)]


def test_the_text_may_keep_what_stopped_it(toy):
    llm, backend = toy
    tokens = llm.get_tokenizer().encode("Hello world the cat", add_special_tokens=False)
    for params, text in (
        ({"stop": "o wo"}, "Hello wo"),
        ({"stop_token_ids": [tokens[1]]}, "Hello world"),
        ({"stop_token_ids": [END_OF_TURN]}, "Hello world the cat"),
        ({"stop_token_ids": [END_OF_TURN], "skip_special_tokens": False}, "Hello world the cat<end>"),
    ):
        backend.say([*tokens, END_OF_TURN])
        assert (
            reply(llm, include_stop_str_in_output=True, spaces_between_special_tokens=False, **params).text
            == text
        )


def test_top_p_of_zero_is_greedy(llm):
    assert reply(llm, top_p=0, max_tokens=6) == reply(llm, temperature=0, max_tokens=6)


def test_the_trie_finds_what_a_scan_does():
    rng = random.Random(0)
    for _ in range(300):
        words = [rng.choices(range(3), k=rng.randint(1, 4)) for _ in range(4)]
        text = rng.choices(range(3), k=rng.randint(0, 5))
        scan = {word[-1] for word in words if [*text, word[-1]][-len(word) :] == word}
        assert Words(words).endings(reversed(text)) == scan


def test_the_repeats_that_are_banned_are_those_of_transformers():
    rng = random.Random(0)
    for _ in range(300):
        size, text = rng.randint(1, 4), rng.choices(range(3), k=rng.randint(1, 9))
        scores = NoRepeatNGramLogitsProcessor(size)(torch.tensor([text]), torch.zeros(1, 3))[0]
        cut = rng.randint(1, len(text))
        banned = BadWords(text[:cut], frozenset(), Words(), Words(), size, None).after(text[cut:])
        assert banned == {token for token in range(3) if scores[token].isinf()}


def test_the_models_rules_on_repeats_and_a_second_token_give_way_to_a_form(tmp_path):
    llm = real(tmp_path, generation={"no_repeat_ngram_size": 2, "forced_bos_token_id": 0, "do_sample": False})
    params = {"logit_bias": {7: 90, 8: 60, 9: 30}, "max_tokens": 5}
    assert reply(llm, {"prompt_token_ids": [5]}, **params).token_ids == [0, 7, 7, 8, 7]
    assert reply(llm, {"prompt_token_ids": [7, 7]}, **params).token_ids[:4] == [8, 7, 9, 7]
    form = StructuredOutputsParams(choice=["zzzz"])
    assert reply(llm, {"prompt_token_ids": [5]}, structured_outputs=form).text == "zzzz"


def test_a_bad_word_is_never_completed(llm):
    x, y, cat, the = (
        llm.get_tokenizer().encode(t, add_special_tokens=False)[0] for t in ("x", "y", " cat", " the")
    )
    params = {"logit_bias": {x: 50, y: 50, cat: 50, the: 50}, "max_tokens": 50, "seed": 1, "temperature": 5}
    assert {"xy", "cat"} <= {*re.findall("xy|cat", reply(llm, **params).text)}
    text = reply(llm, bad_words=["xy", "cat"], **params).text
    assert {*re.findall("x|y|the|cat", text)} == {"x", "y", "the"}
    assert "xy" not in text


@pytest.mark.parametrize("word", ["q", "zq"])
def test_a_bad_word_that_the_form_demands_is_the_requests_error(llm, word):
    with pytest.raises(InputError, match="bad_words"):
        reply(llm, bad_words=[word], structured_outputs=StructuredOutputsParams(choice=["zq"]))


def test_the_models_bad_words_may_begin_in_the_prompt(tmp_path):
    llm = real(tmp_path, generation={"bad_words_ids": [[5, 7], [8, 8, 7]]})
    output = reply(llm, {"prompt_token_ids": [4, 5]}, logit_bias={7: 90, 8: 60}, temperature=0, max_tokens=3)
    assert output.token_ids == [8, 7, 7]
    output = reply(llm, {"prompt_token_ids": [8, 8]}, logit_bias={7: 90, 8: 60}, temperature=0, max_tokens=3)
    assert output.token_ids == [8, 8, 8]


@pytest.mark.parametrize(
    ("form", "pattern"),
    [
        ({"choice": ["yes", 'n"o/\n', "é\U0001f600"]}, 'yes|n"o/\n|é\U0001f600'),
        ({"choice": ["", "<end>"]}, "|<end>"),
        ({"choice": [f"label {n}" for n in range(5000)]}, r"label \d+"),
        ({"regex": r"^\d{2}/[a-c]\n?$"}, r"\d\d/[a-c]\n?"),
        ({"regex": "a?"}, "a?"),
        ({"regex": ""}, ""),
        ({"grammar": 'root ::= "SELECT " col\n  col ::= "a" | "b" [0-9]'}, r"SELECT (a|b\d)"),
        ({"grammar": 'start: "a" | "b"'}, "a|b"),
    ],
)
def test_a_reply_has_its_form(llm, form, pattern):
    params = SamplingParams(n=3, seed=0, structured_outputs=StructuredOutputsParams(**form))
    for output in llm.generate("Hello", params, use_tqdm=False)[0].outputs:
        assert re.fullmatch(pattern, output.text)
        assert output.finish_reason == "stop"


@pytest.mark.parametrize(
    ("form", "message"),
    [
        ({"choice": []}, "at least one"),
        ({"choice": "yes"}, "list of strings"),
        ({"choice": ["\ud800"]}, "valid Unicode"),
        ({"choice": ["a" * 2**21]}, "characters, of at most"),
        ({"regex": "a", "choice": ["a"]}, "exactly one"),
        ({"regex": "(a"}, "cannot compile"),
        ({"regex": "a\\"}, "cannot compile"),
        ({"regex": "(?=a)b"}, "cannot compile"),
        ({"grammar": "root ::= missing"}, "its GBNF is wrong"),
        ({"grammar": "root ::= " + "(" * 10**4}, "too deep"),
    ],
)
def test_a_bad_form_is_refused(llm, form, message):
    with pytest.raises(InputError, match=message):
        reply(llm, structured_outputs=StructuredOutputsParams(**form))


@pytest.mark.parametrize(
    "params",
    [
        {"bad_words": "cat"},
        {"bad_words": [" "]},
        {"bad_words": ["a"] * 1025},
        {"truncate_prompt_tokens": 0},
        {"truncation_side": "middle"},
        {"add_special_tokens": 1},
    ],
)
def test_a_bad_value_is_refused_by_name(params):
    with pytest.raises(InputError, match=next(iter(params))):
        SamplingParams(**params)
