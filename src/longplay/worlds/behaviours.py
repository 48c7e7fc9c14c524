"""The six ways that simulated users behave, over any matrix of likes.

These numbers were fixed before any agent was tuned. Do not move them to suit an agent.
"""

from typing import NamedTuple

import jax
import numpy as np
import scipy
from jaxtyping import Bool

from longplay.errors import InputError
from longplay.nets.layers import to_device_float32
from longplay.worlds.leave_rules import LogisticLeaveRule
from longplay.worlds.world import World

MEAN_LEAVE_LOGITS = {"fatigue": -4.3, "bait": -4.6, "binge": -4.3, "mixed": -4.3, "random": -2.05, "return": -2.05}
BEHAVIOUR_NAMES = tuple(MEAN_LEAVE_LOGITS)
FATIGUED_USER_SHARES = {"fatigue": 1.0, "binge": 0.0, "mixed": 0.5}  # the other users prefer repeats


class PreferenceMatrix(NamedTuple):
    likes: Bool[np.ndarray, "users items"]
    tags: Bool[np.ndarray, "items tags"]


def generated_tastes(users: int, items: int, seed: int, tags: int = 12) -> PreferenceMatrix:
    """Returns the likes of synthetic users, who like an item for its quality and for its one tag.

    Args:
        users: The number of users.
        items: The number of items.
        seed: The random seed.
        tags: The number of tags.
    """
    rng = np.random.default_rng(seed)
    tag_weights = 1 / np.arange(2, tags + 2)
    item_tags = np.eye(tags, dtype=bool)[rng.choice(tags, items, p=tag_weights / tag_weights.sum())]
    item_logits = rng.normal(0, 0.9, items)
    user_logits = rng.normal(0, 0.4, (users, 1))
    tag_logits = rng.normal(0, 0.9, (users, tags)) @ item_tags.T
    like_probabilities = scipy.special.expit(-2 + item_logits + user_logits + tag_logits)
    return PreferenceMatrix(rng.random((users, items)) < like_probabilities, item_tags)


def build_behaviour_world(behaviour: str, preferences: PreferenceMatrix, seed: int = 0) -> World:
    """Returns a world with the likes in `preferences`, whose users have `behaviour`. `seed` draws their effects."""
    if behaviour not in BEHAVIOUR_NAMES:
        raise InputError(f"Unknown world {behaviour!r}. Use one of: {', '.join(BEHAVIOUR_NAMES)}.")
    rng = np.random.default_rng([seed, 1])
    user_count, item_count = preferences.likes.shape

    repeat_effects = np.zeros(user_count)
    if behaviour in FATIGUED_USER_SHARES:
        repeat_effects = np.where(rng.random(user_count) < FATIGUED_USER_SHARES[behaviour], 3.0, -3.0)

    # Every behaviour makes the draws below, so that its later draws do not depend on which are used.
    popularity_quantiles = scipy.stats.rankdata(preferences.likes.mean(0)) / item_count
    is_bait = rng.random(item_count) < 0.1 + 0.3 * popularity_quantiles**4  # popular items are more often bait
    leave_effects = 4.4 * is_bait if behaviour == "bait" else np.zeros(item_count)

    tag_effects = preferences.tags @ rng.normal(0, 1, preferences.tags.shape[1])
    tag_effects = tag_effects / np.sqrt(preferences.tags.sum(1).clip(1))
    return_effects = 0.7 * (tag_effects - tag_effects.mean()) / tag_effects.std() + rng.normal(0, 0.3, item_count)
    if behaviour != "return":
        return_effects = np.zeros(item_count)

    rule = LogisticLeaveRule(
        tags=jax.device_put(preferences.tags),
        user_leave_logits=to_device_float32(MEAN_LEAVE_LOGITS[behaviour] + rng.normal(0, 0.3, user_count)),
        repeat_effects=to_device_float32(repeat_effects),
        item_leave_effects=to_device_float32(leave_effects),
        skip_effect=to_device_float32(0.0 if behaviour in ("random", "return") else 0.2),
    )
    visit_rates = 0.92 * np.exp(rng.normal(0, 0.3, user_count))
    return World(
        rewards=to_device_float32(preferences.likes),
        tags=rule.tags,
        rule=rule,
        visit_rates=to_device_float32(visit_rates),
        item_return_effects=to_device_float32(return_effects),
        like_threshold=0.0,
    )
