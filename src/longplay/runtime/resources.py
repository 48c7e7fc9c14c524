"""Detects the available CPUs and memory, and configures threads, GPU memory and the compilation cache."""

import math
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

from platformdirs import user_cache_path

from longplay.runtime import cgroups
from longplay.runtime.compilation_cache import clean_compilation_cache


@cache
def _get_cpu_quota() -> float:
    return cgroups.get_cpu_quota()


def get_cpu_count() -> int:
    """Returns the number of cores that this process may use, within the quota of its container or systemd unit."""
    return math.ceil(min(os.process_cpu_count() or 1, _get_cpu_quota()))


def get_available_memory() -> float:
    """Returns the bytes that this process may still allocate, within the limit of its container or systemd unit."""
    import psutil

    resident_bytes = psutil.Process().memory_info().rss
    return min(psutil.virtual_memory().available, cgroups.get_memory_headroom(resident_bytes))


def disable_gpu_preallocation() -> None:
    """Makes JAX allocate GPU memory on demand, not 75% at once, so that processes can share a GPU.

    It must run before JAX first computes. Child processes inherit it, and an existing setting takes precedence.
    """
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def configure_thread_pools() -> None:
    """Sets the thread counts of JAX and Polars, unless they are already set. It must run before their pools start."""
    for name in ("PJRT_NPROC", "POLARS_MAX_THREADS"):
        os.environ.setdefault(name, str(get_cpu_count()))


def limit_blas_threads(thread_count: int = 1) -> AbstractContextManager:
    """Returns a context manager that limits the linear algebra of NumPy and SciPy to `thread_count` threads.

    Only large matrix products gain from more than one. On a busy machine, thread contention makes small products 16
    times as slow.
    """
    import scipy.linalg  # noqa: F401  Only a library that is loaded can be limited.
    from threadpoolctl import threadpool_limits

    return threadpool_limits(thread_count)


def map_in_threads[T](function: Callable[[Any], T], inputs: Sequence[Any]) -> list[T]:
    """Applies `function` to each of `inputs` in a thread pool. It suits NumPy, SciPy and JAX, which release the GIL."""
    if len(inputs) == 1:
        return [function(inputs[0])]
    with ThreadPoolExecutor(get_cpu_count()) as pool:
        return list(pool.map(function, inputs))


_clean_cache_once = cache(clean_compilation_cache)


def enable_compilation_cache() -> None:
    """Makes JAX store compiled functions in the user's cache directory. It must run before JAX is imported."""
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(user_cache_path("longplay") / "compiled"))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.05")
    _clean_cache_once()
