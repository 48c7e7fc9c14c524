"""Compares the off-policy estimates of `evaluate` with the true values in simulated worlds, and with obp's."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import polars as pl

import longplay
from benchmarks.paths import get_data_directory
from benchmarks.processes import run_script
from benchmarks.studies import ResultRow
from longplay.agents.base import Agent, Slate
from longplay.arrays import SECONDS_PER_DAY, Array
from longplay.evaluation.evaluator import EvaluatedPolicy
from longplay.evaluation.policy_replay import PolicyReplay
from longplay.experiments.world_registry import build_world_items_frame
from longplay.experiments.world_runner import WORLD_START_TIMESTAMP, build_world_events_frame, serve_in_world
from longplay.logs.incremental.reader import read_new_events
from longplay.model.model import Model
from longplay.runtime.budget import TimeBudget
from longplay.state.types import Catalogue, State
from longplay.training.trainer import Trainer
from longplay.worlds.behaviours import build_behaviour_world, generated_tastes
from longplay.worlds.leave_rules import MAX_VISIT_STEPS
from longplay.worlds.logging_policy import generate_sized_log
from longplay.worlds.world import SIMULATION_DAYS, World

WORLD_USER_COUNT = 4000
LOGGED_USER_COUNT = 1000
LIST_LENGTH = 3
RUN_COUNT = 50
ON_POLICY_RUN_COUNT = 6
POLICY_NAMES = ("planner", "myopic", "most liked")
# By world: the fraction of requests that each of `POLICY_NAMES` serves.
POLICY_PROBABILITIES = {"fatigue": (0.25, 0.5, 0.25), "bait": (0.8, 0.1, 0.1)}

LONGPLAY_ESTIMATES_SCRIPT = "scripts/off_policy_estimates.py"
OBP_ESTIMATES_SCRIPT = "peers/obp_estimates.py"
OPEN_BANDIT_ITEM_COUNT = 80
OPEN_BANDIT_POSITION_COUNT = 3


class MixtureAgent(Agent):
    """Serves each request with the one of `agents` that `agent_indices` assigns to it."""

    agents: tuple[Agent, ...]
    agent_indices: jax.Array  # by user and step

    def recommend(self, catalogue: Catalogue, state: State, context: Array, allowed: Array, k: int) -> Slate:
        slates = [agent.recommend(catalogue, state, context, allowed, k) for agent in self.agents]
        agent_index = self.agent_indices[state.user, state.step]
        items = jnp.stack([slate.items for slate in slates])
        scores = jnp.stack([slate.scores for slate in slates])
        return Slate(items[agent_index], scores[agent_index])


class RelativeEstimate(NamedTuple):
    """An estimate and its interval, each as a relative error from the true value."""

    mean: float
    low: float
    high: float
    step_count: int


def _compute_propensities(
    model: Model, agents: tuple[Agent, ...], probabilities: tuple[float, ...], frame: pl.DataFrame
) -> np.ndarray:
    """Returns each row's probability under the mixture of `agents`, given the earlier positions of its list."""
    new_events = read_new_events(model.log, frame, new_only=True)
    events = new_events.events
    impressions = new_events.impressions
    assert impressions is not None  # `frame` has request ids
    policy = EvaluatedPolicy.from_predictor(model.predictor, events, np.arange(events.row_count))
    replay = PolicyReplay(model.predictor, policy.user_batch, policy.events)
    is_match = np.stack(
        [replay.compute_target_actions(agent, impressions, events) == events.item for agent in agents], 1
    )
    # The serving agent matches by definition, although rounded timestamps may break a near tie differently in replay.
    is_match[np.arange(len(is_match)), frame["agent_index"]] = True

    is_mismatch = ~is_match
    mismatch_counts = np.cumsum(is_mismatch, 0)
    request_indices = np.cumsum(impressions.is_request_start) - 1
    counts_before_request = (mismatch_counts - is_mismatch)[impressions.is_request_start]
    mismatch_counts -= counts_before_request[request_indices]
    prefix_probabilities = (mismatch_counts == 0) @ probabilities
    previous_prefix_probabilities = (mismatch_counts - is_mismatch == 0) @ probabilities
    return (prefix_probabilities / previous_prefix_probabilities).clip(max=1)


def generate_mixture_log(
    world: World, model: Model, agents: tuple[Agent, ...], probabilities: tuple[float, ...], seed: int
) -> pl.DataFrame:
    """Returns one visit of some of `model`'s users in `world`, drawn from `seed`, with exact propensities.

    Each request is served by one of `agents`, chosen with `probabilities`.
    """
    rng = np.random.default_rng(seed)
    agent_indices = rng.choice(len(agents), (model.log.users.size, MAX_VISIT_STEPS), p=probabilities)
    users = rng.permutation(model.users.cast(int).to_numpy())[:LOGGED_USER_COUNT]
    mixture = MixtureAgent(model.agent.head, agents, jnp.asarray(agent_indices))
    event_users, events = serve_in_world(world, model, mixture, users, LIST_LENGTH, seed, max_visits=1)

    start_timestamp = WORLD_START_TIMESTAMP + SIMULATION_DAYS * SECONDS_PER_DAY
    frame = build_world_events_frame(event_users, events, start_timestamp)
    frame = frame.sort(pl.col("user_id").cast(str), "timestamp")
    order = np.argsort(event_users.astype(str), kind="stable")
    request_steps = events.step // LIST_LENGTH * LIST_LENGTH
    event_agents = agent_indices[model.log.users.encode_exact(event_users), request_steps]
    frame = frame.with_columns(
        request_id=request_steps[order], step=events.step[order], agent_index=event_agents[order]
    )
    return frame.with_columns(propensity=_compute_propensities(model, agents, probabilities, frame))


def _compute_true_list_values(agent_events: pl.DataFrame) -> np.ndarray:
    """Returns the mean cumulative reward by list position, over the requests in `agent_events`."""
    positions = agent_events["step"] % LIST_LENGTH
    request_count = (positions == 0).sum()
    return np.bincount(positions, agent_events["reward"]).cumsum() / request_count


def _compute_true_visit_values(world: World, model: Model, agents: tuple[Agent, ...], agent_index: int) -> np.ndarray:
    """Returns the mean cumulative reward by step of a visit, when `agents[agent_index]` serves every user."""
    agent_indices = jnp.full((model.log.users.size, MAX_VISIT_STEPS), agent_index)
    agent = MixtureAgent(model.agent.head, agents, agent_indices)
    users = model.users.cast(int).to_numpy()
    runs = []
    for run_index in range(ON_POLICY_RUN_COUNT):
        _, events = serve_in_world(world, model, agent, users, LIST_LENGTH, 900 + run_index, max_visits=1)
        runs.append(events)
    steps = np.concatenate([events.step for events in runs])
    rewards = np.concatenate([events.reward for events in runs])
    return np.bincount(steps, rewards, 64).cumsum() / np.count_nonzero(steps == 0)


def _compare_with_truth(section: dict[str, Any], policy_name: str, true_value: float) -> dict[str, RelativeEstimate]:
    """Returns each estimator's result for `policy_name` in a report's `section`, relative to `true_value`."""
    estimates = {}
    for estimator, interval in section["policies"][policy_name]["estimates"].items():
        mean, low, high = (interval[key] / true_value - 1 for key in ("mean", "low", "high"))
        estimates[estimator] = RelativeEstimate(mean, low, high, section["steps"])
    return estimates


def _evaluate_world(behaviour: str, seed: int) -> Iterator[tuple[str, dict[str, RelativeEstimate]]]:
    """Yields a level ("step", "list" or "visit") and its estimates, for each policy and run in one world."""
    world = build_behaviour_world(behaviour, generated_tastes(WORLD_USER_COUNT, 1200, seed), seed)
    events = build_world_events_frame(*generate_sized_log(world, 150_000, seed))
    log = longplay.read_log(events, items=build_world_items_frame(world))
    model = Trainer(log, 0).train("planner", budget=TimeBudget.from_seconds(40))
    agents = (model.agent, model.predictor.myopic_agent, model.predictor.fallback_agent)
    probabilities = POLICY_PROBABILITIES[behaviour]
    frames = [generate_mixture_log(world, model, agents, probabilities, 100 + index) for index in range(RUN_COUNT)]
    reports = [model.evaluate(frame.drop("agent_index", "step"), LIST_LENGTH)["off_policy"] for frame in frames]
    pooled_events = pl.concat(frames)

    for agent_index, policy_name in enumerate(POLICY_NAMES):
        list_values = _compute_true_list_values(pooled_events.filter(agent_index=agent_index))
        visit_values = _compute_true_visit_values(world, model, agents, agent_index)
        values_by_level = {"step": list_values, "list": list_values, "visit": visit_values}
        for report in reports:
            for level, true_values in values_by_level.items():
                section = report[level]
                if not section["policies"][policy_name].get("estimates"):
                    yield level, {}  # `evaluate` declined
                    continue
                is_whole_visit = level == "visit" and section["whole"]
                step_index = -1 if is_whole_visit else section["steps"] - 1
                yield level, _compare_with_truth(section, policy_name, true_values[step_index])


def run_coverage_study() -> Iterator[ResultRow]:
    """Yields each estimator's interval coverage, bias and error, for a step, a list and a visit.

    The true value of a step or a list is the mean reward of the requests that the agent served, over all runs. That
    of a visit's first steps is their mean reward when the agent serves every user, six times.
    """
    attempt_counts = Counter[str]()
    results = defaultdict(list)
    for seed, behaviour in enumerate(POLICY_PROBABILITIES):
        for level, estimates_by_estimator in _evaluate_world(behaviour, seed):
            attempt_counts[level] += 1
            for estimator, estimate in estimates_by_estimator.items():
                results[level, estimator].append(estimate)

    for (level, estimator), estimates in results.items():
        errors, lower_bounds, upper_bounds, step_counts = np.array(estimates).T
        statistics = {
            "covered": np.mean((lower_bounds <= 0) & (upper_bounds >= 0)),
            "bias": errors.mean(),
            "error": np.mean(errors**2) ** 0.5,
            "width": np.median(upper_bounds - lower_bounds),
            "steps": np.median(step_counts),
        }
        yield {
            "of a": level,
            "estimator": estimator,
            "given": f"{len(estimates)} of {attempt_counts[level]}",
            **{name: round(float(value), 3) for name, value in statistics.items()},
        }


def load_open_bandit_arrays(logging_policy: str, target_policy: str) -> dict[str, np.ndarray]:
    """Returns the rows that `logging_policy` logged, with `target_policy` and a reward model fitted to its sample.

    Each policy is "random" or "bts". The target policy is each item's share of each position in its own log.
    """
    directory = get_data_directory() / "open-bandit"
    log = longplay.read_log(directory / f"{logging_policy}_all.csv.gz")
    target_log = longplay.read_log(directory / f"{target_policy}_all.csv.gz")
    assert log.impressions is not None
    assert target_log.impressions is not None
    target_items = target_log.events.item - 1
    impression_counts = np.zeros((OPEN_BANDIT_ITEM_COUNT, OPEN_BANDIT_POSITION_COUNT))
    np.add.at(impression_counts, (target_items, target_log.impressions.position), 1)
    click_counts = np.bincount(target_items, target_log.events.reward)
    return {
        "item": log.events.item - 1,
        "position": log.impressions.position,
        "propensity": log.impressions.propensity.astype(float),
        "reward": log.events.reward.astype(float),
        "target_policy": impression_counts / impression_counts.sum(0),
        "reward_model": (click_counts + 0.4) / (impression_counts.sum(1) + 100),
    }


def run_open_bandit_study() -> Iterator[ResultRow]:
    """Yields the estimates of each Open Bandit policy from the other's log. Both systems get one reward model."""
    arrays_by_pair = {pair: load_open_bandit_arrays(*pair) for pair in itertools.permutations(("random", "bts"))}
    for (logging_policy, target_policy), arrays in arrays_by_pair.items():
        longplay_payload = run_script(LONGPLAY_ESTIMATES_SCRIPT, arrays).payload
        obp_payload = run_script(OBP_ESTIMATES_SCRIPT, arrays).payload
        on_policy_value = arrays_by_pair[target_policy, logging_policy]["reward"].mean()
        for estimator, interval in longplay_payload["intervals"].items():
            yield {
                "log": logging_policy,
                "policy": target_policy,
                "estimator": estimator,
                "obp": obp_payload["values"][estimator],
                **interval,
                "declined": longplay_payload["declined"],
                "its own log": on_policy_value,
            }
