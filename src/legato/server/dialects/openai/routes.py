"""The routes under /v1."""

from fastapi import FastAPI, Request
from starlette.routing import Route

from legato.server.dialects.openai.chat import ChatTranslation
from legato.server.dialects.openai.completions import CompletionTranslation
from legato.server.dialects.openai.errors import error_body
from legato.server.endpoint import Endpoint
from legato.server.http.access import Access
from legato.server.http.body import Json
from legato.server.http.errors import HttpError
from legato.server.service import Service


def add_openai_routes(app: FastAPI, service: Service, access: Access) -> None:
    def authenticate(request: Request) -> str:
        if (caller := access.caller(request.headers.get("authorization", ""))) is None:
            message = "the API key is missing or wrong"
            raise HttpError(message, 401, {"WWW-Authenticate": "Bearer"}, code="invalid_api_key")
        return caller

    for path, translate in ("chat/completions", ChatTranslation), ("completions", CompletionTranslation):
        endpoint = Endpoint(service, translate, _is_plain, authenticate, error_body)
        app.routes.append(Route(f"/v1/{path}", endpoint, methods=["POST"]))

    @app.get("/v1/models")
    async def models(request: Request) -> Json:
        return {"object": "list", "data": [await model(request, name) for name in service.names]}

    @app.get("/v1/models/{name:path}")
    async def model(request: Request, name: str) -> Json:
        authenticate(request)
        return {
            "id": service.model_name(name),
            "object": "model",
            "created": service.created,
            "owned_by": "legato",
            "max_model_len": service.llm.max_model_len,
        }


def _is_plain(data: Json) -> bool:
    match data:
        case {"prompt": [str() | list(), _, *_]}:
            return False
    return not (data.get("response_format") or data.get("tools"))
