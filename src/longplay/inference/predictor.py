"""The inference engine of a trained model. Users and items are indices here; `Model` translates ids and tables."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from longplay.agents.ann.index import ANNIndex
from longplay.agents.ann.search import CandidateSearch, EligibilityFunction, RequestBatch
from longplay.agents.base import Agent, Myopic, Slate
from longplay.arrays import LARGE_CATALOGUE_SIZE, Events, merge_histories
from longplay.inference.slates import build_request_timing, build_slates, select_eligibility_rows
from longplay.logs.log import Log
from longplay.scorers.base import select_item_rows
from longplay.scorers.popularity import build_most_liked_head
from longplay.state.eligibility import EligibilityRules
from longplay.state.item_states import ItemStates
from longplay.state.item_timeline import ItemTimeline, split_into_time_buckets
from longplay.state.replay import get_states, replay_events, take_rows
from longplay.state.types import Catalogue, State

FALLBACK_CANDIDATE_COUNT = 1024  # the most liked items, which the fallback ranks first in a large catalogue
# The cached properties that cost a pass over the log, and do not depend on the item states.
_SHARED_PROPERTIES = ("last_event_times", "items_by_like_count", "fallback_agent", "myopic_agent")


class UserBatch(NamedTuple):
    """The states and histories of a batch of users."""

    states: State
    last_event_times: Float[np.ndarray, " n"]  # seconds since 1970
    histories: Events  # `histories.user` is the user's index in this batch
    has_recent_events: Bool[np.ndarray, " n"]  # whether the user has an event since training


def get_scorable_mask(agent: Agent, states: State) -> Bool[np.ndarray, " n"]:
    """Marks the `states` that `agent` can score. With implicit feedback, its head needs a non-empty history."""
    has_history = (states.items > 0).any(axis=1)
    return has_history | (agent.head.feedback_type != "choice")


@dataclass(frozen=True, eq=False, repr=False)
class Predictor:
    """Computes slates and predictions. It only references its fields, and derives everything else on first use."""

    log: Log  # the training events
    catalogue: Catalogue
    states: State  # the precomputed states: of all users or, in a very large log, of the most active
    rules: EligibilityRules
    agent: Agent
    agent_name: str
    index: ANNIndex | None = None

    @cached_property
    def last_event_times(self) -> Float[np.ndarray, " users"]:
        """The time of each user's last training event, in seconds since 1970."""
        events = self.log.events
        last_rows = np.flatnonzero(events.get_last_event_mask())
        times = np.zeros(self.log.users.size)
        times[events.user[last_rows]] = events.time[last_rows]
        return times

    @cached_property
    def like_counts(self) -> Int[np.ndarray, " items"]:
        """Each item's number of likes in training."""
        events = self.log.events
        is_liked = events.reward > self.rules.like_threshold
        return np.bincount(events.item[is_liked], minlength=self.catalogue.n_items)

    @cached_property
    def items_by_like_count(self) -> Int[np.ndarray, " items"]:
        """All item indices, in descending order of `like_counts`."""
        return np.argsort(-self.like_counts, kind="stable")

    @cached_property
    def median_like_reward(self) -> float:
        """The median reward of the likes in training, or 1 if there are none."""
        rewards = self.log.events.reward
        like_rewards = rewards[rewards > self.rules.like_threshold]
        if not len(like_rewards):
            return 1.0
        return float(np.quantile(like_rewards, 0.5, method="higher"))

    @cached_property
    def fallback_agent(self) -> Agent:
        """The agent that ranks by `like_counts` or, if the model reads item states, by their current like counts."""
        mean_reward_by_outcome = self.agent.head.mean_reward_by_outcome
        is_live = self.catalogue.item_states is not None
        return Myopic(build_most_liked_head(self.like_counts, mean_reward_by_outcome, is_live=is_live))

    @cached_property
    def reads_item_states(self) -> bool:
        """Whether the agent's scores depend on the latest events of all users."""
        return self.log.has_timestamps and self.agent.head.reads_item_states

    @cached_property
    def _training_timeline(self) -> ItemTimeline:
        return ItemTimeline.from_events(self.catalogue, self.log.events, self.agent.head.feedback_type)

    def build_item_timeline(self, recent_events: Events) -> ItemTimeline:
        """Returns the timeline of the training events and `recent_events`."""
        return self._training_timeline.add_events(recent_events.time, recent_events.item, recent_events.reward)

    def mask_unknown_items(self, items: Int[np.ndarray, "..."]) -> Int[np.ndarray, "..."]:
        """Returns `items` with 0 for each index beyond those of the log."""
        return items * (items < self.log.items.size)

    def replace_item_states(self, item_states: ItemStates) -> Predictor:
        """Returns a copy whose catalogue has `item_states`. It shares the values that were derived from the log."""
        for name in _SHARED_PROPERTIES:
            getattr(self, name)
        predictor = copy.copy(self)
        vars(predictor).update(catalogue=self.catalogue.replace_item_states(item_states), _searches_by_agent_id={})
        return predictor

    def advance_item_states(self, recent_events: Events, time: float) -> Predictor:
        """Returns the predictor with the item states that the log and `recent_events` give strictly before `time`."""
        if not self.reads_item_states or (not recent_events.row_count and time > self.log.end_time):
            return self
        timeline = self.build_item_timeline(recent_events)
        return self.replace_item_states(timeline.compute_catalogue_states(self.catalogue.n_items, time))

    def iterate_time_buckets(
        self, recent_events: Events, times: Float[np.ndarray, " n"]
    ) -> Iterator[tuple[Predictor, Int[np.ndarray, " rows"]]]:
        """Yields the predictor for each bucket of the requests at `times`, and the bucket's indices.

        Its item states include those of `recent_events` that precede the bucket.
        """
        if not self.reads_item_states:
            yield self, np.arange(len(times))
            return
        timeline = self.build_item_timeline(recent_events)
        item_count = self.catalogue.n_items
        for rows in split_into_time_buckets(times, item_count):
            yield self.replace_item_states(timeline.compute_catalogue_states(item_count, times[rows[0]])), rows

    @cached_property
    def myopic_agent(self) -> Agent:
        """The agent that ranks by the response head alone. It is `agent` itself if that is myopic."""
        return self.agent.build_myopic_agent()

    @cached_property
    def _searches_by_agent_id(self) -> dict[int, CandidateSearch]:
        # Agents hold arrays, so they are not hashable. Each search references its agent, so no id is reused.
        return {}

    def get_search(self, agent: Agent) -> CandidateSearch:
        """Returns the cached candidate search of `agent`, which is `self.agent`, `myopic_agent` or `fallback_agent`."""
        if id(agent) not in self._searches_by_agent_id:
            index = self._get_candidate_index(agent)
            search = CandidateSearch(agent, self.catalogue, index, allows_repeats=self.rules.allows_repeats)
            self._searches_by_agent_id[id(agent)] = search
        return self._searches_by_agent_id[id(agent)]

    def _get_candidate_index(self, agent: Agent) -> ANNIndex | np.ndarray | None:
        """The ANN index fits only the head that it was built for. The fallback has the same candidates for all."""
        if agent.head is self.agent.head:
            return self.index
        if self.catalogue.n_items > LARGE_CATALOGUE_SIZE:
            return self.items_by_like_count[:FALLBACK_CANDIDATE_COUNT]
        return None

    def get_states(self, users: Int[np.ndarray, " n"]) -> State:
        """Returns the state of each of `users` after their last training event."""
        return get_states(self.catalogue, self.log.events, users, self.states)

    def load_user_batch(self, users: Int[np.ndarray, " n"], recent_events: Events) -> UserBatch:
        """Returns the states and histories of `users`, with their `recent_events` applied.

        An index of `log.users.size` or more denotes a user who has no training events.
        """
        new_events = recent_events.select_users(users)
        histories = self.log.events.select_users(users)
        known_users = np.where(users < self.log.users.size, users, 0)
        states = self.get_states(known_users)
        last_event_times = self.last_event_times[known_users]
        if new_events.row_count:
            states = replay_events(self.catalogue, states, new_events, last_event_times=last_event_times).states
            np.maximum.at(last_event_times, new_events.user, new_events.time)
            histories = merge_histories(histories, new_events)
        has_recent_events = np.bincount(new_events.user, minlength=len(users)) > 0
        return UserBatch(states, last_event_times, histories, has_recent_events)

    def build_requests(
        self,
        user_batch: UserBatch,
        times: Float[np.ndarray, " n"],
        contexts: Int[np.ndarray, "n fields"],
        item_mask: Bool[np.ndarray, " items"] | None = None,
        availability_time: float | None = None,
    ) -> tuple[RequestBatch, EligibilityFunction]:
        """Returns one request for each user of `user_batch`, and the function that gives items' eligibility in them.

        Args:
            user_batch: The requesting users.
            times: Each request's time, in seconds since 1970.
            contexts: Each request's context codes.
            item_mask: The items that the caller allows. None allows all.
            availability_time: The time at which items must be available. The default is each request's time.
        """
        rules = self.rules
        if availability_time is not None:  # it applies even if the log has no timestamps
            rules = rules._replace(availability_periods=self.log.availability_windows)
        histories = user_batch.histories

        def get_eligibility(rows: np.ndarray, candidates: np.ndarray | None) -> np.ndarray:
            starts, counts = histories.get_user_ranges(rows)
            eligibility = rules.get_eligibility(histories, starts, counts, times[rows], candidates, availability_time)
            if item_mask is None:
                return eligibility
            return eligibility * select_item_rows(item_mask, candidates)

        timings = build_request_timing(self.log, times, user_batch.last_event_times, user_batch.has_recent_events)
        return RequestBatch(user_batch.states, timings, contexts), get_eligibility

    def recommend_indices(
        self,
        agent: Agent,
        requests: RequestBatch,
        get_eligibility: EligibilityFunction,
        k: int,
        batch_sizes: tuple[int, ...] | None = None,
    ) -> tuple[Slate, Bool[np.ndarray, " n"]]:
        """Computes a slate of `k` item indices for each of `requests`.

        Args:
            agent: An agent that `get_search` accepts. `fallback_agent` answers the requests that it cannot score.
            requests: The requests.
            get_eligibility: Gives items' eligibility in the requests.
            k: The slate length, which is capped at the catalogue's size.
            batch_sizes: The only batch sizes to use, for a caller that has compiled them in advance.

        Returns:
            The slates, and a mask of those that are personalised by at least one event of the user.
        """
        shape = (len(requests.contexts), min(k, self.catalogue.n_items))
        slates = Slate(np.zeros(shape, np.int32), np.zeros(shape, np.float32))
        is_scorable = get_scorable_mask(agent, requests.states)

        def fill_rows(ranking_agent: Agent, mask: np.ndarray) -> None:
            rows = np.flatnonzero(mask)
            selected_requests = requests if len(rows) == len(mask) else take_rows(requests, rows)
            search = self.get_search(ranking_agent)
            get_row_eligibility = select_eligibility_rows(get_eligibility, rows)
            items, scores = build_slates(search, selected_requests, get_row_eligibility, k, batch_sizes)
            slates.items[rows] = items
            slates.scores[rows] = scores

        if is_scorable.any():
            fill_rows(agent, is_scorable)
        if not is_scorable.all():
            fill_rows(self.fallback_agent, ~is_scorable)
        has_events = requests.states.steps[:, 0] >= 0
        return slates, has_events & is_scorable
