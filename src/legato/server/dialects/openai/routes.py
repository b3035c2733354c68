"""The routes of chats, completions and models."""

from functools import partial

from fastapi import FastAPI, Request

from legato.server.dialects.fields import is_plain
from legato.server.dialects.openai.chat import ChatTranslation
from legato.server.dialects.openai.completions import CompletionTranslation
from legato.server.dialects.openai.errors import error_body
from legato.server.endpoint import Endpoint, authenticate
from legato.server.http.access import Access
from legato.server.http.body import Json
from legato.server.service import Service


def add_openai_routes(app: FastAPI, service: Service, access: Access) -> None:
    endpoint = partial(Endpoint, service, access, error_body, is_plain=_is_plain)
    app.routes.append(endpoint(partial(ChatTranslation, service)).route("/v1/chat/completions"))
    app.routes.append(endpoint(partial(CompletionTranslation, service)).route("/v1/completions"))

    @app.get("/v1/models")
    async def models(request: Request) -> Json:
        return {"object": "list", "data": [await model(request, name) for name in service.names]}

    @app.get("/v1/models/{name:path}")
    async def model(request: Request, name: str) -> Json:
        authenticate(access, request)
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
    return is_plain(data, "response_format")
