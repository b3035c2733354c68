"""What a JSON schema adds to a token: alone, in a batch, and with drafts."""

import math
import statistics
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import cached_property
from typing import Any

from legato.bench.batch import Stream, steady_part
from legato.bench.progress import progress
from legato.bench.report import Runs, SchemaCost, Seconds
from legato.bench.runners import streams_of
from legato.bench.speculation import ngram_decoder, using
from legato.bench.vocabulary import made_up_tokenizer
from legato.engine.decoder import Decoder, Limits, Passes
from legato.engine.llm import LLM
from legato.engine.params import SamplingParams, StructuredOutputsParams
from legato.engine.request import NEUTRAL, Request, RequestBuilder
from legato.engine.sequence import Sequence
from legato.engine.spec_decode.ngram import NgramDecoder
from legato.errors import InputError, LegatoError

BATCH = 8
PROMPT = 128  # at most

_TEXT = {"type": "string"}
_FIELDS = {
    "customer_name": _TEXT,
    "order_id": {"type": "integer"},
    "status": {"enum": ["pending", "shipped", "delivered"]},
    "tags": {"type": "array", "items": _TEXT, "maxItems": 3},
    "summary": _TEXT,
    "gift": {"type": "boolean"},
}
_ORDER = {"type": "object", "properties": _FIELDS, "required": [*_FIELDS], "additionalProperties": False}

# Whatever the weights, replies are drawn with about these odds. So a string has some eight words, which recur
# and give a lookup its drafts, and a key is written in whole words.
_TEMPERATURE = 5.0
_WORDS = "the parcel left our depot on time and will reach you soon with all of it".split()  # noqa: SIM905
_KEYS = "customer _name order _id status tags summary gift pending shipped delivered true false".split()  # noqa: SIM905
_ODDS = {
    **{f" {word}": 1e7 for word in _WORDS},
    '",': 2e7,
    '"],': 2e6,
    **dict.fromkeys([' "', '{"', '":', "},", ","], 1e4),
    **dict.fromkeys(_KEYS, 1e2),
}


def time_schema(llm: LLM, runs: Runs) -> dict[str, SchemaCost]:
    progress("Timing replies under a JSON schema against free ones")
    if llm._checkpoint.spec.vocab < 256 + 2 * len(_ODDS):
        raise InputError("the model's vocabulary is too small to write JSON")
    cases, plain = _Cases(llm, runs), llm._engine.scheduler.decoder
    costs = {
        "alone": cases.compare(lambda shaped: cases.step_seconds(plain, [shaped])),
        "batch": cases.compare(lambda shaped: cases.step_seconds(plain, [shaped] + [False] * (BATCH - 1))),
    }
    if llm._backend.max_rows > 1:
        costs["pass"] = cases.compare(cases.pass_seconds)
        costs["drafts"] = cases.compare(
            lambda shaped: cases.step_seconds(ngram_decoder(llm, NgramDecoder), [shaped])
        )
    return costs


class _Cases:
    """Every request compiles its grammar anew, as a client's would, so its first masks are cold."""

    def __init__(self, llm: LLM, runs: Runs) -> None:
        self._llm, self._runs = llm, runs
        checkpoint = llm._checkpoint
        tokenizer = made_up_tokenizer(checkpoint.spec.vocab, checkpoint.end_tokens, _ODDS)
        self._builder = RequestBuilder(checkpoint, tokenizer, llm.max_model_len, llm.config, None)
        ids = {tokenizer.token_text(token): token for token in range(256 + 2 * len(_ODDS))}
        bias = {ids[text]: _TEMPERATURE * math.log(odds) for text, odds in _ODDS.items()}
        sampling: dict[str, Any] = NEUTRAL | {"temperature": _TEMPERATURE}
        self._params = SamplingParams(
            max_tokens=runs.new_tokens, ignore_eos=True, logit_bias=bias, **sampling
        )
        # So many items that the reply never ends.
        self._form = StructuredOutputsParams(
            json={"type": "array", "items": _ORDER, "minItems": runs.new_tokens}
        )
        self._seed = 0
        self._prompt = [ids[f" {word}"] for word in _WORDS]
        example = streams_of(llm, [self._request(shaped=True)])[0].reply
        self._prompt = (self._prompt + example)[:PROMPT]

    def compare(self, run: Callable[[bool], float]) -> SchemaCost:
        """The two take turns, after a round that warms up."""
        rounds = [(run(False), run(True)) for _ in range(1 + self._runs.repeats)][1:]
        free, shaped = (Seconds.of(times) for times in zip(*rounds, strict=True))
        return SchemaCost(shaped, free, shaped.median / free.median)

    def step_seconds(self, decoder: Decoder, shaped: list[bool]) -> float:
        return steady_part(self._run(decoder, shaped)).step_seconds

    def pass_seconds(self, shaped: bool) -> float:
        decoder = ngram_decoder(self._llm, _AlwaysDrafting)
        self._run(decoder, [shaped])
        if not decoder.gaps:
            raise InputError("a launch ended after one pass: raise --new-tokens")
        return statistics.fmean(decoder.gaps)

    def _run(self, decoder: Decoder, shaped: list[bool]) -> list[Stream]:
        with using(self._llm, decoder):
            streams = streams_of(self._llm, [*map(self._request, shaped)])
        if any(len(stream.reply) != self._runs.new_tokens for stream in streams):
            raise LegatoError("a timed reply ended early")
        return streams

    def _request(self, shaped: bool) -> Request:
        self._seed += 1
        params = replace(self._params, seed=self._seed, structured_outputs=self._form if shaped else None)
        return self._builder.from_prompt({"prompt_token_ids": self._prompt}, params)


class _AlwaysDrafting(NgramDecoder):
    """It consults its policy as usual, but never backs off. It times its passes."""

    @cached_property
    def gaps(self) -> list[float]:
        return []

    def _launch(self, batch: list[Sequence], limits: Limits) -> Passes:
        depth, last = self.max_drafts(batch, limits), None
        self._policy.choose(len(batch), sum(seq.computed for seq in batch), depth)
        with closing(self._launch_at(depth, batch, limits)) as passes:
            for outputs in passes:
                now = time.perf_counter()
                self.gaps.extend([now - last] if last else ())
                last = now
                yield outputs
