"""Offline training of rankers, on a log whose Q-values are known."""

import numpy as np
import polars as pl
import pytest
from ranker_logs import CLICK_RATES, create_clickbait_trainer


@pytest.fixture(scope="module")
def trainer():
    return create_clickbait_trainer()


def compute_mean_item_scores(model):
    recommendations = model.recommend(np.arange(16), 3)
    mean_scores = recommendations.group_by("item").agg(pl.col("score").mean())
    return dict(mean_scores.iter_rows())


@pytest.mark.parametrize("warm_start", [True, False])
def test_q_learning_prefers_visit_return_to_immediate_click(trainer, warm_start):
    """Q(clickbait) = 0.7. Q(medium_rate) = 0.5 + 0.8 x 0.9 x Q(medium_rate) = 1.79, and Q(low_rate) is 0.4 less.

    One row in ten lacks medium_rate among its six candidates, which lowers its maximum Q. That subtracts about 0.15.
    """
    model = trainer.train("idqn", discount=0.8, warm_start=warm_start, effort=2)
    scores = compute_mean_item_scores(model)
    assert scores["medium_rate"] - scores["clickbait"] == pytest.approx(0.94, abs=0.25)
    assert scores["medium_rate"] - scores["low_rate"] == pytest.approx(0.4, abs=0.25)
    if warm_start:
        predictions = model.predict(pl.DataFrame({"user_id": 0, "item_id": list(CLICK_RATES)}))
        assert predictions == pytest.approx(list(CLICK_RATES.values()), abs=0.1)
        myopic_scores = compute_mean_item_scores(trainer.train("idqn", discount=0, effort=2))
        assert max(myopic_scores, key=myopic_scores.get) == "clickbait"


def test_myopic_agent_can_use_windowed_features(trainer):
    """`also=windows` adds DRN's network to the candidate scorers, and it learns the three click rates."""
    model = trainer.train("myopic", also="windows")
    losses = model.report["validation"]["models"]
    assert losses["windows"] == pytest.approx(losses["popularity"], abs=0.02)
