"""The server's socket."""

import ipaddress
import socket

from legato.errors import InputError


def bind(host: str, port: int) -> socket.socket:
    """Bound but not yet listening: a taken port fails before the model loads, and no client hangs on it."""
    try:
        # asyncio sets TCP_NODELAY only on a socket that names its protocol, as this one then does.
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, proto=socket.IPPROTO_TCP)[0]
        listener = socket.socket(family, kind, protocol)
        try:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind(address)
        except OSError:
            listener.close()
            raise
    except (OSError, UnicodeError) as error:
        raise InputError(f"cannot listen on {host}, port {port}: {error}") from None
    return listener


def listen(listener: socket.socket) -> None:
    """Two servers that load at the same time can both bind a port, and the slower finds out here."""
    try:
        listener.listen(socket.SOMAXCONN)
    except OSError as error:
        raise InputError(f"cannot listen on {url_of(listener)}: {error}") from None


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback
