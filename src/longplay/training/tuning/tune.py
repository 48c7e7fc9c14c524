"""The public entry point `tune`."""

from collections.abc import Mapping
from importlib.util import find_spec
from numbers import Integral
from typing import Any

import numpy as np

from longplay.errors import InputError
from longplay.learning.confidence_intervals import compute_mean_interval
from longplay.runtime.cluster import connect_cluster
from longplay.runtime.progress import enable_progress
from longplay.runtime.resources import limit_blas_threads
from longplay.settings import ReadingSettings, Settings, get_agent_spec
from longplay.training.train import coerce_log
from longplay.training.tuning.ranges import build_search_space, get_setting_value
from longplay.training.tuning.search import run_search
from longplay.training.tuning.trial import TUNING_VALIDATION_FRACTION, TrialResult, TuningSplit


def tune(
    log: Any,
    agent: str = "auto",
    trials: int = 24,
    seed: int = 0,
    *,
    settings: Mapping[str, Any] | None = None,
    ranges: Mapping[str, Any] | None = None,
    ray: str | None = None,
    progress: bool = False,
) -> dict[str, Any]:
    """Searches an agent's settings, training on the earlier part of a log and evaluating on the later part.

    Args:
        log: A `Log`, or a path or frame that `read_log` can read without options.
        agent: The name of the agent to tune.
        trials: The number of trials. Trial 0 has the defaults.
        seed: The seed of the search and of each trial.
        settings: Values that stay fixed, as do those given to `read_log`.
        ranges: The keys to search, each with a list of values or "LOW..HIGH". The default is the agent's own ranges.
        ray: The address of a Ray cluster, where each trial is a task.
        progress: Whether to print progress messages.

    Returns:
        A dict whose "settings" are the best values, ready for `train`, and whose "trials" lists every trial.
    """
    spec = get_agent_spec(agent)
    _validate_integer("number of trials", trials, minimum=1)
    _validate_integer("seed", seed, minimum=0)
    if find_spec("optuna") is None:
        raise InputError("Tuning needs Optuna, which is not installed. Install longplay[tune].")
    log = coerce_log(log, settings)
    # Held-out events cannot evaluate planning, so a planner's trials stop at its head.
    evaluated_agent = spec.tuning_proxy or agent
    space = build_search_space(evaluated_agent, log.settings, ranges)
    split = TuningSplit.from_log(log, evaluated_agent)
    with connect_cluster(ray), enable_progress(progress), limit_blas_threads():
        finished_trials = run_search(split, evaluated_agent, int(seed), space, int(trials))

    losses = [trial.result.compute_loss(split.metric) for trial in finished_trials]
    best_index = int(np.argmin(losses))
    best_trial = finished_trials[best_index]
    default_result = finished_trials[0].result
    if best_trial.result.error_message:
        training_fraction = 1 - TUNING_VALIDATION_FRACTION
        raise InputError(
            f"Every trial failed on the log's earlier {training_fraction:.0%}. {default_result.error_message}"
        )
    return {
        "agent": agent,
        "judged": evaluated_agent,
        "seed": int(seed),
        "measure": split.metric,
        "events": len(split.evaluated_rows),
        "best": best_index,
        "settings": _get_fixed_values(log.settings) | best_trial.overrides,
        "change": _compute_metric_change(best_trial.result, default_result),
        "trials": [
            {"settings": overrides, "value": result.mean_value, "failure": result.error_message}
            for overrides, result in finished_trials
        ],
    }


def _validate_integer(name: str, value: Any, minimum: int) -> None:
    if not isinstance(value, Integral) or value < minimum:
        raise InputError(f"The {name} cannot be {value!r}. Give an integer of at least {minimum}.")


def _get_fixed_values(settings: Settings) -> dict[str, Any]:
    """Returns the values that the user set, without the reading keys, which belong to `read_log`."""
    fixed_keys = settings.model_fields_set - set(ReadingSettings.model_fields)
    return {key: get_setting_value(settings, key) for key in Settings.model_fields if key in fixed_keys}


def _compute_metric_change(best_result: TrialResult, default_result: TrialResult) -> dict[str, Any] | None:
    """Returns the mean paired difference from the defaults with its confidence interval, unless they failed."""
    if default_result.error_message:
        return None
    differences = best_result.metric_values - default_result.metric_values
    return compute_mean_interval(differences, default_result.users).as_dict()
