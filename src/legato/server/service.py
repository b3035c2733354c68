"""The served model, and what all requests to it share."""

import asyncio
import logging
import reprlib
import time
from collections.abc import Collection, Sequence
from contextlib import suppress

from legato.engine.async_llm import AsyncLLM
from legato.engine.params import SamplingParams, StructuredOutputsParams
from legato.errors import EngineClosedError, InputError
from legato.server.chat.markup import Markup
from legato.server.chat.prepared import PreparedChat, tokenize_chat
from legato.server.chat.request import ChatRequest
from legato.server.errors import UnknownModelError
from legato.server.http.budget import Budget
from legato.server.http.lanes import Lanes
from legato.server.http.responses import IGNORED_HEADER
from legato.server.metrics import Metrics

_log = logging.getLogger("legato")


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
        self._warned: set[str] = set()
        self.lanes = Lanes()
        self.budget = Budget()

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
            raise UnknownModelError("model", message)
        return asked or self.names[0]

    def warn_ignored(self, names: Collection[str]) -> None:
        """Once for each, since a client that sends one sends it every time."""
        for name in names:
            if name not in self._warned:
                self._warned.add(name)
                _log.warning(
                    f"a request has {name}, which Legato cannot honour, and is served without it; "
                    f"the header {IGNORED_HEADER} marks each such response"
                )

    def prepare_chat(self, chat: ChatRequest, salt: str) -> PreparedChat:
        return PreparedChat(chat, self.llm, self.markup, salt)

    def tokenize_chat(self, chat: ChatRequest) -> list[int]:
        return tokenize_chat(chat, self.llm, self.markup)

    async def drain(self) -> None:
        """Refuse new requests and those that are still arriving, and wait for the others to end."""
        for claim in [claim for claim in self.budget.claims if not claim.running]:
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
