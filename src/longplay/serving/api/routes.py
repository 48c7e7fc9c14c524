"""The HTTP routes.

A handler's docstring is its description in the OpenAPI spec. A route's `name` determines its operation id, from which
generated clients take their method names, so it must not change.
"""

import time
from importlib.resources import files
from typing import Annotated, Any

from fastapi import FastAPI, Query
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive

from longplay.serving import telemetry
from longplay.serving.api.monitoring import read_server_status, render_server_metrics
from longplay.serving.api.openapi import describe_request_body
from longplay.serving.api.request_body import read_json_body
from longplay.serving.api.responses import build_json_response
from longplay.serving.api.service import ApiService
from longplay.serving.recommend.handler import QueuedRequest
from longplay.serving.schemas import (
    FEEDBACK_ADAPTER,
    ITEM_UPDATE_ADAPTER,
    PATH_ID_ADAPTER,
    RANK_ADAPTER,
    RECOMMEND_ADAPTER,
    FeedbackResponse,
    RankResponse,
    RecommendResponse,
)

CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'self'; connect-src 'self'; "
    "style-src 'unsafe-inline'; img-src data:; frame-ancestors 'none'"
)


async def handle_recommend(service: ApiService, receive: Receive) -> Any:
    """Reads a `/recommend` body from `receive`, and returns the response body that `service` computes."""
    body = await read_json_body(receive, RECOMMEND_ADAPTER)
    return await service.recommend_batcher.submit(QueuedRequest(body, time.time()), body.effective_user_id)


async def handle_rank(service: ApiService, receive: Receive) -> Any:
    """Reads a `/rank` body from `receive`, and returns the response body that `service` computes."""
    body = await read_json_body(receive, RANK_ADAPTER)
    queued_request = QueuedRequest(body.to_recommend_request(), time.time(), is_ranking=True)
    return await service.recommend_batcher.submit(queued_request, body.effective_user_id)


async def handle_feedback(service: ApiService, receive: Receive) -> dict[str, int]:
    """Reads a `/feedback` body from `receive`, and returns the response body once `service` has committed it."""
    body = await read_json_body(receive, FEEDBACK_ADAPTER)
    batch = body if isinstance(body, list) else [body]
    rows = service.ingestion_handler.build_event_rows(batch)
    stored_count = await service.feedback_batcher.submit(rows)
    telemetry.STORED_EVENTS_COUNTER.inc(stored_count)
    if stored_count:
        service.health.record_success()
    return {"stored": stored_count, "duplicates": len(rows) - stored_count}


def add_routes(api: FastAPI, service: ApiService) -> None:
    """Adds every route to `api`, backed by `service`."""
    _add_traffic_routes(api, service)
    _add_item_routes(api, service)
    _add_user_routes(api, service)
    _add_monitoring_routes(api, service)
    _add_dashboard_routes(api)


def _add_traffic_routes(api: FastAPI, service: ApiService) -> None:
    """`create_app` serves these without FastAPI, which needs them for the spec and to reject other methods."""

    @api.post(
        "/recommend",
        name="recommend",
        response_model=RecommendResponse,
        openapi_extra=describe_request_body("RecommendRequest"),
    )
    async def post_recommend(request: Request) -> Response:
        """Returns a list for one user. Within a visit, a later list does not repeat an earlier one."""
        return build_json_response(await handle_recommend(service, request.receive))

    @api.post("/rank", name="rank", response_model=RankResponse, openapi_extra=describe_request_body("RankRequest"))
    async def post_rank(request: Request) -> Response:
        """Returns all of the candidates, best first, whatever the user has seen."""
        return build_json_response(await handle_rank(service, request.receive))

    @api.post(
        "/feedback",
        name="feedback",
        response_model=FeedbackResponse,
        openapi_extra=describe_request_body("FeedbackBody"),
        responses={409: {"description": "An event's id belongs to a different stored event."}},
    )
    async def post_feedback(request: Request) -> Response:
        """Stores one event, or a list of events atomically. A 200 means that they are on disk."""
        return build_json_response(await handle_feedback(service, request.receive))


def _add_item_routes(api: FastAPI, service: ApiService) -> None:
    @api.put("/items/{id:path}", name="put_item", openapi_extra=describe_request_body("ItemUpdateRequest"))
    async def put_item(id: str, request: Request) -> Response:
        """Adds or updates an item, with effect from the next request. A deleted item needs `restore`."""
        item_id = PATH_ID_ADAPTER.validate_python(id)
        body = await read_json_body(request.receive, ITEM_UPDATE_ADAPTER)
        is_deleted = await run_in_threadpool(service.ingestion_handler.put_item, item_id, body)
        return build_json_response({"item": id, "deleted": is_deleted})

    @api.delete("/items/{id:path}", name="withdraw_item")
    def delete_item(id: str) -> Response:
        """Excludes the item from all lists, with effect from the next request."""
        item_id = PATH_ID_ADAPTER.validate_python(id)
        service.ingestion_handler.delete_item(item_id)
        return build_json_response({"item": id})


def _add_user_routes(api: FastAPI, service: ApiService) -> None:
    @api.get("/users/{id:path}/events", name="user_events")
    def get_user_events(id: str) -> Response:
        """Returns the user's events in the store and the live model, oldest first. Times are seconds since 1970."""
        user_id = PATH_ID_ADAPTER.validate_python(id)
        return build_json_response({"events": service.user_data_handler.list_events(user_id)})

    @api.delete("/users/{id:path}", name="forget_user")
    def delete_user(id: str) -> Response:
        """Deletes the user's events and requests. No model uses their history from then on."""
        user_id = PATH_ID_ADAPTER.validate_python(id)
        return build_json_response({"deleted": service.user_data_handler.delete_user(user_id)})

    @api.get("/preview", name="preview", response_model=RecommendResponse)
    async def get_preview(user: Annotated[str, Query()]) -> Response:
        """Returns the list that the user would get now, without logging or exploration."""
        body = RECOMMEND_ADAPTER.validate_python({"user": user})
        queued_request = QueuedRequest(body, time.time(), is_preview=True)
        return build_json_response(await service.recommend_batcher.submit(queued_request, body.effective_user_id))


def _add_monitoring_routes(api: FastAPI, service: ApiService) -> None:
    @api.get("/health", name="health")
    async def get_health() -> Response:
        """Returns 200 while the store commits writes, and 503 while it is down, full or locked."""
        problem = await service.health.find_problem()
        if problem is not None:
            return build_json_response({"detail": problem}, 503)
        return build_json_response({"status": "ok", "model": service.live_snapshot.version.number})

    @api.get("/status", name="status")
    def get_status() -> Response:
        """Returns the data that the dashboard shows."""
        return build_json_response(read_server_status(service))

    @api.get("/metrics", name="metrics", response_class=Response)
    def get_metrics() -> Response:
        """Returns Prometheus metrics. While the store is down, those that are read from it are omitted."""
        return Response(render_server_metrics(service), media_type="text/plain; version=0.0.4")


def _add_dashboard_routes(api: FastAPI) -> None:
    @api.get("/", include_in_schema=False)
    def get_dashboard_page() -> Response:
        return _build_file_response("dashboard.html", "text/html")

    @api.get("/dashboard.js", include_in_schema=False)
    def get_dashboard_script() -> Response:
        return _build_file_response("dashboard.js", "text/javascript")


def _build_file_response(file_name: str, media_type: str) -> Response:
    content = files(__package__).joinpath(file_name).read_bytes()
    return Response(content, headers={"content-security-policy": CONTENT_SECURITY_POLICY}, media_type=media_type)
