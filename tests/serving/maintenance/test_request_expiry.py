"""The retention of logged requests."""

import pytest
from sqlalchemy import select

from longplay.serving.store.tables import requests_table

RETENTION_DAYS = 30


@pytest.mark.parametrize("db", ["sqlite", "postgres"], indirect=True)
def test_only_requests_without_feedback_expire(serve, monkeypatch):
    worker = serve()
    worker.recommend("1")
    request_id_with_feedback = worker.recommend("2")["request"]
    worker.send_feedback({"user": 2, "item": 1, "reward": 1, "request": request_id_with_feedback})

    for elapsed_days, expected_count in ((29, 2), (31, 1)):
        # This scales the retention period to what would remain of it after `elapsed_days`.
        seconds_per_day = 86_400 * (RETENTION_DAYS - elapsed_days) / RETENTION_DAYS
        monkeypatch.setattr("longplay.serving.maintenance.worker.SECONDS_PER_DAY", seconds_per_day)
        worker.run_tasks("prune_store")
        with worker.database.begin_read() as connection:
            request_ids = connection.scalars(select(requests_table.c.id)).all()
        assert len(request_ids) == expected_count
    assert request_ids == [request_id_with_feedback]
