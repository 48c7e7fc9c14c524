"""Trains a registered agent, and assembles its model and report."""

import dataclasses
from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

from longplay.logs.capabilities import get_no_visit_support_reason
from longplay.logs.log import Log
from longplay.model.model import Model
from longplay.report.text import describe_findings
from longplay.report.types import TrainingReport
from longplay.runtime.budget import TimeBudget
from longplay.runtime.progress import log_progress
from longplay.scorers.selection import SelectionResult
from longplay.settings import get_agent_spec
from longplay.training.algorithms.myopic import fit_scorer_agent
from longplay.training.data import get_model_catalogue
from longplay.training.indexing import attach_tuned_index
from longplay.training.job import TrainingJob
from longplay.training.report_sections import analyse_engagement, evaluate_validation_split
from longplay.training.shared import SharedState, StageCost
from longplay.user_model.oracle import OracleLeaveRule

VALIDATION_FRACTION = 0.1
EVALUATION_COST = StageCost(fixed_seconds=5, seconds_per_million_events=0.5)
FINALISATION_COST = StageCost(fixed_seconds=0.5, seconds_per_million_events=0.8)
UNLIMITED_BUDGET = TimeBudget()


class Trainer:
    """Trains agents on `log` from `seed`, and fits once what they share. `oracle_rule` replaces the stay head."""

    def __init__(self, log: Log, seed: int, oracle_rule: OracleLeaveRule | None = None) -> None:
        self.log = log
        self.seed = seed
        self._shared = SharedState(log, seed, oracle_rule, VALIDATION_FRACTION)
        self.data = self._shared.data
        self.outcomes = self._shared.outcomes

    def train(self, agent_name: str, budget: TimeBudget = UNLIMITED_BUDGET, **overrides: Any) -> Model:
        """Trains the agent `agent_name` within `budget`, without the report's evaluation.

        `overrides` are settings for this agent alone. They do not reach the registered scorers, which agents share.
        """
        model, _ = self._train(agent_name, budget, overrides)
        return model

    def train_and_evaluate(self, agent_name: str, budget: TimeBudget = UNLIMITED_BUDGET) -> Model:
        """Trains the agent `agent_name`, and writes as much of the full report as `budget` allows."""
        model, selection = self._train(agent_name, budget, {})
        log_progress("Writing the report")
        validation_metrics = None
        if budget.remaining_seconds > self._shared.estimate_seconds(EVALUATION_COST):
            validation_metrics = evaluate_validation_split(model, selection)
        report: TrainingReport = {**model.report, "held_out": validation_metrics}
        if not get_no_visit_support_reason(self.log, self.data.feedback_type):
            report.update(analyse_engagement(model, self.data, self.outcomes))
        report["findings"] = describe_findings(report)
        return dataclasses.replace(model, report=report)

    def _train(
        self, agent_name: str, budget: TimeBudget, overrides: Mapping[str, Any]
    ) -> tuple[Model, SelectionResult]:
        spec = get_agent_spec(agent_name)
        settings = self.log.settings.apply_overrides(overrides)
        config = settings.build_config(spec.config_class)
        log = dataclasses.replace(self.log, settings=settings.record_config(config))
        data = self.data._replace(settings=log.settings)
        fitting_budget = budget.subtract_seconds(self._shared.estimate_seconds(FINALISATION_COST))
        job = TrainingJob(agent_name, log, data, self.seed, fitting_budget, self._shared)

        fit_agent = fit_scorer_agent if spec.scorer else spec.import_fit_function()
        trained = fit_agent(job, config)

        report: TrainingReport = {
            "longplay": version("longplay"),
            "agent": agent_name,
            "chosen": trained.chosen_name or agent_name,
            "seed": self.seed,
            **trained.report,
        }
        model = Model(
            log,
            get_model_catalogue(data, trained.agent),
            self._shared.cached_states,
            data.eligibility_rules,
            trained.agent,
            report,
            None,
            trained.selection.hyperparameters,
        )
        return attach_tuned_index(model, trained.ann_index, budget), trained.selection
