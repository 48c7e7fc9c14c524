"""A ranker's experience replay while it serves, which is DRN's major update (section 4.1)."""

import dataclasses
import math
from typing import cast

import jax
import numpy as np
from jaxtyping import Float, Int

from longplay.agents.rankers.double_dqn import Q_CANDIDATE_COUNT, DoubleQLearner, ReplayBuffer
from longplay.agents.rankers.linucb import RidgeRegression
from longplay.agents.rankers.ranker import LongTermValue, RankerNetwork, Reranker, get_ranker
from longplay.agents.rankers.supervised import ResponseExamples, compute_response_loss, predict_linear_predictors
from longplay.agents.rankers.training_rows import RankerRows
from longplay.agents.rankers.transitions import build_q_objective, build_ranker_transitions
from longplay.arrays import FeedbackType
from longplay.learning.likelihoods import apply_inverse_link
from longplay.learning.optimizer import initialize_optimizer_state, is_finite, run_optimizer_steps
from longplay.scorers.base import TrainingData
from longplay.scorers.ensemble import ScorerEnsemble
from longplay.settings.algorithms import QRankerConfig, RankerConfig
from longplay.state.replay import take_rows

ONLINE_REPLAY_CAPACITY = 100_000  # rows
GRADIENT_STEPS_PER_UPDATE = 6
RECENT_REPLAY_ROWS = 2048  # half of each supervised batch is sampled from this many of the latest rows
ONLINE_LEARNING_RATE_SCALE = 0.3  # multiplies the setting `learning_rate` while serving
SHRINKAGE_UPDATE_INTERVAL = 48  # updates


def build_replay_buffer(rows: RankerRows, head: ScorerEnsemble | None, feedback_type: FeedbackType) -> ReplayBuffer:
    """Returns `rows` with the rewards of `feedback_type` that the network of `head` predicts for their candidates.

    If `head` is None the predictions are zero, so that the Q-network has to learn the immediate reward too.
    """
    zeros = np.zeros((len(rows.user), Q_CANDIDATE_COUNT), np.float32)
    if head is None:
        return ReplayBuffer(rows, expected_rewards=zeros, like_probabilities=zeros)
    skip_reward, like_reward = np.asarray(head.mean_reward_by_outcome)
    if feedback_type == "choice":
        return ReplayBuffer(rows, expected_rewards=zeros + like_reward, like_probabilities=zeros + 1)
    ranker = get_ranker(head)
    candidates = take_rows(rows.candidates, np.s_[:, :Q_CANDIDATE_COUNT])
    linear_predictors = predict_linear_predictors(ranker.network, ranker.input_encoder, rows.request, candidates)
    expected_rewards = apply_inverse_link(feedback_type, linear_predictors)
    reward_range = max(like_reward - skip_reward, 1e-6)
    like_probabilities = np.clip((expected_rewards - skip_reward) / reward_range, 0, 1)
    return ReplayBuffer(rows, expected_rewards, like_probabilities)


def _get_q_function(agent: Reranker) -> LongTermValue:
    """Returns what Q-learning trains in `agent`: its long-term value or, without a warm start, its ranker's network."""
    if agent.long_term_value is None:
        return LongTermValue.from_network(agent.ranker.network)
    return agent.long_term_value


def _allocate_ring_array(template: np.ndarray) -> np.ndarray:
    return np.zeros((ONLINE_REPLAY_CAPACITY, *template.shape[1:]), template.dtype)


class ReplayLearner:
    """Stores the latest `ONLINE_REPLAY_CAPACITY` rows in a ring buffer, and updates an agent from them.

    LinUCB stores no rows, and accumulates its ridge regression instead.

    Args:
        agent: The agent that will be updated.
        config: The agent's config.
        data: The log on which the agent was trained.
        rows: The initial rows, oldest first.
        rng: Samples the batches.
    """

    def __init__(
        self, agent: Reranker, config: RankerConfig, data: TrainingData, rows: RankerRows, rng: np.random.Generator
    ) -> None:
        self.config = config
        self.data = data
        self.rng = rng
        self.update_count = 0
        self.written_row_count = 0
        ranker = agent.ranker
        self.optimizer_state = initialize_optimizer_state(ranker.network)

        self.ridge_regression: RidgeRegression | None = None
        self.q_learner: DoubleQLearner | None = None
        if config.is_closed_form:
            self.ridge_regression = RidgeRegression(
                ranker.network.embeddings, ranker.input_encoder, data.feedback_type, config.weight_decay
            )
        elif agent.long_term_value is not None or not agent.is_warm_started:
            q_config = cast(QRankerConfig, config)  # only Q-learning produces such an agent
            objective = build_q_objective(data, q_config, float(agent.activeness_weight))
            q_function = _get_q_function(agent)
            self.q_learner = DoubleQLearner(q_function, ranker.input_encoder, objective, q_config.cautious, rng)

        first_entry = self._build_entries(agent, take_rows(rows, slice(1)))
        self.replay_buffer = jax.tree.map(_allocate_ring_array, first_entry)
        self.append_rows(agent, rows)

    def _build_entries(self, agent: Reranker, rows: RankerRows) -> ReplayBuffer:
        uses_head_rewards = self.q_learner is not None and self.q_learner.objective.is_warm_started
        head = agent.head if uses_head_rewards else None
        return build_replay_buffer(rows, head, self.data.feedback_type)

    def append_rows(self, agent: Reranker, rows: RankerRows) -> None:
        """Stores `rows`, which are later than the stored rows, with the predictions of `agent` for their candidates."""
        if self.ridge_regression is not None:
            self.ridge_regression.add_examples(ResponseExamples.from_rows(rows, self.data.feedback_type))
            return
        latest_rows = take_rows(rows, slice(-ONLINE_REPLAY_CAPACITY, None))
        entries = self._build_entries(agent, latest_rows)
        row_count = len(latest_rows.user)
        ring_indices = (self.written_row_count + np.arange(row_count)) % ONLINE_REPLAY_CAPACITY
        for ring_array, values in zip(jax.tree.leaves(self.replay_buffer), jax.tree.leaves(entries), strict=True):
            ring_array[ring_indices] = values
        self.written_row_count += row_count

    def _get_ring_indices(self) -> Int[np.ndarray, " rows"]:
        """Returns the indices of the stored rows in the ring buffer, oldest first."""
        overwritten_row_count = max(self.written_row_count - ONLINE_REPLAY_CAPACITY, 0)
        return np.arange(overwritten_row_count, self.written_row_count) % ONLINE_REPLAY_CAPACITY

    def delete_users(self, users: Int[np.ndarray, " deleted"]) -> None:
        """Erases the rows of `users` from the ring buffer, and moves the other rows to its start."""
        ring_indices = self._get_ring_indices()
        is_deleted = np.isin(self.replay_buffer.rows.user[ring_indices], users)
        retained_indices = ring_indices[~is_deleted]
        retained_count = len(retained_indices)
        for ring_array in jax.tree.leaves(self.replay_buffer):
            ring_array[:retained_count] = ring_array[retained_indices]
            ring_array[retained_count:] = 0
        self.written_row_count = retained_count

    def _build_learning_rates(self, step_count: int) -> Float[np.ndarray, " steps"]:
        return np.full(step_count, ONLINE_LEARNING_RATE_SCALE * self.config.learning_rate)

    def _train_response_network(self, agent: Reranker, ring_indices: np.ndarray) -> RankerNetwork:
        """Returns the ranker's network of `agent` after supervised steps on the rows at `ring_indices`."""
        half_batch_shape = (GRADIENT_STEPS_PER_UPDATE, math.ceil(self.config.batch / 2))
        uniform_indices = self.rng.choice(ring_indices, half_batch_shape)
        recent_indices = self.rng.choice(ring_indices[-RECENT_REPLAY_ROWS:], half_batch_shape)
        examples = ResponseExamples.from_rows(self.replay_buffer.rows, self.data.feedback_type)
        batches = take_rows(examples, np.hstack([uniform_indices, recent_indices]))
        constants = (agent.ranker.input_encoder, self.data.feedback_type)
        network, self.optimizer_state = run_optimizer_steps(
            compute_response_loss,
            agent.ranker.network,
            self.optimizer_state,
            constants,
            batches,
            self._build_learning_rates(GRADIENT_STEPS_PER_UPDATE),
            self.config.weight_decay,
            self.rng,
        )
        return network

    def _train_q_network(
        self, q_learner: DoubleQLearner, served_network: RankerNetwork, ring_indices: np.ndarray, now: float
    ) -> LongTermValue:
        """Returns the target value of `q_learner` after one round on the rows at `ring_indices`."""
        # A minor update may have moved `served_network` towards an explorer since the previous round.
        q_learner.target_value = q_learner.target_value._replace(network=served_network)
        transitions = build_ranker_transitions(self.replay_buffer.rows, ring_indices, now, q_learner.objective)
        step_count = GRADIENT_STEPS_PER_UPDATE
        if q_learner.objective.is_warm_started:
            step_count //= 2
        learning_rates = self._build_learning_rates(step_count)
        q_learner.run_training_round(
            self.replay_buffer, transitions, learning_rates, self.config.batch, self.config.weight_decay
        )
        if self.update_count % SHRINKAGE_UPDATE_INTERVAL == 0:
            q_learner.update_shrinkage(self.data.catalogue, self.replay_buffer, transitions)
        return q_learner.target_value

    def _train_agent(self, agent: Reranker, ring_indices: np.ndarray, now: float) -> Reranker:
        ranker_network, value_network = agent.weights
        if self.q_learner is None or self.q_learner.objective.is_warm_started:
            ranker_network = self._train_response_network(agent, ring_indices)
        if self.q_learner is None:
            return agent.replace_weights((ranker_network, value_network))
        if value_network is None:  # there is no warm start, so the ranker's network is all of Q
            q_function = self._train_q_network(self.q_learner, ranker_network, ring_indices, now)
            return agent.replace_weights((q_function.network, None))
        long_term_value = self._train_q_network(self.q_learner, value_network, ring_indices, now)
        trained_agent = agent.replace_weights((ranker_network, value_network))
        return dataclasses.replace(trained_agent, long_term_value=long_term_value)

    def update_agent(self, agent: Reranker, now: float) -> Reranker:
        """Returns `agent` after one major update at the time `now`, in seconds since 1970.

        If training diverges, it resets the optimizers and returns `agent` unchanged.
        """
        if self.ridge_regression is not None:
            return agent.replace_weights(self.ridge_regression.solve_networks())
        self.update_count += 1
        ring_indices = self._get_ring_indices()
        if len(ring_indices) == 0:
            return agent
        trained_agent = self._train_agent(agent, ring_indices, now)
        if is_finite((trained_agent.weights, trained_agent.long_term_value)):
            return trained_agent
        self.optimizer_state = initialize_optimizer_state(agent.ranker.network)
        if self.q_learner is not None:
            self.q_learner.reset_networks(_get_q_function(agent))
        return agent
