"""The encoding of confounders, and its use by the report's analyses."""

import numpy as np
from user_model.confounded_logs import VISIT_GAP_SECONDS, generate_night_log
from user_simulator import DAY, START_TIMESTAMP

from longplay.arrays import Events
from longplay.evaluation.long_term.leaving import analyse_leaving
from longplay.evaluation.long_term.returning import analyse_returning
from longplay.logs.events.outcomes import compute_visit_outcomes
from longplay.user_model.confounders import encode_confounders, measure_span_days

HOUR = 3600


def test_report_flags_no_tag_or_item_that_is_confounded_with_hour():
    log = generate_night_log()
    outcomes = compute_visit_outcomes(log.events, end_time=log.end_time, gap_seconds=VISIT_GAP_SECONDS)

    def find_significant_sections(events):
        arguments = (events, outcomes, events.reward > 0, log.item_tags)
        leaving = analyse_leaving(*arguments, log.items.decode, log.tags.decode)
        returning = analyse_returning(*arguments, log.tags.decode)
        sections = {"items": leaving["items"], "tags": leaving["tags"], "causes": returning["causes"]}
        return {name for name, effects in sections.items() if any(effect["stands_out"] for effect in effects)}

    times_without_hours = np.where(log.events.time > log.end_time - DAY, log.end_time, START_TIMESTAMP)
    assert find_significant_sections(log.events._replace(time=times_without_hours)) == {"items", "tags", "causes"}
    assert find_significant_sections(log.events) == set()


def test_early_outlier_changes_neither_trend_nor_span():
    """There are 16 one-event visits in each of 8 hours, and one visit in 1970."""
    times = np.r_[0, START_TIMESTAMP + HOUR * np.arange(8).repeat(16)]
    row_count = len(times)
    ones = np.ones(row_count, int)
    events = Events(
        user=ones,
        item=ones,
        reward=ones,
        time=times,
        is_visit_start=np.ones(row_count, bool),
        is_same_page=np.zeros(row_count, bool),
        context=np.zeros((row_count, 0), int),
    )

    confounders = encode_confounders(events)

    assert confounders.trend[1::16].tolist() == [0, 1, 2, 3, 4, 4, 5, 6]  # 8 * (1, 17, 33, ...) // 130
    assert confounders.period[1::16].tolist() == list(range(8))
    assert list(confounders.get_groups()) == ["hour", "trend", "period"]  # both dates are Thursdays
    assert measure_span_days(times) == 7 / 24
