"""Times Longplay's A2C in the world that peers/sb3_a2c.py implements."""

import json
import sys
import time
from itertools import islice
from pathlib import Path

import jax
import numpy as np
import polars as pl

from longplay import read_log
from longplay.agents.policy import simulator
from longplay.agents.policy.actor_critic import (
    A2C_ENVIRONMENT_COUNT,
    A2C_ROLLOUT_STEPS,
    A2C_UPDATES_PER_ROUND,
    train_actor_critic,
)
from longplay.agents.policy.networks import ActionSpace, PolicyNetwork
from longplay.nets.layers import to_device_float32
from longplay.state.transition import create_initial_states
from longplay.training.data import prepare_training_data
from longplay.user_model.oracle import OracleLeaveRule
from longplay.worlds.leave_rules import TagRule

TAG_WINDOW = 4
HISTORY_LENGTH = 3
MAX_VISIT_STEPS = 30
STEPS_PER_A2C_ROUND = A2C_ENVIRONMENT_COUNT * A2C_ROLLOUT_STEPS * A2C_UPDATES_PER_ROUND


def _build_action_space(item_vectors: np.ndarray) -> ActionSpace:
    all_items = jax.device_put(np.arange(len(item_vectors), dtype=np.int32))
    no_features = to_device_float32(np.zeros((len(item_vectors), 0)))
    return ActionSpace(
        items=all_items,
        action_by_item=all_items,
        topics=no_features,
        item_vectors=to_device_float32(item_vectors),
        user_vectors=no_features,
        history_length=HISTORY_LENGTH,
        allows_repeats=True,
    )


def _build_environment(rewards: np.ndarray, tags: np.ndarray) -> simulator.LearnedEnvironment:
    """Returns an environment with the true `rewards` (users, items) and the tag rule, without penalties."""
    user_count, item_count = rewards.shape
    all_items = np.arange(item_count, dtype=np.int32)
    catalogue = prepare_training_data(read_log(pl.DataFrame({"item_id": all_items[1:]}))).catalogue
    indices = jax.device_put(all_items)
    leave_rule = OracleLeaveRule(TagRule(jax.device_put(tags), TAG_WINDOW), indices, indices, MAX_VISIT_STEPS)
    device_rewards = to_device_float32(rewards)
    return simulator.LearnedEnvironment(
        catalogue=catalogue,
        start_states=jax.device_put(create_initial_states(catalogue, np.zeros(user_count, int))),
        rewards=device_rewards,
        uncertainties=0 * device_rewards,
        entropy_bonus=None,
        reward_coefficients=to_device_float32(np.zeros(3)),
        mean_reward_by_outcome=to_device_float32(np.arange(2)),
        stay_model=leave_rule,
        context=all_items[:0],
        step_seconds=to_device_float32(0),
        max_steps=MAX_VISIT_STEPS,
    )


def time_a2c(arrays_path: Path, step_count: int, learning_rate: float, seed: int) -> dict[str, float]:
    """Returns the CPU `seconds` of `step_count` steps at `learning_rate` from `seed`, and the greedy `reward`."""
    round_count, remainder = divmod(step_count, STEPS_PER_A2C_ROUND)
    if remainder:
        raise ValueError(
            f"step_count must be a multiple of {STEPS_PER_A2C_ROUND}, got {step_count}. The peer would take more steps."
        )
    arrays = np.load(arrays_path)
    rng = np.random.default_rng(seed)
    action_space = _build_action_space(arrays["item_vectors"])
    environment = _build_environment(arrays["rewards"], arrays["tags"])

    start_time = time.process_time()
    network = PolicyNetwork.initialize(rng, action_space, "mean")
    rounds = train_actor_critic(environment, action_space, network, rng, learning_rate=learning_rate, discount=0.9)
    networks = jax.block_until_ready(list(islice(rounds, round_count)))
    seconds = time.process_time() - start_time

    simulator.POLICY_EVALUATION_VISITS = len(environment.rewards)  # one visit of every user, as the peer evaluates
    return {"seconds": seconds, "reward": simulator.evaluate_greedy_policy(environment, action_space, networks[-1])}


def main() -> None:
    """The options are the keywords of `time_a2c`."""
    directory = Path(sys.argv[1])
    options = json.loads(sys.argv[2])
    payload = time_a2c(directory / "arrays.npz", **options)
    (directory / "result.json").write_text(json.dumps(payload))


if __name__ == "__main__":
    main()
