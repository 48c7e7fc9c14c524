"""Gymnasium worlds in which an item changes the user's later responses. Nobody leaves before the episode ends.

These numbers were fixed before any agent ran here. Do not move them to suit an agent.
"""

from collections import deque
from functools import partial
from typing import Any

import gymnasium
import numpy as np
import scipy

from longplay.worlds.slate_environment import SlateEnvironment

RESPONSE_WORLD_NAMES = ("boredom", "trust", "growth", "steady")
RESPONSE_TOPIC_COUNT = 8
RESPONSE_ITEM_COUNT = 200
EPISODE_STEP_COUNT = 60
TASTE_STD = 0.8
BOREDOM_LOGIT = 0.7  # each showing lowers the logit of its topic by this
BOREDOM_DECAY = 0.75  # for each step
BAIT_FRACTION = 0.15
BAIT_LOGIT = 1.5
DISTRUST_LOGIT = 0.4  # each click on bait lowers every logit by this, after the delay
DISTRUST_DELAY_STEPS = 3
DISTRUST_DECAY = 0.93
GROWTH_TOPIC = 0
GROWTH_START_LOGIT = -1.5
GROWTH_LOGIT = 0.3  # each showing of that topic raises its logit by this
GROWTH_DECAY = 0.93


class ResponseEnvironment(gymnasium.Env):
    """Users with fixed tastes for topics, and one further `effect`, for the items that `world_seed` draws.

    | `effect` | What an item does |
    |---|---|
    | `boredom` | Lowers the clicks on its topic for a few steps |
    | `trust` | If it is bait, which no tag reveals, it wins clicks, and each lowers all later clicks |
    | `growth` | If it has one unpopular topic, it raises the later clicks on that topic |
    | `steady` | Nothing |
    """

    def __init__(self, effect: str, world_seed: int) -> None:
        rng = np.random.default_rng([world_seed, 12])
        self.effect = effect
        self.topics = np.arange(RESPONSE_ITEM_COUNT) % RESPONSE_TOPIC_COUNT
        self.item_logits = rng.normal(-1.2, 0.4, RESPONSE_ITEM_COUNT)
        self.is_bait = (rng.random(RESPONSE_ITEM_COUNT) < BAIT_FRACTION) & (effect == "trust")
        self.item_logits += BAIT_LOGIT * self.is_bait
        if effect == "growth":
            self.item_logits[self.topics == GROWTH_TOPIC] += GROWTH_START_LOGIT
        self.action_space = gymnasium.spaces.Discrete(RESPONSE_ITEM_COUNT)
        self.observation_space = gymnasium.spaces.Discrete(2)  # the last click

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[int, dict[str, Any]]:
        super().reset(seed=seed)
        self.tastes = self.np_random.normal(0, TASTE_STD, RESPONSE_TOPIC_COUNT)
        self.effect_logits = np.zeros(RESPONSE_TOPIC_COUNT)
        self.pending_distrust = deque([0.0] * DISTRUST_DELAY_STEPS)
        self.step_count = 0
        return 0, {}

    def compute_click_probability(self, item: int) -> float:
        """Returns the probability that the user clicks `item` now."""
        topic = self.topics[item]
        return float(scipy.special.expit(self.item_logits[item] + self.tastes[topic] + self.effect_logits[topic]))

    def step(self, action: int) -> tuple[int, float, bool, bool, dict[str, Any]]:
        click = int(self.np_random.random() < self.compute_click_probability(action))
        topic = self.topics[action]
        if self.effect == "boredom":
            self.effect_logits *= BOREDOM_DECAY
            self.effect_logits[topic] -= BOREDOM_LOGIT
        elif self.effect == "trust":
            self.pending_distrust.append(DISTRUST_LOGIT * click * self.is_bait[action])
            self.effect_logits = DISTRUST_DECAY * self.effect_logits - self.pending_distrust.popleft()
        elif self.effect == "growth":
            self.effect_logits *= GROWTH_DECAY
            self.effect_logits[topic] += GROWTH_LOGIT * (topic == GROWTH_TOPIC)
        self.step_count += 1
        return click, float(click), False, self.step_count == EPISODE_STEP_COUNT, {}


def build_response_world(name: str, seed: int) -> SlateEnvironment:
    """Returns the world `name` of `RESPONSE_WORLD_NAMES`, with the items of `seed` and their topics as tags."""
    make_environment = partial(ResponseEnvironment, name, seed)
    return SlateEnvironment(make_environment, [f"topic {topic}" for topic in make_environment().topics])
