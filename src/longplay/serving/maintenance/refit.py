"""The periodic update of every agent: training with the live model's settings, on its log and the later events."""

from dataclasses import replace

import numpy as np
from sqlalchemy import Connection, func, select

from longplay.logs.incremental.append import append_log_events, remove_log_users
from longplay.logs.log import Log
from longplay.logs.schema.column_names import get_event_kind
from longplay.model.model import Model
from longplay.runtime.budget import TimeBudget
from longplay.runtime.resources import limit_blas_threads
from longplay.serving.maintenance.backfill import backfill_new_item_events
from longplay.serving.recommend.feedback_events import convert_feedback_to_events
from longplay.serving.recommend.model_cache import ModelSnapshot, ModelVersion
from longplay.serving.recommend.trained_events import read_untrained_rows
from longplay.serving.store.events import get_deletions_since, mark_deleted_users
from longplay.serving.store.feedback_log import cancel_refunds, is_refund, prepare_training_rows, read_feedback_rows
from longplay.serving.store.tables import events_table
from longplay.training.trainer import Trainer

TIME_TOLERANCE_SECONDS = 1e-5  # a log rounds stored times to microseconds


def build_refit_log(connection: Connection, snapshot: ModelSnapshot, until_seq: int) -> Log:
    """Returns the log of `snapshot` without deleted users, and with the events in `connection` up to `until_seq`."""
    version = snapshot.version
    log = snapshot.updated_catalogue.model.log
    deleted_users = get_deletions_since(connection, version.last_trained_seq)
    log = remove_log_users(log, mark_deleted_users(log.users, deleted_users))
    log = backfill_new_item_events(connection, snapshot, log)
    rows = read_untrained_rows(connection, version, version.last_trained_seq, until_seq)
    refunded_user_keys = {row["key"] for row in rows if is_refund(row)}
    log = _cancel_refunded_purchases(connection, log, refunded_user_keys, until_seq)
    rows = prepare_training_rows(rows, snapshot.implicit_like_threshold)
    if not rows:
        return log
    new_events = convert_feedback_to_events(version, log, rows, _read_clipped_rewards(connection, version))
    return append_log_events(log, new_events)


def _read_clipped_rewards(connection: Connection, version: ModelVersion) -> list[float]:
    """Returns the stored rewards that `version` has clipped. If such values recur, they are no longer outliers."""
    is_outlier = func.abs(events_table.c.reward) > version.trained_model.log.reward_outlier_threshold
    query = select(events_table.c.reward).where(events_table.c.seq <= version.last_trained_seq, is_outlier)
    return list(connection.scalars(query))


def _cancel_refunded_purchases(connection: Connection, log: Log, user_keys: set[str], until_seq: int) -> Log:
    """Sets to 0 the reward of each stored purchase in `log` that a user of `user_keys` has returned by `until_seq`."""
    if not user_keys or not log.has_timestamps:
        return log
    rewards = log.events.reward.copy()
    for row in cancel_refunds(read_feedback_rows(connection, 0, until_seq, user_keys)):
        if row["reward"] != 0 or get_event_kind(row["event"] or "") != "purchase":
            continue
        user = log.users.encode_one(row["user"])
        (start,), (event_count,) = log.events.get_user_ranges(np.array([user]))
        user_events = log.events.take(slice(start, start + event_count))
        has_same_item = user_events.item == log.items.encode_one(row["item"])
        has_same_time = np.abs(user_events.time - row["time"]) < TIME_TOLERANCE_SECONDS
        rewards[start + np.flatnonzero(has_same_item & has_same_time)] = 0
    return replace(log, events=log.events._replace(reward=rewards))


def refit_model(log: Log, base_model: Model, budget_seconds: float) -> Model:
    """Trains on `log` with the agent and seed of `base_model`, within `budget_seconds`."""
    with limit_blas_threads():
        trainer = Trainer(log, base_model.report["seed"])
        return trainer.train(base_model.report["agent"], TimeBudget.from_seconds(budget_seconds))
