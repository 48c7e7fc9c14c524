"""Features of a user's state that several models take as inputs."""

import jax.numpy as jnp
from jaxtyping import Bool, Float, Int

from longplay.arrays import Array
from longplay.state.transition import split_conditions
from longplay.state.types import Catalogue, State

RECENT_EVENT_COUNT = 32
MAX_ONE_HOT_WIDTH = 40


def compute_smoothed_rate(successes: Array, trials: Array, prior_rate: Array | float, prior_weight: Array) -> Array:
    """Returns `successes / trials`, shrunk towards `prior_rate` by `prior_weight` pseudo-trials."""
    return (successes + prior_weight * prior_rate) / (trials + prior_weight)


def compute_smoothed_logit(probability: Array) -> Array:
    """Returns the log-odds of `probability`, smoothed so that they are finite at 0 and 1."""
    return jnp.log(probability + 1e-4) - jnp.log(1 + 1e-4 - probability)


def get_response_signs(state: State, event_count: int) -> Float[Array, " event_count"]:
    """Returns the latest `event_count` responses in `state`: 1 for a like, -1 for a skip, and 0 for no event."""
    signs = 2 * state.liked[:event_count] - 1
    return signs * (state.steps[:event_count] >= 0)


def get_latest_items(state: State, mask: Bool[Array, " window"], item_count: int) -> Int[Array, " item_count"]:
    """Returns the latest `item_count` known items of `state` within `mask`, latest first and padded with item 0."""
    mask &= state.items > 0
    has_rank = jnp.cumsum(mask) == jnp.arange(1, item_count + 1)[:, None]
    return (has_rank * mask * state.items).sum(1)


def encode_context_features(catalogue: Catalogue, context: Int[Array, " fields"]) -> list[Array]:
    """Encodes each code of `context` as a vector, according to `catalogue.context_fields`.

    A numeric field becomes its bin, scaled between 0 and 1, and a missing-value indicator. A category becomes one-hot.
    """
    features = []
    for code, field in zip(context, catalogue.context_fields, strict=True):
        if field.is_ordered:
            features.append(jnp.stack([code / field.cardinality, code == 0]))
        else:
            features.append(code == jnp.arange(min(field.cardinality, MAX_ONE_HOT_WIDTH)))
    return features


def compute_user_features(state: State) -> Float[Array, " features"]:
    """Returns features of the activity, like rate, leave rate and absences of the user in `state`."""
    event_count, like_count, _ = state.condition_counts[:, 0]
    like_rate = compute_smoothed_rate(like_count, event_count, 0.3, 1)
    recent_event_counts, recent_like_counts = state.decayed_counts.T
    lifetime_features = jnp.stack(
        [
            jnp.log1p(event_count),
            jnp.log1p(state.visit_count),
            compute_smoothed_logit(like_rate),
            state.total_reward / (event_count + 2),
        ]
    )
    leave_rate = compute_smoothed_rate(state.visit_count, event_count, 0.2, 4)
    return jnp.concatenate(
        [
            lifetime_features,
            compute_smoothed_logit(leave_rate)[None],
            jnp.log1p(state.absence_totals / (state.visit_count + 0.5)),
            jnp.log1p(recent_event_counts),
            compute_smoothed_rate(recent_like_counts, recent_event_counts, like_rate, 2) - like_rate,
        ]
    )


def get_event_appeals(catalogue: Catalogue, state: State) -> Float[Array, " window"]:
    """Returns the part of each like in `state` that its item's appeal in `catalogue` explains, and not the user."""
    if catalogue.item_appeals is None:
        return jnp.zeros_like(state.liked)
    return catalogue.item_appeals[state.items]


def compute_topic_affinity(catalogue: Catalogue, state: State) -> Float[Array, "6 topics"]:
    """Returns the affinity of the user in `state` for each topic of `catalogue`.

    The dot product of a row with an item's topics is a feature of the user-item pair. The rows are:

    0. The like rate in excess of the user's overall rate.
    1. The leave rate in excess of the user's overall rate.
    2. The fraction of all the user's events.
    3. The event count in the current visit.
    4. The recency-weighted event count.
    5. The recency-weighted count of likes minus skips.

    The likes are net of `get_event_appeals`.
    """
    # The first axis of the counts is: events, likes, departures.
    overall_counts, *_, topic_counts = split_conditions(catalogue, state.condition_counts)
    appeals = get_event_appeals(catalogue, state)
    observed_counts = topic_counts[1:]
    outcome_counts = overall_counts[1:]
    if catalogue.item_appeals is not None:
        observed_counts -= jnp.outer(jnp.array([1, 0]), appeals @ catalogue.topics[state.items])
        outcome_counts -= jnp.array([1, 0]) * appeals.sum()
    expected_counts = topic_counts[0] * (outcome_counts / (overall_counts[0] + 1e-6))[:, None]
    excess_rates = (observed_counts - expected_counts) / (topic_counts[0] + 8)
    lags = jnp.arange(min(RECENT_EVENT_COUNT, catalogue.window_size))
    response_signs = get_response_signs(state._replace(liked=state.liked - appeals), RECENT_EVENT_COUNT)
    lag_weights = jnp.stack([(lags < state.depth) / 4, 0.7**lags, 0.85**lags * response_signs])
    recent_counts = lag_weights @ catalogue.topics[state.items[:RECENT_EVENT_COUNT]]
    return jnp.concatenate([4 * excess_rates, topic_counts[:1] / (overall_counts[0] + 8), recent_counts])
