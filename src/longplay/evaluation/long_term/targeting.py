"""Tests whether the old recommender knew something about users that the log lacks, which confounds every model.

If it knew only the log, each skip of a tag is bad news, and a user who has only skipped a tag likes it less the more
they have skipped it. If they like it more instead, it was shown to them for a reason that the log does not hold.
"""

import numpy as np
from jaxtyping import Bool, Float, Int

from longplay.arrays import Events, get_positions_in_group
from longplay.learning.confidence_intervals import ConfidenceInterval, compute_ratio_and_error, compute_t_interval
from longplay.logs.splits import sample_rows_by_user
from longplay.scorers.base import TrainingData
from longplay.user_model.controls import EVIDENCE_CONFIDENCE_LEVEL

MAX_TARGETING_EVENTS = 100_000
MAX_TESTED_TOPICS = 16
RECENT_LAG_COUNT = 16  # these latest events are a control, because showing a tag may itself raise its likes for a while
MIN_TOPIC_ROWS = 200


def _sum_earlier_rows(events: Events, values: Float[np.ndarray, "n topics"], lag: int = 0) -> np.ndarray:
    """Returns the sum of `values` over each user's events before each event's page, without the latest `lag`."""
    rows = np.arange(events.row_count)
    first_rows = rows - get_positions_in_group(events.get_first_event_mask())
    stop_rows = np.maximum(rows - get_positions_in_group(~events.is_same_page) - lag, first_rows)
    sums = np.vstack([np.zeros(values.shape[1]), values.cumsum(0)])
    return sums[stop_rows] - sums[first_rows]


def estimate_hidden_targeting(
    events: Events, is_liked: Bool[np.ndarray, " n"], item_topics: Float[np.ndarray, "items topics"]
) -> ConfidenceInterval | None:
    """Returns the change in a topic's like rate for each doubling of a user's earlier skips of it, at 99%.

    Only the `events` of a topic that their user has not yet liked count. The user's responses to other topics, from
    `item_topics` and `is_liked`, are controls. The result is None if there are too few such events.
    """
    is_in_topic = item_topics[:, :MAX_TESTED_TOPICS][events.item] > 0
    event_counts = _sum_earlier_rows(events, is_in_topic)
    older_counts = _sum_earlier_rows(events, is_in_topic, RECENT_LAG_COUNT)
    like_counts = _sum_earlier_rows(events, is_in_topic & is_liked[:, None])
    user_counts, user_likes = _sum_earlier_rows(events, np.column_stack([np.ones(len(is_liked)), is_liked])).T
    like_rates = (user_likes + 4 * is_liked.mean()) / (user_counts + 4)
    excess_rates = (like_counts - event_counts * like_rates[:, None]) / (event_counts + 4)

    users: list[Int[np.ndarray, " m"]] = []
    residuals = []
    for topic in range(is_in_topic.shape[1]):
        rows = np.flatnonzero(is_in_topic[:, topic] & (like_counts[:, topic] == 0) & (user_counts > RECENT_LAG_COUNT))
        if len(rows) < MIN_TOPIC_ROWS:
            continue
        recent_counts = event_counts[rows, topic] - older_counts[rows, topic]
        controls = np.column_stack(
            [
                np.ones(len(rows)),
                np.delete(excess_rates[rows], topic, 1),
                like_rates[rows],
                np.log(user_counts[rows]),
                recent_counts,
                np.log1p(recent_counts),
            ]
        )
        variables = np.column_stack([np.log2(1 + older_counts[rows, topic]), is_liked[rows]])
        residuals.append(variables - controls @ np.linalg.lstsq(controls, variables)[0])
        users.append(events.user[rows])
    if not residuals:
        return None
    skip_residuals, like_residuals = np.vstack(residuals).T
    _, user_indices = np.unique(np.concatenate(users), return_inverse=True)
    products = np.bincount(user_indices, skip_residuals * like_residuals)
    slope, standard_error = compute_ratio_and_error(products, np.bincount(user_indices, skip_residuals**2))
    return compute_t_interval(slope, standard_error, len(products) - 1, EVIDENCE_CONFIDENCE_LEVEL)


def measure_hidden_targeting(data: TrainingData, seed: int) -> ConfidenceInterval | None:
    """Returns `estimate_hidden_targeting` for users of `data` that `seed` samples, or None without skips."""
    if data.feedback_type == "choice":
        return None
    rows = sample_rows_by_user(data.events, MAX_TARGETING_EVENTS, seed)
    item_topics = np.asarray(data.catalogue.topics)
    return estimate_hidden_targeting(data.events.take(rows), data.is_liked[rows], item_topics)
