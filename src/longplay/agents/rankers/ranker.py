"""A network as a scorer, and the agent that ranks retrieved candidates by that score and their long-term value."""

import dataclasses
from collections.abc import Callable
from typing import ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from longplay.agents.base import Agent, Slate, best
from longplay.agents.drn.network_types import DuelingStreams, RankerInputs
from longplay.agents.rankers.inputs import CandidateFeatures, FeatureExtractor, InputEncoder, RequestFeatures
from longplay.arrays import Array
from longplay.nets.layers import sample_normal_weights, to_device_float32
from longplay.scorers.base import ItemSelection, Scorer, score_in_chunks, select_item_rows
from longplay.scorers.ensemble import ScorerEnsemble
from longplay.state.item_states import (
    DAILY_EXCESS_REWARD_COLUMN,
    DRN_WINDOWS,
    YEARLY_EXCESS_REWARD_COLUMN,
    ItemCounterSnapshot,
)
from longplay.state.types import Catalogue, State

NETWORK_SCORER_NAME = "network"  # the key of the `Ranker` among the members of its agent's head
EMBEDDING_ROW_MULTIPLE = 64
INITIAL_EMBEDDING_SCALE = 0.05
MASKED_LOGIT = -1e9


class RankerNetwork(eqx.Module):
    """The trainable weights of a ranker: an embedding table, a bias, and a body such as `DuelingNetwork`."""

    embeddings: Float[Array, "codes embedding"]
    body: Callable[[RankerInputs], DuelingStreams]
    bias: Float[Array, ""]

    @classmethod
    def initialize(
        cls,
        rng: np.random.Generator,
        input_encoder: InputEncoder,
        embedding_size: int,
        body: Callable[[RankerInputs], DuelingStreams],
        bias: float = 0.0,
    ) -> RankerNetwork:
        """Returns `body` and `bias`, with an `embedding_size` vector from `rng` for each code of `input_encoder`."""
        max_item_code = int(np.asarray(input_encoder.item_codes).max(initial=0))
        max_user_code = int(np.asarray(input_encoder.user_codes).max(initial=0))
        max_code = max(max_item_code, max_user_code)
        # The row count is rounded up, so that logs of similar size share their compiled functions.
        row_count = (max_code // EMBEDDING_ROW_MULTIPLE + 1) * EMBEDDING_ROW_MULTIPLE
        embeddings = sample_normal_weights(rng, (row_count, embedding_size), INITIAL_EMBEDDING_SCALE)
        return cls(embeddings, body, to_device_float32(bias))

    def __call__(
        self, input_encoder: InputEncoder, request: RequestFeatures, candidates: CandidateFeatures
    ) -> DuelingStreams:
        """Returns the body's outputs for `request` and `candidates`, as encoded by `input_encoder`."""
        return self.body(input_encoder(self.embeddings, request, candidates))

    def compute_linear_predictor(
        self, input_encoder: InputEncoder, request: RequestFeatures, candidates: CandidateFeatures
    ) -> Float[Array, " candidates"]:
        """Returns bias + A + V for each of `candidates`, for a network that is trained on one output only."""
        value, advantages = self(input_encoder, request, candidates)
        linear_predictor = self.bias + advantages[:, 0]
        if value is None:
            return linear_predictor
        return linear_predictor + value


class Ranker(Scorer):
    """Scores items with a `RankerNetwork`.

    Attributes:
        network: The trainable weights.
        feature_extractor: Computes features from a state.
        input_encoder: Converts those features to the inputs of `network`.
        counter_snapshot: The items' counter features at the end of training, for a catalogue without item states.
        retriever: The scorer that generates candidates, or None if the network scores every item.
        candidate_count: The number of candidates that are retrieved for a request.
    """

    network: RankerNetwork
    feature_extractor: FeatureExtractor
    input_encoder: InputEncoder
    counter_snapshot: ItemCounterSnapshot
    retriever: Scorer | None
    candidate_count: int
    scores_all_items: ClassVar[bool] = False
    is_request_dependent: ClassVar[bool] = True

    @property
    def reads_item_states(self) -> bool:
        return self.feature_extractor.has_timestamps

    def _compute_counter_features(self, catalogue: Catalogue, items: ItemSelection) -> Float[Array, "n features"]:
        if catalogue.item_states is None:
            return select_item_rows(self.counter_snapshot.features, items)
        return catalogue.get_item_states(items).compute_counter_features(DRN_WINDOWS)

    def reset_new_items(self, is_new: Bool[np.ndarray, " items"], release_minutes: Int[np.ndarray, " items"]) -> Ranker:
        """Returns a copy in which each item with `is_new` has its `release_minutes`, and counters of zero."""
        minutes = np.where(is_new, release_minutes, self.feature_extractor.item_release_minutes)
        feature_extractor = dataclasses.replace(self.feature_extractor, item_release_minutes=jax.device_put(minutes))
        counter_features = np.asarray(self.counter_snapshot.features) * ~is_new[:, None]
        counter_snapshot = ItemCounterSnapshot(jax.device_put(counter_features))
        retriever = None if self.retriever is None else self.retriever.reset_new_items(is_new, release_minutes)
        return dataclasses.replace(
            self, feature_extractor=feature_extractor, counter_snapshot=counter_snapshot, retriever=retriever
        )

    def extract_candidate_features(
        self, catalogue: Catalogue, state: State, items: Int[Array, " candidates"]
    ) -> CandidateFeatures:
        """Returns `items` with their user-item features for `state`, and their counter features."""
        pair_features = self.feature_extractor.extract_pair_features(catalogue, state, items)
        counter_features = self._compute_counter_features(catalogue, items)
        return CandidateFeatures(items, jnp.column_stack([pair_features, counter_features]))

    def select_candidates(
        self,
        catalogue: Catalogue,
        retriever_scores: Float[Array, " items"],
        allowed: Bool[Array, " items"],
        min_count: int = 0,
    ) -> Int[Array, " candidates"]:
        """Returns `max(candidate_count, min_count)` candidates within `allowed`, padded with item 0.

        Half have the highest `retriever_scores`. The others have the highest counters, which cover the items that are
        newer than the retriever.
        """
        candidate_count = max(self.candidate_count, min_count)
        retrieved_count = candidate_count // 2
        retrieved_items = best(retriever_scores, allowed, retrieved_count).items
        if self.feature_extractor.has_explicit_feedback:
            counters = self._compute_counter_features(catalogue, None)
            secondary_scores = counters[:, DAILY_EXCESS_REWARD_COLUMN] / 2 + counters[:, YEARLY_EXCESS_REWARD_COLUMN]
        else:  # with implicit feedback, every item has the same excess reward
            secondary_scores = retriever_scores
        is_remaining = allowed.at[retrieved_items].set(False)
        secondary_items = best(secondary_scores, is_remaining, candidate_count - retrieved_count).items
        return jnp.append(retrieved_items, secondary_items)

    def __call__(self, catalogue: Catalogue, state: State, context: Array, items: ItemSelection) -> Array:
        """Returns the linear predictors of `items`, or of the whole catalogue if `items` is None.

        For the whole catalogue, a ranker with a retriever scores only its candidates. Every other item gets the lowest
        of their scores.
        """
        request = self.feature_extractor.extract_request_features(catalogue, state, context)

        def score_items(chunk_items: Array) -> Array:
            candidates = self.extract_candidate_features(catalogue, state, chunk_items)
            return self.network.compute_linear_predictor(self.input_encoder, request, candidates)

        if items is not None:
            return score_in_chunks(score_items, items)
        all_items = jnp.arange(catalogue.n_items)
        if self.retriever is None:
            return score_in_chunks(score_items, all_items)
        retriever_scores = self.retriever(catalogue, state, context, None)
        candidate_items = self.select_candidates(catalogue, retriever_scores, catalogue.is_listed_item(all_items))
        scores = score_in_chunks(score_items, candidate_items)
        return jnp.full(catalogue.n_items, scores.min()).at[candidate_items].set(scores)


def get_ranker(head: ScorerEnsemble) -> Ranker:
    """Returns the member of `head` that is named `NETWORK_SCORER_NAME`."""
    ranker = head.members[NETWORK_SCORER_NAME]
    assert isinstance(ranker, Ranker)
    return ranker


class LongTermValue(NamedTuple):
    """Q without the next response's reward: `offset + scale * (V + A)`.

    Attributes:
        network: Outputs V and A.
        offset: The approximate mean of Q, in units of the reward scale.
        scale: Converts the network's outputs to units of the reward scale.
        shrinkage: The weight of A in a ranking.
        item_advantages: The advantage that depends on the item alone. `shrinkage` does not apply to it.
    """

    network: RankerNetwork
    offset: Float[Array, ""]
    scale: Float[Array, ""]
    shrinkage: Float[Array, ""]
    item_advantages: Float[Array, "items responses"] | None = None

    @classmethod
    def from_network(cls, network: RankerNetwork, shrinkage: float = 1.0) -> LongTermValue:
        """Returns a value with `network` and `shrinkage`, an offset of 0 and a scale of 1."""
        return cls(
            network=network,
            offset=to_device_float32(0.0),
            scale=to_device_float32(1.0),
            shrinkage=to_device_float32(shrinkage),
        )


# The ranker's network, and the long-term value's if the agent has one.
RerankerWeights = tuple[RankerNetwork, RankerNetwork | None]


class Reranker(Agent):
    """The agent of DRN, IDQN and their baselines, which retrieves candidates and returns the top k by Q.

    Attributes:
        long_term_value: The future reward in Q, or LinUCB's confidence width. None if the head alone is used.
        activeness_weight: Beta in DRN's total reward (equation 6), in units of the reward scale.
        conservatism: With explicit feedback, the penalty for each nat by which a candidate's retriever score is below
            the highest.
        is_warm_started: Whether the head predicts the immediate reward. Otherwise the ranker's score is all of Q, and
            the head only calibrates it for predictions.
    """

    long_term_value: LongTermValue | None
    activeness_weight: Float[Array, ""]
    conservatism: Float[Array, ""]
    is_warm_started: bool
    learns_online: ClassVar[bool] = True

    @property
    def can_replace_head(self) -> bool:
        """Whether it can be evaluated with a head that was fitted without the validation events."""
        return self.is_warm_started

    @property
    def ranker(self) -> Ranker:
        """The member of `head` that has the network."""
        return get_ranker(self.head)

    @property
    def weights(self) -> RerankerWeights:
        """The networks that online learning updates, W in the DRN paper."""
        if self.long_term_value is None:
            return self.ranker.network, None
        return self.ranker.network, self.long_term_value.network

    @property
    def _is_implicit_feedback(self) -> bool:
        return self.head.feedback_type == "choice"

    def replace_weights(self, weights: RerankerWeights) -> Reranker:
        """Returns a copy with `weights`. Without a long-term value, the second network is ignored."""
        if self.long_term_value is None:
            return eqx.tree_at(lambda agent: agent.ranker.network, self, weights[0])
        return eqx.tree_at(lambda agent: agent.weights, self, weights)

    def decay_offline_weights(self, retained_fraction: float) -> Reranker:
        """Returns a copy that relies less on the head's members that do not learn online.

        Their ensemble weights, the head's bias and `conservatism` are multiplied by `retained_fraction`, and the
        network's ensemble weight moves towards 1. With implicit feedback nothing changes, because the network then only
        corrects those members.
        """
        if self._is_implicit_feedback or not self.is_warm_started:
            return self
        decay = np.float32(retained_fraction)
        member_weights = {}
        for member_name, weight in self.head.weights.items():
            limit_weight = 1 if member_name == NETWORK_SCORER_NAME else 0
            member_weights[member_name] = decay * np.asarray(weight) + (1 - decay) * limit_weight
        bias = decay * np.asarray(self.head.bias)
        conservatism = decay * np.asarray(self.conservatism)
        member_weights, bias, conservatism = jax.device_put((member_weights, bias, conservatism))
        head = dataclasses.replace(self.head, weights=member_weights, bias=bias)
        return dataclasses.replace(self, head=head, conservatism=conservatism)

    def compute_retriever_scores(
        self, catalogue: Catalogue, state: State, context: Array
    ) -> Float[Array, " items"] | None:
        """Returns the retriever's score of every item for `state` and `context`, or None if there is no retriever."""
        retriever = self.ranker.retriever
        if retriever is None:
            return None
        return retriever(catalogue, state, context, None)

    def retrieve_candidates(
        self,
        catalogue: Catalogue,
        retriever_scores: Float[Array, " items"] | None,
        allowed: Bool[Array, " items"],
        min_count: int = 0,
    ) -> Int[Array, " candidates"]:
        """Returns `Ranker.select_candidates`, or all of `allowed` if `retriever_scores` is None. Item 0 is padding."""
        if retriever_scores is None:
            return jnp.arange(len(allowed)) * allowed
        return self.ranker.select_candidates(catalogue, retriever_scores, allowed, min_count)

    def _compute_immediate_rewards(self, catalogue: Catalogue, state: State, context: Array, items: Array) -> Array:
        linear_predictors = self.head(catalogue, state, context, items)
        if self._is_implicit_feedback:
            linear_predictors = jax.nn.log_softmax(jnp.where(items > 0, linear_predictors, MASKED_LOGIT))
        return self.head.reward(linear_predictors)

    def _compute_support_penalties(self, catalogue: Catalogue, state: State, context: Array, items: Array) -> Array:
        retriever = self.ranker.retriever
        if retriever is None or self._is_implicit_feedback:
            return 0
        retriever_scores = retriever(catalogue, state, context, items)
        max_retriever_score = retriever_scores.max(where=items > 0, initial=MASKED_LOGIT)
        return self.conservatism * (max_retriever_score - retriever_scores)

    def _compute_advantages(
        self, long_term_value: LongTermValue, catalogue: Catalogue, state: State, context: Array, items: Array
    ) -> Float[Array, "candidates responses"]:
        ranker = self.ranker
        request = ranker.feature_extractor.extract_request_features(catalogue, state, context)

        def compute_chunk_advantages(chunk_items: Array) -> Array:
            candidates = ranker.extract_candidate_features(catalogue, state, chunk_items)
            network_advantages = long_term_value.network(ranker.input_encoder, request, candidates).advantages
            advantages = long_term_value.shrinkage * long_term_value.scale * network_advantages
            if long_term_value.item_advantages is None:
                return advantages
            return advantages + long_term_value.item_advantages[chunk_items]

        return score_in_chunks(compute_chunk_advantages, items)

    def compute_q_values(
        self, catalogue: Catalogue, state: State, context: Array, items: Int[Array, " candidates"]
    ) -> Float[Array, " candidates"]:
        """Returns Q = r_immediate + gamma * r_future (DRN, equation 1) of `items`, for `state` and `context`.

        The result is in units of the reward scale. It omits the future reward that all of `items` share, and includes
        the penalty of `conservatism`. Item 0 is padding.
        """
        if not self.is_warm_started:
            return self.ranker(catalogue, state, context, items)
        immediate_rewards = self._compute_immediate_rewards(catalogue, state, context, items)
        penalties = self._compute_support_penalties(catalogue, state, context, items)
        if self.long_term_value is None:
            return immediate_rewards - penalties

        advantages = self._compute_advantages(self.long_term_value, catalogue, state, context, items)
        like_probabilities = 1 if self._is_implicit_feedback else self.head.compute_like_probability(immediate_rewards)
        future_rewards = advantages[:, 0] + like_probabilities * (advantages[:, 1] - advantages[:, 0])
        is_candidate = items > 0
        future_rewards -= (future_rewards * is_candidate).sum() / is_candidate.sum().clip(1)
        if self._is_implicit_feedback:
            # An item has a future reward only if the user chooses it, so that reward scales its probability.
            return immediate_rewards * jnp.exp(future_rewards.clip(-1, 1))
        return immediate_rewards + future_rewards - penalties

    def decompose_scores(
        self, catalogue: Catalogue, state: State, context: Array, allowed: Array, slate: Slate
    ) -> tuple[Array, Array]:
        """Returns the immediate component of the scores of `slate`, and zeros as the component for returning.

        The long-term value is one number, which does not separate staying from returning.
        """
        retriever_scores = self.compute_retriever_scores(catalogue, state, context)
        items = self.retrieve_candidates(catalogue, retriever_scores, allowed)
        myopic_agent = dataclasses.replace(self, long_term_value=None, is_warm_started=True)
        candidate_scores = myopic_agent.compute_q_values(catalogue, state, context, items)
        is_same_item = slate.items[:, None] == items
        immediate_scores = jnp.where(is_same_item.any(1), candidate_scores[is_same_item.argmax(1)], slate.scores)
        return immediate_scores, jnp.zeros_like(slate.scores)

    def recommend(self, catalogue: Catalogue, state: State, context: Array, allowed: Array, k: int) -> Slate:
        """Returns the `k` candidates within `allowed` that have the highest Q for `state` and `context`.

        If `k` exceeds the candidate count, the retriever's next items follow, with the last candidate's score.
        """
        retriever_scores = self.compute_retriever_scores(catalogue, state, context)
        items = self.retrieve_candidates(catalogue, retriever_scores, allowed)
        q_values = jnp.where(items > 0, self.compute_q_values(catalogue, state, context, items), -jnp.inf)
        top_scores, top_indices = jax.lax.top_k(q_values, min(k, len(items)))
        top_items = items[top_indices]
        if k <= len(items):
            return Slate(top_items, top_scores)
        extra_items = best(retriever_scores, allowed.at[items].set(False), k - len(items)).items
        extra_scores = jnp.full(len(extra_items), top_scores[-1])
        return Slate(jnp.append(top_items, extra_items), jnp.append(top_scores, extra_scores))
