"""Recommendations, feedback and item updates, through the HTTP routes."""

import itertools

import numpy as np
import polars as pl
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import longplay
from longplay.backend.jax_executor import CompiledFunctionCache
from longplay.serving.recommend import exploration
from longplay.serving.store.tables import hash_user_id

REQUEST_TIME = 1_768_600_000  # after the last event of the `feed` fixture
on_both_backends = pytest.mark.parametrize("db", ["sqlite", "postgres"], indirect=True)


def get_item_ids(response):
    return [slot["item"] for slot in response["items"]]


def get_cached_state(worker, user_id):
    model_version = worker.service.live_snapshot.version.number
    return worker.service.recommend_handler.state_cache._cache[model_version, hash_user_id(user_id)]


@pytest.mark.parametrize("agent", ["knn", "planner"])
def test_server_and_model_give_the_same_lists_for_the_same_events(serve, trained, agent):
    worker = serve(agent)
    event_rows = []
    for step, user_id in enumerate(["1", "new", "1", "new", "1"]):
        request_time = REQUEST_TIME + 20 * step
        recent_events = None
        if event_rows:
            recent_events = pl.DataFrame(event_rows, ["user_id", "item_id", "timestamp", "reward"], orient="row")
        expected = trained(agent).recommend([user_id], recent=recent_events, at=request_time, exclude_tags=["t1"])

        response = worker.recommend(user_id, visit=str(step), time=request_time, exclude_tags=["t1"])
        assert get_item_ids(response) == expected["item"].to_list()
        assert [slot["score"] for slot in response["items"]] == pytest.approx(expected["score"].to_list(), rel=1e-4)
        assert response["source"] == expected["source"][0]

        item_id = expected["item"][step]
        event_time = request_time + 5
        is_liked = step % 3 != 2
        event_rows.append((user_id, item_id, event_time, is_liked))
        worker.send_feedback({"user": user_id, "item": item_id, "time": event_time, "reward": int(is_liked)})


def test_late_and_duplicate_events_give_the_same_state_as_ordered_events(serve):
    worker = serve()
    user_numbers = itertools.count()
    event_strategy = st.tuples(st.integers(0, 199), st.sampled_from([0, 0, 40, 4000, 90_000]), st.integers(0, 1))
    later_time = REQUEST_TIME + 10**5

    @settings(max_examples=15, suppress_health_check=list(HealthCheck))
    @given(st.lists(event_strategy, min_size=2, max_size=6), st.randoms(use_true_random=False))
    def assert_states_match(event_tuples, rng):
        events = []
        for event_id, (item_id, offset_seconds, reward) in enumerate(event_tuples):
            events.append({"id": event_id, "item": item_id, "time": REQUEST_TIME + offset_seconds, "reward": reward})
        ordered_user_id = f"ordered {next(user_numbers)}"
        shuffled_user_id = f"shuffled {next(user_numbers)}"

        ordered_events = sorted(events, key=lambda event: event["time"])
        worker.send_feedback([event | {"user": ordered_user_id} for event in ordered_events])
        duplicated_events = events + events
        for event in rng.sample(duplicated_events, len(duplicated_events)):
            worker.send_feedback(event | {"user": shuffled_user_id})
            worker.recommend(shuffled_user_id, time=later_time)
        worker.recommend(ordered_user_id, time=later_time)

        ordered_state = get_cached_state(worker, ordered_user_id).state
        shuffled_state = get_cached_state(worker, shuffled_user_id).state
        for ordered_array, shuffled_array in zip(ordered_state, shuffled_state, strict=True):
            np.testing.assert_allclose(ordered_array, shuffled_array, rtol=1e-5)

    assert_states_match()


@on_both_backends
def test_second_page_does_not_repeat_first_page_across_workers(serve):
    first_worker = serve()
    second_worker = serve()
    known_item_ids = [str(item_id) for item_id in range(190, 200)]
    candidates = [*known_item_ids, "no such item"]
    pages = []
    for worker in (first_worker, second_worker, first_worker):
        pages.append(get_item_ids(worker.recommend("1", k=6, candidates=candidates)))
    assert sorted(pages[0] + pages[1]) == known_item_ids
    assert pages[2] == pages[0]  # the candidates were exhausted, so paging restarts

    # Exhausting one filter's candidates does not restart paging for the other items.
    first_page = set(get_item_ids(first_worker.recommend("2")))
    first_worker.recommend("2", candidates=[min(first_page)])
    assert first_page.isdisjoint(get_item_ids(first_worker.recommend("2")))

    later_visit_items = second_worker.recommend_items("1", visit="next", time=REQUEST_TIME + 10**9)
    assert later_visit_items == first_worker.recommend_items("1", visit="another")

    top_item_id = second_worker.recommend_items("1")[0]
    first_worker.send_feedback({"user": 1, "item": top_item_id, "reward": 1})
    assert top_item_id not in second_worker.recommend_items("1", k=200)


def test_rank_returns_every_candidate_whatever_the_user_has_seen(serve):
    worker = serve("popularity")
    best_item_ids = worker.recommend_items("1", visit="a", k=4, time=REQUEST_TIME)
    worker.send_feedback({"user": "1", "item": best_item_ids[0], "reward": 1, "time": REQUEST_TIME + 1})
    worker.request_json("DELETE", f"/items/{best_item_ids[1]}")
    candidates = ["no such item", *reversed(best_item_ids), best_item_ids[2]]
    body = {"user": "1", "visit": "a", "time": REQUEST_TIME + 2, "candidates": candidates}
    for _ in range(2):
        response = worker.request_json("POST", "/rank", body)
        assert get_item_ids(response) == [best_item_ids[0], *best_item_ids[2:], "no such item", best_item_ids[1]]
        assert response["unknown"] == ["no such item"]
        scores = [slot["score"] for slot in response["items"]]
        assert scores == sorted(scores, reverse=True)
    assert get_item_ids(worker.request_json("POST", "/rank", {"candidates": ["b", "a"]})) == ["b", "a"]


def test_visit_id_identifies_anonymous_user(serve):
    worker = serve()
    assert worker.request_json("POST", "/recommend", {})["source"] == "fallback"
    assert worker.recommend(None, visit="1")["source"] == "fallback"

    worker.send_feedback({"visit": "1", "item": 5, "event": "click"})
    assert worker.recommend(None, visit="1")["source"] == "knn"
    for user_id, expected_source in (("visit:1", "store"), ("1", "model")):
        events = worker.request_json("GET", f"/users/{user_id}/events")["events"]
        assert {event["source"] for event in events} == {expected_source}


@on_both_backends
def test_feedback_batch_is_atomic_and_idempotent(serve):
    worker = serve()
    user_id = "x'); DROP TABLE longplay_events; --/é"
    first_event = {"user": user_id, "item": "unknown <b>", "reward": 1, "id": "unknown <b>"}
    second_event = {"user": user_id, "item": "7", "reward": 1, "id": "7"}
    assert worker.send_feedback(first_event) == {"stored": 1, "duplicates": 0}
    assert worker.send_feedback([first_event, second_event, second_event]) == {"stored": 1, "duplicates": 2}

    valid_event = second_event | {"id": "3"}
    for invalid_fields, expected_status in (({"item": "8"}, 409), ({"reward": None}, 422), ({"item": "\0"}, 422)):
        response = worker.post("/feedback", json=[valid_event, second_event | invalid_fields])
        assert response.status_code == expected_status

    stored_events = worker.request_json("GET", f"/users/{user_id}/events")["events"]
    assert [(event["item"], event["reward"]) for event in stored_events] == [("unknown <b>", 1), ("7", 1)]
    assert len(worker.recommend_items(user_id)) == 10


@pytest.mark.parametrize("agent", ["content", "drn"])
def test_item_is_recommended_from_when_it_is_added_until_it_is_deleted(serve, agent):
    worker = serve(agent)
    top_item_id = worker.recommend_items("1")[0]
    worker.request_json("PUT", "/items/a/new one", {"tags": ["t2", "brand new"]})
    worker.request_json("PUT", "/items/later", {"tags": ["brand new"], "available_from": "2100-01-01T00:00:00"})
    assert worker.recommend_items("1", tags=["brand new"]) == ["a/new one"]
    assert worker.recommend_items("1", candidates=["a/new one", "later"]) == ["a/new one"]

    worker.request_json("DELETE", "/items/a/new one")
    worker.request_json("DELETE", f"/items/{top_item_id}")
    assert worker.recommend_items("1", tags=["brand new"]) == []
    assert top_item_id not in worker.recommend_items("1")

    worker.request_json("PUT", f"/items/{top_item_id}", {})
    assert top_item_id in worker.recommend_items("1")


def test_new_items_need_no_compilation_even_beyond_reserved_rows(serve, monkeypatch):
    monkeypatch.setattr("longplay.model.catalogue_update.RESERVED_ROW_COUNT", 2)
    worker = serve("content")
    model_cache = worker.service.model_cache
    assert worker.recommend_items("1")
    grown_snapshot = model_cache.grow_catalogue(model_cache.snapshots["live"])
    grown_snapshot.precompile_shapes([(1, 10)], has_holdout=False)

    monkeypatch.setattr(CompiledFunctionCache, "_compile_function", None)  # a call would raise
    for item_id in ("a", "b", "c"):
        worker.request_json("PUT", f"/items/{item_id}", {"tags": ["t2"]})
        response = worker.recommend("1", candidates=[item_id])
        assert response["source"] == "content"
        assert get_item_ids(response) == [item_id]
    assert model_cache.snapshots["live"].reserved_row_count == 1


def test_model_failure_returns_labelled_fallback(serve, monkeypatch):
    worker = serve()
    monkeypatch.setattr(exploration, "_build_request_batch", None)  # a call raises
    response = worker.recommend("1", candidates=[190, 191, 192], exclude=[191])
    assert response["source"] == "fallback"
    assert set(get_item_ids(response)) == {"190", "192"}
    assert 'longplay_failures_total{kind="model failed"}' in worker.get("/metrics").text


def test_page_slots_without_feedback_are_skips_and_keep_their_positions(serve, feed):
    events, _ = feed
    page_events = events.with_columns(pl.col("timestamp") // 100 * 100)
    log = longplay.read_log(page_events, settings={"surface": "page"})
    worker = serve(longplay.train(log, "popularity"))
    response = worker.recommend("new", k=3)
    item_ids = get_item_ids(response)
    for index in (2, 0):
        worker.send_feedback({"user": "new", "item": item_ids[index], "reward": 1, "request": response["request"]})

    worker.recommend("new")
    assert len(worker.service.recommend_handler.state_cache._cache) == 1
    cached_state = get_cached_state(worker, "new")
    positions = cached_state.events.context[:, -1]
    assert positions.tolist() == [2, 3, 1]
    assert cached_state.events.reward.tolist() == [0, 1, 1]
    assert cached_state.events.is_same_page.tolist() == [False, True, True]


def test_input_beyond_a_limit_is_rejected(serve):
    worker = serve("popularity")
    event = {"user": 1, "item": 1, "reward": 1}
    invalid_requests = (
        ("/recommend", {"k": 257}),
        ("/recommend", {"user": "u" * 257}),
        ("/recommend", {"exclude": [1] * 10_001}),
        ("/rank", {"candidates": list(range(257))}),
        ("/rank", {"user": 1}),
        ("/feedback", [event] * 1001),
        ("/feedback", event | {"time": "last week"}),
        ("/feedback", event | {"reward": 1e300}),
    )
    for path, body in invalid_requests:
        assert worker.post(path, json=body).status_code == 422
    assert worker.post("/feedback", content='{"user": 1, "item": 1, "reward": NaN}').status_code == 422

    chunked_body = iter([b" " * 2**19] * 3)  # it is sent without a Content-Length
    assert worker.post("/feedback", content=chunked_body).status_code == 413

    worker.service.recommend_batcher._max_queue_size = 0
    assert worker.post("/recommend", json={}).status_code == 503
