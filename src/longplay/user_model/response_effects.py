"""The permutation checks for an effect of items on later responses.

A fixed taste makes a history informative, but not its order. So an effect counts if the logged order of events fits
held-out users better than a permuted one. A trend in the responses alone, whatever was shown, does not count.
"""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from longplay.arrays import Array
from longplay.learning.confidence_intervals import ConfidenceInterval, compute_mean_interval
from longplay.learning.likelihoods import compute_negative_log_likelihood
from longplay.logs.splits import sample_rows_by_user
from longplay.scorers.aftereffects import AftereffectScorer, EventWindow, get_primary_groups
from longplay.scorers.aftereffects_fit import AFTEREFFECTS_MEMBER, build_windows
from longplay.scorers.base import TrainingData, map_logged_rows
from longplay.scorers.dynamics import DYNAMICS_MEMBER
from longplay.scorers.response_model import ResponseModel
from longplay.state.replay import map_batches, take_rows
from longplay.state.types import Catalogue, State
from longplay.user_model.controls import EVIDENCE_CONFIDENCE_LEVEL

MAX_CHECKED_ROWS = 40_000
PERMUTATION_COUNT = 61
MAX_CHECKED_WINDOW_EVENTS = 400_000
WINDOW_PERMUTATION_COUNT = 3
MIN_ORDER_GAIN_NATS = 0.0002  # a smaller effect would not repay the simulation


def permute_history(state: State, draws: Float[Array, " window"]) -> State:
    """Returns `state` with its items permuted among events with the same response, in the order of uniform `draws`."""
    strata = jnp.where(state.steps >= 0, state.liked, 2)
    permuted_items = state.items[jnp.argsort(strata + draws / 2)]
    return state._replace(items=state.items.at[jnp.argsort(strata)].set(permuted_items))


def _predict_both_orders(
    parameters: tuple[ResponseModel, Array], catalogue: Catalogue, state: State, contexts: Array, items: Array
) -> Float[Array, "n 2"]:
    """Returns a response model's predictors as logged and under the placebo."""
    scorer, all_draws = parameters
    permuted_state = permute_history(state, all_draws[(state.user + state.step) % PERMUTATION_COUNT])

    def predict(history: Array) -> Array:
        return scorer.score_page(catalogue, state._replace(items=history), jnp.atleast_2d(contexts), items)

    return jax.vmap(predict, out_axes=1)(jnp.stack([state.items, permuted_state.items]))


def measure_prediction_gain(data: TrainingData, scorer: ResponseModel, rng: np.random.Generator) -> ConfidenceInterval:
    """Returns the log-likelihood, in nats for each held-out row of `data`, that `scorer` loses under the placebo."""
    rows = sample_rows_by_user(data.events, MAX_CHECKED_ROWS, int(rng.integers(2**31)))
    draws = rng.random((PERMUTATION_COUNT, data.catalogue.window_size), np.float32)
    data = data._replace(item_timeline=None)
    predictors = np.empty((len(rows), 2))
    halves = data.events.user[rows] % 2
    for half in np.unique(halves):
        parameters = (scorer.select_half(1 - half), draws)
        predictors[halves == half] = map_logged_rows(
            _predict_both_orders, parameters, data, rows[halves == half], is_page=scorer.features.is_page
        )
    losses = compute_negative_log_likelihood(scorer.family, predictors, data.scaled_rewards[rows, None])
    if scorer.family == "real":
        losses /= 2 * losses[:, 0].mean() + 1e-9  # by the residual variance
    return compute_mean_interval(losses[:, 1] - losses[:, 0], data.events.user[rows], EVIDENCE_CONFIDENCE_LEVEL)


def shuffle_windows(windows: EventWindow, rng: np.random.Generator) -> EventWindow:
    """Returns `windows` with the events of each in random order. An item keeps its reward."""
    order = np.argsort(rng.random(windows.items.shape) - windows.is_event)
    return EventWindow(*(np.take_along_axis(column, order, 1) for column in windows))


@eqx.filter_jit
def _compute_window_losses(scorer: AftereffectScorer, windows: EventWindow) -> Float[Array, "n members"]:
    return jax.vmap(scorer.compute_window_losses)(windows)


def measure_window_gain(data: TrainingData, scorer: AftereffectScorer, rng: np.random.Generator) -> ConfidenceInterval:
    """Returns the held-out gain from the aftereffects of `scorer` that depend on items, minus that in shuffled windows.

    It is in nats for each event of `data`. Shuffling alone can change a gain, because the old recommender reacted to
    likes, so the result is capped at the gain itself.
    """
    sample = data.select_events(sample_rows_by_user(data.events, MAX_CHECKED_WINDOW_EVENTS, int(rng.integers(2**31))))
    item_groups = np.asarray(eqx.filter_jit(get_primary_groups)(scorer.features, data.catalogue, None))
    logged_windows, users = build_windows(sample.events, sample.scaled_rewards, item_groups, data.catalogue.window_size)
    null_scorer = scorer.remove_item_aftereffects(sample.events.item)

    def measure_gains(windows: EventWindow) -> Float[np.ndarray, " windows"]:
        def measure_batch(rows: np.ndarray) -> np.ndarray:
            batch = take_rows(windows, rows)
            return np.subtract(_compute_window_losses(null_scorer, batch), _compute_window_losses(scorer, batch))

        return map_batches(measure_batch, len(users), (64,))[np.arange(len(users)), 1 - users % 2]

    placebo_gains = [measure_gains(shuffle_windows(logged_windows, rng)) for _ in range(WINDOW_PERMUTATION_COUNT)]
    logged_gains = measure_gains(logged_windows)
    intervals = [
        compute_mean_interval(gains * len(users) / sample.events.row_count, users, EVIDENCE_CONFIDENCE_LEVEL)
        for gains in (logged_gains, logged_gains - np.mean(placebo_gains, 0))
    ]
    return min(intervals, key=lambda interval: interval.low)


# By the name of each response model, in the order of preference among equally accurate ones.
ORDER_GAIN_FUNCTIONS: dict[str, Callable[[TrainingData, Any, np.random.Generator], ConfidenceInterval]] = {
    AFTEREFFECTS_MEMBER: measure_window_gain,
    DYNAMICS_MEMBER: measure_prediction_gain,
}


def build_order_check(gain: ConfidenceInterval) -> dict[str, Any]:
    """Returns the response head's entries in report.json, from a `gain` of `ORDER_GAIN_FUNCTIONS`."""
    return {"items_matter": gain.low > 0 and gain.mean > MIN_ORDER_GAIN_NATS, "order_gain_nats": gain.as_dict()}
