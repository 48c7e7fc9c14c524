"""Model selection: fits the candidate scorers, selects a head on validation data, and refits it on all events."""

import dataclasses
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool

from longplay.errors import InputError
from longplay.learning import likelihoods
from longplay.learning.calibration import compute_group_aucs, has_mixed_pages
from longplay.nets.layers import to_device_float32
from longplay.runtime.budget import TimeBudget
from longplay.runtime.progress import log_progress
from longplay.scorers.base import FitContext, FitResult, Scorer, TrainingData
from longplay.scorers.content import build_content_scorer, has_content
from longplay.scorers.ensemble import ScorerEnsemble
from longplay.scorers.fitters import ScorerFitter, create_named_rng, fit_scorers
from longplay.scorers.popularity import RepeatItemScorer, build_popularity_scorer
from longplay.scorers.ranking_network_fit import add_ranking_network
from longplay.scorers.stacking import REPEAT_ITEM_MEMBER, EnsembleStacker, fit_stacking_weights
from longplay.scorers.validation import (
    MAX_RANKED_EVENTS,
    MAX_SLOW_RANKED_EVENTS,
    ValidationSet,
    compute_ndcg_from_ranks,
)

SELECTION_NDCG_CUTOFF = 10
TUNING_NDCG_CUTOFF = 50  # a larger cutoff makes the metric less noisy
TIE_BREAK_WEIGHT = 1e-4
RANKED_BLEND_NAME = "reranked blend"
FIRST_FIT_BUDGET_FRACTION = 0.55  # the rest of the time budget is for stacking and refitting
MIN_SCORER_BUDGET_FRACTION = 0.3  # of the time that remains for the first fits


class SelectionMetric(NamedTuple):
    """The metric by which candidates are compared."""

    name: str
    sign: int  # 1 if higher is better, and -1 if lower is


NDCG_METRIC = SelectionMetric("NDCG@10", 1)
PAGE_AUC_METRIC = SelectionMetric("AUC within a page", 1)
LOSS_METRICS = {"binary": SelectionMetric("log loss", -1), "real": SelectionMetric("squared error", -1)}


def get_selection_metric(validation: ValidationSet) -> SelectionMetric:
    """Returns the metric for `validation`. On pages, a loss would also reward predicting a page's length."""
    data = validation.data
    if data.feedback_type == "choice":
        return NDCG_METRIC
    is_page_start = validation.is_page_start
    if data.feedback_type == "real" or is_page_start is None:
        return LOSS_METRICS[data.feedback_type]
    if has_mixed_pages(data.is_liked[validation.row_indices], np.cumsum(is_page_start)):
        return PAGE_AUC_METRIC
    return LOSS_METRICS[data.feedback_type]


class SelectionResult(NamedTuple):
    """The result of `select_model`.

    Attributes:
        name: The selected candidate.
        head: Its ensemble, refitted on all events.
        validation_head: Its ensemble as it was evaluated, before the refit.
        candidate_metrics: Each candidate's validation metric, which `get_selection_metric` names.
        validation: The sample of validation events that the metrics were computed on.
        validation_mask: Marks all the validation events.
        validation_outputs: The prediction or NDCG of `validation_head` for each event of `validation`.
        hyperparameters: The `FitResult.hyperparameters` of each fitted member of `head`.
    """

    name: str
    head: ScorerEnsemble
    validation_head: ScorerEnsemble
    candidate_metrics: dict[str, float]
    validation: ValidationSet
    validation_mask: np.ndarray
    validation_outputs: np.ndarray
    hyperparameters: dict[str, Mapping[str, Any]]


def _compute_validation_score(validation: ValidationSet, scorer: Scorer) -> float:
    """Returns the objective of hyperparameter tuning: NDCG, or the log-likelihood of `scorer` after calibration."""
    data = validation.data
    if data.feedback_type == "choice":
        ranks = validation.compute_ranks(scorer, TUNING_NDCG_CUTOFF)
        return compute_ndcg_from_ranks(ranks, TUNING_NDCG_CUTOFF).mean()
    scores = validation.score_logged_items(scorer)[None, :, None]
    rewards = data.scaled_rewards[validation.row_indices]
    mean_reward = data.scaled_rewards.mean()
    _, loss = fit_stacking_weights(data.feedback_type, scores, rewards, [""], mean_reward, validation.is_page_start)
    return -loss


def _evaluate_ranking(validation: ValidationSet, head: ScorerEnsemble) -> tuple[float, np.ndarray]:
    """Returns the mean NDCG of `head`, and its NDCG for each event of `validation`."""
    scorer: Scorer = head
    has_one_model = len(head.members) <= 2 and head.ranking_network is None
    if has_one_model and not validation.data.eligibility_rules.allows_repeats:
        # The only fitted member ranks the eligible items as the head does, and its ranking is already compiled.
        scorer = next(member for name, member in head.members.items() if name != REPEAT_ITEM_MEMBER)
    ranks = validation.compute_ranks(scorer, SELECTION_NDCG_CUTOFF)
    ndcg = compute_ndcg_from_ranks(ranks, SELECTION_NDCG_CUTOFF)
    return float(ndcg.mean()), ndcg


def evaluate_predictors(validation: ValidationSet, linear_predictors: np.ndarray) -> float:
    """Returns the selection metric of `linear_predictors` for the events of `validation`, with explicit feedback."""
    data = validation.data
    rewards = data.scaled_rewards[validation.row_indices]
    if get_selection_metric(validation) == PAGE_AUC_METRIC:
        aucs, _ = compute_group_aucs(linear_predictors, rewards > 0, validation.request_rows.request_indices)
        return float(aucs.mean())
    if data.feedback_type == "binary":
        return float(likelihoods.compute_negative_log_likelihood("binary", linear_predictors, rewards).mean())
    return float(np.mean((linear_predictors - rewards) ** 2) * float(data.catalogue.reward_scale) ** 2)


def _evaluate_head(stacker: EnsembleStacker, head: ScorerEnsemble) -> tuple[float, np.ndarray]:
    """Returns the selection metric of `head`, and its prediction or NDCG for each validation event."""
    if head.feedback_type == "choice":
        return _evaluate_ranking(stacker.validation, head)
    weighted_scores = sum(float(weight) * stacker.scores[name][:, 0] for name, weight in head.weights.items())
    predictors = float(head.bias) + weighted_scores
    metric = evaluate_predictors(stacker.validation, predictors)
    return metric, likelihoods.apply_inverse_link(head.feedback_type, predictors)


def _fit_candidates(
    validation: ValidationSet,
    validation_mask: np.ndarray,
    agent_name: str,
    seed: int,
    budget: TimeBudget,
    fitters: Mapping[str, ScorerFitter],
    member_names: tuple[str, ...],
) -> dict[str, FitResult]:
    """Fits `fitters` without the validation events. An optional scorer is skipped if `budget` is too short for it."""
    data = validation.data
    names = list(fitters)

    def create_fit_context(name: str) -> FitContext | None:
        is_required = name == agent_name or name in member_names
        if not is_required and budget.remaining_seconds < fitters[name].estimate_seconds(data):
            return None
        log_progress(f"Fitting {name}")
        pending_names = names[names.index(name) :]
        pending_cost = sum(fitters[pending_name].traits.relative_cost + 1e-9 for pending_name in pending_names)
        budget_fraction = max(fitters[name].traits.relative_cost / pending_cost, MIN_SCORER_BUDGET_FRACTION)
        return FitContext(None, create_named_rng(seed, name), budget.allocate_fraction(budget_fraction))

    training_data = data.select_events(~validation_mask)
    compute_score = partial(_compute_validation_score, validation)
    return fit_scorers(f"{agent_name} fit", fitters, create_fit_context, training_data, compute_score)


def _build_candidate_heads(
    stacker: EnsembleStacker, agent_name: str, fitters: Mapping[str, ScorerFitter], member_names: tuple[str, ...]
) -> dict[str, ScorerEnsemble]:
    """Returns the heads to compare, by name: one for each fitted scorer, and the blend or the requested ensemble."""
    data = stacker.validation.data
    common_names = [REPEAT_ITEM_MEMBER] if data.feedback_type == "choice" else []
    heads = {}
    for name, fitter in fitters.items():
        if name not in stacker.members:
            continue
        if data.eligibility_rules.allows_repeats and not fitter.traits.is_personalised:
            # The repeat member would personalise it.
            heads[name] = stacker.build_head([name])
        else:
            heads[name] = stacker.build_head([name, *common_names])

    if member_names:
        for name in member_names:
            if name not in heads:
                raise InputError(f"Fitting {name} diverged. Give it a lower --set learning_rate.")
        return {"popularity": heads["popularity"], agent_name: stacker.build_head([*member_names, *common_names])}
    if agent_name not in fitters:
        log_progress("Blending")
        heads["blend"] = stacker.build_head(stacker.prune_members(required_names=common_names))
    return heads


def _build_ranked_head(
    stacker: EnsembleStacker, blend: ScorerEnsemble, validation_mask: np.ndarray, seed: int, budget: TimeBudget
) -> ScorerEnsemble | None:
    """Adds a ranking stage to `blend`. It is not trained on the events that the candidates are compared on."""
    validation = stacker.validation
    event_mask = validation_mask.copy()
    event_mask[validation.row_indices] = False
    if "popularity" not in blend.members:  # the stage needs it as an input
        blend = blend.add_member("popularity", stacker.members["popularity"], TIE_BREAK_WEIGHT)
    rng = create_named_rng(seed, RANKED_BLEND_NAME)
    return add_ranking_network(blend, validation.data, event_mask, rng, budget.allocate_fraction(0.5))


def _refit_members(
    data: TrainingData,
    agent_name: str,
    seed: int,
    budget: TimeBudget,
    fitters: Mapping[str, ScorerFitter],
    first_results: dict[str, FitResult],
) -> dict[str, FitResult]:
    """Refits `first_results` on all of `data`. A member keeps its first result if its refit is skipped or diverges."""
    names = list(first_results)

    def create_fit_context(name: str) -> FitContext | None:
        estimated_seconds = fitters[name].estimate_refit_seconds(data)
        is_expensive = fitters[name].traits.relative_cost > 2 or estimated_seconds > 1
        exceeds_budget = budget.remaining_seconds <= estimated_seconds
        if exceeds_budget and is_expensive and not first_results[name].is_refit_required:
            return None
        log_progress(f"Refitting {name} on all events")
        pending_count = len(names) - names.index(name)
        member_budget = budget.allocate_fraction(1 / pending_count)
        return FitContext(None, create_named_rng(seed, f"{name} again"), member_budget, first_results[name])

    member_fitters = {name: fitters[name] for name in names}
    return first_results | fit_scorers(f"{agent_name} refit", member_fitters, create_fit_context, data)


def _add_tie_breakers(head: ScorerEnsemble, data: TrainingData, include_content: bool) -> ScorerEnsemble:
    """Adds members with small weights, which order the items that `head` ties by content and then by popularity."""
    members: dict[str, Scorer] = {"popularity": build_popularity_scorer(data)}
    weights = {"popularity": to_device_float32(TIE_BREAK_WEIGHT)}
    if include_content and has_content(data):
        members["content"] = build_content_scorer(data)
        weights["content"] = to_device_float32(100 * TIE_BREAK_WEIGHT)
    return dataclasses.replace(head, members=members | head.members, weights=weights | head.weights)


def select_model(
    data: TrainingData,
    validation_mask: Bool[np.ndarray, " events"],
    agent_name: str,
    seed: int,
    budget: TimeBudget,
    fitters: Mapping[str, ScorerFitter],
    member_names: tuple[str, ...] = (),
    max_ranked_events: int = MAX_RANKED_EVENTS,
) -> SelectionResult:
    """Fits scorers, calibrates and compares them on validation data, and refits the selected head on all events.

    Args:
        data: The whole log.
        validation_mask: Marks the events that the first fits are evaluated on and not trained on.
        agent_name: A key of `fitters` selects that scorer, and `"blend"` selects the blend of the scorers. Any other
            name selects the candidate with the best validation metric.
        seed: Seeds every random stream.
        budget: The time limit for the fits and the refits.
        fitters: The scorers to fit, in order, starting with the baseline `"popularity"`.
        member_names: If not empty, the head consists of these scorers, and is named `agent_name`.
        max_ranked_events: The size of the validation sample with implicit feedback. A requested scorer that is slow to
            rank uses `MAX_SLOW_RANKED_EVENTS`.

    Raises:
        InputError: If the fit of one of `member_names` diverges.
    """
    requested_fitter = fitters.get(agent_name)
    if requested_fitter is not None and requested_fitter.traits.is_slow_to_rank:
        max_ranked_events = MAX_SLOW_RANKED_EVENTS
    validation_rng = create_named_rng(seed, "validation")
    validation = ValidationSet.from_training_data(data, validation_mask, validation_rng, max_ranked_events)
    first_fit_budget = budget.allocate_fraction(FIRST_FIT_BUDGET_FRACTION)
    results = _fit_candidates(validation, validation_mask, agent_name, seed, first_fit_budget, fitters, member_names)

    scorers = {name: result.scorer for name, result in results.items()}
    if data.feedback_type == "choice":
        scorers[REPEAT_ITEM_MEMBER] = RepeatItemScorer()
    stacker = EnsembleStacker(validation, scorers, create_named_rng(seed, "blend"))
    heads = _build_candidate_heads(stacker, agent_name, fitters, member_names)
    if data.feedback_type == "choice" and agent_name not in heads:
        ranked_head = _build_ranked_head(stacker, heads["blend"], validation_mask, seed, budget)
        if ranked_head is not None:
            heads[RANKED_BLEND_NAME] = ranked_head
    metrics = {}
    validation_outputs = {}
    for name in heads:
        metrics[name], validation_outputs[name] = _evaluate_head(stacker, heads[name])

    if agent_name in heads:
        selected_name = agent_name
    else:
        metric_sign = get_selection_metric(validation).sign
        selected_name = max(metrics, key=lambda name: metric_sign * metrics[name])
    validation_head = heads[selected_name]
    results = {name: result for name, result in results.items() if name in validation_head.members}
    del heads, stacker, scorers  # frees the rejected candidates before the refit

    results = _refit_members(data, agent_name, seed, budget, fitters, results)
    refitted_members = {name: result.scorer for name, result in results.items()}
    head = dataclasses.replace(validation_head, members=validation_head.members | refitted_members)
    if requested_fitter is None or requested_fitter.traits.is_personalised:
        reads_item_features = any(fitters[name].traits.reads_item_features for name in results)
        needs_content = data.item_text is not None or not reads_item_features
        head = _add_tie_breakers(head, data, include_content=needs_content and not member_names)
    return SelectionResult(
        name=selected_name,
        head=head,
        validation_head=validation_head,
        candidate_metrics=metrics,
        validation=validation,
        validation_mask=validation_mask,
        validation_outputs=validation_outputs[selected_name],
        hyperparameters={name: result.hyperparameters for name, result in results.items()},
    )
