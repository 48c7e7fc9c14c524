"""Stacking: fits the weights that calibrate one scorer, or blend several, on validation data."""

from collections.abc import Collection, Mapping

import jax
import numpy as np
import scipy
from jaxtyping import Bool, Float, Int

from longplay.arrays import LARGE_CATALOGUE_SIZE, FeedbackType
from longplay.learning import likelihoods
from longplay.nets.layers import to_device_float32
from longplay.scorers.base import Scorer, TrainingData
from longplay.scorers.ensemble import ScorerEnsemble
from longplay.scorers.validation import ValidationSet

TOP_NEGATIVES_PER_MEMBER = 24  # each member's top items, whose terms in the softmax normaliser are exact
STACKING_SAMPLED_NEGATIVES = 64  # estimate the rest of the normaliser; a large catalogue has four times as many
REPEAT_ITEM_MEMBER = "favourites"  # the member name of `RepeatItemScorer`, which is stored in model files
MIN_MEMBER_GAIN_NATS = 4.0  # the validation log-likelihood that a member must add to stay in a blend
MIN_MEMBER_WEIGHT = 1e-3
REPEAT_SUPPRESSION_WEIGHT = -12.0  # the weight of `REPEAT_ITEM_MEMBER` where repeats are not allowed


class EnsembleStacker:
    """Caches each member's scores on the validation events, so that fitting the weights of any subset is fast.

    Attributes:
        validation: The events that the weights are fitted on.
        members: The candidate scorers, by name.
        rewards: The scaled reward of each validation event.
        scores: For each member, an array of shape `[events, scored items]`. Column 0 is the logged item. With implicit
            feedback, the other columns are negatives, some of which are drawn with the constructor's `rng`.
    """

    def __init__(self, validation: ValidationSet, members: Mapping[str, Scorer], rng: np.random.Generator) -> None:
        self.validation = validation
        self.members = members
        self.feedback_type = validation.data.feedback_type
        self.rewards = validation.data.scaled_rewards[validation.row_indices]
        self.mean_reward = validation.data.scaled_rewards.mean()
        if self.feedback_type == "choice":
            items, self.log_item_weights = self._sample_softmax_items(rng)
            self.scores = {name: validation.compute_scores(member, items) for name, member in members.items()}
        else:
            self.scores = {name: validation.score_logged_items(member)[:, None] for name, member in members.items()}

    def _sample_softmax_items(
        self, rng: np.random.Generator
    ) -> tuple[Int[np.ndarray, "n m"], Float[np.ndarray, "n m"]]:
        """Returns each event's logged item and negatives, and the log of the number of items that each represents."""
        validation = self.validation
        item_count = validation.data.catalogue.n_items
        event_count = len(validation.row_indices)
        top_items = [validation.get_top_items(member, TOP_NEGATIVES_PER_MEMBER) for member in self.members.values()]
        sample_size = STACKING_SAMPLED_NEGATIVES
        if item_count > LARGE_CATALOGUE_SIZE:
            sample_size *= 4
        sampled_items = rng.integers(1, item_count, (event_count, sample_size), np.int32)
        items = np.column_stack([validation.items, *top_items, sampled_items])
        column_count = items.shape[1]
        first_sampled_column = column_count - sample_size
        item_weights = np.ones(items.shape, np.float32)
        item_weights[:, first_sampled_column:] = (item_count - 1) / sample_size

        # A stable sort of each row groups the duplicates of an item, with its leftmost column first.
        sorted_columns = np.argsort(items, axis=1, kind="stable")
        sorted_items = np.take_along_axis(items, sorted_columns, 1)
        is_group_start = np.diff(sorted_items, prepend=-1) != 0
        group_starts = np.maximum.accumulate(np.where(is_group_start, np.arange(column_count), 0), 1)
        is_eligible = validation.get_allowed_mask(np.arange(event_count), sorted_items)
        is_logged_item = sorted_columns == 0
        is_allowed = np.take_along_axis(is_eligible, group_starts, 1) | is_logged_item

        # The logged item and each top item count once, however often they occur. Other items count for every draw.
        leftmost_columns = np.take_along_axis(sorted_columns, group_starts, 1)
        is_counted = (leftmost_columns == sorted_columns) | (leftmost_columns >= first_sampled_column)
        sorted_weights = np.take_along_axis(item_weights, sorted_columns, 1) * is_counted * is_allowed
        np.put_along_axis(item_weights, sorted_columns, sorted_weights, 1)
        return items, np.log(item_weights + 1e-20)

    def _fit_weights(self, member_names: list[str]) -> tuple[Float[np.ndarray, " members+1"], float]:
        """Returns the weights of `member_names` followed by the bias, and the loss in nats."""
        scores = np.stack([self.scores[name] for name in member_names])
        targets = self.log_item_weights if self.feedback_type == "choice" else self.rewards
        return fit_stacking_weights(
            self.feedback_type, scores, targets, member_names, self.mean_reward, self.validation.is_page_start
        )

    def prune_members(self, required_names: Collection[str]) -> list[str]:
        """Returns the names of the members that remain after backward elimination, including `required_names`.

        Members are tested in ascending order of their contribution to the spread of the scores.
        """
        names = list(self.members)
        coefficients, loss = self._fit_weights(names)
        contributions = {
            name: abs(weight) * self.scores[name].std() for name, weight in zip(names, coefficients[:-1], strict=True)
        }
        min_gain = MIN_MEMBER_GAIN_NATS
        if self.feedback_type != "choice":
            # A small sample cannot distinguish good members, and averaging them is then safer than selecting one.
            min_gain = min(min_gain, len(self.rewards) / 3000)

        optional_names = set(names) - set(required_names)
        for tested_name in sorted(optional_names, key=lambda name: (contributions[name], name)):
            remaining_names = [name for name in names if name != tested_name]
            if set(remaining_names) <= {REPEAT_ITEM_MEMBER}:
                continue
            _, reduced_loss = self._fit_weights(remaining_names)
            if reduced_loss < loss + min_gain:
                names = remaining_names
                loss = reduced_loss
        return names

    def build_head(self, member_names: list[str]) -> ScorerEnsemble:
        """Returns the calibrated ensemble of the members in `member_names`."""
        data = self.validation.data
        coefficients, _ = self._fit_weights(member_names)
        weights = dict(zip(member_names, coefficients[:-1], strict=True))
        if REPEAT_ITEM_MEMBER in weights and not data.eligibility_rules.allows_repeats:
            weights[REPEAT_ITEM_MEMBER] = REPEAT_SUPPRESSION_WEIGHT
        return ScorerEnsemble(
            members={name: self.members[name] for name in member_names},
            weights=jax.tree.map(to_device_float32, weights),
            bias=to_device_float32(coefficients[-1]),
            mean_reward_by_outcome=to_device_float32(_compute_mean_reward_by_outcome(data)),
            feedback_type=self.feedback_type,
        )


def _compute_mean_reward_by_outcome(data: TrainingData) -> Float[np.ndarray, " 2"]:
    """Returns the mean scaled reward of a skip and of a like, with 0 for an outcome that does not occur in `data`."""
    mean_rewards = []
    for outcome_mask in (~data.is_liked, data.is_liked):
        mean_rewards.append(data.scaled_rewards[outcome_mask].mean() if outcome_mask.any() else 0.0)
    return np.array(mean_rewards)


def _compute_weight_prior(
    feedback_type: FeedbackType, score_scales: Float[np.ndarray, " members"], mean_reward: float
) -> tuple[Float[np.ndarray, " members+1"], Float[np.ndarray, " members+1"]]:
    """Returns the mean and precision of the Gaussian prior on the weights of standardised scores, and on the bias.

    The prior determines what a few events cannot. Its mean is equal weights, and a bias that predicts `mean_reward`.
    It is tighter with explicit feedback, where the scores are already predictions of the reward.
    """
    unit_weights = np.minimum(score_scales, 1).astype(float)
    if feedback_type == "choice":
        bias_mean = 0
        weight_precisions = np.ones_like(unit_weights)
    else:
        bias_mean = likelihoods.apply_link(feedback_type, np.array(mean_reward))
        weight_precisions = (2 / np.maximum(unit_weights, 0.05)) ** 2
    return np.append(unit_weights / len(unit_weights), bias_mean), np.append(weight_precisions, 8)


def fit_stacking_weights(
    feedback_type: FeedbackType,
    scores: Float[np.ndarray, "members n m"],
    targets: np.ndarray,
    member_names: list[str],
    mean_reward: float,
    is_page_start: Bool[np.ndarray, " n"] | None = None,
) -> tuple[Float[np.ndarray, " members+1"], float]:
    """Computes the maximum a posteriori weights of a linear combination of `scores`.

    The weights are constrained to be positive, so that no member's ranking is reversed. The weight of
    `REPEAT_ITEM_MEMBER` is unconstrained.

    Args:
        feedback_type: Selects the likelihood.
        scores: Each member's scores of `m` items for each of `n` events. The first is the logged item.
        targets: With explicit feedback, the scaled rewards, of shape `[n]`. With implicit feedback, the log of the
            number of catalogue items that each scored item represents, of shape `[n, m]`.
        member_names: The name of each member.
        mean_reward: The mean scaled reward of the whole log.
        is_page_start: Marks each page's first event. If it is given, the listwise loss is added to the likelihood.

    Returns:
        The weights followed by the bias, and the total loss in nats, up to a constant.
    """
    member_count, event_count, _ = scores.shape
    score_means = scores.mean((1, 2))
    score_scales = np.maximum(scores.std((1, 2)), 1e-3)
    standardised_scores = (scores - score_means[:, None, None]) / score_scales[:, None, None]
    standardised_scores = standardised_scores.reshape(member_count, -1)
    prior_mean, prior_precision = _compute_weight_prior(feedback_type, score_scales, mean_reward)

    def compute_loss_and_gradient(coefficients: np.ndarray) -> tuple[float, np.ndarray]:
        predictors = (coefficients[:-1].astype(np.float32) @ standardised_scores).reshape(event_count, -1)
        if feedback_type == "choice":
            log_probabilities = scipy.special.log_softmax(predictors + targets, axis=1)
            losses = -log_probabilities[:, 0]
            predictor_gradients = np.exp(log_probabilities)
            predictor_gradients[:, 0] -= 1
        else:
            predictors = predictors[:, 0] + coefficients[-1]
            losses = likelihoods.compute_negative_log_likelihood(feedback_type, predictors, targets)
            predictor_gradients = likelihoods.apply_inverse_link(feedback_type, predictors) - targets
            if is_page_start is not None:
                listwise_loss = likelihoods.compute_listwise_loss(feedback_type, predictors, targets, is_page_start)
                losses = np.append(losses, listwise_loss.total)
                predictor_gradients = predictor_gradients + listwise_loss.gradients
        prior_gradient = prior_precision * (coefficients - prior_mean)
        prior_loss = prior_gradient @ (coefficients - prior_mean) / 2
        weight_gradient = standardised_scores @ predictor_gradients.ravel().astype(np.float32)
        bias_gradient = predictor_gradients.sum(dtype=float)
        gradient = np.append(weight_gradient, bias_gradient) + prior_gradient
        return (losses.sum(dtype=float) + prior_loss) / event_count, gradient / event_count

    bounds = [(None if name == REPEAT_ITEM_MEMBER else MIN_MEMBER_WEIGHT, None) for name in member_names]
    bounds.append((None, None))  # the bias
    initial_coefficients = np.append(np.full(member_count, 0.3), prior_mean[-1])
    solution = scipy.optimize.minimize(
        compute_loss_and_gradient,
        initial_coefficients,
        jac=True,
        method="L-BFGS-B",
        bounds=bounds,
        options={"ftol": 1e-6},
    )
    weights = solution.x[:-1] / score_scales
    bias = solution.x[-1] - weights @ score_means
    if feedback_type == "real":
        # The Gaussian negative log-likelihood at the maximum-likelihood variance.
        total_loss = event_count * np.log(solution.fun + 1e-9) / 2
    else:
        total_loss = event_count * solution.fun
    return np.append(weights, bias), total_loss
