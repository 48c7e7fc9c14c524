"""One trial of `tune`: training on the earlier part of a log, and evaluation on the later part."""

import dataclasses
import math
from typing import Any, NamedTuple

import numpy as np

from longplay.arrays import Events
from longplay.errors import InputError
from longplay.evaluation.evaluator import EvaluatedPolicy, Evaluator
from longplay.evaluation.metrics.top_k import compute_ranking_metrics
from longplay.inference.predictions import predict_logged_rewards
from longplay.logs.capabilities import infer_log_feedback_type
from longplay.logs.incremental.reader import NewEvents
from longplay.logs.log import Log
from longplay.logs.splits import sample_rows_by_user, split_by_time
from longplay.model.model import Model
from longplay.settings import get_agent_spec
from longplay.training.trainer import Trainer

TUNING_VALIDATION_FRACTION = 0.15
MAX_TUNING_EVENTS = 100_000
TUNING_TOP_K = 10
NDCG_METRIC = f"ndcg@{TUNING_TOP_K}"
MIN_PROBABILITY = 1e-7  # keeps the log loss finite


class TuningSplit(NamedTuple):
    """The data that all trials share. A trial takes its own validation events out of `training_log`."""

    training_log: Log
    later_events: Events
    evaluated_rows: np.ndarray  # a sample of the users of `later_events`
    metric: str

    @classmethod
    def from_log(cls, log: Log, agent: str) -> TuningSplit:
        """Splits `log` by time, and chooses the metric for `agent`.

        Raises:
            InputError: If the later part has no event that the metric can use.
        """
        feedback_type, like_threshold, _ = infer_log_feedback_type(log)
        if feedback_type == "choice" or get_agent_spec(agent).is_tuned_by_ranking:
            metric = NDCG_METRIC
        elif feedback_type == "binary":
            metric = "log_loss"
        else:
            metric = "squared_error"

        validation_mask = split_by_time(log.events, TUNING_VALIDATION_FRACTION, has_timestamps=log.has_timestamps)
        min_reward = like_threshold if metric == NDCG_METRIC else -np.inf
        if not (log.events.reward[validation_mask] > min_reward).any():
            raise InputError("The log has no later events with a like to evaluate a trial on. Use a longer log.")

        training_events = log.events.take(~validation_mask)
        impressions = None if log.impressions is None else log.impressions.take(np.flatnonzero(~validation_mask))
        end_time = float(training_events.time.max())
        training_log = dataclasses.replace(log, events=training_events, impressions=impressions, end_time=end_time)
        later_events = log.events.take(validation_mask)
        return cls(training_log, later_events, sample_rows_by_user(later_events, MAX_TUNING_EVENTS, 0), metric)

    def compute_metric_values(self, model: Model) -> tuple[np.ndarray, np.ndarray]:
        """Returns the metric of `model` for each user (NDCG) or event (a loss), and the user of each value."""
        events = self.later_events.take(self.evaluated_rows)
        is_liked = events.reward > model.rules.like_threshold

        if self.metric == NDCG_METRIC:
            policy = EvaluatedPolicy.from_predictor(model.predictor, self.later_events, self.evaluated_rows)
            evaluator = Evaluator({"trial": policy}, NewEvents(events, model.log.users.names.clear()), {}, TUNING_TOP_K)
            (ranked_lists,) = evaluator.ranked_lists.values()
            liking_users = policy.events.user[is_liked]
            ndcg = compute_ranking_metrics(ranked_lists, liking_users, events.item[is_liked], TUNING_TOP_K)["ndcg"]
            return ndcg, np.arange(len(ndcg))

        predictions = predict_logged_rewards(model.predictor, self.later_events, self.evaluated_rows)
        if self.metric == "log_loss":
            like_probabilities = predictions / float(model.catalogue.reward_scale)
            outcome_probabilities = np.where(is_liked, like_probabilities, 1 - like_probabilities)
            return -np.log(outcome_probabilities.clip(MIN_PROBABILITY)), events.user
        return (predictions - events.reward) ** 2, events.user


class TrialResult(NamedTuple):
    """The output of `TuningSplit.compute_metric_values`, or the reason that a trial failed."""

    metric_values: np.ndarray = np.zeros(0)
    users: np.ndarray = np.zeros(0, int)
    error_message: str | None = None

    @property
    def mean_value(self) -> float | None:
        """The mean of the metric, or None after a failure."""
        return None if self.error_message else float(self.metric_values.mean())

    def compute_loss(self, metric: str) -> float:
        """Returns the value of `metric` to minimise. A failure is infinite, so that the search avoids its region."""
        if self.mean_value is None:
            return math.inf
        return -self.mean_value if metric == NDCG_METRIC else self.mean_value


def run_trial(split: TuningSplit, agent: str, seed: int, overrides: dict[str, Any]) -> TrialResult:
    """Trains `agent` from `seed` with the settings `overrides`, and evaluates it on `split`."""
    settings = split.training_log.settings.apply_overrides(overrides)
    log = dataclasses.replace(split.training_log, settings=settings)
    try:
        model = Trainer(log, seed).train(agent)
        metric_values, users = split.compute_metric_values(model)
    except InputError as error:  # such as divergence
        return TrialResult(error_message=str(error))
    if not np.isfinite(metric_values).all():
        return TrialResult(error_message="Training diverged.")
    return TrialResult(metric_values, users)
