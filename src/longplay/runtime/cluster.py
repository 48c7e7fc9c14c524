"""Runs independent tasks, either sequentially in this process or on a Ray cluster.

Ray schedules the tasks, and retries those of a lost worker. Values are pickled here rather than by Ray, so that a
worker configures JAX before importing it, unpickles the shared arguments only once, and receives writable arrays.
"""

import logging
import os
import pickle
import socket
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from contextvars import ContextVar
from functools import lru_cache
from importlib.metadata import version
from importlib.util import find_spec
from typing import Any, TextIO, cast

from longplay.errors import InputError
from longplay.runtime.resources import (
    configure_thread_pools,
    disable_gpu_preallocation,
    enable_compilation_cache,
    limit_blas_threads,
)

RAY_CONNECT_TIMEOUT_SECONDS = 5
PENDING_TASKS_PER_CPU = 2  # submitted tasks whose results have not been yielded, for each of the cluster's CPUs
# Ray reads these when it is imported. By default it retries a port that is not Ray's for many minutes.
RAY_ENVIRONMENT_DEFAULTS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_NUM_REDIS_GET_RETRIES": "1",
    "RAY_py_gcs_connect_timeout_s": str(RAY_CONNECT_TIMEOUT_SECONDS),
}
_is_connected = ContextVar("is_connected", default=False)


class _StdoutProxy:
    """Redirects Ray's threads to standard error. They report a lost node on standard output, however Ray is set up."""

    def __init__(self, stdout: TextIO) -> None:
        self.stdout = stdout

    def __getattr__(self, name: str) -> Any:
        is_ray_thread = threading.current_thread().name.startswith("ray_")
        return getattr(sys.stderr if is_ray_thread else self.stdout, name)


@contextmanager
def connect_cluster(address: str | None) -> Iterator[None]:
    """Makes `map_tasks` use the Ray cluster at `address` within the context. An `address` of None changes nothing.

    If the process has already called `ray.init`, that connection is used, and stays open afterwards.

    Raises:
        InputError: Ray is not installed, or `address` is malformed or unreachable.
    """
    if address is None:
        yield
        return
    if find_spec("ray") is None:
        raise InputError(f"ray={address!r} requires Ray, which is not installed. Install longplay[ray].")
    for name, value in RAY_ENVIRONMENT_DEFAULTS.items():
        os.environ.setdefault(name, value)
    import ray

    stdout_proxy = cast(TextIO, _StdoutProxy(sys.stdout))
    with redirect_stdout(stdout_proxy), ExitStack() as cleanup:
        if not ray.is_initialized():
            cleanup.callback(ray.shutdown)
            _initialize_ray(address)
        token = _is_connected.set(True)
        cleanup.callback(_is_connected.reset, token)
        yield


def _parse_address(address: str) -> tuple[str, int]:
    """Returns the host and the port of `address`. An IPv6 host loses its brackets."""
    host, _, port = str(address).rpartition(":")
    is_valid_host = bool(host) and "/" not in host
    is_valid_port = port.isdecimal() and int(port) < 2**16
    if not (is_valid_host and is_valid_port):
        raise InputError(f"ray must be 'auto' or the HOST:PORT of the cluster's head node, got {address!r}.")
    return host.strip("[]"), int(port)


def _initialize_ray(address: str) -> None:
    import ray

    try:
        if address != "auto":  # a closed port fails here at once, whereas Ray would retry it
            socket.create_connection(_parse_address(address), RAY_CONNECT_TIMEOUT_SECONDS).close()
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (OSError, UnicodeError, RuntimeError, ray.exceptions.RayError) as error:
        first_line = str(error).strip().partition("\n")[0]
        first_sentence = first_line.partition(". ")[0].rstrip(".")
        raise InputError(
            f"Cannot join the cluster at ray={address!r}: {first_sentence}. "
            "Check the address with `ray status`, and run this on one of the cluster's nodes."
        ) from None


def map_tasks[T](function: Callable[..., T], task_inputs: Iterable[Any], *shared_arguments: Any) -> Iterator[T]:
    """Yields `function(*shared_arguments, task_input)` for each of `task_inputs`, in order.

    The tasks must be independent. On a cluster a task may run twice, and `PENDING_TASKS_PER_CPU` limits how many are
    submitted ahead of the next result.
    """
    if not _is_connected.get():
        yield from (function(*shared_arguments, task_input) for task_input in task_inputs)
        return
    import ray
    from ray.cloudpickle import dumps

    shared_reference = ray.put(dumps((function, shared_arguments)))
    # Ray resolves a reference that is an argument, but passes one inside a tuple unresolved.
    job = (shared_reference, version("longplay"))
    remote_function = ray.remote(_run_task)
    pending_tasks: deque[Any] = deque()
    try:
        for task_input in task_inputs:
            pending_tasks.append(remote_function.remote(job, dumps(task_input)))
            while len(pending_tasks) >= _get_max_pending_tasks():
                yield _pop_oldest_result(pending_tasks)
        while pending_tasks:
            yield _pop_oldest_result(pending_tasks)
    finally:
        if ray.is_initialized():  # otherwise `ray.cancel` would start a cluster
            for task in pending_tasks:
                ray.cancel(task)


def _get_max_pending_tasks() -> float:
    import ray

    cpu_count = ray.cluster_resources().get("CPU", 0)
    return PENDING_TASKS_PER_CPU * max(cpu_count, 1)


def _pop_oldest_result(pending_tasks: deque[Any]) -> Any:
    """Waits for the first of `pending_tasks`, and returns its result or raises its original exception."""
    import ray

    try:
        pickled_result = ray.get(pending_tasks[0])
    except ray.exceptions.RayTaskError as error:
        raise error.cause from error
    pending_tasks.popleft()
    return pickle.loads(pickled_result)


def _run_task(job: tuple[Any, str], pickled_input: bytes) -> bytes:
    """Runs on a worker. `job` has the arguments of `_load_job`."""
    from ray.cloudpickle import dumps

    function, shared_arguments = _load_job(*job)
    task_input = pickle.loads(pickled_input)
    with limit_blas_threads():
        return dumps(function(*shared_arguments, task_input))


@lru_cache(maxsize=1)
def _load_job(shared_reference: Any, driver_version: str) -> tuple[Callable[..., Any], tuple]:
    """Configures the worker, and returns the function and the shared arguments at `shared_reference`."""
    import ray

    worker_version = version("longplay")
    if worker_version != driver_version:
        raise InputError(
            f"Node {socket.gethostname()} has Longplay {worker_version}. Install {driver_version} on every node."
        )
    configure_thread_pools()
    disable_gpu_preallocation()
    enable_compilation_cache()
    return pickle.loads(ray.get(shared_reference))
