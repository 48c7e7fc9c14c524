"""Logs in which no item changes who leaves or returns, so that a planner has nothing to gain."""

import numpy as np
import polars as pl
from user_simulator import DAY, UserSimulator

import longplay
from longplay.logs.capabilities import get_no_visit_support_reason, infer_log_feedback_type
from longplay.logs.splits import assign_user_folds
from longplay.runtime.budget import TimeBudget
from longplay.runtime.resources import limit_blas_threads
from longplay.training.trainer import Trainer
from longplay.user_model.controls import ENGAGEMENT_MEMBER_COUNT
from longplay.user_model.engagement import fit_engagement_model
from longplay.user_model.features import build_engagement_rows

UNCONFOUNDED_SCENARIOS = ("at random", "popular items", "sticky", "leaving after skips")
CONFOUNDED_SCENARIOS = ("shown late", "shown to the restless", "ends mid-visit", "sampled by item")


def generate_null_log(scenario, seed, user_count):
    """Returns a `Log` of `scenario`, which is one of those above."""
    simulator = UserSimulator(user_count, items=400, tags=8, seed=seed)
    rng = simulator.rng
    is_confounded = simulator.tag < 3
    restlessness = rng.normal(0, rng.uniform(0.2, 1), user_count)
    step_slope = rng.uniform(0, 0.15)
    if scenario == "shown late":
        step_slope += 0.15
    skip_effect = 1.0 if scenario == "leaving after skips" else 0.0
    strength = rng.uniform(3, 30)
    stickiness = rng.uniform(3, 15)
    launch_weight = 0.05

    def compute_leave_logits(request):
        return -2.9 + restlessness[request.user] + step_slope * request.step + skip_effect * ~request.liked

    def compute_weights(request):
        if scenario == "popular items":
            return np.exp(1.5 * simulator.quality)
        if scenario == "sticky" or (scenario == "sampled by item" and seed % 2):
            shares_last_tag = simulator.tag == simulator.tag[request.last_items[:, :1]]
            return np.where(shares_last_tag & (request.step > 0), stickiness, 1)
        if scenario == "shown late":
            return np.where(is_confounded == (request.step > 3), strength, 1)
        if scenario == "shown to the restless":
            return np.where(is_confounded == (restlessness[request.user, None] > 0), strength, 1)
        if scenario == "ends mid-visit":
            return np.where(is_confounded, launch_weight, 1)
        return 1.0

    def select_items(request):
        return simulator.sample_items(request, compute_weights(request))

    events = simulator.generate_log(
        compute_leave_logits, select_items, visit_count=10, compute_log_return_rates=lambda _: -0.3 * restlessness
    )
    if scenario == "ends mid-visit":  # everyone comes for a launch of some items, and the export truncates their visits
        launch_weight = strength
        end_time = events["timestamp"].max() + DAY // 8
        start_times = end_time - rng.integers(100, size=user_count)
        last_visits = simulator.simulate_visit(compute_leave_logits, select_items, start_times)
        events = pl.concat([events, last_visits.filter(pl.col("timestamp") <= end_time)])
    if scenario == "sampled by item":
        sampled_items = simulator.items[rng.random(len(simulator.items)) < rng.uniform(0.15, 0.8)]
        events = events.filter(pl.col("item_id").is_in(sampled_items.tolist()))
    return longplay.read_log(events, items=simulator.build_items_frame().select("item_id", "tags"))


def check_item_effects(log):
    """Each head's checks, as `train` finds them with its default seed, without fitting a response head."""
    trainer = Trainer(log, 0)
    rng = np.random.default_rng([0, 1])
    with limit_blas_threads():
        rows = build_engagement_rows(
            trainer.data, trainer.outcomes, assign_user_folds(log.events, 2 * ENGAGEMENT_MEMBER_COUNT, 0), rng
        )
        return fit_engagement_model(trainer.data, rows, rng, TimeBudget())[1]


def compute_auto_verdict(log):
    """`auto`'s verdict, and whether it came to a simulation.

    Unless items matter to a head, the verdict is inconclusive whatever the response head, so that is not fitted.
    """
    if get_no_visit_support_reason(log, infer_log_feedback_type(log)[0]):
        return "inconclusive", False
    if not any(checks["items_matter"] for checks in check_item_effects(log).values()):
        return "inconclusive", False
    return Trainer(log, 0).train("auto").report["verdict"]["long_term"], True
