"""The maintenance worker's lease, refits, canaries and online learning."""

import dataclasses
import threading
import time

import equinox as eqx
import numpy as np
import pytest
from stored_events import insert_events

from longplay import InputError
from longplay.serving.maintenance.lease import LeaseLostError
from longplay.serving.maintenance.refit import build_refit_log
from longplay.serving.store import registry
from longplay.serving.store.tables import hash_user_id

on_both_databases = pytest.mark.parametrize("db", ["sqlite", "postgres"], indirect=True)
LOG_END_TIME = 1_768_600_000  # after the last event of the `feed` fixture


def get_model_statuses(server):
    """Returns the status of each model, oldest first."""
    models = server.request_json("GET", "/status")["models"]
    return [model["status"] for model in reversed(models)]


def get_live_log(server):
    return server.service.live_snapshot.model.log


def refit_and_promote(server):
    server.run_tasks("refit_live_model")
    with server.database.begin_write() as connection:
        registry.promote_canary(connection, "")
    server.run_tasks()


@on_both_databases
def test_only_the_owner_of_the_lease_can_write(serve):
    first_worker = serve("popularity").maintenance_worker
    second_worker = serve("popularity").maintenance_worker
    assert first_worker.renew_lease() is True
    assert second_worker.renew_lease() is False
    assert first_worker.renew_lease(0) is True
    assert second_worker.renew_lease() is True
    with pytest.raises(LeaseLostError):
        first_worker.lease.write_metadata("summary", {})


def test_a_refit_learns_new_events_and_items_and_counts_each_once(serve):
    server = serve("popularity", refit_minutes=1e-6, refit_events=40, canary_minutes=1e-6)
    initial_event_count = get_live_log(server).events.row_count
    server.request_json("PUT", "/items/hit", {"tags": ["t0"]})
    for batch_name in ("first", "second"):
        server.send_feedback([{"user": f"{batch_name} {user}", "item": "hit", "reward": 1} for user in range(40)])
        server.run_tasks("refit_live_model", "evaluate_canary")
        assert get_model_statuses(server)[-1] == "canary"  # its duration counts from the first request
        server.recommend(None)
        server.run_tasks("evaluate_canary", "refit_live_model")
    assert get_model_statuses(server) == ["retired", "previous", "live"]
    assert server.recommend_items("unknown user")[0] == "hit"
    assert get_live_log(server).events.row_count == initial_event_count + 80

    response = server.recommend("first 0")
    assert response["source"] == "popularity"
    cached_state = server.service.recommend_handler.state_cache._cache[response["model"], hash_user_id("first 0")]
    assert cached_state.events.row_count == 1

    restarted_server = serve("popularity")
    assert restarted_server.recommend("1")["model"] == 3


@pytest.mark.parametrize("db", ["postgres"], indirect=True)
def test_feedback_on_an_unlisted_item_is_backfilled_once_the_item_is_listed(serve):
    server = serve("popularity", refit_minutes=1e-6, refit_events=1, shadow=True)
    initial_event_count = get_live_log(server).events.row_count
    likes = [
        {"user": 1, "item": item_id, "reward": 1, "time": LOG_END_TIME + index}
        for index, item_id in enumerate([195, "late", 196])
    ]
    server.send_feedback(likes)
    request_id = server.recommend("new", shown=["late", "195"], time=LOG_END_TIME)["request"]
    server.send_feedback({"user": "new", "item": 195, "reward": 1, "request": request_id, "time": LOG_END_TIME})
    refit_and_promote(server)
    assert get_live_log(server).events.row_count == initial_event_count + 3

    server.request_json("PUT", "/items/late", {})
    server.send_feedback({"user": 2, "item": 195, "reward": 1})
    refit_and_promote(server)
    server.request_json("PUT", "/items/another", {})
    server.run_tasks()
    snapshot = server.service.live_snapshot
    with server.database.begin_read() as connection:
        next_refit_log = build_refit_log(connection, snapshot, snapshot.version.last_trained_seq)
    for log in (get_live_log(server), next_refit_log):
        assert log.events.row_count == initial_event_count + 6
        late_events = log.events.take(log.events.item == log.items.index_by_name["late"])
        user_ids = log.users.decode(late_events.user)
        rows = list(zip(user_ids, late_events.reward, late_events.is_visit_start, strict=True))
        assert rows == [("1", 1, False), ("new", 0, True)]


def test_a_refit_waits_for_events_to_settle_and_clamps_future_timestamps(serve):
    waiting_server = serve("popularity", refit_minutes=1e-6, refit_events=1, settle_seconds=60)
    eager_server = serve("popularity", refit_minutes=1e-6, refit_events=1, settle_seconds=0)
    insert_events(waiting_server.database, [("1", 4_070_908_800, 1)])  # in 2099, which an earlier release accepted
    waiting_server.request_json("DELETE", "/items/3")
    waiting_server.run_tasks("refit_live_model")
    assert get_model_statuses(waiting_server) == ["live"]
    assert waiting_server.maintenance_worker.renew_lease(0) is True

    eager_server.run_tasks("refit_live_model")
    log = eager_server.service.model_cache.snapshots["canary"].version.trained_model.log
    assert log.end_time < time.time() + 100
    assert np.isinf(log.availability_windows).all()


def test_a_refit_that_exceeds_the_available_memory_is_not_started(serve, monkeypatch):
    server = serve("popularity", refit_minutes=1e-9, refit_events=1)
    server.send_feedback({"user": 1, "item": 1, "reward": 1})
    monkeypatch.setattr("longplay.training.memory_estimate.get_available_memory", lambda: 10**6)
    with pytest.raises(InputError, match="GB of memory"):
        server.run_tasks("refit_live_model")


@on_both_databases
@pytest.mark.parametrize("is_worse", [True, False])
def test_a_canary_is_rejected_or_promoted_by_the_reward_of_its_users(serve, trained, tmp_path, is_worse):
    """Users like only the live model's top item. The worse canary has the live model's scores negated."""
    server = serve("popularity", canary=0.5, canary_minutes=60 if is_worse else 1e-6)
    model = trained("popularity")
    canary_agent = model.agent
    if is_worse:
        canary_agent = eqx.tree_at(
            lambda agent: agent.head.weights["popularity"], model.agent, replace_fn=lambda weight: -weight
        )
    dataclasses.replace(model, agent=canary_agent).save(tmp_path / "new")
    liked_item_id = server.recommend_items("unknown user")[0]
    registry.deploy_model(server.database, tmp_path / "new", now=False)
    server.run_tasks()

    user_ids = [f"user {user}" for user in range(60)]
    responses = {user_id: server.recommend(user_id) for user_id in user_ids}
    for user_id in user_ids[:10]:
        assert server.recommend(user_id)["model"] == responses[user_id]["model"]
    feedback = []
    for user_id, response in responses.items():
        top_item_id = response["items"][0]["item"]
        feedback.append({"user": user_id, "item": top_item_id, "reward": int(top_item_id == liked_item_id)})
    server.send_feedback(feedback)
    server.run_tasks("evaluate_canary")

    if is_worse:
        assert get_model_statuses(server) == ["live", "rejected"]
    else:
        assert get_model_statuses(server) == ["previous", "live"]
        assert "Model 1 is live" in registry.roll_back_model(server.database)
        server.run_tasks()
    assert {server.recommend(user_id)["model"] for user_id in user_ids[:10]} == {1}
    with pytest.raises(InputError, match="no earlier model"):
        registry.roll_back_model(server.database)


def test_an_online_agent_learns_resumes_after_a_restart_and_removes_deleted_users(serve):
    server = serve("drn", explore=0.02)
    maintenance_worker = server.maintenance_worker
    server.run_tasks("run_online_update")
    initial_weights = server.service.live_snapshot.online_weights
    initial_row_count = maintenance_worker.online_updater.online_loop.learner.written_row_count
    for index, user_id in enumerate(["1", "new", "2"]):
        request_time = LOG_END_TIME + 4000 * index
        response = server.recommend(user_id, time=request_time)
        assert all(0 < slot["propensity"] < 1 for slot in response["items"])
        item_id = response["items"][3]["item"]
        server.send_feedback(
            {"user": user_id, "item": item_id, "reward": 1, "request": response["request"], "time": request_time}
        )
        server.run_tasks("run_online_update")
    weights = server.service.live_snapshot.online_weights
    online_loop = maintenance_worker.online_updater.online_loop
    assert weights.revision == 4
    assert online_loop.learner.written_row_count == initial_row_count + 12
    assert not np.array_equal(initial_weights.parameters[0].embeddings, weights.parameters[0].embeddings)

    maintenance_worker.online_updater = None  # as after a restart
    server.run_tasks("run_online_update")
    resumed_loop = maintenance_worker.online_updater.online_loop
    assert resumed_loop.learner.written_row_count == initial_row_count + 12
    item_count = server.service.live_snapshot.catalogue_row_count
    np.testing.assert_array_equal(
        resumed_loop.item_timeline.compute_catalogue_states(item_count).event_counts,
        online_loop.item_timeline.compute_catalogue_states(item_count).event_counts,
    )
    np.testing.assert_array_equal(resumed_loop.agent.weights[0].embeddings, weights.parameters[0].embeddings)

    server.request_json("DELETE", "/users/new")
    server.run_tasks("run_online_update")
    assert resumed_loop.learner.written_row_count == initial_row_count + 8


def test_an_agent_that_is_not_online_gets_no_online_weights(serve):
    server = serve("popularity")
    server.send_feedback({"user": 1, "item": 1, "reward": 1})
    server.run_tasks("run_online_update")
    assert not server.service.live_snapshot.version.is_online
    assert server.service.live_snapshot.online_weights is None


def test_online_learning_continues_during_a_refit(serve, monkeypatch):
    server = serve("drn", refit_minutes=1e-9, refit_events=1)
    server.send_feedback({"user": 1, "item": 1, "reward": 1, "time": LOG_END_TIME})

    def run_learner_then_fail(*_):
        learner_thread = threading.Thread(target=server.maintenance_worker.run_learner_if_due, daemon=True)
        learner_thread.start()
        learner_thread.join(60)
        raise MemoryError

    monkeypatch.setattr("longplay.serving.maintenance.worker.refit_model", run_learner_then_fail)
    server.run_tasks("run_due_tasks")
    assert server.request_json("GET", "/status")["learned_up_to"] == 1
