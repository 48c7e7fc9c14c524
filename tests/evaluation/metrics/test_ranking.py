import numpy as np
import pytest

from longplay.arrays import Events
from longplay.evaluation.metrics.ranking import TrainingItemStatistics, compare_predictions, compute_list_statistics


def test_list_statistics_match_worked_example():
    """All four users have item 1, and one has item 2. Tag 1 is dominant. The second list has empty slots."""
    events = Events(np.array([1, 1, 2, 3, 4]), np.array([1, 2, 1, 1, 1]), *[np.zeros(5)] * 5)
    tags = np.array([[0], [1], [2], [2]])
    item_statistics = TrainingItemStatistics.from_events(events, np.ones(5, bool), tags, 5)
    statistics = compute_list_statistics(np.array([[1, 2, 3], [2, 0, 0]]), item_statistics)
    means = {name: interval["mean"] for name, interval in statistics.items()}
    assert means == pytest.approx({"coverage": 1, "novelty": 6 / 4, "mcd": 1 / 4, "diversity": 2 / 3})


def test_auc_standard_error_matches_spread_over_samples():
    rng = np.random.default_rng(0)
    users = np.arange(800) // 8
    intervals = []
    for is_liked in rng.random((200, 800)) < 0.3:
        predictions = {"model": is_liked + rng.normal(size=800)}
        result = compare_predictions(predictions, is_liked, users, np.arange(800), binary=True)
        intervals.append(result["models"]["model"])
    means = [interval["mean"] for interval in intervals]
    mean_width = np.mean([interval["high"] - interval["low"] for interval in intervals])
    assert mean_width / 2 / 1.98 == pytest.approx(np.std(means), rel=0.15)
    assert np.mean(means) == pytest.approx(0.760, abs=0.01)  # the standard normal CDF at 1 / sqrt(2)


def test_predicting_page_length_gives_auc_of_one_half():
    """Each user has pages of 2 and 10 items with one like each. The model predicts 1 / length, which ranks nothing."""
    page_lengths = np.tile([2, 10], 20)
    pages = np.repeat(np.arange(40), page_lengths)
    is_liked = np.diff(pages, prepend=-1) > 0
    result = compare_predictions({"model": 1 / page_lengths[pages]}, is_liked, pages // 2, pages, binary=True)
    assert result["auc_within"] == "page"
    assert result["auc"] == 0.5
    assert result["models"]["model"]["mean"] == 0.5
    assert result["pooled_auc"] == pytest.approx((9.5 + 4.5) / 20)


def test_feed_auc_is_mean_over_users():
    """User 0's like outranks one skip and ties with the other. User 1's is last. User 2 has no skip."""
    predictions = {"model": np.array([0.5, 0.5, 0.1, 0.7, 0.8, 0.9])}
    outcomes = np.array([1, 0, 0, 1, 0, 1])
    users = np.array([0, 0, 0, 1, 1, 2])
    result = compare_predictions(predictions, outcomes, users, np.arange(6), binary=True)
    assert result["auc_within"] == "user"
    assert result["auc"] == (0.75 + 0) / 2
