"""Trains Stable-Baselines3's PPO, unmodified, in Longplay's registered Coat environment."""

import json
import sys
from pathlib import Path

from stable_baselines3 import PPO
from stable_baselines3.common.env_checker import check_env
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

import longplay.gym  # noqa: F401  registers the environments


def main() -> None:
    """Writes the mean reward before and after training. The options are the environment's keywords."""
    directory = Path(sys.argv[1])
    options = json.loads(sys.argv[2])
    environments = make_vec_env("longplay/coat-v0", 8, seed=0, env_kwargs=options)
    check_env(environments.envs[0].unwrapped)
    agent = PPO("MlpPolicy", environments, n_steps=256, batch_size=256, gamma=0.9, seed=0)
    rewards = {}
    for label, step_count in (("untrained", 0), ("trained", 60_000)):
        agent.learn(step_count)
        mean_reward, _ = evaluate_policy(agent, environments, 400, deterministic=False)
        rewards[label] = round(float(mean_reward), 1)
    (directory / "result.json").write_text(json.dumps(rewards))


if __name__ == "__main__":
    main()
