from contextlib import ExitStack

import psycopg
import pytest
from postgres_server import PostgresServer, find_postgres_bin_directory
from starlette.testclient import TestClient

from longplay.serving.api import service
from longplay.serving.api.app import create_app
from longplay.serving.api.auth import AuthMiddleware
from longplay.serving.maintenance.worker import MaintenanceWorker
from longplay.serving.store import registry
from longplay.serving.store.database import Database
from longplay.settings import ServerSettings


@pytest.fixture(scope="session")
def postgres():
    if not find_postgres_bin_directory():
        pytest.skip("needs PostgreSQL: install Debian's or conda-forge's")
    with PostgresServer() as server:
        yield server


@pytest.fixture
def db(request, tmp_path, monkeypatch):
    """SQLite, unless the test is parametrised with another. It fails if it leaves a PostgreSQL connection open."""
    if getattr(request, "param", None) != "postgres":
        yield str(tmp_path / "store.sqlite")
        return
    database_url = request.getfixturevalue("postgres").create_database()
    connections = []

    def record_connection(*arguments, **keywords):
        connections.append(psycopg.Connection.connect(*arguments, **keywords))
        return connections[-1]

    monkeypatch.setattr(psycopg, "connect", record_connection)
    yield database_url
    assert [connection for connection in connections if not connection.closed] == []


class InProcessWorker(TestClient):
    """A client of a worker in this process. Nothing runs in the background, so a test calls `run_tasks`."""

    def __init__(self, db, auth, settings):
        self.service = service.ApiService(Database(db), settings)
        self.database = Database(db)
        self.maintenance_worker = MaintenanceWorker(self.database, settings)
        self.visit_count = 0
        super().__init__(create_app(self.service, auth), base_url="http://127.0.0.1")

    def request_json(self, method, path, body=None):
        """Returns the response's JSON, and asserts that its status is 200."""
        response = self.request(method, path, json=body)
        assert response.status_code == 200, response.text
        return response.json()

    def recommend(self, user, **fields):
        return self.request_json("POST", "/recommend", {"user": user, **fields})

    def recommend_items(self, user, **fields):
        """Returns the item ids of a list in a new visit, so that no earlier list is excluded."""
        self.visit_count += 1
        fields.setdefault("visit", f"{id(self)} {self.visit_count}")
        return [slot["item"] for slot in self.recommend(user, **fields)["items"]]

    def send_feedback(self, body):
        return self.request_json("POST", "/feedback", body)

    def run_tasks(self, *task_names):
        """Runs those methods of the maintenance worker, and then loads any new model."""
        assert self.maintenance_worker.renew_lease()
        for task_name in task_names:
            self.maintenance_worker.model_cache.sync_models()
            getattr(self.maintenance_worker, task_name)()
        self.service.model_cache.sync_models()


@pytest.fixture
def serve(trained, db, tmp_path, monkeypatch):
    monkeypatch.setattr(service, "INITIAL_WARMUP_SHAPES", ())
    monkeypatch.setattr(service.ApiService, "_watch_models", lambda self: None)
    # After a refit, every later test of the process would have to trace and compile all that it uses again.
    monkeypatch.setattr("jax.clear_caches", lambda: None)
    with ExitStack() as stack:

        def serve(agent="knn", keys=(b"", b""), **settings):
            model = trained(agent) if isinstance(agent, str) else agent
            model.save(tmp_path / "model")
            registry.register_startup_model(tmp_path / "model", db)
            worker = InProcessWorker(
                db,
                AuthMiddleware(*keys),
                ServerSettings(**{"explore": 0, "holdout": 0, "settle_seconds": 0} | settings),
            )
            stack.callback(worker.database.close)
            return stack.enter_context(worker)

        yield serve
