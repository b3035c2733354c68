"""Every failure, as an HTTP status and a body in OpenAI's shape."""

import logging
from collections.abc import Mapping
from typing import Any

from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse

from legato.errors import (
    EngineClosedError,
    InputError,
    LegatoError,
    QueueFullError,
    SchemaMissError,
    TooLongError,
)

_log = logging.getLogger(__name__)

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
}


class ApiError(Exception):
    def __init__(
        self,
        message: str,
        status: int = 400,
        *,
        param: str | None = None,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self._param = param
        self._code = code
        self._headers = headers

    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")
        return {"error": {"message": str(self), "type": kind, "param": self._param, "code": self._code}}

    def response(self) -> JSONResponse:
        return JSONResponse(self.body(), self.status, self._headers)


def as_api_error(error: Exception) -> ApiError:
    """Only the server's own failures are logged, so that no client can write to the log."""
    match error:
        case ApiError():
            return error
        case HTTPException():
            return ApiError(error.detail, error.status_code, headers=error.headers)
        case TooLongError():  # on this code, clients shorten the history and try again
            return ApiError(str(error), code="context_length_exceeded")
        case SchemaMissError():
            return ApiError(str(error), 422, code="schema_miss")
        case InputError():
            return ApiError(str(error))
        case QueueFullError():
            return ApiError(str(error), 429, code="queue_full", headers={"Retry-After": "1"})
        case EngineClosedError():
            return ApiError(str(error), 503)
        case LegatoError():
            _log.error("a request failed: %s", error)
            return ApiError(str(error), 500)
    _log.error("a request failed", exc_info=error)
    return ApiError("the server failed, and its log says why", 500)
