"""The comparison of the live model with the myopic holdout."""

import pytest
from sqlalchemy import select

from longplay.serving.store import registry
from longplay.serving.store.tables import hash_user_id, users_table

LOG_END_TIME = 1_768_600_000  # after the last event of the `feed` fixture


def update_holdout_look(server):
    server.run_tasks("update_dashboard_stats")
    return server.request_json("GET", "/status")["holdout"]


def simulate_visits(server, users, live_reward):
    """Sends a request and an event for each of `users`. The reward is 0.5 in the holdout, and else `live_reward`."""
    for user in users:
        server.recommend(
            user, time=LOG_END_TIME if user % 2 else 0
        )  # the caller's clock must not affect the comparison
    with server.database.begin_read() as connection:
        holdout_keys = set(connection.scalars(select(users_table.c.key).where(users_table.c.held_out == 1)))
    feedback = []
    for user in users:
        reward = 0.5 if hash_user_id(str(user)) in holdout_keys else live_reward
        feedback.append({"user": user, "item": 1, "reward": reward, "time": 0})
    server.send_feedback(feedback)


def test_the_holdout_gets_the_myopic_agent_and_is_compared_with_the_live_arm(serve):
    server = serve("knn", holdout=0.5)
    holdout_users = {user for user in range(60) if server.recommend(user)["source"] == "myopic"}
    feedback = []
    for user in range(60):
        reward = 1 if user in holdout_users else 2 + user % 2
        feedback.append({"user": user, "item": 1, "reward": reward})
    server.send_feedback(feedback)
    look = update_holdout_look(server)
    assert look["users"] == [60 - len(holdout_users), len(holdout_users)]
    assert 0 < look["lift"]["low"] < 1.5
    assert 1.5 < look["lift"]["high"] < 3


@pytest.mark.parametrize("db", ["sqlite", "postgres"], indirect=True)
def test_the_comparison_continues_through_a_refit_and_restarts_with_another_model(serve, tmp_path):
    server = serve("popularity", holdout=0.5, refit_minutes=1e-6, refit_events=1)
    simulate_visits(server, range(60), live_reward=1)
    first_look = update_holdout_look(server)
    assert first_look["model"] == 1
    assert first_look["lift"]["mean"] == 1

    # Longplay 0.1 stored a look without these fields.
    legacy_look = {name: value for name, value in first_look.items() if name not in ("model", "share", "since")}
    with server.database.begin_write() as connection:
        server.database.set_metadata(connection, "holdout", legacy_look)
    server.run_tasks("refit_live_model")
    with server.database.begin_write() as connection:
        registry.promote_canary(connection, "")
    look = update_holdout_look(server)
    assert look["model"] == 1
    assert look["looks"] == 2
    assert look["lift"]["mean"] == 1

    registry.deploy_model(server.database, tmp_path / "model", now=True)
    assert server.request_json("GET", "/status")["holdout"] is None
    server.run_tasks("update_dashboard_stats")
    simulate_visits(server, range(20, 70), live_reward=0.25)
    look = update_holdout_look(server)
    assert look["model"] == 3
    assert sum(look["users"]) == 50
    assert look["lift"]["mean"] == -0.5

    registry.roll_back_model(server.database)
    look = update_holdout_look(server)
    assert look["model"] == 1
    assert look["users"] == [0, 0]


def test_the_comparison_restarts_with_new_arms_when_the_holdout_share_changes(serve):
    for holdout_share in (0.1, 0.5):
        server = serve("knn", holdout=holdout_share)
        assert update_holdout_look(server)["users"] == [0, 0]
        holdout_count = sum(server.recommend(user)["source"] == "myopic" for user in range(1, 21))
        server.send_feedback({"user": 1, "item": 1, "reward": 1, "time": LOG_END_TIME})
        assert update_holdout_look(server)["users"] == [20 - holdout_count, holdout_count]
        server.maintenance_worker.renew_lease(0)
