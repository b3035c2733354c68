"""The life of `legato serve --replicas`: it deploys, waits for a signal, drains, and takes all down again."""

import logging
import re
import signal
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from dataclasses import replace
from typing import Any

import ray
from ray import serve
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from legato.errors import DeviceError, InputError, LegatoError
from legato.server.replicas.connection import connected, named_cluster
from legato.server.replicas.deployment import bind_replicas
from legato.server.replicas.settings import Settings

_log = logging.getLogger("legato")

_APPLICATION = "legato"
_LAST_WRITES_SECONDS = 5


def serve_replicas(settings: Settings, listener: socket.socket, on_ready: Callable[[], None]) -> None:
    """Serve at the address that `listener` has reserved, until SIGTERM or Ctrl-C."""
    _on_signals(signal.default_int_handler)
    with suppress(KeyboardInterrupt), ExitStack() as until_exit, connected():
        _on_signals(signal.default_int_handler)  # again, since Ray's core has set its own
        application = _fit_to_cluster(settings)
        with _ray_serve(listener, until_exit):
            replicas = _deploy(application)
            with suppress(KeyboardInterrupt):
                on_ready()
                while True:
                    time.sleep(60)
            try:
                _drain(replicas, settings.shutdown_timeout)
            except KeyboardInterrupt:
                _drain(replicas, 0)


def _on_signals(handler: Callable[..., None] | signal.Handlers) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, handler)


def _fit_to_cluster(settings: Settings) -> serve.Application:
    resources = ray.cluster_resources()
    cpus, gpus = (int(resources.get(kind, 0)) for kind in ("CPU", "GPU"))
    if settings.engine.device == "auto" and not gpus:
        _log.warning("the replicas will run on the CPU: Ray has no GPU")
        settings = settings.model_copy(update={"engine": replace(settings.engine, device="cpu")})
    if (needed := settings.replicas * settings.gpus_per_replica) > gpus:
        shortage = f"Ray has {gpus} GPUs, and the replicas need {needed}"
        if not named_cluster():
            raise DeviceError(shortage)
        _log.warning(f"{shortage}: waiting for the cluster to grow")
    # Ray gives a replica as many threads as it reserves CPUs, and at least one.
    return bind_replicas(settings, 1 if named_cluster() else cpus // settings.replicas)


@contextmanager
def _ray_serve(listener: socket.socket, until_exit: ExitStack) -> Iterator[None]:
    if serve.status().proxies:  # it would ignore our address, and our exit would end others' applications
        raise InputError(
            "Ray Serve already runs on this cluster: add legato.server.replicas:build_app to its config, "
            "or end it with `serve shutdown`"
        )
    host, port = listener.getsockname()[:2]
    listener.close()
    try:
        serve.start("HeadOnly", {"host": host, "port": port}, logging_config={"log_level": "WARNING"})
        yield
    finally:
        _on_signals(signal.SIG_IGN)  # a teardown that is cut short would leave processes behind
        until_exit.enter_context(redirect_stdout(None))  # where Ray calls its own shutdown a failure
        if serve.status().applications.keys() - {_APPLICATION}:
            serve.delete(_APPLICATION)
        else:
            serve.shutdown()  # type: ignore[no-untyped-call]


def _deploy(application: serve.Application) -> DeploymentHandle[Any]:
    try:
        return serve.run(application, name=_APPLICATION)
    except RuntimeError as error:
        # Ray hands back the replica's failure as the text of a traceback, which it has already logged.
        status = serve.status().applications.get(_APPLICATION)
        told = "\n".join(each.message for each in status.deployments.values()) if status else ""
        causes = re.findall(r"^[\w.]+(?:Error|Exception): (.+)", told, re.MULTILINE)
        raise LegatoError(f"a replica failed to start: {causes[-1] if causes else error}") from None


def _drain(replicas: DeploymentHandle[Any], seconds: float) -> None:
    """Deleting the application would drain it too, but Ray would answer 404 meanwhile, not 503."""
    try:
        replicas.broadcast("drain", seconds).results(
            timeout_s=seconds + _LAST_WRITES_SECONDS, return_exceptions=True
        )
    except (RayServeException, TimeoutError) as error:
        _log.warning(f"stopping without a full drain: {error}")
