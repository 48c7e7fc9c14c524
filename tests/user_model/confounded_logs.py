"""Simulated logs in which the time or the context affects both the items shown and the users' engagement."""

import numpy as np
import polars as pl
from user_simulator import DAY, UserSimulator

import longplay
from longplay.logs.events.outcomes import compute_visit_outcomes
from longplay.logs.splits import assign_user_folds
from longplay.training.data import prepare_training_data
from longplay.user_model.controls import ENGAGEMENT_MEMBER_COUNT
from longplay.user_model.features import build_engagement_rows

VISIT_GAP_SECONDS = 1800


def is_night(times):
    return times % DAY < DAY // 2


def get_device(users):
    return users % 2


def generate_confounded_log(is_confounded, tag_effect=0.0):
    """Returns a log that shows tags 0 to 2 more where `is_confounded(users, times)`, and users leave and return sooner.

    Items have no effect, except that a visit's fraction of tag 5, times `tag_effect`, adds to the log return rate.
    """
    simulator = UserSimulator(users=400, items=60)
    is_confounded_item = simulator.tag < 3

    def compute_leave_logits(request):
        return -1.5 + is_confounded(request.user, request.time)

    def select_items(request):
        simulator.is_seen[:] = False
        is_preferred = is_confounded_item == is_confounded(request.user, request.time)[:, None]
        return simulator.sample_items(request, np.where(is_preferred, 10, 1))

    def compute_log_return_rates(visit_events):
        visit_events = visit_events.with_columns(has_tag=simulator.tag[visit_events["item_id"]] == 5)
        visits = visit_events.group_by("user_id").agg(start_time=pl.min("timestamp"), tag_fraction=pl.mean("has_tag"))
        visits = visits.sort("user_id")
        confounder_effects = is_confounded(simulator.users, visits["start_time"].to_numpy())
        return confounder_effects + tag_effect * visits["tag_fraction"].to_numpy()

    events = simulator.generate_log(compute_leave_logits, select_items, 16, compute_log_return_rates)
    events = events.with_columns(device=pl.format("d{}", get_device(pl.col("user_id"))))
    items = simulator.build_items_frame().select("item_id", "tags")
    return longplay.read_log(events, items=items, columns={"context": ["device"]})


def generate_night_log(tag_effect=0.0):
    """Returns a log that is confounded by the time of day. `tag_effect` is that of `generate_confounded_log`."""
    return generate_confounded_log(lambda users, times: is_night(times), tag_effect)


def build_data_and_rows(log):
    """Returns the `TrainingData` and the `EngagementRows` of `log`."""
    data = prepare_training_data(log)
    outcomes = compute_visit_outcomes(log.events, end_time=log.end_time, gap_seconds=VISIT_GAP_SECONDS)
    folds = assign_user_folds(log.events, ENGAGEMENT_MEMBER_COUNT, 0)
    return data, build_engagement_rows(data, outcomes, folds, np.random.default_rng(0))
