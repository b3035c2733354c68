"""How Ray Serve is to run the replicas."""

from ray import serve

from legato.server.replicas.replica import Replica
from legato.server.replicas.settings import Settings

# Ray's default of 5 would starve the batch. The engine bounds its own queue, and answers 429 beyond it.
_MAX_ONGOING_REQUESTS = 100_000
_HEALTH_CHECK_SECONDS = 1  # a failed engine is sent requests until three checks in a row have failed
_DRAIN_POLL_SECONDS = 0.5


def bind_replicas(settings: Settings, cpus_per_replica: int = 1) -> serve.Application:
    deployment = serve.deployment(
        serve.ingress()(Replica),
        name="Legato",
        num_replicas=settings.replicas,
        # One actor holds all of a replica's GPUs, which puts them on one node.
        ray_actor_options={"num_cpus": cpus_per_replica, "num_gpus": settings.gpus_per_replica},
        max_ongoing_requests=_MAX_ONGOING_REQUESTS,
        max_constructor_retry_count=1,  # for the first start: a wrong model would only fail again
        health_check_period_s=_HEALTH_CHECK_SECONDS,
        graceful_shutdown_wait_loop_s=_DRAIN_POLL_SECONDS,
        graceful_shutdown_timeout_s=settings.shutdown_timeout + 2 * _DRAIN_POLL_SECONDS,
        logging_config={"enable_access_log": False, "log_level": "WARNING"},
    )
    application: serve.Application = deployment.bind(settings)
    return application
