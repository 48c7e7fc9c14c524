"""The metrics of the maintenance worker's lag and failures."""

import os
import socket
import subprocess
import sys
import time

import pytest
from prometheus_client.parser import text_string_to_metric_families
from sqlalchemy import update
from stored_events import insert_events

from longplay.serving.store.tables import models_table

EVENT_TIME = 1_768_600_000
FAILING_WORKER_SCRIPT = """
import os, sys
from longplay.serving import telemetry
telemetry.forward_failures()
print("other output", end="", flush=True)
telemetry.count_failure("the steward could not refit")
telemetry.count_failure(f"priority {os.getpriority(os.PRIO_PROCESS, 0)}")
sys.exit(1)
"""
SUPERVISOR_SCRIPT = """
import contextlib, sys, time
from longplay.serving import supervisor, telemetry
worker_script, port, worker_count = sys.argv[1:]
supervisor.MAINTENANCE_COMMAND = (sys.executable, "-c", worker_script)
metrics_context = telemetry.share_metrics() if int(worker_count) > 1 else contextlib.nullcontext()
with metrics_context, supervisor.supervise_maintenance_worker("127.0.0.1", int(port), 1):
    while b"died" not in telemetry.render_metrics([]):
        time.sleep(0.02)
    print(telemetry.render_metrics([]).decode())
"""


def parse_metrics(text):
    """Returns each sample's value, keyed by its kind of failure or else by its name."""
    metrics = {}
    for family in text_string_to_metric_families(text):
        for sample in family.samples:
            if "_created" not in sample.name:
                metrics[sample.labels.get("kind", sample.name)] = sample.value
    return metrics


def get_metrics(worker):
    return parse_metrics(worker.get("/metrics").text)


@pytest.mark.parametrize("db", ["sqlite", "postgres"], indirect=True)
def test_lag_metrics_show_stopped_maintenance_worker(serve):
    worker = serve("popularity", refit_events=3, refit_minutes=1e-6)
    with worker.database.begin_write() as connection:
        connection.execute(update(models_table).values(since=0))
    assert get_metrics(worker)["longplay_learner_lag_seconds"] == 0

    received_at = time.time() - 10_000
    insert_events(worker.database, [("1", EVENT_TIME, 1), ("2", EVENT_TIME, 1)], received_at)
    metrics = get_metrics(worker)
    assert 10_000 <= metrics["longplay_learner_lag_seconds"] < 10_100
    assert metrics["longplay_learner_lag_events"] == 2
    assert metrics["longplay_learner_behind"] == 0
    assert metrics["longplay_steward_up"] == 0

    insert_events(worker.database, [("3", EVENT_TIME, 1)], received_at)  # a refit is now overdue
    worker.request_json("DELETE", "/users/7")
    metrics = get_metrics(worker)
    assert metrics["longplay_learner_behind"] == 1
    assert metrics["longplay_erasure_lag_seconds"] > 0

    worker.run_tasks("erase_deleted_users")
    metrics = get_metrics(worker)
    assert metrics["longplay_erasure_lag_seconds"] == 0
    assert metrics["longplay_steward_up"] == 1


@pytest.mark.parametrize("worker_count", [1, 2])
def test_maintenance_worker_has_server_priority_and_its_failures_reach_metrics(worker_count):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        command = [sys.executable, "-c", SUPERVISOR_SCRIPT, FAILING_WORKER_SCRIPT, str(port), str(worker_count)]
        metrics = parse_metrics(subprocess.check_output(command, text=True, timeout=60))
    server_priority = os.getpriority(os.PRIO_PROCESS, 0)
    assert metrics["the steward could not refit"] == 1
    assert metrics[f"priority {server_priority}"] == 1
