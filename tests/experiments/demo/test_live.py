"""`demo --live`."""

import os
import signal
import socket
import time

import pytest

from longplay import InputError
from longplay.arrays import SECONDS_PER_DAY
from longplay.experiments.demo import live, load_generator
from longplay.experiments.demo.load_generator import ApiClient, find_free_port, generate_traffic, run_server_process
from longplay.worlds.news import NewsWorld


class FakeServerProcess:
    """A stand-in for `subprocess.Popen` that starts nothing."""

    def __init__(self, command):
        self.command = command
        self.is_running = True

    def terminate(self):
        self.is_running = False

    def wait(self):
        pass


@pytest.fixture
def server_processes(monkeypatch):
    """The list of the fake server processes that the demo has started."""
    processes = []

    def start_process(command, **_):
        process = FakeServerProcess(command)
        processes.append(process)
        return process

    monkeypatch.setattr(load_generator.subprocess, "Popen", start_process)
    monkeypatch.setattr(load_generator, "wait_until_healthy", lambda *_: None)
    return processes


@pytest.fixture
def ignored_signals():
    """Ignores the signals that the demo handles, and restores their handlers after the test."""
    previous_handlers = {number: signal.signal(number, signal.SIG_IGN) for number in (signal.SIGTERM, signal.SIGHUP)}
    yield
    for number, handler in previous_handlers.items():
        signal.signal(number, handler)


def test_request_at_the_real_time_returns_the_articles_that_are_current_in_the_world(tmp_path):
    world = NewsWorld(30, 0)
    start_timestamp = time.time() - 30 * SECONDS_PER_DAY
    model_directory = tmp_path / "model"
    live.train_on_world_log(world, 3, "popularity", 0, start_timestamp).save(model_directory)
    publication_seconds, expiry_seconds = world.availability.T

    port = find_free_port()
    options = ["--db", str(tmp_path / "store.sqlite")]
    for setting in ("explore=0", "holdout=0", "learn=false"):
        options += ["--set", setting]
    with run_server_process(model_directory, port, *options):
        client = ApiClient(port)
        for visit_index in range(2):
            is_current = (publication_seconds <= world.now) & (world.now < expiry_seconds)
            # Each request is in a new visit, so that the items of the previous page stay eligible.
            response = client("POST", "/recommend", {"user": "manual", "k": 256, "visit": str(visit_index)})
            recommended_items = sorted(int(slot["item"]) for slot in response["items"])
            assert recommended_items == is_current.nonzero()[0].tolist()
            assert list(generate_traffic(world, client, 0.1, start_timestamp=start_timestamp))


@pytest.mark.usefixtures("ignored_signals", "restored_environment")
def test_sigterm_stops_the_server_and_the_configured_store_is_unused(server_processes, trained, tmp_path, monkeypatch):
    monkeypatch.setattr(live, "train_on_world_log", lambda *_: trained("popularity"))
    monkeypatch.setattr(live, "generate_traffic", lambda *_: signal.raise_signal(signal.SIGTERM))
    monkeypatch.setenv("LONGPLAY_DB", str(tmp_path / "production.sqlite"))

    with pytest.raises(SystemExit):
        live.run_live_demo(find_free_port(), 0)

    (process,) = server_processes
    assert not process.is_running
    database_url = process.command[process.command.index("--db") + 1]
    assert database_url.endswith("model.sqlite")
    assert os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] == "false"


def test_port_in_use_is_rejected():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        with pytest.raises(InputError, match="Cannot listen"):
            live.run_live_demo(port, 0)
