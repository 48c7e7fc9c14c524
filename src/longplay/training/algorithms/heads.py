"""Selects a head from the registered scorers, and trains an agent on top of it as a checkpointed stage."""

import dataclasses
from collections.abc import Callable
from typing import Any

from longplay.agents.ann.index import ANNIndex
from longplay.agents.base import Agent
from longplay.report.types import TrainingReport
from longplay.runtime.budget import TimeBudget
from longplay.runtime.checkpoints import run_checkpointed
from longplay.scorers.ensemble import ScorerEnsemble
from longplay.scorers.exposure import correct_for_exposure
from longplay.scorers.fitters import build_scorer_fitters, get_candidate_scorer_names
from longplay.scorers.selection import SelectionResult, select_model
from longplay.settings.algorithms import ModelSelectionConfig
from longplay.training.algorithms.components import build_component_fitters
from longplay.training.job import TrainedAgent, TrainingJob
from longplay.training.report import LongTermFindings, build_training_report

HEAD_BUDGET_FRACTION = 0.35  # for an agent that goes on to learn a policy or a planner


def fit_scorer_head(job: TrainingJob, scorer_name: str, budget: TimeBudget) -> SelectionResult:
    """Returns the head of the registered scorer `scorer_name`, fitted within `budget` unless it is cached."""
    shared = job.shared

    def fit_head() -> SelectionResult:
        fitters = build_scorer_fitters(["popularity", scorer_name], shared.data.settings)
        return select_model(shared.data, shared.validation_mask, scorer_name, job.seed, budget, fitters)

    return shared.get_or_compute(("scorer head", scorer_name), fit_head)


def select_best_head(job: TrainingJob, config: ModelSelectionConfig, name: str, budget: TimeBudget) -> SelectionResult:
    """Returns a head from the candidate scorers and `config.also`, fitted within `budget` unless it is cached.

    With `name="blend"` it is their blend. With `name="myopic"` it is the best of them and of that blend.
    """
    shared = job.shared

    def select_head() -> SelectionResult:
        component_fitters = build_component_fitters(job, config.also, budget.allocate_fraction(0.2))
        validation_mask = shared.ranker_validation_mask if component_fitters else shared.validation_mask
        fitters = build_scorer_fitters(get_candidate_scorer_names(shared.data), shared.data.settings)
        return select_model(shared.data, validation_mask, name, job.seed, budget, fitters | component_fitters)

    selection = shared.get_or_compute(("best head", name, config.also), select_head)
    return correct_for_exposure(selection, config.conservatism)


def train_on_head(
    job: TrainingJob,
    selection: SelectionResult,
    train_agent: Callable[[ScorerEnsemble], tuple[Agent, LongTermFindings]],
) -> TrainedAgent:
    """Calls `train_agent` with the head of `selection`, then builds the report and the index of `job`."""

    def run_stage() -> tuple[Agent, TrainingReport, ANNIndex | None]:
        agent, findings = train_agent(selection.head)
        report = build_training_report(job, selection, findings)
        # The head's scorers have checkpoints of their own, so this one omits them.
        no_head: Any = None
        return dataclasses.replace(agent, head=no_head), report, job.build_index(agent)

    # Under a budget, a resumed run may fit more scorers than the first run did, and select another head.
    stage_name = f"agent on {', '.join(selection.candidate_metrics)}"
    headless_agent, report, ann_index = run_checkpointed(stage_name, run_stage)
    return TrainedAgent(dataclasses.replace(headless_agent, head=selection.head), selection, report, ann_index)
