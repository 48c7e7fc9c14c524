"""Q-learning transitions, compared with values calculated by hand."""

import numpy as np
import pytest
from ranker_logs import HOUR, NOON, TWO_USER_EVENTS, build_rows_and_indices
from tiny_logs import build_events_frame

from longplay.agents.rankers.transitions import QObjective, build_ranker_transitions


@pytest.mark.parametrize(
    ("is_across_visits", "expected_has_next_step"),
    [(True, [False, True, True, True, False]), (False, [False, True, False, True, False])],
)
def test_transitions_have_next_request_and_total_reward(is_across_visits, expected_has_next_step):
    """User u's last event is too recent to count. The 43-hour absence after u's first event exceeds the timeout."""
    rows, row_indices = build_rows_and_indices(build_events_frame(TWO_USER_EVENTS))
    objective = QObjective(
        discount=0.4,
        activeness_weight=2,
        return_timeout_seconds=24 * HOUR,
        is_across_visits=is_across_visits,
        is_warm_started=False,
        is_implicit_feedback=False,
    )
    transitions = build_ranker_transitions(rows, np.arange(6), NOON + 20 * HOUR, objective)

    assert transitions.row_index.tolist() == row_indices[[0, 1, 2, 4, 5]].tolist()
    assert transitions.has_next_step.tolist() == expected_has_next_step
    assert transitions.next_row_index[1] == row_indices[2]
    activeness = np.array([0.5, 0.5 * np.exp(-1.2e-5 * 43 * HOUR) + 0.32])
    absence_seconds = HOUR * np.array([24, 5])
    expected_rewards = 1 + 2 * activeness * np.expm1(-1.2e-5 * absence_seconds)
    assert transitions.reward[:2] == pytest.approx(expected_rewards)
