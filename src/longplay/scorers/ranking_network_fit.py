"""Trains a `RankingNetwork` on validation events, where the members' scores are out of sample."""

import dataclasses
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, PRNGKeyArray

from longplay.arrays import Array
from longplay.learning.optimizer import TrainingSchedule, fit_by_gradient_descent
from longplay.nets.layers import MLP, Standardiser
from longplay.runtime.budget import TimeBudget
from longplay.scorers.base import TrainingData
from longplay.scorers.ensemble import ScorerEnsemble
from longplay.scorers.ranking_features import RankingFeatures
from longplay.scorers.ranking_network import NETWORK_SHORTLIST_SIZE, RankingInputs, RankingNetwork
from longplay.scorers.validation import RANKING_CHUNK_ITEM_COUNT, ValidationSet
from longplay.state.types import Catalogue, State

MIN_NETWORK_EVENTS = 4096  # validation events besides those that the candidates are compared on
MAX_NETWORK_EVENTS = 16_384
NETWORK_HIDDEN_SIZE = 16
NETWORK_BATCH_SIZE = 256
NETWORK_EPOCH_COUNT = 16
SECONDS_PER_MILLION_SCORES = 0.1


class _Shortlists(NamedTuple):
    """The shortlists that contain their event's item."""

    inputs: Float[np.ndarray, "n items inputs"]
    scores: Float[np.ndarray, "n items"]  # by the blend, and very low for the padding
    is_chosen: Bool[np.ndarray, "n items"]


@eqx.filter_jit
def _compute_inputs_and_scores(
    head: ScorerEnsemble, inputs: RankingInputs, catalogue: Catalogue, states: State, contexts: Array, items: Array
) -> tuple[Array, Array]:
    def observe_request(state: State, context: Array, shortlist: Array) -> tuple[Array, Array]:
        member_scores = head.score_members(catalogue, state, context, shortlist)
        return inputs(catalogue, state, shortlist, member_scores), head.sum_member_scores(member_scores)

    return jax.vmap(observe_request)(states, contexts, items)


def _build_shortlists(head: ScorerEnsemble, inputs: RankingInputs, events: ValidationSet) -> _Shortlists:
    items = np.sort(events.get_top_items(head, NETWORK_SHORTLIST_SIZE))
    is_allowed = events.get_allowed_mask(np.arange(len(items)), items) & (np.diff(items, prepend=0) > 0)
    is_chosen = is_allowed & (items == events.items[:, None])
    indices = np.flatnonzero(is_chosen.any(1))
    contexts = events.data.events.context[events.row_indices]

    def observe_batch(catalogue: Catalogue, batch: np.ndarray) -> tuple[Array, Array]:
        return _compute_inputs_and_scores(
            head, inputs, catalogue, events.get_states(batch), contexts[batch], items[batch]
        )

    if not len(indices):
        return _Shortlists(np.zeros(0), np.zeros(0), np.zeros(0))
    input_values, scores = events.map_events(head, observe_batch, indices, (NETWORK_BATCH_SIZE,))
    return _Shortlists(input_values, np.where(is_allowed[indices], scores, np.float32(-1e9)), is_chosen[indices])


def _compute_softmax_loss(network: MLP, _: None, batch: _Shortlists, key: PRNGKeyArray) -> Array:
    log_probabilities = jax.nn.log_softmax(batch.scores + network(batch.inputs)[..., 0])
    return -jnp.sum(log_probabilities, axis=1, where=batch.is_chosen).mean()


def _estimate_seconds(data: TrainingData, event_count: int) -> float:
    score_count = event_count * min(data.catalogue.n_items, RANKING_CHUNK_ITEM_COUNT)
    return 5 + SECONDS_PER_MILLION_SCORES * score_count / 1e6


def add_ranking_network(
    head: ScorerEnsemble,
    data: TrainingData,
    event_mask: Bool[np.ndarray, " events"],
    rng: np.random.Generator,
    budget: TimeBudget,
) -> ScorerEnsemble | None:
    """Returns `head` with a ranking stage, or None if there are too few events or too little time to train one.

    Args:
        head: A blend for implicit feedback.
        data: The whole log.
        event_mask: Marks the events to train on, which the members of `head` must not have been fitted on.
        rng: Samples the events and the initial weights.
        budget: The time limit.
    """
    event_count = min(int(event_mask.sum()), MAX_NETWORK_EVENTS)
    if event_count < MIN_NETWORK_EVENTS or budget.remaining_seconds < _estimate_seconds(data, event_count):
        return None
    inputs = RankingInputs(RankingFeatures.from_training_data(data), tuple(sorted(head.members)))
    events = ValidationSet.from_training_data(data, event_mask, rng, MAX_NETWORK_EVENTS)
    shortlists = _build_shortlists(head, inputs, events)
    if len(shortlists.scores) < NETWORK_BATCH_SIZE:
        return None

    standardiser = Standardiser.from_rows(shortlists.inputs[shortlists.scores > -1e9])
    shortlists = shortlists._replace(inputs=standardiser.transform_on_host(shortlists.inputs))
    step_count = NETWORK_EPOCH_COUNT * len(shortlists.scores) // NETWORK_BATCH_SIZE
    network, _ = fit_by_gradient_descent(
        _compute_softmax_loss,
        MLP.initialize(rng, (shortlists.inputs.shape[-1], NETWORK_HIDDEN_SIZE, 1)),
        shortlists,
        TrainingSchedule(step_count, NETWORK_BATCH_SIZE, learning_rate=5e-3, weight_decay=0.3),
        rng,
        budget=budget,
        label="Fitting the ranking stage",
    )
    return dataclasses.replace(head, ranking_network=RankingNetwork(inputs, standardiser, network))
