import numpy as np
import pytest
from tiny_logs import TAGGED_ITEMS, build_events_frame, build_log_and_data

from longplay.state.replay import build_cached_states, collect_observations, observe_full_state, take_rows
from longplay.state.transition import compute_decayed_item_counts, likeness, split_conditions

ROWS = [("u", "a", 0, 1), ("u", "b", 60, 0), ("u", "d", 120, 1), ("u", "e", 3720, 0), ("u", "c", 3730, 1)]
LOG, DATA = build_log_and_data(build_events_frame(ROWS), TAGGED_ITEMS)
CATALOGUE = DATA.catalogue


def test_state_after_five_events_matches_known_values():
    state = take_rows(build_cached_states(CATALOGUE, DATA.events), 1)
    assert LOG.items.decode(state.items[:6]).to_list() == ["c", "e", "d", "b", "a", None]
    assert state.liked[:6].tolist() == [1, 0, 1, 0, 1, 0]
    assert state.steps[:6].tolist() == [1, 0, 2, 1, 0, -1]
    assert state.ages[:5].tolist() == [0, 10, 3610, 3670, 3730]
    assert state.visit_count == 1
    assert state.depth == 2
    assert state.total_reward == 3
    assert state.absence_totals == pytest.approx([1 / 24, np.log(2)])
    expected_hourly_count = sum(0.5 ** (age / 3600) for age in state.ages[:5])
    assert state.decayed_counts[0, 0] == pytest.approx(expected_hourly_count, rel=1e-5)

    overall, liked, mid_visit, repeats, topics = split_conditions(CATALOGUE, state.condition_counts)
    # The counts are of events, likes and departures. The user left once, after liking d.
    assert overall.tolist() == [5, 3, 1]
    assert liked.tolist() == [3, 3, 1]
    assert mid_visit.tolist() == [3, 2, 1]
    # b repeats a's tag. e shares d's, but in a different visit.
    assert repeats.tolist() == [[1, 1, 1], [0, 0, 0], [0, 0, 0]]
    (tag_index,) = LOG.tags.encode_exact(["z"])
    assert topics[:, tag_index - 1].tolist() == [2, 1, 1]


def test_rows_of_a_page_share_a_step():
    rows = [("u", item, time, 1) for item, time in zip("abcde", (0, 0, 0, 9, 9), strict=True)]
    _, data = build_log_and_data(build_events_frame(rows), TAGGED_ITEMS, surface="page")
    request_states = collect_observations(data.catalogue, data.events, observe_full_state)
    assert request_states.step.tolist() == [0, 0, 0, 1, 1]
    assert request_states.depth.tolist() == [0, 1, 2, 3, 4]


def test_items_with_a_shared_tag_are_similar_and_unknown_items_are_not():
    items = LOG.items.encode_exact(["a", "b", "c", "?"])
    shares_tag = likeness(CATALOGUE, items, items)[0]
    assert shares_tag.tolist() == [[1, 1, 0, 0], [1, 1, 1, 0], [0, 1, 1, 0], [0, 0, 0, 0]]


def test_item_counts_decay_with_age():
    counts = compute_decayed_item_counts(
        item_count=3, items=np.array([1, 1, 2]), rewards=np.array([1.0, 0, 1]), ages=np.array([0.25, 0, 0.5])
    )
    assert counts.event_counts[:2].tolist() == [[0, 2, 1], [0, 1.5, 0.25]]
    assert counts.reward_sums[:2].tolist() == [[0, 1, 1], [0, 0.5, 0.25]]
