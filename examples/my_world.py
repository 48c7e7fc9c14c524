"""A custom world: generated users, whose leave probability grows with each recent item that has the same tag.

longplay simulate examples/my_world.py --agent planner --agent myopic
"""

import jax
import jax.numpy as jnp

from longplay.research import Rule, World, generated_tastes

LOOKBACK = 4


class TagFatigueRule(Rule):
    """A logistic leave rule, in the number of tags that an item shares with the last `LOOKBACK` items."""

    tags: jax.Array  # shape: (items, tags)

    def chance(self, user, history, items, liked):
        """Returns the probability that `user` leaves after each of `items`.

        `history` has the visit's items, latest first and padded with -1. `liked` is 1 for a like and 0 for a skip.
        """
        recent_items = history[:LOOKBACK]
        is_valid = (recent_items >= 0).astype(float)
        recent_tag_counts = is_valid @ self.tags[recent_items]
        logits = -3 + 1.5 * self.tags[items] @ recent_tag_counts - 0.5 * liked
        return jax.nn.sigmoid(logits)


def make_world(data, seed):
    """Returns the world for `seed`. It needs nothing from the data directory `data`."""
    likes, tags = generated_tastes(users=500, items=1500, seed=seed)
    return World.of(likes, tags, TagFatigueRule(jnp.asarray(tags, float)))
