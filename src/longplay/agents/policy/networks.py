"""The observation, action space and network that DORL and its neural baselines share, and the agent that serves it."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from longplay.agents.base import SlotBySlot
from longplay.arrays import Array
from longplay.learning.sampling import SAMPLING_GROUP_SIZE
from longplay.nets.encoders import SEQUENCE_ENCODERS, SequenceEncoder
from longplay.nets.layers import MLP, Dense, sample_normal_weights, to_device_float32
from longplay.scorers.base import TrainingData
from longplay.scorers.deepfm import DeepFMScorer
from longplay.settings.algorithms import PolicyConfig
from longplay.state.types import Catalogue, State

POLICY_HIDDEN_SIZE = 64
POLICY_ENCODER_SIZE = 32
OBSERVATION_LENGTH = 32  # the number of a visit's latest events that are observed, and masked as actions
MASKED_SCORE = -1e9
# "scores" ranks by the score layer, "imitation" by the imitation layer, and "supported" by the score layer among the
# actions to which the imitation layer gives enough probability.
RankingMode = Literal["scores", "imitation", "supported"]


class Observation(NamedTuple):
    """The events of the current visit, latest first, padded with item 0."""

    user: Int[Array, "..."]
    items: Int[Array, "... events"]
    rewards: Float[Array, "... events"]


def get_observation(state: State) -> Observation:
    """Returns the events of the current visit in `state`, which may have leading batch axes."""
    is_in_visit = jnp.arange(OBSERVATION_LENGTH) < state.depth[..., None]
    return Observation(
        user=state.user,
        items=state.items[..., :OBSERVATION_LENGTH] * is_in_visit,
        rewards=state.rewards[..., :OBSERVATION_LENGTH] * is_in_visit,
    )


def is_unmasked(scores: Float[Array, "..."]) -> Bool[Array, "..."]:
    """Returns which of `scores` belong to available actions. A masked score is only approximately `MASKED_SCORE`."""
    return scores > MASKED_SCORE / 2


def _sum_embeddings(reward_model: DeepFMScorer, feature_codes: Int[Array, "rows fields"]) -> np.ndarray:
    """Sums the first member's embeddings of each row of `feature_codes`, and scales to a standard deviation of 0.5."""
    embeddings = np.asarray(reward_model.members.embeddings)[0]
    codes = np.asarray(feature_codes)
    sums = (embeddings[codes] * (codes > 0)[..., None]).sum(1)
    return sums / (2 * sums.std() + 1e-6)


class ActionSpace(eqx.Module):
    """The items that a policy can choose, and the fixed vectors that represent items and users."""

    items: Int[Array, " actions"]  # padded with item 0 to a multiple of `SAMPLING_GROUP_SIZE`
    action_by_item: Int[Array, " items"]  # out of range for an item that is not an action
    topics: Float[Array, "actions topics"]
    item_vectors: Float[Array, "items item_width"]
    user_vectors: Float[Array, "users user_width"]
    history_length: int  # the number of latest events that the network reads
    allows_repeats: bool

    @classmethod
    def from_training_data(
        cls, data: TrainingData, config: PolicyConfig, reward_model: DeepFMScorer, available_items: np.ndarray
    ) -> ActionSpace:
        """Returns the action space of the `config.actions` items of `available_items` with the most likes in `data`.

        An item's vector is the sum of its embeddings in `reward_model`, concatenated with indicators of its topics.
        """
        catalogue = data.catalogue
        event_weights = data.is_liked + 0.01  # impressions break ties
        popularity = np.bincount(data.events.item, event_weights, catalogue.n_items)[available_items]
        top_indices = np.argsort(-popularity, kind="stable")[: config.actions]
        items = np.sort(available_items[top_indices]).astype(np.int32)
        action_by_item = np.full(catalogue.n_items, len(items) + SAMPLING_GROUP_SIZE, np.int32)
        action_by_item[items] = np.arange(len(items))
        padded_items = np.pad(items, (0, -len(items) % SAMPLING_GROUP_SIZE))

        topics = np.asarray(catalogue.topics)
        topic_indicators = config.history * (topics > 0)  # the mean over the history is then a count
        item_vectors = np.column_stack([_sum_embeddings(reward_model, reward_model.codes.item_codes), topic_indicators])
        user_vectors = _sum_embeddings(reward_model, reward_model.codes.user_codes)
        if not config.personal:
            user_vectors = user_vectors[:, :0]
        return cls(
            items=jax.device_put(padded_items),
            action_by_item=jax.device_put(action_by_item),
            topics=to_device_float32(topics[padded_items]),
            item_vectors=to_device_float32(item_vectors),
            user_vectors=to_device_float32(user_vectors),
            history_length=config.history,
            allows_repeats=data.settings.repeats == "allow",
        )

    def mask_used_actions(self, scores: Float[Array, "batch actions"], observation: Observation) -> Array:
        """Returns `scores` with `MASKED_SCORE` for the items in `observation`, unless repeats are allowed."""
        if self.allows_repeats:
            return scores
        rows = jnp.arange(len(scores))[:, None]
        used_actions = self.action_by_item[observation.items]
        return scores.at[rows, used_actions].set(MASKED_SCORE, mode="drop")


class ActionWeights(NamedTuple):
    """A linear map from the hidden layer to one score for each action."""

    weight: Float[Array, "actions hidden"]
    bias: Float[Array, " actions"]

    def __call__(self, hidden: Float[Array, "batch hidden"]) -> Float[Array, "batch actions"]:
        """Returns the scores of all actions for each row of `hidden`."""
        return hidden @ self.weight.T + self.bias

    def score_actions(self, hidden: Float[Array, "... hidden"], actions: Int[Array, "..."]) -> Float[Array, "..."]:
        """Returns the scores of `actions` alone, which broadcast against the leading axes of `hidden`."""
        return (hidden * self.weight[actions]).sum(-1) + self.bias[actions]


class ActionOutputLayer(eqx.Module):
    """An output layer that adds topic weights to each action's weights, so that it generalises to similar items."""

    action_weights: ActionWeights
    topic_weights: Float[Array, "topics hidden"]

    @classmethod
    def initialize(cls, rng: np.random.Generator, action_space: ActionSpace) -> ActionOutputLayer:
        """Returns a layer for `action_space` whose outputs are near zero, with weights drawn from `rng`."""
        action_count, topic_count = action_space.topics.shape
        weight = sample_normal_weights(rng, (action_count, POLICY_HIDDEN_SIZE), 1e-3)
        bias = sample_normal_weights(rng, (action_count,), 0)
        topic_weights = sample_normal_weights(rng, (topic_count, POLICY_HIDDEN_SIZE), 0)
        return cls(ActionWeights(weight, bias), topic_weights)

    def build_weights(self, action_space: ActionSpace) -> ActionWeights:
        """Returns the combined weights, in which the padding of `action_space` has a bias of `MASKED_SCORE`."""
        weight = self.action_weights.weight + action_space.topics @ self.topic_weights
        bias = jnp.where(action_space.items > 0, self.action_weights.bias, MASKED_SCORE)
        return ActionWeights(weight, bias)


def compute_average_state(event_vectors: Float[Array, "batch events width"]) -> Float[Array, "batch width"]:
    """Returns the mean of `event_vectors`, each [item vector, reward]: DORL's state tracker (Gao et al., 2023)."""
    return event_vectors.mean(1)


class PolicyNetwork(eqx.Module):
    """A state encoder and a shared trunk, with output layers for V, for action scores and optionally for imitation."""

    encoder: tuple[Dense, SequenceEncoder] | None  # None uses `compute_average_state`
    trunk: MLP
    value_layer: Dense  # V. In Q-learning, Q is V plus an action's score
    score_layer: ActionOutputLayer
    imitation_layer: ActionOutputLayer | None

    @classmethod
    def initialize(
        cls,
        rng: np.random.Generator,
        action_space: ActionSpace,
        encoder_name: str,
        *,
        has_imitation_layer: bool = False,
    ) -> PolicyNetwork:
        """Returns an untrained network.

        Args:
            rng: The source of the initial weights.
            action_space: Determines the sizes of the inputs and outputs.
            encoder_name: "mean", or a key of `SEQUENCE_ENCODERS`.
            has_imitation_layer: Whether the network has an imitation layer.
        """
        event_width = action_space.item_vectors.shape[1] + 1
        if encoder_name == "mean":
            encoder = None
            state_width = event_width
        else:
            projection = Dense.initialize(rng, event_width, POLICY_ENCODER_SIZE)
            encoder_class = SEQUENCE_ENCODERS[encoder_name]
            encoder = (projection, encoder_class.initialize(rng, POLICY_ENCODER_SIZE, action_space.history_length))
            state_width = POLICY_ENCODER_SIZE
        input_width = state_width + action_space.user_vectors.shape[1]
        trunk = MLP.initialize(rng, (input_width, POLICY_HIDDEN_SIZE, POLICY_HIDDEN_SIZE), 1.4)
        imitation_layer = ActionOutputLayer.initialize(rng, action_space) if has_imitation_layer else None
        value_layer = Dense.initialize(rng, POLICY_HIDDEN_SIZE, 1, 0.0)
        score_layer = ActionOutputLayer.initialize(rng, action_space)
        return cls(encoder, trunk, value_layer, score_layer, imitation_layer)

    def __call__(
        self, action_space: ActionSpace, observation: Observation
    ) -> tuple[Float[Array, "batch hidden"], Float[Array, " batch"]]:
        """Returns the hidden layer and V for `observation`, which has one batch axis."""
        items = observation.items[:, : action_space.history_length]
        rewards = observation.rewards[:, : action_space.history_length]
        event_vectors = jnp.concatenate([action_space.item_vectors[items], rewards[..., None]], -1)
        if self.encoder is None:
            state_vectors = compute_average_state(event_vectors)
        else:
            projection, sequence_encoder = self.encoder
            chronological_inputs = projection(event_vectors[:, ::-1])
            is_event = items[:, ::-1] > 0
            state_vectors = sequence_encoder(chronological_inputs, is_event)[:, -1]
        trunk_inputs = jnp.column_stack([state_vectors, action_space.user_vectors[observation.user]])
        hidden = jax.nn.relu(self.trunk(trunk_inputs))
        return hidden, self.value_layer(hidden)[:, 0]


def compute_bcq_scores(scores: Array, imitation_logits: Array, support_threshold: float) -> Array:
    """Applies the action filter of discrete BCQ (Fujimoto et al., 2019) to `scores`, of shape [batch, actions].

    An action keeps its score if its probability under `imitation_logits`, relative to the most probable action, is at
    least `support_threshold`. The other actions rank below those, in order of probability.
    """
    log_relative_probabilities = imitation_logits - imitation_logits.max(1, keepdims=True)
    is_supported = log_relative_probabilities >= jnp.log(support_threshold + 1e-30)
    return jnp.where(is_supported, scores, log_relative_probabilities - 1e3)


def compute_ranking_scores(
    network: PolicyNetwork,
    action_space: ActionSpace,
    hidden: Float[Array, "batch hidden"],
    observation: Observation,
    ranking_mode: RankingMode,
    support_threshold: float,
) -> Float[Array, "batch actions"]:
    """Returns the scores by which an agent ranks actions.

    Args:
        network: Has the output layers. Without an imitation layer, `ranking_mode` is ignored.
        action_space: The actions.
        hidden: The hidden layer of `network` for `observation`.
        observation: Determines which actions are masked as already used.
        ranking_mode: Selects the output layers.
        support_threshold: The threshold of `compute_bcq_scores`, for the mode "supported".
    """
    scores = network.score_layer.build_weights(action_space)(hidden)
    if network.imitation_layer is None or ranking_mode == "scores":
        return action_space.mask_used_actions(scores, observation)
    imitation_logits = network.imitation_layer.build_weights(action_space)(hidden)
    imitation_logits = action_space.mask_used_actions(imitation_logits, observation)
    if ranking_mode == "imitation":
        return imitation_logits
    return compute_bcq_scores(scores, imitation_logits, support_threshold)


class NeuralPolicyAgent(SlotBySlot):
    """Fills each slot with the top action of a `PolicyNetwork`."""

    network: PolicyNetwork
    action_space: ActionSpace
    fallback_scores: Float[Array, " items"]  # orders the items that are not available actions, which rank last
    ranking_mode: RankingMode = "scores"
    support_threshold: float = 0.0

    def scorer(self, catalogue: Catalogue, state: State, context: Array) -> Callable[[State], Array]:
        action_space = self.action_space

        def score_items(slot_state: State) -> Array:
            observation = jax.tree.map(lambda leaf: leaf[None], get_observation(slot_state))
            hidden, _ = self.network(action_space, observation)
            action_scores = compute_ranking_scores(
                self.network, action_space, hidden, observation, self.ranking_mode, self.support_threshold
            )[0]
            fallback_upper_bound = jnp.min(action_scores, where=is_unmasked(action_scores), initial=0) - 1
            item_scores = action_scores.at[action_space.action_by_item].get(mode="fill", fill_value=MASKED_SCORE)
            is_available_action = is_unmasked(item_scores)
            fallback_scores = fallback_upper_bound - jax.nn.softplus(-self.fallback_scores)
            return jnp.where(is_available_action, item_scores, fallback_scores)

        return score_items
