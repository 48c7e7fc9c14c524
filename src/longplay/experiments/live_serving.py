"""Serves a trained model to the users of a live world, and applies their feedback after each tick."""

from typing import cast

import numpy as np
from jaxtyping import Bool, Float, Int

from longplay.agents.online.exploratory_slates import ONLINE_BATCH_SIZE, ExploratorySlates
from longplay.agents.online.loop import OnlineLearningLoop
from longplay.agents.rankers.ranker import Reranker
from longplay.arrays import Events
from longplay.backend.jax_executor import CompiledFunctionCache
from longplay.experiments.world_runner import WORLD_START_TIMESTAMP, build_index_maps
from longplay.inference.slates import build_request_timing, recommend_slate
from longplay.model.model import Model
from longplay.scorers.base import TrainingData
from longplay.state.replay import map_batches, replay_events, take_rows
from longplay.state.types import Catalogue, RequestTiming, State
from longplay.worlds.live import LIVE_LIST_LENGTH, LiveWorld, VisitBatch, concatenate_visits


class FrozenAgentLoop:
    """The interface of `OnlineLearningLoop`, for an agent that does not learn online.

    Args:
        model: The trained model, whose weights stay fixed.
    """

    def __init__(self, model: Model) -> None:
        self.agent = model.agent
        self.catalogue = model.catalogue

    def push_slates(
        self,
        catalogue: Catalogue,
        states: State,
        timings: RequestTiming,
        contexts: Int[np.ndarray, "users fields"],
        item_mask: Bool[np.ndarray, "users items"],
        k: int,
    ) -> ExploratorySlates:
        """Returns a greedy slate of `k` items for each row of `states`, `timings`, `contexts` and `item_mask`."""
        requests = (states, timings, contexts, item_mask)
        call_compiled = CompiledFunctionCache(self.agent, catalogue)

        def recommend_batch(row_indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            return call_compiled(recommend_slate, take_rows(requests, row_indices), k)

        items, scores = map_batches(recommend_batch, len(item_mask), (ONLINE_BATCH_SIZE,))
        return ExploratorySlates(
            items=items,
            scores=scores,
            propensities=np.ones(items.shape),
            explorer_credit=np.zeros(items.shape),
            candidates=items,
        )

    def record_feedback(
        self,
        users: Int[np.ndarray, " users"],
        start_states: State,
        last_event_times: Float[np.ndarray, " users"],
        events: Events,
        explorer_credit: Float[np.ndarray, " events"],
    ) -> State:
        """Returns the users' states after `events`.

        `start_states` and `last_event_times` precede the events. `users` and `explorer_credit` are unused.
        """
        replay = replay_events(
            self.catalogue, start_states, events, last_event_times=last_event_times, batch_size=ONLINE_BATCH_SIZE
        )
        return replay.states

    def run_due_updates(self, now: float) -> None:
        """Does nothing at `now`, as the agent does not learn."""


class LiveServingSession:
    """The state of one model while it serves one live world. Its arrays are indexed by the world's user ids.

    Args:
        model: A model that was trained on the log of `world`.
        data: The model's training data.
        world: The world, which `serve_days` mutates.
        seed: The seed of exploration and online learning.
    """

    def __init__(self, model: Model, data: TrainingData, world: LiveWorld, seed: int) -> None:
        self.log = model.log
        self.world = world
        self.loop: OnlineLearningLoop | FrozenAgentLoop
        if model.agent.learns_online:
            rng = np.random.default_rng([seed, 9])
            self.loop = OnlineLearningLoop(cast(Reranker, model.agent), model.report["chosen"], data, rng)
        else:
            self.loop = FrozenAgentLoop(model)
        self.catalogue = model.catalogue
        self.item_timeline = data.item_timeline if model.predictor.reads_item_states else None

        user_count = len(world.visit_rates)
        self.model_user_indices = self.log.users.encode_exact(np.arange(user_count))
        self.item_maps = build_index_maps(self.log.items, len(world.topics))
        self.states = model.predictor.get_states(self.model_user_indices)
        self.last_event_times = model.predictor.last_event_times[self.model_user_indices]
        self.explorer_credit = np.zeros((user_count, LIVE_LIST_LENGTH))  # of each user's latest list

    def serve_days(self, day_count: float) -> VisitBatch:
        """Runs the world for `day_count` simulated days, and returns all of the visits."""
        visits_by_tick = []
        for visits in self.world.run_ticks(self._recommend_lists, day_count):
            self._record_feedback(visits)
            visits_by_tick.append(visits)
        return concatenate_visits(iter(visits_by_tick))

    def _recommend_lists(self, users: Int[np.ndarray, " users"]) -> Int[np.ndarray, "users slots"]:
        now = WORLD_START_TIMESTAMP + self.world.now
        self.loop.run_due_updates(now)
        catalogue = self.catalogue
        if self.item_timeline is not None:
            catalogue = catalogue.replace_item_states(
                self.item_timeline.compute_catalogue_states(catalogue.n_items, now)
            )
        timings = build_request_timing(
            self.log, np.full(len(users), now), self.last_event_times[users], np.zeros(len(users), bool)
        )
        model_to_world = self.item_maps.model_to_world
        item_mask = self.world.build_item_mask(users)[:, model_to_world] & (model_to_world >= 0)
        slates = self.loop.push_slates(
            catalogue,
            take_rows(self.states, users),
            timings,
            self._build_contexts(len(users)),
            item_mask,
            LIVE_LIST_LENGTH,
        )
        self.explorer_credit[users] = slates.explorer_credit
        return model_to_world[slates.items]

    def _record_feedback(self, visits: VisitBatch) -> None:
        visit_indices, slots = visits.is_viewed.nonzero()
        if len(visit_indices) == 0:
            return
        events = Events(
            user=visit_indices.astype(np.int32),
            item=self.item_maps.world_to_model[visits.items[visit_indices, slots]],
            reward=visits.rewards[visit_indices, slots],
            time=WORLD_START_TIMESTAMP + visits.times[visit_indices, slots],
            is_visit_start=slots == 0,
            is_same_page=np.zeros(len(slots), bool),
            context=self._build_contexts(len(slots)),
        )
        if self.item_timeline is not None:
            self.item_timeline = self.item_timeline.add_events(events.time, events.item, events.reward)
        event_users = visits.users[visit_indices]
        next_states = self.loop.record_feedback(
            self.model_user_indices[visits.users],
            take_rows(self.states, visits.users),
            self.last_event_times[visits.users],
            events,
            self.explorer_credit[event_users, slots],
        )
        for state_field, next_values in zip(self.states, next_states, strict=True):
            state_field[visits.users] = next_values
        self.last_event_times[event_users] = events.time

    def _build_contexts(self, row_count: int) -> Int[np.ndarray, "rows fields"]:
        return np.tile(self.log.default_context, (row_count, 1))
