"""The public entry points `train` and `train_from`."""

import dataclasses
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from numbers import Integral, Real
from os import PathLike
from pathlib import Path
from typing import Any

from longplay.errors import InputError
from longplay.logs.incremental.catalogue_growth import merge_new_data
from longplay.logs.log import Log
from longplay.logs.reader import read_log
from longplay.model.model import Model, load
from longplay.runtime.budget import TimeBudget
from longplay.runtime.checkpoints import use_checkpoint_store
from longplay.runtime.cluster import connect_cluster
from longplay.runtime.progress import enable_progress, log_progress
from longplay.runtime.resources import limit_blas_threads
from longplay.settings import ReadingSettings, validate_agent_name
from longplay.training.checkpoints import CheckpointDirectory
from longplay.training.incremental import get_full_retrain_reason, train_incrementally
from longplay.training.memory_estimate import check_memory
from longplay.training.trainer import Trainer

PathArgument = str | PathLike[str]


def train(
    log: Any,
    agent: str = "auto",
    seed: int = 0,
    budget: float | TimeBudget | None = None,
    *,
    settings: Mapping[str, Any] | None = None,
    checkpoints: PathArgument | None = None,
    ray: str | None = None,
    progress: bool = False,
) -> Model:
    """Trains an agent on a log, and returns the model with its report.

    Args:
        log: A `Log`, or a path or frame that `read_log` can read without options.
        agent: The name of an agent that `longplay settings` lists.
        seed: Determines the model if there is no `budget`, since the number of training steps depends only on the log.
        budget: A time limit in seconds. The model then depends on the machine's speed.
        settings: Values for the keys of `longplay settings`.
        checkpoints: A directory for finished stages. The same call resumes from them.
        ray: The address of a Ray cluster that shares the work.
        progress: Whether to print progress messages.
    """
    validate_agent_name(agent)
    _validate_seed(seed)
    time_budget = _parse_budget(budget)
    log = coerce_log(log, settings)
    check_memory(log, agent)
    checkpoint_store = _open_checkpoint_store(checkpoints, log, agent, int(seed), time_budget)
    with _use_training_runtime(checkpoint_store, ray, progress):
        return Trainer(log, int(seed)).train_and_evaluate(agent, time_budget)


def train_from(
    model: Model | PathArgument,
    events: Any,
    seed: int = 0,
    budget: float | TimeBudget | None = None,
    *,
    items: Any = None,
    users: Any = None,
    query: str | None = None,
    checkpoints: PathArgument | None = None,
    ray: str | None = None,
    progress: bool = False,
) -> Model:
    """Returns a new model that is also trained on later events.

    A model that cannot be updated incrementally is retrained on all events, and its report gives the reason.

    Args:
        model: A `Model`, or the directory of a saved one.
        events: A path or frame of new events, which are read as the model's own log was.
        seed: The seed of the update.
        budget: A time limit in seconds.
        items: A table of the items that are new or have changed.
        users: A table of the users that are new or have changed.
        query: An SQL query that selects the new events. `events` is then a database.
        checkpoints: A directory for finished stages. The same call resumes from them.
        ray: The address of a Ray cluster that shares the work.
        progress: Whether to print progress messages.
    """
    _validate_seed(seed)
    time_budget = _parse_budget(budget)
    if not isinstance(model, Model):
        model = load(model)
    merged = merge_new_data(model.log, events, items, users, query)
    agent_name = model.report["agent"]
    check_memory(merged.log, agent_name)
    checkpoint_store = _open_checkpoint_store(checkpoints, merged.log, model.agent, int(seed), time_budget)
    with _use_training_runtime(checkpoint_store, ray, progress):
        retrain_reason = get_full_retrain_reason(model, merged)
        if not retrain_reason:
            return train_incrementally(model, merged, int(seed), time_budget)
        note = f"{retrain_reason}, so it is trained again on all the events."
        log_progress(note)
        retrained_model = Trainer(merged.log, int(seed)).train_and_evaluate(agent_name, time_budget)
        retrained_model.report["log"]["notes"].append(note)
        return retrained_model


def coerce_log(log: Any, overrides: Mapping[str, Any] | None) -> Log:
    """Returns `log` as a `Log` with the settings `overrides`, reading it first if it is a path or a frame.

    Raises:
        InputError: If `log` is already read and `overrides` changes a key of `ReadingSettings`.
    """
    if not isinstance(log, Log):
        return read_log(log, settings=overrides)
    settings = log.settings.apply_overrides(overrides)
    for key in ReadingSettings.model_fields:
        value = getattr(settings, key)
        if value != getattr(log.settings, key):
            raise InputError(f"Setting {key}={value} decides how the log is read. Pass it to read_log(settings=...).")
    return dataclasses.replace(log, settings=settings)


def _validate_seed(seed: Any) -> None:
    if not isinstance(seed, Integral) or seed < 0:
        raise InputError(f"The seed cannot be {seed!r}. Give a non-negative integer.")


def _parse_budget(budget: Any) -> TimeBudget:
    if budget is None:
        return TimeBudget()
    seconds = budget.total_seconds if isinstance(budget, TimeBudget) else budget
    if not (isinstance(seconds, Real) and float(seconds) > 0):
        raise InputError(f"The budget cannot be {seconds!r}. Give a number of seconds above 0.")
    if isinstance(budget, TimeBudget):
        return budget
    return TimeBudget.from_seconds(float(seconds))


def _open_checkpoint_store(
    directory: PathArgument | None, log: Log, agent: Any, seed: int, budget: TimeBudget
) -> CheckpointDirectory | None:
    """`agent` is the name of a new agent, or the trained agent that is being updated."""
    if directory is None:
        return None
    # An unset key takes each agent's own default, so the values alone do not identify the settings.
    explicit_keys = sorted(log.settings.model_fields_set)
    return CheckpointDirectory(Path(directory), log, explicit_keys, agent, seed, budget.total_seconds)


@contextmanager
def _use_training_runtime(
    checkpoint_store: CheckpointDirectory | None, ray_address: str | None, show_progress: bool
) -> Iterator[None]:
    with (
        enable_progress(show_progress),
        limit_blas_threads(),
        connect_cluster(ray_address),
        use_checkpoint_store(checkpoint_store),
    ):
        yield
