"""Progress bars and progress messages on standard error."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress

_active_progress: ContextVar[Progress | None] = ContextVar("active_progress", default=None)


@contextmanager
def enable_progress(enabled: bool = True) -> Iterator[None]:
    """Displays progress within the context if `enabled`. A nested context reuses the outer display."""
    if not enabled or _active_progress.get() is not None:
        yield
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    columns = (TextColumn("{task.description}"), BarColumn(), TimeElapsedColumn())
    console = Console(stderr=True)
    progress = Progress(
        *columns, console=console, transient=True, redirect_stdout=False, disable=not console.is_terminal
    )
    with progress:
        token = _active_progress.set(progress)
        try:
            yield
        finally:
            _active_progress.reset(token)


def track_progress[T](steps: Sequence[T], description: str) -> Iterator[T]:
    """Yields `steps`, and advances a bar labelled `description` if progress is enabled."""
    progress = _active_progress.get()
    if progress is None:
        yield from steps
        return
    task_id = progress.add_task(description, total=len(steps))
    try:
        for step in steps:
            yield step
            progress.advance(task_id)
    finally:
        progress.remove_task(task_id)


def log_progress(message: str) -> None:
    """Prints `message` if progress is enabled. Unlike a bar, it also appears when standard error is a log file."""
    progress = _active_progress.get()
    if progress is not None:
        progress.console.print(message, style="dim", markup=False, highlight=False)
