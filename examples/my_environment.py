"""A Gymnasium environment as a world: longplay simulate gym:examples/my_environment.py --agent auto --agent myopic"""

import gymnasium
import numpy as np

from longplay.research import SlateEnvironment

ITEM_COUNT = 40
SNACK_COUNT = 20  # the other items are meals


class AppetiteEnvironment(gymnasium.Env):
    """A snack gets 80% of clicks and a meal 60%, but for two steps after a snack, nothing gets more than 10%."""

    action_space = gymnasium.spaces.Discrete(ITEM_COUNT)
    observation_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        self.last_snack_step = -np.inf
        return 0, {}

    def step(self, action):
        self.step_count += 1
        is_snack = action < SNACK_COUNT
        click_probability = 0.8 if is_snack else 0.6
        if self.step_count - self.last_snack_step <= 2:
            click_probability = 0.1
        if is_snack:
            self.last_snack_step = self.step_count
        click = int(self.np_random.random() < click_probability)
        return click, float(click), False, self.step_count == 30, {}


def make_adapter():
    tags = ["crisps", "sweets"] * (SNACK_COUNT // 2) + ["soup", "stew"] * ((ITEM_COUNT - SNACK_COUNT) // 2)
    return SlateEnvironment(AppetiteEnvironment, item_tags=tags)
