"""Converts a log to the arrays that agents and scorers learn from."""

import jax
import numpy as np

from longplay.agents.base import Agent
from longplay.arrays import SECONDS_PER_DAY, Events, FeedbackType, ItemText, mark_group_starts
from longplay.errors import InputError
from longplay.logs.capabilities import MIN_TRAINING_EVENTS, infer_log_feedback_type
from longplay.logs.log import Log
from longplay.scorers.base import TrainingData
from longplay.state.eligibility import EligibilityRules, has_rewarding_reimpressions, has_rewarding_repeats
from longplay.state.item_timeline import ItemTimeline
from longplay.state.transition import (
    MAX_CATALOGUE_TAGS_PER_ITEM,
    MAX_TOPICS,
    compute_topic_shares,
    select_similarity_fields,
)
from longplay.state.types import Catalogue

DEFAULT_REST_DAYS = 30
HISTORY_WINDOW_SIZES = (32, 64, 128, 200)
MAX_EXPLICIT_WINDOW_SIZE = 128  # the ranking stage compares each candidate with every event of the window
HISTORY_LENGTH_QUANTILE = 0.9  # of the users' event counts, which the window should cover


def prepare_training_data(log: Log) -> TrainingData:
    """Infers the feedback type, catalogue and eligibility rules of `log`, and returns its training data.

    Raises:
        InputError: If `log` has too few events or positives.
    """
    events = log.events
    if events.row_count < MIN_TRAINING_EVENTS:
        raise InputError(
            f"The log has {events.row_count} events, too few to train on. Give it at least {MIN_TRAINING_EVENTS}."
        )
    if not (events.reward > 0).any():
        raise InputError(
            "No event in the log has a positive reward, so there is nothing to learn. "
            "Check the reward column with `longplay inspect`, and name another with --column reward=NAME."
        )
    feedback_type, like_threshold, reward_scale = infer_log_feedback_type(log)
    is_liked = events.reward > like_threshold
    if feedback_type == "choice" and is_liked.sum() < MIN_TRAINING_EVENTS:
        raise InputError(
            f"The log has {is_liked.sum()} positives, too few to train on. Give it at least {MIN_TRAINING_EVENTS} or, "
            "if its ratings are on another scale, use --set liked_from=N."
        )
    rules = _build_eligibility_rules(log, is_liked, like_threshold)
    catalogue = _build_catalogue(log, feedback_type, like_threshold, reward_scale)
    return build_training_data(log, catalogue, feedback_type, rules)


def build_training_data(
    log: Log, catalogue: Catalogue, feedback_type: FeedbackType, rules: EligibilityRules
) -> TrainingData:
    """Returns the training data of `log` under a known `catalogue`, `feedback_type` and eligibility `rules`.

    With implicit feedback, it keeps only the liked events.
    """
    if log.has_timestamps:
        availability_periods = log.availability_windows
    else:
        availability_periods = np.tile([-np.inf, np.inf], (log.items.size, 1))
    rules = rules._replace(availability_periods=availability_periods)

    events = log.events
    is_liked = events.reward > rules.like_threshold
    if feedback_type == "choice" and not is_liked.all():
        events = _select_liked_events(events, is_liked)
    item_timeline = None
    if log.has_timestamps:
        item_timeline = ItemTimeline.from_events(catalogue, events, feedback_type)
        catalogue = catalogue.replace_item_states(item_timeline.compute_catalogue_states(catalogue.n_items))
    item_text = _pad_item_text(log)
    return TrainingData(
        catalogue, events, feedback_type, rules, log.settings, log.has_timestamps, item_text, item_timeline
    )


def get_model_catalogue(data: TrainingData, agent: Agent) -> Catalogue:
    """Returns the catalogue of `data` as a model of `agent` stores it: without item states that it does not read."""
    if agent.head.reads_item_states:
        return data.catalogue
    return data.catalogue.replace_item_states(None)


def _build_eligibility_rules(log: Log, is_liked: np.ndarray, like_threshold: float) -> EligibilityRules:
    if log.settings.repeats == "auto":
        allows_repeats = has_rewarding_repeats(log.events, is_liked)
    else:
        allows_repeats = log.settings.repeats == "allow"
    rest_days = log.settings.rest_days
    if rest_days == "auto":
        rest_days = 0 if has_rewarding_reimpressions(log.events, is_liked) else DEFAULT_REST_DAYS
    cooldown_seconds = rest_days * SECONDS_PER_DAY
    if log.parser_state.reward_rule.is_implicit and not is_liked.all() and not allows_repeats:
        # An item that a user chose and then disliked is no more likely to be liked after a cooldown.
        cooldown_seconds = np.inf
    return EligibilityRules(allows_repeats, cooldown_seconds, like_threshold, log.availability_windows)


def _build_catalogue(log: Log, feedback_type: FeedbackType, like_threshold: float, reward_scale: float) -> Catalogue:
    tags = log.item_tags[:, :MAX_CATALOGUE_TAGS_PER_ITEM]
    topic_count = min(log.tags.size - 1, MAX_TOPICS)
    similarity_columns = select_similarity_fields(log.item_fields)
    similarity_fields = [log.item_fields[column] for column in similarity_columns]
    # Two values of an ordered field count as similar within a tenth of its range.
    tolerances = [field.cardinality // 10 if field.is_ordered else 0 for field in similarity_fields]
    catalogue = Catalogue(
        tags=tags,
        topics=compute_topic_shares(tags, topic_count),
        item_codes=log.item_codes,
        user_codes=log.user_codes,
        user_histories=log.user_histories,
        similarity_codes=log.item_codes[:, similarity_columns],
        similarity_tolerance=np.array(tolerances, np.int32),
        like_threshold=np.float32(like_threshold),
        reward_scale=np.float32(reward_scale),
        n_tags=log.tags.size,
        item_fields=log.item_fields,
        user_fields=log.user_fields,
        context_fields=log.context_fields,
        window_size=_select_window_size(log.events, feedback_type),
    )
    return jax.device_put(catalogue)


def _select_window_size(events: Events, feedback_type: FeedbackType) -> int:
    _, event_counts = np.unique(events.user, return_counts=True)
    max_size = HISTORY_WINDOW_SIZES[-1] if feedback_type == "choice" else MAX_EXPLICIT_WINDOW_SIZE
    history_length = min(np.quantile(event_counts, HISTORY_LENGTH_QUANTILE), max_size)
    return next(window_size for window_size in HISTORY_WINDOW_SIZES if window_size >= history_length)


def _pad_item_text(log: Log) -> ItemText | None:
    """Adds rows of zeros for the items that were added after the text was encoded."""
    if log.item_text is None:
        return None
    padded_tables = [np.pad(table, ((0, log.items.size - len(table)), (0, 0))) for table in log.item_text]
    return ItemText(*padded_tables)


def _select_liked_events(events: Events, is_liked: np.ndarray) -> Events:
    """The first liked event of a visit or a page becomes its start."""
    visit_indices = np.cumsum(events.is_visit_start)[is_liked]
    page_indices = np.cumsum(~events.is_same_page)[is_liked]
    liked_events = events.take(is_liked)
    return liked_events._replace(
        is_visit_start=mark_group_starts(visit_indices), is_same_page=~mark_group_starts(page_indices)
    )
