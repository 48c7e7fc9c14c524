"""Simulates visits in an engagement model.

A rollout never terminates early. Its consumers weight each step by the probability of reaching it.
"""

from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from longplay.agents.ann.index import ANNIndex
from longplay.agents.ann.search import CandidateBatch, CandidateSearch, RequestBatch
from longplay.agents.base import MAX_PLANNED_SLOTS, CandidateMask
from longplay.agents.planner.planner import Planner, SlotState
from longplay.agents.planner.retrieval import RetrievedCandidates
from longplay.agents.planner.value import average_over_outcomes
from longplay.arrays import SECONDS_PER_DAY, Array, Events, get_positions_in_group
from longplay.scorers.base import TrainingData
from longplay.settings.algorithms import PlannerConfig
from longplay.state.eligibility import build_eligibility_mask
from longplay.state.replay import take_rows
from longplay.state.transition import apply_request
from longplay.state.types import Catalogue, ItemResponse, RequestTiming, State
from longplay.user_model.controls import ENGAGEMENT_MEMBER_COUNT
from longplay.user_model.engagement import EngagementModel

ROLLOUT_BATCH_SIZE = 64
JUDGE_COUNT = 3  # the engagement models that evaluate a rollout; one count lets all rollouts share a compilation
NEXT_VISIT_TIMING = RequestTiming(np.float32(SECONDS_PER_DAY), np.True_, np.False_)


class RolloutTrace(NamedTuple):
    """The record of one simulated slot. `simulate_rollouts` stacks it on two leading axes, [users, slots]."""

    item: Array  # 0 if no candidate remained
    reward: Array
    stay_probability: Array  # by the planner's engagement model; 1 before the last slot of a page
    is_liked: Array
    value_scale: Array
    value_features: Array
    next_value: Array  # the current estimate of V after this slot
    evaluated_stay_probabilities: Float[Array, " members"]  # by each member of each judge
    evaluated_return_effects: Float[Array, " members"]  # likewise


class _RolloutSetup(NamedTuple):
    """The inputs that all rollouts share."""

    planner: Planner
    judges: tuple[EngagementModel, ...]
    catalogue: Catalogue
    context: Int[np.ndarray, " fields"]
    is_step_end: Bool[np.ndarray, " slots"]
    uses_long_term_value: Bool[np.ndarray, ""]  # if false, the planner acts as the myopic agent


class _RolloutState(NamedTuple):
    slot: SlotState
    evaluated_leave_logit_offsets: Float[Array, " members"]  # `slot.leave_logit_offset` by the judges


def _simulate_slot(
    setup: _RolloutSetup,
    candidates: RetrievedCandidates,
    gumbel_noise: Float[Array, " candidates"],
    rollout_state: _RolloutState,
    is_step_end: Array,
    like_sample: Array,
) -> tuple[_RolloutState, RolloutTrace]:
    """Fills one slot, and samples the user's response with `like_sample`, which is uniform between 0 and 1."""
    planner = setup.planner
    catalogue = setup.catalogue
    head = planner.head
    slot, evaluated_offsets = rollout_state
    if planner.allows_repeats:  # once every candidate has been used, all become available again
        slot = slot._replace(is_remaining=jnp.where(slot.is_remaining.any(), slot.is_remaining, candidates.items > 0))

    values = planner.compute_candidate_values(catalogue, candidates, slot)
    if head.feedback_type == "choice":
        # The user chooses by their own preferences (the Gumbel-max trick), and every item has the same reward.
        scores = jnp.log(values.immediate_reward + 1e-20) + gumbel_noise
        rewards = head.mean_reward_by_outcome[1] + 0 * values.immediate_reward
    else:
        scores = values.immediate_reward + setup.uses_long_term_value * (values.stay_value + values.return_value)
        rewards = values.immediate_reward
    selected_index = jnp.argmax(jnp.where(slot.is_remaining, scores, -jnp.inf))
    is_filled = slot.is_remaining[selected_index]
    item = candidates.items[selected_index]
    is_liked = (like_sample < values.like_probability[selected_index]).astype(jnp.float32)

    # A page's slot is evaluated relative to the other candidates. A feed needs only the selected one.
    selected_column: Array | int
    if planner.is_page:
        evaluated_indices = jnp.arange(len(candidates.items))
        selected_column = selected_index
    else:
        evaluated_indices = selected_index[None]
        selected_column = 0
    evaluated_items = candidates.items[evaluated_indices]
    like_probabilities = values.like_probability[evaluated_indices]
    forecasts = [
        judge.predict_engagement(
            catalogue, slot.state, slot.context, values.history_features, evaluated_items, like_probabilities
        )
        for judge in setup.judges
    ]
    forecast = jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *forecasts)
    leave_logits = average_over_outcomes(forecast.leave_logits, is_liked)
    selected_leave_logits = leave_logits[:, selected_column]

    stay_probability = is_filled * average_over_outcomes(values.stay_probabilities[selected_index], is_liked)
    evaluated_stay_probabilities = is_filled * jax.nn.sigmoid(-selected_leave_logits - evaluated_offsets)
    trace = RolloutTrace(
        item=is_filled * item,
        reward=is_filled * rewards[selected_index],
        stay_probability=jnp.where(is_step_end, stay_probability, 1),
        is_liked=is_liked,
        value_scale=values.value_scale,
        value_features=values.value_features,
        next_value=average_over_outcomes(values.next_state_values, is_liked),
        evaluated_stay_probabilities=jnp.where(is_step_end, evaluated_stay_probabilities, 1),
        evaluated_return_effects=is_filled * forecast.return_effects[:, selected_column],
    )

    is_remaining = slot.is_remaining[evaluated_indices]
    mean_leave_logits = leave_logits @ is_remaining / jnp.maximum(is_remaining.sum(), 1)
    evaluated_offsets += selected_leave_logits - mean_leave_logits
    response = ItemResponse(item, average_over_outcomes(head.mean_reward_by_outcome, is_liked), is_liked)
    next_slot = planner.advance_slot(catalogue, slot, values, selected_index, response, is_step_end)
    return _RolloutState(next_slot, evaluated_offsets * ~is_step_end), trace


def _simulate_visit(setup: _RolloutSetup, state: State, allowed: Array | CandidateMask, seed: Array) -> RolloutTrace:
    planner = setup.planner
    state = apply_request(state, jax.tree.map(jnp.array, NEXT_VISIT_TIMING))
    context = jnp.asarray(setup.context)
    candidate_mask = CandidateMask.from_allowed(allowed)
    candidates, _ = planner.retrieve_candidates(setup.catalogue, state, context, candidate_mask)

    slot_count = len(setup.is_step_end)
    sample_count = slot_count + len(candidates.items)
    uniform_samples = jax.random.uniform(jax.random.key(seed), (sample_count,), minval=1e-6, maxval=1 - 1e-6)
    gumbel_noise = -jnp.log(-jnp.log(uniform_samples[slot_count:]))
    like_samples = uniform_samples[:slot_count]

    def simulate_slot(rollout_state: _RolloutState, slot_inputs: tuple) -> tuple[_RolloutState, RolloutTrace]:
        return _simulate_slot(setup, candidates, gumbel_noise, rollout_state, *slot_inputs)

    first_slot = SlotState(state, context, candidates.items > 0, jnp.zeros(()))
    initial_state = _RolloutState(first_slot, jnp.zeros(len(setup.judges) * ENGAGEMENT_MEMBER_COUNT))
    _, trace = jax.lax.scan(simulate_slot, initial_state, (setup.is_step_end, like_samples))
    return trace


_simulate_visits = eqx.filter_jit(eqx.filter_vmap(_simulate_visit, in_axes=(None, 0, 0, 0)))


class RolloutUsers(NamedTuple):
    """Simulated users before a visit."""

    users: Int[np.ndarray, " users"]  # their indices in the log, which may repeat
    states: State
    simulated_events: Events  # of their earlier simulated visits; `user` is an index into `users`
    time: float  # of the visit, in seconds since 1970


class RolloutStartStates(NamedTuple):
    """The starting points of rollouts: each user's next visit after the end of the log."""

    data: TrainingData
    config: PlannerConfig
    get_states: Callable[[np.ndarray], State]  # maps user indices to their states at the end of the log
    context: Int[np.ndarray, " fields"]
    step_cap: int | None = None  # the number of steps at which the log's visits are cut
    ann_index: ANNIndex | None = None

    @property
    def is_step_end(self) -> Bool[np.ndarray, " slots"]:
        """Which slots of a rollout end a step: all on a feed, and otherwise the last of each page of median size."""
        is_same_page = self.data.events.is_same_page
        positions = get_positions_in_group(~is_same_page)
        is_page_end = ~np.roll(is_same_page, -1)
        page_size = min(int(np.median(positions[is_page_end])) + 1, MAX_PLANNED_SLOTS)
        max_slot_count = self.config.candidates * 2 // 3
        step_count = max(min(MAX_PLANNED_SLOTS, max_slot_count // page_size, self.step_cap or MAX_PLANNED_SLOTS), 2)
        return np.arange(1, step_count * page_size + 1) % page_size == 0

    def load_users(self, users: Int[np.ndarray, " users"]) -> RolloutUsers:
        """Returns `users` before a visit one day after the end of the log."""
        events = self.data.events
        return RolloutUsers(users, self.get_states(users), events.take(slice(0)), events.time.max() + SECONDS_PER_DAY)

    def simulate_rollouts(
        self,
        planner: Planner,
        judges: tuple[EngagementModel, ...],
        rollout_users: RolloutUsers,
        seed: int,
        *,
        uses_long_term_value: bool = True,
    ) -> RolloutTrace:
        """Simulates one visit for each of `rollout_users`, among the items that are available at the end of the log.

        Args:
            planner: Selects the items.
            judges: Predict the trace's `evaluated_` fields.
            rollout_users: The users' states and earlier visits.
            seed: The seed of the simulated responses.
            uses_long_term_value: If false, items are selected by immediate reward alone.

        Returns:
            A trace with the leading axes [users, slots].
        """
        data = self.data
        rules = data.eligibility_rules
        users, states, simulated_events, visit_time = rollout_users
        user_count = len(users)
        visit_seeds = np.random.default_rng(seed).integers(2**31, size=user_count, dtype=np.int32)
        setup = _RolloutSetup(
            planner, judges, data.catalogue, self.context, self.is_step_end, np.array(uses_long_term_value)
        )
        end_time = data.events.time.max()
        search = CandidateSearch(planner, data.catalogue, self.ann_index, allows_repeats=planner.allows_repeats)
        timings = jax.tree.map(lambda value: np.full(user_count, value), NEXT_VISIT_TIMING)
        requests = RequestBatch(states, timings, np.tile(self.context, (user_count, 1)))

        def get_eligibility(rows: np.ndarray, candidate_items: np.ndarray | None) -> np.ndarray:
            times = np.full(len(rows), visit_time)
            logged_ranges = data.events.get_user_ranges(users[rows])
            simulated_ranges = simulated_events.get_user_ranges(rows)
            return np.minimum(
                rules.get_eligibility(data.events, *logged_ranges, times, candidate_items, end_time),
                rules.get_history_eligibility(simulated_events, *simulated_ranges, times, candidate_items),
            )

        def simulate_batch(rows: np.ndarray, candidates: CandidateBatch) -> RolloutTrace:
            is_eligible = build_eligibility_mask(candidates.eligibility, MAX_PLANNED_SLOTS)
            allowed = candidates.build_candidate_mask(is_eligible)
            return _simulate_visits(setup, take_rows(requests.states, rows), allowed, visit_seeds[rows])

        batch_size = min(ROLLOUT_BATCH_SIZE, search.batch_sizes[-1])
        return search.map_requests(simulate_batch, requests, get_eligibility, MAX_PLANNED_SLOTS, (batch_size,))
