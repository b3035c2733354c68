"""The two ways in which a local Ray reaches beyond loopback, and has no setting to stop it.

Both are shut by replacing a private name of Ray's, so a later Ray may get a warning instead.
"""

import ipaddress
import logging
from collections.abc import Callable
from pkgutil import resolve_name
from typing import Any

_log = logging.getLogger("legato")


def skip_usage_process() -> None:
    """Without a dashboard it only gathers usage stats, and asks the cloud's metadata even if they are off."""
    _replace(
        "ray._private.node:Node",
        "start_api_server",
        lambda _: lambda *_, **__: None,
        "ask for cloud metadata",
    )


def keep_replica_port_local(node_address: str) -> None:
    """Each replica opens a gRPC port on every address, even on a node that has only loopback."""
    if not ipaddress.ip_address(node_address).is_loopback:
        return
    address = f"[{node_address}]:0" if ":" in node_address else f"{node_address}:0"
    _replace(
        "ray.serve._private.replica",
        "add_port_to_grpc_server",
        lambda add_port: lambda server, _: add_port(server, address),
        "listen beyond loopback",
    )


def _replace(owner_name: str, name: str, wrap: Callable[[Any], Any], risk: str) -> None:
    try:
        owner = resolve_name(owner_name)
        setattr(owner, name, wrap(getattr(owner, name)))
    except (ImportError, AttributeError):
        _log.warning(f"this version of Ray may {risk}: it has no {owner_name}.{name}")
