"""The entry point of `longplay`, its table of commands, and the `recommend` command."""

import atexit
import gc
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from longplay.cli import evaluate, experiments, logs, options, output, serving, settings, train, tune
from longplay.errors import InputError
from longplay.runtime.progress import enable_progress, track_progress
from longplay.runtime.resources import configure_thread_pools, enable_compilation_cache

if TYPE_CHECKING:
    import polars as pl

    from longplay.logs.log import Log
    from longplay.model.model import Model

INPUT_ERROR_EXIT_STATUS = 2
OS_ERROR_EXIT_STATUS = 1
RECOMMEND_CHUNK_ROWS = 200_000


def recommend(
    model_directory: options.ModelArgument,
    user: Annotated[list[str] | None, Option(metavar="ID", help="A user to recommend for. Repeatable.")] = None,
    all_users: Annotated[bool, Option("--all", help="Recommend for every user in the log.")] = False,
    k: Annotated[int, Option("-k", min=1, help="The length of each list.")] = 10,
    output_path: options.OutputFileOption = None,
    spreadsheet: options.SpreadsheetOption = False,
    explain: Annotated[
        bool, Option("--explain", help="Add each score's components, and the past items that contributed most.")
    ] = False,
    request_time: Annotated[
        str | None,
        Option("--at", metavar="TIME", help="The request time, which determines item availability. Default: now."),
    ] = None,
    ray: options.RayOption = None,
) -> None:
    """Print each user's recommendations as CSV."""
    if bool(user) == all_users:
        raise InputError("Select the users with exactly one of --user ID or --all.")
    from longplay.logs.io.writer import validate_output_path
    from longplay.model.model import RECOMMENDATION_COLUMNS, load
    from longplay.runtime.cluster import connect_cluster

    def has_recommendation_columns(column_names: list[str]) -> bool:
        return column_names[: len(RECOMMENDATION_COLUMNS)] == RECOMMENDATION_COLUMNS

    validate_output_path(output_path, "recommend", has_recommendation_columns)
    model = load(model_directory)
    frames = _generate_recommendation_frames(model, user or model.users, k, request_time, explain)
    is_excel_output = output_path is not None and output_path.suffix.lower() == ".xlsx"
    if spreadsheet or is_excel_output:
        frames = (_add_item_titles(frame, model.log) for frame in frames)

    # A progress bar would be interleaved with CSV that is printed to the terminal.
    shows_progress = output_path is not None or not sys.stdout.isatty()
    with connect_cluster(ray), enable_progress(shows_progress):
        output.write_frames(frames, output_path, spreadsheet=spreadsheet)


def _generate_recommendation_frames(
    model: Model, user_ids: list[str] | pl.Series, k: int, request_time: str | None, explain: bool
) -> Iterator[pl.DataFrame]:
    """Yields the lists of `user_ids`, in chunks of about `RECOMMEND_CHUNK_ROWS` rows. Each chunk is one task."""
    from longplay.runtime.cluster import map_tasks

    users_per_chunk = max(RECOMMEND_CHUNK_ROWS // k, 1)
    chunk_starts = range(0, len(user_ids), users_per_chunk)
    user_chunks = (user_ids[start : start + users_per_chunk] for start in chunk_starts)
    frames = map_tasks(partial(model.recommend, k=k, at=request_time, explain=explain), user_chunks)
    for _, frame in zip(track_progress(chunk_starts, "Users"), frames, strict=True):
        yield frame


def _add_item_titles(frame: pl.DataFrame, log: Log) -> pl.DataFrame:
    """Returns `frame` with a `title` column, if `log` has item titles."""
    if log.item_titles is None:
        return frame
    title_indices = log.items.encode_exact(frame["item"]) - 1  # index 0, the unknown item, has no title
    return frame.with_columns(title=log.item_titles.gather(title_indices))


# In the order of `--help`.
COMMANDS: dict[str, Callable[..., None]] = {
    "inspect": logs.inspect_log,
    "train": train.train_model,
    "tune": tune.tune_settings,
    "evaluate": evaluate.evaluate_model,
    "recommend": recommend,
    "simulate": experiments.simulate_agents,
    "reproduce": experiments.reproduce_experiments,
    "serve": serving.serve_model,
    "deploy": serving.deploy_model,
    "rollback": serving.roll_back_model,
    "export": serving.export,
    "data": logs.list_or_download_datasets,
    "settings": settings.list_settings,
    "demo": experiments.run_demo_command,
}


def create_app() -> typer.Typer:
    """Returns the Typer application with all of `COMMANDS`."""
    application = typer.Typer(
        help="Recommenders that maximise a user's reward over the current visit and later visits.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    for name, function in COMMANDS.items():
        application.command(name)(function)
    return application


app = create_app()


def main() -> None:
    """Runs the command in `sys.argv`, and exits with its status."""
    configure_thread_pools()
    enable_compilation_cache()
    gc.set_threshold(100_000, 50, 100)  # importing and tracing allocate many objects, but few cycles
    atexit.register(gc.freeze)  # skips the collector's scan of those objects at interpreter shutdown
    try:
        app()
    except InputError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(INPUT_ERROR_EXIT_STATUS)
    except OSError as error:
        # For example, a full disk. The input is not at fault, and a traceback would not help.
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(OS_ERROR_EXIT_STATUS)
