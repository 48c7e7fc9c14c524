"""Lists and deletes one user's events: those in the store, in the live model, and from before the user logged in."""

import json
from typing import Any

import numpy as np
from sqlalchemy import Connection, select

from longplay.logs.log import Log
from longplay.serving.recommend.model_cache import ModelCache, ModelVersion
from longplay.serving.recommend.trained_events import MAX_SEQ, match_trained_events
from longplay.serving.schemas import ANONYMOUS_USER_PREFIX
from longplay.serving.store.database import Database
from longplay.serving.store.events import EVENT_API_FIELDS, delete_stored_users, get_deletions, list_stored_events
from longplay.serving.store.feedback_log import read_feedback_rows
from longplay.serving.store.registry import get_deployments
from longplay.serving.store.tables import events_table, hash_user_id, requests_table, users_table


def _find_visit_ids(connection: Connection, user_ids: list[str]) -> set[str]:
    """Returns the visits in which any of `user_ids` sent feedback or requested a list."""
    user_keys = [hash_user_id(user_id) for user_id in user_ids]
    visits_query = select(events_table.c.visit).where(events_table.c.key.in_(user_keys)).distinct()
    visit_ids = set(connection.scalars(visits_query))
    details_query = select(requests_table.c.detail).where(requests_table.c.key.in_(user_keys))
    for detail in connection.scalars(details_query):
        visit_ids.add(json.loads(detail).get("visit"))
    return {visit_id for visit_id in visit_ids if visit_id}


def _list_anonymous_user_ids(connection: Connection, log: Log, user_ids: list[str]) -> list[str]:
    """Returns the anonymous ids that `user_ids` had before logging in, where the store or `log` contains them."""
    anonymous_ids = []
    for visit_id in sorted(_find_visit_ids(connection, user_ids)):
        anonymous_id = ANONYMOUS_USER_PREFIX + visit_id
        if anonymous_id in user_ids:
            continue
        user_query = select(users_table.c.key).where(users_table.c.key == hash_user_id(anonymous_id))
        is_stored = connection.scalar(user_query) is not None
        if is_stored or log.users.encode_one(anonymous_id):
            anonymous_ids.append(anonymous_id)
    return anonymous_ids


def _is_shared_visit(connection: Connection, anonymous_id: str, user_ids: list[str]) -> bool:
    """Returns whether another user logged in during the visit too, so that its anonymous events may be theirs."""
    visit_id = anonymous_id.removeprefix(ANONYMOUS_USER_PREFIX)
    is_other_user = events_table.c.user.not_in([*user_ids, anonymous_id])
    query = select(events_table.c.seq).where(events_table.c.visit == visit_id, is_other_user)
    return connection.scalar(query.limit(1)) is not None


def _list_model_events(
    connection: Connection, version: ModelVersion, id_variants: list[str], anonymous_ids: list[str]
) -> list[dict[str, Any]]:
    """Returns one user's events that are in the model's log and not in the store.

    Args:
        connection: A connection to the store.
        version: The model.
        id_variants: The equivalent forms of the user's id.
        anonymous_ids: Anonymous users whose stored events the model may have attributed to this user.
    """
    log = version.trained_model.log
    user_index = log.users.encode_one(id_variants[0])
    if not user_index:
        return []
    user_keys = [hash_user_id(user_id) for user_id in id_variants]
    deletion_seqs = get_deletions(connection, user_keys).values()
    if any(seq > version.last_trained_seq for seq in deletion_seqs):
        return []

    for anonymous_id in anonymous_ids:
        if not log.users.encode_one(anonymous_id):
            user_keys.append(hash_user_id(anonymous_id))
    stored_rows = read_feedback_rows(connection, 0, MAX_SEQ, user_keys)
    rows_before_model = [row for row in stored_rows if row["received"] <= version.created_at]
    deployments = [] if version.is_refit else get_deployments(connection)
    matches = match_trained_events(version, user_index, rows_before_model, deployments)

    (start_index,), (event_count,) = log.events.get_user_ranges(np.array([user_index]))
    unmatched_indices = np.setdiff1d(np.arange(start_index, start_index + event_count), list(matches.values()))
    unmatched_events = log.events.take(unmatched_indices)
    item_ids = log.items.decode(unmatched_events.item)
    rewards = unmatched_events.reward.tolist()
    timestamps = unmatched_events.time.tolist()

    model_events = []
    for item_id, reward, timestamp in zip(item_ids, rewards, timestamps, strict=True):
        event = dict.fromkeys(EVENT_API_FIELDS) | {"source": "model", "item": item_id, "reward": reward}
        if log.has_timestamps:
            event["time"] = timestamp
        model_events.append(event)
    return model_events


class UserDataHandler:
    """Lists and deletes users' events in `database` and in the live model of `model_cache`."""

    def __init__(self, database: Database, model_cache: ModelCache) -> None:
        self.database = database
        self.model_cache = model_cache

    def _collect_user_data(
        self, user_id: str, *, include_shared_visits: bool
    ) -> tuple[list[str], list[dict[str, Any]]]:
        """Returns all the ids that belong to `user_id`, and their events, oldest first."""
        version = self.model_cache.snapshots["live"].version
        log = version.trained_model.log
        id_variants = log.users.list_variants(user_id)
        with self.database.begin_read() as connection:
            anonymous_ids = []
            for anonymous_id in _list_anonymous_user_ids(connection, log, id_variants):
                if include_shared_visits or not _is_shared_visit(connection, anonymous_id, id_variants):
                    anonymous_ids.append(anonymous_id)

            user_events = _list_model_events(connection, version, id_variants, anonymous_ids)
            for anonymous_id in anonymous_ids:
                user_events += _list_model_events(connection, version, [anonymous_id], [])
            all_user_ids = id_variants + anonymous_ids
            for event in list_stored_events(connection, all_user_ids):
                user_events.append(event | {"source": "store"})
        user_events.sort(key=lambda event: event["time"] or 0)
        return all_user_ids, user_events

    def list_events(self, user_id: str) -> list[dict[str, Any]]:
        """Returns the events of `user_id`, oldest first, each with its `source`: "store" or "model"."""
        _, user_events = self._collect_user_data(user_id, include_shared_visits=False)
        return user_events

    def delete_user(self, user_id: str) -> int:
        """Deletes `user_id` and their anonymous visits, and returns the number of events deleted."""
        all_user_ids, user_events = self._collect_user_data(user_id, include_shared_visits=True)
        model_event_count = sum(event["source"] == "model" for event in user_events)
        stored_event_count = delete_stored_users(self.database, *all_user_ids)
        return model_event_count + stored_event_count
