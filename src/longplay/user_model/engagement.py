"""The engagement model: ensembles of stay and return heads. With the response head, it makes up the user model."""

from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from longplay.arrays import Array
from longplay.runtime.budget import TimeBudget
from longplay.scorers.base import TrainingData
from longplay.state.types import Catalogue, State
from longplay.user_model.controls import ENGAGEMENT_MEMBER_COUNT
from longplay.user_model.features import EngagementRows, compute_item_history_features
from longplay.user_model.oracle import OracleStayHead
from longplay.user_model.return_time import ReturnHead, fit_return_head
from longplay.user_model.stay import StayHead
from longplay.user_model.stay_fit import fit_stay_head


class EngagementForecast(NamedTuple):
    """Each ensemble member's predictions for each candidate item."""

    leave_logits: Float[Array, "members candidates 2"]  # after a skip and after a like
    return_effects: Float[Array, "members candidates"]  # the item's term in the return head, before pooling


class EngagementModel(eqx.Module):
    """Predicts what follows the response to an item: whether the user leaves, and how soon they return."""

    stay_head: StayHead | OracleStayHead
    return_head: ReturnHead

    def predict_engagement(
        self,
        catalogue: Catalogue,
        state: State,
        context: Array,
        history_features: Array,
        items: Int[Array, " candidates"],
        like_probability: Array,
    ) -> EngagementForecast:
        """Returns both heads' predictions for one request.

        Args:
            catalogue: The catalogue of `items`.
            state: The user's state at the request.
            context: The request's context codes, of shape [fields].
            history_features: The result of `compute_history_features` for `state`.
            items: The indices of the candidate items.
            like_probability: A scalar, or one value for each of `items`. Only the return effects depend on it.
        """
        pair_features = compute_item_history_features(catalogue, state, items)
        leave_logits = self.stay_head.compute_leave_logits(
            catalogue, state, context, history_features, items, pair_features
        )
        return_effects = self.return_head.compute_return_effects(items, pair_features, like_probability)
        return EngagementForecast(leave_logits, return_effects)

    @property
    def has_item_effects(self) -> bool:
        """Whether the item terms of either head are enabled."""
        return bool(self.stay_head.item_effect_gate or self.return_head.item_effect_gate)

    def replace_item_effect_gates(self, stay_gate: Array, return_gate: Array) -> EngagementModel:
        """Returns a copy whose heads' item terms are enabled (1) or disabled (0) by `stay_gate` and `return_gate`.

        For example, a model that was fitted on some users can take the gates of one that was fitted on all.
        """

        def get_gates(model: EngagementModel) -> tuple[Array | float, Array]:
            return model.stay_head.item_effect_gate, model.return_head.item_effect_gate

        return eqx.tree_at(get_gates, self, (stay_gate, return_gate))


def compute_pessimistic_mean(member_values: Float[Array, "members ..."], pessimism: Array) -> Array:
    """Returns a lower confidence bound: the mean of `member_values` minus `pessimism` standard deviations."""
    mean = member_values.mean(0)
    standard_deviation = jnp.sqrt(jnp.mean((member_values - mean) ** 2, 0))
    return mean - pessimism * standard_deviation


def fit_engagement_model(
    data: TrainingData,
    rows: EngagementRows,
    rng: np.random.Generator,
    budget: TimeBudget,
    *,
    run_permutation_test: bool = True,
) -> tuple[EngagementModel, dict[str, Any]]:
    """Fits the stay head and the return head.

    Args:
        data: The training data that `rows` were built from.
        rows: The training examples. Their folds are merged into one for each ensemble member.
        rng: The source of randomness of both heads.
        budget: Limits the training of the stay head's networks.
        run_permutation_test: A caller that overrides the item effect gates can set this to false.

    Returns:
        The model, and each head's evidence and metrics on held-out users, under the keys "stay" and "return".
    """
    rows = rows._replace(fold=rows.fold % ENGAGEMENT_MEMBER_COUNT)
    stay_fit = fit_stay_head(data, rows, rng, budget, run_permutation_test=run_permutation_test)
    return_fit = fit_return_head(data, rows, rng, run_permutation_test=run_permutation_test)
    metrics_by_head = {
        "stay": stay_fit.evidence.as_dict() | stay_fit.validation_metrics,
        "return": return_fit.evidence.as_dict() | return_fit.validation_metrics,
    }
    return EngagementModel(stay_fit.head, return_fit.head), metrics_by_head
