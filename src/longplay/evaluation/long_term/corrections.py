"""Corrections to a simulation, from validation events that the evaluated planner's head was not fitted on."""

from typing import NamedTuple, cast

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Float, Int

from longplay.agents.ann.index import ANNIndex
from longplay.agents.ann.search import CandidateBatch, CandidateSearch, RequestBatch
from longplay.agents.base import Agent, Slate
from longplay.arrays import Array, EventOutcomes, Impressions
from longplay.evaluation.off_policy.estimators import MIN_EFFECTIVE_SAMPLE_SIZE
from longplay.learning.likelihoods import LikelihoodFamily, apply_inverse_link, apply_link
from longplay.learning.random_effects import fit_random_effects
from longplay.scorers.design_blocks import build_item_blocks, select_block_rows
from longplay.scorers.selection import SelectionResult
from longplay.state.eligibility import build_eligibility_mask
from longplay.state.replay import map_batches, take_rows
from longplay.state.types import Catalogue, State
from longplay.user_model.controls import ENGAGEMENT_MEMBER_COUNT
from longplay.user_model.engagement import EngagementModel
from longplay.user_model.features import compute_history_features

TOP_PREDICTION_QUANTILE = 0.8  # agents select predictions above it, so those get a calibration slope of their own
MAX_REWEIGHTED_EVENTS = 8192
MAX_MEAN_WEIGHT_ERROR = 0.25  # importance weights average 1, unless the log lacks some of an agent's choices


class RewardCorrection(NamedTuple):
    """An ensemble's terms that are added to the head's linear predictor. Each member omits one fold of the users."""

    family: LikelihoodFamily
    knots: Float[np.ndarray, " 2"]  # the mean predictor, and that at `TOP_PREDICTION_QUANTILE`
    slopes: Float[np.ndarray, "members 2"]
    item_terms: Float[np.ndarray, "members items"]

    def correct_rewards(self, rewards: np.ndarray, items: np.ndarray) -> Float[np.ndarray, "members ..."]:
        """Returns each member's expectation for `items`, for which the head expects `rewards`. Item 0 earns 0."""
        predictors = apply_link(self.family, rewards)
        slope_terms = np.moveaxis(_build_calibration_inputs(predictors, self.knots) @ self.slopes.T, -1, 0)
        return apply_inverse_link(self.family, predictors + slope_terms + self.item_terms[:, items]) * (items > 0)


class PolicyResiduals(NamedTuple):
    """The errors of a simulation on one agent's own choices, as each member of an ensemble estimates them."""

    reward_offsets: Float[np.ndarray, " members"]
    leave_ratios: Float[np.ndarray, " members"]  # of the observed to the predicted probability of leaving


def _build_calibration_inputs(predictors: np.ndarray, knots: np.ndarray) -> Float[np.ndarray, "... 2"]:
    return np.stack([predictors - knots[0], np.maximum(predictors - knots[1], 0)], -1)


def _mark_member_rows(users: Int[np.ndarray, " n"]) -> np.ndarray:
    return users % ENGAGEMENT_MEMBER_COUNT != np.arange(ENGAGEMENT_MEMBER_COUNT)[:, None]


def fit_reward_correction(selection: SelectionResult) -> RewardCorrection:
    """Regresses the validation rewards of `selection` on its head's predictions, and on items, tags and features."""
    validation = selection.validation
    data = validation.data
    family = cast(LikelihoodFamily, data.feedback_type)
    predictors = apply_link(family, selection.validation_outputs)
    knots = np.array([predictors.mean(), np.quantile(predictors, TOP_PREDICTION_QUANTILE)])
    inputs = _build_calibration_inputs(predictors, knots)
    item_blocks = build_item_blocks(data.catalogue)
    blocks = select_block_rows(item_blocks, validation.items)
    rewards = data.scaled_rewards[validation.row_indices]
    fits = [
        fit_random_effects(family, rewards, blocks, inputs, offset=predictors, row_mask=row_mask, sweeps=4)
        for row_mask in _mark_member_rows(data.events.user[validation.row_indices])
    ]
    item_terms = np.stack([fit.intercept + fit.compute_linear_predictor(item_blocks) for fit in fits])
    return RewardCorrection(family, knots, np.stack([fit.dense_weights for fit in fits]), item_terms)


def _choose_item(agent: Agent, catalogue: Catalogue, state: State, context: Array, allowed: Array) -> Slate:
    return agent.recommend(catalogue, state, context, allowed, 1)


@eqx.filter_jit
def _predict_leave_probabilities(
    judge: EngagementModel, catalogue: Catalogue, states: State, contexts: Array, items: Array
) -> Float[Array, "n members 2"]:
    def predict_row(state: State, context: Array, item: Array) -> Array:
        history_features = compute_history_features(catalogue, state)
        forecast = judge.predict_engagement(catalogue, state, context, history_features, item[None], 0.5)
        return jax.nn.sigmoid(forecast.leave_logits[:, 0])

    return jax.vmap(predict_row)(states, contexts, items)


class ReweightedEvents(NamedTuple):
    """The validation events of `selection` that fill a request's first slot with a logged propensity."""

    selection: SelectionResult
    indices: Int[np.ndarray, " n"]  # into the validation sample
    propensities: Float[np.ndarray, " n"]
    has_left: np.ndarray

    @classmethod
    def from_selection(
        cls, selection: SelectionResult, impressions: Impressions | None, outcomes: EventOutcomes
    ) -> ReweightedEvents | None:
        """Returns None if the propensities in `impressions` cannot give any agent enough matches."""
        if impressions is None:
            return None
        rows = selection.validation.row_indices
        is_usable = (impressions.propensity[rows] > 0) & (impressions.position[rows] == 0) & outcomes.is_known[rows]
        indices = np.flatnonzero(is_usable)[:MAX_REWEIGHTED_EVENTS]
        propensities = impressions.propensity[rows[indices]]
        if propensities.sum() < MIN_EFFECTIVE_SAMPLE_SIZE:
            return None
        return cls(selection, indices, propensities, outcomes.has_left[rows[indices]])

    def _compute_weights(self, agent: Agent, ann_index: ANNIndex | None) -> Float[np.ndarray, " n"]:
        validation = self.selection.validation
        data = validation.data
        search = CandidateSearch(agent, data.catalogue, ann_index, allows_repeats=data.eligibility_rules.allows_repeats)
        contexts = data.events.context[validation.row_indices[self.indices]]
        requests = RequestBatch(validation.get_states(self.indices), None, contexts)

        def get_eligibility(request_indices: np.ndarray, candidates: np.ndarray | None) -> np.ndarray:
            return validation.get_eligibility(self.indices[request_indices], candidates)

        def choose_batch(rows: np.ndarray, candidates: CandidateBatch) -> Array:
            allowed = candidates.build_candidate_mask(build_eligibility_mask(candidates.eligibility, 1))
            return search.compiled_functions(_choose_item, (take_rows(requests.states, rows), contexts[rows], allowed))

        items, _ = search.map_requests(choose_batch, requests, get_eligibility, 1, search.batch_sizes[-1:])
        return (items[:, 0] == validation.items[self.indices]) / self.propensities

    def estimate_residuals(
        self, agent: Agent, ann_index: ANNIndex | None, judge: EngagementModel, correction: RewardCorrection
    ) -> PolicyResiduals | None:
        """Returns the importance-weighted errors of `judge` and `correction` on the choices of `agent`.

        Adding them to a simulation gives the doubly robust estimate. The result is None if too few events match.
        """
        weights = self._compute_weights(agent, ann_index)
        has_overlap = weights.sum() ** 2 > MIN_EFFECTIVE_SAMPLE_SIZE * (weights @ weights)
        if not has_overlap or abs(weights.mean() - 1) > MAX_MEAN_WEIGHT_ERROR:
            return None
        validation = self.selection.validation
        data = validation.data
        rows = validation.row_indices[self.indices]
        items = data.events.item[rows]

        def predict_batch(batch: np.ndarray) -> Array:
            states = validation.get_states(self.indices[batch])
            contexts = data.events.context[rows[batch]]
            return _predict_leave_probabilities(judge, data.catalogue, states, contexts, items[batch])

        after_skip, after_like = map_batches(predict_batch, len(rows), (256,)).T
        leave_probabilities = np.where(data.is_liked[rows], after_like, after_skip)
        expected_rewards = correction.correct_rewards(self.selection.validation_outputs[self.indices], items)
        member_weights = weights * _mark_member_rows(data.events.user[rows])
        total_weights = member_weights.sum(1) + 1e-9
        return PolicyResiduals(
            reward_offsets=np.vecdot(member_weights, data.scaled_rewards[rows] - expected_rewards) / total_weights,
            leave_ratios=member_weights @ self.has_left / (np.vecdot(member_weights, leave_probabilities) + 1e-9),
        )
