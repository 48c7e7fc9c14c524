"""Measures how often the verdict is correct, on logs with no item effects and on worlds whose lift is known."""

import dataclasses
from collections import Counter
from collections.abc import Iterator
from itertools import product
from typing import Any

import jax
import numpy as np
from null_effect_logs import CONFOUNDED_SCENARIOS, UNCONFOUNDED_SCENARIOS, compute_auto_verdict, generate_null_log

import longplay
from benchmarks.studies import ResultRow
from longplay.agents.base import Agent
from longplay.experiments.world_registry import build_world_items_frame
from longplay.experiments.world_runner import build_world_events_frame, compute_user_returns, serve_in_world
from longplay.learning.confidence_intervals import compute_relative_gain
from longplay.logs.log import Log
from longplay.runtime.resources import limit_blas_threads
from longplay.training.trainer import Trainer
from longplay.worlds.behaviours import build_behaviour_world, generated_tastes
from longplay.worlds.leave_rules import LogisticLeaveRule
from longplay.worlds.logging_policy import generate_sized_log
from longplay.worlds.world import World

LOGS_PER_SCENARIO = 25  # their seeds start at 0, and the verdict was developed on seeds from 1000
NULL_USER_COUNTS = (300, 600, 1000, 2000)
LIFT_BEHAVIOURS = ("fatigue", "bait", "binge", "mixed", "return")
LIFT_STRENGTHS = (1.0, 0.7, 0.5, 0.35)
LIFT_USER_COUNT = 384
FIRST_LIFT_SEED = 100  # the interval's allowance for model error was calibrated on seeds from 0


def run_null_study() -> Iterator[ResultRow]:
    """Yields, for each scenario without item effects, how many logs reach the simulation and each verdict."""
    for scenario_index, scenario in enumerate((*CONFOUNDED_SCENARIOS, *UNCONFOUNDED_SCENARIOS)):
        verdict_counts = Counter[str]()
        simulated_count = 0
        row_counts = []
        first_seed = scenario_index * LOGS_PER_SCENARIO
        for seed in range(first_seed, first_seed + LOGS_PER_SCENARIO):
            log = generate_null_log(scenario, seed, NULL_USER_COUNTS[seed % len(NULL_USER_COUNTS)])
            verdict, is_simulated = compute_auto_verdict(log)
            verdict_counts[verdict] += 1
            if is_simulated:
                simulated_count += 1
            row_counts.append(log.events.row_count)
        yield {
            "log": scenario,
            "logs": LOGS_PER_SCENARIO,
            "rows": f"{min(row_counts):,} to {max(row_counts):,}",
            "simulated": simulated_count,
            "better": verdict_counts["better"],
            "worse": verdict_counts["worse"],
        }
        jax.clear_caches()


def build_lift_world(behaviour: str, strength: float, seed: int) -> tuple[World, Log]:
    """Returns a world of `behaviour` drawn from `seed`, and its log. `strength` scales the item effects."""
    world = build_behaviour_world(behaviour, generated_tastes(1400, 3000, seed), seed)
    rule = world.rule
    assert isinstance(rule, LogisticLeaveRule)
    rule = dataclasses.replace(
        rule, repeat_effects=strength * rule.repeat_effects, item_leave_effects=strength * rule.item_leave_effects
    )
    if behaviour != "return":
        # The offset keeps the mean visit length about the same at every strength.
        rule = dataclasses.replace(rule, user_leave_logits=rule.user_leave_logits + 2 * (1 - strength))
    world = dataclasses.replace(world, rule=rule, item_return_effects=world.item_return_effects * (0.5 + strength))
    events = build_world_events_frame(*generate_sized_log(world, 150_000, seed))
    return world, longplay.read_log(events, items=build_world_items_frame(world))


def measure_lift(behaviour: str, strength: float, seed: int) -> ResultRow:
    """Returns the verdict for `build_lift_world(behaviour, strength, seed)`, and the true lift over 14 days."""
    world, log = build_lift_world(behaviour, strength, seed)
    model = Trainer(log, 0).train("planner")
    users = np.arange(LIFT_USER_COUNT)

    def simulate_rewards(agent: Agent) -> np.ndarray:
        event_users, events = serve_in_world(world, model, agent, users, 1, seed + 1)
        return compute_user_returns(users, event_users, events).total_reward

    planner_rewards = simulate_rewards(model.agent)
    myopic_rewards = simulate_rewards(model.predictor.myopic_agent)
    verdict = model.report["verdict"]
    intervals: dict[str, Any] = {
        "true": compute_relative_gain(planner_rewards, myopic_rewards).as_dict(),
        "simulated": verdict.get("lift"),
    }
    row: ResultRow = {
        "world": behaviour,
        "strength": strength,
        "rows": log.events.row_count,
        "verdict": verdict["long_term"],
    }
    for name, interval in intervals.items():
        for key in ("mean", "low", "high"):
            row[f"{name} {key}"] = round(interval[key], 3) if interval else None
    return row


def run_lift_study() -> Iterator[ResultRow]:
    """Yields the verdict and the true lift for each behaviour at each strength."""
    for seed, (strength, behaviour) in enumerate(product(LIFT_STRENGTHS, LIFT_BEHAVIOURS), FIRST_LIFT_SEED):
        with limit_blas_threads():
            row = measure_lift(behaviour, strength, seed)
        yield row
        jax.clear_caches()
