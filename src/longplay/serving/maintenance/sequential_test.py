"""A sequential test of reward per user in a treatment arm against a control arm, by alpha spending.

A look is one interim analysis. Look j has the significance level 5% / (j (j + 1)). Those levels sum to 5%, so the
probability that any look's interval misses the true lift is at most 5%, however many looks there are. A new look is due
once the number of events has grown by a quarter, or a day has passed.
"""

from typing import Any

import numpy as np
from jaxtyping import Float
from sqlalchemy import Connection, Select, case, func, select

from longplay.arrays import SECONDS_PER_DAY
from longplay.learning.confidence_intervals import ConfidenceInterval, compute_t_interval
from longplay.serving.store.events import read_latest_seq
from longplay.serving.store.tables import events_table

SIGNIFICANCE_LEVEL = 0.05
LOOK_GROWTH_FACTOR = 1.25
MIN_USERS_PER_ARM = 10

UserRewards = Float[np.ndarray, " users"]
type Look = dict[str, Any]  # stored, and returned by `/status`


def compute_lift_interval(treatment: UserRewards, control: UserRewards, alpha: float) -> ConfidenceInterval | None:
    """Returns a t interval at level 1 - `alpha` for (mean of `treatment` - mean of `control`) / |mean of `control`|.

    It is None if an arm has fewer than `MIN_USERS_PER_ARM` users, or the mean of `control` is 0.
    """
    min_user_count = min(len(treatment), len(control))
    if min_user_count < MIN_USERS_PER_ARM:
        return None
    denominator = abs(control.mean())
    if not denominator:
        return None
    # A small arm can underestimate its variance, so the larger arm's is the minimum.
    larger_arm = treatment if len(treatment) > len(control) else control
    min_variance = larger_arm.var(ddof=1)
    treatment_variance = max(treatment.var(ddof=1), min_variance)
    control_variance = max(control.var(ddof=1), min_variance)
    treatment_weight = 1 / len(treatment)
    # The control mean is the denominator too, so its error grows with the ratio.
    control_weight = max((treatment.mean() / denominator) ** 2, 1) / len(control)
    variance = treatment_weight * treatment_variance + control_weight * control_variance
    lift = (treatment.mean() - control.mean()) / denominator
    standard_error = variance**0.5 / denominator
    return compute_t_interval(lift, standard_error, min_user_count - 1, 1 - alpha)


def read_rewards_by_arm(
    connection: Connection, user_query: Select, max_reward: float
) -> tuple[UserRewards, UserRewards]:
    """Returns each user's total reward since enrolment, in the treatment arm and in the control arm.

    Args:
        connection: A connection to the store.
        user_query: Selects each user's `key`, `is_treatment` (0 or 1) and `enrolled_at` (seconds since 1970).
        max_reward: The largest magnitude that one event counts as, so that no single event decides the comparison.
    """
    clipped_reward = case(
        (events_table.c.reward > max_reward, max_reward),
        (events_table.c.reward < -max_reward, -max_reward),
        else_=events_table.c.reward,
    )
    users = user_query.subquery()
    is_counted = (events_table.c.key == users.c.key) & (events_table.c.received >= users.c.enrolled_at)
    query = (
        select(users.c.is_treatment, func.coalesce(func.sum(clipped_reward), 0.0))
        .select_from(users.outerjoin(events_table, is_counted))
        .group_by(users.c.key, users.c.is_treatment)
    )
    rows = np.array(connection.execute(query).all(), float).reshape(-1, 2)
    is_treatment, rewards = rows.T
    return rewards[is_treatment == 1], rewards[is_treatment == 0]


def compute_next_look(
    connection: Connection, last_look: Look | None, user_query: Select, start_seq: int, now: float, max_reward: float
) -> Look | None:
    """Returns a new look, or None if none is due. A look that gives no interval spends no alpha.

    Args:
        connection: A connection to the store.
        last_look: The previous look of this test, if any.
        user_query: As for `read_rewards_by_arm`.
        start_seq: The store's sequence number at the start of the test.
        now: The current time, in seconds since 1970.
        max_reward: The largest magnitude that one event counts as.
    """
    event_count = read_latest_seq(connection) - start_seq
    look_count = 0
    if last_look:
        if event_count <= LOOK_GROWTH_FACTOR * last_look["events"] and now - last_look["at"] < SECONDS_PER_DAY:
            return None
        look_count = last_look["looks"]
    treatment, control = read_rewards_by_arm(connection, user_query, max_reward)
    alpha = SIGNIFICANCE_LEVEL / ((look_count + 1) * (look_count + 2))
    interval = compute_lift_interval(treatment, control, alpha)
    if interval:
        look_count += 1
    return {
        "at": now,
        "events": event_count,
        "start": start_seq,
        "looks": look_count,
        "users": [len(treatment), len(control)],
        "reward": [float(rewards.mean()) if len(rewards) else None for rewards in (treatment, control)],
        "lift": interval.as_dict() if interval else None,
    }
