"""Evaluates a predictor and its baselines on the events that none of them was trained on."""

from collections.abc import Mapping, Sequence
from importlib.metadata import version
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from jaxtyping import Int

from longplay.errors import InputError
from longplay.evaluation.evaluator import (
    ITEM_MEAN_BASELINE,
    MOST_LIKED_POLICY,
    EvaluatedPolicy,
    Evaluator,
    add_comparisons,
    build_model_policies,
    get_event_user_ids,
)
from longplay.evaluation.metrics.comparisons import MYOPIC_POLICY, build_off_policy_verdict
from longplay.evaluation.off_policy.policies import LOGGING_POLICY
from longplay.inference.predictor import Predictor
from longplay.logs.ids import CategoricalColumn, encode_with_unknown_ids
from longplay.logs.incremental.reader import NewEvents, load_new_table, read_new_events
from longplay.logs.io.rankings import ExternalRankings
from longplay.logs.log import Log
from longplay.report.types import EvaluationReport, VerdictSummary

RESERVED_SYSTEM_NAMES = (MYOPIC_POLICY, MOST_LIKED_POLICY, LOGGING_POLICY, ITEM_MEAN_BASELINE)
EVENT_KEY_COLUMNS = ["user", "item", "time", "occurrence"]


class Baseline(NamedTuple):
    """Another model, or another system's lists, to compare with."""

    name: str
    system: Predictor | ExternalRankings


def _assign_unique_names(
    baselines: Sequence[Baseline], agent_name: str
) -> tuple[dict[str, Predictor], dict[str, ExternalRankings]]:
    """Returns the predictors and the external lists among `baselines`, under names that no other system has."""
    used_names = {agent_name, *RESERVED_SYSTEM_NAMES}
    predictors = {}
    external_rankings = {}
    for name, system in baselines:
        while name in used_names:
            name += " (other)"
        used_names.add(name)
        if isinstance(system, Predictor):
            predictors[name] = system
        else:
            external_rankings[name] = system
    return predictors, external_rankings


def _build_event_keys(log: Log, new_events: NewEvents, *, has_timestamps: bool) -> pl.DataFrame:
    """Returns the `EVENT_KEY_COLUMNS`, which identify each of `new_events` independently of the indices of `log`."""
    assert new_events.item_column
    events = new_events.events
    keys = pl.DataFrame(
        {
            "user": get_event_user_ids(log, new_events),
            "item": new_events.item_column.decode_rows(np.arange(events.row_count)),
            "time": events.time if has_timestamps else np.zeros_like(events.time),
        }
    )
    # Duplicates are numbered from the last, because a model that was trained on some of them lacks the first ones.
    return keys.with_columns(occurrence=pl.int_range(pl.len()).reverse().over(keys.columns))


def _find_common_rows(logs: Sequence[Log], new_events_by_log: Sequence[NewEvents]) -> list[Int[np.ndarray, " n"]]:
    """Returns, for each of `logs`, the rows of its new events that are new to all, aligned and in the first's order."""
    if len(logs) == 1:
        return [np.arange(new_events_by_log[0].events.row_count)]
    if not all(new_events.events.row_count for new_events in new_events_by_log):
        return [np.zeros(0, int) for _ in logs]
    has_timestamps = all(log.has_timestamps for log in logs)
    row_columns = [f"row {index}" for index in range(len(logs))]
    key_frames = []
    for log, new_events, row_column in zip(logs, new_events_by_log, row_columns, strict=True):
        keys = _build_event_keys(log, new_events, has_timestamps=has_timestamps)
        key_frames.append(keys.with_row_index(row_column))
    common_keys = key_frames[0]
    for keys in key_frames[1:]:
        common_keys = common_keys.join(keys, on=EVENT_KEY_COLUMNS, maintain_order="left")
    return [common_keys[row_column].to_numpy() for row_column in row_columns]


def _select_new_events(new_events: NewEvents, rows: Int[np.ndarray, " n"]) -> NewEvents:
    assert new_events.item_column
    item_column = CategoricalColumn(new_events.item_column.vocabulary, new_events.item_column.indices[rows])
    impressions = None if new_events.impressions is None else new_events.impressions.take(rows)
    return new_events._replace(events=new_events.events.take(rows), item_column=item_column, impressions=impressions)


def _build_policy(
    predictor: Predictor, new_events: NewEvents, evaluated_rows: Int[np.ndarray, " n"]
) -> EvaluatedPolicy:
    assert new_events.item_column
    (items,) = encode_with_unknown_ids(predictor.log.items, new_events.item_column)
    return EvaluatedPolicy.from_predictor(predictor, new_events.events._replace(item=items), evaluated_rows)


def _build_evaluator(
    predictor: Predictor,
    other_predictors: Mapping[str, Predictor],
    external_rankings: Mapping[str, ExternalRankings],
    source: Any,
    k: int,
    query: str | None,
) -> tuple[Evaluator, Mapping[str, int]]:
    """Returns the evaluator of the events in `source` that are new to all predictors, and the dropped row counts."""
    predictors = [predictor, *other_predictors.values()]
    logs = [system.log for system in predictors]
    if not isinstance(source, Log):
        source = load_new_table(source, "events", *logs, query=query)
    new_events_by_log = [read_new_events(log, source, new_only=True) for log in logs]
    rows_by_log = _find_common_rows(logs, new_events_by_log)
    if not len(rows_by_log[0]):
        subject = "One of the models" if other_predictors else "The model"
        raise InputError(f"{subject} was trained on every event in this log. Evaluate it on later events.")

    predictor_policies = []
    for system, new_events, rows in zip(predictors, new_events_by_log, rows_by_log, strict=True):
        predictor_policies.append(_build_policy(system, new_events, rows))
    policies = build_model_policies(predictor_policies[0])
    policies.update(zip(other_predictors, predictor_policies[1:], strict=True))
    evaluated_events = new_events_by_log[0]
    if other_predictors:
        evaluated_events = _select_new_events(evaluated_events, rows_by_log[0])
    return Evaluator(policies, evaluated_events, external_rankings, k), evaluated_events.dropped_counts


def evaluate_predictor(
    predictor: Predictor,
    source: Any,
    k: int,
    baselines: Sequence[Baseline],
    query: str | None,
    training_verdict: VerdictSummary,
) -> EvaluationReport:
    """Returns the evaluation report of `predictor`.

    Args:
        predictor: The model to evaluate. Its myopic and most-liked agents are always among the baselines.
        source: A `Log`, or a source of events. Events that any model was trained on are not evaluated.
        k: The list length of the ranking metrics.
        baselines: Other systems to compare with.
        query: The SQL query, if `source` is a database.
        training_verdict: The verdict of the training run, which the report quotes.
    """
    other_predictors, external_rankings = _assign_unique_names(baselines, predictor.agent_name)
    evaluator, dropped_counts = _build_evaluator(predictor, other_predictors, external_rankings, source, k, query)
    for name, missing_count in evaluator.missing_list_counts.items():
        if missing_count == evaluator.user_count:
            raise InputError(
                f"The baseline {name!r} has a list for none of the {missing_count:,} evaluated users. "
                "Check that it and the log use the same user ids."
            )

    result = evaluator.evaluate_ranking()
    result["dropped"] = dict(dropped_counts)
    result["off_policy"] = evaluator.evaluate_off_policy()
    result["out_of_order"] = evaluator.count_out_of_order_events()
    if predictor.agent.head.feedback_type != "choice":
        result["prediction"] = evaluator.evaluate_predictions()
    verdict = build_off_policy_verdict(result)
    verdict["in_training"] = {"long_term": training_verdict["long_term"], "reason": training_verdict["reason"]}
    return {
        "longplay": version("longplay"),
        "chosen": predictor.agent_name,
        "verdict": verdict,
        **add_comparisons(result),
    }
