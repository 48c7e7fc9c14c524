"""The items' states on the request path, and new items."""

import time
from unittest.mock import Mock

import numpy as np
import polars as pl
import pytest

from longplay.serving.recommend import item_state_cache
from longplay.serving.store.events import read_latest_seq


def get_lifetime_counts(server, item_ids):
    """Returns the event count and like count of each of `item_ids`, as the next request would see them."""
    service = server.service
    with server.database.begin_read() as connection:
        snapshot = service.recommend_handler.item_state_cache.advance_snapshot(
            connection, service.live_snapshot, read_latest_seq(connection), np.inf
        )
    states = snapshot.model.catalogue.item_states
    items = snapshot.model.log.items.encode(item_ids)
    return np.stack([np.asarray(states.event_counts)[items, -1], np.asarray(states.like_counts)[items, -1]], 1)


def create_likes(item_id, count):
    return [{"user": f"other {index}", "item": item_id, "reward": 1, "time": time.time() - 1} for index in range(count)]


def test_other_users_feedback_changes_the_next_list_as_it_does_in_recommend(serve, trained):
    server = serve("popularity")
    assert "195" not in server.recommend_items("1")
    likes = create_likes("195", 200)
    server.send_feedback(likes)
    slots = server.recommend("1", visit="next")["items"]
    assert slots[0]["item"] == "195"

    recent = pl.DataFrame(likes).rename({"user": "user_id", "item": "item_id", "time": "timestamp"})
    expected = trained("popularity").recommend("1", recent=recent)
    assert [slot["score"] for slot in slots] == pytest.approx(expected["score"].to_list(), rel=1e-5)


def test_request_does_not_see_feedback_after_its_time(serve):
    server = serve("popularity")
    server.send_feedback(create_likes("195", 200))
    assert "195" not in server.recommend_items("1", time=time.time() - 60)


def test_late_click_replaces_its_inferred_skip(serve):
    server = serve("popularity")
    response = server.recommend("1")
    first_item, second_item = (slot["item"] for slot in response["items"][:2])
    initial_counts = get_lifetime_counts(server, [first_item, second_item])
    click = {"user": "1", "request": response["request"], "reward": 1}
    server.send_feedback(click | {"item": second_item})
    assert (get_lifetime_counts(server, [first_item, second_item]) - initial_counts).tolist() == [[1, 0], [1, 1]]
    server.send_feedback(click | {"item": first_item})
    assert (get_lifetime_counts(server, [first_item, second_item]) - initial_counts).tolist() == [[1, 1], [1, 1]]


def test_feedback_counts_once_its_item_is_added(serve):
    server = serve("popularity")
    server.send_feedback(create_likes("fresh", 3))
    server.recommend("1")
    server.request_json("PUT", "/items/fresh", {})
    server.recommend("1")
    assert get_lifetime_counts(server, ["fresh"]).tolist() == [[3, 3]]


def test_long_backlog_is_read_in_the_background(serve, monkeypatch):
    monkeypatch.setattr(item_state_cache, "MAX_SYNCHRONOUS_BACKLOG", 2)
    server = serve("popularity")
    server.send_feedback(create_likes("195", 3))
    assert get_lifetime_counts(server, ["195"]).tolist() == [[0, 0]]
    server.service.watcher.refresh_item_states()
    assert get_lifetime_counts(server, ["195"]).tolist() == [[3, 3]]


def test_unreadable_feedback_fails_no_request(serve, monkeypatch):
    server = serve("popularity")
    server.send_feedback(create_likes("195", 2))
    with monkeypatch.context() as patch:
        patch.setattr(item_state_cache, "convert_feedback_to_events", Mock(side_effect=ValueError))
        assert server.recommend("1")["source"] == "popularity"
    server.send_feedback(create_likes("195", 1))
    assert get_lifetime_counts(server, ["195"]).tolist() == [[1, 1]]


def test_new_item_ranks_among_the_old_items_of_its_tag(serve):
    server = serve("mf")
    server.request_json("PUT", "/items/fresh", {"tags": ["t0"]})
    relative_ranks = []
    for user_id in map(str, range(1, 9)):
        item_ids = server.recommend_items(user_id, tags=["t0"], k=32)
        relative_ranks.append(item_ids.index("fresh") / (len(item_ids) - 1))
    assert 0.2 < np.mean(relative_ranks) < 0.8


def test_exploration_favours_a_new_item_until_it_has_feedback(serve):
    server = serve("knn", explore=0.5)
    server.request_json("PUT", "/items/fresh", {})

    def count_lists_with_new_item():
        return sum("fresh" in server.recommend_items("1") for _ in range(30))

    assert count_lists_with_new_item() >= 20
    server.send_feedback([like | {"reward": 0} for like in create_likes("fresh", 900)])
    assert count_lists_with_new_item() <= 12
