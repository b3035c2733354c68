"""The routes under /v1/messages."""

from functools import partial

from fastapi import FastAPI

from legato.server.dialects.anthropic.body import MessagesBody
from legato.server.dialects.anthropic.errors import error_body
from legato.server.dialects.anthropic.messages import MessagesTranslation
from legato.server.dialects.fields import is_plain
from legato.server.endpoint import Endpoint
from legato.server.http.access import Access
from legato.server.http.body import Json
from legato.server.http.responses import Answer
from legato.server.service import Service

MESSAGES = "/v1/messages"


def add_anthropic_routes(app: FastAPI, service: Service, access: Access) -> None:
    def count_tokens(data: Json, caller: str) -> Answer:
        body = MessagesBody.parse(data)
        service.model_name(body.model)
        return Answer({"input_tokens": len(service.tokenize_chat(body.chat_request()))}, body.ignored())

    endpoint = partial(Endpoint, service, access, error_body, is_plain=_is_plain)
    app.routes.append(endpoint(partial(MessagesTranslation, service)).route(MESSAGES))
    app.routes.append(endpoint(count_tokens).route(f"{MESSAGES}/count_tokens"))


def _is_plain(data: Json) -> bool:
    return is_plain(data, "output_config", "output_format")
