"""Tests on a real two-node Ray cluster, which binds to the loopback address and contacts no other address."""

import json
import os
import secrets
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import jax
import numpy as np
import polars as pl
import psutil
import pytest

import longplay
from longplay import InputError
from longplay.cli import app
from longplay.experiments import reproduce
from longplay.experiments.papers.runs import RunSpec
from longplay.learning import optimizer
from longplay.model.storage import model_file
from longplay.runtime import cluster
from longplay.runtime.cluster import connect_cluster, map_tasks

NODE_OPTIONS = {"num_cpus": 1, "num_gpus": 0, "resources": {"TPU": 0}, "object_store_memory": 80 * 2**20}
EVENTS = pl.DataFrame({"user_id": np.arange(240) % 12, "item_id": np.arange(240) ** 2 % 31})
WORLD_SOURCE = """
import numpy as np
from longplay.research import World
from longplay.worlds.leave_rules import NeverLeaveRule

def make_world(data, seed):
    likes = np.random.default_rng(seed).random((20, 40)) < 0.3
    tags = np.eye(4, dtype=bool).repeat(10, 0)
    return World.of(likes, tags, NeverLeaveRule())
"""


@pytest.fixture(scope="module")
def ray_cluster():
    """A head and a worker node, with one CPU each. The last test kills the worker."""
    if find_spec("ray") is None:
        pytest.skip("needs Ray, which has no build for Python 3.15")
    with pytest.MonkeyPatch.context() as patch, TemporaryDirectory() as temporary_directory:
        for name, value in {
            **cluster.RAY_ENVIRONMENT_DEFAULTS,
            "RAY_NUM_REDIS_GET_RETRIES": "20",  # the head may be slow to start
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # loopback, so Ray seeks no route to a public address
            "RAY_TMPDIR": temporary_directory,
            "RAY_AUTH_TOKEN": secrets.token_hex(),
            "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",  # as in this process
            "JAX_COMPILATION_CACHE_DIR": jax.config.jax_compilation_cache_dir,
        }.items():
            patch.setenv(name, value)
        from ray._private import ray_constants
        from ray.cluster_utils import Cluster

        assert not ray_constants.ENABLE_RAY_CLUSTER
        # Even with no dashboard and no usage statistics, that server asks the clouds' metadata addresses.
        patch.setattr("ray._private.node.Node.start_api_server", lambda *_, **__: None)
        existing_processes = get_descendant_processes()
        ray_cluster = Cluster(shutdown_at_exit=False)
        try:
            health_checks = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 300}
            ray_cluster.add_node(**NODE_OPTIONS, include_dashboard=False, no_monitor=True, _system_config=health_checks)
            ray_cluster.add_node(**NODE_OPTIONS)
            yield ray_cluster
        finally:
            started_processes = get_descendant_processes() - existing_processes
            for node in reversed(ray_cluster.list_all_nodes()):
                ray_cluster.remove_node(node, allow_graceful=False)
            ray_cluster.shutdown()
            kill_processes(started_processes)


@pytest.fixture(scope="module")
def address(ray_cluster):
    """The value for `ray=`. The connection stays open for the remaining tests, so that the workers import JAX once."""
    import ray

    ray.init(ray_cluster.address, log_to_driver=False)
    yield ray_cluster.address
    ray.shutdown()


def get_descendant_processes():
    return set(psutil.Process().children(recursive=True))


def kill_processes(processes):
    """Kills `processes`, because a node's agents and workers would outlive the node for some time."""
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def wait_until(condition):
    for _ in range(1200):
        if condition():
            return
        time.sleep(0.05)
    raise TimeoutError


def get_metrics_without_timing(rows):
    """Returns each row's agent and its metrics by seed, except the duration."""
    results = []
    for row in rows:
        metrics = {name: values for name, values in row["by_seed"].items() if name != "seconds"}
        results.append((row["agent"], metrics))
    return results


def test_missing_ray_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(InputError, match=r"longplay\[ray\]"), connect_cluster("auto"):
        pass


@pytest.mark.usefixtures("ray_cluster")
def test_unreachable_or_malformed_address_raises_input_error():
    with socket.socket() as non_listening_socket:
        non_listening_socket.bind(("127.0.0.1", 0))
        _, port = non_listening_socket.getsockname()
        with pytest.raises(InputError, match=r"Cannot join.*refused"), connect_cluster(f"127.0.0.1:{port}"):
            pass
    for malformed_address in ("", "local", "127.0.0.1", "127.0.0.1:99999"):
        with pytest.raises(InputError, match="HOST:PORT"), connect_cluster(malformed_address):
            pass


def test_new_connection_is_closed_on_exit_and_workers_are_configured_before_jax_is_imported(ray_cluster):
    import ray

    def inspect_worker(_):
        return os.getpid(), "jax" in sys.modules, "PJRT_NPROC" in os.environ

    with connect_cluster(ray_cluster.address):
        (result,) = map_tasks(inspect_worker, [0])
    worker_pid, is_jax_imported, is_thread_count_set = result
    assert worker_pid != os.getpid()
    assert not is_jax_imported
    assert is_thread_count_set
    assert not ray.is_initialized()
    assert list(map_tasks(lambda _: os.getpid(), [0])) == [os.getpid()]


def test_results_stream_in_order_and_shared_arguments_are_unpickled_once_per_worker(address):
    import ray

    class RandomToken:
        """Becomes a new random string each time that it is unpickled."""

        def __reduce__(self):
            return secrets.token_hex, ()

    def run_task(token, zeros, task_index):
        zeros[0] = 0  # raises if the shared array is read-only
        nested_task_pid = next(map_tasks(lambda _: os.getpid(), [0]))
        return zeros + task_index, os.getpid(), token, nested_task_pid

    submitted_indices = []

    def generate_task_indices():
        for task_index in range(20):
            submitted_indices.append(task_index)
            yield task_index

    with connect_cluster(address):
        results = map_tasks(run_task, generate_task_indices(), RandomToken(), np.zeros(50_000))
        first_result = next(results)
        assert len(submitted_indices) == 2 * cluster.PENDING_TASKS_PER_CPU
        arrays, worker_pids, tokens, nested_task_pids = zip(first_result, *results, strict=True)
    assert [array[0] for array in arrays] == list(range(20))
    assert all(array.flags.writeable for array in arrays)
    assert len(set(tokens)) == len(set(worker_pids))
    assert nested_task_pids == worker_pids
    assert ray.is_initialized()


def test_input_error_in_a_remote_task_matches_the_local_error(address):
    with pytest.raises(InputError) as local_error:
        longplay.simulate("mars", "popularity", ray=None)
    with pytest.raises(InputError) as remote_error:
        longplay.simulate("mars", "popularity", ray=address)
    assert remote_error.type == local_error.type
    assert str(remote_error.value) == str(local_error.value)


def test_simulate_matches_the_local_result(address, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("world.py").write_text(WORLD_SOURCE)
    options = {"protocol": "rule-given", "seeds": 2, "settings": {"log_rows": 1000}}
    local_rows = longplay.simulate("world.py", "popularity", **options, ray=None)
    remote_rows = longplay.simulate("world.py", "popularity", **options, ray=address)
    assert get_metrics_without_timing(remote_rows) == get_metrics_without_timing(local_rows)
    assert remote_rows[0]["world"] == "world.py"
    assert len(set(remote_rows[0]["by_seed"]["reward"])) == 2


def test_reproduce_saves_remote_runs_and_resumes_from_them(address, tmp_path, monkeypatch):
    def generate_runs(data, quick, seed):
        yield RunSpec("table", {"agent": "any"}, lambda: {"seed": seed, "process": os.getpid()})

    paper = SimpleNamespace(generate_runs=generate_runs, get_notes=lambda *_: [], evaluate_claims=lambda _: [])
    monkeypatch.setitem(reproduce.PAPERS, "stub", paper)
    for seed_count, ray in ((1, None), (3, address), (4, None)):
        result = reproduce.reproduce_paper(
            "stub", None, quick=True, seeds=seed_count, output_directory=tmp_path, ray=ray
        )
        (row,) = result["tables"]["table"]
    assert row["by_seed"]["seed"] == [0, 1, 2, 3]
    assert [pid == os.getpid() for pid in row["by_seed"]["process"]] == [True, False, False, True]


def test_train_matches_the_local_result(address, monkeypatch):
    """For `myopic` the tasks are the candidates and the refits. For `greedy` they are the ensemble members."""
    # The workers compile without optimisation, and bit-for-bit equality needs the same code on both sides.
    monkeypatch.setattr(optimizer, "_run_round_on_copy", optimizer._run_round_on_copy.original_function)
    events_with_rewards = EVENTS.with_columns(reward=pl.col("item_id") % 2)
    for events, agent, settings in ((EVENTS, "myopic", {}), (events_with_rewards, "greedy", {"effort": 0.01})):
        local_fields = longplay.train(events, agent, settings=settings, ray=None).get_stored_fields()
        remote_fields = longplay.train(events, agent, settings=settings, ray=address).get_stored_fields()
        assert model_file.serialize_contents(remote_fields) == model_file.serialize_contents(local_fields)


def test_tune_matches_the_local_result(address):
    ranges = {"repeats": "allow,forbid", "rest_days": "1..9"}
    local_result = longplay.tune(EVENTS, "popularity", 10, ranges=ranges, ray=None)
    remote_result = longplay.tune(EVENTS, "popularity", 10, ranges=ranges, ray=address)
    assert json.dumps(remote_result) == json.dumps(local_result)
    assert len({trial["value"] for trial in remote_result["trials"]}) > 1


def test_recommend_for_all_users_matches_the_local_result(address, tmp_path, monkeypatch, capfd):
    longplay.train(EVENTS, "popularity").save(tmp_path)
    monkeypatch.setattr(app, "RECOMMEND_CHUNK_ROWS", 20)
    app.recommend(tmp_path, all_users=True, k=5)
    local_output = capfd.readouterr().out
    monkeypatch.setattr("longplay.inference.predictor.build_slates", None)  # now only the workers can build slates
    app.recommend(tmp_path, all_users=True, k=5, ray=address)
    assert capfd.readouterr().out == local_output
    assert local_output.count("\n") == 1 + 12 * 5


def test_node_failure_loses_no_result_and_prints_nothing_to_stdout(ray_cluster, address, tmp_path, capfd):
    (worker_node,) = ray_cluster.worker_nodes
    failing_node_id = worker_node.node_id
    started_marker_path = tmp_path / "started"
    stdout_chunks = []
    stderr_chunks = []

    def recommend_or_block(model, user):
        import ray

        if ray.get_runtime_context().get_node_id() == failing_node_id:
            started_marker_path.touch()
            time.sleep(60)
            raise TimeoutError
        while not started_marker_path.exists():
            time.sleep(0.05)
        return model.recommend([user])

    def kill_worker_node():
        wait_until(started_marker_path.exists)
        raylet_pid = worker_node.all_processes["raylet"][0].process.pid
        child_processes = psutil.Process(raylet_pid).children(recursive=True)
        ray_cluster.remove_node(worker_node, allow_graceful=False)
        kill_processes(child_processes)

    def is_failure_reported():
        captured = capfd.readouterr()
        stdout_chunks.append(captured.out)
        stderr_chunks.append(captured.err)
        return failing_node_id in "".join(stdout_chunks + stderr_chunks)

    model = longplay.train(EVENTS, "popularity")
    with connect_cluster(address), ThreadPoolExecutor() as pool:
        kill_future = pool.submit(kill_worker_node)
        actual = pl.concat(map_tasks(recommend_or_block, range(6), model))
        kill_future.result()
        wait_until(is_failure_reported)
    expected = pl.concat(model.recommend([user]) for user in range(6))
    assert actual.equals(expected)
    assert "".join(stdout_chunks) == ""
