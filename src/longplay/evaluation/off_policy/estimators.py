"""Off-policy estimators of a target policy's reward, from events that were logged under a stochastic policy.

An episode is a run of rows: one decision, the slots of a list, or the steps of a visit. The equations are those of
Precup et al. (2000), Dudik et al. (2011) and Jiang and Li (2016), with no discount.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from longplay.arrays import get_positions_in_group
from longplay.evaluation.intervals import serialize_interval
from longplay.learning.confidence_intervals import ConfidenceInterval, compute_skewed_mean_interval
from longplay.report.types import Interval

MIN_EFFECTIVE_SAMPLE_SIZE = 100  # of episodes
MIN_MATCHED_EPISODES = 20  # in which every logged action so far equals the target policy's
MIN_EFFECTIVE_REWARDS = 8  # the effective sample size of the weighted rewards
MIN_EVALUATED_USERS = 20
MAX_UNFINISHED_FRACTION = 0.01  # of the target policy's episodes, that may continue after the last evaluated step
MAX_EPISODE_STEPS = 64
MEAN_WEIGHT_TOLERANCE = 0.02  # around 1, in addition to three standard errors
FloatColumn = Float[np.ndarray, " rows"]


class Episodes(NamedTuple):
    """Logged decisions, with the rows of each episode adjacent and in order."""

    user: Int[np.ndarray, " rows"]
    is_episode_start: Bool[np.ndarray, " rows"]
    reward: FloatColumn

    def take(self, rows: np.ndarray) -> Episodes:
        """Returns the decisions at `rows`, which are indices or a mask."""
        return Episodes(*(column[rows] for column in self))


def compute_importance_weights(
    is_episode_start: Bool[np.ndarray, " rows"], ratios: FloatColumn
) -> tuple[FloatColumn, FloatColumn]:
    """Returns the per-decision importance weights (Precup et al., 2000), including and excluding each row's ratio.

    They are the cumulative products of `ratios`, restarted at `is_episode_start`.
    """
    steps = get_positions_in_group(is_episode_start)
    weights = ratios.astype(float)
    previous_weights = np.ones(len(ratios))
    for step in range(1, steps.max(initial=0) + 1):
        rows = np.flatnonzero(steps == step)
        previous_weights[rows] = weights[rows - 1]
        weights[rows] *= previous_weights[rows]
    return weights, previous_weights


def _pad_episode_weights(is_episode_start: np.ndarray, weights: FloatColumn) -> Float[np.ndarray, "episodes steps"]:
    """An episode keeps its last weight after it ends, so that the expected mean weight is 1 at every step."""
    first_rows = np.flatnonzero(is_episode_start)
    last_rows = np.r_[first_rows[1:], len(is_episode_start)] - 1
    max_length = (last_rows - first_rows).max() + 1
    return weights[np.minimum(first_rows[:, None] + np.arange(max_length), last_rows[:, None])]


def compute_effective_sample_size(values: np.ndarray) -> float:
    """Returns Kish's effective sample size of the weights `values`: the count of equal weights with that precision."""
    if not values.any():
        return 0.0
    return float(np.abs(values).sum() ** 2 / np.square(values).sum())


class PolicyOverlap(NamedTuple):
    """How well the logged episodes cover a target policy."""

    supported_steps: int  # the leading steps of an episode for which the weights are reliable
    is_complete: bool  # whether the target policy's episodes end within those steps
    matched: int  # the number of episodes whose first action equals the target policy's
    effective_sample: float  # at the last supported step
    mean_weight: float  # at the last supported step
    declined: str | None  # the reason that no estimate is possible


def _get_unreliable_weights_reason(
    step_weights: Float[np.ndarray, " episodes"], matched_users: Int[np.ndarray, " matched"]
) -> str | None:
    """Checks the `step_weights` of one step. `matched_users` has the user of each episode that matches up to it."""
    episode_count = len(step_weights)
    sample_size = compute_effective_sample_size(step_weights)
    if (
        sample_size < MIN_EFFECTIVE_SAMPLE_SIZE
        or len(matched_users) < MIN_MATCHED_EPISODES
        or len(np.unique(matched_users)) < MIN_EVALUATED_USERS
    ):
        return (
            f"The logged item is this policy's in {len(matched_users):,} of {episode_count:,} cases, an effective "
            f"sample size of {sample_size:.0f}. An estimate needs {MIN_EFFECTIVE_SAMPLE_SIZE}, from "
            f"{MIN_EVALUATED_USERS} users. Log under a policy that is closer to the evaluated one."
        )
    mean_weight = float(step_weights.mean())
    if abs(mean_weight - 1) > MEAN_WEIGHT_TOLERANCE + 3 * step_weights.std() / episode_count**0.5:
        return (
            f"The weights average {mean_weight:.2f} and not 1: the policy shows items that the log had no chance of "
            "showing, or the propensities are wrong."
        )
    return None


def _decline_if_few_rewards(overlap: PolicyOverlap, weighted_rewards: FloatColumn) -> PolicyOverlap:
    sample_size = compute_effective_sample_size(weighted_rewards)
    if sample_size >= MIN_EFFECTIVE_REWARDS:
        return overlap
    reason = (
        f"Only {np.count_nonzero(weighted_rewards)} rewards, as good as {sample_size:.0f}, bear on this policy, "
        f"and it takes {MIN_EFFECTIVE_REWARDS}. Log more."
    )
    return overlap._replace(supported_steps=0, declined=reason)


def compute_policy_overlap(episodes: Episodes, ratios: FloatColumn) -> PolicyOverlap:
    """Returns for how many steps of `episodes` the importance weights from `ratios` are reliable."""
    is_within_limit = get_positions_in_group(episodes.is_episode_start) < MAX_EPISODE_STEPS
    users, is_episode_start, rewards = episodes.take(is_within_limit)
    weights, previous_weights = compute_importance_weights(is_episode_start, ratios[is_within_limit])
    steps = get_positions_in_group(is_episode_start)
    episode_count = int(is_episode_start.sum())
    overlap = PolicyOverlap(
        supported_steps=0,
        is_complete=False,
        matched=int(np.count_nonzero(weights[is_episode_start])),
        effective_sample=0.0,
        mean_weight=0.0,
        declined=None,
    )
    for step, step_weights in enumerate(_pad_episode_weights(is_episode_start, weights).T):
        in_step = steps == step
        max_unfinished_weight = MAX_UNFINISHED_FRACTION * episode_count * overlap.mean_weight
        if step > 0 and previous_weights[in_step].sum() < max_unfinished_weight:
            overlap = overlap._replace(is_complete=True)
            break
        reason = _get_unreliable_weights_reason(step_weights, users[in_step & (weights > 0)])
        if reason and step > 0:
            break
        overlap = overlap._replace(
            effective_sample=compute_effective_sample_size(step_weights), mean_weight=float(step_weights.mean())
        )
        if reason:
            return overlap._replace(declined=reason)
        overlap = overlap._replace(supported_steps=step + 1)
    else:
        overlap = overlap._replace(is_complete=bool(is_within_limit.all()))
    return _decline_if_few_rewards(overlap, (weights * rewards)[steps < overlap.supported_steps])


def compute_estimator_terms(
    episodes: Episodes, ratios: FloatColumn, logged_q: FloatColumn, target_q: FloatColumn
) -> dict[str, Float[np.ndarray, " episodes"]]:
    """Returns each estimator's term for each episode. The terms' mean is the estimate, and their spread its error.

    The estimators are per-decision inverse propensity scoring (IPS) and its self-normalised form (Precup et al.,
    2000), the direct method, and the doubly robust estimator (Dudik et al., 2011; Jiang and Li, 2016).

    Args:
        episodes: The logged decisions.
        ratios: The probability of each logged action under the target policy, divided by its propensity.
        logged_q: A model's Q-value of each logged action.
        target_q: That model's Q-value of the target policy's action.
    """
    _, is_episode_start, rewards = episodes
    weights, previous_weights = compute_importance_weights(is_episode_start, ratios)
    episode_indices = np.cumsum(is_episode_start) - 1
    steps = get_positions_in_group(is_episode_start)
    weighted_rewards = weights * rewards

    # The self-normalised estimate is a ratio at each step, so its terms are linearised by the delta method.
    padded_weights = _pad_episode_weights(is_episode_start, weights)
    mean_weights = padded_weights.mean(axis=0).clip(1e-12)
    step_estimates = np.bincount(steps, weighted_rewards) / len(padded_weights) / mean_weights
    normalised_returns = np.bincount(episode_indices, weighted_rewards / mean_weights[steps])
    weight_corrections = padded_weights @ (step_estimates / mean_weights)
    return {
        "ips": np.bincount(episode_indices, weighted_rewards),
        "self_normalised": normalised_returns - weight_corrections + step_estimates.sum(),
        "direct": target_q[is_episode_start].astype(float),
        "doubly_robust": np.bincount(episode_indices, weights * (rewards - logged_q) + previous_weights * target_q),
    }


def compute_policy_estimates(
    terms: Mapping[str, np.ndarray], users: Int[np.ndarray, " n"], bounds: tuple[float, float] = (-np.inf, np.inf)
) -> dict[str, Interval]:
    """Returns the mean of each estimator's `terms`, with an interval clustered by `users` and clipped to `bounds`.

    The direct method's sampling error omits its model's bias, so its interval includes the doubly robust one.
    """
    intervals = {name: compute_skewed_mean_interval(values, users) for name, values in terms.items()}
    direct = intervals["direct"]
    robust = intervals["doubly_robust"]
    intervals["direct"] = ConfidenceInterval(direct.mean, min(direct.low, robust.low), max(direct.high, robust.high))
    return {name: serialize_interval(interval.clip(*bounds)) for name, interval in intervals.items()}
