"""Deletes users from a trained model. Every index is preserved, so nothing is retrained or recompiled."""

import secrets
from dataclasses import replace

import numpy as np
from jaxtyping import Bool, Int

from longplay.arrays import Events
from longplay.logs.ids import CategoricalColumn, Vocabulary
from longplay.logs.incremental.row_table import select_source_rows
from longplay.logs.log import Log
from longplay.model.model import Model
from longplay.state.item_timeline import ItemTimeline
from longplay.state.reindex import reindex_axis
from longplay.state.replay import put_rows
from longplay.state.transition import create_initial_states
from longplay.state.types import State


def delete_users(model: Model, users: Int[np.ndarray, " n"]) -> Model:
    """Returns `model` without the ids, events, states and per-user parameters of the user indices `users`.

    Their events leave the items' states. Their contribution to shared parameters remains.
    """
    source_rows = np.arange(model.catalogue.n_users)
    source_rows[users] = 0  # the unknown user's row

    states = State(*map(np.array, model.states))
    is_deleted = np.isin(states.user, users)
    put_rows(states, is_deleted, create_initial_states(model.catalogue, states.user[is_deleted]))

    agent = reindex_axis(model.agent.delete_users(users), "users", source_rows)
    catalogue = reindex_axis(model.catalogue, "users", source_rows)
    log = _delete_users_from_log(model.log, users)
    log = replace(log, user_codes=model.log.user_codes[source_rows])
    if log.user_histories is not None:
        log = replace(log, user_histories=log.user_histories[source_rows])
    if catalogue.item_states is not None:
        timeline = ItemTimeline.from_events(catalogue, log.events, agent.head.feedback_type)
        catalogue = catalogue.replace_item_states(timeline.compute_catalogue_states(catalogue.n_items))
    return replace(model, log=log, catalogue=catalogue, states=states, agent=agent)


def _clear_labels(column: CategoricalColumn, keep_mask: Bool[np.ndarray, " n"]) -> CategoricalColumn:
    """Empties the rows of `column` outside `keep_mask`, and removes the labels that no remaining row has."""
    indices = column.indices * keep_mask
    is_used = np.bincount(indices, minlength=column.vocabulary.size)[1:] > 0
    used_vocabulary = replace(column.vocabulary, names=column.vocabulary.names.filter(is_used))
    return CategoricalColumn(column.vocabulary, indices).reencode_with(used_vocabulary)


def _clear_user_labels(
    columns: dict[str, CategoricalColumn], is_kept_user: Bool[np.ndarray, " users"]
) -> dict[str, CategoricalColumn]:
    return {role: _clear_labels(column, is_kept_user[: len(column.indices)]) for role, column in columns.items()}


def _build_placeholder_events(log: Log, user: int) -> Events:
    """Returns as many events as `log` has, all of the unknown item and with the mean reward."""
    values = (user, 0, log.events.reward.mean(), log.end_time, True, False, log.default_context)
    return Events(*(np.full_like(column, value) for column, value in zip(log.events, values, strict=True)))


def _delete_users_from_log(log: Log, users: Int[np.ndarray, " n"]) -> Log:
    is_kept_user = ~np.isin(np.arange(log.users.size), users)
    events = log.events
    is_kept_event = is_kept_user[events.user]
    if not is_kept_event.any():  # a log cannot be empty, so one placeholder event remains
        is_kept_event = np.arange(events.row_count) == 0
        events = _build_placeholder_events(log, users.min())
    events = events.take(is_kept_event)

    context_values = {}
    for name, column in log.parser_state.context_values.items():
        kept_values = CategoricalColumn(column.vocabulary, column.indices[is_kept_event])
        context_values[name] = _clear_labels(kept_values, is_kept_user[events.user])
    parser_state = replace(
        log.parser_state,
        first_event_labels=_clear_user_labels(log.parser_state.first_event_labels, is_kept_user),
        last_event_labels=_clear_user_labels(log.parser_state.last_event_labels, is_kept_user),
        context_values=context_values,
    )

    # The server rejects ids that contain a newline, so no request can match these.
    placeholder_ids = [f"\n{secrets.token_hex(8)}" for _ in users]
    user_ids = log.users.names.clone().scatter(users - 1, placeholder_ids)
    return replace(
        log,
        events=events,
        users=Vocabulary(user_ids),
        parser_state=parser_state,
        impressions=None if log.impressions is None else log.impressions.take(is_kept_event),
        source_rows=select_source_rows(log, is_kept_user),
        is_appended=None if log.is_appended is None else log.is_appended[is_kept_event],
    )
