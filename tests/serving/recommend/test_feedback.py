"""The reward of stored feedback, its deduplication against a model's log, and the resolution of its ids."""

import time

import numpy as np
import polars as pl
import pytest

import longplay
from longplay.serving.maintenance.refit import build_refit_log
from longplay.serving.store import registry
from longplay.serving.store.events import delete_stored_users
from longplay.serving.store.export import export_feedback
from longplay.serving.store.tables import hash_user_id

on_both_databases = pytest.mark.parametrize("db", ["sqlite", "postgres"], indirect=True)
START_TIME = 1_767_225_600
ROW_INDEX = np.arange(120)
ROWS = pl.DataFrame(
    {"user_id": ROW_INDEX % 10, "item_id": ROW_INDEX * 7 % 31, "timestamp": START_TIME + 60 * ROW_INDEX}
)
CLICKS = ROWS.with_columns(reward=pl.Series(ROW_INDEX % 3 == 0).cast(int))


def train_popularity(rows, **read_options):
    return longplay.train(longplay.read_log(rows, **read_options), "popularity")


def send_rewards(server, rows):
    """Sends the user, item and reward of each of `rows`, with no time."""
    server.send_feedback(rows.select(user="user_id", item="item_id", reward="reward").to_dicts())


def get_stored_rewards(server, user_id):
    events = server.request_json("GET", f"/users/{user_id}/events")["events"]
    return [event["reward"] for event in events]


def get_refit_log(server):
    with server.database.begin_read() as connection:
        return build_refit_log(connection, server.service.live_snapshot, 10**9)


def export_frame(server):
    return pl.concat(export_feedback(server.database))


def count_cached_events(server, user_id):
    """Returns the number of events in the state that answers a request of `user_id`."""
    version_number = server.recommend(user_id)["model"]
    cached_state = server.service.recommend_handler.state_cache._cache[version_number, hash_user_id(user_id)]
    return cached_state.events.row_count


def test_a_rating_has_the_same_reward_in_a_file_in_python_and_over_http(serve):
    model = train_popularity(ROWS.with_columns(rating=pl.Series(ROW_INDEX % 5 + 1)))
    server = serve(model)
    ratings = pl.DataFrame({"user_id": "new", "item_id": [1, 2, 3], "reward": [1, 3, 5]})
    send_rewards(server, ratings)
    assert get_stored_rewards(server, "new") == [0, 0, 5]
    for rows in (ratings, ratings.rename({"reward": "rating"})):
        rows = rows.with_columns(timestamp=START_TIME + 10**5 + pl.col("item_id"))
        updated_model = longplay.train_from(model, rows)
        assert updated_model.log.events.reward[-3:].tolist() == [0, 0, 5]
    assert server.post("/feedback", json={"user": 1, "item": 1, "event": "rating"}).status_code == 422


def test_a_reward_of_0_is_not_a_like_where_a_rating_of_0_means_unrated(serve):
    server = serve(train_popularity(ROWS.with_columns(rating=pl.Series(ROW_INDEX % 6))))
    outcomes = [{"reward": 0}, {"event": "skip", "reward": 0}, {"event": "like", "reward": 1}]
    server.send_feedback([{"user": "new", "item": 1} | outcome for outcome in outcomes])
    assert get_stored_rewards(server, "new") == [0, 0, 1]


def test_a_standard_event_type_has_its_reward_and_an_unknown_one_is_rejected(serve):
    server = serve(train_popularity(ROWS.with_columns(reward=pl.Series(ROW_INDEX % 2 * 30))))
    event_types = ["block", "report", "unsubscribe", "impression", "click"]
    server.send_feedback([{"user": "new", "item": 1, "event": event_type} for event_type in event_types])
    assert get_stored_rewards(server, "new") == [0, 0, 0, 0, 30]
    response = server.post("/feedback", json={"user": "new", "item": 1, "event": "impresion"})
    assert response.status_code == 422
    assert "event='impresion'" in response.text


def test_an_event_type_from_the_training_log_is_accepted(serve):
    event_types = np.array(["zing", "meh", "click"])[ROW_INDEX % 3]
    server = serve(train_popularity(ROWS.with_columns(event=pl.Series(event_types)), rewards={"zing": 4, "click": 1}))
    server.send_feedback([{"user": "new", "item": 1, "event": event_type} for event_type in ("Zing", "meh", "like")])
    assert get_stored_rewards(server, "new") == [4, 0, 0]
    assert server.post("/feedback", json={"user": "new", "item": 1, "event": "clik"}).status_code == 422


@on_both_databases
def test_one_outlying_reward_is_clipped(serve):
    server = serve(train_popularity(CLICKS))
    server.recommend(1)
    server.send_feedback({"user": 1, "item": 3, "reward": 1_000_000})
    log = get_refit_log(server)
    assert log.events.row_count == 121
    assert log.events.reward.max() == 1
    server.run_tasks("update_dashboard_stats")
    status = server.request_json("GET", "/status")
    assert status["holdout"]["reward"][0] == 3
    assert status["summary"]["days"][0]["reward_per_user"] == 3


@on_both_databases
def test_outliers_are_kept_if_the_setting_is_keep(serve):
    outlier = CLICKS[:1].with_columns(timestamp=pl.lit(4 * 10**9, int), reward=pl.lit(500, int))
    server = serve(train_popularity(pl.concat([CLICKS, outlier]), settings={"outliers": "keep"}))
    server.recommend(1)
    server.send_feedback({"user": 1, "item": 3, "reward": 1_000_000})
    log = get_refit_log(server)
    assert log.end_time == 4e9
    assert np.sort(log.events.reward)[-2:].tolist() == [500, 1e6]
    server.run_tasks("update_dashboard_stats")
    assert server.request_json("GET", "/status")["holdout"]["reward"][0] == 1e6


def test_a_large_reward_is_not_clipped_once_it_has_recurred(serve):
    rows = pl.concat([CLICKS.with_columns(pl.col("timestamp") + index * 10**4) for index in range(20)])
    server = serve(train_popularity(rows))
    server.send_feedback([{"user": 1, "item": item_id, "reward": 10} for item_id in (0, 1, 2)])
    assert get_refit_log(server).events.reward.max() == 1
    server.service.live_snapshot.version.last_trained_seq = 3  # as after a refit
    server.send_feedback([{"user": 1, "item": item_id, "reward": 10} for item_id in (3, 4, 5)])
    assert get_refit_log(server).events.reward.max() == 10


def test_a_refund_cancels_a_stored_purchase(serve):
    server = serve(train_popularity(CLICKS), refit_minutes=1e-6, refit_events=1)
    server.send_feedback([{"user": "new", "item": item_id, "event": "purchase"} for item_id in (1, 2)])
    server.send_feedback({"user": "new", "item": 1, "event": "refund"})
    assert export_frame(server).select("item_id", "reward").rows() == [("1", 0), ("2", 1)]

    server.run_tasks("refit_live_model")
    with server.database.begin_write() as connection:
        registry.promote_canary(connection, "")
    server.run_tasks()
    server.send_feedback({"user": "new", "item": 2, "event": "refund"})
    log = get_refit_log(server)
    assert log.events.reward[log.events.user == log.users.encode_one("new")].sum() == 0


def test_a_future_time_is_rejected_or_clamped(serve, capsys):
    server = serve(train_popularity(CLICKS))
    event = {"user": 1, "item": 3, "reward": 1}
    assert server.post("/feedback", json=event | {"time": time.time() + 90_000}).status_code == 422
    server.send_feedback(event | {"time": time.time() + 50_000})
    assert export_frame(server)["timestamp"].max().timestamp() < time.time() + 61
    assert "after their arrival: 1." in capsys.readouterr().err
    assert get_refit_log(server).end_time < time.time() + 61


@pytest.mark.parametrize(
    ("has_timestamps", "source", "is_incremental"),
    [
        (True, "caller's log", True),
        (True, "caller's log", False),
        (True, "backfill", True),
        (True, "export", True),
        (False, "export", True),
        (False, "caller's log", False),
    ],
)
def test_feedback_that_a_deployed_model_was_trained_on_counts_once(
    serve, tmp_path, has_timestamps, source, is_incremental
):
    first_rows = CLICKS if has_timestamps else CLICKS.drop("timestamp")
    first_model = train_popularity(first_rows)
    server = serve(first_model)
    sent_rows = CLICKS[:20].drop("timestamp")  # each repeats an event of the log
    send_rewards(server, sent_rows)
    if source == "export":
        later_rows = export_frame(server)
    else:
        logged_at = START_TIME + 10**5 if source == "backfill" else int(time.time()) - 30
        later_rows = sent_rows.with_columns(timestamp=logged_at + pl.int_range(20)).select(first_rows.columns)
    if is_incremental:
        next_model = longplay.train_from(first_model, later_rows)
    else:
        next_model = train_popularity(pl.concat([first_rows, later_rows]))
    server.send_feedback({"user": 1, "item": 30, "reward": 1})  # `next_model` lacks this event
    next_model.save(tmp_path / "next")
    registry.deploy_model(server.database, tmp_path / "next", now=True)
    server.run_tasks()
    server.send_feedback({"user": 1, "item": 7, "reward": 0})  # it lacks this repeat too, which follows the deployment
    assert get_refit_log(server).events.row_count == 120 + 20 + 2
    assert count_cached_events(server, "1") == 12 + 2 + 2
    assert len(get_stored_rewards(server, "1")) == 12 + 2 + 2


@pytest.mark.parametrize("has_timestamps", [True, False])
def test_a_deployed_model_that_lacks_the_feedback_gets_all_of_it(serve, tmp_path, has_timestamps):
    rows = CLICKS if has_timestamps else CLICKS.drop("timestamp")
    base_model = train_popularity(rows[:100])
    server = serve(longplay.train_from(base_model, rows[100:]))
    send_rewards(server, CLICKS)
    registry.deploy_model(server.database, tmp_path / "model", now=True)
    server.run_tasks()
    assert get_refit_log(server).events.row_count == 240


def test_feedback_that_the_log_merged_counts_once_even_after_an_erasure(serve, tmp_path):
    event_types = np.array(["impression", "click"])[ROW_INDEX % 2]
    model = train_popularity(ROWS.with_columns(event=pl.Series(event_types), visit_id=pl.col("timestamp") // 600))
    server = serve(model)
    sent_events = [
        (None, 1, "impression"),
        ("ann", 1, "click"),
        ("ann", 1, "purchase"),
        ("ann", 2, "impression"),
        ("ann", 2, "purchase"),
        ("ann", 2, "refund"),
    ]
    rows = pl.DataFrame(sent_events, ["user_id", "item_id", "event"], orient="row")
    rows = rows.with_columns(visit_id=pl.lit("v"))
    server.send_feedback(rows.select(user="user_id", visit="visit_id", item="item_id", event="event").to_dicts())
    rows = rows.with_columns(timestamp=int(time.time()) + 3 * pl.int_range(6))
    longplay.train_from(model, rows).save(tmp_path / "model")
    registry.register_startup_model(tmp_path / "model", server.database.url.database)
    server.request_json("DELETE", "/users/3")
    server.run_tasks("erase_deleted_users")

    restarted_server = serve(longplay.load(tmp_path / "model"))
    log = get_refit_log(restarted_server)
    assert log.events.reward[log.events.user >= log.users.encode_one("ann")].tolist() == [1, 0]
    assert len(get_stored_rewards(restarted_server, "ann")) == 6


def test_the_integer_and_float_spellings_of_an_id_are_one_user_or_item(serve):
    rows = CLICKS.with_columns(user_id=pl.format("{}.0", "user_id"), item_id=pl.format("{}.0", "item_id"))
    server = serve(train_popularity(rows))
    assert server.recommend(7)["source"] == "popularity"
    liked_id, deleted_id = (item_id.removesuffix(".0") for item_id in server.recommend_items(7)[:2])
    server.send_feedback({"user": 7, "item": liked_id, "reward": 1})
    server.request_json("DELETE", f"/items/{deleted_id}")
    item_ids = server.recommend_items("7.0", k=31)
    assert f"{liked_id}.0" not in item_ids
    assert f"{deleted_id}.0" not in item_ids
    assert len(get_stored_rewards(server, 7)) == 13
    assert len(get_stored_rewards(server, "7.0")) == 13

    assert server.request_json("DELETE", "/users/7") == {"deleted": 13}
    assert server.recommend("7.0")["source"] == "fallback"
    assert get_stored_rewards(server, "7.0") == []
    delete_stored_users(server.database, "8")  # under one spelling, as an earlier release recorded a deletion
    assert server.recommend("8")["source"] == "fallback"
    assert server.recommend("8.0")["source"] == "fallback"

    server.request_json("PUT", "/items/99", {"tags": ["a"]})
    server.request_json("DELETE", "/items/99.0")
    assert server.recommend_items("new", candidates=[99]) == []
    assert get_refit_log(server).users.encode_exact(["6.0", "7.0", "8.0"]).tolist() == [7, 0, 0]


def test_a_users_anonymous_visits_before_login_are_listed_and_deleted(serve):
    server = serve(train_popularity(CLICKS))
    server.send_feedback([{"visit": visit_id, "item": visit_id, "reward": 1} for visit_id in ("1", "2", "3", "4")])
    server.send_feedback([{"user": "ann", "visit": visit_id, "item": 9, "reward": 0} for visit_id in ("1", "3")])
    server.recommend("ann", visit="2")
    server.send_feedback({"user": "bob", "visit": "3", "item": 9, "reward": 0})
    events = server.request_json("GET", "/users/ann/events")["events"]
    assert [event["item"] for event in events] == ["1", "2", "9", "9"]
    assert server.request_json("DELETE", "/users/ann") == {"deleted": 5}
    assert export_frame(server)["user_id"].to_list() == ["bob", "visit:4"]


def test_an_item_update_changes_only_its_fields_and_restores_only_on_request(serve):
    items = pl.DataFrame({"item_id": range(31), "size": np.arange(31) % 3, "price": np.arange(31) % 4})
    server = serve(train_popularity(CLICKS, items=items))
    server.request_json("DELETE", "/items/5")
    for features in ({"size": 1}, {"price": 2}):
        assert server.request_json("PUT", "/items/5", {"features": features})["deleted"]
    assert server.recommend_items("new", candidates=[5]) == []
    assert server.service.model_cache.item_updates["5"].features == {"size": 1, "price": 2}
    server.request_json("PUT", "/items/5", {"tags": ["a"], "restore": True})
    assert server.recommend_items("new", candidates=[5]) == ["5"]
