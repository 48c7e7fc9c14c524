"""Count-based scorers: an item's popularity among all users, and a user's repeated items."""

import dataclasses
from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from longplay.arrays import Array, FeedbackType, get_positions_in_group
from longplay.learning.likelihoods import apply_link
from longplay.learning.random_effects import estimate_prior_variance
from longplay.nets.layers import to_device_float32
from longplay.scorers.base import (
    FitContext,
    FitResult,
    ItemSelection,
    Scorer,
    TrainingData,
    compute_recency_weights,
    scatter_add,
    select_item_rows,
)
from longplay.scorers.ensemble import ScorerEnsemble
from longplay.scorers.hyperparameter_search import search_hyperparameters
from longplay.settings.algorithms import ScorerConfig
from longplay.state import item_states
from longplay.state.features import compute_smoothed_rate
from longplay.state.transition import ITEM_HALF_LIVES, compute_decayed_item_counts
from longplay.state.types import Catalogue, State

REPEAT_RECENCY_DECAY = 0.9
MAX_PRIOR_EVENT_COUNT = 200  # bounds the shrinkage of an item's mean reward towards the global mean
# The windows that `recent` selects from, starting with its default.
RECENT_WINDOWS = (
    item_states.DAY_WINDOW,
    item_states.HOUR_WINDOW,
    item_states.SIX_HOUR_WINDOW,
    item_states.WEEK_WINDOW,
    item_states.MONTH_WINDOW,
)


def _smooth_log_counts(recent_counts: Array, long_term_counts: Array) -> Array:
    return recent_counts.__array_namespace__().log(recent_counts + 0.02 * long_term_counts + 0.5)


class PopularityScorer(Scorer):
    """Gives every user the same `scores`."""

    scores: Float[Array, " items"]

    def __call__(self, catalogue: Catalogue, state: State, context: Array, items: ItemSelection) -> Array:
        return select_item_rows(self.scores, items)


class LivePopularityScorer(Scorer):
    """Scores an item by its current counters: its likes with implicit feedback, and otherwise its mean reward.

    Attributes:
        window: An index into `item_states.WINDOW_SECONDS`. Its estimate is shrunk towards the lifetime's.
        prior_event_count: The pseudo-events of that shrinkage, and of the lifetime's towards the mean of all items.
        feedback_type: Selects the statistic and the link function.
        trained_scores: With implicit feedback, the scores at the end of training. Those of a new item are its prior.
        new_item_weights: 1 for an item that was added after training, and otherwise 0.
    """

    window: Int[Array, ""]
    prior_event_count: Float[Array, ""]
    feedback_type: FeedbackType = eqx.field(static=True)
    trained_scores: Float[Array, " items"] | None = None
    new_item_weights: Float[Array, " items"] | None = None

    @property
    def reads_item_states(self) -> bool:
        return True

    def reset_new_items(
        self, is_new: Bool[np.ndarray, " items"], release_minutes: Int[np.ndarray, " items"]
    ) -> LivePopularityScorer:
        """Returns a copy that adds the prior of each item with `is_new` to its likes. `release_minutes` is unused."""
        if self.trained_scores is None:
            return self
        return dataclasses.replace(self, new_item_weights=to_device_float32(is_new))

    def __call__(self, catalogue: Catalogue, state: State, context: Array, items: ItemSelection) -> Array:
        states = catalogue.get_item_states(items)
        if self.feedback_type == "choice":
            scores = _smooth_log_counts(states.like_counts[:, self.window], states.like_counts[:, -1])
            if self.new_item_weights is None:
                return scores
            prior_counts = select_item_rows(self.new_item_weights, items) * jnp.exp(
                select_item_rows(self.trained_scores, items)
            )
            return jnp.log(jnp.exp(scores) + prior_counts)
        prior_count = self.prior_event_count
        lifetime_means = compute_smoothed_rate(
            states.reward_sums[:, -1], states.event_counts[:, -1], states.mean_reward, prior_count
        )
        window_means = compute_smoothed_rate(
            states.reward_sums[:, self.window], states.event_counts[:, self.window], lifetime_means, prior_count
        )
        is_lifetime = self.window == item_states.LIFETIME_WINDOW
        return apply_link(self.feedback_type, jnp.where(is_lifetime, lifetime_means, window_means))


class RepeatItemScorer(Scorer):
    """Scores the user's liked items by recency and frequency. In an ensemble it models repeat consumption."""

    def __call__(self, catalogue: Catalogue, state: State, context: Array, items: ItemSelection) -> Array:
        like_weights = compute_recency_weights(state, REPEAT_RECENCY_DECAY)
        item_weights = scatter_add(catalogue, state.items, like_weights, items)
        return (item_weights > 0) + jnp.log1p(item_weights)

    def get_sparse_candidates(self, catalogue: Catalogue, state: State) -> Array:
        """Returns no items, because candidate generation adds those of `state` wherever repeats are allowed."""
        return state.items[:0]


def _compute_relative_ages(data: TrainingData) -> Float[np.ndarray, " events"]:
    """Returns each event's age as a fraction of the log's time span or, without timestamps, of its user's history."""
    events = data.events
    if data.has_timestamps:
        return (events.time.max() - events.time) / max(np.ptp(events.time), 1)
    later_event_counts = get_positions_in_group(events.get_last_event_mask()[::-1])[::-1]
    history_lengths = np.bincount(events.user)[events.user]
    return later_event_counts / history_lengths


def compute_popularity_scores(data: TrainingData, half_life_index: int = 0) -> Float[np.ndarray, " items"]:
    """Computes each item's non-personalised score.

    Args:
        data: The events to count.
        half_life_index: Selects the time decay from `ITEM_HALF_LIVES`. Index 0 gives the long-term statistics, towards
            which the others are shrunk.

    Returns:
        Smoothed log counts with implicit feedback. Otherwise empirical Bayes mean rewards, on the scale of the linear
        predictor.
    """
    ages = _compute_relative_ages(data)
    counters = compute_decayed_item_counts(data.catalogue.n_items, data.events.item, data.scaled_rewards, ages)
    long_term_counts = counters.event_counts[0]
    recent_counts = counters.event_counts[half_life_index]
    if data.feedback_type == "choice":
        return _smooth_log_counts(recent_counts, long_term_counts)

    prior_event_count = _estimate_prior_event_count(data)
    global_mean = data.scaled_rewards.mean()
    item_means = compute_smoothed_rate(counters.reward_sums[0], long_term_counts, global_mean, prior_event_count)
    if half_life_index != 0:
        recent_reward_sums = counters.reward_sums[half_life_index]
        item_means = compute_smoothed_rate(recent_reward_sums, recent_counts, item_means, prior_event_count)
    return apply_link(data.feedback_type, item_means)


def _estimate_prior_event_count(data: TrainingData) -> float:
    """Returns the empirical Bayes pseudo-event count that shrinks an item's mean reward towards the global mean."""
    rewards = data.scaled_rewards
    event_counts = np.bincount(data.events.item, minlength=data.catalogue.n_items)
    reward_sums = np.bincount(data.events.item, rewards, minlength=data.catalogue.n_items)
    noise_variance = max(rewards.var(), 1e-6)
    residual_sums = reward_sums - rewards.mean() * event_counts
    item_variance = estimate_prior_variance(residual_sums / noise_variance, event_counts / noise_variance)
    return noise_variance / max(item_variance, noise_variance / MAX_PRIOR_EVENT_COUNT)


def build_popularity_scorer(data: TrainingData, half_life_index: int = 0) -> PopularityScorer:
    """Returns a scorer of the popularity in `data`, decayed at the half-life `ITEM_HALF_LIVES[half_life_index]`."""
    return PopularityScorer(to_device_float32(compute_popularity_scores(data, half_life_index)))


def _build_live_scorer(data: TrainingData, window: float) -> LivePopularityScorer:
    window_index = jax.device_put(np.int32(window))
    if data.feedback_type != "choice":
        prior_event_count = to_device_float32(_estimate_prior_event_count(data))
        return LivePopularityScorer(window_index, prior_event_count, data.feedback_type)
    assert data.catalogue.item_states is not None
    like_counts = np.asarray(data.catalogue.item_states.like_counts)
    trained_scores = to_device_float32(_smooth_log_counts(like_counts[:, int(window)], like_counts[:, -1]))
    return LivePopularityScorer(window_index, to_device_float32(0), "choice", trained_scores)


def _uses_item_states(data: TrainingData, fit_context: FitContext) -> bool:
    """A refit keeps the form of the previous scorer, for which the weights of its head were fitted."""
    if fit_context.previous_result is None:
        return data.has_timestamps
    return fit_context.previous_result.scorer.reads_item_states


def fit_popularity(data: TrainingData, fit_context: FitContext, config: ScorerConfig) -> FitResult:
    """Fits the long-term popularity in `data`. It has no hyperparameters."""
    if _uses_item_states(data, fit_context):
        return FitResult(_build_live_scorer(data, item_states.LIFETIME_WINDOW))
    return FitResult(build_popularity_scorer(data))


def fit_recent_popularity(data: TrainingData, fit_context: FitContext, config: ScorerConfig) -> FitResult:
    """Fits the recent popularity in `data`, and tunes its window on the validation score of `fit_context`.

    Without timestamps it tunes a half-life instead, as a fraction of each user's history.
    """
    if _uses_item_states(data, fit_context):
        build_live_scorer = partial(_build_live_scorer, data)
        best_values = search_hyperparameters(fit_context, build_live_scorer, window=RECENT_WINDOWS)
        return FitResult(build_live_scorer(**best_values), best_values)

    def build_scorer(half_life: float) -> PopularityScorer:
        return build_popularity_scorer(data, half_life_index=int(half_life))

    best_values = search_hyperparameters(fit_context, build_scorer, half_life=tuple(range(1, len(ITEM_HALF_LIVES))))
    return FitResult(build_scorer(**best_values), best_values)


def build_most_liked_head(
    like_counts: Float[np.ndarray, " items"], mean_reward_by_outcome: Float[Array, " 2"], *, is_live: bool
) -> ScorerEnsemble:
    """Returns an ensemble that ranks items by their fraction of all likes.

    Args:
        like_counts: Each item's likes in training.
        mean_reward_by_outcome: The mean reward of a skip and of a like.
        is_live: Whether to read the like counts from the catalogue's item states instead.
    """
    scorer: Scorer
    if is_live:
        window_index = jax.device_put(np.int32(item_states.LIFETIME_WINDOW))
        scorer = LivePopularityScorer(window_index, to_device_float32(0), "choice")
    else:
        scorer = PopularityScorer(to_device_float32(np.log(like_counts + 0.5)))
    return ScorerEnsemble(
        members={"popularity": scorer},
        weights={"popularity": to_device_float32(1.0)},
        bias=to_device_float32(0.0),
        mean_reward_by_outcome=mean_reward_by_outcome,
        feedback_type="choice",
    )
