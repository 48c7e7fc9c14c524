"""An oracle that substitutes a simulated world's true leave rule for the learned stay head."""

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Float, Int

from longplay.arrays import Array
from longplay.nets.layers import Standardiser
from longplay.scorers.base import ItemSelection, select_item_rows
from longplay.state.features import compute_smoothed_logit
from longplay.state.types import Catalogue, State
from longplay.user_model.controls import ENGAGEMENT_MEMBER_COUNT
from longplay.worlds.leave_rules import MAX_VISIT_STEPS, Rule


class OracleLeaveRule(eqx.Module):
    """Adapts a world's leave rule to a model's user and item indices."""

    rule: Rule
    world_user_indices: Int[Array, " users"]  # the world's index of each of the model's users
    world_item_indices: Int[Array, " items"]  # likewise for items, with -1 for an item that is not in the world
    max_steps: int  # the maximum length of a visit

    def compute_leave_probability(
        self, state: State, items: Int[Array, " candidates"], liked: Array
    ) -> Float[Array, " candidates"]:
        """Returns the probability that the user in `state` leaves after each of `items`. `liked` is 1 or 0."""
        is_current_visit = jnp.arange(MAX_VISIT_STEPS) < state.depth
        recent_items = self.world_item_indices[state.items[:MAX_VISIT_STEPS]]
        visit_history = jnp.where(is_current_visit, recent_items, -1)
        world_user = self.world_user_indices[state.user]
        world_items = self.world_item_indices[items]
        return self.rule.chance(world_user, visit_history, world_items, liked)


class OracleStayHead(eqx.Module):
    """Implements the interface of `StayHead` with the true leave rule."""

    oracle_rule: OracleLeaveRule
    history_scaler: Standardiser
    item_effect_gate: float = 1.0

    def compute_item_leave_effects(self, items: ItemSelection) -> Float[Array, " candidates"]:
        """Returns the leave logit of each of `items`, if the world's user 0 skips it at the first step of a visit."""
        zero = jnp.zeros((), jnp.int32)
        empty_history = jnp.full(MAX_VISIT_STEPS, -1)
        world_items = select_item_rows(self.oracle_rule.world_item_indices, items)
        leave_probabilities = self.oracle_rule.rule.chance(zero, empty_history, world_items, zero)
        return compute_smoothed_logit(leave_probabilities)

    def compute_leave_logits(
        self,
        catalogue: Catalogue,
        state: State,
        context: Array,
        history_features: Array,
        items: Array,
        pair_features: Array,
    ) -> Float[Array, "members candidates 2"]:
        """Returns the leave logit of the user in `state` for each of `items`, after a skip and after a like.

        All ensemble members agree. The other parameters are those of `StayHead.compute_leave_logits`, and are unused.
        """
        after_skip = self.oracle_rule.compute_leave_probability(state, items, jnp.array(0.0))
        after_like = self.oracle_rule.compute_leave_probability(state, items, jnp.array(1.0))
        leave_logits = compute_smoothed_logit(jnp.stack([after_skip, after_like], -1))
        return jnp.broadcast_to(leave_logits, (ENGAGEMENT_MEMBER_COUNT, *leave_logits.shape))
