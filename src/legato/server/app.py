"""The routes."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from prometheus_client.exposition import choose_encoder
from prometheus_client.registry import Collector
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from legato.errors import LegatoError
from legato.server.dialects.openai.chat import ChatTranslation
from legato.server.dialects.openai.completions import CompletionTranslation
from legato.server.http.access import Access
from legato.server.http.errors import ApiError, as_api_error
from legato.server.service import Service


def create_app(
    service: Service, access: Access, scrape: Callable[[], Awaitable[Collector]] | None = None
) -> FastAPI:
    """`scrape` gathers what /metrics reports, if that is more than this service's own."""
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    app.include_router(_openai_routes(service, access))

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        service.check_health()
        return Response()

    @app.get("/metrics")
    async def metrics(request: Request) -> Response:
        encode, content_type = choose_encoder(request.headers.get("accept", ""))
        collector = await scrape() if scrape else service.metrics.registry
        return Response(encode(collector), media_type=content_type)

    async def refuse(request: Request, error: Exception) -> Response:
        refusal = as_api_error(error)
        if request.method == "POST":
            service.metrics.refused.labels(refusal.status).inc()
        return refusal.response()

    for kind in (ApiError, LegatoError, HTTPException, Exception):
        app.add_exception_handler(kind, refuse)
    if access.origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=access.origins,
            allow_methods=["GET", "HEAD", "POST"],
            allow_headers=["*"],
            allow_private_network=True,
            expose_headers=["Retry-After"],
        )
    app.add_middleware(_Gate, access, refuse)
    return app


def _openai_routes(service: Service, access: Access) -> APIRouter:
    async def authenticate(request: Request) -> None:
        request.state.caller = access.caller(request.headers.get("authorization", ""))
        if request.state.caller is None:
            message = "the API key is missing or wrong"
            raise ApiError(message, 401, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})

    routes = APIRouter(prefix="/v1", dependencies=[Depends(authenticate)])

    @routes.post("/chat/completions")
    async def chat_completions(request: Request) -> Response:
        return _Answer(partial(service.answer, ChatTranslation, request.state.caller))

    @routes.post("/completions")
    async def completions(request: Request) -> Response:
        return _Answer(partial(service.answer, CompletionTranslation, request.state.caller))

    @routes.get("/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [await model(name) for name in service.names]}

    @routes.get("/models/{name:path}")
    async def model(name: str) -> dict[str, Any]:
        return {
            "id": service.model_name(name),
            "object": "model",
            "created": service.created,
            "owned_by": "legato",
            "max_model_len": service.llm.max_model_len,
        }

    return routes


class _Answer(Response):
    """Hands ASGI itself to the service, since this is the path of every token."""

    def __init__(self, answer: ASGIApp) -> None:
        super().__init__()
        self._answer = answer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._answer(scope, receive, send)


class _Gate:
    """Refuses a foreign `Host` or `Origin` on every route, and in a preflight too."""

    def __init__(
        self, app: ASGIApp, access: Access, refuse: Callable[[Request, Exception], Awaitable[Response]]
    ) -> None:
        self._app = app
        self._access = access
        self._refuse = refuse

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http" and (refusal := self._refusal(scope)):
            app = await self._refuse(Request(scope), refusal)
        await app(scope, receive, send)

    def _refusal(self, scope: Scope) -> ApiError | None:
        headers, (local_address, _) = Headers(scope=scope), scope.get("server") or ("", None)
        host, origin = headers.get("host", ""), headers.get("origin")
        if not self._access.answers_host(host, local_address):
            return _forbidden("host", host)
        if origin is not None and not self._access.answers_origin(origin, host):
            return _forbidden("origin", origin)
        return None


def _forbidden(header: str, value: str) -> ApiError:
    message = (
        f"the {header} {value[:300]!r} is not allowed: start the server with --allowed-{header}s to name it"
    )
    return ApiError(message, 403, code=f"{header}_not_allowed")
