"""Validation ranks a large catalogue in chunks."""

import numpy as np
import pytest

import longplay
from longplay.runtime.budget import TimeBudget
from longplay.scorers import validation
from longplay.scorers.base import FitContext
from longplay.scorers.fitters import build_scorer_fitters
from longplay.training.data import prepare_training_data


@pytest.mark.parametrize("scorer_name", ["knn", "mf"])
def test_chunked_ranks_are_exact_up_to_requested_depth(feed, scorer_name, monkeypatch):
    events, _ = feed
    data = prepare_training_data(longplay.read_log(events.filter(reward=1).drop("reward")))
    validation_mask = data.events.get_last_event_mask()
    fitter = build_scorer_fitters([scorer_name], data.settings)[scorer_name]
    context = FitContext(None, np.random.default_rng(0), TimeBudget())
    scorer = fitter.fit(data.select_events(~validation_mask), context).scorer

    def compute_ranks(depth):
        validation_set = validation.ValidationSet.from_training_data(data, validation_mask, np.random.default_rng(0))
        return validation_set.compute_ranks(scorer, depth)

    exact_ranks = compute_ranks(1000)
    monkeypatch.setattr("longplay.scorers.validation.LARGE_CATALOGUE_SIZE", 160)
    monkeypatch.setattr("longplay.scorers.base.LARGE_CATALOGUE_SIZE", 160)
    monkeypatch.setattr(validation, "RANKING_CHUNK_ITEM_COUNT", 48)
    chunked_ranks = compute_ranks(20)
    assert 10 < (exact_ranks < 20).sum() < len(exact_ranks) - 10
    assert chunked_ranks.clip(max=20).tolist() == exact_ranks.clip(max=20).tolist()
