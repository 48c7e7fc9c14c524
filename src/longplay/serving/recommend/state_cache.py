"""Users' states: each is the trained state, advanced by the stored events that the model was not trained on.

Every lookup validates the cached state against the user's latest sequence number in the store.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from cachetools import LRUCache
from sqlalchemy import Connection
from sqlalchemy.exc import SQLAlchemyError

from longplay.arrays import Events
from longplay.serving import telemetry
from longplay.serving.recommend.feedback_events import UNKNOWN_USER_PREFIX, convert_feedback_to_events
from longplay.serving.recommend.model_cache import ModelSnapshot, ModelVersion
from longplay.serving.recommend.trained_events import read_untrained_rows
from longplay.serving.store.feedback_log import FeedbackRow
from longplay.state.replay import replay_events, take_rows
from longplay.state.types import State

MAX_CACHED_USERS = 20_000


class UserRecord(NamedTuple):
    """A user's current row in the store. A request with neither a user nor a visit has no `user_id` and no `key`."""

    user_id: str | None
    key: str | None  # the hash of `user_id`
    seq: int = 0  # of the user's latest event or deletion
    deletion_seq: int = 0  # of the user's latest deletion
    returned_items_json: str | None = None
    alias: UserRecord | None = None  # the same user under another spelling of the id

    @property
    def latest_seq(self) -> int:
        """The larger `seq` of this record and its alias."""
        return max(self.seq, self.alias.seq) if self.alias else self.seq

    @property
    def latest_deletion_seq(self) -> int:
        """The larger `deletion_seq` of this record and its alias."""
        return max(self.deletion_seq, self.alias.deletion_seq) if self.alias else self.deletion_seq


class CachedUserState(NamedTuple):
    """One user's state under one model version."""

    # The user's `latest_seq`, and the number of listed items if an event is on an unlisted item, or else 0.
    cache_version: tuple[int, int]
    state: State
    last_event_time: float
    events: Events  # all of the user's events
    trained_event_count: int  # how many of `events` the model's log holds
    visit_id: str | None  # of the latest stored event


type StatesByKey = dict[str | None, CachedUserState | None]


def stack_states(states: Sequence[State]) -> State:
    """Returns single users' `states` as one batch."""
    return State(*map(np.array, zip(*states, strict=True)))


class UserStateCache:
    """The `MAX_CACHED_USERS` most recently used states, by model version and user key. It is not thread-safe."""

    def __init__(self) -> None:
        self._cache: LRUCache[tuple[int, str | None], CachedUserState] = LRUCache(MAX_CACHED_USERS)

    def evict_users(self, keys: set[str]) -> None:
        """Removes the states of the users with `keys`, for every model version."""
        cache_keys = [(version_number, key) for version_number, key in self._cache if key in keys]
        for cache_key in cache_keys:
            del self._cache[cache_key]

    def get_user_states(
        self, connection: Connection, snapshot: ModelSnapshot, users: Sequence[UserRecord]
    ) -> list[CachedUserState]:
        """Returns the current state of each of `users` under `snapshot`. A stale one is rebuilt from `connection`."""
        version_number = snapshot.version.number
        item_count = snapshot.model.log.items.size
        current_states = {}
        stale_states: StatesByKey = {}
        stale_users = []
        for user in users:
            cached_state = self._cache.get((version_number, user.key))
            seq = user.latest_seq
            if cached_state and cached_state.cache_version in ((seq, 0), (seq, item_count)):
                current_states[user.key] = cached_state
            else:
                stale_states[user.key] = cached_state
                stale_users.append(user)
        if stale_users:
            rebuilt_states = _rebuild_states_with_fallback(connection, snapshot, stale_users, stale_states)
            for user, rebuilt_state in zip(stale_users, rebuilt_states, strict=True):
                current_states[user.key] = rebuilt_state
                self._cache[version_number, user.key] = rebuilt_state
        return [current_states[user.key] for user in users]


def _rebuild_states_with_fallback(
    connection: Connection, snapshot: ModelSnapshot, users: Sequence[UserRecord], stale_states: StatesByKey
) -> list[CachedUserState]:
    """Rebuilds the states of `users`. One whose events cannot be read gets the trained state, so no request fails."""
    try:
        return _rebuild_states(connection, snapshot, users, stale_states)
    except SQLAlchemyError:
        raise
    except Exception:
        if len(users) > 1:
            return [_rebuild_states_with_fallback(connection, snapshot, [user], stale_states)[0] for user in users]
        telemetry.log_failure("a user's events cannot be read")
        user_without_events = users[0]._replace(seq=0, alias=None)
        return _rebuild_states(connection, snapshot, [user_without_events], {})


def _read_untrained_feedback(
    connection: Connection, version: ModelVersion, users: Sequence[UserRecord]
) -> tuple[list[FeedbackRow], dict[str | None, str | None]]:
    """Returns the feedback of `users` that `version` lacks, and for each key the user id that its rows then have."""
    user_id_by_key: dict[str | None, str | None] = {}
    max_seq_by_key: dict[str, int] = {}
    for user in users:
        user_id = user.user_id
        if user.latest_deletion_seq > version.last_trained_seq:
            user_id = f"{UNKNOWN_USER_PREFIX}{user.key}"  # the model's events predate the deletion, and must not count
        for record in filter(None, (user, user.alias)):
            user_id_by_key.setdefault(record.key, user_id)
            if record.key and record.seq > version.last_trained_seq:
                max_seq_by_key[record.key] = record.seq
    if not max_seq_by_key:
        return [], user_id_by_key
    until_seq = max(max_seq_by_key.values())
    rows = read_untrained_rows(connection, version, version.last_trained_seq, until_seq, max_seq_by_key)
    rows = [row | {"user": user_id_by_key[row["key"]]} for row in rows if row["seq"] <= max_seq_by_key[row["key"]]]
    return rows, user_id_by_key


def _split_events_by_user(events: Events, user_indices: np.ndarray) -> list[Events]:
    starts, counts = events.get_user_ranges(user_indices)
    return [events.take(slice(start, start + count)) for start, count in zip(starts, counts, strict=True)]


def _is_event_prefix(prefix: Events, events: Events) -> bool:
    """Returns whether `events` begins with `prefix`. The `user` column is ignored, as a new user's index can vary."""
    leading_events = events.take(slice(prefix.row_count))
    return all(map(np.array_equal, prefix[1:], leading_events[1:], strict=True))


def _rebuild_states(
    connection: Connection, snapshot: ModelSnapshot, users: Sequence[UserRecord], stale_states: StatesByKey
) -> list[CachedUserState]:
    """Resumes from each stale state if all of the new events follow it, and otherwise from the trained state."""
    version = snapshot.version
    log = snapshot.model.log
    rows, user_id_by_key = _read_untrained_feedback(connection, version, users)
    visit_id_by_key = {row["key"]: row["visit"] for row in rows}
    if rows:
        new_events, unknown_user_ids, *_ = convert_feedback_to_events(version, log, rows)
        index_by_unknown_id = {user_id: index for index, user_id in enumerate(unknown_user_ids, log.users.size)}
    else:
        new_events = log.events.take(np.zeros(0, int))
        index_by_unknown_id = {}
    user_ids = [user_id_by_key[user.key] for user in users]
    trained_indices = np.array([log.users.encode_one(user_id or "") for user_id in user_ids])
    new_event_indices = np.array(list(map(index_by_unknown_id.get, user_ids, trained_indices, strict=True)))
    trained_states = snapshot.model.predictor.get_states(trained_indices)
    trained_events_by_row = _split_events_by_user(log.events, trained_indices)
    new_events_by_row = _split_events_by_user(new_events, new_event_indices)

    start_states = []
    pending_events_by_row = []
    for row_index, user in enumerate(users):
        trained_event_count = trained_events_by_row[row_index].row_count
        events = Events.concatenate_rows([trained_events_by_row[row_index], new_events_by_row[row_index]])
        stale_state = stale_states.get(user.key)
        if (
            stale_state
            and stale_state.trained_event_count == trained_event_count
            and _is_event_prefix(stale_state.events, events)
        ):
            state = stale_state.state
            last_event_time = stale_state.last_event_time
            applied_event_count = stale_state.events.row_count
        else:
            state = take_rows(trained_states, row_index)
            last_event_time = version.trained_model.predictor.last_event_times[trained_indices[row_index]]
            applied_event_count = trained_event_count
        pending_events = events.take(slice(applied_event_count, None))
        pending_events = pending_events._replace(user=np.full(pending_events.row_count, row_index, np.int32))
        pending_events_by_row.append(pending_events)
        has_unlisted_item = not new_events_by_row[row_index].item.all()
        cache_version = (user.latest_seq, log.items.size if has_unlisted_item else 0)
        visit_id = visit_id_by_key.get(user.key)
        start_states.append(
            CachedUserState(cache_version, state, last_event_time, events, trained_event_count, visit_id)
        )
    return _advance_states(snapshot, start_states, pending_events_by_row)


def _advance_states(
    snapshot: ModelSnapshot, start_states: list[CachedUserState], events_by_row: list[Events]
) -> list[CachedUserState]:
    """Applies each of `events_by_row`, whose `user` is its own index, to that of `start_states`, in one replay."""
    if not any(events.row_count for events in events_by_row):
        return start_states
    all_events = Events.concatenate_rows(events_by_row)
    start_times = np.array([start_state.last_event_time for start_state in start_states])
    state_batch = stack_states([start_state.state for start_state in start_states])
    state_batch = replay_events(snapshot.model.catalogue, state_batch, all_events, last_event_times=start_times).states
    advanced_states = []
    for row_index, (start_state, events) in enumerate(zip(start_states, events_by_row, strict=True)):
        state = State(*(field[row_index].copy() for field in state_batch))  # a view would retain the whole batch
        last_event_time = events.time.max(initial=start_state.last_event_time)
        advanced_states.append(start_state._replace(state=state, last_event_time=last_event_time))
    return advanced_states
