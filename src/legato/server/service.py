"""The served model, and the way from an HTTP request to its engine."""

import asyncio
import reprlib
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from starlette.requests import Request

from legato.engine.async_llm import AsyncLLM
from legato.engine.params import SamplingParams, StructuredOutputsParams
from legato.errors import EngineClosedError, InputError, QueueFullError
from legato.server.body import parse_object, read_body
from legato.server.errors import ApiError
from legato.server.generation import Generation
from legato.server.limits import LARGE_BODY_BYTES, MAX_LARGE_BODIES, TINY_BODY_BYTES
from legato.server.metrics import Metrics
from legato.server.parsing.markup import Markup
from legato.server.responses import GenerationResponse, Translation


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
        self._small_lane = ThreadPoolExecutor(4, "legato-prepare")
        self._large_lane = ThreadPoolExecutor(1, "legato-prepare-large")
        self._large_bodies = 0

    async def warm_up(self) -> None:
        await asyncio.get_running_loop().run_in_executor(self._small_lane, self._warm_up)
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

    async def answer(self, request: Request, dialect: type[Translation]) -> GenerationResponse:
        """All that can be refused is refused here, before any byte of a stream."""
        arrival = time.perf_counter()
        self.check_health()
        translation = await self._prepare(await read_body(request), dialect)
        generation = Generation(self.llm, translation.requests, translation.choices, self.metrics, arrival)
        return GenerationResponse(generation, translation)

    def _warm_up(self) -> None:
        self.llm.warm_up()
        # A first chat compiles the template, and a first schema indexes the vocabulary, with the GIL held.
        with suppress(InputError):
            self.llm.chat_request([{"role": "user", "content": "Hello"}])
        with suppress(InputError):
            any_object = SamplingParams(structured_outputs=StructuredOutputsParams(json_object=True))
            self.llm.prompt_request("Hello", any_object)

    async def _prepare(self, body: bytes, dialect: type[Translation]) -> Translation:
        """Templates, tokenizers and schemas can take seconds, so all but the least run beside the loop."""
        if len(body) <= TINY_BODY_BYTES and dialect.is_plain(data := parse_object(body)):
            return dialect(self, data)
        large = len(body) > LARGE_BODY_BYTES
        if large and self._large_bodies >= MAX_LARGE_BODIES:
            raise QueueFullError(f"{MAX_LARGE_BODIES} large requests are already waiting to be read")
        lane = self._large_lane if large else self._small_lane
        self._large_bodies += large
        try:
            return await asyncio.wrap_future(lane.submit(lambda: dialect(self, parse_object(body))))
        finally:
            self._large_bodies -= large
