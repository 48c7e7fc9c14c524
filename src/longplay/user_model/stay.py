"""The stay head, which predicts whether a visit continues after an item.

It has three stages, each of which is fitted with the earlier ones fixed:

1. The item's random effect (see `item_effects`).
2. A logistic regression on that effect, the step, the history features and the pair features.
3. Two small residual networks, for nonlinearities and interactions.

Each ensemble member is fitted without one fold of the users, so every row has an out-of-fold prediction.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Float

from longplay.arrays import Array
from longplay.nets.layers import MLP, Dense, Standardiser
from longplay.scorers.base import ItemSelection, select_item_rows
from longplay.state.types import Catalogue, State
from longplay.user_model.features import MAX_STEP_INDEX
from longplay.user_model.item_effects import ItemLeaveEffects

_ITEM_EFFECT_COLUMN = -2  # the pair inputs end with the item's effect and its standard deviation


class StayLinearModel(eqx.Module):
    """Stage 2: the weights of the logistic regression."""

    step_intercepts: Float[Array, " steps"]  # including the global intercept
    like_weight: Float[Array, ""]
    history_weights: Float[Array, " history"]
    pair_weights: Float[Array, " pair"]


class StayResidualNetwork(eqx.Module):
    """Stage 3: corrections to the logit of stage 2.

    The only inputs of `calibration_network` are two partial sums of stage 2 and the item's effect, so it learns their
    nonlinearity from few rows. `interaction_network` depends on every input.
    """

    calibration_network: MLP
    history_layer: Dense
    pair_layer: Dense
    interaction_network: MLP


def compute_member_logits(
    linear_model: StayLinearModel, network: StayResidualNetwork, step: Array, history_inputs: Array, pair_inputs: Array
) -> Float[Array, "rows 2"]:
    """Returns one member's leave logits after a skip and after a like.

    `step` and `history_inputs` either have a row for each row of `pair_inputs`, or are shared by all rows.
    """
    history_terms = history_inputs @ linear_model.history_weights
    pair_terms = pair_inputs @ linear_model.pair_weights
    history_terms, pair_terms = jnp.broadcast_arrays(history_terms, pair_terms)
    hidden_activations = jax.nn.relu(network.history_layer(history_inputs) + network.pair_layer(pair_inputs))
    residuals = network.interaction_network(hidden_activations)
    calibration_inputs = jnp.stack([history_terms, pair_terms, pair_inputs[:, _ITEM_EFFECT_COLUMN]], 1)
    residuals += network.calibration_network(calibration_inputs)
    after_skip = linear_model.step_intercepts[step] + history_terms + pair_terms + residuals[:, 0]
    after_like = after_skip + linear_model.like_weight + residuals[:, 1]
    return jnp.stack([after_skip, after_like], 1)


class StayHead(eqx.Module):
    """An ensemble that predicts the logit of leaving after an item."""

    item_leave_effects: ItemLeaveEffects
    history_scaler: Standardiser
    pair_scaler: Standardiser
    user_effects: Float[Array, " users"]  # predicted from each user's features and exposure profile
    context_effects: tuple[Float[Array, " codes"], ...]  # one table for each context field
    linear_models: StayLinearModel  # stacked, with the member on the first axis
    residual_networks: StayResidualNetwork  # stacked likewise
    item_effect_gate: Float[Array, ""]  # 0 without evidence of item effects, so that every item counts as average

    def compute_item_leave_effects(self, items: ItemSelection) -> Float[Array, " candidates"]:
        """Returns the ensemble's mean effect of each of `items` on the leave logit, for any user and history."""
        member_effects = select_item_rows(self.item_leave_effects.item_effects.T, items)
        return self.item_effect_gate * member_effects.mean(1)

    def compute_leave_logits(
        self,
        catalogue: Catalogue,
        state: State,
        context: Array,
        history_features: Array,
        items: Array,
        pair_features: Array,
    ) -> Float[Array, "members candidates 2"]:
        """Returns each member's leave logit for each of `items`, after a skip and after a like.

        Args:
            catalogue: The catalogue of `items`.
            state: The user's state at the request.
            context: The request's context codes, of shape [fields].
            history_features: The result of `compute_history_features` for `state`.
            items: The indices of the candidate items.
            pair_features: The result of `compute_item_history_features` for `state` and `items`.
        """
        context_term = sum(effects[code] for effects, code in zip(self.context_effects, context, strict=True))
        baseline_logit = self.user_effects[state.user] + context_term
        history_inputs = self.history_scaler(jnp.append(history_features, baseline_logit))
        is_tag_repeat = pair_features[:, 0]
        item_estimates = self.item_leave_effects(catalogue, state.user, items, is_tag_repeat)

        def predict_member(linear_model: StayLinearModel, network: StayResidualNetwork, estimates: Array) -> Array:
            pair_inputs = self.item_effect_gate * self.pair_scaler(jnp.column_stack([pair_features, estimates]))
            step = jnp.minimum(state.step, MAX_STEP_INDEX)
            return compute_member_logits(linear_model, network, step, history_inputs, pair_inputs)

        return jax.vmap(predict_member)(self.linear_models, self.residual_networks, item_estimates)
