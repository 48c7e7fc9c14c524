"""Trains the planner with its user model, and evaluates whether it beats the myopic agent."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from longplay.agents.base import Agent
from longplay.agents.planner.planner import Planner
from longplay.agents.planner.policy_iteration import create_planner, run_policy_iteration
from longplay.agents.planner.rollouts import RolloutStartStates
from longplay.evaluation.long_term.corrections import ReweightedEvents, fit_reward_correction
from longplay.evaluation.long_term.lift import LiftJudges, simulate_lift
from longplay.evaluation.long_term.verdict import (
    Verdict,
    add_response_lift,
    build_lift_verdict,
    build_no_effect_verdict,
    is_clear_gain,
)
from longplay.logs.capabilities import get_no_visit_support_reason
from longplay.logs.splits import assign_user_folds
from longplay.nets.layers import Standardiser, to_device_float32
from longplay.runtime.budget import TimeBudget
from longplay.runtime.progress import log_progress
from longplay.scorers.ensemble import ScorerEnsemble
from longplay.scorers.selection import SelectionResult
from longplay.settings.algorithms import PlannerConfig
from longplay.state.replay import take_rows
from longplay.training.algorithms.heads import HEAD_BUDGET_FRACTION, select_best_head, train_on_head
from longplay.training.algorithms.myopic import build_myopic_agent
from longplay.training.algorithms.response_planning import plan_for_responses
from longplay.training.indexing import build_index_if_needed
from longplay.training.job import TrainedAgent, TrainingJob
from longplay.training.report import LongTermFindings
from longplay.training.report_sections import format_tag_labels
from longplay.training.shared import StageCost
from longplay.user_model.controls import ENGAGEMENT_MEMBER_COUNT
from longplay.user_model.engagement import EngagementModel, fit_engagement_model
from longplay.user_model.features import MAX_ENGAGEMENT_ROWS, EngagementRows, build_engagement_rows
from longplay.user_model.oracle import OracleLeaveRule, OracleStayHead
from longplay.user_model.return_time import create_default_return_fit

PLANNING_COST = StageCost(fixed_seconds=20, seconds_per_million_events=45, max_events=MAX_ENGAGEMENT_ROWS)
MIN_HEAD_SECONDS = 8  # `auto` plans only if this much is left for its head
BUDGET_EXHAUSTED_REASON = "The budget ran out before the planner could be evaluated. Give it more time."
EFFECT_NAME_BY_HEAD = {"stay": "leaving", "return": "returning"}


def fit_planner(job: TrainingJob, config: PlannerConfig) -> TrainedAgent:
    """Trains `planner`, which is returned whatever the verdict."""
    inconclusive_reason = get_no_visit_support_reason(job.log, job.data.feedback_type)
    selection = select_best_head(job, config, "myopic", job.budget.allocate_fraction(HEAD_BUDGET_FRACTION))
    train_for_engagement = partial(_train_planner, job, config, selection, inconclusive_reason, is_required=True)
    return train_on_head(job, selection, partial(_add_lookahead, job, config, selection, train_for_engagement))


def fit_auto(job: TrainingJob, config: PlannerConfig) -> TrainedAgent:
    """Trains `auto`: the planner if the log shows that it is better, and otherwise the myopic agent."""
    planning_seconds = job.shared.estimate_seconds(PLANNING_COST)
    inconclusive_reason = get_no_visit_support_reason(job.log, job.data.feedback_type)
    if not inconclusive_reason and job.budget.remaining_seconds < planning_seconds + MIN_HEAD_SECONDS:
        inconclusive_reason = BUDGET_EXHAUSTED_REASON

    if inconclusive_reason and job.shared.oracle_rule is None:
        selection = select_best_head(job, config, "myopic", job.budget)
        train_for_engagement = partial(_skip_planner, job, config, inconclusive_reason)
    else:
        head_budget = min(
            job.budget.allocate_fraction(HEAD_BUDGET_FRACTION),
            job.budget.subtract_seconds(planning_seconds),
            key=lambda budget: budget.deadline,
        )
        selection = select_best_head(job, config, "myopic", head_budget)
        train_for_engagement = partial(_train_planner, job, config, selection, inconclusive_reason, is_required=False)
    trained = train_on_head(job, selection, partial(_add_lookahead, job, config, selection, train_for_engagement))
    return trained._replace(chosen_name="myopic" if trained.agent.is_myopic else "planner")


def _skip_planner(
    job: TrainingJob, config: PlannerConfig, inconclusive_reason: str, head: ScorerEnsemble
) -> tuple[Agent, LongTermFindings]:
    return build_myopic_agent(job, config, head), LongTermFindings(Verdict("inconclusive", inconclusive_reason))


def _add_lookahead(
    job: TrainingJob,
    config: PlannerConfig,
    selection: SelectionResult,
    train_for_engagement: Callable[[ScorerEnsemble], tuple[Agent, LongTermFindings]],
    head: ScorerEnsemble,
) -> tuple[Agent, LongTermFindings]:
    """Returns the agent of `train_for_engagement`, which also plans for later responses if that is clearly better."""
    agent, findings = train_for_engagement(head)
    plan = None if job.shared.oracle_rule is not None else plan_for_responses(job, config, selection)
    if plan is None:
        return agent, findings
    findings = findings._replace(user_model_checks={**findings.user_model_checks, "response": plan.check})
    if plan.planner is None or plan.lift is None:
        return agent, findings
    assert findings.verdict is not None
    topic_names = format_tag_labels(job.log, np.arange(len(plan.lift.topic_shifts)) + 1)
    verdict = add_response_lift(findings.verdict, plan.lift, topic_names)
    if not is_clear_gain(plan.lift.interval):
        return agent, findings._replace(verdict=verdict)
    if isinstance(agent, Planner) and findings.verdict.long_term == "better":
        agent = dataclasses.replace(agent, lookahead=plan.planner.lookahead)
    else:
        agent = plan.planner
    return agent, findings._replace(verdict=verdict, has_planner=True)


def _train_planner(
    job: TrainingJob,
    config: PlannerConfig,
    selection: SelectionResult,
    inconclusive_reason: str | None,
    head: ScorerEnsemble,
    *,
    is_required: bool,
) -> tuple[Agent, LongTermFindings]:
    """Returns the planner if it `is_required` or better, and otherwise the myopic agent.

    `inconclusive_reason` says why the log cannot evaluate a planner, if it cannot.
    """
    data = job.data
    rng = np.random.default_rng([job.seed, 1])
    start_states = RolloutStartStates(data, config, job.shared.get_states, job.log.default_context, job.shared.step_cap)
    if job.shared.oracle_rule is not None:
        return _train_oracle_planner(job, start_states, head, job.shared.oracle_rule, rng)

    log_progress("Learning why users leave and return")
    folds = assign_user_folds(data.events, 2 * ENGAGEMENT_MEMBER_COUNT, job.seed)
    rows = build_engagement_rows(data, job.shared.outcomes, folds, rng)
    engagement_model, checks = fit_engagement_model(data, rows, rng, job.budget.allocate_fraction(0.25))
    checks["stay"]["step_cap"] = job.shared.step_cap
    planner = create_planner(start_states, head, engagement_model, rng)
    if is_required or (engagement_model.has_item_effects and not inconclusive_reason):
        start_states = _attach_rollout_index(start_states, planner, job.seed)

    if inconclusive_reason:
        verdict = Verdict("inconclusive", inconclusive_reason)
    elif not engagement_model.has_item_effects:
        verdict = build_no_effect_verdict(checks)
    elif job.budget.remaining_seconds <= 0:
        verdict = Verdict("inconclusive", BUDGET_EXHAUSTED_REASON)
    else:
        planner, verdict = _evaluate_on_split_users(job, selection, planner, start_states, rows, checks, rng)

    if not is_required and verdict.long_term != "better":
        return planner.build_myopic_agent(), LongTermFindings(verdict, checks)
    log_progress("Learning the planner's values")
    planner = run_policy_iteration(planner, start_states, np.unique(rows.user), rng, job.budget)
    return planner, LongTermFindings(verdict, checks, has_planner=True)


def _attach_rollout_index(start_states: RolloutStartStates, planner: Planner, seed: int) -> RolloutStartStates:
    """Indexes without item effects, which would leak the evaluation users' behaviour to the evaluated planner."""
    ungated_model = planner.engagement_model.replace_item_effect_gates(to_device_float32(0), to_device_float32(0))
    indexed_planner = dataclasses.replace(planner, engagement_model=ungated_model)
    data = start_states.data
    ann_index = build_index_if_needed(indexed_planner, data, start_states.get_states, data.events.time.max(), seed)
    return start_states._replace(ann_index=ann_index)


def _evaluate_on_split_users(
    job: TrainingJob,
    selection: SelectionResult,
    planner: Planner,
    start_states: RolloutStartStates,
    rows: EngagementRows,
    checks: dict[str, Any],
    rng: np.random.Generator,
) -> tuple[Planner, Verdict]:
    """Trains a planner on half of the users, and simulates its lift in an engagement model of the other half.

    That planner has the head of `selection` from before its refit, so that the validation events can judge its rewards.

    Returns:
        `planner` with the value function that was learned on the way, and the verdict.
    """
    log_progress("Trying a planner from half of the users in a model of the other half")
    full_model = planner.engagement_model

    def fit_half(half_rows: EngagementRows) -> tuple[EngagementModel, dict[str, Any]]:
        budget = job.budget.allocate_fraction(0.15)
        half_model, half_checks = fit_engagement_model(job.data, half_rows, rng, budget, run_permutation_test=False)
        stay_gate = full_model.stay_head.item_effect_gate
        return_gate = full_model.return_head.item_effect_gate
        return half_model.replace_item_effect_gates(stay_gate, return_gate), half_checks

    is_training_row = rows.fold < ENGAGEMENT_MEMBER_COUNT
    training_rows = take_rows(rows, is_training_row)
    evaluation_rows = take_rows(rows, ~is_training_row)
    training_model, _ = fit_half(training_rows)
    evaluation_model, evaluation_checks = fit_half(evaluation_rows)

    trial_head = dataclasses.replace(planner.head, members=planner.head.members | selection.validation_head.members)
    half_planner = dataclasses.replace(planner, head=trial_head, engagement_model=training_model)
    training_users = np.unique(training_rows.user)
    half_planner = run_policy_iteration(
        half_planner, start_states, training_users, rng, job.budget.allocate_fraction(0.4)
    )
    reweighted_events = ReweightedEvents.from_selection(selection, job.log.impressions, job.shared.outcomes)
    judges = LiftJudges(evaluation_model, full_model, fit_reward_correction(selection), reweighted_events)
    evaluation_users = rng.permutation(np.unique(evaluation_rows.user))
    lift = simulate_lift(half_planner, judges, start_states, evaluation_users, job.seed)

    effect_names = [name for head_name, name in EFFECT_NAME_BY_HEAD.items() if checks[head_name]["items_matter"]]
    verdict = build_lift_verdict(lift, effect_names, evaluation_checks)
    return dataclasses.replace(half_planner, head=planner.head, engagement_model=full_model), verdict


def _train_oracle_planner(
    job: TrainingJob,
    start_states: RolloutStartStates,
    head: ScorerEnsemble,
    oracle_rule: OracleLeaveRule,
    rng: np.random.Generator,
) -> tuple[Planner, LongTermFindings]:
    """Trains the planner with a world's true leave rule instead of a stay head."""
    data = job.data
    single_fold = np.zeros(data.events.row_count, int)
    rows = build_engagement_rows(data, job.shared.outcomes, single_fold, rng)
    history_scaler = Standardiser.from_rows(np.pad(rows.history_features, ((0, 0), (0, 1))))
    stay_head = OracleStayHead(oracle_rule, history_scaler)
    engagement_model = EngagementModel(stay_head, create_default_return_fit(data, rows).head)
    planner = create_planner(start_states, head, engagement_model, rng)
    world_users = np.flatnonzero(np.asarray(oracle_rule.world_user_indices) >= 0)
    planner = run_policy_iteration(planner, start_states, world_users, rng, TimeBudget())
    verdict = Verdict("inconclusive", "The planner was told the leave rule.")
    return planner, LongTermFindings(verdict, has_planner=True)
