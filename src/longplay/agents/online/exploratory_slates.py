"""Builds a ranker's slates with the exploration strategy that the settings select."""

from typing import NamedTuple, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from longplay.agents.online.exploration import (
    CandidateScores,
    ExplorationStrategy,
    create_alternating_strategy,
    create_boltzmann_strategy,
    create_epsilon_greedy_strategy,
    create_interleaving_strategy,
    sample_slates,
)
from longplay.agents.rankers.ranker import Reranker, RerankerWeights
from longplay.arrays import Array
from longplay.settings import Settings, get_agent_spec
from longplay.settings.algorithms import RankerConfig
from longplay.state.replay import map_batches, take_rows
from longplay.state.transition import apply_request
from longplay.state.types import Catalogue, RequestTiming, State

ONLINE_BATCH_SIZE = 16
# For each request: the user's state before it, its timing, its context codes, and a mask of its allowed items.
OnlineRequests = tuple[State, RequestTiming, np.ndarray, np.ndarray]


class ExploratorySlates(NamedTuple):
    """The sampled slates of a batch of requests."""

    items: Int[np.ndarray, "requests k"]  # 0 after the candidates are exhausted
    scores: Float[np.ndarray, "requests k"]  # the current network's Q
    propensities: Float[np.ndarray, "requests k"]  # conditional on the earlier slots
    explorer_credit: Float[np.ndarray, "requests k"]  # to be passed to `OnlineLearningLoop.record_feedback`
    candidates: Int[np.ndarray, "requests candidates"]


@eqx.filter_jit
def _score_candidates(
    agent: Reranker, explorer_weights: RerankerWeights | None, catalogue: Catalogue, requests: OnlineRequests, k: int
) -> tuple[Int[Array, "requests candidates"], Float[Array, "requests networks candidates"]]:
    """Returns at least `k` candidates for each request, with their Q by `agent` and then by any `explorer_weights`."""
    scoring_agents = [agent]
    if explorer_weights is not None:
        scoring_agents.append(agent.replace_weights(explorer_weights))

    def score_request(state: State, timing: RequestTiming, context: Array, allowed: Array) -> tuple[Array, Array]:
        state = apply_request(state, timing)
        retriever_scores = agent.compute_retriever_scores(catalogue, state, context)
        items = agent.retrieve_candidates(catalogue, retriever_scores, allowed, k)
        scores = []
        for scoring_agent in scoring_agents:
            q_values = scoring_agent.compute_q_values(catalogue, state, context, items)
            scores.append(jnp.where(items > 0, q_values, -jnp.inf))
        return items, jnp.stack(scores)

    return jax.vmap(score_request)(*requests)


def get_ranker_config_class(agent_name: str) -> type[RankerConfig]:
    """Returns the config class of the agent `agent_name`, which must learn online."""
    return cast(type[RankerConfig], get_agent_spec(agent_name).config_class)


def _create_strategy(
    agent_name: str,
    settings: Settings,
    current_scores: CandidateScores,
    explorer_scores: CandidateScores,
    rng: np.random.Generator,
) -> ExplorationStrategy:
    if settings.exploration == "none":
        return create_epsilon_greedy_strategy(current_scores, epsilon=0.0)
    if settings.exploration == "boltzmann":
        return create_boltzmann_strategy(current_scores, settings.temperature)
    if settings.exploration != "dbgd":
        return create_epsilon_greedy_strategy(current_scores, settings.epsilon)
    if get_ranker_config_class(agent_name).alternates_dbgd_slots:
        is_explorer_first = rng.random(len(current_scores)) < 0.5
        return create_alternating_strategy(current_scores, explorer_scores, is_explorer_first)
    return create_interleaving_strategy(current_scores, explorer_scores)


def build_exploratory_slates(
    agent: Reranker,
    explorer_weights: RerankerWeights | None,
    agent_name: str,
    catalogue: Catalogue,
    settings: Settings,
    requests: OnlineRequests,
    k: int,
    rng: np.random.Generator,
) -> ExploratorySlates:
    """Samples one slate for each request.

    Args:
        agent: Retrieves and scores the candidates.
        explorer_weights: The explorer of dueling bandit gradient descent, or None if there is none.
        agent_name: The agent's registered name, whose config class selects the type of interleaving.
        catalogue: The catalogue of `agent`.
        settings: Its `exploration`, `epsilon` and `temperature` define the strategy.
        requests: The states, timings, contexts and allowed items.
        k: The number of slots.
        rng: Samples the slots.
    """
    _, _, contexts, _ = requests

    def score_batch(request_indices: np.ndarray) -> tuple[Array, Array]:
        return _score_candidates(agent, explorer_weights, catalogue, take_rows(requests, request_indices), k)

    candidate_items, scores = map_batches(score_batch, len(contexts), (ONLINE_BATCH_SIZE,))
    current_scores = scores[:, 0].astype(float)
    explorer_scores = scores[:, -1].astype(float)  # without an explorer, these equal `current_scores`
    strategy = _create_strategy(agent_name, settings, current_scores, explorer_scores, rng)
    candidate_indices, propensities, explorer_credit = sample_slates(strategy, candidate_items > 0, k, rng)
    items = np.take_along_axis(candidate_items, candidate_indices, 1)
    return ExploratorySlates(
        items=items * (candidate_indices >= 0),
        scores=np.take_along_axis(current_scores, candidate_indices, 1),
        propensities=propensities,
        explorer_credit=explorer_credit,
        candidates=candidate_items,
    )
