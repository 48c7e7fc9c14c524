import numpy as np
import pytest

from longplay.evaluation.metrics.visits import compute_visit_metrics, find_dominant_tags


def test_dominant_tags_cover_at_most_80_percent_and_are_never_empty():
    one_hot = np.eye(3, dtype=bool)
    assert find_dominant_tags(one_hot[[2] * 5 + [0] * 3 + [1] * 2]).tolist() == [2, 0]
    assert find_dominant_tags(one_hot[[1] * 9 + [0]]).tolist() == [1]


def test_visit_metrics_match_worked_example():
    metrics = compute_visit_metrics(
        is_visit_start=np.array([1, 0, 0, 1], bool),
        items=np.array([0, 1, 2, 0]),
        rewards=np.array([1, 0, 2, 3.0]),
        tags=np.array([[1, 0, 0], [1, 1, 0], [0, 0, 1], [0, 0, 1]], bool),
        dominant_tags=np.array([0]),
        popularity=np.exp([-1.0, -2, -3, -9]),
    )
    expected = {
        "reward": 3,
        "length": 2,
        "reward_per_step": 1.5,
        "mcd": (2 / 3 + 1) / 2,
        "coverage": 0.75,
        "diversity": (0.5 + 1 + 1) / 3,
        "novelty": 7 / 4,
    }
    assert metrics == pytest.approx(expected)
