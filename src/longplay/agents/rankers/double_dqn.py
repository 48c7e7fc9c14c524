"""Dueling double DQN over each request's candidates, which DRN and IDQN share.

After a warm start, the head predicts the immediate reward, and the network learns the rest of Q. Without a warm start,
the network learns all of Q.
"""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, PRNGKeyArray

from longplay.agents.drn.network_types import RESPONSE_OUTCOME_COUNT
from longplay.agents.rankers.inputs import CandidateFeatures, InputEncoder, RequestFeatures
from longplay.agents.rankers.ranker import LongTermValue, RankerNetwork
from longplay.agents.rankers.shrinkage import estimate_shrinkage, fit_item_advantages
from longplay.agents.rankers.supervised import RANKER_BATCH_SIZES
from longplay.agents.rankers.training_rows import RankerRows
from longplay.agents.rankers.transitions import QObjective, RankerTransitions
from longplay.arrays import Array
from longplay.learning.optimizer import initialize_optimizer_state, polyak_update, run_optimizer_steps
from longplay.learning.rl_losses import compute_double_q_value, compute_dueling_q_values, compute_td_target
from longplay.nets.layers import to_device_float32
from longplay.state.replay import map_batches, take_rows
from longplay.state.types import Catalogue

Q_CANDIDATE_COUNT = 6  # the candidates of each row that Q-learning uses
POLYAK_RATE_PER_STEP = 1 / 96  # the target network's step size, for each gradient step of a round
MAX_SHRINKAGE_TRANSITIONS = 100_000
VALIDATION_USER_MODULUS = 5  # one user in this many is excluded from a cautious learner's training, for validation


class ReplayBuffer(NamedTuple):
    """Rows, and the head's predictions for their first `Q_CANDIDATE_COUNT` candidates: zeros without a warm start."""

    rows: RankerRows
    expected_rewards: Float[np.ndarray, "rows candidates"]
    like_probabilities: Float[np.ndarray, "rows candidates"]


class ReplayRequest(NamedTuple):
    """The fields of a `ReplayBuffer` row from which Q is computed."""

    request: RequestFeatures
    candidates: CandidateFeatures
    expected_rewards: Float[Array, " candidates"]
    like_probabilities: Float[Array, " candidates"]


class TransitionBatch(NamedTuple):
    """One transition, or a batch of them on leading axes. The action is the first candidate of `current_request`."""

    current_request: ReplayRequest
    next_request: ReplayRequest
    is_liked: Bool[Array, "..."]
    reward: Float[Array, "..."]
    has_next_step: Bool[Array, "..."]


class TDConstants(NamedTuple):
    """The inputs of the temporal-difference loss that a training round does not change."""

    input_encoder: InputEncoder
    target_value: LongTermValue
    discount: Float[Array, ""]
    is_warm_started: bool
    is_implicit_feedback: bool


def _compute_response_q_values(
    long_term_value: LongTermValue, constants: TDConstants, request: ReplayRequest
) -> Float[Array, "candidates responses"]:
    """Returns the dueling network's Q = V + A for each candidate and response, without the head's reward."""
    network = long_term_value.network
    value, advantages = network(constants.input_encoder, request.request, request.candidates)
    if value is None:
        q_values = advantages
    elif constants.is_warm_started:
        q_values = compute_dueling_q_values(value, advantages)
    else:
        q_values = value + advantages
    return long_term_value.offset + long_term_value.scale * (network.bias + q_values)


def _compute_expected_q_values(
    long_term_value: LongTermValue, constants: TDConstants, request: ReplayRequest
) -> Float[Array, " candidates"]:
    """Returns each candidate's Q in expectation over the response, including the head's reward."""
    q_values = _compute_response_q_values(long_term_value, constants, request)
    return request.expected_rewards + q_values[:, 0] + request.like_probabilities * (q_values[:, -1] - q_values[:, 0])


def compute_double_dqn_target(
    online_value: LongTermValue, constants: TDConstants, transition: TransitionBatch
) -> Float[Array, ""]:
    """Returns the double DQN target y = r + gamma * Q(s', argmax_a' Q(s', a'; W); W') (DRN, equation 2).

    Args:
        online_value: Has the weights W, which select the next action a'. No gradient flows to them.
        constants: Has gamma, and the target weights W', which evaluate a'.
        transition: One transition, with the reward r and the next request s'.
    """
    next_request = transition.next_request
    candidate_count = len(next_request.expected_rewards)
    # With implicit feedback the user selects the next item, so a' is the logged one. Only the paper's recipe, without a
    # warm start, maximises over the candidates as if the agent selected it.
    action_count = 1 if constants.is_implicit_feedback and constants.is_warm_started else candidate_count
    action_mask = jnp.arange(candidate_count) < action_count
    online_q = _compute_expected_q_values(jax.lax.stop_gradient(online_value), constants, next_request)
    target_q = _compute_expected_q_values(constants.target_value, constants, next_request)
    next_value = compute_double_q_value(online_q, target_q, action_mask)
    return compute_td_target(transition.reward, transition.has_next_step, next_value, constants.discount)


def _compute_q_values_and_targets(
    network: RankerNetwork, constants: TDConstants, batch: TransitionBatch
) -> tuple[Float[Array, "transitions candidates"], Float[Array, " transitions"]]:
    """Returns each candidate's Q given the logged response, and each transition's double DQN target."""
    online_value = constants.target_value._replace(network=network)

    def evaluate_transition(transition: TransitionBatch) -> tuple[Array, Array]:
        target = compute_double_dqn_target(online_value, constants, transition)
        q_values = _compute_response_q_values(online_value, constants, transition.current_request)
        return jnp.where(transition.is_liked, q_values[:, -1], q_values[:, 0]), target

    return jax.vmap(evaluate_transition)(batch)


def compute_td_loss(
    network: RankerNetwork, constants: TDConstants, batch: TransitionBatch, key: PRNGKeyArray
) -> Float[Array, ""]:
    """Returns half the mean squared temporal-difference error of `network` on `batch`, in the network's units.

    This is an `optimizer.LossFunction`. `constants` has the target network, and `key` is unused.
    """
    q_values, targets = _compute_q_values_and_targets(network, constants, batch)
    losses = (q_values[:, 0] - targets) ** 2
    if constants.is_implicit_feedback and not constants.is_warm_started:
        # The other candidates count as skips, whose target has no immediate reward.
        skip_targets = targets - batch.reward
        losses += ((q_values[:, 1:] - skip_targets[:, None]) ** 2).mean(1)
    return losses.mean() / (2 * constants.target_value.scale**2)


@eqx.filter_jit
def _compute_predicted_and_target_advantages(constants: TDConstants, batch: TransitionBatch) -> tuple[Array, Array]:
    """Returns the target network's Q of each logged action and its double DQN target, minus the candidates' mean Q."""
    q_values, targets = _compute_q_values_and_targets(constants.target_value.network, constants, batch)
    mean_q_values = q_values.mean(1)
    return q_values[:, 0] - mean_q_values, targets - mean_q_values


class DoubleQLearner:
    """Trains the two networks of double DQN, `online_network` and that of `target_value`.

    After a warm start, the target network is a Polyak average of the online one. Without a warm start, the two swap
    after each round, as in the DRN and IDQN papers. In both cases `target_value` is the one to serve.

    Args:
        initial_value: The initial weights of both networks.
        input_encoder: Converts features to the networks' inputs.
        objective: The return to learn.
        is_cautious: Enables `update_shrinkage`, if `objective.is_warm_started`.
        rng: Samples the transitions.
    """

    def __init__(
        self,
        initial_value: LongTermValue,
        input_encoder: InputEncoder,
        objective: QObjective,
        is_cautious: bool,
        rng: np.random.Generator,
    ) -> None:
        self.input_encoder = input_encoder
        self.objective = objective
        self.has_shrinkage = is_cautious and objective.is_warm_started
        self.rng = rng
        self.reset_networks(initial_value)

    def reset_networks(self, long_term_value: LongTermValue) -> None:
        """Sets both networks to that of `long_term_value`, and resets the optimizer."""
        self.online_network = long_term_value.network
        self.target_value = long_term_value
        self.optimizer_state = initialize_optimizer_state(long_term_value.network)

    def _build_constants(self) -> TDConstants:
        return TDConstants(
            input_encoder=self.input_encoder,
            target_value=self.target_value._replace(item_advantages=None),
            discount=np.array(self.objective.discount, np.float32),
            is_warm_started=self.objective.is_warm_started,
            is_implicit_feedback=self.objective.is_implicit_feedback,
        )

    def _build_batch(self, replay_buffer: ReplayBuffer, transitions: RankerTransitions) -> TransitionBatch:
        requests = ReplayRequest(
            request=replay_buffer.rows.request,
            candidates=take_rows(replay_buffer.rows.candidates, np.s_[:, :Q_CANDIDATE_COUNT]),
            expected_rewards=replay_buffer.expected_rewards,
            like_probabilities=replay_buffer.like_probabilities,
        )
        is_liked = replay_buffer.rows.is_liked[transitions.row_index]
        if not self.objective.is_warm_started:  # Q does not depend on the response, so only output 0 is trained
            is_liked = np.zeros_like(is_liked)
        return TransitionBatch(
            current_request=take_rows(requests, transitions.row_index),
            next_request=take_rows(requests, transitions.next_row_index),
            is_liked=is_liked,
            reward=transitions.reward,
            has_next_step=transitions.has_next_step,
        )

    def _build_validation_mask(
        self, replay_buffer: ReplayBuffer, transitions: RankerTransitions
    ) -> Bool[np.ndarray, " transitions"]:
        if not self.has_shrinkage:
            return np.zeros(len(transitions.row_index), bool)
        return replay_buffer.rows.user[transitions.row_index] % VALIDATION_USER_MODULUS == 0

    def run_training_round(
        self,
        replay_buffer: ReplayBuffer,
        transitions: RankerTransitions,
        learning_rates: Float[np.ndarray, " steps"],
        batch_size: int,
        weight_decay: float,
    ) -> None:
        """Runs one round of experience replay, and then updates the target network.

        Args:
            replay_buffer: The rows that `transitions` indexes.
            transitions: The transitions to sample, with replacement. Those of validation users are excluded.
            learning_rates: One for each gradient step.
            batch_size: The number of transitions in a step.
            weight_decay: AdamW's weight decay.
        """
        training_indices = np.flatnonzero(~self._build_validation_mask(replay_buffer, transitions))
        if len(training_indices) == 0:
            return
        step_count = len(learning_rates)
        sampled_indices = self.rng.choice(training_indices, (step_count, batch_size))
        batches = self._build_batch(replay_buffer, take_rows(transitions, sampled_indices))
        trained_network, self.optimizer_state = run_optimizer_steps(
            compute_td_loss,
            self.online_network,
            self.optimizer_state,
            self._build_constants(),
            batches,
            learning_rates,
            weight_decay,
            self.rng,
        )
        if self.objective.is_warm_started:
            self.online_network = trained_network
            polyak_step_size = np.float32(step_count * POLYAK_RATE_PER_STEP)
            target_network = polyak_update(self.target_value.network, trained_network, polyak_step_size)
        else:
            self.online_network = self.target_value.network
            target_network = trained_network
        self.target_value = self.target_value._replace(network=target_network)

    def _fit_shrinkage(
        self, catalogue: Catalogue, replay_buffer: ReplayBuffer, transitions: RankerTransitions
    ) -> tuple[float, Float[np.ndarray, "items responses"]]:
        transition_count = len(transitions.row_index)
        if transition_count == 0:
            return 0.0, np.zeros((catalogue.n_items, RESPONSE_OUTCOME_COUNT))
        constants = self._build_constants()

        def compute_batch_advantages(transition_indices: np.ndarray) -> tuple[Array, Array]:
            batch = self._build_batch(replay_buffer, take_rows(transitions, transition_indices))
            return _compute_predicted_and_target_advantages(constants, batch)

        predicted_advantages, target_advantages = map_batches(
            compute_batch_advantages, transition_count, RANKER_BATCH_SIZES
        )
        rows = replay_buffer.rows
        shown_items = rows.candidates.items[transitions.row_index, 0]
        is_liked = rows.is_liked[transitions.row_index]
        item_advantages, residuals = fit_item_advantages(catalogue, shown_items, is_liked, target_advantages)

        users = rows.user[transitions.row_index]
        is_validation = self._build_validation_mask(replay_buffer, transitions)
        shrinkage = estimate_shrinkage(
            predicted_advantages[is_validation], residuals[is_validation], users[is_validation]
        )
        return shrinkage, item_advantages

    def update_shrinkage(
        self, catalogue: Catalogue, replay_buffer: ReplayBuffer, transitions: RankerTransitions
    ) -> None:
        """Refits the `shrinkage` and `item_advantages` of `target_value` on a sample of `transitions`.

        `transitions` indexes `replay_buffer`, and `catalogue` has the items' tags and features. Without
        `has_shrinkage`, nothing changes.
        """
        if not self.has_shrinkage:
            return
        sampled_indices = self.rng.permutation(len(transitions.row_index))[:MAX_SHRINKAGE_TRANSITIONS]
        sampled_transitions = take_rows(transitions, sampled_indices)
        shrinkage, item_advantages = self._fit_shrinkage(catalogue, replay_buffer, sampled_transitions)
        self.target_value = self.target_value._replace(
            shrinkage=to_device_float32(shrinkage), item_advantages=to_device_float32(item_advantages)
        )


def create_long_term_value(
    network: RankerNetwork, replay_buffer: ReplayBuffer, transitions: RankerTransitions, objective: QObjective
) -> LongTermValue:
    """Returns `network` as the initial value for learning `objective` from `transitions` of `replay_buffer`.

    After a warm start, its offset is about the mean of Q, and its scale keeps the network's outputs of the order of 1.
    """
    if not objective.is_warm_started or len(transitions.row_index) == 0:
        return LongTermValue.from_network(network)
    discounts = objective.discount * transitions.has_next_step
    max_next_rewards = replay_buffer.expected_rewards[transitions.next_row_index].max(1)
    one_step_returns = transitions.reward + discounts * max_next_rewards
    return LongTermValue(
        network=network,
        offset=to_device_float32(one_step_returns.mean() / (1 - discounts.mean())),
        scale=to_device_float32(one_step_returns.std() + 1e-3),
        shrinkage=to_device_float32(1.0),
    )
