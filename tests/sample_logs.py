"""Sample sources and decoding helpers for the tests of reading logs."""

import io

import polars as pl

START_TIME = 1_700_000_000

CSV_HEADER = "user_id,item_id,timestamp,reward"
CSV_BODY = "u1,007,1700000000,0.5\nu1,é,1700000060,1\nu2,7,1700009000,0\n"
CSV_TEXT = f"{CSV_HEADER}\n{CSV_BODY}"
CSV_ROWS = [("u1", "007", 1700000000, 0.5), ("u1", "é", 1700000060, 1), ("u2", "7", 1700009000, 0)]


def parse_frame(text):
    """Parses CSV `text`, with "; " between rows, as a frame of strings."""
    return pl.read_csv(io.StringIO(text.replace("; ", "\n")), infer_schema=False)


def parse_timed_frame(text):
    """Like `parse_frame`, except that a `time` column contains offsets in seconds from `START_TIME`."""
    frame = parse_frame(text)
    if "time" not in frame.columns:
        return frame
    return frame.with_columns(pl.col("time").cast(int) + START_TIME)


def decode_rows(log):
    """Returns the (user id, item id, timestamp, reward) of each event of `log`."""
    events = log.events
    user_ids = log.users.decode(events.user)
    item_ids = log.items.decode(events.item)
    return list(zip(user_ids, item_ids, events.time, events.reward, strict=True))


def decode_item_ids(log):
    """Returns the item id of each event of `log`."""
    return log.items.decode(log.events.item).to_list()


def decode_events(log, events=None):
    """Returns the (user id, item id, reward to 3 decimals) of each of `events`, which default to those of `log`."""
    if events is None:
        events = log.events
    user_ids = log.users.decode(events.user)
    item_ids = log.items.decode(events.item)
    return list(zip(user_ids, item_ids, events.reward.round(3).tolist(), strict=True))


def decode_item_rewards(log, events=None):
    """Returns the (item id, reward) of each of `events`, which default to those of `log`."""
    if events is None:
        events = log.events
    return list(zip(log.items.decode(events.item), events.reward.tolist(), strict=True))


def join_notes(log):
    """Returns all notes of `log` as one string."""
    return " ".join(log.ingestion_stats.notes)
