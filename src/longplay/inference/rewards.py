"""The expected rewards of (user, item) rows, each from the events before it."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from longplay.arrays import Array
from longplay.scorers.base import score_request_rows
from longplay.scorers.ensemble import ScorerEnsemble
from longplay.state.request_rows import RequestRows, map_request_rows
from longplay.state.types import Catalogue, State


def _compute_log_probabilities(
    parameters: tuple[ScorerEnsemble, Any], catalogue: Catalogue, state: State, context: Array, items: Array
) -> Array:
    """Returns the log probability that each of `items` is the next item.

    `items` have their own states. The other items, which only normalise, have the states in `parameters`.
    """
    head, catalogue_item_states = parameters
    scores = head(catalogue.replace_item_states(catalogue_item_states), state, context, None)
    is_listed = catalogue.is_listed_item(jnp.arange(len(scores)))
    if catalogue.item_states is not None and catalogue.item_states.item_indices is not None:
        scores = scores.at[items].set(head(catalogue, state, context, items))
        is_listed = is_listed.at[items].set(items > 0)
    return jax.nn.log_softmax(jnp.where(is_listed, scores, -1e9))[items]


def predict_expected_rewards(head: ScorerEnsemble, catalogue: Catalogue, rows: RequestRows) -> Float[np.ndarray, " n"]:
    """Returns `head`'s expected reward for each of `rows`, in units of the reward scale of `catalogue`."""
    if head.feedback_type != "choice":
        return head.reward(score_request_rows(head, catalogue, rows, "Predicting").astype(float))
    if not head.reads_item_states and not head.has_request_dependent_member:
        rows = rows._replace(request_indices=rows.state_indices, contexts=0 * rows.contexts)
    parameters = (head, catalogue.item_states)
    log_probabilities = map_request_rows(
        _compute_log_probabilities, parameters, catalogue, rows, reads_all_items=True, label="Predicting"
    )
    return np.exp(log_probabilities.astype(float)) * float(np.asarray(head.mean_reward_by_outcome)[1])
