"""Checkpoints of a long job's completed stages, from which an interrupted run resumes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Protocol


class CheckpointStore(Protocol):
    """Stores the result of each stage under the stage's name."""

    def read(self, stage: str) -> Any:
        """Returns the stored result of `stage`, or None."""

    def write(self, stage: str, result: Any) -> None:
        """Stores `result` as the result of `stage`."""


_active_store: ContextVar[CheckpointStore | None] = ContextVar("active_checkpoint_store", default=None)


@contextmanager
def use_checkpoint_store(store: CheckpointStore | None) -> Iterator[None]:
    """Makes `store` the active checkpoint store within the context. None disables checkpoints."""
    token = _active_store.set(store)
    try:
        yield
    finally:
        _active_store.reset(token)


def load_checkpoint(stage: str) -> Any:
    """Returns the result of `stage` from the active store, or None if there is no such result or no store."""
    store = _active_store.get()
    if store is None:
        return None
    return store.read(stage)


def save_checkpoint[T](stage: str, result: T) -> T:
    """Writes `result` under `stage` to the active store, if there is one, and returns `result`."""
    store = _active_store.get()
    if store is not None:
        store.write(stage, result)
    return result


def run_checkpointed[T](stage: str, compute_result: Callable[[], T]) -> T:
    """Returns the stored result of `stage`. If there is none, calls `compute_result` and stores its result.

    `compute_result` must not share a random generator with other code, because a resumed run skips its draws.
    """
    result = load_checkpoint(stage)
    if result is None:
        result = save_checkpoint(stage, compute_result())
    return result
