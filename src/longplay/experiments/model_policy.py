"""Adapters that run a trained model as a policy inside a compiled world."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Bool, Float, Int, PRNGKeyArray

from longplay.agents.base import Agent
from longplay.arrays import Array
from longplay.state.transition import apply_event, apply_request, build_item_response
from longplay.state.types import Catalogue, RequestTiming, State
from longplay.worlds.oracle_policy import build_oracle_list
from longplay.worlds.rollout import WorldPolicy
from longplay.worlds.world import SimulatedEvent, SimulatedUserState, World


class ModelPolicyState(NamedTuple):
    """The policy's state for one user."""

    user_state: State
    item_mask: Bool[Array, " items"]  # the eligible items, by model index
    last_event_seconds: Float[Array, ""]  # on the world's clock


class ModelPolicy(WorldPolicy):
    """Runs a model's agent in a world. Its lists equal those of `Model.recommend`."""

    agent: Agent
    catalogue: Catalogue
    context: Array
    world_to_model_items: Int[Array, " world_items"]
    model_to_world_items: Int[Array, " items"]
    start_minute: Int[Array, ""]  # the world's time 0, in minutes since 1970
    has_timestamps: bool
    allows_repeats: bool  # within a visit
    allows_earlier_items: bool  # whether the items of earlier visits are eligible

    def recommend(
        self, policy_state: ModelPolicyState, user: SimulatedUserState, k: int, key: PRNGKeyArray
    ) -> Int[Array, " k"]:
        """Returns the world indices of `k` items for `user`, from `policy_state`. `key` is unused."""
        user_state = apply_request(policy_state.user_state, self._build_timing(policy_state, user))
        item_mask = self._build_item_mask(policy_state, user)
        slate = self.agent.recommend(self.catalogue, user_state, self.context, item_mask, k)
        return self.model_to_world_items[slate.items].clip(0)

    def observe(self, policy_state: ModelPolicyState, event: SimulatedEvent) -> ModelPolicyState:
        """Returns `policy_state` after `event`."""
        item = self.world_to_model_items[event.item]
        response = build_item_response(self.catalogue, item, event.reward)
        timing = self._build_timing(policy_state, event)
        user_state = apply_event(self.catalogue, policy_state.user_state, timing, response)
        is_other_item = jnp.arange(len(policy_state.item_mask)) != item
        item_mask = policy_state.item_mask & (self.allows_earlier_items | is_other_item)
        return ModelPolicyState(user_state, item_mask, event.time)

    def _build_timing(
        self, policy_state: ModelPolicyState, request: SimulatedUserState | SimulatedEvent
    ) -> RequestTiming:
        epoch_minute = self.start_minute + (request.time // 60).astype(jnp.int32)
        elapsed_seconds = request.time - policy_state.last_event_seconds
        if not self.has_timestamps:
            # The model was trained with every time equal to 0.
            epoch_minute = jnp.zeros_like(epoch_minute)
            elapsed_seconds = jnp.zeros_like(elapsed_seconds)
        return RequestTiming(
            elapsed_seconds=elapsed_seconds,
            is_visit_start=request.step == 0,
            is_same_page=jnp.array(False),
            epoch_minute=epoch_minute,
        )

    def _build_item_mask(self, policy_state: ModelPolicyState, user: SimulatedUserState) -> Bool[Array, " items"]:
        # Without `allows_earlier_items`, `observe` has already masked the items of this visit.
        if self.allows_repeats or not self.allows_earlier_items:
            return policy_state.item_mask
        # The history's padding of -1 maps to index 0, the unknown item, which is never eligible.
        visit_items = self.world_to_model_items[user.visit_history] * (user.visit_history >= 0)
        return policy_state.item_mask.at[visit_items].set(False)


class OraclePolicy(ModelPolicy):
    """Plans with the model's predicted rewards and the world's true leave probabilities."""

    world: World
    horizon: Float[Array, ""]  # the weight of the true stay probability in an item's score

    def recommend(
        self, policy_state: ModelPolicyState, user: SimulatedUserState, k: int, key: PRNGKeyArray
    ) -> Int[Array, " k"]:
        """Returns the world indices of `k` items for `user`, from `policy_state`. `key` is unused."""
        user_state = apply_request(policy_state.user_state, self._build_timing(policy_state, user))
        head = self.agent.head
        rewards_by_model_index = head.reward(head.link(self.catalogue, user_state, self.context))
        rewards = rewards_by_model_index[self.world_to_model_items]
        item_mask = self._build_item_mask(policy_state, user)[self.world_to_model_items]
        like_probabilities = head.compute_like_probability(rewards)
        return build_oracle_list(self.world, user, rewards, like_probabilities, item_mask, self.horizon, k)
