"""The sections of report.json that every training run writes."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from longplay.evaluation.long_term.targeting import measure_hidden_targeting
from longplay.evaluation.long_term.verdict import Verdict, add_hidden_targeting, build_verdict_report
from longplay.evaluation.metrics.ranking import compute_response_metrics
from longplay.report.types import PredictionMetrics, TrainingReport
from longplay.scorers.base import TrainingData
from longplay.scorers.selection import SelectionResult, get_selection_metric
from longplay.training.job import TrainingJob


class LongTermFindings(NamedTuple):
    """What training found about reward beyond the next response."""

    verdict: Verdict | None = None  # None for an agent that does not consider a planner
    user_model_checks: Mapping[str, Any] = {}  # by head: "response", "stay" or "return"
    has_planner: bool = False


def build_training_report(job: TrainingJob, selection: SelectionResult, findings: LongTermFindings) -> TrainingReport:
    """Returns the report's sections for `job`, from the `selection` of its head and its long-term `findings`."""
    log = job.log
    data = job.data
    log_summary = log.summary()

    verdict = findings.verdict
    if verdict is None:
        reason = (
            f"Agent {job.agent_name} was asked for, so no planner was trained. Use --agent auto to compare the two."
        )
        verdict = Verdict("inconclusive", reason)
    chosen_name = "planner" if findings.has_planner else "myopic"
    verdict_report = build_verdict_report(verdict, log.events, log.settings.horizon_days, log_summary, chosen_name)
    if findings.verdict is not None:
        verdict_report = add_hidden_targeting(verdict_report, measure_hidden_targeting(data, job.seed))

    user_model_checks = dict(findings.user_model_checks)
    if data.feedback_type != "choice":
        user_model_checks = {"response": {}} | user_model_checks
        user_model_checks["response"] = _compute_response_checks(data, selection) | user_model_checks["response"]

    metrics = selection.candidate_metrics
    metric_name, metric_sign = get_selection_metric(selection.validation)
    return {
        "verdict": verdict_report,
        "response_head": {
            "name": selection.name,
            "weights": {name: float(weight) for name, weight in selection.head.weights.items()},
            "beats_popularity": metric_sign * metrics[selection.name] >= metric_sign * metrics["popularity"],
        },
        "validation": {
            "events": len(selection.validation.row_indices),
            "measure": metric_name,
            "models": metrics,
        },
        "user_model": user_model_checks,
        "repeats": "allow" if data.eligibility_rules.allows_repeats else "forbid",
        "log": log_summary,
        "settings": log.settings.model_dump(mode="json"),
    }


def _compute_response_checks(data: TrainingData, selection: SelectionResult) -> PredictionMetrics:
    reward_scale = float(data.catalogue.reward_scale) if data.feedback_type == "real" else 1
    rows = selection.validation.row_indices
    page_indices = np.cumsum(~data.events.is_same_page)[rows]
    return compute_response_metrics(
        selection.validation_outputs * reward_scale,
        data.scaled_rewards[rows] * reward_scale,
        data.events.user[rows],
        page_indices,
        binary=data.feedback_type == "binary",
    )
