"""The routes."""

import hashlib
import hmac
from collections.abc import Awaitable, Callable
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from prometheus_client.exposition import choose_encoder
from prometheus_client.registry import Collector
from starlette.exceptions import HTTPException

from legato.errors import LegatoError
from legato.server.errors import ApiError, as_api_error
from legato.server.openai_api.chat import ChatTranslation
from legato.server.openai_api.completions import CompletionTranslation
from legato.server.service import Service


def create_app(
    service: Service, api_key: str | None = None, scrape: Callable[[], Awaitable[Collector]] | None = None
) -> FastAPI:
    """`scrape` gathers what /metrics reports, if that is more than this service's own."""
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    app.include_router(_openai_routes(service), dependencies=[Depends(_guard(api_key))] if api_key else [])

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
    return app


def _openai_routes(service: Service) -> APIRouter:
    routes = APIRouter(prefix="/v1")

    @routes.post("/chat/completions")
    async def chat_completions(request: Request) -> Response:
        return await service.answer(request, ChatTranslation)

    @routes.post("/completions")
    async def completions(request: Request) -> Response:
        return await service.answer(request, CompletionTranslation)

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


def _guard(api_key: str) -> Callable[[Request], Awaitable[None]]:
    expected = hashlib.sha256(api_key.encode()).digest()  # digests hide the key's length too

    async def check(request: Request) -> None:
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        given = hashlib.sha256(key.encode("latin-1")).digest()
        if not hmac.compare_digest(given, expected) or scheme.lower() != "bearer":
            message = "the API key is missing or wrong"
            raise ApiError(message, 401, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})

    return check
