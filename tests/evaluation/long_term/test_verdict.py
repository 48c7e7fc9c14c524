import numpy as np
import pytest
from null_effect_logs import CONFOUNDED_SCENARIOS, compute_auto_verdict, generate_null_log

from longplay.arrays import SECONDS_PER_DAY, Events
from longplay.evaluation.long_term.lift import SimulatedLift
from longplay.evaluation.long_term.response_lift import ResponseLift
from longplay.evaluation.long_term.verdict import (
    add_response_lift,
    build_lift_verdict,
    build_verdict_report,
    compute_ab_test_size,
)
from longplay.learning.confidence_intervals import ConfidenceInterval

EVENTS = Events(
    user=np.arange(100),
    item=np.ones(100, int),
    reward=np.tile([1.0, 3], 50),
    time=SECONDS_PER_DAY * np.linspace(1, 8, 100),
    is_visit_start=np.ones(100, bool),
    is_same_page=np.zeros(100, bool),
    context=np.zeros((100, 0), int),
)


@pytest.mark.parametrize(
    ("low", "high", "expected_label", "expected_advice"),
    [
        (0.1, 0.3, "better", "Serve the planner"),
        (-0.1, 0.3, "inconclusive", "about 1,000 events"),  # 100 x (0.2 / 0.09 x 2.8 / 1.96)^2
        (-0.3, -0.1, "worse", "Keep the myopic"),
    ],
)
def test_verdict_follows_lift_interval(low, high, expected_label, expected_advice):
    interval = ConfidenceInterval((low + high) / 2, low, high)
    lift = SimulatedLift(interval, 14, {"visits": interval}, {}, {}, {})
    report = build_verdict_report(build_lift_verdict(lift, ["leaving"]), EVENTS, 14, {"tags": 1}, "myopic")
    assert report["long_term"] == expected_label
    assert expected_advice in report["next_steps"][0]


def test_ab_test_size_matches_worked_example():
    """The coefficient of variation is 0.5, so each arm needs 2 x (2.8 x 0.5 / 0.1)^2 users."""
    test_size = compute_ab_test_size(EVENTS, 0.1, 14)
    assert test_size["users_per_arm"] == pytest.approx(392, abs=1)
    assert test_size["days"] == 7


@pytest.mark.parametrize("scenario", CONFOUNDED_SCENARIOS)
def test_confounded_log_without_item_effects_is_inconclusive(scenario):
    assert compute_auto_verdict(generate_null_log(scenario, 1000, 400)) == ("inconclusive", False)


@pytest.mark.parametrize(
    ("engagement_lift", "response_lift", "expected_label", "expected_lift"),
    [
        ((0.2, 0.1, 0.3), (0.5, 0.2, 1.0), "better", (0.8, 0.32, 1.6)),
        ((0.2, 0.1, 0.3), (0.0, -0.1, 0.1), "better", (0.2, 0.1, 0.3)),
        ((-0.2, -0.3, -0.1), (0.5, 0.2, 1.0), "better", (0.5, 0.2, 1.0)),
        ((0.0, -0.1, 0.1), (0.02, 0.005, 0.04), "inconclusive", (0.0, -0.1, 0.1)),
    ],
)
def test_verdict_compounds_only_the_channels_with_a_clear_gain(
    engagement_lift, response_lift, expected_label, expected_lift
):
    lift = SimulatedLift(ConfidenceInterval(*engagement_lift), 14, {}, {}, {}, {})
    responses = ResponseLift(ConfidenceInterval(*response_lift), 30, np.array([0.01, 0.25, -0.5]), {}, {})
    verdict = add_response_lift(build_lift_verdict(lift, ["leaving"]), responses, ["a", "b", "c"])
    assert verdict.long_term == expected_label
    assert verdict.total_lift == pytest.approx(expected_lift)
    assert list(verdict.responses["tag_shifts"].items()) == [("c", -0.5), ("b", 0.25)]
