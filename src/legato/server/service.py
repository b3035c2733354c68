"""The served model, and the way from an HTTP request to its engine."""

import asyncio
import reprlib
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial

from starlette.requests import Request
from starlette.types import Receive, Scope, Send

from legato.engine.async_llm import AsyncLLM
from legato.engine.params import SamplingParams, StructuredOutputsParams
from legato.errors import EngineClosedError, InputError
from legato.server.chat.markup import Markup
from legato.server.http.body import read_body
from legato.server.http.budget import Budget
from legato.server.http.errors import ApiError, as_api_error
from legato.server.http.generation import Generation
from legato.server.http.lanes import Lanes
from legato.server.http.responses import Responder, Translation, until_disconnected
from legato.server.metrics import Metrics


class Service:
    def __init__(
        self,
        llm: AsyncLLM,
        names: Sequence[str],
        tool_call_parser: str = "auto",
        reasoning_parser: str = "auto",
    ) -> None:
        self.llm = llm
        self.names = names
        self.markup = Markup(llm.get_tokenizer(), tool_call_parser, reasoning_parser)
        self.metrics = Metrics(llm.stats)
        self.created = int(time.time())
        self._warm = False
        self._lanes = Lanes()
        self._budget = Budget()

    async def warm_up(self) -> None:
        await asyncio.to_thread(self._warm_up)
        self._warm = True

    def check_health(self) -> None:
        if not self._warm:
            raise EngineClosedError("the server is compiling its kernels")
        self.llm.check_health()

    def model_name(self, asked: str | None) -> str:
        if asked and asked not in self.names:
            message = f"there is no model {reprlib.repr(asked)}; this server has {', '.join(self.names)}"
            raise ApiError(message, 404, param="model", code="model_not_found")
        return asked or self.names[0]

    async def answer(
        self, dialect: type[Translation], caller: str, scope: Scope, receive: Receive, send: Send
    ) -> None:
        """All that can be refused is raised, before any byte of a reply."""
        arrival, responder = time.perf_counter(), None
        self.check_health()
        try:
            async with self._budget.claim() as claim:
                body = await read_body(Request(scope, receive), claim)
                with until_disconnected(receive, claim):
                    translation = await self._lanes.prepare(body, dialect.is_plain, partial(dialect, self))
                    salt = caller + translation.cache_salt  # all callers' names are of one length
                    requests = [replace(request, cache_salt=salt) for request in translation.requests]
                    with closing(Generation(self.llm, requests, claim, self.metrics, arrival)) as generation:
                        claim.running, responder = True, Responder(translation, claim, send)
                        await responder.reply(generation)
            return
        except Exception as error:
            if responder is None:
                raise
            failure = as_api_error(error).with_traceback(None)
        await responder.fail(failure)

    async def drain(self) -> None:
        """Refuse new requests and those that are still arriving, and wait for the others to end."""
        for claim in [claim for claim in self._budget.claims if not claim.running]:
            claim.end(EngineClosedError("the server is shutting down"))
        await self.llm.drain()

    def _warm_up(self) -> None:
        self.llm.warm_up()
        # A first chat compiles the template, and a first schema indexes the vocabulary, with the GIL held.
        with suppress(InputError):
            self.llm.chat_request([{"role": "user", "content": "Hello"}])
        with suppress(InputError):
            any_object = SamplingParams(structured_outputs=StructuredOutputsParams(json_object=True))
            self.llm.prompt_request("Hello", any_object)
