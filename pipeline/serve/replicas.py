"""The same endpoint as a Ray Serve deployment. Each replica has its own slots."""

from __future__ import annotations

import contextlib
import dataclasses
import gc
import logging
import os
import signal
import threading
from collections.abc import AsyncIterator
from typing import Any

from hopline.errors import HoplineError, RunError
from hopline.run import cluster
from hopline.serve import ray_pacing
from hopline.serve.server import address
from hopline.serve.settings import Settings

log = logging.getLogger("hopline")
_SPARE_REQUESTS = 64  # so that a full replica refuses at once, where Ray would queue
_ROUTER = "ray.serve.experimental.round_robin_router:RoundRobinRouter"
_CALLBACK_VARIABLE = "RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH"
_CALLBACK = f"{ray_pacing.__name__}.{ray_pacing.proxy_middlewares.__name__}"


def _replica_app(settings: Settings) -> Any:
    from hopline.serve.app import create_app
    from hopline.serve.service import Service

    service = Service(settings)

    @contextlib.asynccontextmanager
    async def lifespan(_: Any) -> AsyncIterator[None]:
        await service.start()  # Ray sends a replica nothing until this is done
        gc.freeze()
        with contextlib.closing(service):
            yield

    app = create_app(service, lifespan=lifespan)
    app.add_middleware(ray_pacing.Receipts)
    return app


def deployment(settings: Settings, replicas: int) -> Any:
    from ray import serve

    @serve.deployment(
        name="hopline",
        num_replicas=replicas,
        ray_actor_options={"num_cpus": settings.recipe.threads or 1},
        max_ongoing_requests=(settings.slots or 64) + _SPARE_REQUESTS,
        max_queued_requests=_SPARE_REQUESTS,  # by default, the proxy queues without end
        graceful_shutdown_timeout_s=settings.drain_seconds,
        graceful_shutdown_wait_loop_s=0.5,
        # The default router fills the replica beside the proxy first, and so would get refusals.
        request_router_config={"request_router_class": _ROUTER},
        logging_config={"enable_access_log": False},  # a URL may hold the token
    )
    @serve.ingress(lambda: _replica_app(settings))
    class Replica:
        pass

    return Replica.bind()  # type: ignore[attr-defined]


def _proxy_callback(*_: Any) -> str:
    return os.environ.get(_CALLBACK_VARIABLE, "")


def _start_serve(ray: Any, host: str, port: int) -> None:
    """With our pacing in its proxy, which inherits the controller's environment."""
    from ray import serve

    on_head = ray.remote(num_cpus=0, resources={"node:__internal_head__": 0.001})
    theirs = ray.get(on_head(_proxy_callback).remote())
    variables = {_CALLBACK_VARIABLE: _CALLBACK, ray_pacing.CLUSTER_CALLBACK: theirs}
    serve.start(
        proxy_location="HeadOnly",
        http_options={"host": host, "port": port},
        controller_options={"runtime_env": {"env_vars": variables}},
    )
    client: Any = serve.context._get_global_client()
    if ((bound := client.http_config).host, bound.port) != (host, port):
        raise HoplineError(
            f"Ray Serve already listens on {bound.host}:{bound.port}.\n"
            "Give those as the host option and the port option, or run `serve shutdown`."
        )
    if ray.get(client._controller.__ray_call__.remote(_proxy_callback)) != _CALLBACK:
        raise HoplineError(
            "Ray Serve is already running, and its proxy would not slow a fast sender.\n"
            "Run `serve shutdown`, so that Hopline can start it."
        )


def serve_on_ray(settings: Settings, ray_address: str, replicas: int, host: str, port: int) -> None:
    """Runs until it is stopped, and then takes the deployment down."""
    with cluster.connected(ray_address) as ray:
        from ray import serve

        each = cluster.cores_on_one_node(ray, settings.recipe.threads)
        recipe = dataclasses.replace(settings.recipe.portable().pinned(), threads=each)
        settings = dataclasses.replace(settings, recipe=recipe)
        if (cores := int(ray.cluster_resources().get("CPU", 0))) < replicas * each:
            log.info("The cluster has %d core(s). Waiting for %d for each replica.", cores, each)
        name = f"hopline-{port}"
        try:
            _start_serve(ray, host, port)
            stop = threading.Event()
            try:
                serve.run(deployment(settings, replicas), name=name)
                signal.signal(signal.SIGTERM, lambda *_: stop.set())
                signal.signal(signal.SIGINT, lambda *_: stop.set())
                log.info("Ready, with %d replica(s). Open %s", replicas, address(host, port))
                while not stop.wait(0.5):
                    pass
            finally:
                serve.delete(name)
                if not serve.status().applications:
                    serve.shutdown()
        except RuntimeError as error:
            raise RunError(f"Ray Serve failed: {error}") from None
