import numpy as np
import pytest

import longplay
from longplay.evaluation.off_policy.estimators import (
    Episodes,
    compute_estimator_terms,
    compute_policy_estimates,
    compute_policy_overlap,
)


def test_estimator_terms_match_worked_example():
    """The first episode has weights 2 and then 6. The second has one step, of weight 0.5."""
    episodes = Episodes(np.array([1, 1, 2]), np.array([True, False, True]), np.array([1.0, 2, 4]))
    ratios = np.array([2, 3, 0.5])
    terms = compute_estimator_terms(episodes, ratios, logged_q=np.array([2.0, 1, 3]), target_q=np.array([3.0, 2, 1]))
    assert terms["ips"].tolist() == [2 * 1 + 6 * 2, 0.5 * 4]
    assert terms["self_normalised"].mean() == pytest.approx((2 + 2) / 2.5 + 12 / 6.5)
    assert terms["direct"].tolist() == [3, 1]
    assert terms["doubly_robust"].tolist() == [3 + 2 * (1 - 2) + 2 * 2 + 6 * (2 - 1), 1 + 0.5 * (4 - 3)]


def test_38_clicks_give_wide_intervals(shared_data):
    """The target is the logging policy, which is the best case for every estimator."""
    events = longplay.read_log(shared_data / "open-bandit/random_all.csv.gz").events
    episodes = Episodes(events.user, np.ones(events.row_count, bool), events.reward)
    ratios = np.ones(events.row_count)
    assert events.reward.sum() == 38
    assert compute_policy_overlap(episodes, ratios).declined is None
    q_values = np.full(events.row_count, 0.004)
    terms = compute_estimator_terms(episodes, ratios, q_values, q_values)
    for interval in compute_policy_estimates(terms, events.user).values():
        assert interval["high"] > 1.8 * interval["low"]
