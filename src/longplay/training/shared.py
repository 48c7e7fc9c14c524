"""The data and fitted parts that all agents trained on one log from one seed share."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from longplay.agents.rankers.training_rows import MAX_RANKER_ROWS
from longplay.logs.events.outcomes import censor_capped_visits, compute_visit_outcomes
from longplay.logs.log import Log
from longplay.logs.splits import split_by_time
from longplay.scorers.item_appeal import add_item_appeals
from longplay.state.replay import build_cached_states, get_states
from longplay.state.types import State
from longplay.training.data import prepare_training_data
from longplay.training.indexing import estimate_indexing_seconds
from longplay.user_model.oracle import OracleLeaveRule


class StageCost(NamedTuple):
    """The time on 2 cores of a stage that cannot be interrupted."""

    fixed_seconds: float
    seconds_per_million_events: float
    max_events: float = np.inf  # the number of events that it reads at most


class SharedState:
    """The arrays of `log`, its validation split, and a cache of the parts that several agents can reuse.

    Args:
        log: The training log.
        seed: The seed of every random stream.
        oracle_rule: A world's true leave rule, which replaces the stay head.
        validation_fraction: The fraction of events that is held out for model selection.
    """

    def __init__(self, log: Log, seed: int, oracle_rule: OracleLeaveRule | None, validation_fraction: float) -> None:
        self.log = log
        self.seed = seed
        self.oracle_rule = oracle_rule
        self.validation_fraction = validation_fraction
        self.data = prepare_training_data(log)
        self.data = add_item_appeals(self.data, ~self.validation_mask)
        end_time = log.end_time if log.has_timestamps else None
        visit_gap_seconds = log.settings.visit_gap_minutes * 60
        outcomes = compute_visit_outcomes(self.data.events, end_time=end_time, gap_seconds=visit_gap_seconds)
        self.outcomes, self.step_cap = censor_capped_visits(self.data.events, outcomes)
        self._cache: dict[Any, tuple[Any, Any]] = {}

    @cached_property
    def cached_states(self) -> State:
        """The states at the end of the log that a model stores."""
        return build_cached_states(self.data.catalogue, self.log.events)

    def get_states(self, users: np.ndarray) -> State:
        """Returns the state of each of `users` at the end of the log."""
        return get_states(self.data.catalogue, self.log.events, users, self.cached_states)

    @cached_property
    def validation_mask(self) -> np.ndarray:
        """Marks the held-out events of `data`."""
        events = self.data.events
        mask = split_by_time(events, self.validation_fraction, has_timestamps=self.log.has_timestamps)
        if mask.any():
            return mask
        # Every user has one event and none is later than another, so any subset is valid.
        return np.arange(len(mask)) % round(1 / self.validation_fraction) == 0

    @cached_property
    def ranker_validation_mask(self) -> np.ndarray:
        """A smaller `validation_mask` on a long log: rankers read only the latest rows, and need most for training."""
        fraction = self.validation_fraction * MAX_RANKER_ROWS / self.data.events.row_count
        if fraction >= self.validation_fraction:
            return self.validation_mask
        mask = split_by_time(self.data.events, fraction, has_timestamps=self.log.has_timestamps)
        return mask if mask.any() else self.validation_mask

    def get_or_compute[T](self, slot: Any, compute: Callable[[], T], key: Any = None) -> T:
        """Returns the value cached in `slot` if it was computed for `key`. Otherwise it caches `compute()` there."""
        if slot not in self._cache or self._cache[slot][0] != key:
            self._cache.pop(slot, None)  # frees the old value's memory first
            self._cache[slot] = (key, compute())
        return self._cache[slot][1]

    def estimate_seconds(self, cost: StageCost) -> float:
        """Returns the time of a stage with `cost` on this log. Each stage also builds an index, if one is needed."""
        event_count = min(self.log.events.row_count, cost.max_events)
        stage_seconds = cost.fixed_seconds + cost.seconds_per_million_events * event_count / 1e6
        return stage_seconds + estimate_indexing_seconds(self.data)
