"""An agent's head: a weighted sum of scorers that is calibrated to predict the immediate reward."""

import dataclasses
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from longplay.arrays import Array, FeedbackType
from longplay.learning.likelihoods import apply_inverse_link
from longplay.nets.layers import to_device_float32
from longplay.scorers.base import ItemSelection, Scorer
from longplay.scorers.ranking_network import MemberScores, RankingNetwork
from longplay.state.types import Catalogue, State

SOFTMAX_SAMPLE_SIZE = 256  # the number of items from which the softmax normaliser is estimated
SHORTLIST_MARGIN = 1e-4  # by which every other item scores below the shortlist


class ScorerEnsemble(Scorer):
    """A linear combination of scorers.

    Its score is a like logit with binary feedback, a scaled reward with real feedback, and a next-item logit with
    implicit feedback. Methods that score items take the arguments of `Scorer.__call__`.

    Attributes:
        members: The scorers, by name. They are summed in order of name, so that rounding is reproducible.
        weights: The coefficient of each member.
        bias: The intercept.
        mean_reward_by_outcome: The mean scaled reward of a skip and of a like.
        feedback_type: Selects the link function.
        ranking_network: With implicit feedback, corrects the scores of the best items.
    """

    members: dict[str, Scorer]
    weights: dict[str, Float[Array, ""]]
    bias: Float[Array, ""]
    mean_reward_by_outcome: Float[Array, " 2"]
    feedback_type: FeedbackType = eqx.field(static=True)
    ranking_network: RankingNetwork | None = None

    def sum_member_scores(self, member_scores: MemberScores) -> Array:
        """Returns the bias plus the weighted sum of `member_scores`."""
        scores = self.bias
        for name in sorted(self.members):
            scores = scores + self.weights[name] * member_scores[name]
        return scores

    def _sum_members(self, score_items: Callable[[Scorer], Array]) -> Array:
        return self.sum_member_scores({name: score_items(member) for name, member in self.members.items()})

    def score_members(self, catalogue: Catalogue, state: State, context: Array, items: ItemSelection) -> MemberScores:
        """Returns each member's scores, by name."""
        return {name: member(catalogue, state, context, items) for name, member in self.members.items()}

    def __call__(self, catalogue: Catalogue, state: State, context: Array, items: ItemSelection) -> Array:
        member_scores = self.score_members(catalogue, state, context, items)
        scores = self.sum_member_scores(member_scores)
        if self.ranking_network is None:
            return scores
        return self.ranking_network.correct_scores(catalogue, state, items, member_scores, scores)

    def approximate_scores(self, catalogue: Catalogue, state: State, context: Array, items: ItemSelection) -> Array:
        return self._sum_members(lambda member: member.approximate_scores(catalogue, state, context, items))

    def score_page(self, catalogue: Catalogue, state: State, contexts: Array, items: Array) -> Array:
        return self._sum_members(lambda member: member.score_page(catalogue, state, contexts, items))

    @property
    def shortlist_size(self) -> int:
        return max(member.shortlist_size for member in self.members.values())

    @property
    def reads_item_states(self) -> bool:
        if self.ranking_network is not None and self.ranking_network.inputs.features.has_timestamps:
            return True
        return any(member.reads_item_states for member in self.members.values())

    @property
    def is_listwise(self) -> bool:
        return any(member.is_listwise for member in self.members.values())

    @property
    def has_request_dependent_member(self) -> bool:
        """Whether any member has `is_request_dependent` set."""
        return any(member.is_request_dependent for member in self.members.values())

    @property
    def has_contextual_member(self) -> bool:
        """Whether any member has `is_contextual` set."""
        return any(member.is_contextual for member in self.members.values())

    def delete_users(self, users: Int[np.ndarray, " n"]) -> ScorerEnsemble:
        """Returns the ensemble with the parameters of `users` deleted from each member."""
        members = {name: member.delete_users(users) for name, member in self.members.items()}
        return dataclasses.replace(self, members=members)

    def reset_new_items(
        self, is_new: Bool[np.ndarray, " items"], release_minutes: Int[np.ndarray, " items"]
    ) -> ScorerEnsemble:
        """Returns the ensemble with `reset_new_items(is_new, release_minutes)` applied to each member."""
        members = {name: member.reset_new_items(is_new, release_minutes) for name, member in self.members.items()}
        network = self.ranking_network
        if network is not None:
            network = network.reset_new_items(is_new, release_minutes)
        return dataclasses.replace(self, members=members, ranking_network=network)

    def add_member(self, member_name: str, scorer: Scorer, weight: float) -> ScorerEnsemble:
        """Returns the ensemble with `scorer` as the member `member_name`, at `weight`."""
        weights = self.weights | {member_name: to_device_float32(weight)}
        return dataclasses.replace(self, members=self.members | {member_name: scorer}, weights=weights)

    def drop_member(self, member_name: str) -> ScorerEnsemble:
        """Returns the ensemble without the member `member_name` or a ranking network. The weights are unchanged."""
        members = {name: member for name, member in self.members.items() if name != member_name}
        weights = {name: weight for name, weight in self.weights.items() if name != member_name}
        return dataclasses.replace(self, members=members, weights=weights, ranking_network=None)

    def compute_contextual_scores(
        self, catalogue: Catalogue, state: State, context: Array, items: ItemSelection
    ) -> Array:
        """Returns the weighted scores of the members that change within a list, or a scalar 0 if there are none."""
        terms = []
        for name, member in sorted(self.members.items()):
            if member.is_contextual:
                terms.append(self.weights[name] * member(catalogue, state, context, items))
        if not terms:
            return jnp.zeros(())
        return sum(terms[1:], terms[0])

    def compute_dense_scores(self, catalogue: Catalogue, state: State, context: Array, items: Array) -> Array:
        """Returns the weighted scores of the members without sparse candidates, which an index can approximate."""
        dense_member_names = []
        for name, member in sorted(self.members.items()):
            if member.get_sparse_candidates(catalogue, state) is None:
                dense_member_names.append(name)
        scores = jnp.zeros(len(items))
        for name in dense_member_names:
            scores = scores + self.weights[name] * self.members[name].approximate_scores(
                catalogue, state, context, items
            )
        return scores

    def get_sparse_candidates(self, catalogue: Catalogue, state: State) -> Array:
        """Returns the sparse candidates of all members for `state`. They can be empty, and can include duplicates."""
        candidate_arrays = [state.items[:0]]
        for _, member in sorted(self.members.items()):
            candidates = member.get_sparse_candidates(catalogue, state)
            if candidates is not None:
                candidate_arrays.append(candidates)
        return jnp.concatenate(candidate_arrays)

    def refine_scores(
        self, catalogue: Catalogue, state: State, context: Array, items: Int[Array, " n"], approximations: Array
    ) -> Float[Array, " n"]:
        """Returns the exact scores of `items`, from their `approximations` by `approximate_scores`."""
        scores = approximations
        for name, member in sorted(self.members.items()):
            if member.shortlist_size:
                exact_scores = member(catalogue, state, context, items)
                corrections = exact_scores - member.approximate_scores(catalogue, state, context, items)
                scores = scores + self.weights[name] * corrections
        return scores

    def compute_static_scores(
        self, catalogue: Catalogue, state: State, context: Array, items: Int[Array, " n"], approximations: Array
    ) -> Float[Array, " n"]:
        """Returns `refine_scores` of the same arguments, without the terms that change within a list."""
        scores = self.refine_scores(catalogue, state, context, items, approximations)
        return scores - self.compute_contextual_scores(catalogue, state, context, items)

    def _score_in_two_stages(
        self, catalogue: Catalogue, state: State, context: Array, items: ItemSelection, is_allowed: Array | None
    ) -> Array:
        """Computes exact scores for a shortlist. The other items follow it, in the order of their approximations."""
        approximations = self.approximate_scores(catalogue, state, context, items)
        if items is None:
            items = jnp.arange(catalogue.n_items)
        if is_allowed is None:
            is_allowed = catalogue.is_listed_item(items)
        shortlist_size = min(self.shortlist_size, len(items))
        top_approximations, indices = jax.lax.top_k(jnp.where(is_allowed, approximations, -jnp.inf), shortlist_size)
        is_shortlisted = is_allowed[indices]
        shortlist = items[indices] * is_shortlisted
        exact_scores = self.refine_scores(catalogue, state, context, shortlist, approximations[indices])
        lowest_exact_score = exact_scores.min(where=is_shortlisted, initial=jnp.inf)
        offset = jnp.minimum(lowest_exact_score - top_approximations.min() - SHORTLIST_MARGIN, 0)
        shortlist_scores = jnp.where(is_shortlisted, exact_scores, approximations[indices])
        return (approximations + offset).at[indices].set(shortlist_scores)

    def link(
        self,
        catalogue: Catalogue,
        state: State,
        context: Array,
        items: ItemSelection = None,
        is_allowed: Bool[Array, " n"] | None = None,
    ) -> Float[Array, " n"]:
        """Returns the linear predictor of each item, which `reward` converts to an expected reward.

        With explicit feedback it is the score. With implicit feedback it is the log probability of being the next item.

        Args:
            catalogue: The features of items and users.
            state: One user's state at the time of the request.
            context: The request's feature codes.
            items: The items to score, or None for all. With implicit feedback they must be the most probable items,
                with no duplicate except 0, because the normaliser of the other items is estimated from a sample.
            is_allowed: Marks the items that can be recommended, by default all. A head with a `shortlist_size`
                selects its shortlist from them.
        """
        if self.shortlist_size:
            return self._score_in_two_stages(catalogue, state, context, items, is_allowed)
        if self.feedback_type != "choice":
            return self(catalogue, state, context, items)
        if items is None:
            scores = self(catalogue, state, context, None)
            is_listed = catalogue.is_listed_item(jnp.arange(len(scores)))
            return jax.nn.log_softmax(jnp.where(is_listed, scores, -1e9))

        sampled_items, sample_weights = catalogue.sample_items(SOFTMAX_SAMPLE_SIZE)
        is_candidate = items > 0
        is_outside_candidates = (sampled_items[:, None] != items).all(1)
        item_weights = jnp.append(is_candidate, sample_weights * is_outside_candidates)
        has_weight = item_weights > 0
        scores = self(catalogue, state, context, jnp.append(items, sampled_items))
        scores = jnp.where(has_weight, scores, -1e9)
        return scores[: len(items)] - jax.nn.logsumexp(scores, b=item_weights)

    def reward(self, linear_predictors: Array) -> Array:
        """Returns the expected reward for `linear_predictors`, in units of `Catalogue.reward_scale`."""
        if self.feedback_type == "choice":
            return jnp.exp(linear_predictors) * self.mean_reward_by_outcome[1]
        return apply_inverse_link(self.feedback_type, linear_predictors)

    def compute_like_probability(self, reward: Array) -> Array:
        """Returns the like probability at which a mixture of the mean skip and the mean like has the mean `reward`."""
        excess_reward = reward - self.mean_reward_by_outcome[0]
        reward_range = jnp.maximum(self.mean_reward_by_outcome[1] - self.mean_reward_by_outcome[0], 1e-6)
        return jnp.clip(excess_reward / reward_range, 0, 1)
