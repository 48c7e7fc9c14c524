"""Writes events straight into a store, including ones that the server would now refuse."""

import time

from sqlalchemy import insert

from longplay.serving.store import tables
from longplay.serving.store.database import increment_counter


def insert_events(database, rows, received=None):
    """Each of `rows` is a user, a time and a reward. `received` is their arrival time, by default now."""
    common = {"item": "1", "received": received or time.time()}
    with database.begin_write() as connection:
        first_seq = increment_counter(connection, "seq", len(rows)) - len(rows) + 1
        events = [
            common | {"seq": seq, "key": tables.hash_user_id(user), "user": user, "time": timestamp, "reward": reward}
            for seq, (user, timestamp, reward) in enumerate(rows, first_seq)
        ]
        connection.execute(insert(tables.events_table), events)
