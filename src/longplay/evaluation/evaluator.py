"""Evaluates several policies, and other systems' lists, on the same held-out events."""

from collections.abc import Mapping
from typing import Any, NamedTuple, cast

import numpy as np
import polars as pl
from jaxtyping import Bool, Float, Int

from longplay.agents.base import Agent
from longplay.arrays import Events, mark_group_starts
from longplay.evaluation.metrics.comparisons import MYOPIC_POLICY, compare_with_baselines
from longplay.evaluation.metrics.ranking import TopKLists, TrainingItemStatistics, compare_lists, compare_predictions
from longplay.evaluation.off_policy.fitted_q import ActionPairs
from longplay.evaluation.off_policy.logged_feedback import (
    LoggedFeedback,
    build_logged_feedback,
    get_low_overlap_reason,
    get_visit_indices,
    group_by_position,
)
from longplay.evaluation.off_policy.policies import evaluate_policies
from longplay.evaluation.policy_replay import PolicyReplay, get_request_contexts, get_static_list_actions
from longplay.inference.predictions import predict_logged_rewards
from longplay.inference.predictor import Predictor, UserBatch
from longplay.inference.slates import select_eligibility_rows
from longplay.logs.capabilities import POSITIVES_ONLY_MESSAGE, get_invalid_visits_reason
from longplay.logs.events.outcomes import compute_visit_outcomes
from longplay.logs.ids import Vocabulary
from longplay.logs.incremental.reader import NewEvents
from longplay.logs.io.rankings import ExternalRankings
from longplay.logs.log import Log
from longplay.logs.splits import sample_rows_by_user
from longplay.report.types import HeldOutReport, OffPolicyReport, PredictionReport
from longplay.state.replay import concatenate_in_order, take_rows

MOST_LIKED_POLICY = "most liked"
ITEM_MEAN_BASELINE = "item's mean"
ITEM_MEAN_PRIOR_EVENT_COUNT = 10
MAX_REPLAYED_EVENTS = 100_000  # for off-policy estimates


class EvaluatedPolicy(NamedTuple):
    """One agent of a predictor, with the evaluated events in that predictor's encoding."""

    predictor: Predictor
    agent: Agent
    user_batch: UserBatch  # the evaluated users, before the evaluated events
    events: Events  # `events.user` indexes `user_batch`
    later_events: Events  # all events since training. An item that the log lacks may have an index beyond its items
    evaluated_rows: Int[np.ndarray, " n"]  # the row of each of `events` in `later_events`

    @classmethod
    def from_predictor(
        cls, predictor: Predictor, later_events: Events, evaluated_rows: Int[np.ndarray, " n"]
    ) -> EvaluatedPolicy:
        """Returns the policy of `predictor`'s agent on the `evaluated_rows` of `later_events`.

        A user's other events before those rows become history, and all of `later_events` advance the item states.
        """
        known_events = later_events._replace(item=predictor.mask_unknown_items(later_events.item))
        first_evaluated_rows = np.full(known_events.user.max() + 1, known_events.row_count)
        np.minimum.at(first_evaluated_rows, known_events.user[evaluated_rows], evaluated_rows)
        is_earlier = np.arange(known_events.row_count) < first_evaluated_rows[known_events.user]
        events = known_events.take(evaluated_rows)
        user_batch = predictor.load_user_batch(
            events.user[events.get_first_event_mask()], known_events.take(is_earlier)
        )
        return cls(predictor, predictor.agent, user_batch, _renumber_users(events), later_events, evaluated_rows)


def _renumber_users(events: Events) -> Events:
    """Returns `events` with their users numbered consecutively from 0."""
    return events._replace(user=np.cumsum(events.get_first_event_mask(), dtype=np.int32) - 1)


def build_model_policies(policy: EvaluatedPolicy) -> dict[str, EvaluatedPolicy]:
    """Returns `policy` with each agent of its predictor, by name: the trained, the myopic and the most-liked agent."""
    predictor = policy.predictor
    agents = {predictor.agent_name: predictor.agent}
    if predictor.myopic_agent is not predictor.agent:
        agents[MYOPIC_POLICY] = predictor.myopic_agent
    agents[MOST_LIKED_POLICY] = predictor.fallback_agent
    return {name: policy._replace(agent=agent) for name, agent in agents.items()}


def get_event_user_ids(log: Log, new_events: NewEvents) -> pl.Series:
    """Returns the user id of each of `new_events`, which were read against `log`."""
    user_ids = pl.concat([log.users.names.alias(""), new_events.unknown_user_ids.alias("")])
    return user_ids.gather(new_events.events.user - 1)


class Evaluator:
    """Computes the held-out sections of a report. The first policy is compared with every other system.

    All systems share one item numbering: that of the first policy's log, followed by the items that it does not know.

    Args:
        policies: The policies, by name.
        new_events: The evaluated events, read against the first policy's log.
        external_rankings: Other systems' lists, by name.
        k: The list length.

    Attributes:
        ranked_lists: Each system's list for each user, as of before the user's first evaluated event.
        missing_list_counts: For each external system, the number of users that it has no list for.
    """

    def __init__(
        self,
        policies: Mapping[str, EvaluatedPolicy],
        new_events: NewEvents,
        external_rankings: Mapping[str, ExternalRankings],
        k: int,
    ) -> None:
        self.policies = policies
        self.k = k
        self.impressions = new_events.impressions
        self._first_policy = next(iter(policies.values()))
        self.predictor = self._first_policy.predictor
        self._unknown_items = self._collect_unknown_items(new_events, external_rankings)

        self.events = _renumber_users(new_events.events)
        if new_events.item_column:
            shared_indices = self._map_to_shared_indices(new_events.item_column.vocabulary)
            self.events = self.events._replace(item=shared_indices[new_events.item_column.indices])
        self.is_first_event = mark_group_starts(self.events.user)
        self.user_count = int(self.is_first_event.sum())
        self.is_liked = self.events.reward > self.predictor.rules.like_threshold

        self.ranked_lists = {name: self._recommend_lists(policy) for name, policy in policies.items()}
        self.missing_list_counts: dict[str, int] = {}
        evaluated_users = Vocabulary(get_event_user_ids(self.predictor.log, new_events).filter(self.is_first_event))
        for name, rankings in external_rankings.items():
            # A user who is not evaluated gets the row -1.
            user_rows = np.r_[0, evaluated_users.encode(rankings.users.vocabulary.names)] - 1
            shared_indices = self._map_to_shared_indices(rankings.items.vocabulary)
            lists = rankings.build_top_k_lists(user_rows, shared_indices, self.user_count, k)
            self.ranked_lists[name] = lists
            self.missing_list_counts[name] = int(np.count_nonzero(~lists.any(axis=1)))

    def _collect_unknown_items(
        self, new_events: NewEvents, external_rankings: Mapping[str, ExternalRankings]
    ) -> Vocabulary:
        known_items = self.predictor.log.items
        id_columns = []
        for policy in self.policies.values():
            if policy.predictor is not self.predictor:
                id_columns.append(policy.predictor.log.items.names)
        if new_events.item_column:
            id_columns.append(new_events.item_column.vocabulary.names)
        for rankings in external_rankings.values():
            id_columns.append(rankings.items.vocabulary.names)
        id_columns.append(known_items.names.clear())  # so that there is at least one column
        item_ids = Vocabulary.from_columns(*id_columns).names
        return Vocabulary(item_ids.filter(known_items.encode(item_ids) == 0), is_sorted=True)

    def _map_to_shared_indices(self, items: Vocabulary) -> Int[np.ndarray, " items"]:
        """Returns the shared index of each index of `items`."""
        known_items = self.predictor.log.items
        if items is known_items:
            return np.arange(known_items.size, dtype=np.int32)
        known_indices = known_items.encode(items.names)
        appended_indices = known_items.size - 1 + self._unknown_items.encode_exact(items.names)
        return np.r_[0, np.where(known_indices > 0, known_indices, appended_indices)].astype(np.int32)

    def _recommend_lists(self, policy: EvaluatedPolicy) -> TopKLists:
        predictor = policy.predictor
        first_rows = np.flatnonzero(self.is_first_event)
        times = policy.events.time[first_rows]
        contexts = get_request_contexts(predictor.log, policy.events, first_rows)
        requests, get_eligibility = predictor.build_requests(policy.user_batch, times, contexts)
        bucket_items = []
        bucket_rows = []
        for bucket_predictor, rows in predictor.iterate_time_buckets(policy.later_events, times):
            get_row_eligibility = select_eligibility_rows(get_eligibility, rows)
            slates, _ = bucket_predictor.recommend_indices(
                policy.agent, take_rows(requests, rows), get_row_eligibility, self.k
            )
            bucket_items.append(slates.items)
            bucket_rows.append(rows)
        items = concatenate_in_order(bucket_items, np.concatenate(bucket_rows))
        items = self._map_to_shared_indices(predictor.log.items)[items]
        return np.pad(items, ((0, 0), (0, self.k - items.shape[1])))

    def count_out_of_order_events(self) -> int:
        """Returns the number of evaluated events that are older than the last event in their user's history."""
        last_event_times = self._first_policy.user_batch.last_event_times
        return int(np.sum(self.events.time < last_event_times[self.events.user]))

    def evaluate_ranking(self) -> HeldOutReport:
        """Returns the ranking metrics of `ranked_lists` on the evaluated likes."""
        log = self.predictor.log
        item_statistics = TrainingItemStatistics.from_events(
            log.events,
            log.events.reward > self.predictor.rules.like_threshold,
            np.asarray(self.predictor.catalogue.tags),
            log.items.size + self._unknown_items.size - 1,
        )
        history_lengths = np.bincount(self._first_policy.user_batch.histories.user, minlength=self.user_count)
        likes = self.events.take(self.is_liked)
        report: dict[str, Any] = {
            "evidence": "held-out events",
            "events": self.events.row_count,
            "users": self.user_count,
            "k": self.k,
        }
        if self.missing_list_counts:
            report["users_with_no_list"] = self.missing_list_counts
        report.update(compare_lists(self.ranked_lists, likes, history_lengths, item_statistics, self.k))
        return cast(HeldOutReport, report)

    def evaluate_predictions(self) -> PredictionReport:
        """Returns the accuracy of event-by-event predictions, for each predictor trained on explicit feedback."""
        is_binary = self.predictor.agent.head.feedback_type == "binary"
        predictions = {}
        for name, policy in self.policies.items():
            predictor = policy.predictor
            if policy.agent is not predictor.agent or policy.agent.head.feedback_type == "choice":
                continue
            rewards = predict_logged_rewards(predictor, policy.later_events, policy.evaluated_rows)
            predictions[name] = rewards / float(predictor.catalogue.reward_scale) if is_binary else rewards
        log = self.predictor.log
        item_means = compute_item_mean_rewards(log.events, log.items.size)
        predictions[ITEM_MEAN_BASELINE] = item_means[self.predictor.mask_unknown_items(self.events.item)]
        outcomes = self.is_liked if is_binary else self.events.reward
        pages = np.cumsum(self.is_first_event | ~self.events.is_same_page)
        return compare_predictions(predictions, outcomes, self.events.user, pages, binary=is_binary)

    def evaluate_off_policy(self, max_events: int = MAX_REPLAYED_EVENTS) -> OffPolicyReport:
        """Returns off-policy estimates for each system, from a sample of users with about `max_events` in total."""
        if self.predictor.agent.head.feedback_type == "choice":
            return {"declined": POSITIVES_ONLY_MESSAGE}
        rows = sample_rows_by_user(self.events, max_events, 0)
        events = self.events.take(rows)
        impressions = None
        if self.impressions is not None:
            order, events, impressions = group_by_position(events, self.impressions.take(rows))
            rows = rows[order]
        feedback = build_logged_feedback(events, impressions, self._mark_complete_visits(events))
        feedback = feedback._replace(no_visits_reason=get_invalid_visits_reason(events, self.predictor.log.columns))
        report: OffPolicyReport = {
            "propensities": "estimated" if feedback.has_estimated_propensities else "logged",
            "events": events.row_count,
        }
        low_overlap_reason = get_low_overlap_reason(feedback)
        if low_overlap_reason:
            report["declined"] = low_overlap_reason
        else:
            report.update(evaluate_policies(feedback, self._build_action_pairs(rows, feedback)))
        return report

    def _mark_complete_visits(self, events: Events) -> Bool[np.ndarray, " n"]:
        """Marks those of `events` whose visit both starts and ends within them."""
        log = self.predictor.log
        end_time = self.events.time.max() if log.has_timestamps else None
        outcomes = compute_visit_outcomes(events, end_time=end_time, gap_seconds=60 * log.settings.visit_gap_minutes)
        visit_indices = get_visit_indices(events)
        has_start = np.bincount(visit_indices, events.is_visit_start) > 0
        has_end = np.bincount(visit_indices, outcomes.has_left) > 0
        return (has_start & has_end)[visit_indices]

    def _build_action_pairs(self, rows: Int[np.ndarray, " n"], feedback: LoggedFeedback) -> dict[str, ActionPairs]:
        """Returns each system's actions beside the logged ones. `rows` locates `feedback` in the evaluated events."""
        logged_events = feedback.events
        replays: dict[Predictor, PolicyReplay] = {}
        target_actions = {}
        for name, (predictor, agent, user_batch, events, later_events, _) in self.policies.items():
            if predictor not in replays:
                encoded_events = logged_events._replace(item=events.item[rows], context=events.context[rows])
                replays[predictor] = PolicyReplay(predictor, user_batch, encoded_events)
            actions = replays[predictor].compute_target_actions(agent, feedback.impressions, later_events)
            target_actions[name] = self._map_to_shared_indices(predictor.log.items)[actions]
        for name in self.missing_list_counts:  # it has every external system
            target_actions[name] = get_static_list_actions(self.ranked_lists[name], logged_events, feedback.impressions)

        # Column 0 is the logged action.
        items = np.column_stack([logged_events.item, *target_actions.values()])
        features = replays[self.predictor].compute_action_features(self.predictor.mask_unknown_items(items))
        action_pairs = {}
        for column, name in enumerate(target_actions, start=1):
            action_pairs[name] = ActionPairs(items[:, [0, column]], features[:, [0, column]])
        return action_pairs


def compute_item_mean_rewards(events: Events, item_count: int) -> Float[np.ndarray, " items"]:
    """Returns the mean reward in `events` of each of `item_count` items, shrunk towards the overall mean."""
    reward_sums = np.bincount(events.item, events.reward, minlength=item_count)
    event_counts = np.bincount(events.item, minlength=item_count)
    prior_sum = ITEM_MEAN_PRIOR_EVENT_COUNT * events.reward.mean()
    return (reward_sums + prior_sum) / (event_counts + ITEM_MEAN_PRIOR_EVENT_COUNT)


def add_comparisons(result: HeldOutReport) -> HeldOutReport:
    """Returns a copy of `result` with the section "comparisons"."""
    return {**result, "comparisons": compare_with_baselines(result)}
