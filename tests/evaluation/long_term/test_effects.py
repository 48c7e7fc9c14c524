"""The analyses of leaving and returning find true effects, and report only contrasts that the log supports."""

import numpy as np
import polars as pl
import pytest
from user_simulator import UserSimulator

import longplay
from longplay.arrays import Events, get_positions_in_group
from longplay.evaluation.long_term.leaving import analyse_leaving
from longplay.evaluation.long_term.returning import analyse_returning, choose_contrast
from longplay.logs.events.outcomes import compute_visit_outcomes
from longplay.report.text import describe_leaving, describe_returning

PAGE_COUNT = 8000
PAGES_PER_USER = 40
EMPTY_TAGS = np.zeros((11, 1), int)


def decode_names(indices):
    return list(map(str, indices))


def generate_pages(like_counts, get_leave_probability):
    """Returns the analyses' arguments for pages of 3 or 12 items, with `like_counts` likes.

    `get_leave_probability(page_lengths, like_counts)` is the probability that a visit ends after each page.
    """
    rng = np.random.default_rng(0)
    page_lengths = rng.choice([3, 12], PAGE_COUNT)
    has_left = rng.random(PAGE_COUNT) < get_leave_probability(page_lengths, like_counts)
    users, user_page_indices = np.divmod(np.arange(PAGE_COUNT), PAGES_PER_USER)
    is_visit_start = np.roll(has_left, 1) | (user_page_indices == 0)
    gap_seconds = np.where(is_visit_start, 3600 + rng.exponential(3600, PAGE_COUNT), 10)
    times = gap_seconds.reshape(-1, PAGES_PER_USER).cumsum(axis=1).ravel()

    pages = np.repeat(np.arange(PAGE_COUNT), page_lengths)
    is_page_start = np.diff(pages, prepend=-1) > 0
    is_liked = get_positions_in_group(is_page_start) < like_counts[pages]
    events = Events(
        user=users[pages],
        item=rng.integers(1, 11, len(pages)),
        reward=is_liked,
        time=times[pages],
        is_visit_start=is_visit_start[pages] & is_page_start,
        is_same_page=~is_page_start,
        context=np.zeros((len(pages), 0)),
    )
    return events, compute_visit_outcomes(events, end_time=times.max(), gap_seconds=1800), is_liked, EMPTY_TAGS


def test_page_length_is_not_reported_as_effect_of_skips_or_likes():
    arguments = generate_pages(np.ones(PAGE_COUNT, int), lambda lengths, _: np.where(lengths == 12, 0.6, 0.2))
    leaving = analyse_leaving(*arguments, decode_names, decode_names)
    assert "A skip in place of a like varies too little" in " ".join(describe_leaving(leaving))
    assert [rate["when"] for rate in leaving["by_response"]] == ["after a like"]
    assert leaving["by_response"][0]["chance"]["mean"] == pytest.approx(leaving["chance"])
    returning = analyse_returning(*arguments, decode_names)
    assert not any("likes" in effect["name"] for effect in returning["causes"])


def test_skip_effect_is_separated_from_page_length_effect():
    like_counts = np.random.default_rng(1).integers(3, size=PAGE_COUNT)
    arguments = generate_pages(like_counts, lambda lengths, likes: np.where(lengths == 12, 0.6, 0.3) - 0.1 * likes)
    leaving = analyse_leaving(*arguments, decode_names, decode_names)
    assert leaving["skip"]["mean"] == pytest.approx(0.1, abs=0.015)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (np.linspace(0, 0.4, 101), (0.04, 0.36)),
        (np.r_[np.zeros(960), np.linspace(0.1, 0.3, 41)], (0, 0.2)),
        (np.r_[np.zeros(990), np.ones(10)], None),
    ],
)
def test_contrast_is_between_common_values(values, expected):
    assert choose_contrast(values) == pytest.approx(expected)


def test_true_effects_are_reported_and_confounded_tag_is_not():
    """Tag 1 is clickbait and tag 2 shortens absences. Tag 3 is shown late and to users who leave often."""
    simulator = UserSimulator(users=800)
    simulator.like_probabilities[:, simulator.tag == 1] **= 0.5
    leaves_often = simulator.users % 2

    def compute_leave_logits(state):
        is_clickbait = simulator.tag[state.item] == 1
        return -3.5 + leaves_often[state.user] + 0.15 * state.step + 0.8 * ~state.liked + 1.2 * is_clickbait

    def select_items(state):
        extra_weights = 4 * leaves_often[state.user, None] + 4 * (state.step > 4)
        return simulator.sample_items(state, 1 + (simulator.tag == 3) * extra_weights)

    def compute_log_return_rates(visit):
        visit = visit.with_columns(has_tag=simulator.tag[visit["item_id"]] == 2)
        tag_fractions = visit.group_by("user_id").agg(pl.mean("has_tag")).sort("user_id")["has_tag"]
        return 1.5 * tag_fractions.to_numpy()

    events = simulator.generate_log(
        compute_leave_logits, select_items, compute_log_return_rates=compute_log_return_rates
    )
    log = longplay.read_log(events, items=simulator.build_items_frame())
    outcomes = compute_visit_outcomes(log.events, end_time=log.end_time, gap_seconds=1800)
    arguments = (log.events, outcomes, log.events.reward > 0, log.item_tags)
    leaving = analyse_leaving(*arguments, log.items.decode, log.tags.decode)
    returning = analyse_returning(*arguments, log.tags.decode)

    assert [effect["name"] for effect in leaving["tags"] if effect["leaving"]["low"] > 0] == ["t1"]
    assert {simulator.tag[int(effect["name"])] for effect in leaving["items"] if effect["bait"]} == {1}
    assert leaving["by_step"][0]["chance"]["high"] < leaving["by_step"][9]["chance"]["low"]
    findings = " ".join([*describe_leaving(leaving), *describe_returning(returning)])
    assert "in place of a like raises" in findings
    assert "items makes no clear difference" in findings
    assert "end visits: t1." in findings
    assert "t2\u201d rather than 0% raises" in findings
