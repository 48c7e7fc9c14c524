"""Decides whether to promote or reject the canary model."""

from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Connection, Select, case, func, select

from longplay.serving.maintenance.sequential_test import (
    Look,
    compute_lift_interval,
    compute_next_look,
    read_rewards_by_arm,
)
from longplay.serving.store.events import read_latest_seq
from longplay.serving.store.tables import format_request_id_prefix, requests_table
from longplay.settings import ServerSettings

MAX_FAILURE_RATE = 0.01
# After `canary_minutes`, the canary is rejected if even an 80% interval puts it below the live model.
FINAL_SIGNIFICANCE_LEVEL = 0.2
# A deployed canary with too few users for a comparison runs for up to this multiple of `canary_minutes`.
CANARY_TIMEOUT_FACTOR = 24


class CanaryDecision(NamedTuple):
    """The outcome of a canary."""

    is_promoted: bool
    reason: str  # stored in the model's row


def _select_test_users(is_during_canary: ColumnElement[bool]) -> Select:
    """Selects, for `read_rewards_by_arm`, the users with a canary or live request that meets `is_during_canary`."""
    is_treatment = func.max(case((requests_table.c.arm == "canary", 1), else_=0)).label("is_treatment")
    enrolled_at = func.min(requests_table.c.received).label("enrolled_at")
    return (
        select(requests_table.c.key, is_treatment, enrolled_at)
        .where(is_during_canary, requests_table.c.arm.in_(("canary", "live")), requests_table.c.key.is_not(None))
        .group_by(requests_table.c.key)
    )


def decide_canary_outcome(
    connection: Connection,
    canary_row: Any,
    last_look: Look | None,
    now: float,
    settings: ServerSettings,
    max_reward: float,
) -> tuple[CanaryDecision | None, Look | None]:
    """Evaluates the canary by its failure rate, and by its users' reward against that of the live model's users.

    Args:
        connection: A connection to the store.
        canary_row: The canary's row in `models_table`.
        last_look: The previous look at this canary, if any.
        now: The current time, in seconds since 1970.
        settings: Its `canary_minutes` is the canary's usual duration.
        max_reward: The largest magnitude that one event counts as.

    Returns:
        The decision, or None if the canary continues; and a new look, or None if none was due.
    """
    is_during_canary = requests_table.c.id >= format_request_id_prefix(canary_row.since)
    count_query = select(func.count(), func.sum(requests_table.c.failed)).where(
        is_during_canary, requests_table.c.model == canary_row.version
    )
    request_count, failure_count = connection.execute(count_query).one()
    if request_count and failure_count > MAX_FAILURE_RATE * request_count:
        return CanaryDecision(False, f"It failed in {failure_count} of {request_count} requests."), None

    user_query = _select_test_users(is_during_canary)
    start_seq = last_look["start"] if last_look else read_latest_seq(connection)
    look = compute_next_look(connection, last_look, user_query, start_seq, now, max_reward)
    if look and look["lift"] and look["lift"]["high"] < 0:
        reason = "Its users' reward was {mean:+.0%} ({low:+.0%} to {high:+.0%}).".format(**look["lift"])
        return CanaryDecision(False, reason), look

    # The duration counts from the first request, so that a server that was down promotes nothing.
    arrival_query = select(requests_table.c.received).where(is_during_canary).order_by(requests_table.c.id)
    first_request_time = connection.scalar(arrival_query.limit(1)) or now
    elapsed_periods = (now - first_request_time) / (60 * settings.canary_minutes)
    if elapsed_periods < 1:
        return None, look

    canary_rewards, live_rewards = read_rewards_by_arm(connection, user_query, max_reward)
    lift = compute_lift_interval(canary_rewards, live_rewards, FINAL_SIGNIFICANCE_LEVEL)
    if lift:
        reason = f"Its users' reward was {lift.mean:+.0%} (80% interval {lift.low:+.0%} to {lift.high:+.0%})."
        return CanaryDecision(lift.high >= 0, reason), look
    # A refit has the live model's settings and more events, and has passed validation.
    is_refit = canary_row.origin == "learned"
    if is_refit or elapsed_periods >= CANARY_TIMEOUT_FACTOR:
        return CanaryDecision(True, "It passed validation. There were too few users for a comparison."), look
    return None, look
