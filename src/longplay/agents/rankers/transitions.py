"""Converts rows to Q-learning transitions: each row's next request, and its reward for the user's return time."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from longplay.agents.drn.activeness import compute_activeness_reward
from longplay.agents.rankers.training_rows import RankerRows
from longplay.arrays import SECONDS_PER_DAY
from longplay.scorers.base import TrainingData
from longplay.settings.algorithms import QRankerConfig
from longplay.state.replay import take_rows

RETURN_TIMEOUT_SECONDS = 2 * SECONDS_PER_DAY


class QObjective(NamedTuple):
    """The definition of the return that a Q-network learns.

    Attributes:
        discount: Gamma in DRN's equations 1 and 2.
        activeness_weight: Beta in DRN's equation 6, in units of the reward scale.
        return_timeout_seconds: The absence after which a user counts as churned.
        is_across_visits: Whether an episode continues into the user's next visit.
        is_warm_started: Whether the head predicts the immediate reward, so that the network learns only the rest of Q.
        is_implicit_feedback: Whether the log has only positives.
    """

    discount: float
    activeness_weight: float
    return_timeout_seconds: float
    is_across_visits: bool
    is_warm_started: bool
    is_implicit_feedback: bool


def build_q_objective(data: TrainingData, config: QRankerConfig, activeness_weight: float) -> QObjective:
    """Returns the objective of `config` on `data`.

    DRN's episodes span visits. IDQN's end with the visit, unless `activeness_weight` is positive. The timeout is at
    most a quarter of the duration of `data`.
    """
    is_across_visits = config.is_across_visits or activeness_weight > 0
    timeout_seconds = RETURN_TIMEOUT_SECONDS if is_across_visits else data.settings.visit_gap_minutes * 60
    return QObjective(
        discount=config.discount,
        activeness_weight=activeness_weight,
        return_timeout_seconds=min(timeout_seconds, np.ptp(data.events.time) / 4),
        is_across_visits=is_across_visits,
        is_warm_started=config.warm_start,
        is_implicit_feedback=data.feedback_type == "choice",
    )


class RankerTransitions(NamedTuple):
    """The rows whose outcome is known, as indices into a `RankerRows`."""

    row_index: Int[np.ndarray, " transitions"]
    next_row_index: Int[np.ndarray, " transitions"]  # the next request's row; arbitrary without `has_next_step`
    reward: Float[np.ndarray, " transitions"]  # the component that the Q-network learns
    has_next_step: Bool[np.ndarray, " transitions"]


def _find_next_marked_rows(
    is_marked: Bool[np.ndarray, " rows"], users: Int[np.ndarray, " rows"]
) -> tuple[Int[np.ndarray, " rows"], Bool[np.ndarray, " rows"]]:
    """Returns the index of the next row with `is_marked` after each row, and whether it exists for the same user."""
    row_count = len(is_marked)
    marked_indices = np.where(is_marked, np.arange(row_count), row_count)
    first_marked_indices = np.minimum.accumulate(marked_indices[::-1])[::-1]
    next_indices = np.append(first_marked_indices[1:], row_count)
    has_next_row = next_indices < row_count
    next_indices = np.where(has_next_row, next_indices, 0)
    return next_indices, has_next_row & (users[next_indices] == users)


def build_ranker_transitions(
    rows: RankerRows, row_indices: Int[np.ndarray, " rows"], now: float, objective: QObjective
) -> RankerTransitions:
    """Returns transitions with DRN's total reward, r_total = r_click + beta * r_active (equation 6).

    Args:
        rows: The training rows.
        row_indices: The rows to use, oldest first.
        now: The end of the observation period, in seconds since 1970. Every row within the return timeout of it is
            dropped, even if its user has returned. Otherwise quick returns would be over-represented.
        objective: Defines the reward and the episodes. After a warm start, the reward omits r_click.
    """
    timeout_seconds = objective.return_timeout_seconds
    row_indices = row_indices[np.argsort(rows.user[row_indices], kind="stable")]
    users = rows.user[row_indices]
    times = rows.time[row_indices]
    is_visit_start = rows.is_visit_start[row_indices]

    next_request_indices, has_next_step = _find_next_marked_rows(~rows.is_same_page[row_indices], users)
    if objective.is_across_visits:
        has_next_step &= times[next_request_indices] - times <= timeout_seconds
    else:
        has_next_step &= ~is_visit_start[next_request_indices]

    next_visit_indices, has_returned = _find_next_marked_rows(is_visit_start, users)
    seconds_to_next_visit = np.minimum(times[next_visit_indices] - times, timeout_seconds)
    absence_seconds = np.where(has_returned, seconds_to_next_visit, timeout_seconds)
    activeness_rewards = compute_activeness_reward(rows.request.activeness[row_indices], absence_seconds)
    rewards = objective.activeness_weight * activeness_rewards
    if not objective.is_warm_started:
        rewards += rows.reward[row_indices]

    transitions = RankerTransitions(
        row_index=row_indices,
        next_row_index=row_indices[next_request_indices],
        reward=rewards.astype(np.float32),
        has_next_step=has_next_step,
    )
    is_outcome_known = now - times >= timeout_seconds
    return take_rows(transitions, is_outcome_known)
