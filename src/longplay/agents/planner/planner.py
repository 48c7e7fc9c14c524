"""The planner, which ranks by: immediate reward + P(stay) x V(next state) + effect on return x value of a visit."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Bool, Float, Int

from longplay.agents.base import MAX_PLANNED_SLOTS, Agent, CandidateMask, IndexableAgent, Slate
from longplay.agents.planner.lookahead import Lookahead
from longplay.agents.planner.myopic import advance_position, complete_slate, create_myopic_agent, select_planned_values
from longplay.agents.planner.retrieval import (
    RetrievedCandidates,
    compute_retrieval_predictors,
    count_candidate_topics,
    estimate_reward_at_rank,
    select_candidate_indices,
)
from longplay.agents.planner.value import (
    ValueFunction,
    average_over_outcomes,
    compute_value_features,
    compute_value_scale,
)
from longplay.arrays import Array
from longplay.scorers.base import ItemSelection, select_item_rows
from longplay.state.transition import apply_feedback, apply_request
from longplay.state.types import Catalogue, ItemResponse, RequestTiming, State
from longplay.user_model.engagement import EngagementModel, compute_pessimistic_mean
from longplay.user_model.features import compute_history_features

BASELINE_ITEM_SAMPLE_SIZE = 256  # items from which the catalogue's mean leave effect is estimated


class VisitStatistics(NamedTuple):
    """The typical timing and length of a visit, and how far visits deplete the catalogue."""

    step_seconds: Float[Array, ""]  # between two consecutive steps
    mean_item_count: Float[Array, ""]  # of a visit under the planner's policy
    # The fraction of the horizon within which visits compete for the same items. It is below 1 if items are replaced.
    depletion_fraction: Float[Array, ""] | float = 1.0
    step_cap: Int[Array, ""] | None = None  # the number of steps at which the log's visits are cut


class SlotState(NamedTuple):
    """The state of a partially filled slate, at its next slot."""

    state: State  # as if the user had responded to the earlier slots
    context: Array
    is_remaining: Bool[Array, " candidates"]  # the candidates that no earlier slot has used
    leave_logit_offset: Float[Array, ""]  # what the earlier slots of the same page add to the logit of leaving


class CandidateValues(NamedTuple):
    """The value of each candidate in one slot, and intermediate results. The first three fields sum to the score."""

    immediate_reward: Float[Array, " candidates"]
    stay_value: Float[Array, " candidates"]
    return_value: Float[Array, " candidates"]
    like_probability: Float[Array, " candidates"]
    stay_probabilities: Float[Array, "candidates 2"]  # after a skip and after a like
    next_state_values: Float[Array, " 2"]  # after a skip and after a like
    leave_logit_offset: Float[Array, " candidates"]  # relative to the mean of the remaining candidates
    history_features: Array
    value_scale: Float[Array, ""]
    value_features: Array


class _PlannedSlots(NamedTuple):
    """The sequentially filled slots of a slate, with two of the terms of their scores."""

    items: Int[Array, " slots"]
    scores: Float[Array, " slots"]
    immediate_rewards: Float[Array, " slots"]
    return_values: Float[Array, " slots"]


class Planner(IndexableAgent):
    """Retrieves candidates, and fills each slot with the one of highest long-term value by one-step lookahead."""

    engagement_model: EngagementModel
    value_function: ValueFunction
    visit_statistics: VisitStatistics
    pessimism: Float[Array, ""]  # the weight of the ensemble's disagreement in `compute_pessimistic_mean`
    horizon_days: Float[Array, ""]  # the period within which a user's return counts
    candidate_count: int = eqx.field(static=True)
    is_page: bool = eqx.field(static=True)  # whether a slate is shown at once, not as a feed of single items
    allows_repeats: bool = eqx.field(static=True)
    lookahead: Lookahead | None = None  # the value through later responses, if items change those too

    @property
    def can_replace_head(self) -> bool:
        return True

    @property
    def index_topic_count(self) -> int:
        return count_candidate_topics(self.candidate_count)

    def build_myopic_agent(self) -> Agent:
        """Returns the agent that ranks by the same head, with the future switched off."""
        step_seconds = self.visit_statistics.step_seconds
        return create_myopic_agent(self.head, step_seconds, self.candidate_count, is_page=self.is_page)

    def compute_attribution_scores(self, catalogue: Catalogue, state: State, context: Array, items: Array) -> Array:
        """Returns the head's scores of `items` plus the log odds of staying."""
        head_scores = self.head(catalogue, state, context, items)
        history_features = compute_history_features(catalogue, state)
        prediction = self.engagement_model.predict_engagement(catalogue, state, context, history_features, items, 0.5)
        return head_scores - prediction.leave_logits.mean((0, 2))

    def compute_retrieval_features(self, catalogue: Catalogue, items: ItemSelection) -> Float[Array, "2 n"]:
        """Returns the leave risk of each of `items`, as a multiple of the baseline, and its effect on returning."""
        stay_head = self.engagement_model.stay_head
        return_head = self.engagement_model.return_head
        visit_length = self.visit_statistics.mean_item_count

        sample_items, sample_weights = catalogue.sample_items(BASELINE_ITEM_SAMPLE_SIZE)
        leave_effects = stay_head.compute_item_leave_effects(items)
        baseline_effect = stay_head.compute_item_leave_effects(sample_items) @ sample_weights / sample_weights.sum()
        relative_leave_risks = jnp.exp(leave_effects - baseline_effect)

        mean_return_effects = select_item_rows(return_head.item_return_effects.T, items).mean(1)
        gated_return_effects = return_head.item_effect_gate * mean_return_effects
        pooling_weight = return_head.compute_pooling_weight(visit_length, 1 / visit_length)
        return jnp.stack([relative_leave_risks, gated_return_effects * pooling_weight])

    def _compute_reward_weights(
        self, catalogue: Catalogue, state: State, rewards: Array, allowed: Array
    ) -> tuple[Float[Array, " 2"], Float[Array, ""]]:
        """Returns the weights of the retrieval features in units of reward, and the value of one additional visit."""
        return_head = self.engagement_model.return_head
        visit_length = self.visit_statistics.mean_item_count
        history_features = compute_history_features(catalogue, state)
        if self.head.feedback_type == "choice":
            reward_weights = jnp.zeros(2)
            visit_reward = self.head.mean_reward_by_outcome[1] * visit_length
            return_probability = return_head.compute_return_probability(history_features, self.horizon_days)
            return reward_weights, visit_reward * return_probability

        # Without repeats, an additional visit earns only the rewards of the items that the other visits leave.
        visit_count: Array | int
        if self.allows_repeats:
            visit_count = 1
        else:
            depletion_days = self.horizon_days * self.visit_statistics.depletion_fraction
            visit_count = jnp.maximum(return_head.compute_expected_visits(history_features, depletion_days), 1)
        ranks = jnp.stack([visit_count * visit_length, visit_length])
        marginal_reward, current_reward = jax.vmap(estimate_reward_at_rank, (None, None, 0))(rewards, allowed, ranks)
        visit_reward = marginal_reward * visit_length
        visit_value = visit_reward * return_head.compute_return_probability(history_features, self.horizon_days)
        return jnp.stack([-current_reward / 2, visit_value]), visit_value

    def compute_retrieval_weights(
        self, catalogue: Catalogue, state: State, linear_predictors: Float[Array, " n"]
    ) -> Float[Array, " 2"]:
        rewards = self.head.reward(linear_predictors)
        all_allowed = jnp.ones(len(linear_predictors), bool)
        reward_weights, _ = self._compute_reward_weights(catalogue, state, rewards, all_allowed)
        # The reward is linearised at approximately the score of the lowest-ranked candidates.
        top_linear_predictors, _ = jax.lax.top_k(linear_predictors, len(linear_predictors) // 8)
        cutoff = top_linear_predictors[-1]
        reward_slope = jax.grad(self.head.reward)(cutoff)
        reward_weights = reward_weights.at[1].multiply(
            self._compute_return_effect_probability(self.head.reward(cutoff))
        )
        return reward_weights / reward_slope.clip(1e-4)

    def _compute_return_effect_probability(self, rewards: Array) -> Array | float:
        """Returns the probability that an item with each of the expected `rewards` has its effect on returning."""
        if self.engagement_model.return_head.is_conditional_on_like:
            return self.head.compute_like_probability(rewards)
        return 1.0

    def retrieve_candidates(
        self, catalogue: Catalogue, state: State, context: Array, candidate_mask: CandidateMask
    ) -> tuple[RetrievedCandidates, Array]:
        """Returns the candidates of a request, and the head's linear predictor for each item of `candidate_mask`."""
        linear_predictors = compute_retrieval_predictors(self.head, catalogue, state, context, candidate_mask)
        features = self.compute_retrieval_features(catalogue, candidate_mask.items)
        rewards = self.head.reward(linear_predictors)
        reward_weights, visit_value = self._compute_reward_weights(catalogue, state, rewards, candidate_mask.is_allowed)
        return_values = reward_weights[1] * features[1] * self._compute_return_effect_probability(rewards)
        retrieval_scores = rewards + reward_weights[0] * features[0] + return_values
        indices = select_candidate_indices(
            catalogue, state, rewards, retrieval_scores, candidate_mask, self.candidate_count
        )

        items = candidate_mask.get_items(indices)
        static_linear_predictors = self.head.compute_static_scores(
            catalogue, state, context, items, linear_predictors[indices]
        )
        relative_leave_risks = features[0, indices]
        leave_risk_discount = 1 / jnp.maximum(relative_leave_risks, 1)
        candidates = RetrievedCandidates(items, static_linear_predictors, leave_risk_discount, visit_value)
        return candidates, linear_predictors

    def compute_candidate_values(
        self, catalogue: Catalogue, candidates: RetrievedCandidates, slot: SlotState
    ) -> CandidateValues:
        """Returns the three terms of the score of each of `candidates` in `slot`."""
        head = self.head
        engagement_model = self.engagement_model
        is_implicit = head.feedback_type == "choice"

        contextual_scores = head.compute_contextual_scores(catalogue, slot.state, slot.context, candidates.items)
        immediate_reward = head.reward(candidates.static_linear_predictors + contextual_scores)
        if is_implicit:
            like_probability = jnp.ones_like(immediate_reward)
        else:
            like_probability = head.compute_like_probability(immediate_reward)

        history_features = compute_history_features(catalogue, slot.state)
        forecast = engagement_model.predict_engagement(
            catalogue, slot.state, slot.context, history_features, candidates.items, like_probability
        )
        member_stay_probabilities = jax.nn.sigmoid(-forecast.leave_logits - slot.leave_logit_offset)
        stay_probabilities = compute_pessimistic_mean(member_stay_probabilities, self.pessimism)

        # The scaler has one more column than the history features.
        standardised_history = engagement_model.stay_head.history_scaler(jnp.append(history_features, 0))[:-1]
        step = slot.state.step
        if self.visit_statistics.step_cap is not None:  # V is not trained beyond the cap
            step %= self.visit_statistics.step_cap
        value_features = compute_value_features(step, standardised_history, slot.is_remaining.sum())
        if is_implicit:
            value_scale = head.mean_reward_by_outcome[1]  # every step earns this, whichever item is chosen
        else:
            value_scale = compute_value_scale(immediate_reward * candidates.leave_risk_discount * slot.is_remaining)
        next_state_values = value_scale * self.value_function(value_features)
        stay_value = average_over_outcomes(stay_probabilities * next_state_values, like_probability)

        leave_probability = 1 - average_over_outcomes(stay_probabilities, like_probability)
        visit_length = self.visit_statistics.mean_item_count
        pooling_weight = engagement_model.return_head.compute_pooling_weight(visit_length, leave_probability)
        return_effects = compute_pessimistic_mean(forecast.return_effects, self.pessimism)
        return_value = return_effects * pooling_weight * candidates.visit_value

        if is_implicit:  # an item has long-term effects only if the user chooses it
            choice_probability = immediate_reward / head.mean_reward_by_outcome[1]
            stay_value = choice_probability * stay_value
            return_value = choice_probability * return_value

        leave_logits = average_over_outcomes(forecast.leave_logits.mean(0), like_probability)
        mean_leave_logit = (leave_logits * slot.is_remaining).sum() / jnp.maximum(slot.is_remaining.sum(), 1)
        return CandidateValues(
            immediate_reward=immediate_reward,
            stay_value=stay_value,
            return_value=return_value,
            like_probability=like_probability,
            stay_probabilities=stay_probabilities,
            next_state_values=next_state_values,
            leave_logit_offset=leave_logits - mean_leave_logit,
            history_features=history_features,
            value_scale=value_scale,
            value_features=value_features,
        )

    def advance_slot(
        self,
        catalogue: Catalogue,
        slot: SlotState,
        values: CandidateValues,
        selected_index: Array,
        response: ItemResponse,
        is_step_end: Array,
    ) -> SlotState:
        """Returns the state of the slot after `slot`.

        Args:
            catalogue: The items.
            slot: The slot that has just been filled.
            values: The candidates' values in `slot`.
            selected_index: The index of the candidate that filled it.
            response: The user's response to that candidate.
            is_step_end: Whether `slot` ends a step. Every slot of a feed does, but only the last slot of a page.
        """
        timing = RequestTiming(is_step_end * self.visit_statistics.step_seconds, jnp.array(False), ~is_step_end)
        context = slot.context
        if self.is_page:
            context = advance_position(catalogue, context, is_step_end)
        state = apply_feedback(catalogue, slot.state, response)
        state = apply_request(state, timing)
        is_remaining = slot.is_remaining & (jnp.arange(len(slot.is_remaining)) != selected_index)
        page_leave_logit_offset = slot.leave_logit_offset + values.leave_logit_offset[selected_index]
        return SlotState(state, context, is_remaining, jnp.where(is_step_end, 0, page_leave_logit_offset))

    def _plan_slots(self, catalogue: Catalogue, state: State, context: Array, allowed: Array, k: int) -> _PlannedSlots:
        """Fills the first slots of a slate of length `k` sequentially, assuming the expected response to each."""
        candidates, _ = self.retrieve_candidates(catalogue, state, context, CandidateMask.from_allowed(allowed))

        def fill_slot(slot: SlotState, _: None) -> tuple[SlotState, _PlannedSlots]:
            values = self.compute_candidate_values(catalogue, candidates, slot)
            total_values = values.immediate_reward + values.stay_value + values.return_value
            if self.lookahead is not None:
                total_values += self.lookahead.compute_advantages(
                    self.head, catalogue, slot.state, candidates.items, values.like_probability
                )
            scores = jnp.where(slot.is_remaining, total_values, -jnp.inf)
            selected_index = jnp.argmax(scores)
            item = candidates.items[selected_index] * slot.is_remaining[selected_index]
            like_probability = values.like_probability[selected_index]
            expected_reward = average_over_outcomes(self.head.mean_reward_by_outcome, like_probability)
            response = ItemResponse(item, expected_reward, like_probability)
            is_step_end = jnp.array(not self.is_page)
            next_slot = self.advance_slot(catalogue, slot, values, selected_index, response, is_step_end)
            planned_slot = _PlannedSlots(
                items=item,
                scores=scores[selected_index],
                immediate_rewards=values.immediate_reward[selected_index],
                return_values=values.return_value[selected_index],
            )
            return next_slot, planned_slot

        slot_count = min(k, MAX_PLANNED_SLOTS, self.candidate_count // 2)
        first_slot = SlotState(state, context, candidates.items > 0, jnp.zeros(()))
        _, planned_slots = jax.lax.scan(fill_slot, first_slot, length=slot_count)
        return planned_slots

    def decompose_scores(
        self, catalogue: Catalogue, state: State, context: Array, allowed: Array, slate: Slate
    ) -> tuple[Array, Array]:
        planned = self._plan_slots(catalogue, state, context, allowed, len(slate.items))
        immediate_rewards = select_planned_values(slate, planned.items, planned.immediate_rewards, slate.scores)
        return immediate_rewards, select_planned_values(slate, planned.items, planned.return_values, 0.0)

    def recommend(self, catalogue: Catalogue, state: State, context: Array, allowed: Array, k: int) -> Slate:
        planned = self._plan_slots(catalogue, state, context, allowed, k)
        return complete_slate(self.head, catalogue, state, context, allowed, Slate(planned.items, planned.scores), k)
