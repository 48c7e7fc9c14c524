"""How much more often than the average item each item is liked, which features of a user's taste discount.

A better recommender shows better items than the log did. Without this control, every topic that it showed would seem
to suit the user, and it would show that topic even more.
"""

import dataclasses

import numpy as np
from jaxtyping import Bool

from longplay.learning.random_effects import build_indicator_matrix, fit_random_effects
from longplay.logs.splits import sample_rows_by_user
from longplay.nets.layers import to_device_float32
from longplay.scorers.base import TrainingData
from longplay.scorers.design_blocks import build_item_blocks, select_block_rows
from longplay.scorers.fitters import has_explicit_feedback, is_collaborative_candidate
from longplay.scorers.item_profiles import MIN_PROFILE_USERS, find_first_responses

MAX_APPEAL_EVENTS = 500_000


def add_item_appeals(data: TrainingData, training_mask: Bool[np.ndarray, " events"]) -> TrainingData:
    """Returns `data` with `Catalogue.item_appeals`, from the events with `training_mask`.

    It is unchanged with implicit feedback, and if its catalogue turns over, because served items then have no appeal.
    """
    if not (has_explicit_feedback(data) and training_mask.any() and is_collaborative_candidate(data)):
        return data
    sample = data.select_events(training_mask)
    sample = sample.select_events(sample_rows_by_user(sample.events, MAX_APPEAL_EVENTS, seed=0))
    item_count = data.catalogue.n_items
    first_items = sample.events.item[find_first_responses(sample.events, item_count)]
    # A rare item's own effect would mostly repeat one user's response.
    is_frequent = np.bincount(first_items, minlength=item_count) >= MIN_PROFILE_USERS
    blocks = build_item_blocks(data.catalogue)
    blocks["item"] = build_indicator_matrix(np.arange(item_count) * is_frequent, item_count)
    fit = fit_random_effects("real", sample.is_liked, select_block_rows(blocks, sample.events.item))
    appeals = fit.compute_linear_predictor(blocks)
    appeals -= appeals[sample.events.item].mean()
    appeals[0] = 0
    return data._replace(catalogue=dataclasses.replace(data.catalogue, item_appeals=to_device_float32(appeals)))
