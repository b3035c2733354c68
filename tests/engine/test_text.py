"""Tokens to text: characters, spaces, stop strings and end tokens."""

import copy
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st
from toy_text import END_OF_TURN, EOS

from legato import InputError, SamplingParams
from legato.engine import text as text_module
from legato.engine.text import StopStrings


@pytest.fixture(scope="module", params=["byte-level", "sentencepiece"])
def toy(request, scripted):
    return scripted(kind=request.param, max_model_len=1024)


def encode(llm, text):
    return llm.get_tokenizer().encode(text, add_special_tokens=False)


def split(llm, prompt, reply):
    """The ids of both. The prompt should end where a token does."""
    ids, count = encode(llm, prompt + reply), len(encode(llm, prompt))
    return ids[:count], ids[count:]


def stream(toy, prompt_ids, reply_ids, **params):
    llm, backend = toy
    backend.say(reply_ids)
    params = SamplingParams(**{"max_tokens": len(reply_ids), **params})
    return list(llm.stream({"prompt_token_ids": prompt_ids}, params))


def test_spaces_survive_the_first_one_included(toy):
    assert stream(toy, *split(toy[0], "Hello", " world the cat")) == [" world", " the", " cat"]


def test_a_character_of_three_tokens_comes_whole(toy):
    assert stream(toy, *split(toy[0], "Hello", "語")) == ["", "", "語"]


def test_a_character_cut_by_max_tokens_is_dropped(toy):
    assert "".join(stream(toy, *split(toy[0], "Hello", "語語"), max_tokens=5)) == "語"


@pytest.mark.parametrize("cut", [1, 2, 3])
def test_a_character_cut_by_the_prompt_is_finished_without_prompt_text(toy, cut):
    prompt, reply = split(toy[0], "Hello 語語", "🎵 cat")
    assert "".join(stream(toy, prompt + reply[:cut], reply[cut:])) == "🎵 cat"


def test_a_broken_character_does_not_spoil_its_neighbours(toy):
    prompt, reply = split(toy[0], "Hello", "語語 cat")
    del reply[5]
    assert "".join(stream(toy, prompt, reply)) == "語\N{REPLACEMENT CHARACTER} cat"


def test_special_tokens_have_no_text(toy):
    prompt, (world, cat) = split(toy[0], "Hello", " world cat")
    assert stream(toy, prompt, [world, END_OF_TURN, cat]) == [" world", "", " cat"]
    assert stream(toy, prompt, [world, END_OF_TURN], skip_special_tokens=False) == [" world", "<end>"]


@given(text=st.text(st.sampled_from("ab €\n\ufffd") | st.characters(codec="utf-8", exclude_characters="▁<")))
def test_any_text_comes_back_as_it_was(toy, text):
    assert "".join(stream(toy, *split(toy[0], "Hello", f"\n{text}"))) == f"\n{text}"


@pytest.mark.parametrize(
    ("stop", "text", "stop_reason"),
    [
        ("the cat", " world ", "the cat"),  # spans tokens
        ("rld th", " wo", "rld th"),  # starts and ends inside tokens
        ("the car", " world the cat", None),  # nearly matches
        ("cats", " world the cat", None),  # may still match when the reply ends
        (["or", "wo"], " ", "wo"),  # the earlier in the text wins
        ("Hello", " world the cat", None),  # is only in the prompt
    ],
)
def test_stop_strings(toy, stop, text, stop_reason):
    pieces = stream(toy, *split(toy[0], "Hello", " world the cat"), stop=stop)
    assert "".join(pieces) == text
    assert (pieces[-1].finish_reason, pieces[-1].stop_reason) == (
        "stop" if stop_reason else "length",
        stop_reason,
    )


@given(text=st.text("ab €", max_size=30), stop=st.lists(st.text("ab €", min_size=1, max_size=4), max_size=3))
def test_a_stream_equals_the_plain_reply_and_leaks_no_stop_string(toy, text, stop):
    llm, backend = toy
    text = f"\n{text}"
    prompt, reply = split(llm, "Hello", text)
    pieces = stream(toy, prompt, reply, stop=stop)
    backend.say(reply)
    params = SamplingParams(stop=stop, max_tokens=len(reply))
    plain = llm.generate({"prompt_token_ids": prompt}, params)[0].outputs[0]

    assert "".join(pieces) == plain.text
    assert [piece.token_ids for piece in pieces] == [[token] for token in plain.token_ids]
    assert [piece.finish_reason for piece in pieces] == [None] * (len(pieces) - 1) + [plain.finish_reason]
    assert not any(string in plain.text for string in stop)
    if any(string in text for string in stop):
        assert text.startswith(plain.text + plain.stop_reason)
    else:
        assert plain.text == text


@pytest.mark.parametrize(
    ("stop", "text", "stop_reason"),
    [
        ("<end>", " world", "<end>"),
        ("ld<end> c", " wor", "ld<end> c"),
        ("<end> cat", " world", "<end> cat"),
        ("<end> dog", " world cat", None),
        (["end", "<end> dog"], " world cat", None),  # a part of a hidden token is not in the text
        (["d c", "<end> dog"], " worl", "d c"),  # and the token does not part its neighbours
    ],
)
def test_a_stop_string_may_spell_a_hidden_token(toy, stop, text, stop_reason):
    prompt, (world, cat) = split(toy[0], "Hello", " world cat")
    pieces = stream(toy, prompt, [world, END_OF_TURN, cat], stop=stop)
    assert ("".join(pieces), pieces[-1].stop_reason) == (text, stop_reason)


_PIECES = st.lists(st.sampled_from(["a", "b", "ab", "<x>", "<y>"]), min_size=1, max_size=12)


@given(tokens=_PIECES, stops=st.lists(_PIECES.map(lambda pieces: "".join(pieces[:3])), max_size=3))
def test_a_reply_stops_at_the_first_token_that_completes_a_stop_string_shown_or_spelled(tokens, stops):
    search, shown, spelled, released = StopStrings(stops), "", "", ""
    for token in tokens:
        text = "" if "<" in token else token
        shown, spelled = shown + text, spelled + token
        released += search.add(text, token.removeprefix(text), may_stop=True)
        starts = [shown.find(stop) for stop in stops if stop in shown]
        before = [spelled.partition(stop)[0] for stop in stops if "<" in stop and stop in spelled]
        if starts := starts + [text.count("a") + text.count("b") for text in before]:
            assert (released, search.found in stops) == (shown[: min(starts)], True)
            return
        assert (released + search.held, search.found) == (shown, None)


def test_stop_strings_that_nearly_match_cost_two_lookups_a_character():
    search = StopStrings(["a" * 254 + f"{number:02}" for number in range(32)])
    with patch.object(text_module, "bisect_right", wraps=text_module.bisect_right) as lookups:
        released = [search.add(character, "", may_stop=True) for character in ("a" * 300 + "b") * 5]
    assert "".join(released) == ("a" * 300 + "b") * 5
    assert lookups.call_count <= 2 * len(released)


def test_a_stop_string_counts_only_after_min_tokens(toy):
    pieces = stream(toy, *split(toy[0], "Hello", " cat the cat world"), stop="cat", min_tokens=1)
    assert ("".join(pieces), pieces[-1].stop_reason) == (" cat the ", "cat")
    pieces = stream(
        toy, *split(toy[0], "Hello", " cat the world"), stop=["cat", " cat the end"], min_tokens=1
    )
    assert ("".join(pieces), pieces[-1].stop_reason) == (" cat the world", None)


def test_held_text_is_released_by_an_end_token(toy):
    prompt, reply = split(toy[0], "Hello", " the cat")
    assert stream(toy, prompt, [*reply, EOS], stop="cats") == [" the", " ", "cat"]


def test_a_piece_is_a_string_that_keeps_its_fields_when_copied(toy):
    (piece,) = stream(toy, *split(toy[0], "Hello", " cat"))
    twin = copy.deepcopy(piece)
    assert (twin, twin.token_ids, twin.finish_reason) == (" cat", piece.token_ids, "length")


@pytest.fixture(scope="module")
def many_ends(scripted):
    return scripted(eos_token_id=50, generation={"eos_token_id": [51, 52]})


@pytest.mark.parametrize(
    "end", [50, 51, 52, EOS], ids=["config", "generation", "generation too", "tokenizer"]
)
def test_every_end_token_stops_unless_ignored(many_ends, end):
    _, last = stream(many_ends, [9], [70, end, 71])
    assert (last, last.token_ids, last.finish_reason, last.stop_reason) == ("", [end], "stop", None)
    pieces = stream(many_ends, [9], [70, end, 71], ignore_eos=True)
    assert [piece.finish_reason for piece in pieces] == [None, None, "length"]


def test_stop_token_ids_outlast_ignore_eos(many_ends):
    last = stream(many_ends, [9], [EOS, 70, 71], ignore_eos=True, stop_token_ids=[70])[-1]
    assert (last, last.finish_reason, last.stop_reason) == ("", "stop", 70)


def test_without_a_tokenizer_ids_work_and_text_is_refused(scripted):
    llm, _ = toy = scripted(kind=None)
    assert [(piece, piece.token_ids) for piece in stream(toy, [9], [70, 71])] == [("", [70]), ("", [71])]
    assert llm.get_tokenizer() is None
    with pytest.raises(InputError, match=r"no tokenizer.*prompt_token_ids"):
        llm.generate("Hello")
    with pytest.raises(InputError, match=r"no tokenizer.*stop_token_ids"):
        stream(toy, [9], [70], stop="x")
