"""The items' states: the trained ones, advanced by the stored feedback of all users that the model lacks."""

import threading
import time
from collections import defaultdict
from typing import NamedTuple

import numpy as np
from cachetools import LRUCache
from sqlalchemy import Connection
from sqlalchemy.exc import SQLAlchemyError

from longplay.arrays import LARGE_CATALOGUE_SIZE
from longplay.serving import telemetry
from longplay.serving.recommend.feedback_events import convert_feedback_to_events
from longplay.serving.recommend.model_cache import ModelSnapshot, ModelVersion
from longplay.serving.recommend.trained_events import read_untrained_rows
from longplay.serving.store.feedback_log import INFERRED_EVENT_TYPE, FeedbackRow, is_impression
from longplay.state.item_states import ItemStates
from longplay.state.item_timeline import ItemTimeline

MAX_SYNCHRONOUS_BACKLOG = 5000  # sequence numbers. A request does not wait for more events to be read
MAX_SYNCHRONOUS_LOG_EVENTS = 500_000  # nor for a longer training log to be indexed
MAX_REFRESH_TIME_FRACTION = 0.1  # of the wall-clock time, beyond a burst
REFRESH_BURST_SECONDS = 2.0
MAX_REPLACEABLE_SKIPS = 200_000
MAX_UNLISTED_ITEMS = 10_000


class _CountedEvent(NamedTuple):
    """An event without its user, so that a deletion leaves nothing to erase."""

    time: float
    item_id: str
    reward: float


class _Refresh(NamedTuple):
    """Item states, and what they were computed from."""

    timeline: ItemTimeline
    latest_event_time: float
    item_states: ItemStates


class ItemStateTracker:
    """Follows the store's feedback for one model `version`. Its methods are thread-safe."""

    def __init__(self, version: ModelVersion) -> None:
        self.version = version
        self.cursor = version.last_trained_seq
        self._timeline: ItemTimeline | None = None
        self._refresh: _Refresh | None = None
        self._next_refresh_time = 0.0  # by the monotonic clock
        self._lock = threading.Lock()
        # A later response replaces the skip that was counted for its slot. The key is the request and the item.
        self._replaceable_skips: LRUCache[tuple[str, str], _CountedEvent] = LRUCache(MAX_REPLACEABLE_SKIPS)
        self._events_by_unlisted_item: LRUCache[str, list[_CountedEvent]] = LRUCache(MAX_UNLISTED_ITEMS)
        self._listed_item_count = 0
        self._advanced_snapshot: tuple[ModelSnapshot, ItemStates, ModelSnapshot] | None = None

    def _take_replaced_skips(self, rows: list[FeedbackRow]) -> list[_CountedEvent]:
        """Returns the counted skips that `rows` replace, and records the skips among `rows`."""
        replaced_skips = []
        for row in rows:
            if "model_version" not in row:  # it belongs to no logged request
                continue
            key = (row["request"], row["item"])
            if key in self._replaceable_skips:
                replaced_skips.append(self._replaceable_skips.pop(key))
            if row["event"] == INFERRED_EVENT_TYPE or is_impression(row):
                self._replaceable_skips[key] = _CountedEvent(round(row["time"] * 1e6) / 1e6, row["item"], row["reward"])
        return replaced_skips

    def _take_newly_listed_events(self, snapshot: ModelSnapshot) -> list[_CountedEvent]:
        items = snapshot.model.log.items
        if items.size == self._listed_item_count:
            return []
        self._listed_item_count = items.size
        listed_ids = [item_id for item_id in self._events_by_unlisted_item if items.encode_one(item_id)]
        return [event for item_id in listed_ids for event in self._events_by_unlisted_item.pop(item_id)]

    def _defer_unlisted_events(self, snapshot: ModelSnapshot, rows: list[FeedbackRow]) -> None:
        """Keeps the `rows` whose item is not in the catalogue yet, so that they count once it is added."""
        events_by_item = defaultdict(list)
        for row in rows:
            if not snapshot.model.log.items.encode_one(row["item"]):
                events_by_item[row["item"]].append(_CountedEvent(row["time"], row["item"], row["reward"]))
        for item_id, events in events_by_item.items():
            self._events_by_unlisted_item.setdefault(item_id, []).extend(events)

    def _add_feedback(
        self, connection: Connection, timeline: ItemTimeline, snapshot: ModelSnapshot, until_seq: int
    ) -> ItemTimeline:
        rows = read_untrained_rows(connection, self.version, self.cursor, until_seq)
        if not rows:
            return timeline
        events = convert_feedback_to_events(self.version, snapshot.model.log, rows).events
        timeline = timeline.add_events(events.time, events.item, events.reward)
        self._defer_unlisted_events(snapshot, rows)
        return _add_counted_events(timeline, snapshot, self._take_replaced_skips(rows), is_retraction=True)

    def _advance_timeline(self, connection: Connection, snapshot: ModelSnapshot, until_seq: int) -> ItemTimeline:
        model = snapshot.model
        timeline = self._timeline
        if timeline is None:
            timeline = self.version.trained_model.predictor.build_item_timeline(model.log.events.take(slice(0)))
        timeline = _add_counted_events(timeline, snapshot, self._take_newly_listed_events(snapshot))
        if until_seq > self.cursor:
            try:
                timeline = self._add_feedback(connection, timeline, snapshot, until_seq)
            except SQLAlchemyError:
                raise
            except Exception:  # these events are skipped, so that one unreadable row cannot fail every request
                telemetry.log_failure("a user's events cannot be read")
        self.cursor = max(self.cursor, until_seq)
        self._timeline = timeline
        return timeline

    def refresh_states(self, connection: Connection, snapshot: ModelSnapshot, until_seq: int, at_time: float) -> None:
        """Reads the feedback up to `until_seq`, and computes the states of `snapshot`'s items before `at_time`.

        It does nothing while earlier calls have taken more than `MAX_REFRESH_TIME_FRACTION` of the time.
        """
        with self._lock:
            start_time = time.monotonic()
            if start_time < self._next_refresh_time and self._has_states_for(snapshot):
                return
            timeline = self._advance_timeline(connection, snapshot, until_seq)
            latest_event_time = float(timeline.get_latest_times(np.array(at_time)))
            refresh = self._refresh
            is_current = refresh and refresh.timeline is timeline and refresh.latest_event_time == latest_event_time
            if is_current and self._has_states_for(snapshot):
                return
            item_states = timeline.compute_catalogue_states(snapshot.catalogue_row_count, at_time)
            self._refresh = _Refresh(timeline, latest_event_time, item_states)
            earliest_time = start_time - REFRESH_BURST_SECONDS / MAX_REFRESH_TIME_FRACTION
            delay_seconds = (time.monotonic() - start_time) / MAX_REFRESH_TIME_FRACTION
            self._next_refresh_time = max(self._next_refresh_time, earliest_time) + delay_seconds

    @property
    def is_initialised(self) -> bool:
        """Whether the training log has been indexed."""
        return self._timeline is not None

    def is_synchronous(self, snapshot: ModelSnapshot, until_seq: int) -> bool:
        """Returns whether a request can afford to refresh the states of `snapshot` up to `until_seq` itself."""
        if not self.is_initialised and snapshot.model.log.events.row_count > MAX_SYNCHRONOUS_LOG_EVENTS:
            return False
        is_small_catalogue = snapshot.catalogue_row_count <= LARGE_CATALOGUE_SIZE
        return is_small_catalogue and until_seq - self.cursor <= MAX_SYNCHRONOUS_BACKLOG

    def _has_states_for(self, snapshot: ModelSnapshot) -> bool:
        refresh = self._refresh
        return refresh is not None and len(refresh.item_states.event_counts) == snapshot.catalogue_row_count

    def apply_states(self, snapshot: ModelSnapshot) -> ModelSnapshot:
        """Returns `snapshot` with the latest states. Equal arguments and states give the same object."""
        refresh = self._refresh
        if refresh is None or len(refresh.item_states.event_counts) != snapshot.catalogue_row_count:
            return snapshot
        cached = self._advanced_snapshot
        if cached is None or cached[0] is not snapshot or cached[1] is not refresh.item_states:
            cached = (snapshot, refresh.item_states, snapshot.replace_item_states(refresh.item_states))
            self._advanced_snapshot = cached
        return cached[2]


def _add_counted_events(
    timeline: ItemTimeline, snapshot: ModelSnapshot, events: list[_CountedEvent], *, is_retraction: bool = False
) -> ItemTimeline:
    if not events:
        return timeline
    log = snapshot.model.log
    times, item_ids, rewards = zip(*events, strict=True)
    items = np.array([log.items.encode_one(item_id) for item_id in item_ids], np.int32)
    clipped_rewards = log.clip_rewards(np.array(rewards, np.float32))
    return timeline.add_events(np.array(times), items, clipped_rewards, is_retraction=is_retraction)


class ItemStateCache:
    """The tracker of each model version that is being served."""

    def __init__(self) -> None:
        self._trackers: dict[int, ItemStateTracker] = {}

    def _get_tracker(self, version: ModelVersion) -> ItemStateTracker:
        tracker = self._trackers.get(version.number)
        if tracker is None or tracker.version is not version:
            tracker = ItemStateTracker(version)
            self._trackers[version.number] = tracker
        return tracker

    def advance_snapshot(
        self, connection: Connection, snapshot: ModelSnapshot, until_seq: int, request_time: float
    ) -> ModelSnapshot:
        """Returns `snapshot` with the item states before `request_time`, from the feedback up to `until_seq`."""
        if not snapshot.needs_item_states:
            return snapshot
        tracker = self._get_tracker(snapshot.version)
        if tracker.is_synchronous(snapshot, until_seq):
            tracker.refresh_states(connection, snapshot, until_seq, request_time)
        return tracker.apply_states(snapshot)

    def refresh_in_background(self, connection: Connection, snapshots: list[ModelSnapshot], until_seq: int) -> None:
        """Refreshes those of `snapshots` that requests do not, and drops the trackers of all other versions."""
        version_numbers = {snapshot.version.number for snapshot in snapshots}
        for version_number in self._trackers.keys() - version_numbers:
            del self._trackers[version_number]
        for snapshot in snapshots:
            if not snapshot.needs_item_states:
                continue
            tracker = self._get_tracker(snapshot.version)
            if not tracker.is_initialised or not tracker.is_synchronous(snapshot, until_seq):
                tracker.refresh_states(connection, snapshot, until_seq, time.time())
