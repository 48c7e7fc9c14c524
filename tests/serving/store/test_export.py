"""The export of a store's feedback as a log."""

import io

import polars as pl
import pytest

import longplay
from longplay import InputError
from longplay.cli import serving as serving_commands
from longplay.serving.store.export import export_feedback

REQUEST_TIME = 1_768_600_000  # after the last event of the `feed` fixture
STANDARD_COLUMN_COUNT = 12
on_both_backends = pytest.mark.parametrize("db", ["sqlite", "postgres"], indirect=True)


def read_export(worker):
    export_csv = pl.concat(export_feedback(worker.database)).write_csv()
    return pl.read_csv(io.StringIO(export_csv), schema_overrides={"item_id": str, "user_id": str})


@on_both_backends
def test_export_has_inferred_skips_and_is_readable_as_log(serve, db, trained, tmp_path):
    worker = serve(explore=0.01)
    worker.recommend("2")  # a list without feedback gives no rows, since the user may not have seen it
    response = worker.recommend("1", time=REQUEST_TIME)
    item_ids = [slot["item"] for slot in response["items"]]
    request_fields = {"user": 1, "request": response["request"]}
    impressions = [
        request_fields | {"item": item_ids[index], "event": "impression", "time": REQUEST_TIME + index}
        for index in (2, 5)
    ]
    worker.send_feedback(impressions)
    worker.send_feedback(request_fields | {"item": item_ids[2], "event": "click", "time": REQUEST_TIME + 3})

    exported = read_export(worker)
    assert exported["item_id"].to_list() == item_ids[:6]
    assert exported["reward"].to_list() == [0, 0, 1, 0, 0, 0]
    assert exported["position"].to_list() == [1, 2, 3, 4, 5, 6]
    assert exported["propensity"].to_list() == [slot["propensity"] for slot in response["items"][:6]]

    for file_name in ("log.csv", "log.parquet"):
        output_path = tmp_path / file_name
        serving_commands.export(db, output_path)
        assert trained("knn").evaluate(output_path)["events"] == 6
        assert longplay.read_log(output_path).events.row_count == 6
    with pytest.raises(InputError, match="would be replaced"):
        serving_commands.export(db, tmp_path / "model/report.json")


@on_both_backends
def test_every_export_batch_has_every_context_column(serve, monkeypatch):
    worker = serve("popularity")
    assert [batch.shape for batch in export_feedback(worker.database)] == [(0, STANDARD_COLUMN_COUNT)]

    context_by_user = {"é": {"Tab": 1}, "b": {"tab": 2, "^a$": "x"}, "Z": None, "a": {"z": True}}
    for item_id in (1, 2):
        event = {"item": item_id, "reward": 1}
        worker.send_feedback(
            [event | {"user": user_id, "context": context} for user_id, context in context_by_user.items()]
        )
    (single_batch,) = export_feedback(worker.database)
    monkeypatch.setattr("longplay.serving.store.export.EXPORT_BATCH_SIZE", 2)
    batches = list(export_feedback(worker.database))
    assert [batch.height for batch in batches] == [2, 2, 2, 2]
    assert pl.concat(batches).equals(single_batch)

    context_columns = single_batch.columns[STANDARD_COLUMN_COUNT:]
    first_row_per_user = single_batch[::2].select("user_id", *context_columns)
    assert first_row_per_user.to_dict(as_series=False) == {
        "user_id": ["Z", "a", "b", "é"],
        "_a_": [None, None, "x", None],
        "Tab": [None, None, "2", "1"],
        "z": [None, "true", None, None],
    }


def test_model_with_custom_column_names_reads_export(serve, db, feed, tmp_path):
    events, _ = feed
    renamed_events = events.select(
        who="user_id", sku="item_id", time_ms=1000 * pl.col("timestamp"), bought="reward", tab=pl.col("user_id") % 3
    )
    log = longplay.read_log(renamed_events, columns={"user": "who", "reward": "bought", "context": "tab"})
    model = longplay.train(log, "popularity")
    worker = serve(model)
    worker.send_feedback(
        [{"user": 1, "item": item_id, "reward": item_id % 2, "context": {"tab": 2}} for item_id in (3, 4)]
    )

    # Feedback with an unusual context is stored. A request fails only for an invalid value of a known field.
    unusual_contexts = ({"^tab$": 1}, {"tab": "many"})
    worker.send_feedback([{"user": 2, "item": 3, "reward": 1, "context": context} for context in unusual_contexts])
    assert len(worker.recommend_items(2, context={"colour": 1})) == 10
    assert worker.post("/recommend", json={"context": {"tab": "many"}}).status_code == 422

    worker.request_json("DELETE", "/users/2")
    serving_commands.export(db, tmp_path / "log.csv")
    assert model.evaluate(tmp_path / "log.csv")["prediction"]["rows"] == 2
    assert read_export(worker)["tab"].to_list() == [2, 2]


def test_shadow_mode_logs_model_list_but_returns_and_exports_shown_list(serve):
    top_item_id = serve().recommend_items("1")[0]
    worker = serve(shadow=True)
    shown_item_ids = ["195", top_item_id]
    response = worker.recommend("1", shown=shown_item_ids, visit="v")
    assert response["source"] == "shadow"
    assert [slot["item"] for slot in response["items"]] == shown_item_ids

    worker.send_feedback({"user": 1, "item": top_item_id, "reward": 1, "request": response["request"]})
    worker.run_tasks("update_dashboard_stats")
    assert worker.request_json("GET", "/status")["summary"]["shadow"] == {"requests": 1, "likes": 1, "foreseen": 1}
    exported_rows = read_export(worker).select("item_id", "reward", "propensity").rows()
    assert exported_rows == [("195", 0, None), (top_item_id, 1, None)]
