"""The policy that writes a world's log."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, PRNGKeyArray

from longplay.arrays import Array
from longplay.nets.layers import to_device_float32
from longplay.worlds.rollout import WorldPolicy, run_world_policy
from longplay.worlds.world import SimulatedEvent, SimulatedUserState, World

SAME_TAG_PROBABILITY = 0.3  # how often it stays with the last item's tags


class LoggingPolicy(WorldPolicy):
    """Favours liked items a little and often stays on a topic. It knows nothing of the user, and repeats an item
    only once it has shown them all, and never within a visit."""

    item_weights: Float[Array, " items"]
    tags: Bool[Array, "items tags"]

    def recommend(
        self, memory: Bool[Array, " items"], user_state: SimulatedUserState, k: int, key: PRNGKeyArray
    ) -> Array:
        """Samples one item. `memory` marks the items that the user has been shown."""
        topic_draw, item_draw = jax.random.uniform(key, (2,))
        last_tags = self.tags[user_state.visit_history[0]] & (user_state.step > 0)
        shares_tag = self.tags @ last_tags.astype(jnp.float32) > 0
        is_off_topic = (topic_draw < SAME_TAG_PROBABILITY) & ~shares_tag
        weights = self.item_weights * jnp.where(memory, 1e-9, 1) * jnp.where(is_off_topic, 1e-4, 1)
        weights = weights.at[user_state.visit_history].multiply(1e-9, wrap_negative_indices=False)
        cumulative_weights = jnp.cumsum(weights)
        return jnp.argmax(cumulative_weights > item_draw * cumulative_weights[-1] * (1 - 1e-6))[None]

    def observe(self, memory: Bool[Array, " items"], event: SimulatedEvent) -> Array:
        return memory.at[event.item].set(True)


def generate_world_log(world: World, seed: int) -> tuple[np.ndarray, SimulatedEvent]:
    """Returns the user of each event, and the events, of 14 days of `world` under the logging policy with `seed`."""
    user_count, item_count = world.rewards.shape
    rng = np.random.default_rng([seed, 2])
    mean_rewards = np.asarray(world.rewards).mean(0).clip(0)
    weights = np.sqrt(mean_rewards + 0.01) * np.exp(rng.normal(0, 0.3, item_count))
    policy = LoggingPolicy(to_device_float32(weights), world.tags)
    is_shown = np.zeros((user_count, item_count), bool)
    return run_world_policy(world, policy, is_shown, np.arange(user_count, dtype=np.int32), 1, seed)


def generate_sized_log(world: World, row_count: int, seed: int) -> tuple[np.ndarray, SimulatedEvent]:
    """`generate_world_log` with about `row_count` rows. Visit rates are scaled if they miss that by over a sixth."""
    users, events = generate_world_log(world, seed)
    if abs(len(users) / row_count - 1) < 1 / 6:
        return users, events
    scaled_world = dataclasses.replace(world, visit_rates=world.visit_rates * row_count / len(users))
    return generate_world_log(scaled_world, seed)
