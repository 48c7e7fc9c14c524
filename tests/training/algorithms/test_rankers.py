"""DRN, DRRM and their baselines on logs with very little data."""

import numpy as np
import polars as pl
import pytest
from tiny_logs import build_events_frame

import longplay
from longplay.agents.rankers.training_rows import build_ranker_rows, create_feature_extractor
from longplay.settings.algorithms import RankerConfig
from longplay.training.trainer import Trainer

ONE_USER_ONE_ITEM = build_events_frame([("u", "a", 60 * index, index % 2) for index in range(6)])
ONE_UNTIMED_EVENT_PER_USER = pl.DataFrame({"user_id": list("uvwxyz"), "item_id": list("aabbca")})


@pytest.mark.parametrize(
    ("agent", "events"),
    [("drn", ONE_USER_ONE_ITEM), ("drrm", ONE_UNTIMED_EVENT_PER_USER), ("bpr", ONE_UNTIMED_EVENT_PER_USER)],
    ids=["drn", "drrm", "bpr"],
)
def test_a_degenerate_log_gives_a_model(agent, events):
    model = longplay.train(events, agent, settings={"effort": 0.01, "width": 8, "history": 1, "batch": 2})
    assert model.recommend(["nobody"], 1)["item"].to_list() == ["a"]
    assert np.isfinite(model.predict(events)).all()


def test_a_next_item_agent_rejects_a_log_whose_only_like_is_its_last_event():
    events = build_events_frame([("u", str(index), index, index // 9) for index in range(10)])
    with pytest.raises(longplay.InputError, match="none before its last tenth"):
        longplay.train(events, "fpmc")


def test_validation_events_take_at_most_a_third_of_a_rankers_rows():
    data = Trainer(longplay.read_log(ONE_USER_ONE_ITEM), 0).data
    config = RankerConfig()
    feature_extractor = create_feature_extractor(data, config)
    max_rows = 3
    validation_mask = np.arange(6) > 2
    rng = np.random.default_rng(0)
    _, row_indices = build_ranker_rows(data, config, feature_extractor, rng, max_rows, validation_mask)
    assert row_indices.tolist() == [1, 2, 5]
