"""The ranking stage for implicit feedback: a small network that corrects a blend's scores on its shortlist."""

import dataclasses
from collections.abc import Mapping

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from longplay.arrays import Array
from longplay.nets.layers import MLP, Standardiser
from longplay.scorers.base import ItemSelection, select_item_rows
from longplay.scorers.ranking_features import RankingFeatures
from longplay.state.types import Catalogue, State

NETWORK_SHORTLIST_SIZE = 64
MemberScores = Mapping[str, Float[Array, " n"]]


class RankingInputs(eqx.Module):
    """Computes the network's inputs: the scores of the members in `member_names`, and the summary of `features`."""

    features: RankingFeatures
    member_names: tuple[str, ...] = eqx.field(static=True)

    def __call__(
        self, catalogue: Catalogue, state: State, items: Int[Array, " n"], member_scores: MemberScores
    ) -> Float[Array, "n inputs"]:
        """Returns the inputs for `items`, which have `member_scores` in the request with `state`."""
        event_count = state.condition_counts[0, 0]
        latest_gap_seconds = jnp.maximum(state.ages[1] - state.ages[0], 0)
        user_features = jnp.log1p(jnp.stack([event_count, state.steps[0] + 1, latest_gap_seconds]))
        return jnp.column_stack(
            [
                *(member_scores[name] for name in self.member_names),
                self.features.compute_summary(catalogue, state, items),
                jnp.broadcast_to(user_features, (len(items), len(user_features))),
            ]
        )


class RankingNetwork(eqx.Module):
    """Adds `network` of the standardised `inputs` to the scores of the best items."""

    inputs: RankingInputs
    standardiser: Standardiser
    network: MLP

    def reset_new_items(
        self, is_new: Bool[np.ndarray, " items"], release_minutes: Int[np.ndarray, " items"]
    ) -> RankingNetwork:
        """Returns a copy in which each item with `is_new` has its `release_minutes`."""
        features = self.inputs.features.reset_new_items(is_new, release_minutes)
        return dataclasses.replace(self, inputs=dataclasses.replace(self.inputs, features=features))

    def correct_scores(
        self, catalogue: Catalogue, state: State, items: ItemSelection, member_scores: MemberScores, scores: Array
    ) -> Float[Array, " n"]:
        """Returns the corrected `scores` of `items`, which are the weighted sum of `member_scores`.

        Items outside the shortlist get its lowest correction, so they follow it in their previous order.
        """
        items = select_item_rows(jnp.arange(catalogue.n_items), items)
        listed_scores = jnp.where(catalogue.is_listed_item(items), scores, -jnp.inf)
        _, indices = jax.lax.top_k(listed_scores, min(NETWORK_SHORTLIST_SIZE, len(items)))
        shortlist_scores = {name: member_scores[name][indices] for name in self.inputs.member_names}
        inputs = self.inputs(catalogue, state, items[indices], shortlist_scores)
        corrections = self.network(self.standardiser(inputs))[:, 0]
        return scores + jnp.full_like(scores, corrections.min()).at[indices].set(corrections)
