"""Off-policy estimates on simulated visits with two items, and the preparation of their logged feedback."""

from collections import defaultdict

import numpy as np
import pytest

from longplay.arrays import Events, Impressions, get_positions_in_group
from longplay.evaluation.off_policy.fitted_q import ActionPairs
from longplay.evaluation.off_policy.logged_feedback import (
    build_logged_feedback,
    get_low_overlap_reason,
    group_by_position,
)
from longplay.evaluation.off_policy.policies import evaluate_policies

CLICKBAIT_ITEM = 1
RETAINING_ITEM = 2
LIKE_PROBABILITIES = np.array([0, 0.6, 0.3])  # by item
STAY_PROBABILITIES = np.array([0, 0.2, 0.8])  # by item


def generate_feedback(seed=0, visit_count=1500, max_steps=4, propensity=0.7, has_lists=False):
    """`RETAINING_ITEM` is shown with the probability `propensity`, and otherwise `CLICKBAIT_ITEM`."""
    rng = np.random.default_rng(seed)
    shape = (visit_count, max_steps)
    item_matrix = np.where(rng.random(shape) < propensity, RETAINING_ITEM, CLICKBAIT_ITEM)
    has_stayed = rng.random(shape) < STAY_PROBABILITIES[item_matrix]
    is_reached = np.cumprod(np.c_[np.ones(visit_count), has_stayed[:, :-1]], axis=1) > 0
    users, steps = np.nonzero(is_reached)
    items = item_matrix[is_reached]
    rewards = (rng.random(len(items)) < LIKE_PROBABILITIES[items]).astype(float)
    all_rows = np.ones(len(items), bool)
    events = Events(users, items, rewards, np.zeros(len(items)), steps == 0, ~all_rows, all_rows[:, None])

    is_request_start = steps % 2 == 0 if has_lists else all_rows
    propensities = np.where(items == RETAINING_ITEM, propensity, 1 - propensity)
    impressions = Impressions(is_request_start.cumsum(), get_positions_in_group(is_request_start), propensities, False)
    return build_logged_feedback(events, impressions, all_rows)


def evaluate_constant_policies(feedback, **item_by_policy):
    """Evaluates policies that always show one item."""
    row_count = feedback.events.row_count
    policies = {}
    for name, item in item_by_policy.items():
        items = np.column_stack([feedback.events.item, np.full(row_count, item)])
        policies[name] = ActionPairs(items, np.zeros((row_count, 2, 1), np.float32))
    return evaluate_policies(feedback, policies)


def halve_propensities(feedback):
    impressions = feedback.impressions._replace(propensity=feedback.impressions.propensity / 2)
    return feedback._replace(impressions=impressions)


def reward_only_two_users(feedback):
    events = feedback.events._replace(reward=(feedback.events.user < 2).astype(float))
    return feedback._replace(events=events)


def test_every_estimators_interval_covers_true_reward():
    true_rewards = {"step": 0.3, "list": 0.3 * 1.8, "visit": 0.3 * (1 + 0.8 + 0.8**2 + 0.8**3)}
    coverage = defaultdict(list)
    for seed in range(40):
        result = evaluate_constant_policies(generate_feedback(seed, has_lists=True), retaining=RETAINING_ITEM)
        assert result["visit"]["steps"] == 4
        assert result["visit"]["whole"]
        for level, true_reward in true_rewards.items():
            for estimator, interval in result[level]["policies"]["retaining"]["estimates"].items():
                coverage[level, estimator].append(interval["low"] < true_reward < interval["high"] < 1.4 * true_reward)
    assert len(coverage) == 12
    assert min(map(np.mean, coverage.values())) >= 0.875


def test_clickbait_is_better_per_step_and_worse_per_visit():
    feedback = generate_feedback(visit_count=20_000, propensity=0.5)
    result = evaluate_constant_policies(feedback, retaining=RETAINING_ITEM, clickbait=CLICKBAIT_ITEM)
    assert result["step"]["differences"]["clickbait"]["high"] < 0
    assert result["visit"]["differences"]["clickbait"]["low"] > 0
    estimates = result["visit"]["policies"]["clickbait"]["estimates"]
    assert estimates["fitted_q"]["mean"] == pytest.approx(0.6 * 1.248, rel=0.03)

    visit_level = evaluate_constant_policies(feedback, clickbait=CLICKBAIT_ITEM)["visit"]
    assert visit_level["whole"]
    assert visit_level["logged"]["mean"] == pytest.approx(feedback.events.reward.sum() / 20_000)


@pytest.mark.parametrize(
    ("feedback", "item", "expected_reason"),
    [
        (generate_feedback(propensity=0.99), CLICKBAIT_ITEM, "effective sample size of"),
        (generate_feedback(), 3, "in 0 of"),
        (halve_propensities(generate_feedback()), RETAINING_ITEM, "weights average"),
        (reward_only_two_users(generate_feedback()), RETAINING_ITEM, "rewards"),
    ],
)
def test_unsupported_estimate_is_declined(feedback, item, expected_reason):
    result = evaluate_constant_policies(feedback, target=item)["step"]["policies"]["target"]
    assert "estimates" not in result
    assert expected_reason in result["declined"]


def test_visit_estimate_is_truncated_where_overlap_ends():
    feedback = generate_feedback(visit_count=6000, max_steps=12, propensity=0.4)
    visit_level = evaluate_constant_policies(feedback, retaining=RETAINING_ITEM)["visit"]
    interval = visit_level["policies"]["retaining"]["estimates"]["per_decision_doubly_robust"]
    true_reward = 0.3 * (1 - 0.8 ** visit_level["steps"]) / 0.2
    assert not visit_level["whole"]
    assert interval["low"] < true_reward < interval["high"]


def test_missing_propensities_are_estimated_and_labelled():
    events = generate_feedback().events
    is_visit_complete = np.ones(events.row_count, bool)
    feedback = build_logged_feedback(events, None, is_visit_complete)
    assert feedback.has_estimated_propensities
    assert get_low_overlap_reason(feedback) is None
    assert feedback.impressions.propensity[events.item == RETAINING_ITEM] == pytest.approx(0.7, abs=0.03)

    rare_item_events = events._replace(item=np.arange(events.row_count) % 500)
    assert "at most" in get_low_overlap_reason(build_logged_feedback(rare_item_events, None, is_visit_complete))


def test_visits_without_propensities_are_excluded():
    feedback = generate_feedback(visit_count=6000)
    feedback.impressions.propensity[feedback.events.user % 5 > 0] = np.nan
    visit_level = evaluate_constant_policies(feedback, retaining=RETAINING_ITEM)["visit"]
    assert visit_level["cases"] == 1200
    assert visit_level["policies"]["retaining"]["mean_weight"] == pytest.approx(1, abs=0.1)


def test_late_and_repeated_feedback_is_merged_into_its_position():
    ones = np.ones(5)
    requests = np.array([1, 1, 2, 1, 1])
    positions = np.array([1, 2, 0, 0, 0])
    events = Events(
        user=ones,
        item=10 * requests + positions,
        reward=np.array([0, 0, 0, 1, 2.0]),
        time=ones,
        is_visit_start=np.arange(5) == 0,
        is_same_page=np.zeros(5, bool),
        context=ones,
    )
    rows, grouped_events, impressions = group_by_position(events, Impressions(requests, positions, ones, False))
    assert rows.tolist() == [3, 0, 1, 2]
    assert grouped_events.reward.tolist() == [3, 0, 0, 0]
    assert grouped_events.is_visit_start.tolist() == [1, 0, 0, 0]
    assert impressions.is_request_start.tolist() == [1, 0, 0, 1]
