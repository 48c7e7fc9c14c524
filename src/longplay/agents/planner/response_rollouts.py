"""Simulates users in a response model, within visits and across them.

Every step retrieves new candidates, so that a policy can act on what a response revealed. The items shown do not
affect leaving here: that is the engagement model's channel.
"""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int, PRNGKeyArray

from longplay.agents.base import MAX_PLANNED_SLOTS, CandidateMask
from longplay.agents.planner.lookahead import Lookahead, add_summaries
from longplay.agents.planner.retrieval import select_candidate_indices
from longplay.agents.planner.value import average_over_outcomes
from longplay.arrays import Array
from longplay.learning.likelihoods import apply_inverse_link
from longplay.nets.layers import to_device_float32
from longplay.scorers.base import TrainingData, scatter_add
from longplay.scorers.ensemble import ScorerEnsemble
from longplay.scorers.history_features import HistorySummary
from longplay.scorers.response_model import ResponseModel
from longplay.state.transition import apply_feedback, apply_request
from longplay.state.types import Catalogue, ItemResponse, RequestTiming, State
from longplay.user_model.engagement import compute_pessimistic_mean

SIMULATED_CANDIDATE_COUNT = 48
MAX_SIMULATED_ITEMS = 1024
MAX_SIMULATED_SLOTS = min(MAX_PLANNED_SLOTS, SIMULATED_CANDIDATE_COUNT // 2)
SEGMENT_STEP_COUNT = 16
SEGMENT_USER_COUNT = 64


class SimulatedStep(NamedTuple):
    """A user's responses to one slate."""

    expected_rewards: Float[Array, " slots"]
    rewards: Float[Array, " slots"]  # sampled
    next_state: State  # at the next request


class ResponseWorld(NamedTuple):
    """The part of a simulation that comes straight from the log."""

    catalogue: Catalogue
    head: ScorerEnsemble  # without members; it converts between rewards and like probabilities
    item_pool: Int[Array, " pool"]  # item 0, and the most shown items
    context: Int[Array, " fields"]
    slot_count: int
    allows_repeats: bool
    step_seconds: Float[Array, ""]
    absence_seconds: Float[Array, ""]  # between two visits
    return_probability: Float[Array, ""]  # that a user's next step starts another visit

    @classmethod
    def from_training_data(cls, data: TrainingData, head: ScorerEnsemble, context: np.ndarray) -> ResponseWorld:
        """Returns the world of `data`, with the reward levels of `head` and one `context` for all requests."""
        events = data.events
        event_counts = np.bincount(events.item, minlength=data.catalogue.n_items)[1:]
        item_pool = np.r_[0, np.sort(np.argsort(-event_counts, kind="stable")[:MAX_SIMULATED_ITEMS]) + 1]
        is_later_step = ~events.is_same_page & ~events.get_first_event_mask()
        absences = np.diff(events.time, prepend=0)[is_later_step & events.is_visit_start]
        return cls(
            catalogue=data.catalogue,
            head=ScorerEnsemble({}, {}, head.bias, head.mean_reward_by_outcome, head.feedback_type),
            item_pool=jax.device_put(item_pool.astype(np.int32)),
            context=jax.device_put(context),
            slot_count=int(min(np.median(events.get_page_lengths()), MAX_SIMULATED_SLOTS)),
            allows_repeats=bool(data.eligibility_rules.allows_repeats),
            step_seconds=to_device_float32(events.get_median_step_seconds()),
            absence_seconds=to_device_float32(np.median(absences) if len(absences) else 0),
            return_probability=to_device_float32(len(absences) / max(is_later_step.sum(), 1)),
        )

    def get_allowed(self, state: State) -> CandidateMask:
        """Returns the items of the pool that may be shown in `state`."""
        is_allowed = self.item_pool > 0
        if not self.allows_repeats:
            is_allowed &= scatter_add(self.catalogue, state.items, jnp.ones(len(state.items)), self.item_pool) == 0
        return CandidateMask(self.item_pool, is_allowed)

    def simulate_responses(
        self, judge: ResponseModel, state: State, items: Int[Array, " slots"], key: PRNGKeyArray
    ) -> SimulatedStep:
        """Samples the responses of `judge` to the slate `items` in `state`, and the time of the next request."""
        predictors = judge.predict_members(self.catalogue, state, self.context, items).mean(0)
        expected_rewards = apply_inverse_link(judge.family, predictors) * (items > 0)
        expected_rewards *= judge.compute_examination(self.slot_count)
        draws = jax.random.uniform(key, (self.slot_count + 1,))
        liked = (draws[1:] < self.head.compute_like_probability(expected_rewards)).astype(jnp.float32)
        rewards = average_over_outcomes(self.head.mean_reward_by_outcome, liked)

        def apply_slot(slot_state: State, response: ItemResponse) -> tuple[State, None]:
            return apply_feedback(self.catalogue, slot_state, response), None

        state, _ = jax.lax.scan(apply_slot, state, ItemResponse(items, rewards, liked))
        is_return = draws[0] < self.return_probability
        elapsed_seconds = jnp.where(is_return, self.absence_seconds, self.step_seconds)
        next_state = apply_request(state, RequestTiming(elapsed_seconds, is_return, jnp.array(False)))
        return SimulatedStep(expected_rewards, rewards, next_state)


class SimulatedPolicy(NamedTuple):
    """Ranks by the pessimistic reward under `scorer`, plus the discounted value of the next state."""

    scorer: ResponseModel
    lookahead: Lookahead
    pessimism: Float[Array, ""]


class Behaviour(NamedTuple):
    """How one simulated user's slates deviate from those of the policy."""

    value_weight: Float[Array, ""]  # of V; 0 is the myopic agent
    random_slot_probability: Float[Array, ""]


class StepTrace(NamedTuple):
    """The record of one simulated step. `simulate_segments` stacks it on two leading axes, [users, steps]."""

    reward: Float[Array, ""]  # the expectation for the slate
    greedy_value: Float[Array, ""]  # Q of the policy's own slate
    summary: HistorySummary  # V's input after this step: the last slot's sampled reward, and the others' expected
    value: Float[Array, ""]  # V of `summary`


class _FilledSlate(NamedTuple):
    items: Int[Array, " slots"]
    rewards: Float[Array, " slots"]  # by the policy's scorer
    next_values: Float[Array, " slots"]  # the expected V after each slot
    last_slot_summary: HistorySummary  # before the last slot


def _retrieve_candidates(world: ResponseWorld, scorer: ResponseModel, state: State) -> Int[Array, " candidates"]:
    scores = scorer.approximate_scores(world.catalogue, state, world.context, world.item_pool)
    mask = world.get_allowed(state)
    clusters = scorer.features.clusters
    indices = select_candidate_indices(
        world.catalogue, state, scores, scores, mask, SIMULATED_CANDIDATE_COUNT, clusters
    )
    return world.item_pool[indices]


def _fill_slate(
    world: ResponseWorld,
    policy: SimulatedPolicy,
    summary: HistorySummary,
    candidates: Int[Array, " candidates"],
    candidate_rewards: Float[Array, " candidates"],
    behaviour: Behaviour,
    key: PRNGKeyArray,
) -> _FilledSlate:
    """Fills the slots in order, so that each is chosen given the expected effect of the earlier ones on the state."""
    features = policy.scorer.features
    lookahead = policy.lookahead

    def fill_slot(carry: tuple[HistorySummary, Array], inputs: tuple[Array, Array]) -> tuple[tuple, _FilledSlate]:
        slot_summary, is_remaining = carry
        examination, draws = inputs
        rewards = examination * candidate_rewards
        values_by_outcome = lookahead.compute_next_values(
            features, world.catalogue, slot_summary, candidates, world.head.mean_reward_by_outcome
        )
        next_values = average_over_outcomes(values_by_outcome, world.head.compute_like_probability(rewards))
        scores = rewards + behaviour.value_weight * lookahead.discount * next_values
        scores = jnp.where(draws[0] < behaviour.random_slot_probability, draws[1:], scores)
        index = jnp.argmax(jnp.where(is_remaining, scores, -jnp.inf))
        item = candidates[index] * is_remaining[index]
        reward = rewards[index] * is_remaining[index]
        next_summary = add_summaries(slot_summary, features.summarise_event(world.catalogue, item, reward))
        return (next_summary, is_remaining.at[index].set(False)), _FilledSlate(
            item, reward, next_values[index], slot_summary
        )

    all_draws = jax.random.uniform(key, (world.slot_count, 1 + len(candidates)))
    examinations = policy.scorer.compute_examination(world.slot_count)
    _, slate = jax.lax.scan(fill_slot, (summary, candidates > 0), (examinations, all_draws))
    return slate._replace(last_slot_summary=jax.tree.map(lambda leaf: leaf[-1], slate.last_slot_summary))


def _simulate_step(
    world: ResponseWorld, policy: SimulatedPolicy, behaviour: Behaviour, state: State, key: PRNGKeyArray
) -> tuple[State, StepTrace]:
    slate_key, response_key = jax.random.split(key)
    catalogue = world.catalogue
    features = policy.scorer.features
    candidates = _retrieve_candidates(world, policy.scorer, state)
    member_predictors = policy.scorer.predict_members(catalogue, state, world.context, candidates)
    candidate_rewards = compute_pessimistic_mean(
        apply_inverse_link(policy.scorer.family, member_predictors), policy.pessimism
    )

    summary = features.summarise_earlier_events(catalogue, state)
    behaviours = jax.tree.map(jnp.append, behaviour, Behaviour(1.0, 0.0))
    slates = jax.vmap(lambda row: _fill_slate(world, policy, summary, candidates, candidate_rewards, row, slate_key))(
        behaviours
    )
    slate, greedy_slate = (jax.tree.map(lambda leaf, row=row: leaf[row], slates) for row in range(2))

    step = world.simulate_responses(policy.scorer, state, slate.items, response_key)
    next_summary = add_summaries(
        slate.last_slot_summary, features.summarise_event(catalogue, slate.items[-1], step.rewards[-1])
    )
    trace = StepTrace(
        reward=step.expected_rewards.sum(),
        greedy_value=greedy_slate.rewards.sum() + policy.lookahead.discount * greedy_slate.next_values[-1],
        summary=next_summary,
        value=policy.lookahead.compute_value(next_summary),
    )
    return step.next_state, trace


@eqx.filter_jit
def simulate_segments(
    world: ResponseWorld,
    policy: SimulatedPolicy,
    behaviours: Behaviour,
    states: State,
    seeds: Int[Array, " users"],
) -> tuple[State, StepTrace]:
    """Simulates `SEGMENT_STEP_COUNT` steps for each of `states`, and returns the states after them and the trace.

    Args:
        world: The items and the timing of steps.
        policy: Selects the items. The responses are sampled from its scorer.
        behaviours: Each user's deviation from `policy`.
        states: A batch of states at a request.
        seeds: Each user's seed.
    """

    def simulate_segment(behaviour: Behaviour, state: State, seed: Array) -> tuple[State, StepTrace]:
        keys = jax.random.split(jax.random.key(seed), SEGMENT_STEP_COUNT)
        return jax.lax.scan(lambda carry, key: _simulate_step(world, policy, behaviour, carry, key), state, keys)

    return jax.vmap(simulate_segment)(behaviours, states, seeds)
