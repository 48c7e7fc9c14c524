"""The ASGI app: authentication, the body size limit and latency metrics in front of the routes."""

import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import cache, partial
from typing import Any

from fastapi import FastAPI
from pydantic_core import to_json
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from longplay.serving import telemetry
from longplay.serving.api.auth import AuthMiddleware
from longplay.serving.api.openapi import ERROR_RESPONSES, build_openapi_spec
from longplay.serving.api.request_body import BodyTooLargeError
from longplay.serving.api.responses import HANDLED_ERROR_TYPES, build_error_response, build_json_response
from longplay.serving.api.routes import add_routes, handle_feedback, handle_rank, handle_recommend
from longplay.serving.api.service import ApiService
from longplay.serving.schemas import MAX_BODY_BYTES

SECURITY_HEADERS = [(b"x-content-type-options", b"nosniff"), (b"cache-control", b"no-store")]

type _DirectHandler = Callable[[ApiService, Receive], Awaitable[Any]]


def _create_fastapi_app(service: ApiService) -> FastAPI:
    @asynccontextmanager
    async def close_service_on_shutdown(_: FastAPI) -> AsyncIterator[None]:
        yield
        await run_in_threadpool(service.close)
        telemetry.log_message("stopped")

    async def handle_error(_: Request, error: Exception) -> Response:
        try:
            raise error  # `telemetry.log_failure` logs the exception that is being handled
        except Exception:
            return build_error_response(error, service.health)

    api = FastAPI(lifespan=close_service_on_shutdown, redoc_url=None, responses=ERROR_RESPONSES, redirect_slashes=False)
    add_routes(api, service)
    api.openapi = partial(build_openapi_spec, api)  # type: ignore[method-assign]
    for error_type in HANDLED_ERROR_TYPES:
        api.add_exception_handler(error_type, handle_error)
    return api


async def _serve_directly(
    handler: _DirectHandler, service: ApiService, scope: Scope, receive: Receive, send: Send
) -> None:
    """Sends the result of `handler` as JSON, without FastAPI."""
    try:
        body = to_json(await handler(service, receive))
    except Exception as error:
        error_response = build_error_response(error, service.health)
        await error_response(scope, receive, send)
        return
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await send({"type": "http.response.body", "body": body})


def create_app(service: ApiService, auth: AuthMiddleware) -> ASGIApp:
    """Returns the ASGI app of one HTTP worker.

    Args:
        service: Backs the routes. The app closes it on shutdown.
        auth: Checks every request before it is routed.
    """
    api = _create_fastapi_app(service)
    # The routes that carry the load bypass FastAPI, whose routing and middleware cost more than their own work.
    direct_apps = {
        "/recommend": partial(_serve_directly, handle_recommend, service),
        "/rank": partial(_serve_directly, handle_rank, service),
        "/feedback": partial(_serve_directly, handle_feedback, service),
    }
    get_latency_histogram = cache(telemetry.LATENCY_HISTOGRAM.labels)

    async def dispatch_request(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await api(scope, receive, send)
            return
        start_time = time.monotonic()
        path = scope["path"]
        headers = dict(scope["headers"])

        async def send_and_record_latency(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *SECURITY_HEADERS]
                # The label is the route's template, since the path may contain a user's id.
                route_label = path if path in direct_apps else getattr(scope.get("route"), "path_format", "other")
                get_latency_histogram(route_label, message["status"]).observe(time.monotonic() - start_time)
            await send(message)

        app: ASGIApp
        auth_error = auth.find_auth_error(path, headers)
        if auth_error is not None:
            app = build_json_response({"detail": auth_error.reason}, auth_error.status_code)
        elif int(headers.get(b"content-length", 0)) > MAX_BODY_BYTES:
            app = build_error_response(BodyTooLargeError(), service.health)
        elif scope["method"] == "POST" and path in direct_apps:
            app = direct_apps[path]
        else:
            app = api
        await app(scope, receive, send_and_record_latency)

    return dispatch_request
