"""The value of the next state through later responses: boredom, trust, and what a response reveals about taste."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from longplay.agents.planner.value import average_over_outcomes
from longplay.arrays import Array
from longplay.nets.layers import MLP, Dense, sample_normal_weights
from longplay.scorers.aftereffects import AftereffectScorer
from longplay.scorers.dynamics import DYNAMICS_MEMBER
from longplay.scorers.ensemble import ScorerEnsemble
from longplay.scorers.history_features import (
    EXACT_LAG_COUNT,
    FILTER_COUNT,
    HistoryFeatures,
    HistorySummary,
    compress_sums,
)
from longplay.scorers.response_model import ResponseModel
from longplay.state.types import Catalogue, State

STATE_VALUE_HIDDEN_SIZE = 32
ITEM_EFFECT_SCALE = 0.3
EFFECT_INPUT_SIZE = 3 * 2 * (FILTER_COUNT - EXACT_LAG_COUNT)


def add_summaries(first: HistorySummary, second: HistorySummary) -> HistorySummary:
    """Returns the summary of the events of both `first` and `second`."""
    return jax.tree.map(jnp.add, first, second)


class StateValueNetwork(eqx.Module):
    """Maps a `HistorySummary` to a number. All groups share one encoder, whose outputs are summed."""

    group_layer: Dense
    group_biases: Float[Array, "groups hidden"]
    group_output_layer: Dense
    total_layer: Dense
    effect_layer: Dense
    output_network: MLP

    @classmethod
    def initialize(cls, rng: np.random.Generator, group_count: int) -> StateValueNetwork:
        """Returns a network for `group_count` groups whose output is 0, with hidden weights from `rng`."""
        size = STATE_VALUE_HIDDEN_SIZE
        return cls(
            group_layer=Dense.initialize(rng, 2 * FILTER_COUNT, size),
            group_biases=sample_normal_weights(rng, (group_count, size), 0),
            group_output_layer=Dense.initialize(rng, size, size, gain=0.5),
            total_layer=Dense.initialize(rng, 2 * FILTER_COUNT, size, gain=0.3),
            effect_layer=Dense.initialize(rng, EFFECT_INPUT_SIZE, size, gain=0.3),
            output_network=MLP.initialize(rng, (size, size // 2, 1)),
        )

    def encode_groups(self, group_sums: Float[Array, "groups 2 filters"]) -> Float[Array, "groups hidden"]:
        """Returns each group's term in the hidden layer."""
        inputs = compress_sums(group_sums).reshape(len(group_sums), -1)
        return self.group_output_layer(jax.nn.relu(self.group_layer(inputs) + self.group_biases))

    def encode_totals(self, totals: Float[Array, "2 filters"]) -> Float[Array, " hidden"]:
        """Returns the term of `totals` in the hidden layer."""
        return self.total_layer(compress_sums(totals).ravel())

    def compute_output(self, terms: Float[Array, "... hidden"], item_effects: Float[Array, "... 3 2 filters"]) -> Array:
        """Returns the output from `item_effects` and the sum of the `terms` of the groups and the totals."""
        smooth_effects = ITEM_EFFECT_SCALE * item_effects[..., EXACT_LAG_COUNT:]
        effect_terms = self.effect_layer(smooth_effects.reshape(*terms.shape[:-1], -1))
        return self.output_network(jax.nn.relu(terms + effect_terms))[..., 0]

    def __call__(self, summary: HistorySummary) -> Float[Array, ""]:
        terms = self.encode_groups(summary.groups).sum(0) + self.encode_totals(summary.totals)
        return self.compute_output(terms, summary.item_effects)


class Lookahead(eqx.Module):
    """V: the discounted reward of the later steps, up to a constant, from the history after the current step.

    Attributes:
        network: Predicts V in units of `value_scale`.
        value_scale: The unit of `network`, in scaled rewards.
        discount: The weight of the next step's reward.
        member_name: The response model in the head whose features `network` reads.
        scope_weights: For an `AftereffectScorer`, the reward for each unit of later effect in each scope. This linear
            part of V is exact where the network's errors can exceed a small effect.
    """

    network: StateValueNetwork
    value_scale: Float[Array, ""]
    discount: Float[Array, ""]
    member_name: str = eqx.field(static=True, default=DYNAMICS_MEMBER)
    scope_weights: Float[Array, " scopes"] | None = None

    def get_features(self, head: ScorerEnsemble) -> HistoryFeatures:
        """Returns the features of the member `member_name` of `head`."""
        scorer = head.members[self.member_name]
        assert isinstance(scorer, ResponseModel)
        return scorer.features

    def compute_value(self, summary: HistorySummary) -> Float[Array, ""]:
        """Returns V of `summary`."""
        return self.value_scale * self.network(summary)

    def compute_next_values(
        self,
        features: HistoryFeatures,
        catalogue: Catalogue,
        summary: HistorySummary,
        items: Int[Array, " candidates"],
        reward_by_outcome: Float[Array, " 2"],
    ) -> Float[Array, "candidates 2"]:
        """Returns V after adding each of `items` to `summary` with each of `reward_by_outcome`, a skip's and a like's.

        An item changes only its own groups, so the groups are encoded three times for any number of candidates.
        """
        network = self.network
        group_terms = network.encode_groups(summary.groups)
        memberships = features.get_groups(catalogue, items)

        def compute_outputs(reward: Array) -> Array:
            events = jax.vmap(lambda item: features.summarise_event(catalogue, item, reward))(items)
            increments = events.totals[0]
            group_changes = network.encode_groups(summary.groups + increments) - group_terms
            shared_terms = group_terms.sum(0) + network.encode_totals(summary.totals + increments)
            item_effects = summary.item_effects + events.item_effects
            return network.compute_output(shared_terms + memberships @ group_changes, item_effects)

        return self.value_scale * jax.vmap(compute_outputs, out_axes=1)(reward_by_outcome)

    def compute_advantages(
        self, head: ScorerEnsemble, catalogue: Catalogue, state: State, items: Array, like_probabilities: Array
    ) -> Float[Array, " candidates"]:
        """Returns the discounted expectation of V after each of `items` in `state`, minus its mean over them."""
        features = self.get_features(head)
        summary = features.summarise_earlier_events(catalogue, state)
        values_by_outcome = self.compute_next_values(features, catalogue, summary, items, head.mean_reward_by_outcome)
        values = self.discount * average_over_outcomes(values_by_outcome, like_probabilities)
        if self.scope_weights is not None:
            scorer = head.members[self.member_name]
            assert isinstance(scorer, AftereffectScorer)
            shown_values, reward_values = jnp.tensordot(
                self.scope_weights, scorer.sum_later_effects(items, self.discount), 1
            )
            values += shown_values + reward_values * average_over_outcomes(
                head.mean_reward_by_outcome, like_probabilities
            )
        return values - values @ (items > 0) / jnp.maximum((items > 0).sum(), 1)
