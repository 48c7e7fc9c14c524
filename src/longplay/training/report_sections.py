"""The optional sections of the report: metrics on held-out events, and the analysis of leaving and returning."""

import dataclasses
from functools import partial

import numpy as np

from longplay.agents.base import Agent, Myopic
from longplay.arrays import EventOutcomes
from longplay.evaluation.evaluator import (
    EvaluatedPolicy,
    Evaluator,
    add_comparisons,
    build_model_policies,
    compute_item_mean_rewards,
)
from longplay.evaluation.long_term.leaving import analyse_leaving
from longplay.evaluation.long_term.returning import analyse_returning
from longplay.evaluation.metrics.ranking import compare_predictions
from longplay.logs.incremental.reader import NewEvents
from longplay.logs.log import Log
from longplay.logs.splits import sample_rows_by_user
from longplay.model.model import Model
from longplay.report.types import HeldOutReport, PredictionReport, TrainingReport
from longplay.scorers.base import TrainingData
from longplay.scorers.selection import SelectionResult
from longplay.state.replay import get_states
from longplay.training.data import get_model_catalogue
from longplay.training.indexing import build_index_if_needed
from longplay.user_model.features import MAX_ENGAGEMENT_ROWS

MAX_EVALUATED_USERS = 1024
MAX_REPLAY_EVENTS = 4096
MAX_REPLAY_EVENTS_WITH_PROPENSITIES = 32_768
REPORT_TOP_K = 10
MAX_LABEL_LENGTH = 80  # characters of an item id or a tag


def evaluate_validation_split(model: Model, selection: SelectionResult) -> HeldOutReport | None:
    """Evaluates `model` on the validation events of `selection`, for a sample of their users.

    Returns:
        The report's "held_out" section, or None if no training events remain.
    """
    log = model.log
    events = log.events
    validation_mask = _expand_validation_mask(model, selection)
    if validation_mask.all():
        return None

    rng = np.random.default_rng(model.report["seed"])
    validation_users = np.unique(events.user[validation_mask])
    is_evaluated_user = np.zeros(log.users.size, bool)
    is_evaluated_user[rng.permutation(validation_users)[:MAX_EVALUATED_USERS]] = True
    rows = np.flatnonzero(validation_mask & is_evaluated_user[events.user])
    validation_model = _build_validation_model(
        model, selection, ~validation_mask, np.flatnonzero(is_evaluated_user), events.time[rows].min()
    )

    impressions = None if log.impressions is None else log.impressions.take(rows)
    validation_events = NewEvents(events.take(rows), log.users.names.clear(), None, impressions)
    later_rows = np.flatnonzero(validation_mask)
    policy = EvaluatedPolicy.from_predictor(
        validation_model.predictor, events.take(later_rows), np.searchsorted(later_rows, rows)
    )
    evaluator = Evaluator(build_model_policies(policy), validation_events, {}, REPORT_TOP_K)
    max_replay_events = MAX_REPLAY_EVENTS_WITH_PROPENSITIES if "propensity" in log.columns else MAX_REPLAY_EVENTS
    metrics = evaluator.evaluate_ranking()
    metrics["off_policy"] = evaluator.evaluate_off_policy(max_replay_events)
    if selection.validation.data.feedback_type != "choice":
        metrics["prediction"] = _compare_with_item_means(model, validation_model, selection)
    return add_comparisons(metrics)


def _expand_validation_mask(model: Model, selection: SelectionResult) -> np.ndarray:
    """Returns a mask over the whole log. If the head saw only likes, a dislike follows the like before it."""
    events = model.log.events
    if selection.validation.data.events.row_count >= events.row_count:
        return selection.validation_mask
    is_validation_like = np.zeros(events.row_count, bool)
    is_validation_like[events.reward > model.rules.like_threshold] = selection.validation_mask
    is_first_event = events.get_first_event_mask()
    first_row_of_user = np.flatnonzero(is_first_event)[np.cumsum(is_first_event) - 1]
    count_through_row = np.cumsum(is_validation_like)
    count_before_user = (count_through_row - is_validation_like)[first_row_of_user]
    return count_through_row > count_before_user


def _build_validation_model(
    model: Model, selection: SelectionResult, training_mask: np.ndarray, users: np.ndarray, start_time: float
) -> Model:
    """Returns `model` as of `start_time`: with the head and the states of `users` from the training events alone."""
    agent: Agent
    if model.agent.can_replace_head:
        agent = dataclasses.replace(model.agent, head=selection.validation_head)
    else:  # it has no part beyond its head, or that part was trained on the validation events too
        agent = Myopic(selection.validation_head)
    agent_name = model.report["chosen"] if type(agent) is type(model.agent) else "myopic"

    training_events = model.log.events.take(training_mask)
    training_log = dataclasses.replace(model.log, events=training_events)
    states = get_states(model.catalogue, training_events, np.r_[0, users])
    training_data = selection.validation.data._replace(events=training_events)
    if training_data.item_timeline is not None:
        item_states = training_data.item_timeline.compute_catalogue_states(model.catalogue.n_items, start_time)
        training_data = training_data._replace(catalogue=model.catalogue.replace_item_states(item_states))
    catalogue = get_model_catalogue(training_data, agent)
    validation_model = Model(training_log, catalogue, states, model.rules, agent, {"chosen": agent_name})
    index = build_index_if_needed(agent, training_data, validation_model.predictor.get_states, start_time, seed=0)
    return dataclasses.replace(validation_model, index=index)


def _compare_with_item_means(model: Model, validation_model: Model, selection: SelectionResult) -> PredictionReport:
    log = model.log
    rows = selection.validation.row_indices
    events = log.events.take(rows)
    is_binary = selection.validation.data.feedback_type == "binary"
    reward_scale = 1 if is_binary else float(model.catalogue.reward_scale)
    item_means = compute_item_mean_rewards(validation_model.log.events, log.items.size)
    predictions = {
        validation_model.report["chosen"]: selection.validation_outputs * reward_scale,
        "item's mean": item_means[events.item],
    }
    outcomes = events.reward > 0 if is_binary else events.reward
    page_indices = np.cumsum(~log.events.is_same_page)[rows]
    return compare_predictions(predictions, outcomes, events.user, page_indices, binary=is_binary)


def analyse_engagement(model: Model, data: TrainingData, outcomes: EventOutcomes) -> TrainingReport:
    """Returns the "leaving" and "returning" sections for `model`, from a sample of `data` and its `outcomes`."""
    log = model.log
    rows = sample_rows_by_user(data.events, MAX_ENGAGEMENT_ROWS, model.report["seed"])
    events = data.events.take(rows)
    sampled_outcomes = EventOutcomes(*(column[rows] for column in outcomes))
    is_liked = data.is_liked[rows]
    item_tags = np.asarray(data.catalogue.tags)
    format_items = partial(_format_item_labels, log)
    format_tags = partial(format_tag_labels, log)

    leaving = analyse_leaving(events, sampled_outcomes, is_liked, item_tags, format_items, format_tags)
    returning = None
    if log.has_timestamps:
        returning = analyse_returning(events, sampled_outcomes, is_liked, item_tags, format_tags)
    return {"leaving": leaving, "returning": returning}


def _format_item_labels(log: Log, items: np.ndarray) -> list[str]:
    """Returns "title (id)" for each of `items`, or the id alone where there is no title."""
    item_ids = [item_id[:MAX_LABEL_LENGTH] for item_id in log.items.decode(items)]
    if log.item_titles is None or len(log.item_titles) != log.items.size - 1:
        return item_ids
    titles = log.item_titles.gather(items - 1)
    return [f"{title} ({item_id})" if title else item_id for item_id, title in zip(item_ids, titles, strict=True)]


def format_tag_labels(log: Log, tags: np.ndarray) -> list[str]:
    """Returns the names of the tag indices `tags` of `log`, shortened for a report."""
    return log.tags.decode(tags).str.head(MAX_LABEL_LENGTH).to_list()
