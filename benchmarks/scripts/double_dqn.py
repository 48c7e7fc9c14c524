"""Times Longplay's two double DQNs, `dqn`'s and DRN's, on the transitions that peers/d3rlpy_dqn.py gets."""

import json
import sys
import time
from itertools import islice
from pathlib import Path

import jax
import numpy as np

from longplay.agents.drn.network import DuelingNetwork
from longplay.agents.policy import q_learning
from longplay.agents.policy.networks import ActionSpace, Observation, PolicyNetwork
from longplay.agents.policy.simulator import PolicyTransition
from longplay.agents.rankers.double_dqn import DoubleQLearner, ReplayBuffer
from longplay.agents.rankers.inputs import CandidateFeatures, InputEncoder, RequestFeatures
from longplay.agents.rankers.ranker import LongTermValue, RankerNetwork
from longplay.agents.rankers.training_rows import RankerRows
from longplay.agents.rankers.transitions import QObjective, RankerTransitions
from longplay.learning.optimizer import STEPS_PER_ROUND
from longplay.nets.layers import Standardiser, to_device_float32
from longplay.state.replay import take_rows

DISCOUNT = 0.4
LEARNING_RATE = 1e-3
EMBEDDING_WIDTH = 16


def time_plain_dqn(arrays: dict[str, np.ndarray], batch_size: int, transition_count: int) -> float:
    """Returns the CPU seconds of `dqn`'s learner for `transition_count` samples of `arrays`, `batch_size` a step."""
    rng = np.random.default_rng(0)
    row_count = len(arrays["reward"])
    item_count = len(arrays["item_vectors"])
    all_items = jax.device_put(np.arange(item_count, dtype=np.int32))
    no_features = to_device_float32(np.zeros((item_count, 0)))
    action_space = ActionSpace(
        items=all_items,
        action_by_item=all_items,
        topics=no_features,
        item_vectors=to_device_float32(arrays["item_vectors"]),
        user_vectors=no_features,
        history_length=1,
        allows_repeats=True,
    )
    observations = Observation(
        user=np.zeros(row_count, np.int32),
        items=arrays["liked_items"][:, :1],
        rewards=np.zeros((row_count, 1), np.float32),
    )
    next_row_indices = (np.arange(row_count) + 1) % row_count
    transitions = PolicyTransition(
        observation=observations,
        action=arrays["candidate_items"][:, 0],
        reward=arrays["reward"],
        stay_probability=(~arrays["is_terminal"]).astype(np.float32),
        next_observation=take_rows(observations, next_row_indices),
        is_done=arrays["is_terminal"],
    )
    q_learning.DQN_BATCH_SIZE = batch_size  # it is not a setting
    round_count = transition_count // (batch_size * q_learning.TARGET_UPDATE_INTERVAL)

    start_time = time.process_time()
    network = PolicyNetwork.initialize(rng, action_space, "mean")
    variant = q_learning.QLearningVariant()
    rounds = q_learning.train_q_network(
        transitions, action_space, network, rng, learning_rate=LEARNING_RATE, discount=DISCOUNT, variant=variant
    )
    list(islice(rounds, round_count))
    return time.process_time() - start_time


def _build_replay_buffer(arrays: dict[str, np.ndarray]) -> ReplayBuffer:
    """The fields that do not affect speed are filled with any array of the right shape and dtype."""
    rewards = arrays["reward"]
    has_next_step = ~arrays["is_terminal"]
    users = np.zeros(len(rewards), np.int32)
    requests = RequestFeatures(
        features=arrays["request_features"],
        user=users,
        liked_items=arrays["liked_items"],
        skipped_items=arrays["liked_items"][:, :0],
        activeness=rewards,
    )
    rows = RankerRows(
        request=requests,
        candidates=CandidateFeatures(arrays["candidate_items"], arrays["candidate_features"]),
        reward=rewards,
        is_liked=has_next_step,
        user=users,
        time=rewards,
        is_visit_start=has_next_step,
        is_same_page=has_next_step,
    )
    zeros = np.zeros(arrays["candidate_items"].shape, np.float32)
    return ReplayBuffer(rows, expected_rewards=zeros, like_probabilities=zeros)


def time_drn_dqn(arrays: dict[str, np.ndarray], batch_size: int, transition_count: int) -> float:
    """Returns the CPU seconds of DRN's learner for `transition_count` samples of `arrays`, `batch_size` a step."""
    rng = np.random.default_rng(0)
    all_items = np.arange(len(arrays["item_vectors"]), dtype=np.int32)
    encoder = InputEncoder(
        item_codes=jax.device_put(all_items[:, None]),
        user_codes=jax.device_put(np.zeros((1, 0), np.int32)),
        request_scaler=Standardiser.from_rows(arrays["request_features"]),
        action_scaler=Standardiser.from_rows(arrays["candidate_features"][:, 0]),
    )
    replay_buffer = _build_replay_buffer(arrays)
    row_indices = np.arange(len(arrays["reward"]))
    next_row_indices = (row_indices + 1) % len(row_indices)
    transitions = RankerTransitions(row_indices, next_row_indices, arrays["reward"], ~arrays["is_terminal"])
    objective = QObjective(
        discount=DISCOUNT,
        activeness_weight=0,
        return_timeout_seconds=0,
        is_across_visits=False,
        is_warm_started=False,
        is_implicit_feedback=False,
    )
    body = DuelingNetwork.initialize(rng, encoder.get_input_sizes(EMBEDDING_WIDTH, False))
    network = RankerNetwork.initialize(rng, encoder, EMBEDDING_WIDTH, body)
    learning_rates = np.full(STEPS_PER_ROUND, LEARNING_RATE)

    start_time = time.process_time()
    learner = DoubleQLearner(LongTermValue.from_network(network), encoder, objective, False, rng)
    for _ in range(transition_count // (batch_size * STEPS_PER_ROUND)):
        learner.run_training_round(replay_buffer, transitions, learning_rates, batch_size, 0)
    return time.process_time() - start_time


def main() -> None:
    """The options are `network` ("plain" or "DRN's"), `batch_size` and `transition_count`."""
    directory = Path(sys.argv[1])
    options = json.loads(sys.argv[2])
    arrays = dict(np.load(directory / "arrays.npz"))
    time_learner = time_plain_dqn if options["network"] == "plain" else time_drn_dqn
    seconds = time_learner(arrays, options["batch_size"], options["transition_count"])
    (directory / "result.json").write_text(json.dumps({"seconds": seconds}))


if __name__ == "__main__":
    main()
