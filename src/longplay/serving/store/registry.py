"""The model registry: each stored model's status, and the transitions between statuses.

A model starts as the `canary`, and then becomes `live` or `rejected`. A live model that is replaced becomes `previous`,
and later `retired`.
"""

import hashlib
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from sqlalchemy import Connection, func, insert, select, update

from longplay.errors import InputError
from longplay.model.model import Model, load
from longplay.model.storage import model_file
from longplay.serving.store import blobs
from longplay.serving.store.database import Database, increment_counter
from longplay.serving.store.tables import counters_table, metadata_table, models_table

RETAINED_STATUSES = ("live", "canary", "previous")  # only these keep their files, which contain users' events
SMOKE_TEST_USER_COUNT = 16
DEPLOYMENTS_METADATA_KEY = "deployments"
_MANUAL_ROLLBACK_REASON = "It was rolled back manually."


def get_model_by_status(connection: Connection, status: str) -> Any:
    """Returns the row of `models_table` that has `status`, one of `RETAINED_STATUSES`, or None if there is none."""
    return connection.execute(select(models_table).where(models_table.c.status == status)).first()


def _change_status(connection: Connection, old_status: str, new_status: str, reason: str) -> None:
    """Changes the status of any model that has `old_status`, and detaches the files that are no longer retained."""
    connection.execute(
        update(models_table)
        .where(models_table.c.status == old_status)
        .values(status=new_status, reason=reason, since=time.time())
    )
    retained_query = select(models_table.c.version).where(models_table.c.status.in_(RETAINED_STATUSES))
    blobs.detach_other_versions(connection, connection.scalars(retained_query).all())
    increment_counter(connection, "model_revision")


def promote_canary(connection: Connection, reason: str) -> None:
    """Makes the canary live and records `reason`, within the transaction of `connection`."""
    _change_status(connection, "previous", "retired", "Two newer models have been live.")
    _change_status(connection, "live", "previous", "A newer model is live.")
    _change_status(connection, "canary", "live", reason)


def reject_canary(connection: Connection, reason: str) -> None:
    """Rejects any canary and records `reason`, within the transaction of `connection`."""
    _change_status(connection, "canary", "rejected", reason)


def _validate_scores(model: Model) -> None:
    """Raises `InputError` unless `model` gives finite scores to some known users and to an unknown one."""
    user_ids = [*model.users[:SMOKE_TEST_USER_COUNT], ""]
    slate = model.recommend_at_log_end(user_ids)
    if not np.isfinite(slate.scores[slate.items > 0]).all():
        raise InputError("The model returns scores that are not finite. Retrain it.")


def get_validated_model_fields(model: Model) -> dict[str, Any]:
    """Returns the fields of `model` that are stored. Raises `InputError` if its scores are not finite."""
    _validate_scores(model)
    return model.get_stored_fields()


def register_canary(
    connection: Connection, blob_name: str, agent_name: str, origin: str, last_trained_seq: int = 0
) -> int:
    """Registers a model as the canary, rejecting any existing one, and returns its version.

    Args:
        connection: A durable write transaction.
        blob_name: The model's file, from `blobs.stage_blob`.
        agent_name: The model's agent.
        origin: "folder" for a server's startup model, "deployed", or "learned" for a refit.
        last_trained_seq: The sequence number up to which the model's log reflects the store's events and deletions.
    """
    reject_canary(connection, "A newer canary replaced it.")
    latest_version = connection.scalar(select(func.max(models_table.c.version))) or 0
    version = latest_version + 1
    now = time.time()
    row = {
        "version": version,
        "agent": agent_name,
        "origin": origin,
        "status": "canary",
        "reason": "The canary test is running.",
        "absorbed": last_trained_seq,
        "learned": last_trained_seq,
        "scrubbed": last_trained_seq,
        "created": now,
        "since": now,
    }
    connection.execute(insert(models_table), row)
    blobs.attach_blob(connection, blob_name, version)
    return version


def get_deployments(connection: Connection) -> list[dict[str, float]]:
    """Returns a record for each model that was registered from a directory, oldest first.

    Each has the `time` of the registration, and the `end` time and `event_count` of the model's log.
    """
    query = select(metadata_table.c.value).where(metadata_table.c.name == DEPLOYMENTS_METADATA_KEY)
    return connection.scalar(query) or []


def _register_deployment(database: Database, connection: Connection, model: Model, blob_name: str, origin: str) -> int:
    """Registers `model`, which was loaded from a directory, as the canary, and returns its version."""
    version = register_canary(connection, blob_name, model.report["chosen"], origin)
    # Feedback that arrives after this time cannot be any of the events that are already in the model's log.
    deployment = {"time": time.time(), "end": model.log.end_time, "event_count": model.log.events.row_count}
    database.set_metadata(connection, DEPLOYMENTS_METADATA_KEY, [*get_deployments(connection), deployment])
    return version


@contextmanager
def _stage_model_file(database: Database, model_directory: Path) -> Iterator[str]:
    with (model_directory / model_file.MODEL_FILE).open("rb") as file, blobs.stage_blob(database, file) as blob_name:
        yield blob_name


def _compute_model_checksum(model_directory: Path) -> str:
    with (model_directory / model_file.MODEL_FILE).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _get_startup_checksum(connection: Connection) -> str | None:
    return connection.scalar(select(counters_table.c.origin))


def _is_last_startup_model(model_directory: Path, database_url: str) -> bool:
    """Returns False if the directory or the store cannot be read. The caller then gets the error when it opens them."""
    with (
        suppress(InputError, OSError),
        closing(Database(database_url)) as database,
        database.begin_read() as connection,
    ):
        return _get_startup_checksum(connection) == _compute_model_checksum(model_directory)
    return False


def register_startup_model(model_directory: Path, database_url: str) -> None:
    """Makes the model in `model_directory` live in the store at `database_url`, which is created if necessary.

    If a server was last started with the same model, nothing changes, so that its successors stay live after a restart.
    """
    if _is_last_startup_model(model_directory, database_url):
        return
    model = load(model_directory)  # a model that cannot be loaded must never be live
    checksum = _compute_model_checksum(model_directory)
    with (
        closing(Database(database_url, create=True)) as database,
        _stage_model_file(database, model_directory) as blob_name,
        database.begin_write() as connection,
    ):
        if _get_startup_checksum(connection) == checksum:  # another server has registered it meanwhile
            return
        _register_deployment(database, connection, model, blob_name, "folder")
        promote_canary(connection, "The server was started with it.")
        connection.execute(update(counters_table).values(origin=checksum))


def deploy_model(database: Database, model_directory: Path, *, now: bool) -> int:
    """Validates the model in `model_directory`, stores it in `database`, and returns its version.

    It goes live at once if `now`, and otherwise becomes the canary.
    """
    model = load(model_directory)
    _validate_scores(model)
    with _stage_model_file(database, model_directory) as blob_name, database.begin_write() as connection:
        version = _register_deployment(database, connection, model, blob_name, "deployed")
        if now:
            promote_canary(connection, "It was deployed with --now.")
    return version


def roll_back_model(database: Database) -> str:
    """Rejects the canary in `database` or, if there is none, restores the previous model. Returns what was done."""
    with database.begin_write() as connection:
        live_model = get_model_by_status(connection, "live")
        canary_model = get_model_by_status(connection, "canary")
        if canary_model is not None:
            reject_canary(connection, _MANUAL_ROLLBACK_REASON)
            return f"Rejected canary model {canary_model.version}. Model {live_model.version} serves all requests."

        previous_model = get_model_by_status(connection, "previous")
        if previous_model is None:
            raise InputError("There is no earlier model to roll back to. Deploy one with `longplay deploy --now`.")
        _change_status(connection, "live", "rejected", _MANUAL_ROLLBACK_REASON)
        _change_status(connection, "previous", "live", "A newer model was rolled back.")
        return f"Rolled back model {live_model.version}. Model {previous_model.version} is live."
