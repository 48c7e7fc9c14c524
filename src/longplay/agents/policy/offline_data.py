"""Converts logged events to transitions for the offline agents."""

import jax.numpy as jnp
import numpy as np

from longplay.agents.policy.networks import ActionSpace, Observation, get_observation
from longplay.agents.policy.simulator import PolicyTransition
from longplay.arrays import Array, EventOutcomes
from longplay.errors import InputError
from longplay.scorers.base import TrainingData
from longplay.state.replay import collect_observations, take_rows
from longplay.state.types import Catalogue, State
from longplay.user_model.oracle import OracleLeaveRule

MAX_OFFLINE_TRANSITIONS = 300_000


def _observe_event(
    oracle_rule: OracleLeaveRule | None, catalogue: Catalogue, state: State, item: Array, context: Array
) -> tuple[Observation, Array]:
    """Returns the observation, and the leave probabilities of `oracle_rule`, if any, after a skip and after a like."""
    leave_probabilities = []
    if oracle_rule is not None:
        for is_liked in (0.0, 1.0):
            leave_probabilities.append(oracle_rule.compute_leave_probability(state, item[None], jnp.array(is_liked))[0])
    return get_observation(state), jnp.array(leave_probabilities)


def build_offline_transitions(
    data: TrainingData,
    outcomes: EventOutcomes,
    action_space: ActionSpace,
    oracle_rule: OracleLeaveRule | None,
    rng: np.random.Generator,
) -> PolicyTransition:
    """Returns a transition for each event whose item is an action, and which has a next event or ended its visit.

    Args:
        data: The logged events.
        outcomes: Whether the user left after each event.
        action_space: The actions.
        oracle_rule: If given, its stay probabilities replace the logged outcomes.
        rng: Samples the events if there are more than `MAX_OFFLINE_TRANSITIONS`.

    Raises:
        InputError: If no event's item is an action.
    """
    events = data.events
    actions = np.asarray(action_space.action_by_item)[events.item]
    action_rows = np.flatnonzero(actions < len(action_space.items))
    rows = np.sort(rng.permutation(action_rows)[:MAX_OFFLINE_TRANSITIONS])
    if not len(rows):
        raise InputError(
            f"None of the log's {events.row_count} events has an item that is still available, and this agent trains "
            "only on such events. Check available_until in the items file, or use --agent auto."
        )

    is_visit_end = np.roll(events.is_visit_start, -1) | events.get_last_event_mask()
    has_next_event = ~is_visit_end[rows]
    next_rows = rows + has_next_event
    observed_rows = np.union1d(rows, next_rows)
    observations, leave_probabilities = collect_observations(
        data.catalogue, events, _observe_event, oracle_rule, observed_rows
    )
    indices = np.searchsorted(observed_rows, rows)
    next_indices = np.searchsorted(observed_rows, next_rows)
    if oracle_rule is None:
        stay_probabilities = has_next_event | ~outcomes.has_left[rows]
    else:
        stay_probabilities = 1 - leave_probabilities[indices, data.is_liked[rows].astype(int)]

    transitions = PolicyTransition(
        observation=take_rows(observations, indices),
        action=actions[rows],
        reward=data.scaled_rewards[rows],
        stay_probability=stay_probabilities.astype(np.float32),
        next_observation=take_rows(observations, next_indices),
        is_done=~has_next_event,
    )
    is_uncensored = has_next_event | (stay_probabilities == 0)
    if is_uncensored.any():
        return take_rows(transitions, is_uncensored)
    # The end of the log censors every visit, so only the immediate rewards can be learned.
    return transitions._replace(stay_probability=np.zeros_like(transitions.stay_probability))
