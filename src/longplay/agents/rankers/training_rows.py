"""Converts events to training rows. A row's features depend only on the events before it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from longplay.agents.rankers.inputs import CandidateFeatures, FeatureExtractor, RequestFeatures
from longplay.arrays import SECONDS_PER_DAY, Array, Events, get_positions_in_group, to_epoch_minutes
from longplay.scorers.base import TrainingData
from longplay.settings.algorithms import RankerConfig
from longplay.state.item_states import DRN_WINDOWS
from longplay.state.item_timeline import ItemTimeline
from longplay.state.replay import collect_observations
from longplay.state.types import Catalogue, State

MAX_RANKER_ROWS = 250_000  # only the latest events become rows, but the counters and states include every event
CANDIDATES_PER_ROW = {"binary": 6, "real": 6, "choice": 16}
# A row's other candidates come from the events within this fraction of the log, before or after it.
CANDIDATE_WINDOW_FRACTION = 0.02
MIN_CANDIDATE_WINDOW_EVENTS = 64
COUNTER_CHUNK_ROW_COUNT = 16_384  # bounds the memory of the item states
SYNTHETIC_TIME_SPAN_SECONDS = 7 * SECONDS_PER_DAY


class RankerRows(NamedTuple):
    """One row for each event, in time order. A row's first candidate is the item that was shown."""

    request: RequestFeatures
    candidates: CandidateFeatures
    reward: Float[np.ndarray, " rows"]  # in units of the reward scale
    is_liked: Bool[np.ndarray, " rows"]
    user: Int[np.ndarray, " rows"]
    time: Float[np.ndarray, " rows"]  # seconds since 1970
    is_visit_start: Bool[np.ndarray, " rows"]
    is_same_page: Bool[np.ndarray, " rows"]


def create_feature_extractor(data: TrainingData, config: RankerConfig) -> FeatureExtractor:
    """Returns an extractor of the features that `config` selects and that `data` supports."""
    first_event_times = np.full(data.catalogue.n_items, np.inf)
    np.minimum.at(first_event_times, data.events.item, data.events.time)
    availability_starts = data.eligibility_rules.availability_periods[:, 0]
    release_times = np.where(np.isfinite(availability_starts), availability_starts, first_event_times)
    has_explicit_feedback = data.feedback_type != "choice"
    return FeatureExtractor(
        item_release_minutes=jax.device_put(to_epoch_minutes(release_times)),
        history_length=config.history,
        has_timestamps=data.has_timestamps,
        has_explicit_feedback=has_explicit_feedback,
        has_skip_features=config.skips and has_explicit_feedback,
        is_time_ordered=config.time_order,
        has_lifetime_features=has_explicit_feedback and data.settings.surface == "feed",
    )


def compute_counter_times(data: TrainingData) -> Float[np.ndarray, " events"]:
    """Returns the time, in seconds, at which the item counters count each event of `data`.

    Without timestamps, each user's events are spread over one week, so that every window contains some.
    """
    events = data.events
    if data.has_timestamps:
        return events.time
    jitter = np.random.default_rng(0).random(events.row_count)
    positions = get_positions_in_group(events.get_first_event_mask()) + jitter
    user_event_counts = np.bincount(events.user)[events.user]
    return SYNTHETIC_TIME_SPAN_SECONDS * positions / user_event_counts


def build_counter_timeline(data: TrainingData, times: Float[np.ndarray, " events"]) -> ItemTimeline:
    """Returns the timeline of `data` or, if it has no timestamps, one of its events at `times`."""
    if data.item_timeline is not None:
        return data.item_timeline
    return ItemTimeline.from_events(data.catalogue, data.events._replace(time=times), data.feedback_type)


def compute_counter_features(
    timeline: ItemTimeline, candidate_items: Int[np.ndarray, "rows candidates"], times: Float[np.ndarray, " rows"]
) -> Float[np.ndarray, "rows candidates features"]:
    """Returns the counter features of each row's `candidate_items` in `timeline`, strictly before its time."""
    chunk_features = []
    for start in range(0, len(times), COUNTER_CHUNK_ROW_COUNT):
        items = candidate_items[start : start + COUNTER_CHUNK_ROW_COUNT]
        item_times = np.repeat(times[start : start + COUNTER_CHUNK_ROW_COUNT], items.shape[1])
        features = timeline.compute_row_states(items.ravel(), item_times).compute_counter_features(DRN_WINDOWS)
        chunk_features.append(features.astype(np.float16).reshape(*items.shape, -1))
    return np.concatenate(chunk_features)


def append_candidates_to_context(events: Events, candidate_items: Int[np.ndarray, "events candidates"]) -> Events:
    """Returns `events` with `candidate_items` as extra context columns, which `extract_row_features` reads."""
    return events._replace(context=np.column_stack([events.context, candidate_items]))


def extract_row_features(
    feature_extractor: FeatureExtractor, catalogue: Catalogue, state: State, item: Array, context: Array
) -> tuple[RequestFeatures, Float[Array, "candidates features"]]:
    """Returns one event's request features and its candidates' user-item features, in float16.

    This is a `replay.StateObserver`. `context` ends with the candidates, and `item` is unused.
    """
    request_context, candidate_items = jnp.split(context, [len(catalogue.context_fields)])
    request = feature_extractor.extract_request_features(catalogue, state, request_context)
    pair_features = feature_extractor.extract_pair_features(catalogue, state, candidate_items)
    request = request._replace(features=request.features.astype(jnp.float16))
    return request, pair_features.astype(jnp.float16)


def assemble_ranker_rows(
    data: TrainingData,
    observations: tuple[RequestFeatures, np.ndarray],
    candidate_items: Int[np.ndarray, "events candidates"],
    counter_features: Float[np.ndarray, "events candidates features"],
) -> RankerRows:
    """Returns one row for each event of `data`.

    Args:
        data: The events and their rewards.
        observations: The outputs of `extract_row_features` for those events.
        candidate_items: Each event's candidates.
        counter_features: Each candidate's counter features at the time of the event.
    """
    requests, pair_features = observations
    candidate_features = np.concatenate([pair_features, counter_features], -1, dtype=np.float16)
    return RankerRows(
        request=requests,
        candidates=CandidateFeatures(candidate_items, candidate_features),
        reward=data.scaled_rewards,
        is_liked=data.is_liked,
        user=data.events.user,
        time=data.events.time,
        is_visit_start=data.events.is_visit_start,
        is_same_page=data.events.is_same_page,
    )


def _select_latest_positions(is_validation: Bool[np.ndarray, " events"], max_rows: int) -> Int[np.ndarray, " rows"]:
    """Returns the last `max_rows` indices, of which at most a third of `max_rows` have `is_validation`."""
    remaining_validation_counts = np.cumsum(is_validation[::-1])[::-1]
    is_eligible = ~is_validation | (remaining_validation_counts <= max_rows // 3)
    return np.flatnonzero(is_eligible)[-max_rows:]


def _sample_nearby_positions(
    positions: Int[np.ndarray, " rows"], event_count: int, sample_count: int, rng: np.random.Generator
) -> Int[np.ndarray, "rows samples"]:
    """Returns `sample_count` indices near each of `positions`, reflected at 0 and at `event_count - 1`."""
    window_size = max(int(CANDIDATE_WINDOW_FRACTION * event_count), MIN_CANDIDATE_WINDOW_EVENTS)
    offsets = rng.integers(-window_size, window_size, (len(positions), sample_count))
    nearby_positions = np.abs(positions[:, None] + offsets)
    return np.minimum(nearby_positions, 2 * (event_count - 1) - nearby_positions).clip(0)


def build_ranker_rows(
    data: TrainingData,
    config: RankerConfig,
    feature_extractor: FeatureExtractor,
    rng: np.random.Generator,
    max_rows: int = MAX_RANKER_ROWS,
    validation_mask: Bool[np.ndarray, " events"] | None = None,
) -> tuple[RankerRows, Int[np.ndarray, " rows"]]:
    """Builds the rows of the latest events of `data`.

    A log does not record a request's other candidates. They are sampled from the items shown at about the same time,
    which restricts the maximum in the Q target to actions that the log supports.

    Args:
        data: The log.
        config: Without `config.retrieve`, the other candidates are sampled uniformly from the catalogue instead.
        feature_extractor: Computes the features.
        rng: Samples the candidates.
        max_rows: The maximum number of rows.
        validation_mask: Marks the validation events, which take at most a third of `max_rows`.

    Returns:
        The rows, and the index of each in `data.events`.
    """
    events = data.events
    times = compute_counter_times(data)
    time_order = np.argsort(times, kind="stable")
    if validation_mask is None:
        validation_mask = np.zeros(events.row_count, bool)
    positions = _select_latest_positions(validation_mask[time_order], max_rows)
    event_indices = time_order[positions]

    candidate_count = CANDIDATES_PER_ROW[data.feedback_type]
    candidate_items = np.zeros((events.row_count, candidate_count), np.int32)
    nearby_positions = _sample_nearby_positions(positions, events.row_count, candidate_count, rng)
    if config.retrieve:
        candidate_items[event_indices] = events.item[time_order[nearby_positions]]
    else:
        candidate_items[event_indices] = rng.integers(1, data.catalogue.n_items, nearby_positions.shape)
    candidate_items[:, 0] = events.item

    events_with_candidates = append_candidates_to_context(events, candidate_items)
    observations = collect_observations(
        data.catalogue, events_with_candidates, extract_row_features, feature_extractor, event_indices
    )
    timeline = build_counter_timeline(data, times)
    counter_features = compute_counter_features(timeline, candidate_items[event_indices], times[event_indices])
    selected_data = data.select_events(event_indices)
    rows = assemble_ranker_rows(selected_data, observations, candidate_items[event_indices], counter_features)
    return rows, event_indices
