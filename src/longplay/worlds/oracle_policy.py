"""A reference policy that knows the true leave rule."""

import jax
import jax.numpy as jnp
from jaxtyping import Bool, Float, Int

from longplay.arrays import Array
from longplay.worlds.world import SimulatedUserState, World, advance_within_visit


def build_oracle_list(
    world: World,
    user_state: SimulatedUserState,
    rewards: Float[Array, " items"],
    like_probabilities: Float[Array, " items"],
    allowed: Bool[Array, " items"],
    horizon: Float[Array, ""],
    k: int,
) -> Int[Array, " k"]:
    """Returns `k` items, each the best of those `allowed` by reward + `horizon` x the true probability of staying.

    Args:
        world: Gives the leave rule.
        user_state: The user's state before the first slot.
        rewards: Each item's expected reward.
        like_probabilities: Each item's probability of a like.
        allowed: The items that may be shown.
        horizon: The value of staying, in units of reward. With 0, the list is myopic.
        k: The number of slots.
    """
    items = jnp.arange(len(rewards))

    def fill_slot(carry: tuple[SimulatedUserState, Array], _: None) -> tuple[tuple, Array]:
        state, is_remaining = carry
        leave_after_like = world.rule.chance(state.user, state.visit_history, items, jnp.array(1))
        leave_after_skip = world.rule.chance(state.user, state.visit_history, items, jnp.array(0))
        stay_probabilities = 1 - like_probabilities * leave_after_like - (1 - like_probabilities) * leave_after_skip
        item = jnp.argmax(jnp.where(is_remaining, rewards + horizon * stay_probabilities, -jnp.inf))
        return (advance_within_visit(world, state, item), is_remaining & (items != item)), item

    return jax.lax.scan(fill_slot, (user_state, allowed), length=k)[1]
