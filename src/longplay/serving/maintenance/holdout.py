"""Compares the live model with the myopic holdout, over the time that it and its refits have been live."""

from sqlalchemy import Connection, Select, case, exists, func, select

from longplay.serving.maintenance.sequential_test import Look, compute_next_look
from longplay.serving.recommend.arms import build_holdout_condition
from longplay.serving.store import registry
from longplay.serving.store.events import read_latest_seq
from longplay.serving.store.tables import format_request_id_prefix, models_table, requests_table, users_table

_IS_BASE_MODEL = models_table.c.origin != "learned"


def find_base_version(connection: Connection) -> int:
    """Returns the version of the startup or deployed model that the live one is, or was refitted from."""
    was_live = models_table.c.status.in_(("live", "previous", "retired"))
    query = select(func.max(models_table.c.version)).where(_IS_BASE_MODEL, was_live)
    return connection.execute(query).scalar_one()


def _select_test_users(start_time: float, holdout_share: float) -> Select:
    """Selects, for `read_rewards_by_arm`, every user with a request since `start_time`.

    A user who has churned stays in the test, since retention is part of what it measures.
    """
    is_new = users_table.c.enrolled >= start_time
    has_request = exists().where(
        requests_table.c.key == users_table.c.key, requests_table.c.id >= format_request_id_prefix(start_time)
    )
    enrolled_at = case((is_new, users_table.c.enrolled), else_=start_time).label("enrolled_at")
    # The column `held_out` is not used, since it keeps a user's first arm even after the share has changed.
    is_treatment = case((build_holdout_condition(holdout_share), 0), else_=1).label("is_treatment")
    query = select(users_table.c.key, is_treatment, enrolled_at)
    return query.where(users_table.c.enrolled.is_not(None), is_new | has_request)


def compute_holdout_look(
    connection: Connection, last_look: Look | None, holdout_share: float, now: float, max_reward: float
) -> Look | None:
    """Returns a new look, or None if none is due. The test restarts with another base model or `holdout_share`.

    Args:
        connection: A connection to the store.
        last_look: The stored result of the previous call, if any.
        holdout_share: The setting `holdout`.
        now: The current time, in seconds since 1970.
        max_reward: The largest magnitude that one event counts as.
    """
    base_version = find_base_version(connection)
    last_fields = last_look or {}
    has_same_share = last_fields.get("share", holdout_share) == holdout_share
    if last_fields.get("model") == base_version and has_same_share:
        start_time = last_fields["since"]
        start_seq = last_fields["start"]
    elif has_same_share and connection.scalar(select(func.count()).where(_IS_BASE_MODEL)) == 1:
        # All of the store's events belong to this base model.
        start_time = 0.0
        start_seq = 0
        if last_look:
            last_look = last_look | {"at": 0.0}  # it names no model, so a new look is due; its alpha stays spent
    else:
        start_time = registry.get_model_by_status(connection, "live").since if has_same_share else now
        start_seq = read_latest_seq(connection)
        last_look = None
    user_query = _select_test_users(start_time, holdout_share)
    look = compute_next_look(connection, last_look, user_query, start_seq, now, max_reward)
    if look is None:
        return None
    return look | {"model": base_version, "share": holdout_share, "since": start_time}
