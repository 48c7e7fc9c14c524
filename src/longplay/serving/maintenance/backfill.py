"""Recovers feedback that earlier refits skipped because it arrived before its item was listed.

A refit's log holds every item that is listed by then, and all of their feedback. So no feedback on an item that a log
lacks has been trained on, and the first refit that has the item adds all of it.
"""

import json
from dataclasses import replace

import numpy as np
from sqlalchemy import Connection, select

from longplay.logs.incremental.append import append_log_events
from longplay.logs.log import Log
from longplay.serving.recommend.feedback_events import convert_feedback_to_events
from longplay.serving.recommend.model_cache import ModelSnapshot
from longplay.serving.store.feedback_log import prepare_training_rows, read_feedback_rows
from longplay.serving.store.tables import events_table, requests_table

BACKFILL_FETCH_SIZE = 10_000  # rows


def _find_exposed_user_keys(connection: Connection, item_ids: set[str], until_seq: int) -> set[str]:
    """Returns the keys of the users who were shown any of `item_ids`, or sent feedback on one up to `until_seq`."""
    event_query = select(events_table.c.key, events_table.c.item).where(events_table.c.seq <= until_seq)
    event_rows = connection.execute(event_query.execution_options(yield_per=BACKFILL_FETCH_SIZE))
    user_keys = {key for key, item_id in event_rows if item_id in item_ids}
    # A skip is inferred from a request, and only a shadow request can have shown an item that was not listed.
    request_query = select(requests_table.c.key, requests_table.c.detail).where(
        requests_table.c.arm == "shadow", requests_table.c.key.is_not(None)
    )
    for key, detail_json in connection.execute(request_query.execution_options(yield_per=BACKFILL_FETCH_SIZE)):
        if not item_ids.isdisjoint(json.loads(detail_json)["items"]):
            user_keys.add(key)
    return user_keys


def backfill_new_item_events(connection: Connection, snapshot: ModelSnapshot, log: Log) -> Log:
    """Returns `log` with the stored events on new items, up to the last event that the model was trained on.

    Args:
        connection: A connection to the store.
        snapshot: The model. An item is new if its trained log lacks it.
        log: A log with the items of the snapshot's updated catalogue.
    """
    version = snapshot.version
    first_new_item = version.trained_model.log.items.size
    new_item_ids = set(log.items.names[first_new_item - 1 :])  # `names` starts at index 1
    if not new_item_ids or not version.last_trained_seq:
        return log
    user_keys = _find_exposed_user_keys(connection, new_item_ids, version.last_trained_seq)
    rows = read_feedback_rows(connection, 0, version.last_trained_seq, user_keys)
    rows = prepare_training_rows(rows, snapshot.implicit_like_threshold)
    if not rows:
        return log
    # `log` already holds the neighbouring events. Converting against a log without them, which would otherwise drop
    # them as duplicates, gives each new event its position in its visit.
    placeholder_events = log.events.take(slice(1))._replace(user=np.zeros(1, int))
    converted = convert_feedback_to_events(version, replace(log, events=placeholder_events), rows)
    events = converted.events
    events.is_visit_start[events.get_first_event_mask()] = log.has_timestamps
    new_item_events = events.take(events.item >= first_new_item)
    return append_log_events(log, converted._replace(events=new_item_events))
