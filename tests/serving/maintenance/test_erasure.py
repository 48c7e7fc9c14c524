"""The removal of deleted users from stored models and from later refits."""

from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import polars as pl
import pytest
from sqlalchemy import select

import longplay
from longplay.model.model import Model
from longplay.model.user_deletion import delete_users
from longplay.serving.maintenance.scheduler import TaskScheduler
from longplay.serving.store import blobs, registry
from longplay.serving.store.tables import blob_parts_table

on_both_databases = pytest.mark.parametrize("db", ["sqlite", "postgres"], indirect=True)
MODEL_FIXTURE_DIRECTORY = Path(__file__).parents[2] / "model/formats"


@pytest.fixture(scope="module")
def searchable_model(feed):
    """A model whose user and visit ids can be found by a byte search. One user's list ignores the others' events."""
    events, items = feed
    day = (pl.col("timestamp") // 86_400).cast(pl.Int64)
    events = events.with_columns(
        user_id=pl.format("who-{}-", "user_id"), visit_id=pl.format("who-{}-{}", "user_id", day)
    )
    return longplay.train(longplay.read_log(events, items=items), "knn")


def load_stored_model(server, version_number):
    with server.database.begin_read() as connection:
        return Model(**blobs.read_blob(connection, version_number, "model"))


def is_text_stored(server, store_directory, text):
    """Returns whether `text` occurs in a blob, or in a SQLite file in `store_directory`."""
    with server.database.begin_read() as connection:
        contents = [path.read_bytes() for path in store_directory.glob("store.sqlite*")]
        contents += connection.scalars(select(blob_parts_table.c.content))
    return any(text.encode() in content for content in contents)


def fill_with_distinct_values(leaf):
    if not np.ndim(leaf):
        return leaf
    return np.arange(leaf.size).reshape(leaf.shape)


@on_both_databases
def test_a_deleted_user_is_unknown_immediately_and_is_in_no_later_model(serve, feed):
    server = serve("popularity", refit_minutes=1e-6)
    server.send_feedback([{"user": user_id, "item": 195, "reward": 1} for user_id in ("1", "2")])
    assert server.recommend("1")["source"] == "popularity"
    trained_event_count = feed[0]["user_id"].eq(1).sum()
    assert server.request_json("DELETE", "/users/1") == {"deleted": 1 + trained_event_count}
    assert server.request_json("GET", "/users/1/events") == {"events": []}
    assert server.recommend("1", visit="v")["source"] == "fallback"
    assert server.recommend_items("1") == server.recommend_items("unknown user")

    server.run_tasks("refit_live_model")
    log = server.service.model_cache.snapshots["canary"].model.log
    is_known = log.users.encode_exact(["1", "2"]) > 0
    assert is_known.tolist() == [False, True]
    assert (log.items.decode(log.events.item) == "195").sum() == 1


@on_both_databases
def test_a_deleted_user_is_erased_from_every_stored_model(serve, searchable_model, db, tmp_path):
    server = serve(searchable_model, learn=False)
    registry.deploy_model(server.database, tmp_path / "model", now=True)
    registry.deploy_model(server.database, tmp_path / "model", now=False)
    server.run_tasks()
    expected_item_ids = server.recommend_items("who-2-")
    expected_model_rows = server.request_json("GET", "/status")["models"]

    deleted_user_ids = ["who-1-", "who-7-"]
    for user_id in deleted_user_ids:
        assert is_text_stored(server, tmp_path, user_id)
        server.request_json("DELETE", f"/users/{user_id}")
        server.maintenance_worker.scheduler = TaskScheduler()  # so that every task is due
        server.run_tasks("run_due_tasks")
        assert not is_text_stored(server, tmp_path, user_id)
        assert not is_text_stored(server, tmp_path, "who-1-")
        assert is_text_stored(server, tmp_path, "who-2-")

    log = searchable_model.log
    is_deleted = np.isin(log.events.user, log.users.encode_exact(deleted_user_ids))
    for version_number in (1, 2, 3):
        np.testing.assert_equal(load_stored_model(server, version_number).log.events, log.events.take(~is_deleted))

    restarted_server = serve(searchable_model, learn=False)
    model_rows = restarted_server.request_json("GET", "/status")["models"]
    assert [model_row | {"scrubbed": 0} for model_row in model_rows] == expected_model_rows
    assert restarted_server.recommend_items("who-2-") == expected_item_ids
    assert restarted_server.recommend("who-1-")["source"] == "fallback"


def test_a_model_whose_users_are_all_deleted_still_serves(serve, searchable_model):
    all_users = np.arange(1, searchable_model.log.users.size)
    server = serve(delete_users(searchable_model, all_users))
    server.service.live_snapshot.precompile_shapes([(1, 10)], has_holdout=False)
    server.send_feedback({"user": "who-1-", "item": 1, "reward": 1})
    assert len(server.recommend_items("who-1-")) == 10
    assert server.recommend("who-2-")["source"] == "fallback"


@pytest.mark.parametrize(
    ("fixture_name", "expected_tables"),
    [
        ("1/bcq", {"user_vectors"}),
        ("1/planner", {"user_effects", "user_codes", "embeddings"}),
        ("2/drrm", {"user_factors"}),
    ],
)
def test_deleting_a_user_changes_only_that_users_row_in_each_table(fixture_name, expected_tables):
    model = longplay.load(MODEL_FIXTURE_DIRECTORY / fixture_name)
    model = replace(model, agent=jax.tree.map(fill_with_distinct_values, model.agent))
    deleted_users = model.log.events.user[-1:]
    erased_model = delete_users(model, deleted_users)

    changed_tables = set()
    old_leaves = jax.tree.leaves_with_path(model.agent)
    new_leaves = jax.tree.leaves(erased_model.agent)
    for (path, old_table), new_table in zip(old_leaves, new_leaves, strict=True):
        if np.array_equal(old_table, new_table):
            continue
        changed_tables.add(path[-1].name)
        user_axis = 1 if old_table.ndim == 3 else 0
        changed_rows = np.nonzero(old_table != new_table)[user_axis]
        assert len(np.unique(changed_rows)) == 1
    assert changed_tables == expected_tables

    for old_field, new_field in zip(model.states[1:], erased_model.states[1:], strict=True):
        source_rows = np.arange(len(old_field))
        source_rows[source_rows == deleted_users] = 0  # the row of an unknown user
        np.testing.assert_array_equal(new_field, old_field[source_rows])
    is_id_changed = erased_model.log.users.names != model.log.users.names
    assert is_id_changed.arg_true().to_list() == [deleted_users[0] - 1]


def test_a_deleted_users_events_leave_the_item_states(trained):
    model = trained("popularity")
    user = model.log.users.encode_exact(["1"])
    erased_model = delete_users(model, user)
    remaining_items = model.log.events.item[model.log.events.user != user]
    expected_counts = np.bincount(remaining_items, minlength=model.catalogue.n_items)
    np.testing.assert_array_equal(np.asarray(erased_model.catalogue.item_states.event_counts)[:, -1], expected_counts)
