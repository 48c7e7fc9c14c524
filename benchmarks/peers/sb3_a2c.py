"""Times Stable-Baselines3's A2C in a batched NumPy implementation of the tag-rule world."""

import json
import sys
import time
from pathlib import Path

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete
from stable_baselines3 import A2C
from stable_baselines3.common.vec_env import VecEnv

TAG_WINDOW = 4
HISTORY_LENGTH = 3
MAX_VISIT_STEPS = 30
ENVIRONMENT_COUNT = 100


class TagRuleEnvironment(VecEnv):
    """`environment_count` visits. A user leaves when an item shares a tag with one of the last `TAG_WINDOW` items.

    `arrays` has `rewards` (users, items), `tags` and `item_vectors`, in which item 0 is padding. `seed` draws users.
    """

    def __init__(self, arrays: dict[str, np.ndarray], environment_count: int, seed: int):
        self.rewards = arrays["rewards"]
        self.tags = arrays["tags"]
        self.item_vectors = arrays["item_vectors"]
        self.rng = np.random.default_rng(seed)
        self.render_mode = None
        observation_space = Box(-np.inf, np.inf, (self.item_vectors.shape[1] + 1,))
        super().__init__(environment_count, observation_space, Discrete(len(self.tags) - 1))
        self.users = np.zeros(environment_count, int)
        self.steps = np.zeros(environment_count, int)
        self.recent_items = np.zeros((environment_count, TAG_WINDOW), int)

    def _get_observations(self):
        items = self.recent_items[:, :HISTORY_LENGTH]
        mean_vectors = self.item_vectors[items].mean(1)
        mean_rewards = self.rewards[self.users[:, None], items].mean(1)
        return np.column_stack([mean_vectors, mean_rewards])

    def _start_visits(self, indices):
        self.users[indices] = self.rng.integers(len(self.rewards), size=len(indices))
        self.steps[indices] = 0
        self.recent_items[indices] = 0

    def reset(self):
        self._start_visits(np.arange(self.num_envs))
        return self._get_observations()

    def step_async(self, actions):
        self.shown_items = actions + 1

    def step_wait(self):
        recent_tags = self.tags[self.recent_items].any(1)
        is_terminated = (recent_tags & self.tags[self.shown_items]).any(1)
        rewards = self.rewards[self.users, self.shown_items]
        self.recent_items = np.column_stack([self.shown_items, self.recent_items[:, :-1]])
        self.steps += 1

        is_truncated = ~is_terminated & (self.steps == MAX_VISIT_STEPS)
        infos: list[dict] = [{}] * self.num_envs
        final_observations = self._get_observations()[is_truncated]
        for index, observation in zip(np.flatnonzero(is_truncated), final_observations, strict=True):
            infos[index] = {"TimeLimit.truncated": True, "terminal_observation": observation}
        is_done = is_terminated | is_truncated
        self._start_visits(np.flatnonzero(is_done))
        return self._get_observations(), rewards, is_done, infos

    def get_attr(self, name, indices=None):
        return [getattr(self, name)]

    def _ignore_call(self, *arguments, **keywords):
        """Implements the abstract methods of `VecEnv` that A2C does not need."""

    close = _ignore_call
    set_attr = _ignore_call
    env_method = _ignore_call
    env_is_wrapped = _ignore_call


def evaluate_greedy_policy(agent: A2C, arrays: dict[str, np.ndarray]) -> float:
    """Returns `agent`'s mean reward over one visit of each user in `arrays`."""
    user_count = len(arrays["rewards"])
    environment = TagRuleEnvironment(arrays, user_count, 99)
    observations = environment.reset()
    environment.users = np.arange(user_count)
    is_first_visit = np.ones(user_count, bool)
    total_reward = 0.0
    for _ in range(MAX_VISIT_STEPS):
        actions, _ = agent.predict(observations, deterministic=True)
        observations, rewards, is_done, _ = environment.step(actions)
        total_reward += float((rewards * is_first_visit).mean())
        is_first_visit &= ~is_done
    return total_reward


def main() -> None:
    """The options are `step_count`, `learning_rate` and `seed`."""
    directory = Path(sys.argv[1])
    options = json.loads(sys.argv[2])
    arrays = dict(np.load(directory / "arrays.npz"))
    torch.set_num_threads(1)
    agent = A2C(
        "MlpPolicy",
        TagRuleEnvironment(arrays, ENVIRONMENT_COUNT, options["seed"]),
        learning_rate=options["learning_rate"],
        gamma=0.9,
        gae_lambda=0.95,
        use_rms_prop=False,
        policy_kwargs={"net_arch": [64, 64], "activation_fn": torch.nn.ReLU},
        seed=options["seed"],
    )

    start_time = time.process_time()
    agent.learn(options["step_count"])
    seconds = time.process_time() - start_time
    payload = {"seconds": seconds, "reward": evaluate_greedy_policy(agent, arrays)}
    (directory / "result.json").write_text(json.dumps(payload))


if __name__ == "__main__":
    main()
