"""Runs a server on loopback, and sends it the requests and feedback of the `news` world's users."""

import json
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from http import HTTPStatus
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Int

from longplay.experiments.live_run import build_live_items_frame
from longplay.experiments.world_runner import WORLD_START_TIMESTAMP
from longplay.worlds.live import LIVE_LIST_LENGTH, LiveWorld, VisitBatch

LOOPBACK_HOST = "127.0.0.1"
STARTUP_TIMEOUT_SECONDS = 600  # the server compiles before it listens, which takes minutes on a slow, busy machine
REQUEST_TIMEOUT_SECONDS = 120
POLL_INTERVAL_SECONDS = 0.1


class ApiClient:
    """A JSON client of the server on loopback `port`. A non-empty `key` is sent as a bearer token."""

    def __init__(self, port: int, key: str = "") -> None:
        self.port = port
        self.headers = {"Authorization": f"Bearer {key}"} if key else {}
        self._connection = HTTPConnection(LOOPBACK_HOST, port, timeout=REQUEST_TIMEOUT_SECONDS)

    def __call__(self, method: str, path: str, body: Any = None) -> Any:
        """Returns the payload of `send_request(method, path, body)`. Any status but 200 raises `RuntimeError`."""
        status_code, payload = self.send_request(method, path, body)
        if status_code != HTTPStatus.OK:
            raise RuntimeError(f"{method} {path} returned status {status_code}: {payload}")
        return payload

    def send_request(self, method: str, path: str, body: Any = None) -> tuple[int, Any]:
        """Sends `body` as JSON to `path` with `method`, and returns the status code and the decoded payload."""
        try:
            return self._send_request_once(method, path, body)
        except ConnectionError:
            # The server closes idle connections, so retry once on a new one.
            return self._send_request_once(method, path, body)

    def _send_request_once(self, method: str, path: str, body: Any) -> tuple[int, Any]:
        encoded_body = None if body is None else json.dumps(body)
        try:
            self._connection.request(method, path, encoded_body, self.headers)
            response = self._connection.getresponse()
            return response.status, json.loads(response.read())
        except ConnectionError:
            self._connection.close()
            raise


def find_free_port() -> int:
    """Returns a loopback port that is currently unused."""
    with socket.create_server((LOOPBACK_HOST, 0)) as listener:
        return listener.getsockname()[1]


def wait_until_healthy(process: subprocess.Popen, port: int) -> None:
    """Polls /health on `port` until it succeeds. Raises `RuntimeError` if `process` exits or on a timeout."""
    deadline = time.monotonic() + STARTUP_TIMEOUT_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(ConnectionError, RuntimeError):
            ApiClient(port)("GET", "/health")
            return
        time.sleep(POLL_INTERVAL_SECONDS)
    raise RuntimeError(f"The server did not start on port {port}. See its log for the cause.")


@contextmanager
def run_server_process(
    model_directory: Path, port: int, *options: str, **popen_arguments: Any
) -> Iterator[subprocess.Popen]:
    """Starts `longplay serve`, yields the process once it is healthy, and terminates it on exit.

    Args:
        model_directory: The model to serve.
        port: The port, on loopback.
        *options: Further command-line options.
        **popen_arguments: Passed to `subprocess.Popen`.
    """
    command = [sys.executable, "-m", "longplay", "serve", str(model_directory), "--port", str(port), *options]
    process = subprocess.Popen(command, **popen_arguments)
    try:
        wait_until_healthy(process, port)
        yield process
    finally:
        process.terminate()
        process.wait()


def generate_traffic(
    world: LiveWorld,
    client: ApiClient,
    day_count: float,
    max_lag_events: int | None = None,
    start_timestamp: float = WORLD_START_TIMESTAMP,
) -> Iterator[VisitBatch]:
    """Yields each tick's visits. Articles are sent as they appear and expire, and each tick's feedback is one batch.

    Args:
        world: The world, which advances by `day_count`.
        client: The server's client.
        day_count: The number of simulated days.
        max_lag_events: If set, each tick waits until the online learner is at most this many events behind. A world
            runs much faster than real time.
        start_timestamp: The timestamp of the world's time 0, in seconds since 1970.
    """
    last_update_seconds = world.now
    request_id_by_user: dict[int, str] = {}

    def request_lists(users: Int[np.ndarray, " users"]) -> Int[np.ndarray, "users slots"]:
        nonlocal last_update_seconds
        _send_article_updates(world, client, last_update_seconds, start_timestamp)
        last_update_seconds = world.now

        lists = np.full((len(users), LIVE_LIST_LENGTH), -1)
        for row_index, user in enumerate(users.tolist()):
            request = {"user": user, "k": LIVE_LIST_LENGTH, "time": start_timestamp + world.now}
            response = client("POST", "/recommend", request)
            request_id_by_user[user] = response["request"]
            items = [int(slot["item"]) for slot in response["items"]]
            lists[row_index, : len(items)] = items
        return lists

    for visits in world.run_ticks(request_lists, day_count):
        client("POST", "/feedback", _build_feedback_batch(visits, request_id_by_user, start_timestamp))
        if max_lag_events:
            _wait_for_learner(client, max_lag_events)
        yield visits
    _send_article_updates(world, client, last_update_seconds, start_timestamp)


def _send_article_updates(
    world: LiveWorld, client: ApiClient, last_update_seconds: float, start_timestamp: float
) -> None:
    """Sends the articles that were published or expired after `last_update_seconds`, on the world's clock.

    An article's expiry time is sent only once it has passed. A request at the real time, which is later than the
    world's, therefore still finds the articles that are current in the world.
    """
    is_due = (last_update_seconds < world.availability) & (world.availability <= world.now)
    is_newly_published, is_newly_expired = is_due.T
    publication_seconds, expiry_seconds = world.availability.T
    articles = build_live_items_frame(world).drop("available_from", "available_until")
    for index in np.flatnonzero(is_newly_published).tolist():
        features = articles.row(index, named=True)
        item_id = features.pop("item_id")
        tag = features.pop("tags")
        article = {"tags": [tag], "features": features, "available_from": start_timestamp + publication_seconds[index]}
        client("PUT", f"/items/{item_id}", article)
    for index in np.flatnonzero(is_newly_expired).tolist():
        client("PUT", f"/items/{index}", {"available_until": start_timestamp + expiry_seconds[index]})


def _build_feedback_batch(
    visits: VisitBatch, request_id_by_user: Mapping[int, str], start_timestamp: float
) -> list[dict[str, Any]]:
    """Returns the body of POST /feedback, with one event for each viewed slot of `visits`."""
    events = []
    for row_index, slot in zip(*visits.is_viewed.nonzero(), strict=True):
        user = int(visits.users[row_index])
        event = {
            "user": user,
            "item": int(visits.items[row_index, slot]),
            "request": request_id_by_user[user],
            "reward": float(visits.rewards[row_index, slot]),
            "time": start_timestamp + float(visits.times[row_index, slot]),
        }
        events.append(event)
    return events


def _wait_for_learner(client: ApiClient, max_lag_events: int) -> None:
    while True:
        status = client("GET", "/status")
        if status["latest_event"] - status["learned_up_to"] <= max_lag_events:
            return
        time.sleep(POLL_INTERVAL_SECONDS)
