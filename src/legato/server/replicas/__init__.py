"""Several engines behind one address, on Ray Serve. `build_app` is the only public name."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ray.serve import Application

__all__ = ["build_app"]


def build_app(args: Mapping[str, Any]) -> "Application":
    """A Ray Serve application builder. `args` has `model`, and options of `legato serve` with underscores."""
    # Ray reads its environment on import, and `legato serve` imports this package before it sets that.
    from legato.server.replicas.deployment import bind_replicas
    from legato.server.replicas.settings import Settings

    return bind_replicas(Settings.read(args))
