"""Checks whether items change later responses and, if they do, learns and evaluates the planner's lookahead."""

import dataclasses
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from longplay.agents.planner.response_planner import ResponsePlanner
from longplay.agents.planner.response_rollouts import ResponseWorld, SimulatedPolicy
from longplay.agents.planner.value_iteration import create_lookahead, run_value_iteration
from longplay.evaluation.long_term.response_lift import (
    RESPONSE_LIFT_USER_COUNT,
    ResponseLift,
    SimulatedUsers,
    select_horizon_starts,
    simulate_response_lift,
)
from longplay.nets.layers import to_device_float32
from longplay.runtime.progress import log_progress
from longplay.scorers.aftereffects import ALL_USERS_MEMBER
from longplay.scorers.aftereffects_fit import AFTEREFFECTS_MEMBER
from longplay.scorers.response_model import ResponseModel
from longplay.scorers.selection import SelectionResult, get_selection_metric
from longplay.settings.algorithms import PlannerConfig
from longplay.state.replay import collect_observations, observe_full_state, take_rows
from longplay.state.types import State
from longplay.training.job import TrainingJob
from longplay.user_model.response_effects import ORDER_GAIN_FUNCTIONS, build_order_check

MIN_LOOKAHEAD_SECONDS = 60  # of the budget; the simulation's compilation cannot be interrupted
# The head's other members mistake what the old recommender knew for an effect of showing an item. So the planner ranks
# by its response model alone, unless that loses more than this fraction of the head's gain over popularity.
MAX_SHORTFALL = 0.15
NETWORK_WEIGHTS = (1, 0.5, 0)
GROUP_SHARES = (0, 1, 2)  # the weight of an effect on an item's group; at 1, all later items are assumed to be in it
LIKE_PROBABILITY_SLOPE = 0.25  # with respect to its logit, at most
START_STATE_COUNT = 512  # of any step, and as many again at the start of a visit


class ResponsePlan(NamedTuple):
    """What training found about the effect of items on later responses."""

    check: dict[str, Any]  # from `build_order_check`, with the name of the response model
    planner: ResponsePlanner | None = None  # None if `check` found no effect
    lift: ResponseLift | None = None


def _select_response_model(selection: SelectionResult) -> str | None:
    """Returns the name of the response model in the head of `selection` that has the best validation metric."""
    names = [name for name in ORDER_GAIN_FUNCTIONS if name in selection.head.members]
    metric_sign = get_selection_metric(selection.validation).sign
    return max(names, key=lambda name: metric_sign * selection.candidate_metrics[name], default=None)


def compute_shortfall(selection: SelectionResult, member_name: str) -> float:
    """Returns the fraction of the selected head's validation gain over popularity that `member_name` lacks."""
    metrics = selection.candidate_metrics
    gain = metrics[selection.name] - metrics["popularity"]
    return (metrics[selection.name] - metrics[member_name]) / gain if gain else np.inf


def _replace_response_model(planner: ResponsePlanner, scorer: ResponseModel) -> ResponsePlanner:
    members = planner.head.members | {planner.lookahead.member_name: scorer}
    return dataclasses.replace(planner, head=dataclasses.replace(planner.head, members=members))


def _tune_linear_value(planner: ResponsePlanner, scorer: ResponseModel, users: SimulatedUsers) -> ResponsePlanner:
    """Returns `planner` with the mixture of its network and of the linear V that earns the most from `users`."""
    lookahead = planner.lookahead
    slope = LIKE_PROBABILITY_SLOPE if scorer.family == "binary" else 1

    def build_planner(network_weight: float, group_share: float) -> ResponsePlanner:
        mixed_lookahead = dataclasses.replace(
            lookahead,
            value_scale=to_device_float32(network_weight * float(lookahead.value_scale)),
            scope_weights=to_device_float32(slope * np.array([1 - network_weight, group_share, 0])),
        )
        return dataclasses.replace(planner, lookahead=mixed_lookahead)

    @cache
    def simulate_reward(network_weight: float, group_share: float) -> float:
        rewards, _ = users.simulate_agent(build_planner(network_weight, group_share), scorer)
        return rewards.mean()

    best_weight = max(NETWORK_WEIGHTS, key=lambda weight: simulate_reward(weight, 0))
    best_share = max(GROUP_SHARES, key=lambda share: simulate_reward(best_weight, share))
    return build_planner(best_weight, best_share)


def plan_for_responses(job: TrainingJob, config: PlannerConfig, selection: SelectionResult) -> ResponsePlan | None:
    """Learns V in the model of one half of the users, and simulates its lift in that of the other.

    Returns None if the head of `selection` has no response model, or the budget of `job` is too short.
    """
    member_name = _select_response_model(selection)
    if member_name is None or job.budget.remaining_seconds < MIN_LOOKAHEAD_SECONDS:
        return None
    head = selection.head
    scorer = head.members[member_name]
    assert isinstance(scorer, ResponseModel)
    data = job.data
    events = data.events
    rng = np.random.default_rng([job.seed, 11])
    log_progress("Checking whether items change later responses")
    check = build_order_check(ORDER_GAIN_FUNCTIONS[member_name](data, scorer, rng)) | {"response_model": member_name}
    if not check["items_matter"]:
        return ResponsePlan(check)

    def sample_half(rows: np.ndarray, half: int, count: int) -> np.ndarray:
        half_rows = rows[events.user[rows] % 2 == half]
        return rng.choice(half_rows if len(half_rows) else rows, count)

    def get_states(rows: np.ndarray) -> State:
        distinct_rows, indices = np.unique(rows, return_inverse=True)
        states = collect_observations(data.catalogue, events, observe_full_state, rows=distinct_rows)
        return take_rows(states, indices)

    world = ResponseWorld.from_training_data(data, head, job.log.default_context)
    own_scorer = scorer.select_half(0)
    initial_lookahead = create_lookahead(data, member_name, scorer.features, rng)
    policy = SimulatedPolicy(own_scorer, initial_lookahead, to_device_float32(config.pessimism))
    start_masks = (~events.is_same_page, events.is_visit_start)
    start_rows = np.concatenate([sample_half(np.flatnonzero(mask), 0, START_STATE_COUNT) for mask in start_masks])
    budget = job.budget.allocate_fraction(0.3)
    planner = ResponsePlanner(
        head=head,
        lookahead=run_value_iteration(world, policy, get_states(start_rows), data.settings.effort, rng, budget),
        step_seconds=world.step_seconds,
        candidate_count=config.candidates,
        ranks_by_response_model=compute_shortfall(selection, member_name) < MAX_SHORTFALL,
        assumes_skips=not scorer.features.is_page,
    )

    horizon_rows, step_count = select_horizon_starts(events, config.horizon_days)

    def sample_users(half: int) -> SimulatedUsers:
        states = get_states(sample_half(horizon_rows, half, RESPONSE_LIFT_USER_COUNT))
        return SimulatedUsers(world, states, step_count, job.seed + half)

    trial_planner = _replace_response_model(planner, own_scorer)
    if member_name == AFTEREFFECTS_MEMBER:
        trial_planner = _tune_linear_value(trial_planner, own_scorer, sample_users(0))
    trials = {"other_users": (trial_planner, scorer.select_half(1)), "own_users": (trial_planner, own_scorer)}
    if member_name == AFTEREFFECTS_MEMBER:
        full_scorer = scorer.select_half(ALL_USERS_MEMBER)
        trials["all_users"] = (_replace_response_model(trial_planner, full_scorer), full_scorer)

    log_progress("Trying the lookahead in a model of the other users' responses")
    lift = simulate_response_lift(sample_users(1), trials)
    return ResponsePlan(check, dataclasses.replace(trial_planner, head=head), lift)
