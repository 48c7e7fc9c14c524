"""Simulates a user's visits one after another, so that later visits reflect what the earlier ones used and revealed."""

import jax
import numpy as np
from jaxtyping import Bool, Int

from longplay.agents.planner.planner import Planner
from longplay.agents.planner.rollouts import RolloutStartStates, RolloutTrace, RolloutUsers
from longplay.agents.planner.value import average_over_outcomes
from longplay.arrays import SECONDS_PER_DAY, Events, merge_histories
from longplay.learning.returns import compute_survival_probabilities
from longplay.state.replay import USER_BATCH_SIZES, replay_events
from longplay.user_model.controls import ENGAGEMENT_MEMBER_COUNT
from longplay.user_model.engagement import EngagementModel


def _build_visit_events(
    planner: Planner,
    start_states: RolloutStartStates,
    trace: RolloutTrace,
    is_shown: Bool[np.ndarray, "users slots"],
    time: float,
) -> Events:
    user_indices, slots = np.nonzero(is_shown)
    is_same_page = np.append(False, ~start_states.is_step_end[:-1])
    steps = np.cumsum(~is_same_page) - 1
    rewards = average_over_outcomes(np.asarray(planner.head.mean_reward_by_outcome), trace.is_liked[is_shown])
    return Events(
        user=user_indices.astype(np.int32),
        item=trace.item[is_shown],
        reward=rewards * np.asarray(start_states.data.catalogue.reward_scale),
        time=time + steps[slots] * float(planner.visit_statistics.step_seconds),
        is_visit_start=slots == 0,
        is_same_page=is_same_page[slots],
        context=np.tile(start_states.context, (len(slots), 1)),
    )


def simulate_visits(
    planner: Planner,
    judges: tuple[EngagementModel, ...],
    start_states: RolloutStartStates,
    users: Int[np.ndarray, " users"],
    visit_count: int,
    seed: int,
    *,
    uses_long_term_value: bool,
) -> RolloutTrace:
    """Returns the trace of `visit_count` daily visits of each of `users`, with the leading axes [users, visits, slots].

    The first of `judges` decides when a user leaves. A shown item stays ineligible for as long as the catalogue's items
    last. The other arguments are those of `RolloutStartStates.simulate_rollouts`.
    """
    data = start_states.data
    rng = np.random.default_rng(seed)
    rollout_users = start_states.load_users(users)
    depletion_fraction = float(planner.visit_statistics.depletion_fraction)
    item_lifetime = (
        np.inf if depletion_fraction == 1 else depletion_fraction * float(planner.horizon_days) * SECONDS_PER_DAY
    )
    last_event_times = np.full(len(users), rollout_users.time - SECONDS_PER_DAY)
    traces = []
    for _ in range(visit_count):
        trace = start_states.simulate_rollouts(
            planner, judges, rollout_users, int(rng.integers(2**31)), uses_long_term_value=uses_long_term_value
        )
        traces.append(trace)
        stay_probabilities = trace.evaluated_stay_probabilities[..., :ENGAGEMENT_MEMBER_COUNT].mean(2)
        is_reached = compute_survival_probabilities(stay_probabilities) > rng.random((len(users), 1))
        events = _build_visit_events(planner, start_states, trace, is_reached & (trace.item > 0), rollout_users.time)
        states, _ = replay_events(
            data.catalogue,
            rollout_users.states,
            events,
            last_event_times=last_event_times,
            batch_size=USER_BATCH_SIZES[-1],
        )
        last_event_times[events.user] = events.time
        next_time = rollout_users.time + SECONDS_PER_DAY
        history = merge_histories(rollout_users.simulated_events, events)
        history = history.take(history.time > next_time - item_lifetime)
        rollout_users = RolloutUsers(users, states, history, next_time)
    return jax.tree.map(lambda *leaves: np.stack(leaves, 1), *traces)
