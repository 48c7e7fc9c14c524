"""The aftereffects scorer: an additive response model for a feed, which separates fixed tastes from causal effects.

    linear predictor = the item's effect + the user's tastes + the aftereffects of the user's earlier events

Tastes and aftereffects each have three nested scopes: all items, the items of one group, and one item. Tastes are
Gaussian random effects, which are inferred from the history and do not depend on its order. An event has two
aftereffects in each scope, of being shown and of its reward. Each is a coefficient of the item times a lag kernel.
"""

import dataclasses
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from longplay.arrays import Array
from longplay.learning.likelihoods import LikelihoodFamily, apply_inverse_link, compute_negative_log_likelihood
from longplay.learning.random_effects import MAX_NEWTON_STEP
from longplay.scorers.base import ItemSelection, select_item_rows
from longplay.scorers.history_features import HistoryFeatures
from longplay.scorers.response_model import ResponseModel, take_half
from longplay.state.types import Catalogue, State

ALL_USERS_MEMBER = 2  # the index after those of the two halves
SCOPE_COUNT = 3
ITEM_TERM_COUNT = 1 + 2 * SCOPE_COUNT  # the item's effect, and then the coefficients of its aftereffects
KERNEL_DECAYS = np.array([0.2, 0.5, 0.75, 0.88, 0.95, 0.99], np.float32)  # for each event of lag
NEWTON_STEP_COUNT = 2
PROFILE_EFFECT_SCALE = 3  # converts an item's first three terms to about unit variance
type TasteEvidence = Float[Array, "2 n"]  # the precision of a Gaussian likelihood, and its product with the estimate


class ScopeMatches(NamedTuple):
    """Is 1 where a target is in the scope of an event. Every target is in the widest scope."""

    group: Float[Array, "window targets"]
    item: Float[Array, "window targets"]

    def sum_scope(self, scope: int, values: Float[Array, "... window"]) -> Float[Array, "... targets"]:
        """Returns each target's sum of `values` over the events in its `scope`, which is 0 for the widest."""
        if scope == 0:
            return values.sum(-1, keepdims=True)
        return values @ self[scope - 1]


class EventWindow(NamedTuple):
    """Consecutive events of one user, latest first."""

    items: Int[Array, "... window"]
    groups: Int[Array, "... window"]
    rewards: Float[Array, "... window"]
    is_event: Bool[Array, "... window"]

    def match_scopes(self, items: Int[Array, " targets"], groups: Int[Array, " targets"]) -> ScopeMatches:
        """Compares the events with the targets `items`, which have `groups`."""
        known_items = jnp.where(self.items > 0, self.items, -1)
        return ScopeMatches(1.0 * (self.groups[:, None] == groups), 1.0 * (known_items[:, None] == items))


def build_kernel_basis(lags: Int[np.ndarray, "..."]) -> Float[np.ndarray, "decays ..."]:
    """Returns each of `KERNEL_DECAYS` at `lags`, with a unit norm over all lags. It is 0 below lag 1."""
    decays = KERNEL_DECAYS.reshape(-1, *[1] * lags.ndim)
    return (np.sqrt(1 - decays**2) * decays ** np.maximum(lags - 1, 0) * (lags > 0)).astype(np.float32)


class AftereffectParameters(eqx.Module):
    """The parameters that all items share.

    Attributes:
        kernel_weights: The weight of each of `KERNEL_DECAYS` in each aftereffect. Negative ones delay its onset.
        log_taste_variances: The prior variance of the taste of each scope.
        log_noise_precision: The precision of a real reward.
    """

    kernel_weights: Float[Array, "scopes 2 decays"]
    log_taste_variances: Float[Array, " scopes"]
    log_noise_precision: Float[Array, ""]

    def sum_aftereffects(
        self, window: EventWindow, terms: Float[Array, "window terms"], matches: ScopeMatches, lags: np.ndarray
    ) -> Float[Array, " targets"]:
        """Returns the effect of `window`, whose items have `terms`, on the targets with `matches` and `lags` to it."""
        kernels = jnp.tensordot(self.kernel_weights, build_kernel_basis(lags), 1)
        sources = jnp.stack([window.is_event, window.rewards]) * terms[:, 1:].T.reshape(SCOPE_COUNT, 2, -1)
        effects = jnp.tensordot(sources[0], kernels[0], 2)
        for scope, scope_matches in enumerate(matches, 1):
            shown_effects, reward_effects = sources[scope, :, :, None] * kernels[scope]
            effects += (scope_matches * (shown_effects + reward_effects)).sum(0)
        return effects

    def _build_evidence(
        self, family: LikelihoodFamily, window: EventWindow, matches: ScopeMatches, offsets: Array, tastes: Array
    ) -> tuple[list[TasteEvidence], list[TasteEvidence]]:
        """Expands the log-likelihood of `window` to second order around the linear predictors `offsets + tastes`.

        Returns:
            For each scope, each event's evidence with the narrower tastes integrated out, and its sum over the scope.
        """
        means = apply_inverse_link(family, offsets + tastes)
        scores = window.rewards - means
        precisions = means * (1 - means)
        if family == "real":
            precisions = jnp.full_like(means, jnp.exp(self.log_noise_precision))
            scores *= precisions
        evidence = jnp.stack([precisions, precisions * tastes + scores]) * window.is_event
        evidence_by_scope: list[TasteEvidence] = []
        sums_by_scope: list[TasteEvidence] = []
        for scope in reversed(range(SCOPE_COUNT)):
            sums = matches.sum_scope(scope, evidence)
            evidence_by_scope.insert(0, evidence)
            sums_by_scope.insert(0, sums)
            evidence /= 1 + jnp.exp(self.log_taste_variances[scope]) * sums[0]
        return evidence_by_scope, sums_by_scope

    def estimate_tastes(self, sums_by_scope: list[TasteEvidence]) -> tuple[Array, Array]:
        """Returns the posterior mean and variance of each target's total taste, from its `sums_by_scope`."""
        means = variances = jnp.zeros(())
        for prior_variance, sums in zip(jnp.exp(self.log_taste_variances), sums_by_scope, strict=True):
            shrinkage = 1 / (1 + prior_variance * sums[0])
            means = shrinkage * (means + prior_variance * sums[1])
            variances = shrinkage * (shrinkage * variances + prior_variance)
        return means, variances

    def infer_tastes(
        self, family: LikelihoodFamily, window: EventWindow, terms: Float[Array, "window terms"]
    ) -> tuple[list[TasteEvidence], Float[Array, ""]]:
        """Returns each scope's evidence from `window`, whose items have `terms`, and its negative log likelihood.

        The tastes are integrated out by Laplace's approximation.
        """
        indices = np.arange(len(terms))
        matches = window.match_scopes(window.items, window.groups)
        offsets = terms[:, 0] + self.sum_aftereffects(window, terms, matches, indices[:, None] - indices)
        tastes = jnp.zeros(len(terms))
        for _ in range(NEWTON_STEP_COUNT if family == "binary" else 1):
            # At the mode, the derivative of one Newton step is that of the solution.
            previous_tastes = jax.lax.stop_gradient(tastes)
            evidence_by_scope, sums_by_scope = self._build_evidence(family, window, matches, offsets, previous_tastes)
            tastes, _ = self.estimate_tastes(sums_by_scope)
            precisions, weighted_estimates = evidence_by_scope[-1]
            loss = tastes @ (weighted_estimates - precisions * tastes) / 2  # of the prior
            if family == "binary":
                tastes = jnp.clip(tastes, previous_tastes - MAX_NEWTON_STEP, previous_tastes + MAX_NEWTON_STEP)

        evidence_by_scope, sums_by_scope = self._build_evidence(family, window, matches, offsets, tastes)
        event_losses = compute_negative_log_likelihood(family, offsets + tastes, window.rewards)
        if family == "real":
            event_losses = event_losses * jnp.exp(self.log_noise_precision) - self.log_noise_precision / 2
        for scope, sums in enumerate(sums_by_scope):
            log_determinants = jnp.log1p(jnp.exp(self.log_taste_variances[scope]) * sums[0])
            event_losses += log_determinants / matches.sum_scope(scope, 1.0 * window.is_event).clip(1) / 2
        return evidence_by_scope, loss + event_losses @ window.is_event


def get_primary_groups(features: HistoryFeatures, catalogue: Catalogue, items: ItemSelection) -> Int[Array, " n"]:
    """Returns the first group of each of `items`, counted from 1, or 0 if it has none."""
    memberships = features.get_groups(catalogue, items)
    return (memberships.argmax(1) + 1) * memberships.any(1)


def attach_item_effects(features: HistoryFeatures, item_terms: Float[Array, "members items terms"]) -> HistoryFeatures:
    """Returns `features` with the items' effects, and their aftereffects on all items, by the last of `item_terms`."""
    effects = item_terms[-1, :, :3]
    effects = PROFILE_EFFECT_SCALE * (effects - effects[0])
    return dataclasses.replace(features, profiles=features.profiles._replace(effects=effects))


class AftereffectScorer(ResponseModel):
    """An additive model of each half of the users, and then one of all. Only the last member scores items.

    Attributes:
        parameters: The members' shared parameters, stacked on a leading axis.
        item_terms: Each item's effect and its coefficients, ordered by scope.
    """

    parameters: AftereffectParameters
    item_terms: Float[Array, "members items terms"]

    def select_half(self, half: int) -> AftereffectScorer:
        parameters, item_terms = take_half((self.parameters, self.item_terms), half)
        return AftereffectScorer(attach_item_effects(self.features, item_terms), self.family, parameters, item_terms)

    def sum_later_effects(self, items: Int[Array, " n"], discount: Array) -> Float[Array, "scopes 2 n"]:
        """Returns each aftereffect of `items`, summed over all later steps with `discount` for each."""
        basis_sums = build_kernel_basis(np.ones((), int)) * discount / (1 - discount * KERNEL_DECAYS)
        coefficients = self.item_terms[-1, items, 1:].T.reshape(SCOPE_COUNT, 2, -1)
        return coefficients * (self.parameters.kernel_weights[-1] @ basis_sums)[..., None]

    def remove_item_aftereffects(self, logged_items: Int[np.ndarray, " n"]) -> AftereffectScorer:
        """Returns a copy whose only aftereffects are those on all items, at their mean over `logged_items`."""
        item_terms = np.array(self.item_terms)
        item_terms[..., 1:3] = item_terms[:, logged_items, 1:3].mean(1, keepdims=True)
        item_terms[..., 3:] = 0
        return dataclasses.replace(self, item_terms=jax.device_put(item_terms))

    def compute_window_losses(self, window: EventWindow) -> Float[Array, " members"]:
        """Returns each member's negative log-likelihood of the rewards in `window`."""

        def compute_loss(parameters: AftereffectParameters, terms: Array) -> Array:
            return parameters.infer_tastes(self.family, window, terms)[1]

        return jax.vmap(compute_loss)(self.parameters, self.item_terms[:, window.items])

    def _predict_user_terms(
        self, catalogue: Catalogue, state: State, items: Array, groups: Array
    ) -> tuple[Float[Array, " n"], Float[Array, " n"]]:
        """Returns the sum of the tastes and aftereffects for `items`, which have `groups`, and its variance."""
        event_groups = get_primary_groups(self.features, catalogue, state.items)
        window = EventWindow(state.items, event_groups, state.rewards, state.steps >= 0)
        matches = window.match_scopes(items, groups)
        lags = np.arange(1, len(state.items) + 1)[:, None]
        parameters = jax.tree.map(lambda leaf: leaf[-1], self.parameters)
        terms = self.item_terms[-1, state.items]
        evidence_by_scope, _ = parameters.infer_tastes(self.family, window, terms)
        sums_by_scope = [matches.sum_scope(scope, evidence) for scope, evidence in enumerate(evidence_by_scope)]
        tastes, variances = parameters.estimate_tastes(sums_by_scope)
        return tastes + parameters.sum_aftereffects(window, terms, matches, lags), variances

    def predict_members(self, catalogue: Catalogue, state: State, context: Array, items: Array) -> Array:
        groups = get_primary_groups(self.features, catalogue, items)
        user_terms, variances = self._predict_user_terms(catalogue, state, items, groups)
        predictors = self.item_terms[-1:, items, 0] + user_terms
        if self.family == "real":
            return predictors
        return predictors * jax.lax.rsqrt(1 + np.pi / 8 * variances)  # averages over the tastes (MacKay, 1992)

    def approximate_scores(self, catalogue: Catalogue, state: State, context: Array, items: ItemSelection) -> Array:
        """Omits the scope of one item."""
        all_groups = jnp.arange(self.features.get_groups(catalogue, state.items).shape[1] + 1)
        group_terms, _ = self._predict_user_terms(catalogue, state, 0 * all_groups, all_groups)
        item_effects = select_item_rows(self.item_terms[-1, :, 0], items)
        return item_effects + group_terms[get_primary_groups(self.features, catalogue, items)]
