"""Without `at`, an item must be available at the current time."""

import time

import numpy as np
import polars as pl
import pytest

import longplay
from longplay import InputError
from longplay.cli import app
from longplay.serving.store import registry

START_TIME = 1_767_225_600  # 2026-01-01
EVENTS = pl.DataFrame(
    {"user_id": np.arange(30) % 5, "item_id": np.arange(30) % 3, "timestamp": START_TIME + np.arange(30)}
)


def train_model(events, available_from, available_until):
    items = pl.DataFrame({"item_id": range(3), "available_from": available_from, "available_until": available_until})
    return longplay.train(longplay.read_log(events, items=items), "popularity")


@pytest.mark.parametrize("events", [EVENTS, EVENTS.drop("timestamp")], ids=["timed", "untimed"])
def test_availability_applies_after_log_end(events):
    future_time = int(time.time()) + 10**6
    model = train_model(events, [START_TIME, START_TIME + 500, future_time], [START_TIME + 100, None, None])
    assert model.recommend(["new"])["item"].to_list() == ["1"]
    assert model.recommend(["new"], at="2026-01-01T00:01:00")["item"].to_list() == ["0"]


def test_error_explains_why_no_item_is_available(tmp_path, capfd):
    model = train_model(EVENTS, [START_TIME] * 3, [START_TIME + 100, START_TIME + 200, START_TIME + 3600])
    with pytest.raises(InputError, match=r"3 have expired, the last at 2026-01-01T01:00:00\+00:00.*--at"):
        model.recommend(["new"])
    assert model.recommend(["new"], at=START_TIME + 50, candidates=[]).is_empty()

    # A server accepts the model, because it can receive new items.
    assert registry.get_validated_model_fields(model)["report"]["chosen"] == "popularity"

    model.save(tmp_path)
    app.recommend(tmp_path, user=["new"], request_time=str(START_TIME + 300))
    output_lines = capfd.readouterr().out.splitlines()
    assert [line.split(",")[1] for line in output_lines] == ["item", "2"]
