"""Exploration strategies, which sample a slate slot by slot from its candidates' scores, with known propensities.

Dueling bandit gradient descent (DBGD; DRN, section 4.5) compares the current network with a perturbed copy, the
explorer, by merging their rankings into one slate.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
import scipy
from jax.flatten_util import ravel_pytree
from jaxtyping import Bool, Float, Int

from longplay.learning.optimizer import polyak_update

CandidateScores = Float[np.ndarray, "requests candidates"]  # -inf for an unavailable candidate
RemainingMask = Bool[np.ndarray, "requests candidates"]  # the available candidates that no earlier slot has taken

DBGD_PERTURBATION_SCALE = 0.1  # DRN's explore coefficient, alpha
DBGD_STEP_SIZE = 0.05  # DRN's exploit coefficient, eta
INTERLEAVING_RANK_EXPONENT = 3


class SlotDistribution(NamedTuple):
    """The distribution from which one slot of each request is sampled.

    Attributes:
        probabilities: Each candidate's probability.
        explorer_credit: How far a reward for each candidate counts for the explorer (1) or the current network (-1).
    """

    probabilities: Float[np.ndarray, "requests candidates"]
    explorer_credit: Float[np.ndarray, "requests candidates"]


ExplorationStrategy = Callable[[int, RemainingMask], SlotDistribution]  # the first argument is the slot's index


class SampledSlates(NamedTuple):
    """The result of `sample_slates`."""

    candidate_indices: Int[np.ndarray, "requests k"]  # -1 after the candidates are exhausted
    propensities: Float[np.ndarray, "requests k"]  # conditional on the earlier slots
    explorer_credit: Float[np.ndarray, "requests k"]


@jax.jit
def create_dbgd_explorer[Weights](weights: Weights, seed: Int[np.ndarray, ""]) -> Weights:
    """Returns the explore network of dueling bandit gradient descent, W + alpha * rand(-1, 1) * W (DRN, equation 7).

    W is the tree `weights`, and `seed` determines the uniform noise.
    """
    flat_weights, unravel = ravel_pytree(weights)
    noise = jax.random.uniform(jax.random.key(seed), flat_weights.shape, minval=-1)
    return unravel(flat_weights * (1 + DBGD_PERTURBATION_SCALE * noise))


def apply_dbgd_update[Weights](weights: Weights, explorer_weights: Weights) -> Weights:
    """Returns `weights + eta * (explorer_weights - weights)`, the dueling bandit gradient descent update.

    DRN's equation 8 is printed as W + eta * explorer, which would inflate the weights each time that an explorer wins.
    """
    return polyak_update(weights, explorer_weights, np.float32(DBGD_STEP_SIZE))


def _compute_greedy_probabilities(scores: CandidateScores, is_remaining: RemainingMask) -> np.ndarray:
    """Returns 1 for each request's remaining candidate with the highest score, and 0 for the others."""
    greedy_indices = np.where(is_remaining, scores, -np.inf).argmax(1)
    is_greedy = np.arange(scores.shape[1]) == greedy_indices[:, None]
    return is_greedy.astype(float)


def create_epsilon_greedy_strategy(scores: CandidateScores, epsilon: float) -> ExplorationStrategy:
    """Returns epsilon-greedy exploration: a uniform choice with probability `epsilon`, else the highest of `scores`."""

    def compute_distribution(slot_index: int, is_remaining: RemainingMask) -> SlotDistribution:
        greedy_probabilities = (1 - epsilon) * _compute_greedy_probabilities(scores, is_remaining)
        remaining_counts = is_remaining.sum(1, keepdims=True).clip(1)
        uniform_probabilities = epsilon * is_remaining / remaining_counts
        return SlotDistribution(greedy_probabilities + uniform_probabilities, np.zeros(scores.shape))

    return compute_distribution


def create_boltzmann_strategy(scores: CandidateScores, temperature: float) -> ExplorationStrategy:
    """Returns Boltzmann exploration: the softmax of `scores / temperature` over the remaining candidates."""

    def compute_distribution(slot_index: int, is_remaining: RemainingMask) -> SlotDistribution:
        logits = np.where(is_remaining, scores / temperature, -1e30)
        return SlotDistribution(scipy.special.softmax(logits, 1), np.zeros(scores.shape))

    return compute_distribution


def create_interleaving_strategy(
    current_scores: CandidateScores, explorer_scores: CandidateScores
) -> ExplorationStrategy:
    """Returns the probabilistic interleave of two rankings (DRN, section 4.5; Hofmann et al., 2011).

    Each slot selects the ranking by `current_scores` or by `explorer_scores` with equal probability, and then a
    candidate with probability proportional to 1 / rank^3. Ranks count only the remaining candidates, because later
    slots would otherwise be almost uniform. The credit is the expectation over which ranking was selected, which has
    less variance than the sampled selection.
    """
    sort_orders = np.argsort(-np.stack([current_scores, explorer_scores]), kind="stable")
    sorted_positions = np.argsort(sort_orders)

    def compute_distribution(slot_index: int, is_remaining: RemainingMask) -> SlotDistribution:
        sorted_ranks = np.take_along_axis(is_remaining[None], sort_orders, -1).cumsum(-1)
        ranks = np.take_along_axis(sorted_ranks, sorted_positions, -1)
        rank_weights = is_remaining / ranks.clip(1) ** INTERLEAVING_RANK_EXPONENT
        current_probabilities, explorer_probabilities = rank_weights / (rank_weights.sum(-1, keepdims=True) + 1e-30)
        probability_sums = current_probabilities + explorer_probabilities
        explorer_credit = (explorer_probabilities - current_probabilities) / (probability_sums + 1e-30)
        return SlotDistribution(probability_sums / 2, explorer_credit)

    return compute_distribution


def create_alternating_strategy(
    current_scores: CandidateScores, explorer_scores: CandidateScores, is_explorer_first: Bool[np.ndarray, " requests"]
) -> ExplorationStrategy:
    """Returns IDQN's interleaving: slots alternate between the top of `current_scores` and of `explorer_scores`.

    `is_explorer_first` marks the requests whose first slot is the explorer's. Where both rankings have the same top
    remaining candidate, the credit is 0.
    """

    def compute_distribution(slot_index: int, is_remaining: RemainingMask) -> SlotDistribution:
        current_probabilities = _compute_greedy_probabilities(current_scores, is_remaining)
        explorer_probabilities = _compute_greedy_probabilities(explorer_scores, is_remaining)
        is_explorer_slot = is_explorer_first if slot_index % 2 == 0 else ~is_explorer_first
        probabilities = np.where(is_explorer_slot[:, None], explorer_probabilities, current_probabilities)
        return SlotDistribution(probabilities, explorer_probabilities - current_probabilities)

    return compute_distribution


def sample_slates(
    strategy: ExplorationStrategy, is_available: RemainingMask, k: int, rng: np.random.Generator
) -> SampledSlates:
    """Samples `k` slots for each request from `strategy` with `rng`, without replacement within `is_available`."""
    request_count = len(is_available)
    request_indices = np.arange(request_count)
    is_remaining = is_available.copy()
    index_columns = []
    propensity_columns = []
    credit_columns = []
    for slot_index in range(k):
        probabilities, explorer_credit = strategy(slot_index, is_remaining)
        cumulative_probabilities = (probabilities * is_remaining).cumsum(1)
        thresholds = rng.random((request_count, 1)) * cumulative_probabilities[:, -1:]
        candidate_indices = (cumulative_probabilities > thresholds).argmax(1)
        has_candidate = is_remaining.any(1)
        index_columns.append(np.where(has_candidate, candidate_indices, -1))
        propensity_columns.append(probabilities[request_indices, candidate_indices] * has_candidate)
        credit_columns.append(explorer_credit[request_indices, candidate_indices] * has_candidate)
        is_remaining[request_indices, candidate_indices] = False
    return SampledSlates(
        candidate_indices=np.column_stack(index_columns),
        propensities=np.column_stack(propensity_columns),
        explorer_credit=np.column_stack(credit_columns),
    )
