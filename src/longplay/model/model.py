"""The trained recommender: a facade that translates external ids and tables for its `Predictor`."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import cached_property
from numbers import Integral
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from jaxtyping import Float

from longplay.agents.ann.index import ANNIndex
from longplay.agents.ann.search import EligibilityFunction, RequestBatch
from longplay.agents.base import Agent, Slate
from longplay.errors import InputError
from longplay.evaluation.evaluate import Baseline, evaluate_predictor
from longplay.inference.explanations import explain_scores
from longplay.inference.filters import build_item_mask, check_availability
from longplay.inference.memory_explanations import explain_memory_reads, get_memory_scorer
from longplay.inference.predictions import predict_rewards
from longplay.inference.predictor import Predictor, get_scorable_mask
from longplay.learning.optimizer import is_finite
from longplay.logs.ids import convert_ids_to_text
from longplay.logs.incremental.reader import (
    encode_request_context,
    parse_timestamp,
)
from longplay.logs.io.rankings import read_rankings
from longplay.logs.log import Log
from longplay.model.request_inputs import encode_users, read_prediction_inputs, read_recent_events
from longplay.model.storage import model_file
from longplay.report.page import Report, render_report_fragment
from longplay.report.types import TrainingReport
from longplay.state.eligibility import EligibilityRules
from longplay.state.types import Catalogue, State

FALLBACK_SOURCE = "fallback"
RECOMMENDATION_COLUMNS = ["user", "item", "rank", "score", "source"]
MAX_EVALUATION_K = 4096


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """A trained recommender, which `train` and `load` return. No method modifies it.

    Attributes:
        log: The training events, and the options that later events are read with.
        report: The content of report.json, as a dict.
        users: The ids of the users that have training events.
    """

    log: Log
    catalogue: Catalogue
    states: State  # of all users or, in a very large log, of the most active: see `Predictor.get_states`
    rules: EligibilityRules
    agent: Agent
    report: TrainingReport  # converted to a `Report`, so that notebooks render it
    index: ANNIndex | None = None  # only for a large catalogue
    recipes: Mapping[str, Mapping[str, Any]] | None = None  # each scorer's hyperparameters, for `train_from`

    def __post_init__(self) -> None:
        object.__setattr__(self, "report", Report(self.report))

    def __reduce__(self) -> tuple:
        """Pickles the fields for a cluster's workers, without the predictor and its compiled functions."""
        return Model, tuple(getattr(self, field.name) for field in fields(self))

    def _repr_html_(self) -> str:
        return render_report_fragment(self.report)

    def __repr__(self) -> str:
        return f"Model({self.report['chosen']}, {self.log})"

    @cached_property
    def predictor(self) -> Predictor:
        """The inference engine, which works on user and item indices."""
        agent_name = self.report.get("chosen", "")
        return Predictor(self.log, self.catalogue, self.states, self.rules, self.agent, agent_name, self.index)

    @property
    def users(self) -> pl.Series:
        """The ids of the users that have training events."""
        events = self.log.events
        return self.log.users.decode(events.user[events.get_last_event_mask()])

    def recommend(
        self,
        users: Any,
        k: int = 10,
        recent: Any = None,
        at: Any = None,
        context: Any = None,
        candidates: Any = None,
        exclude: Any = None,
        tags: Any = None,
        exclude_tags: Any = None,
        *,
        explain: bool = False,
    ) -> pl.DataFrame:
        """Recommends up to `k` items to each of `users`.

        Args:
            users: One user id or a sequence of them. They need not occur in the training log.
            k: The maximum number of items per user.
            recent: Events since training, as a file or frame with the training log's columns. They advance the
                states of their users and of their items.
            at: The time of the request: a datetime, a date, text, or a number in the unit of the log's timestamps.
                By default, items must be available at the current time, and user states are as of the latest
                known event.
            context: A mapping from the log's context columns to their values. An omitted column takes its most
                common value in the log.
            candidates: Item ids. Only these items are recommended.
            exclude: Item ids that are never recommended, even if `candidates` or `tags` includes them.
            tags: Tag names. Only items with at least one of them are recommended.
            exclude_tags: Tag names. Items with any of them are never recommended.
            explain: Whether to add the score's components (the columns `now`, `staying` and `returning`) and the
                most influential past items (`because` and `influence`).

        Returns:
            A Polars frame with the columns `user`, `item`, `rank`, `score` and `source`.

        Raises:
            InputError: An argument is invalid, or no item is available at the time of the request.
        """
        user_ids = convert_ids_to_text(users)
        if len(user_ids) > 1:
            user_ids = user_ids.unique(maintain_order=True)
        if not isinstance(k, Integral) or k < 1:
            raise InputError(f"k must be a positive integer, got {k!r}.")
        if user_ids.has_nulls():
            raise InputError("users contains a missing value (None or NaN). Pass an id for each user.")

        log = self.log
        availability_time = time.time() if at is None else parse_timestamp(log, at)
        request_time = None
        if at is not None and log.has_timestamps:
            request_time = availability_time
        new_events = read_recent_events(log, recent, request_time)
        user_indices = encode_users(log, user_ids, new_events.unknown_user_ids)
        recent_events = new_events.events
        predictor = self.predictor.advance_item_states(recent_events, np.inf if request_time is None else request_time)
        if request_time is None:
            request_time = max(log.end_time, recent_events.time.max(initial=log.end_time))
        times = np.full(len(user_ids), request_time)
        contexts = np.tile(encode_request_context(log, context), (len(user_ids), 1))
        item_mask = build_item_mask(log, candidates, exclude, tags, exclude_tags)

        user_batch = predictor.load_user_batch(user_indices, recent_events)
        requests, get_eligibility = predictor.build_requests(user_batch, times, contexts, item_mask, availability_time)
        slates, is_personalised = predictor.recommend_indices(self.agent, requests, get_eligibility, int(k))

        rows, slots = np.nonzero(slates.items)
        if not len(rows):
            check_availability(log, availability_time)
        sources = pl.Series([FALLBACK_SOURCE, self.report["chosen"]])
        recommendations = pl.DataFrame(
            {
                "user": user_ids[rows],
                "item": log.items.decode(slates.items[rows, slots]),
                "rank": slots + 1,
                "score": slates.scores[rows, slots].astype(float) * float(self.catalogue.reward_scale),
                "source": sources[is_personalised[rows].astype(int)],
            }
        )
        if explain:
            return recommendations.hstack(self._explain_slates(predictor, requests, get_eligibility, slates))
        return recommendations

    def _explain_slates(
        self, predictor: Predictor, requests: RequestBatch, get_eligibility: EligibilityFunction, slates: Slate
    ) -> pl.DataFrame:
        """Returns the explanation columns, with a row for each item in `slates`."""
        search = predictor.get_search(self.agent)
        is_scorable = get_scorable_mask(self.agent, requests.states)
        explanations = explain_scores(search, requests, get_eligibility, slates, is_scorable, self.log.items)
        memory_scorer = get_memory_scorer(self.agent)
        if memory_scorer is None:
            return explanations
        memory_reads = explain_memory_reads(memory_scorer, requests.states, self.log.items)
        rows, _ = np.nonzero(slates.items)
        return memory_reads[rows].hstack(explanations)

    def recommend_at_log_end(self, users: Any, k: int = 10) -> Slate:
        """Returns slates of `k` item indices for the ids `users`, as of the log's end, for checks of the model."""
        user_indices = self.log.users.encode(users)
        user_batch = self.predictor.load_user_batch(user_indices, self.log.events.take(slice(0)))
        times = np.full(len(user_indices), self.log.end_time)
        contexts = np.tile(self.log.default_context, (len(user_indices), 1))
        requests, get_eligibility = self.predictor.build_requests(user_batch, times, contexts)
        slates, _ = self.predictor.recommend_indices(self.agent, requests, get_eligibility, k)
        return slates

    def predict(self, rows: Any, recent: Any = None) -> Float[np.ndarray, " rows"]:
        """Predicts the reward of each row, from the events of all users strictly before that row's time.

        A row without a time is predicted from all events. If the log has pages, the rows of one user, time and request
        are one page, and a prediction can depend on the page's other items.

        Args:
            rows: A file or frame with the training log's user and item columns, and optionally its time and context
                columns. Outcome columns are ignored.
            recent: Events since training, as a file or frame with the training log's columns. They may include the
                outcomes of `rows`, which no prediction can then depend on if the log has times.

        Returns:
            A NumPy array of expected rewards, in the order of `rows`.
        """
        prediction_rows, recent_events = read_prediction_inputs(self.log, rows, recent)
        return predict_rewards(self.predictor, prediction_rows, recent_events)

    def evaluate(self, log: Any, k: int = 10, *, against: Any = None, query: str | None = None) -> Report:
        """Evaluates the model on the events of `log` that it was not trained on.

        Args:
            log: The events, as a `Log` or as any source that `read_log` accepts.
            k: The list length of the ranking metrics, from 1 to 4,096.
            against: Additional baselines: another model or its directory, a file or frame of another system's
                lists, or a list of those, or a dict of those by name.
            query: The SQL query that selects the events, if `log` is a database.

        Returns:
            The evaluation report, as a dict that notebooks render.

        Raises:
            InputError: An argument is invalid, or `log` has no event that is new to every model.
        """
        if not isinstance(k, Integral) or not 1 <= k <= MAX_EVALUATION_K:
            raise InputError(f"k must be an integer from 1 to {MAX_EVALUATION_K:,}, got {k!r}.")
        baselines = _load_baselines(against, self.log)
        return Report(evaluate_predictor(self.predictor, log, int(k), baselines, query, self.report["verdict"]))

    def save(self, folder: str | PathLike[str]) -> None:
        """Writes the model, report.json and report.html. An interrupted save leaves the previous model intact.

        Args:
            folder: The model directory, which is created if necessary.

        Raises:
            InputError: The directory is not writable, or saving would replace a file that Longplay did not write.
        """
        model_file.write_model_directory(Path(folder), self.get_stored_fields(), self.report)

    def get_stored_fields(self) -> dict[str, Any]:
        """Returns the fields to store, by name. Raises `RuntimeError` if a parameter of the agent is not finite."""
        if not is_finite(self.agent):
            raise RuntimeError("Training diverged: the agent has a NaN or infinite parameter, and was not saved.")
        return {field.name: getattr(self, field.name) for field in fields(self)}


def load(folder: str | PathLike[str]) -> Model:
    """Reads a model that `Model.save` or `longplay train` wrote.

    Args:
        folder: The model directory.

    Raises:
        InputError: The directory has no model, or the model is damaged or has a newer format version.
    """
    return Model(**model_file.read_model_directory(Path(folder)))


def _load_baseline(source: Any, log: Log) -> Baseline:
    """Loads a model, a model directory or a table of lists, whose columns may be named like those of `log`."""
    if isinstance(source, Model):
        return Baseline("other model", source.predictor)
    if not isinstance(source, str | PathLike):
        return Baseline("other system", read_rankings(source, log.parser_state.roles))
    path = Path(source)
    name = path.resolve().name
    if (path / model_file.MODEL_FILE).exists():
        return Baseline(name, load(path).predictor)
    return Baseline(name, read_rankings(source, log.parser_state.roles))


def _load_baselines(against: Any, log: Log) -> list[Baseline]:
    """Loads the argument `against` of `Model.evaluate`."""
    if against is None:
        return []
    if isinstance(against, list | tuple):
        return [_load_baseline(source, log) for source in against]
    if not isinstance(against, Mapping):
        return [_load_baseline(against, log)]
    baselines = []
    for name, source in against.items():
        baseline = _load_baseline(source, log)
        baselines.append(baseline._replace(name=str(name or baseline.name)))
    return baselines
