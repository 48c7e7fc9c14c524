"""Worlds that change as they run, for agents that keep learning. All of their users and items are generated.

Time moves in ticks. At each, the users who are due ask for one list and go down it until they leave. A world
runs for 28 days: the first 14 write a log, and an agent is evaluated on the rest.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from longplay.arrays import SECONDS_PER_DAY
from longplay.worlds.world import SIMULATION_DAYS, WORLD_STEP_SECONDS

TICK_SECONDS = 1800.0
LIVE_LIST_LENGTH = 10
RANDOM_DRAW_PERIOD = 256  # visits after which a user's random draws repeat
IndexVector = Int[np.ndarray, " n"]
LiveLists = Int[np.ndarray, "n slots"]  # -1 in a slot that was left empty


class VisitBatch(NamedTuple):
    """What some users did with their lists, from one tick on."""

    users: IndexVector
    times: Float[np.ndarray, "n slots"]
    items: LiveLists
    is_viewed: Bool[np.ndarray, "n slots"]
    rewards: Float[np.ndarray, "n slots"]


class LiveWorld(ABC):
    """A run changes it, so each agent gets a copy. Random draws depend only on the user, visit and slot."""

    topics: Int[np.ndarray, " items"]
    item_features: dict[str, np.ndarray]  # the other columns of the items file
    availability: Float[np.ndarray, "items 2"]  # from and until, in seconds since the run began
    event_rewards: tuple[tuple[str, float], ...] = ()  # the reward of each type of event, where the log names them

    def __init__(self, user_count: int, item_count: int, rng: np.random.Generator) -> None:
        self.rng = rng
        self.now = 0.0
        self.visit_rates = np.exp(rng.normal(0, 0.3, user_count))  # visits a day
        # For each slot, a draw for the response and one for leaving. The last row is for the end of the visit.
        self.random_draws = rng.random((user_count, RANDOM_DRAW_PERIOD, LIVE_LIST_LENGTH + 1, 2), np.float32)
        self.visit_counts = np.zeros(user_count, int)
        self.is_seen = np.zeros((user_count, item_count), bool)
        self.next_visit_times = rng.exponential(SECONDS_PER_DAY / self.visit_rates)

    @abstractmethod
    def simulate_response(
        self, users: IndexVector, items: IndexVector, draws: Float[np.ndarray, " n"]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Shows one of `items` to each of `users`, and returns the rewards and the probabilities of leaving.

        `draws` are uniform on [0, 1). The users' states change.
        """

    @abstractmethod
    def end_visits(self, users: IndexVector, draws: Float[np.ndarray, " n"]) -> Float[np.ndarray, " n"]:
        """Ends the visits of `users`, and returns the log of the factor on each one's visit rate."""

    def advance_tick(self) -> None:
        self.now += TICK_SECONDS

    def build_item_mask(self, users: IndexVector) -> Bool[np.ndarray, "n items"]:
        """Marks the items that are available now and that each of `users` has not seen."""
        return ~self.is_seen[users] & (self.availability[:, 0] <= self.now) & (self.now < self.availability[:, 1])

    def simulate_visits(self, users: IndexVector, lists: LiveLists) -> VisitBatch:
        """Each of `users` goes down their row of `lists` until they leave."""
        draws = self.random_draws[users, self.visit_counts[users] % RANDOM_DRAW_PERIOD]
        is_present = np.ones(len(users), bool)
        is_viewed = np.zeros(lists.shape, bool)
        rewards = np.zeros(lists.shape, np.float32)
        for slot in range(LIVE_LIST_LENGTH):
            is_present &= lists[:, slot] >= 0
            is_viewed[:, slot] = is_present
            slot_users = users[is_present]
            slot_items = lists[is_present, slot]
            response_draws, leave_draws = draws[is_present, slot].T
            rewards[is_present, slot], leave_probabilities = self.simulate_response(
                slot_users, slot_items, response_draws
            )
            self.is_seen[slot_users, slot_items] = True
            is_present[is_present] = leave_draws >= leave_probabilities

        end_draws, wait_draws = draws[:, -1].T
        visit_rates = self.visit_rates[users] * np.exp(self.end_visits(users, end_draws))
        wait_seconds = -(SECONDS_PER_DAY * np.log1p(-wait_draws) / visit_rates)
        self.next_visit_times[users] = self.now + 2 * TICK_SECONDS + wait_seconds
        self.visit_counts[users] += 1
        times = self.now + WORLD_STEP_SECONDS * np.indices(lists.shape)[1]
        return VisitBatch(users, times, lists, is_viewed, rewards)

    def run_ticks(
        self, recommend: Callable[[IndexVector], LiveLists], days: float = SIMULATION_DAYS
    ) -> Iterator[VisitBatch]:
        """Yields each tick's visits for `days`. `recommend` is called for a tick only after the last was consumed."""
        for _ in range(round(days * SECONDS_PER_DAY / TICK_SECONDS)):
            due_users = np.flatnonzero(self.next_visit_times <= self.now)
            if len(due_users):
                yield self.simulate_visits(due_users, recommend(due_users))
            self.advance_tick()

    def generate_log(self, days: float = SIMULATION_DAYS) -> VisitBatch:
        """Returns `days` of visits under a policy that ignores users, and prefers some items severalfold."""
        rng = np.random.default_rng(self.rng.integers(2**31))
        item_logits = rng.normal(0, 0.5, len(self.topics))

        def sample_lists(users: IndexVector) -> LiveLists:
            scores = item_logits + rng.gumbel(size=(len(users), len(item_logits)))
            return select_top_lists(np.where(self.build_item_mask(users), scores, -np.inf))

        return concatenate_visits(self.run_ticks(sample_lists, days))


def select_top_lists(scores: Float[np.ndarray, "n items"]) -> LiveLists:
    """Returns each row's best items by `scores`, best first. An item whose score is -inf leaves its slot empty."""
    top_items = np.argpartition(-scores, LIVE_LIST_LENGTH)[:, :LIVE_LIST_LENGTH]
    order = np.argsort(-np.take_along_axis(scores, top_items, 1), kind="stable")
    top_items = np.take_along_axis(top_items, order, 1)
    return np.where(np.take_along_axis(scores, top_items, 1) > -np.inf, top_items, -1)


def concatenate_visits(batches: Iterator[VisitBatch]) -> VisitBatch:
    """Returns `batches` as one, in order."""
    return VisitBatch(*map(np.concatenate, zip(*batches, strict=True)))
