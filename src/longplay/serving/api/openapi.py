"""The OpenAPI spec. The routes parse their own bodies, so FastAPI cannot infer those schemas."""

from importlib.metadata import version
from typing import Any

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from pydantic import TypeAdapter

from longplay.serving.schemas import (
    FEEDBACK_ADAPTER,
    ITEM_UPDATE_ADAPTER,
    MAX_BODY_BYTES,
    RANK_ADAPTER,
    RECOMMEND_ADAPTER,
)

REQUEST_BODY_ADAPTERS: dict[str, TypeAdapter] = {
    "RecommendRequest": RECOMMEND_ADAPTER,
    "RankRequest": RANK_ADAPTER,
    "FeedbackBody": FEEDBACK_ADAPTER,
    "ItemUpdateRequest": ITEM_UPDATE_ADAPTER,
}
ERROR_RESPONSES: dict[int | str, dict[str, Any]] = {
    401: {"description": "The key is missing or wrong."},
    403: {"description": "The key does not allow this route, or the request is cross-origin."},
    413: {"description": f"The body is over {MAX_BODY_BYTES} bytes."},
    422: {"description": "The input is invalid. `detail` gives the field and the reason."},
    503: {"description": "The server is overloaded, or its store is down. An event's id makes a retry safe."},
}


def describe_request_body(schema_name: str) -> dict[str, Any]:
    """Returns a route's `openapi_extra` for the body `schema_name`, a key of `REQUEST_BODY_ADAPTERS`."""
    schema = {"$ref": f"#/components/schemas/{schema_name}"}
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


def build_openapi_spec(api: FastAPI) -> dict[str, Any]:
    """Returns the spec of the routes of `api`, with their request bodies and the optional bearer key."""
    spec = get_openapi(title="Longplay", version=version("longplay"), routes=api.routes)
    schemas = spec["components"]["schemas"]
    for schema_name, adapter in REQUEST_BODY_ADAPTERS.items():
        schema = adapter.json_schema(ref_template="#/components/schemas/{model}")
        schemas.update(schema.pop("$defs", {}))
        schemas[schema_name] = schema
    spec["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    spec["security"] = [{"key": []}, {}]
    return spec
