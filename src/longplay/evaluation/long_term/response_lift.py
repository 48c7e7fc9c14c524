"""The planner's lift through later responses, simulated in a response model of users whom it was not trained on."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Float, Int, PRNGKeyArray

from longplay.agents.base import Agent
from longplay.agents.planner.response_rollouts import SEGMENT_STEP_COUNT, SEGMENT_USER_COUNT, ResponseWorld
from longplay.arrays import SECONDS_PER_DAY, Array, Events, mark_group_starts
from longplay.evaluation.long_term.lift import span_judges
from longplay.learning.confidence_intervals import ConfidenceInterval, compute_ratio_and_error, compute_t_interval
from longplay.scorers.response_model import ResponseModel
from longplay.state.replay import map_batches, take_rows
from longplay.state.types import State

RESPONSE_LIFT_USER_COUNT = 2 * SEGMENT_USER_COUNT
MAX_SIMULATED_STEPS = 6 * SEGMENT_STEP_COUNT


class ResponseLift(NamedTuple):
    """The planner against the myopic agent, over the same number of steps."""

    interval: ConfidenceInterval  # of the relative change in reward
    step_count: int
    topic_shifts: Float[np.ndarray, " topics"]  # the planner's share of slots in each topic, minus the myopic agent's
    # By agent, the fraction of items that share a tag or a cluster with an item of the step before.
    repeat_rates: dict[str, float]
    lifts_by_judge: dict[str, ConfidenceInterval]  # from which `interval` is formed


def select_horizon_starts(events: Events, horizon_days: float) -> tuple[Int[np.ndarray, " users"], int]:
    """Returns the row of each user's first visit in the last `horizon_days` of `events`, and their mean step count."""
    is_in_horizon = events.time >= events.time.max() - horizon_days * SECONDS_PER_DAY
    rows = np.flatnonzero(is_in_horizon & ~events.is_same_page)
    start_rows = rows[mark_group_starts(events.user[rows])]
    return start_rows, min(round(len(rows) / len(start_rows)), MAX_SIMULATED_STEPS)


@eqx.filter_jit
def _simulate_segments(
    world: ResponseWorld, agent: Agent, judge: ResponseModel, states: State, seeds: Int[Array, " users"]
) -> tuple[State, tuple[Float[Array, "users steps"], Float[Array, "users steps groups"]]]:
    """Returns `states` after a segment, and each step's expected reward and number of slots in each group."""

    def simulate_step(state: State, key: PRNGKeyArray) -> tuple[State, tuple[Array, Array]]:
        items, _ = agent.recommend(world.catalogue, state, world.context, world.get_allowed(state), world.slot_count)
        step = world.simulate_responses(judge, state, items, key)
        return step.next_state, (step.expected_rewards.sum(), judge.features.get_groups(world.catalogue, items).sum(0))

    def simulate_segment(state: State, seed: Array) -> tuple[State, tuple[Array, Array]]:
        return jax.lax.scan(simulate_step, state, jax.random.split(jax.random.key(seed), SEGMENT_STEP_COUNT))

    return jax.vmap(simulate_segment)(states, seeds)


class SimulatedUsers(NamedTuple):
    """Users of `world` who each take `step_count` steps from one of `states`. `seed` draws their responses."""

    world: ResponseWorld
    states: State
    step_count: int
    seed: int

    def simulate_agent(
        self, agent: Agent, judge: ResponseModel
    ) -> tuple[Float[np.ndarray, " users"], Float[np.ndarray, "users steps groups"]]:
        """Returns each user's expected total reward from `agent` in `judge`, and the slots in each group."""
        user_count = len(self.states.user)
        segment_count = math.ceil(self.step_count / SEGMENT_STEP_COUNT)
        seeds = np.random.default_rng(self.seed).integers(2**31, size=(segment_count, user_count), dtype=np.int32)

        def simulate_batch(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            batch_states = take_rows(self.states, rows)
            traces = []
            for segment_seeds in seeds:
                outputs = _simulate_segments(self.world, agent, judge, batch_states, segment_seeds[rows])
                batch_states, trace = jax.device_get(outputs)
                traces.append(trace)
            rewards, group_counts = (np.hstack(arrays)[:, : self.step_count] for arrays in zip(*traces, strict=True))
            return rewards.sum(1), group_counts

        return map_batches(simulate_batch, user_count, (SEGMENT_USER_COUNT,))


def simulate_response_lift(users: SimulatedUsers, trials: Mapping[str, tuple[Agent, ResponseModel]]) -> ResponseLift:
    """Simulates `users` with a planner and with its myopic agent, in the judge of each of the named `trials`.

    The first judge was fitted on other users than its planner's, and gives the estimate.
    """
    outcomes_by_judge = {
        name: [users.simulate_agent(agent, judge) for agent in (planner, planner.build_myopic_agent())]
        for name, (planner, judge) in trials.items()
    }
    lifts_by_judge = {}
    for name, ((planner_rewards, _), (myopic_rewards, _)) in outcomes_by_judge.items():
        change, standard_error = compute_ratio_and_error(planner_rewards - myopic_rewards, abs(myopic_rewards))
        lifts_by_judge[name] = compute_t_interval(change, standard_error, len(myopic_rewards) - 1)

    (_, planner_counts), (_, myopic_counts) = next(iter(outcomes_by_judge.values()))
    _, first_judge = next(iter(trials.values()))
    topic_shifts = (planner_counts - myopic_counts).mean((0, 1)) / users.world.slot_count
    return ResponseLift(
        interval=span_judges(lifts_by_judge.values()),
        step_count=users.step_count,
        topic_shifts=topic_shifts if first_judge.features.clusters is None else topic_shifts[:0],
        repeat_rates={"planner": compute_repeat_rate(planner_counts), "myopic": compute_repeat_rate(myopic_counts)},
        lifts_by_judge=lifts_by_judge,
    )


def compute_repeat_rate(group_counts: Float[np.ndarray, "users steps groups"]) -> float:
    """Returns the fraction of the slots in `group_counts` whose group was also shown in the step before."""
    later_counts = group_counts[:, 1:]
    return float(later_counts.sum(where=group_counts[:, :-1] > 0) / max(later_counts.sum(), 1))
