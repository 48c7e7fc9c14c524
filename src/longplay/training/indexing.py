"""Builds the approximate index of a large catalogue, and tunes its probe count against exact lists."""

import dataclasses
from collections.abc import Callable
from typing import cast

import numpy as np

from longplay.agents.ann.build import INDEX_SAMPLE_USERS, build_ann_index
from longplay.agents.ann.index import ANNIndex
from longplay.agents.base import Agent, IndexableAgent
from longplay.arrays import LARGE_CATALOGUE_SIZE
from longplay.model.model import Model
from longplay.report.types import IndexReport, TrainingReport
from longplay.runtime.budget import TimeBudget
from longplay.runtime.progress import log_progress
from longplay.scorers.base import TrainingData
from longplay.state.types import State

INDEXING_FIXED_SECONDS = 4
INDEXING_SECONDS_PER_ITEM = 15e-6
RECALL_USER_COUNT = 64
RECALL_CHECK_SECONDS = 15
TARGET_RECALL = 0.98  # of the exact top ten
MAX_PROBE_DOUBLINGS = 3
MIN_RECALL_GAIN = 0.004  # that justifies twice as many probes


def _needs_index(data: TrainingData) -> bool:
    return data.catalogue.n_items > LARGE_CATALOGUE_SIZE and data.settings.search == "auto"


def estimate_indexing_seconds(data: TrainingData) -> float:
    """Returns the time that a budget should reserve for one index of the catalogue of `data`."""
    if not _needs_index(data):
        return 0
    return INDEXING_FIXED_SECONDS + INDEXING_SECONDS_PER_ITEM * data.catalogue.n_items


def build_index_if_needed(
    agent: Agent, data: TrainingData, get_states: Callable[[np.ndarray], State], current_time: float, seed: int
) -> ANNIndex | None:
    """Returns an index of the catalogue, or None if all items are ranked instead.

    Args:
        agent: The agent whose scores the index approximates.
        data: The catalogue, and the events from which sample requests are drawn.
        get_states: Returns the states of an array of users.
        current_time: The time in seconds at which the index tells expired items from available ones.
        seed: The seed of the sample.
    """
    if not _needs_index(data) or not agent.is_indexable:
        return None
    log_progress("Indexing the catalogue")
    rng = np.random.default_rng([seed, 9])
    events = data.events
    sample_rows = rng.choice(np.flatnonzero(events.get_last_event_mask()), INDEX_SAMPLE_USERS)
    states = get_states(events.user[sample_rows])
    expiry_times = data.eligibility_rules.availability_periods[:, 1]
    indexable_agent = cast(IndexableAgent, agent)
    return build_ann_index(
        indexable_agent, data.catalogue, states, events.context[sample_rows], expiry_times, current_time, rng
    )


def get_recommended_pairs(model: Model, user_ids: list[str]) -> set[tuple]:
    """Returns the (user id, item index) pairs in the lists that `model` gives to `user_ids` at the end of its log."""
    items = model.recommend_at_log_end(user_ids).items
    return {(user_ids[row], int(items[row, slot])) for row, slot in np.argwhere(items)}


def compute_index_recall(model: Model, user_ids: list[str], exact_pairs: set[tuple]) -> float:
    """Returns the fraction of `exact_pairs` that `model` recommends to `user_ids`."""
    recalled_pairs = exact_pairs & get_recommended_pairs(model, user_ids)
    return len(recalled_pairs) / max(len(exact_pairs), 1)


def attach_tuned_index(model: Model, index: ANNIndex | None, budget: TimeBudget) -> Model:
    """Returns `model` with `index`. If `budget` allows, its probe count is doubled while recall improves.

    The report gets the final recall, which is measured on the users that the probe count was tuned on.
    """
    best_model = dataclasses.replace(model, index=index)
    if index is None or budget.remaining_seconds < RECALL_CHECK_SECONDS:
        return best_model
    sample_size = min(RECALL_USER_COUNT, len(model.users))
    user_ids = model.users.sample(sample_size, seed=model.report["seed"]).to_list()
    exact_pairs = get_recommended_pairs(dataclasses.replace(model, index=None), user_ids)

    best_recall = -1.0
    for doubling_count in range(MAX_PROBE_DOUBLINGS + 1):
        probe_count = int(index.probe_count) << doubling_count
        candidate_model = dataclasses.replace(model, index=dataclasses.replace(index, probe_count=probe_count))
        recall = compute_index_recall(candidate_model, user_ids, exact_pairs)
        if recall < best_recall + MIN_RECALL_GAIN:
            break
        best_recall = recall
        index_report = IndexReport(probes=probe_count, recall=recall, users=len(user_ids))
        report: TrainingReport = {**model.report, "index": index_report}
        best_model = dataclasses.replace(candidate_model, report=report)
        if recall >= TARGET_RECALL:
            break
    return best_model
