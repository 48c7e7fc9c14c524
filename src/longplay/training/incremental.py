"""`train --from`: updates a model with later events, users and items, and keeps the choices of its full run."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from functools import partial
from importlib.metadata import version

import jax
import numpy as np

from longplay.logs.capabilities import infer_log_feedback_type
from longplay.logs.incremental.catalogue_growth import MergedLog
from longplay.logs.log import Log
from longplay.model.catalogue_update import CatalogueUpdater
from longplay.model.model import Model
from longplay.report.text import describe_findings
from longplay.report.types import IncrementalTrainingReport, TrainingReport
from longplay.runtime.budget import TimeBudget
from longplay.runtime.progress import log_progress
from longplay.scorers.base import FitContext, FitResult, TrainingData
from longplay.scorers.ensemble import ScorerEnsemble
from longplay.scorers.fitters import build_scorer_fitters, create_named_rng, fit_scorers
from longplay.scorers.stacking import REPEAT_ITEM_MEMBER
from longplay.settings import ALGORITHMS
from longplay.settings.registry import get_scorer_traits
from longplay.state.reindex import reindex_axis
from longplay.state.replay import build_cached_states, get_states
from longplay.state.types import State
from longplay.training.data import build_training_data, get_model_catalogue
from longplay.training.indexing import attach_tuned_index, build_index_if_needed

MAX_LOG_GROWTH_FACTOR = 2  # relative to the event count of the last full run
INCREMENTAL_NOTE_TEMPLATE = (
    "The measures and the verdict are those of the last full run, on {full_run_events:,} events. "
    "The model has since been updated with {events:,} more."
)


def get_full_retrain_reason(model: Model, merged: MergedLog) -> str | None:
    """Returns why `model` cannot be updated incrementally with the events of `merged`, or None if it can."""
    head = model.agent.head
    agent_name = model.report["agent"]
    if agent_name not in ALGORITHMS or not ALGORITHMS[agent_name].supports_incremental:
        return f"Agent {agent_name} does not support incremental training"
    if set(head.members) - {*get_scorer_traits(), REPEAT_ITEM_MEMBER}:
        return f"Agent {agent_name} does not support incremental training with `also`"
    if model.recipes is None:
        return "The model's format version does not store its hyperparameters"
    if _has_unchecked_item_effects(model):
        return "The model's item effects were found without the permutation check"
    if merged.log.events.row_count > MAX_LOG_GROWTH_FACTOR * _get_full_run_event_count(model):
        return "The log has more than doubled since its last full run"
    feedback_type, _, reward_scale = infer_log_feedback_type(merged.log)
    scale_ratio = reward_scale / float(model.catalogue.reward_scale)
    if feedback_type != head.feedback_type or not 0.5 < scale_ratio < 2:
        return "The new rewards have a different feedback type or scale"
    return None


def _has_unchecked_item_effects(model: Model) -> bool:
    checks_by_head = model.report.get("user_model") or {}
    for head_name in ("stay", "return"):
        checks = checks_by_head.get(head_name) or {}
        if checks.get("items_matter") and "permutation" not in checks:
            return True
    return False


def _get_full_run_event_count(model: Model) -> int:
    return model.report.get("carried_on", {}).get("full_run_events", model.log.events.row_count)


def train_incrementally(model: Model, merged: MergedLog, seed: int, budget: TimeBudget) -> Model:
    """Returns `model` with the members of its head refitted on `merged`, from `seed` and within `budget`.

    The members' blend weights, the stay and return heads and the planner's value function do not change.
    """
    log, is_new_event = merged
    catalogue_updater = CatalogueUpdater(model)
    catalogue = catalogue_updater.build_catalogue(log, log.items.size)
    agent, _ = catalogue_updater.extend_agent(log, log.items.size)
    user_rows = np.r_[0, model.log.users.encode_exact(log.users.names)]
    agent = reindex_axis(agent, "users", user_rows)
    data = build_training_data(log, catalogue, agent.head.feedback_type, model.rules)
    if data.events.row_count != len(is_new_event):  # `data` holds the likes alone
        is_new_event = is_new_event[log.events.reward > model.rules.like_threshold]

    head, states = _refit_head_and_replay(model, agent.head, log, data, is_new_event, seed, budget)
    agent = dataclasses.replace(agent, head=head)
    report = _update_report(model, log)
    get_user_states = partial(get_states, catalogue, log.events, cached_states=states)
    ann_index = build_index_if_needed(agent, data, get_user_states, log.end_time, seed)

    catalogue = get_model_catalogue(data, agent)
    updated_model = Model(log, catalogue, states, data.eligibility_rules, agent, report, None, model.recipes)
    if ann_index and model.index:
        ann_index = dataclasses.replace(ann_index, probe_count=model.index.probe_count)
        return dataclasses.replace(updated_model, index=ann_index)
    updated_model = attach_tuned_index(updated_model, ann_index, budget)
    report = {**updated_model.report, "findings": describe_findings(updated_model.report)}
    return dataclasses.replace(updated_model, report=report)


def _refit_head_and_replay(
    model: Model,
    head: ScorerEnsemble,
    log: Log,
    data: TrainingData,
    is_new_event: np.ndarray,
    seed: int,
    budget: TimeBudget,
) -> tuple[ScorerEnsemble, State]:
    """Refits the members of `head`, which is that of `model` reindexed, and replays `log` in the same thread pool."""
    member_names = []
    if is_new_event.any():
        member_names = [name for name in get_scorer_traits() if name in head.members]

    def create_context(name: str) -> FitContext:
        log_progress(f"Refitting {name}")
        previous_result = FitResult(head.members[name], (model.recipes or {}).get(name, {}))
        rng = create_named_rng(seed, f"{name} {len(is_new_event)}")
        remaining_count = len(member_names) - member_names.index(name)
        return FitContext(None, rng, budget.allocate_fraction(1 / remaining_count), previous_result, is_new_event)

    # Compilation dominates a short run and leaves a core idle. Devices that share batches run one program at a time.
    pool = ThreadPoolExecutor(2 if jax.local_device_count() == 1 else 1)
    members = dict(head.members)
    try:
        futures = []
        for name, fitter in build_scorer_fitters(member_names, log.settings).items():
            futures.append(
                pool.submit(copy_context().run, fit_scorers, "incremental", {name: fitter}, create_context, data)
            )
        states = pool.submit(build_cached_states, data.catalogue, log.events).result()
        for future in futures:
            for name, fit_result in future.result().items():
                members[name] = fit_result.scorer
    finally:
        pool.shutdown(cancel_futures=True)
    return dataclasses.replace(head, members=members), states


def _update_report(model: Model, log: Log) -> TrainingReport:
    full_run_event_count = _get_full_run_event_count(model)
    new_event_count = log.events.row_count - full_run_event_count
    event_counts = IncrementalTrainingReport(full_run_events=full_run_event_count, events=new_event_count)
    log_summary = log.summary()
    log_summary["notes"] = [*log_summary["notes"], INCREMENTAL_NOTE_TEMPLATE.format(**event_counts)]
    return {**model.report, "longplay": version("longplay"), "log": log_summary, "carried_on": event_counts}
