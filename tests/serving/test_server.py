"""The `serve` command, in its own process and on real sockets."""

import json
import os
import resource
import shutil
import subprocess
import sys
import time
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

import psutil
import pytest
from feedback_writers import FeedbackWriters
from playwright.sync_api import expect, sync_playwright
from stored_events import insert_events

from longplay.experiments.demo.load_generator import ApiClient, find_free_port, run_server_process
from longplay.serving.store.database import Database

ADMIN_KEY = "an admin's key, long enough"
CHROMIUM_FLAGS = ["--no-sandbox", "--disable-gpu", "--disable-background-networking", "--disable-component-update"]
PAGE_TIMEOUT_MS = 30_000


@pytest.fixture(scope="module")
def model_directory(trained, tmp_path_factory, pytestconfig):
    directory = tmp_path_factory.mktemp("served") / "model"
    trained("popularity").save(directory)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAX_COMPILATION_CACHE_DIR", str(pytestconfig.rootpath / ".pytest_cache/compiled"))
        patch.setenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")  # so that only the first server compiles
        patch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
        yield directory


@pytest.fixture(scope="module")
def get_shared_server(model_directory):
    """A function that returns the process and port of a server with `ADMIN_KEY`.

    Startup takes seconds, so tests share one server until it is killed.
    """
    process = None
    port = None
    with ExitStack() as stack:

        def get_shared_server():
            nonlocal process, port
            if process is None or process.poll() is not None:
                port = find_free_port()
                environment = os.environ | {"LONGPLAY_ADMIN_KEY": ADMIN_KEY}
                process = stack.enter_context(run_server_process(model_directory, port, env=environment))
            return process, port

        yield get_shared_server


@pytest.fixture
def client(get_shared_server):
    _, port = get_shared_server()
    return ApiClient(port, ADMIN_KEY)


def wait_for_maintenance_worker(server_pid):
    while True:
        for child in psutil.Process(server_pid).children():
            if "longplay.serving.maintenance.worker" in child.cmdline():
                return child
        time.sleep(0.05)


def assert_events_are_intact(event_counts):
    assert event_counts["lost"] == 0
    assert event_counts["doubled"] == 0
    assert event_counts["torn"] == 0


def test_dashboard_renders_status_and_escapes_markup(client, model_directory):
    chromium_path = shutil.which("chromium")
    if chromium_path is None:
        pytest.skip("needs chromium")
    markup_item_id = "<img src=x onerror=alert(1)>"
    client("PUT", "/items/%3Cimg%20src=x%20onerror=alert(1)%3E", {})
    client("POST", "/recommend", {"user": "reader"})
    client("POST", "/feedback", [{"user": "reader", "item": item_id, "reward": 1} for item_id in range(200)])
    with closing(Database(f"{model_directory}.sqlite")) as database:
        insert_events(database, [("user with a wrong clock", 2_900_000_000, 1)])

    dashboard_url = f"http://127.0.0.1:{client.port}/"
    requested_urls = []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium_path, args=CHROMIUM_FLAGS)
        page = browser.new_page()
        page.on("request", lambda request: requested_urls.append(request.url))
        page.goto(dashboard_url)
        page.fill("#key", ADMIN_KEY)
        page.click("#key-form button")
        expect(page.locator("#reward_per_user .figure")).to_have_text("200.00", timeout=PAGE_TIMEOUT_MS)
        expect(page.locator("#warnings")).to_contain_text("leave out 1 event dated", timeout=PAGE_TIMEOUT_MS)
        expect(page.locator("#reward_per_user .figure")).to_have_text("200.00")
        expect(page.locator("#models tbody")).to_contain_text("popularity")

        page.fill("#user", "reader")
        page.click("#preview-form button")
        expect(page.locator("#preview tbody td").nth(1)).to_have_text(markup_item_id, timeout=PAGE_TIMEOUT_MS)
        assert page.locator("img").count() == 0
        assert all(url.startswith(dashboard_url) for url in requested_urls)


def test_maintenance_worker_does_not_preallocate_gpu_memory(get_shared_server):
    server_process, _ = get_shared_server()
    worker_process = wait_for_maintenance_worker(server_process.pid)
    assert worker_process.environ()["XLA_PYTHON_CLIENT_PREALLOCATE"] == "false"


def test_schemathesis_finds_no_server_error(client, tmp_path):
    executable = Path(sys.executable).with_name("st")
    spec_url = f"http://127.0.0.1:{client.port}/openapi.json"
    options = "--checks not_a_server_error --max-examples 25 --seed 0 --phases examples,fuzzing --request-timeout 60"
    command = [executable, "run", spec_url, *options.split(), "--header", f"Authorization: Bearer {ADMIN_KEY}"]
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert result.returncode == 0, result.stdout


def test_sqlite_keeps_acknowledged_events_through_kill_and_full_disk(model_directory, get_shared_server, monkeypatch):
    killed_process, port = get_shared_server()
    monkeypatch.setattr("feedback_writers.ApiClient", partial(ApiClient, key=ADMIN_KEY))
    writers = FeedbackWriters(port)
    writers.wait_for_acknowledgements()
    killed_process.kill()
    killed_process.wait()

    database_path = f"{model_directory}.sqlite"
    with run_server_process(model_directory, port, "--db", database_path, stderr=subprocess.PIPE) as process:
        writers.wait_for_acknowledgements()
        # No file may grow or be written past its first page, which is how a full disk appears to SQLite.
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (4096, resource.RLIM_INFINITY))
        while not writers.error_statuses:
            time.sleep(0.01)
        health_status, _ = ApiClient(port).send_request("GET", "/health")
        assert health_status == 503

        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))
        writers.wait_for_acknowledgements()
        assert_events_are_intact(writers.stop_and_count_events())
        assert writers.error_statuses == {503}

    assert process.returncode == 0
    log_messages = [json.loads(line)["message"] for line in process.stderr]
    assert log_messages[0] == "starting"
    assert log_messages[-1] == "stopped"
    assert "the store is unavailable" in log_messages


@pytest.mark.parametrize("db", ["postgres"], indirect=True)
def test_two_workers_recover_from_postgres_crash(model_directory, db, postgres, tmp_path):
    port = find_free_port()
    writers = FeedbackWriters(port)
    log_path = tmp_path / "server.log"
    with (
        log_path.open("w") as log_file,
        run_server_process(model_directory, port, "--db", db, "--workers", "2", stderr=log_file),
    ):
        deadline = time.monotonic() + 120
        while log_path.read_text().count('"message": "serving"') < 2:
            assert time.monotonic() < deadline, "the second worker did not start"
            time.sleep(0.1)
        writers.wait_for_acknowledgements()
        postgres.stop_immediately()
        try:
            health_status, _ = ApiClient(port).send_request("GET", "/health")
            recommend_status, _ = ApiClient(port).send_request("POST", "/recommend", {})
        finally:
            postgres.start()
        assert health_status == 503
        assert recommend_status == 503

        writers.wait_for_acknowledgements(200)
        assert_events_are_intact(writers.stop_and_count_events())
        assert writers.error_statuses <= {503}


def test_non_loopback_host_requires_key(model_directory, tmp_path):
    model_copy = shutil.copytree(model_directory, tmp_path / "model")
    command = [sys.executable, "-m", "longplay", "serve", model_copy, "--host", "0.0.0.0"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert result.returncode == 2
    assert "LONGPLAY_KEY" in result.stderr
    assert not model_copy.with_suffix(".sqlite").exists()
