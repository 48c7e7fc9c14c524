"""Binds registered scorers to their configs, and runs their fits as checkpointed tasks on a cluster."""

import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pkgutil import resolve_name
from typing import NamedTuple

import numpy as np

from longplay.learning.optimizer import is_finite
from longplay.runtime import checkpoints
from longplay.runtime.cluster import map_tasks
from longplay.scorers.base import FitContext, FitFunction, FitResult, Scorer, TrainingData
from longplay.settings import ALGORITHMS, Settings
from longplay.settings.registry import get_scorer_traits
from longplay.settings.spec import ScorerTraits

MIN_SEQUENCE_EVENTS = 5_000  # on fewer events a sequence model adds no accuracy, and compilation dominates its cost
MIN_TURNOVER_EVENTS = 20_000  # on fewer events, every candidate is cheap
MAX_DEEPFM_ITEMS = 1_000  # DeepFM runs its networks for every item, so more items would slow each request


class ScorerFitter(NamedTuple):
    """A fit function whose config is bound, and how model selection treats its scorer."""

    fit: FitFunction
    traits: ScorerTraits = ScorerTraits()

    def estimate_seconds(self, data: TrainingData) -> float:
        """Returns the expected duration of a first fit on `data`."""
        return self.traits.min_seconds + self.estimate_refit_seconds(data)

    def estimate_refit_seconds(self, data: TrainingData) -> float:
        """Returns the expected duration of a refit on `data`, which excludes the fixed cost of a first fit."""
        return self.traits.seconds_per_million_events * data.events.row_count / 1e6


class _FitTask(NamedTuple):
    name: str
    fit: FitFunction
    fit_context: FitContext


def build_scorer_fitters(names: Iterable[str], settings: Settings) -> dict[str, ScorerFitter]:
    """Returns a fitter for each registered scorer in `names`, with its config built from `settings`."""
    traits_by_name = get_scorer_traits()
    fitters = {}
    for name in names:
        spec = ALGORITHMS[name]
        fit = partial(spec.import_fit_function(), config=settings.build_config(spec.config_class))
        fitters[name] = ScorerFitter(fit, traits_by_name[name])
    return fitters


# The registry names these predicates as the `candidate_condition` of scorers.


def has_explicit_feedback(data: TrainingData) -> bool:
    """Returns whether `data` has skips or graded rewards, as opposed to only positives."""
    return data.feedback_type != "choice"


def is_collaborative_candidate(data: TrainingData) -> bool:
    """Returns whether a model of item ids is worth fitting to `data`.

    With explicit feedback it is not, if most of the latest tenth of the events have items that no earlier event has.
    """
    events = data.events
    if not has_explicit_feedback(data) or not data.has_timestamps or events.row_count < MIN_TURNOVER_EVENTS:
        return True
    is_latest = events.time > np.quantile(events.time, 0.9)
    is_known_item = np.bincount(events.item[~is_latest], minlength=data.catalogue.n_items) > 0
    return bool(2 * is_known_item[events.item[is_latest]].sum() >= is_latest.sum())


def is_sequence_candidate(data: TrainingData) -> bool:
    """Returns whether `data` has enough events for a sequence model, and `is_collaborative_candidate` holds."""
    return data.events.row_count >= MIN_SEQUENCE_EVENTS and is_collaborative_candidate(data)


def is_deepfm_candidate(data: TrainingData) -> bool:
    """Returns whether `data` has explicit feedback and at most `MAX_DEEPFM_ITEMS` item rows."""
    return has_explicit_feedback(data) and data.catalogue.n_items <= MAX_DEEPFM_ITEMS


def get_candidate_scorer_names(data: TrainingData) -> list[str]:
    """Returns the scorers that model selection tries on `data`, in order of priority under a short time budget."""
    names = []
    for name, traits in get_scorer_traits().items():
        if not traits.is_candidate:
            continue
        if traits.candidate_condition is None or resolve_name(traits.candidate_condition)(data):
            names.append(name)
    return names


def create_named_rng(seed: int, stream_name: str) -> np.random.Generator:
    """Returns a generator that depends only on `seed` and `stream_name`, and not on other fits or on the worker."""
    return np.random.default_rng([seed, zlib.crc32(stream_name.encode())])


def _run_fit_task(
    data: TrainingData, compute_validation_score: Callable[[Scorer], float] | None, task: _FitTask
) -> tuple[str, FitResult]:
    fit_context = task.fit_context._replace(compute_validation_score=compute_validation_score)
    return task.name, task.fit(data, fit_context)


def fit_scorers(
    checkpoint_prefix: str,
    fitters: Mapping[str, ScorerFitter],
    create_fit_context: Callable[[str], FitContext | None],
    data: TrainingData,
    compute_validation_score: Callable[[Scorer], float] | None = None,
) -> dict[str, FitResult]:
    """Runs the fits that have no checkpoint, and saves a checkpoint after each.

    Args:
        checkpoint_prefix: Precedes a scorer's name in the name of its checkpoint.
        fitters: The scorers to fit, by name, in order.
        create_fit_context: Receives a scorer's name just before its fit is submitted, and returns None to skip it.
        data: The training data of every fit.
        compute_validation_score: Replaces the field of that name in every fit context.

    Returns:
        The results by name, in the order of `fitters`, without the scorers that were skipped or diverged.
    """
    results: dict[str, FitResult] = {}
    for name in fitters:
        checkpoint = checkpoints.load_checkpoint(f"{checkpoint_prefix} {name}")
        if checkpoint:
            results[name] = FitResult(*checkpoint)

    def iterate_tasks() -> Iterator[_FitTask]:
        # This is lazy because a context depends on the time budget that the earlier fits have left.
        for name, fitter in fitters.items():
            if name in results:
                continue
            fit_context = create_fit_context(name)
            if fit_context is not None:
                yield _FitTask(name, fitter.fit, fit_context)

    if len(fitters) > 1:
        new_results = map_tasks(_run_fit_task, iterate_tasks(), data, compute_validation_score)
    else:
        # A single fit runs in this process, so that it can distribute the members of its ensemble over the cluster.
        new_results = map(partial(_run_fit_task, data, compute_validation_score), iterate_tasks())
    for name, result in new_results:
        checkpoints.save_checkpoint(f"{checkpoint_prefix} {name}", tuple(result))
        results[name] = result
    return {name: results[name] for name in fitters if name in results and is_finite(results[name].scorer)}
