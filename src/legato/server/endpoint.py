"""The way from an HTTP request to the engine, and back."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace

from starlette.requests import Request
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from legato.server.http.access import Access
from legato.server.http.body import Json, read_body
from legato.server.http.errors import ErrorBody, HttpError, as_http_error
from legato.server.http.generation import Generation
from legato.server.http.request_log import current_record
from legato.server.http.responses import Responder, Translation, until_disconnected
from legato.server.service import Service


def authenticate(access: Access, request: Request) -> str:
    if (caller := access.caller(request.headers)) is None:
        message = "the API key is missing or wrong"
        raise HttpError(message, 401, {"WWW-Authenticate": "Bearer"}, code="invalid_api_key")
    return caller


@dataclass(frozen=True)
class Endpoint:
    """A route that takes a body, in some dialect. It is plain ASGI, since this is the path of every token."""

    service: Service
    access: Access
    error_body: ErrorBody
    translate: Callable[[Json, str], Translation]  # of a body, and of `Access.caller`
    # Whether a body has one prompt and no schema, so that its size bounds the time to prepare it.
    is_plain: Callable[[Json], bool]
    # For a GET whose answer is made from JSON that the server holds: that JSON, by request and caller.
    body_of_get: Callable[[Request, str], bytes] | None = None

    def route(self, path: str) -> Route:
        return Route(path, self, methods=["GET" if self.body_of_get else "POST"])

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """All that can be refused is refused before any byte of a reply."""
        service, request = self.service, Request(scope, receive)
        record, responder = current_record.get(), None
        try:
            caller = authenticate(self.access, request)
            service.check_health()
            async with service.budget.claim() as claim:
                body = await read_body(request, claim)
                if self.body_of_get:
                    claim.add(len(body := self.body_of_get(request, caller)))
                with until_disconnected(receive, claim), ExitStack() as stack:
                    translation = await service.lanes.prepare(
                        body, self.is_plain, lambda data: self.translate(data, caller)
                    )
                    service.warn_ignored(translation.ignored)
                    generation = None
                    if requests := [replace(each, caller=caller) for each in translation.requests]:
                        generation = Generation(service.llm, requests, claim, service.metrics, record)
                        stack.enter_context(closing(generation))
                    claim.running, responder = True, Responder(translation, claim, send)
                    await responder.reply(generation)
            return
        except Exception as error:
            failure = as_http_error(error).with_traceback(None)
        if responder:
            record.late_status = failure.status
            await responder.fail(failure, self.error_body)
        else:
            if not self.body_of_get:
                service.metrics.refused.labels(failure.status).inc()
            await failure.response(self.error_body)(scope, receive, send)
