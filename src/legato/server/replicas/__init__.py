"""Several engines behind one address, on Ray Serve. Only the two names here are public."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ray.serve import Application

__all__ = ["build_app", "guard_proxy"]


def build_app(args: Mapping[str, Any]) -> "Application":
    """A Ray Serve application builder. `args` has `model`, and options of `legato serve` with underscores."""
    # Ray reads its environment on import, and `legato serve` imports this package before it sets that.
    from legato.server.replicas.deployment import bind_replicas
    from legato.server.replicas.settings import Settings

    return bind_replicas(Settings.read(args))


def guard_proxy() -> None:
    """For RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH: gives Ray's proxy the server's limits on connections."""
    from uvicorn.config import HTTP_PROTOCOLS

    from legato.server.connections import http_protocol

    HTTP_PROTOCOLS["auto"] = http_protocol()  # type: ignore[assignment]
