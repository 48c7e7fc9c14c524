"""When a simulated user leaves."""

from abc import abstractmethod

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jaxtyping import Bool, Float, Int

from longplay.arrays import Array

MAX_VISIT_STEPS = 30
VisitHistory = Int[Array, " max_steps"]  # the visit's items so far, the latest first, and then -1


class Rule(eqx.Module):
    """When a simulated user leaves. A subclass implements `chance` with JAX operations."""

    @abstractmethod
    def chance(self, user: Array, earlier: VisitHistory, items: Int[Array, " n"], liked: Array) -> Float[Array, " n"]:
        """Returns the probability that the user leaves after each of `items`.

        Args:
            user: The user's index.
            earlier: The visit's items so far, the latest first, padded with -1.
            items: The item indices.
            liked: 1 for a like and 0 for a skip.
        """


def build_window_mask(earlier: VisitHistory, window: int, published: bool) -> Bool[Array, " window"]:
    """Marks the latest `window` items of `earlier` that a rule reads.

    With `published`, it reads only min(t, N - t) items while t < N, as DORL's published programs do.
    """
    # A logged visit may hold items that the world lacks, which are -1 too.
    step = jnp.max((jnp.arange(len(earlier)) + 1) * (earlier >= 0))
    is_shortened = published & (step < window)
    return (earlier[:window] >= 0) & (~is_shortened | (jnp.arange(window) < window - step))


class NeverLeaveRule(Rule):
    """The user stays until the visit's last step."""

    def chance(self, user: Array, earlier: VisitHistory, items: Array, liked: Array) -> Array:
        return jnp.zeros(len(items))


class TagRule(Rule):
    """The user leaves if a tag of the item occurs more than `limit` times in the previous `window` items."""

    tags: Bool[Array, "items tags"]
    window: int
    limit: int = 0
    published: bool = False

    def chance(self, user: Array, earlier: VisitHistory, items: Array, liked: Array) -> Array:
        in_window = build_window_mask(earlier, self.window, self.published)
        tag_counts = (self.tags[earlier[: self.window]] & in_window[:, None]).sum(0)
        return (self.tags[items] & (tag_counts > self.limit)).any(1).astype(jnp.float32)


class DistanceRule(Rule):
    """The user leaves if the item is near to any of the previous `window` items."""

    near: Bool[Array, "items items"]
    window: int
    published: bool = False

    @classmethod
    def of(cls, rewards: np.ndarray, distance: float, window: int, published: bool = False) -> DistanceRule:
        """Items are near if their columns of `rewards` are less than `distance` apart."""
        distances = scipy.spatial.distance.squareform(scipy.spatial.distance.pdist(rewards.T))
        return cls(jax.device_put(distances < distance), window, published)

    def chance(self, user: Array, earlier: VisitHistory, items: Array, liked: Array) -> Array:
        is_near = self.near[items[:, None], earlier[: self.window]]
        in_window = build_window_mask(earlier, self.window, self.published)
        return (is_near & in_window).any(1).astype(jnp.float32)


class LogisticLeaveRule(Rule):
    """The leave logit is the sum of the user's, a repeat's, the item's and a skip's effects.

    An item is a repeat if it shares a tag with any of the last three.
    """

    tags: Bool[Array, "items tags"]
    user_leave_logits: Float[Array, " users"]
    repeat_effects: Float[Array, " users"]  # positive if a repeat increases the user's leave probability
    item_leave_effects: Float[Array, " items"]
    skip_effect: Float[Array, ""]

    def chance(self, user: Array, earlier: VisitHistory, items: Array, liked: Array) -> Array:
        repeat_effect = self.repeat_effects[user]
        is_repeat = TagRule(self.tags, 3).chance(user, earlier, items, liked)
        # At the first step there is nothing to repeat, and a user who prefers repeats misses none.
        is_repeat = jnp.where(earlier[0] < 0, repeat_effect < 0, is_repeat)
        repeat_logit = repeat_effect * is_repeat - jnp.minimum(repeat_effect, 0)
        item_logit = repeat_logit + self.item_leave_effects[items] + self.skip_effect * (1 - liked)
        return jax.nn.sigmoid(self.user_leave_logits[user] + item_logit)
