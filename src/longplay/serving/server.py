"""Starts the HTTP worker processes and the maintenance worker."""

import gc
import json
import os
import signal
import socket
import sys
from contextlib import nullcontext
from pathlib import Path

import jax
import uvicorn
from starlette.types import ASGIApp

from longplay.errors import InputError
from longplay.runtime.resources import get_cpu_count
from longplay.serving import telemetry
from longplay.serving.api.app import create_app
from longplay.serving.api.auth import AuthMiddleware
from longplay.serving.api.service import ApiService
from longplay.serving.maintenance.worker import SERVER_CONFIG_VARIABLE
from longplay.serving.store import registry
from longplay.serving.store.database import Database, get_default_database_path
from longplay.serving.supervisor import supervise_maintenance_worker
from longplay.settings import ServerSettings

SHUTDOWN_TIMEOUT_SECONDS = 20
WORKER_HEALTHCHECK_TIMEOUT_SECONDS = 120
# A commit releases the GIL at each statement, and can then wait this long to reacquire it.
THREAD_SWITCH_INTERVAL_SECONDS = 0.0002


def _disable_jax_thread_pool() -> None:
    """A request's computation is too small to gain from a thread pool. Call this before JAX first computes."""
    os.environ["PJRT_NPROC"] = "1"
    jax.config.update("jax_cpu_enable_async_dispatch", False)


def create_worker_app() -> ASGIApp:
    """Creates one HTTP worker's ASGI app, from the configuration that `run_server` put in the environment."""
    _disable_jax_thread_pool()
    config = json.loads(os.environ[SERVER_CONFIG_VARIABLE])
    service = ApiService(Database(config["db"]), ServerSettings(**config["settings"]))
    app = create_app(service, AuthMiddleware.from_environment(config["host"]))
    gc.freeze()  # otherwise each full collection would traverse all of JAX's objects
    sys.setswitchinterval(THREAD_SWITCH_INTERVAL_SECONDS)
    return app


def check_port(host: str, port: int) -> None:
    """Raises `InputError` unless a server can listen on `host` and `port`."""
    address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        socket.create_server((host, port), family=address_family).close()
    except OSError as error:
        raise InputError(
            f"Cannot listen on {host}, port {port}: {error.strerror}. Choose another --host or --port."
        ) from None


def _format_server_url(host: str, port: int) -> str:
    if ":" in host:
        return f"http://[{host}]:{port}/"
    return f"http://{host}:{port}/"


def run_server(
    model_directory: Path, host: str, port: int, database_url: str | None, worker_count: int, settings: ServerSettings
) -> None:
    """Serves a model over HTTP until the process is interrupted or terminated.

    Args:
        model_directory: The model to make live, unless the store's servers were last started with it.
        host: The address to listen on.
        port: The port to listen on.
        database_url: The event store's path or URL. None selects a SQLite file beside `model_directory`.
        worker_count: The number of HTTP worker processes.
        settings: The settings of the HTTP workers and the maintenance worker.
    """
    _disable_jax_thread_pool()
    check_port(host, port)
    if not database_url:
        database_url = get_default_database_path(model_directory)
    registry.register_startup_model(model_directory, database_url)

    config = {"db": database_url, "host": host, "settings": settings.model_dump()}
    os.environ[SERVER_CONFIG_VARIABLE] = json.dumps(config)
    telemetry.log_message("starting", url=_format_server_url(host, port), workers=worker_count)
    # Uvicorn drains its requests on SIGTERM and then raises the signal again, which should exit with status 0.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))

    metrics_context = telemetry.share_metrics() if worker_count > 1 else nullcontext()
    maintenance_thread_count = max(get_cpu_count() - worker_count, 1)
    with metrics_context, supervise_maintenance_worker(host, port, maintenance_thread_count):
        uvicorn.run(
            f"{__name__}:create_worker_app",
            factory=True,
            host=host,
            port=port,
            workers=worker_count,
            log_level="warning",
            access_log=False,
            server_header=False,
            proxy_headers=False,
            timeout_graceful_shutdown=SHUTDOWN_TIMEOUT_SECONDS,
            timeout_worker_healthcheck=WORKER_HEALTHCHECK_TIMEOUT_SECONDS,
        )
