"""The contents of `/status` and `/metrics`."""

from contextlib import suppress
from typing import Any

from sqlalchemy import select
from sqlalchemy.exc import SQLAlchemyError

from longplay.serving import telemetry
from longplay.serving.api.service import ApiService
from longplay.serving.maintenance.holdout import find_base_version
from longplay.serving.maintenance.lag import LAG_METRIC_DESCRIPTIONS
from longplay.serving.store.registry import get_model_by_status
from longplay.serving.store.tables import counters_table, models_table

MAX_LISTED_MODELS = 50


def read_server_status(service: ApiService) -> dict[str, Any]:
    """Returns the dashboard's data from the store of `service`: statistics, comparisons, model history and lag."""
    status = {name: service.database.get_metadata(name) for name in ("summary", "holdout", "trial")}
    latest_models_query = select(models_table).order_by(models_table.c.version.desc()).limit(MAX_LISTED_MODELS)
    with service.database.begin_read() as connection:
        status["models"] = [dict(row) for row in connection.execute(latest_models_query).mappings()]
        status["latest_event"] = connection.scalar(select(counters_table.c.seq))
        status["learned_up_to"] = get_model_by_status(connection, "live").learned
        if status["holdout"] and status["holdout"].get("model") != find_base_version(connection):
            status["holdout"] = None  # it is an earlier model's, which the maintenance worker has yet to replace
    status["lag"] = service.measure_lag()._asdict()
    return status


def render_server_metrics(service: ApiService) -> bytes:
    """Returns the Prometheus metrics, with the lag gauges of `service` unless its store is unavailable."""
    lag_values = {}
    with suppress(SQLAlchemyError):
        lag_values = service.measure_lag()._asdict()
    gauges = []
    for name, value in lag_values.items():
        if value is not None:
            gauges.append((f"longplay_{name}", LAG_METRIC_DESCRIPTIONS[name], value))
    return telemetry.render_metrics(gauges)
