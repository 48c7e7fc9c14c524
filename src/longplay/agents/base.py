"""The agent interface, its abstract specialisations, and the two agents that need only a response head."""

from abc import abstractmethod
from collections.abc import Callable
from typing import ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from longplay.arrays import Array
from longplay.scorers.base import ItemSelection
from longplay.scorers.ensemble import ScorerEnsemble
from longplay.state.transition import apply_feedback, apply_request
from longplay.state.types import Catalogue, ItemResponse, RequestTiming, State

MAX_PLANNED_SLOTS = 32  # the maximum number of a slate's slots that are filled sequentially


class Slate(NamedTuple):
    """A ranked list of `k` items, in descending order of score.

    Attributes:
        items: The item indices, of shape `[k]`. Item 0 pads the slots for which no item was allowed.
        scores: The score of each slot, of shape `[k]`.
    """

    items: Int[Array, " k"]
    scores: Float[Array, " k"]


class Agent(eqx.Module):
    """The base class of agents, which map a user's state to a `Slate`. A subclass implements `recommend`.

    An agent is an immutable Equinox module. Its `recommend` is traced by JAX for a single request, and then vectorised
    and compiled, so it must not branch in Python on an array's value.

    Attributes:
        head: The response model, which predicts the immediate reward of each item.
    """

    head: ScorerEnsemble

    is_myopic: ClassVar[bool] = False  # it ranks by its head alone
    is_indexable: ClassVar[bool] = False  # it implements `IndexableAgent`
    learns_online: ClassVar[bool] = False  # `OnlineLearningLoop` can update it while it serves
    ignores_responses: ClassVar[bool] = False  # its next item does not depend on the last response

    @property
    def can_replace_head(self) -> bool:
        """Whether the agent can be evaluated on held-out events with a head that was fitted without them."""
        return False

    def build_myopic_agent(self) -> Agent:
        """Returns the agent that ranks by the same head alone, which is this one if it `is_myopic`."""
        return self if self.is_myopic else Myopic(self.head)

    def delete_users(self, users: Int[np.ndarray, " n"]) -> Self:
        """Returns the agent after `Scorer.delete_users` has removed the user indices `users` from its head."""
        return eqx.tree_at(lambda agent: agent.head, self, self.head.delete_users(users))

    def reset_new_items(self, is_new: Bool[np.ndarray, " items"], release_minutes: Int[np.ndarray, " items"]) -> Self:
        """Returns the agent after `Scorer.reset_new_items(is_new, release_minutes)` on its head."""
        return eqx.tree_at(lambda agent: agent.head, self, self.head.reset_new_items(is_new, release_minutes))

    def compute_attribution_scores(
        self, catalogue: Catalogue, state: State, context: Array, items: Int[Array, " n"]
    ) -> Float[Array, " n"]:
        """Returns the scores of `items` that an explanation attributes to the events in `state`."""
        return self.head(catalogue, state, context, items)

    @abstractmethod
    def recommend(
        self, catalogue: Catalogue, state: State, context: Array, allowed: Bool[Array, " items"], k: int
    ) -> Slate:
        """Returns the ranked list for one request.

        Args:
            catalogue: The items' tags and features.
            state: One user's state at the time of the request.
            context: The integer codes of the request's context fields.
            allowed: A boolean mask of shape `[catalogue.n_items]`, true for each item that may be recommended.
            k: The length of the list, at most `catalogue.n_items`.

        Returns:
            A `Slate` of length `k`, with scores in units of the catalogue's reward scale.
        """

    def decompose_scores(
        self, catalogue: Catalogue, state: State, context: Array, allowed: Array, slate: Slate
    ) -> tuple[Array, Array]:
        """Splits the scores of `slate`, which `recommend` returned for the same arguments, into additive terms.

        Returns:
            The immediate reward and the value of the effect on the user's return, each of shape `[k]`. The remainder of
            each score is the value of the user staying. By default the whole score is immediate reward.
        """
        return slate.scores, jnp.zeros_like(slate.scores)


def best(scores: Float[Array, " items"], allowed: Bool[Array, " items"], k: int) -> Slate:
    """Selects the top `k` allowed items by score.

    Args:
        scores: The score of each item, of shape `[items]`.
        allowed: A boolean mask of the same shape, true for each item that may be selected.
        k: The number of items to select.

    Returns:
        A `Slate` of length `min(k, len(scores))`. If too few items are allowed, the remaining slots have item 0 and a
        score of negative infinity.
    """
    masked_scores = jnp.where(allowed, scores, -jnp.inf)
    top_scores, top_items = jax.lax.top_k(masked_scores, min(k, len(scores)))
    return Slate(jnp.where(top_scores > -jnp.inf, top_items, 0), top_scores)


class SlotBySlot(Agent):
    """The base class of autoregressive agents, which fill a list sequentially. A subclass implements `scorer`.

    Each slot gets the allowed item with the highest score. The state is then updated as if the user had seen that item
    and had given the response that `head` expects. After 31 updates, all remaining slots are ranked together.
    """

    @abstractmethod
    def scorer(self, catalogue: Catalogue, state: State, context: Array) -> Callable[[State], Float[Array, " items"]]:
        """Returns the function that scores every item for one slot.

        It is called once for each request, so computation that all slots share belongs outside the returned function.

        Args:
            catalogue: The items' tags and features.
            state: One user's state at the time of the request.
            context: The integer codes of the request's context fields.

        Returns:
            A function from the state at a slot to scores of shape `[catalogue.n_items]`.
        """

    def decompose_scores(
        self, catalogue: Catalogue, state: State, context: Array, allowed: Array, slate: Slate
    ) -> tuple[Array, Array]:
        """Returns the head's expected reward for each item of `slate`, and a return value of zero.

        A policy's score has no separate terms, so its excess over the expected reward counts as the value of staying.
        """
        expected_rewards = self.head.reward(self.head.link(catalogue, state, context))
        return expected_rewards[slate.items], jnp.zeros_like(slate.scores)

    def _predict_response(self, catalogue: Catalogue, state: State, context: Array, item: Array) -> ItemResponse:
        head = self.head
        if head.feedback_type == "choice":
            reward = head.mean_reward_by_outcome[1]  # with implicit feedback, every event is a like
        else:
            reward = head.reward(head(catalogue, state, context, item[None]))[0]
        return ItemResponse(item, reward, head.compute_like_probability(reward))

    def recommend(self, catalogue: Catalogue, state: State, context: Array, allowed: Array, k: int) -> Slate:
        score_items = self.scorer(catalogue, state, context)

        def fill_slot(carry: tuple[State, Array], _: None) -> tuple[tuple, Slate]:
            slot_state, is_remaining = carry
            scores = jnp.where(is_remaining, score_items(slot_state), -jnp.inf)
            item = jnp.argmax(scores) * is_remaining.any()
            response = self._predict_response(catalogue, slot_state, context, item)
            slot_state = apply_feedback(catalogue, slot_state, response)
            timing = RequestTiming(jnp.zeros(()), jnp.array(False), jnp.array(False))
            slot_state = apply_request(slot_state, timing)
            is_remaining = is_remaining & (jnp.arange(len(is_remaining)) != item)
            return (slot_state, is_remaining), Slate(item, scores.max())

        update_count = min(k, MAX_PLANNED_SLOTS) - 1
        (final_state, is_remaining), prefix = jax.lax.scan(fill_slot, (state, allowed), length=update_count)
        suffix = best(score_items(final_state), is_remaining, k - len(prefix.items))
        items = jnp.append(prefix.items, suffix.items)
        scores = jnp.append(prefix.scores, suffix.scores)
        return Slate(items, jax.lax.cummin(scores))  # the running minimum lets a caller sort by score


class CandidateMask(NamedTuple):
    """A subset of the catalogue, and which of its items may be recommended."""

    items: ItemSelection  # None selects the whole catalogue. The first item is always 0
    is_allowed: Bool[Array, " candidates"]

    @classmethod
    def from_allowed(cls, allowed: Array | CandidateMask) -> CandidateMask:
        """Converts `allowed`, which is either a mask over the whole catalogue or already a `CandidateMask`."""
        if isinstance(allowed, CandidateMask):
            return allowed
        return cls(None, allowed)

    def get_items(self, candidate_indices: Int[Array, " m"]) -> Int[Array, " m"]:
        """Returns the catalogue items at `candidate_indices`, which index the subset."""
        if self.items is None:
            return candidate_indices
        return self.items[candidate_indices]

    def select_top_k(self, scores: Float[Array, " candidates"], k: int) -> Slate:
        """Returns the `k` allowed items with the highest `scores`, which have one entry for each item of the subset."""
        candidate_indices, top_scores = best(scores, self.is_allowed, k)
        return Slate(self.get_items(candidate_indices), top_scores)


class IndexableAgent(Agent):
    """An agent whose candidates can come from an approximate index. Its `allowed` may also be a `CandidateMask`."""

    is_indexable: ClassVar[bool] = True

    @property
    def index_topic_count(self) -> int:
        """The number of topics whose top items the index must retrieve separately."""
        return 1

    def compute_retrieval_features(self, catalogue: Catalogue, items: ItemSelection) -> Float[Array, "features n"]:
        """Returns the features of `items` that retrieval weighs in addition to the head's score."""
        item_count = catalogue.n_items if items is None else len(items)
        return jnp.zeros((0, item_count))

    def compute_retrieval_weights(
        self, catalogue: Catalogue, state: State, linear_predictors: Float[Array, " n"]
    ) -> Float[Array, " features"]:
        """Returns the weight of each retrieval feature for `state`, in units of the head's score.

        `linear_predictors` are the head's outputs for a sample of high-scoring items.
        """
        return jnp.zeros(0)


class Myopic(IndexableAgent):
    """Ranks by the head's expected immediate reward."""

    is_myopic: ClassVar[bool] = True

    @property
    def can_replace_head(self) -> bool:
        return True

    def recommend(self, catalogue: Catalogue, state: State, context: Array, allowed: Array, k: int) -> Slate:
        candidate_mask = CandidateMask.from_allowed(allowed)
        linear_predictors = self.head.link(catalogue, state, context, candidate_mask.items, candidate_mask.is_allowed)
        items, top_linear_predictors = candidate_mask.select_top_k(linear_predictors, k)
        return Slate(items, self.head.reward(top_linear_predictors))


class ConservativeAgent(Agent):
    """Ranks by expected reward minus a penalty on low support, which keeps a list close to the logged behaviour."""

    support_scorer_name: str  # the member of `head` that predicts which items users choose
    conservatism: Float[Array, ""]  # the penalty for each unit of support below that of the best allowed item

    @property
    def can_replace_head(self) -> bool:
        return True

    def recommend(self, catalogue: Catalogue, state: State, context: Array, allowed: Array, k: int) -> Slate:
        support_scores = self.head.members[self.support_scorer_name](catalogue, state, context, None)
        max_support = support_scores.max(where=allowed, initial=-1e9)
        penalties = self.conservatism * (max_support - support_scores)
        expected_rewards = self.head.reward(self.head.link(catalogue, state, context))
        return best(expected_rewards - penalties, allowed, k)
