"""Passes each stored event once to an `OnlineAgent`'s learning loop, and returns the weights to publish."""

from typing import NamedTuple, cast

import jax
import numpy as np
from cachetools import LRUCache
from sqlalchemy import Connection

from longplay.agents.online.loop import OnlineLearningLoop
from longplay.agents.rankers.ranker import Reranker
from longplay.arrays import Events
from longplay.scorers.base import TrainingData
from longplay.serving.recommend.feedback_events import UNKNOWN_USER_PREFIX, convert_feedback_to_events
from longplay.serving.recommend.model_cache import ModelSnapshot
from longplay.serving.recommend.online_agent import OnlineWeights, get_online_parameters
from longplay.serving.recommend.state_cache import stack_states
from longplay.serving.recommend.trained_events import read_untrained_rows
from longplay.serving.store.events import get_deletions_since
from longplay.serving.store.feedback_log import FeedbackRow, prepare_training_rows
from longplay.serving.store.tables import hash_user_id
from longplay.state.replay import take_rows
from longplay.state.types import State

ONLINE_UPDATE_BATCH_SIZE = 5000  # events
# The event time between two checks for a due update. It matters where events arrive faster than real time.
UPDATE_INTERVAL_SECONDS = 1800.0
MAX_UPDATES_PER_BATCH = 48
MAX_TRACKED_USERS = 100_000  # beyond this, the least recently active user restarts from the trained state


class TrackedUser(NamedTuple):
    """A user's state after the events that the learning loop has received."""

    replay_index: int  # identifies the user in the replay buffer
    state: State
    last_event_time: float


class OnlineUpdater:
    """Online learning for one model version.

    Weights and cursor are stored together. After a restart, the events up to the cursor only refill the replay buffer.

    Args:
        connection: A connection to the store.
        snapshot: The live model, whose agent is an `OnlineAgent`.
        cursor: The sequence number of the last event that the snapshot's online weights have learned from.
    """

    def __init__(self, connection: Connection, snapshot: ModelSnapshot, cursor: int) -> None:
        version = snapshot.version
        model = snapshot.model
        assert version.is_online
        self.snapshot = snapshot
        self.cursor = version.last_trained_seq
        self.revision = snapshot.online_revision
        self._explorer_start_revision = self.revision  # the first revision that has the current explorer
        self._last_deletion_seq = version.last_trained_seq
        self._last_replay_index = model.log.users.size
        self._trained_index_by_key = {
            hash_user_id(user_id): index for user_id, index in model.log.users.index_by_name.items()
        }
        self._tracked_users: LRUCache[str, TrackedUser] = LRUCache(MAX_TRACKED_USERS)  # by key
        training_data = TrainingData(
            model.catalogue,
            model.log.events,
            model.agent.head.feedback_type,
            model.rules,
            model.log.settings,
            model.log.has_timestamps,
        )
        agent = cast(Reranker, model.agent)
        rng = np.random.default_rng([version.number, cursor])
        self.online_loop = OnlineLearningLoop(agent, version.agent_name, training_data, rng)

        self._remove_deleted_users(connection)
        while self.cursor < cursor:
            self._consume_events(connection, min(self.cursor + ONLINE_UPDATE_BATCH_SIZE, cursor), should_learn=False)
        # The stored weights already include the effect of those events.
        self.online_loop.agent = agent
        self.online_loop.explorer_reward_margin = 0.0
        if snapshot.online_weights:
            self.online_loop.explorer_weights = snapshot.online_weights.explorer

    def can_continue_with(self, snapshot: ModelSnapshot) -> bool:
        """Returns whether `snapshot` has this updater's model version, online revision and catalogue size."""
        return (
            snapshot.version is self.snapshot.version
            and snapshot.online_revision == self.revision
            and snapshot.catalogue_row_count == self.snapshot.catalogue_row_count
        )

    def process_new_events(
        self, connection: Connection, snapshot: ModelSnapshot, until_seq: int
    ) -> OnlineWeights | None:
        """Learns from up to `ONLINE_UPDATE_BATCH_SIZE` events after the cursor.

        Args:
            connection: A connection to the store.
            snapshot: The current live model, for which `can_continue_with` holds.
            until_seq: The sequence number of the last event that may be used.

        Returns:
            The next revision of the weights, or None if there is a revision already and there are no new events.
        """
        if snapshot.updated_catalogue is not self.snapshot.updated_catalogue:
            base_agent = snapshot.updated_catalogue.model.agent
            self.online_loop.agent = self._get_weights().apply_to_agent(base_agent, snapshot.catalogue_row_count)
            self.online_loop.data = self.online_loop.data._replace(catalogue=snapshot.model.catalogue)
            self.snapshot = snapshot
        self._remove_deleted_users(connection)
        if until_seq <= self.cursor and self.revision:
            return None
        batch_end_seq = int(np.clip(until_seq, self.cursor, self.cursor + ONLINE_UPDATE_BATCH_SIZE))
        self._consume_events(connection, batch_end_seq, should_learn=True)
        self.revision += 1
        return self._get_weights()

    def _get_weights(self) -> OnlineWeights:
        parameters = get_online_parameters(self.online_loop.agent)
        return OnlineWeights(self.revision, parameters, self.online_loop.explorer_weights)

    def _remove_deleted_users(self, connection: Connection) -> None:
        """Removes the states and replay rows of the users deleted since the previous call."""
        deleted_users = get_deletions_since(connection, self._last_deletion_seq)
        if not deleted_users:
            return
        replay_indices = [self._trained_index_by_key.pop(key, -1) for key in deleted_users]
        for key in deleted_users:
            if key in self._tracked_users:
                replay_indices.append(self._tracked_users.pop(key).replay_index)
        self.online_loop.learner.delete_users(np.array(replay_indices))
        self._last_deletion_seq = max(deleted_users.values())

    def _consume_events(self, connection: Connection, until_seq: int, *, should_learn: bool) -> None:
        """Advances the cursor to `until_seq`, one interval of event time after another."""
        rows = read_untrained_rows(connection, self.snapshot.version, self.cursor, until_seq)
        rows = prepare_training_rows(rows, self.snapshot.implicit_like_threshold)
        self.cursor = until_seq
        if not rows:
            return
        times = np.array([row["time"] for row in rows])
        interval_seconds = max(UPDATE_INTERVAL_SECONDS, np.ptp(times) / MAX_UPDATES_PER_BATCH)
        interval_numbers = times // interval_seconds
        for interval_number in np.unique(interval_numbers):
            row_indices = np.flatnonzero(interval_numbers == interval_number)
            self._record_feedback([rows[row_index] for row_index in row_indices])
            now = float(times[row_indices].max()) + 1e-3
            previous_explorer = self.online_loop.explorer_weights
            if should_learn:
                self.online_loop.run_due_updates(now)
            if self.online_loop.explorer_weights is not previous_explorer:
                self._explorer_start_revision = self.revision + 1

    def _convert_rows(self, rows: list[FeedbackRow]) -> tuple[Events, list[str]]:
        """Returns `rows` as events, and the user keys that their `user` column indexes."""
        log = self.snapshot.model.log
        # A trained user keeps their id, so that events already in the log are dropped. A deleted one is unknown.
        relabelled_rows = []
        for row in rows:
            key = hash_user_id(log.users.canonicalize_id(row["user"]))
            if key not in self._trained_index_by_key:
                row = row | {"user": f"{UNKNOWN_USER_PREFIX}{key}"}
            relabelled_rows.append(row)
        events, unknown_user_ids, *_ = convert_feedback_to_events(self.snapshot.version, log, relabelled_rows)
        if not events.row_count:
            return events, []
        user_indices, key_indices = np.unique(events.user, return_inverse=True)
        is_trained = user_indices < log.users.size
        keys = [hash_user_id(user_id) for user_id in log.users.decode(user_indices[is_trained])]
        for user_id in unknown_user_ids.gather(user_indices[~is_trained] - log.users.size):
            keys.append(user_id.removeprefix(UNKNOWN_USER_PREFIX))
        return events._replace(user=key_indices.astype(np.int32)), keys

    def _get_or_create_user(self, key: str) -> TrackedUser:
        """Returns the tracked user with `key`, or else a new one with the trained state, which the caller stores."""
        if key in self._tracked_users:
            return self._tracked_users[key]
        model = self.snapshot.version.trained_model
        trained_index = self._trained_index_by_key.get(key, 0)
        self._last_replay_index += 1
        state = take_rows(model.predictor.get_states(np.array([trained_index])), 0)
        return TrackedUser(
            trained_index or self._last_replay_index, state, model.predictor.last_event_times[trained_index]
        )

    def _record_feedback(self, rows: list[FeedbackRow]) -> None:
        """Adds `rows` to the learning loop, and advances their users' states."""
        events, keys = self._convert_rows(rows)
        if not events.row_count:
            return
        log = self.snapshot.model.log
        users = [self._get_or_create_user(key) for key in keys]
        last_event_times = np.array([user.last_event_time for user in users])
        is_first_event = events.get_first_event_mask()
        follows_gap = events.time[is_first_event] - last_event_times > 60 * log.settings.visit_gap_minutes
        has_no_history = (last_event_times == 0) & log.has_timestamps
        events.is_visit_start[is_first_event] = follows_gap | has_no_history

        replay_indices = np.array([user.replay_index for user in users])
        start_states = stack_states([user.state for user in users])
        # Only the sum of credit x reward matters, so it is taken from `rows`, and the events get no credit.
        credits = np.zeros(events.row_count)
        end_states = self.online_loop.record_feedback(replay_indices, start_states, last_event_times, events, credits)
        self._record_explorer_credit(rows)

        np.maximum.at(last_event_times, events.user, events.time)
        for key_index, key in enumerate(keys):
            state = jax.tree.map(np.copy, take_rows(end_states, key_index))  # a view would retain the whole batch
            self._tracked_users[key] = TrackedUser(users[key_index].replay_index, state, last_event_times[key_index])

    def _record_explorer_credit(self, rows: list[FeedbackRow]) -> None:
        """Adds credit x reward to the explorer's margin, for the `rows` whose slates the current explorer built."""
        rewards = np.array([row["reward"] for row in rows])
        rewards = self.snapshot.version.trained_model.log.clip_rewards(rewards).tolist()
        credited_rewards = []
        for row, reward in zip(rows, rewards, strict=True):
            if row.get("revision", -1) >= self._explorer_start_revision:
                credited_rewards.append(row["credit"] * reward)
        if credited_rewards:
            self.online_loop.explorer_reward_margin += sum(credited_rewards) / self.snapshot.reward_scale
            self.online_loop.has_explorer_feedback = True
