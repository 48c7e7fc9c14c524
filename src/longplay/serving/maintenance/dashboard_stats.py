"""The dashboard's statistics of the latest requests."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
from sqlalchemy import Connection, select

from longplay.serving.store.tables import events_table, requests_table

SUMMARY_REQUEST_COUNT = 5000


def _compute_shadow_hit_rate(connection: Connection, request_rows: Sequence[Any]) -> dict[str, Any] | None:
    """Returns the share of likes whose item was in their request's shadow slate, or None without such requests."""
    slate_by_request_id = {row.id: json.loads(row.detail)["shadow"] for row in request_rows if row.arm == "shadow"}
    if not slate_by_request_id:
        return None
    like_query = select(events_table.c.request, events_table.c.item).where(
        events_table.c.request >= min(slate_by_request_id), events_table.c.reward > 0
    )
    is_hit = []
    for request_id, item_id in connection.execute(like_query):
        if request_id in slate_by_request_id:
            is_hit.append(item_id in slate_by_request_id[request_id])
    hit_rate = float(np.mean(is_hit)) if is_hit else None
    return {"requests": len(slate_by_request_id), "likes": len(is_hit), "foreseen": hit_rate}


def summarise_requests(connection: Connection) -> dict[str, Any]:
    """Returns the latency in milliseconds, failure count and shadow hit rate of the latest requests in `connection`."""
    query = select(requests_table).order_by(requests_table.c.id.desc()).limit(SUMMARY_REQUEST_COUNT)
    request_rows = connection.execute(query).all()
    latency = None
    if request_rows:
        milliseconds = np.array([row.milliseconds for row in request_rows])
        latency = {"p50": float(np.quantile(milliseconds, 0.5)), "p99": float(np.quantile(milliseconds, 0.99))}
    return {
        "latency": latency,
        "failed": sum(row.failed for row in request_rows),
        "requests": len(request_rows),
        "shadow": _compute_shadow_hit_rate(connection, request_rows),
    }
