"""The ranking stage: gradient-boosted trees on a shortlist, for explicit feedback.

LightGBM trains the trees, and `nets.forest` evaluates them, so a model needs LightGBM only for training. Their features
are live, so the trees remain valid as the catalogue turns over.
"""

import dataclasses
import math
import warnings
from functools import cache
from typing import Any, ClassVar, NamedTuple, cast

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from longplay.arrays import Array
from longplay.errors import InputError
from longplay.learning import likelihoods
from longplay.learning.likelihoods import LikelihoodFamily
from longplay.logs.splits import sample_rows_by_user, split_by_time
from longplay.nets.forest import Forest
from longplay.runtime.resources import get_cpu_count
from longplay.scorers.base import (
    FitContext,
    FitResult,
    ItemSelection,
    Scorer,
    TrainingData,
    fit_linear_approximation,
    map_logged_rows,
)
from longplay.scorers.ranking_features import RankingFeatures
from longplay.settings.algorithms import ScorerConfig
from longplay.state.replay import take_rows
from longplay.state.request_rows import MAX_GROUP_SIZE
from longplay.state.transition import create_initial_states
from longplay.state.types import Catalogue, State

MIN_TREE_EVENTS = 20_000  # fewer events would leave most leaves below `min_data_in_leaf`
MAX_TREE_ROWS = 400_000
TREE_DEPTH = 5
MAX_TREE_COUNT = 300
EARLY_STOPPING_ROUNDS = 30
EARLY_STOPPING_FRACTION = 0.08  # of the training rows; the latest are held out
MAX_EARLY_STOPPING_ROWS = 10_000
FEED_SHORTLIST_SIZE = 64
# Each tree samples a fraction of the features. A small log stops after few trees, which must then sample more, or
# they underfit an effect that only one feature has, such as the position's.
MIN_FEATURE_FRACTION = 0.17
ALL_FEATURES_ROW_COUNT = 10_000  # the fraction is this divided by the number of rows
BOOSTING_PARAMETERS = {
    "objective": "none",
    "learning_rate": 0.08,
    "max_depth": TREE_DEPTH,
    "num_leaves": 31,
    "min_data_in_leaf": 100,
    "lambda_l2": 10,
    "max_bin": 63,
    "bin_construct_sample_cnt": 50_000,
    "use_missing": False,
    "feature_pre_filter": False,
    "deterministic": True,
    "force_col_wise": True,
    "verbosity": -1,
}
MISSING_OPENMP_MESSAGE = "LightGBM cannot load OpenMP. Install libgomp1 on Debian, or libomp on macOS."


class TreeScorer(Scorer):
    """Scores items with a forest. For a whole catalogue it returns a linear approximation of the forest.

    Attributes:
        features: Computes the forest's inputs.
        forest: The trees.
        approximation_weights: The coefficients of `features.compute_summary` in the approximation, and its intercept.
    """

    features: RankingFeatures
    forest: Forest
    approximation_weights: Float[Array, " summary+1"]
    scores_all_items: ClassVar[bool] = False

    @property
    def shortlist_size(self) -> int:
        return MAX_GROUP_SIZE if self.is_listwise else FEED_SHORTLIST_SIZE

    @property
    def reads_item_states(self) -> bool:
        return self.features.has_timestamps

    @property
    def is_listwise(self) -> bool:
        return self.features.has_standing

    def reset_new_items(
        self, is_new: Bool[np.ndarray, " items"], release_minutes: Int[np.ndarray, " items"]
    ) -> TreeScorer:
        """Returns a copy in which each item with `is_new` has its `release_minutes`."""
        return dataclasses.replace(self, features=self.features.reset_new_items(is_new, release_minutes))

    def approximate_scores(self, catalogue: Catalogue, state: State, context: Array, items: ItemSelection) -> Array:
        summary = self.features.compute_summary(catalogue, state, items)
        return summary @ self.approximation_weights[:-1] + self.approximation_weights[-1]

    def score_page(self, catalogue: Catalogue, state: State, contexts: Array, items: Array) -> Array:
        return self.forest(self.features(catalogue, state, contexts, items))

    def __call__(self, catalogue: Catalogue, state: State, context: Array, items: ItemSelection) -> Array:
        if items is None:
            return self.approximate_scores(catalogue, state, context, None)
        return self.score_page(catalogue, state, context, items)


class _TreeExamples(NamedTuple):
    """The training rows, with the rows of a page adjacent."""

    features: Float[np.ndarray, "n features"]
    rewards: Float[np.ndarray, " n"]
    is_page_start: Bool[np.ndarray, " n"]

    def compute_loss(self, family: LikelihoodFamily, predictors: Float[np.ndarray, " n"]) -> float:
        """Returns the total loss of `predictors` whose derivatives `compute_boosting_gradients` returns."""
        loss = likelihoods.compute_negative_log_likelihood(family, predictors, self.rewards).sum()
        return loss + likelihoods.compute_listwise_loss(family, predictors, self.rewards, self.is_page_start).total


@cache
def _import_lightgbm() -> Any:
    """Returns None if the system lacks the OpenMP runtime, which LightGBM's wheels do not include."""
    try:
        import lightgbm
    except OSError:
        return None
    return lightgbm


def is_tree_candidate(data: TrainingData) -> bool:
    """Returns whether `data` has explicit feedback and at least `MIN_TREE_EVENTS` events, and LightGBM loads."""
    if data.feedback_type == "choice" or data.events.row_count < MIN_TREE_EVENTS:
        return False
    if _import_lightgbm() is None:
        warnings.warn(f"{MISSING_OPENMP_MESSAGE} The model is trained without its ranking stage.", stacklevel=1)
        return False
    return True


def _compute_features(
    features: RankingFeatures, catalogue: Catalogue, state: State, context: Array, items: Array
) -> Array:
    return features(catalogue, state, context, items)


def _build_examples(data: TrainingData, features: RankingFeatures, rows: Int[np.ndarray, " n"]) -> _TreeExamples:
    feature_rows = map_logged_rows(_compute_features, features, data, rows, is_page=features.has_standing)
    return _TreeExamples(feature_rows, data.scaled_rewards[rows], ~data.events.is_same_page[rows])


def compute_boosting_gradients(
    family: LikelihoodFamily, predictors: np.ndarray, rewards: np.ndarray, is_page_start: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the gradient and curvature at `predictors` of the negative log-likelihood plus the listwise loss.

    The first term makes the scores calibrated, and the second, which is 0 on a feed, orders each page.
    """
    means = likelihoods.apply_inverse_link(family, predictors)
    gradients = means - rewards
    curvatures = means * (1 - means) if family == "binary" else np.ones_like(means)
    if is_page_start.all():
        return gradients, curvatures
    listwise_loss = likelihoods.compute_listwise_loss(family, predictors, rewards, is_page_start)
    return gradients + listwise_loss.gradients, curvatures + listwise_loss.curvatures


def _count_summary_features(data: TrainingData, features: RankingFeatures) -> int:
    state = jax.tree.map(lambda field: field[0], create_initial_states(data.catalogue, np.zeros(1, int)))
    return jax.eval_shape(lambda: features.compute_summary(data.catalogue, state, None)).shape[1]


def _boost_trees(
    family: LikelihoodFamily,
    training: _TreeExamples,
    held_out: _TreeExamples,
    max_tree_count: int,
    fit_context: FitContext,
) -> tuple[Forest, Float[np.ndarray, " n"]]:
    """Adds trees while the loss on `held_out` improves. Returns the best forest, and recent scores of `training`."""
    lightgbm = _import_lightgbm()
    if lightgbm is None:
        raise InputError(MISSING_OPENMP_MESSAGE)
    seed = int(fit_context.rng.integers(2**31))
    feature_fraction = float(np.clip(ALL_FEATURES_ROW_COUNT / len(training.rewards), MIN_FEATURE_FRACTION, 1))
    parameters = BOOSTING_PARAMETERS | {
        "feature_fraction": feature_fraction,
        "num_threads": get_cpu_count(),
        "seed": seed,
    }
    dataset = lightgbm.Dataset(training.features, training.rewards, params=parameters)
    booster = lightgbm.Booster(parameters, dataset)
    booster.add_valid(dataset.create_valid(held_out.features, held_out.rewards, params=parameters), "held out")
    intercept = float(likelihoods.apply_link(family, training.rewards.mean()))
    training_scores = np.zeros(len(training.rewards), np.float32)

    def compute_gradients(scores: np.ndarray, _: Any) -> tuple[np.ndarray, np.ndarray]:
        training_scores[:] = scores
        return compute_boosting_gradients(family, intercept + training_scores, training.rewards, training.is_page_start)

    def compute_held_out_loss(scores: np.ndarray, _: Any) -> tuple[str, float, bool]:
        return "loss", held_out.compute_loss(family, intercept + scores), False

    losses: list[float] = []
    for tree_count in range(1, max_tree_count + 1):
        booster.update(fobj=compute_gradients)
        (evaluation,) = booster.eval_valid(compute_held_out_loss)
        losses.append(evaluation[2])
        best_tree_count = int(np.argmin(losses)) + 1
        if tree_count - best_tree_count >= EARLY_STOPPING_ROUNDS or fit_context.budget.remaining_seconds <= 0:
            break
    return Forest.from_lightgbm(booster.dump_model(best_tree_count)["tree_info"], TREE_DEPTH), training_scores


def _train_scorer(data: TrainingData, features: RankingFeatures, fit_context: FitContext) -> TreeScorer:
    rows = sample_rows_by_user(data.events, MAX_TREE_ROWS, int(fit_context.rng.integers(2**31)))
    examples = _build_examples(data, features, rows)
    held_out_fraction = min(EARLY_STOPPING_FRACTION, MAX_EARLY_STOPPING_ROWS / len(rows))
    is_held_out = split_by_time(data.events.take(rows), held_out_fraction, has_timestamps=data.has_timestamps)
    training = take_rows(examples, ~is_held_out)
    held_out = take_rows(examples, is_held_out) if is_held_out.any() else training
    del examples  # reduces peak memory
    family = cast(LikelihoodFamily, data.feedback_type)
    max_tree_count = math.ceil(MAX_TREE_COUNT * data.settings.effort)
    forest, training_scores = _boost_trees(family, training, held_out, max_tree_count, fit_context)
    summary = training.features[:, : _count_summary_features(data, features)]
    return TreeScorer(features, forest, fit_linear_approximation(summary, training_scores))


def fit_trees(data: TrainingData, fit_context: FitContext, config: ScorerConfig) -> FitResult:
    """Trains a `TreeScorer` on `data`.

    A refit keeps the trees of `fit_context.previous_result`, because later events reach them through their features.

    Raises:
        InputError: If `data` has implicit feedback.
    """
    data.require_explicit_feedback("trees")
    features = RankingFeatures.from_training_data(data)
    if fit_context.previous_result is None:
        return FitResult(_train_scorer(data, features, fit_context))
    scorer = fit_context.get_previous_scorer(TreeScorer)
    content_priors = None if scorer.features.content_priors is None else features.content_priors
    features = dataclasses.replace(
        scorer.features, release_minutes=features.release_minutes, content_priors=content_priors
    )
    return FitResult(dataclasses.replace(scorer, features=features))
