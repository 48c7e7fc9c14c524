"""The bandit baselines, which learn no policy: greedy, greedy without tag repeats, epsilon-greedy, UCB and random."""

from collections.abc import Callable
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int, PRNGKeyArray

from longplay.agents.base import SlotBySlot
from longplay.arrays import Array
from longplay.nets.layers import to_device_float32
from longplay.scorers.base import TrainingData
from longplay.scorers.ensemble import ScorerEnsemble
from longplay.state.transition import likeness
from longplay.state.types import Catalogue, State


class Bandit(SlotBySlot):
    """Ranks by the head's expected reward plus an exploration bonus, or at random with probability `epsilon`."""

    exploration_bonus: Float[Array, " items"]
    epsilon: Float[Array, ""]
    seed: Int[Array, ""]
    no_repeat_window: int  # an item that shares a tag with any of this many latest items of the visit ranks last
    ignores_responses: ClassVar[bool] = True

    def _derive_key(self, state: State) -> PRNGKeyArray:
        """Returns a random key that is a function of `state`, so that the same request gets the same list."""
        key = jax.random.key(self.seed)
        for value in (state.user, state.items[0], state.condition_counts[0, 0].astype(jnp.int32)):
            key = jax.random.fold_in(key, value)
        return key

    def scorer(self, catalogue: Catalogue, state: State, context: Array) -> Callable[[State], Array]:
        expected_rewards = self.head.reward(self.head.link(catalogue, state, context))
        # With implicit feedback a reward is a share of one choice among all items, and the bonus must be as small.
        bonus_scale = expected_rewards.max() if self.head.feedback_type == "choice" else 1
        greedy_scores = expected_rewards + self.exploration_bonus * bonus_scale

        def score_items(slot_state: State) -> Array:
            random_scores = jax.random.uniform(self._derive_key(slot_state), (catalogue.n_items,))
            is_exploring = random_scores[0] < self.epsilon  # item 0 is padding, so its sample is otherwise unused
            scores = jnp.where(is_exploring, random_scores, greedy_scores)

            all_items = jnp.arange(catalogue.n_items)
            shares_tag = likeness(catalogue, all_items, slot_state.items[: self.no_repeat_window])[0]
            repeat_penalty = jnp.ptp(scores) + 1
            is_in_visit = jnp.arange(self.no_repeat_window) < slot_state.depth
            repeats_tag = is_in_visit @ shares_tag > 0
            return scores - repeat_penalty * repeats_tag

        return score_items


def compute_ucb1_bonus(impression_counts: Int[np.ndarray, " items"]) -> Float[np.ndarray, " items"]:
    """Returns the upper confidence bound of UCB1, `sqrt(2 ln(total) / impression_counts)` (Auer et al., 2002).

    A count of 0 is treated as 1.
    """
    return np.sqrt(2 * np.log(impression_counts.sum()) / np.maximum(impression_counts, 1))


def create_bandit(
    data: TrainingData,
    head: ScorerEnsemble,
    seed: int,
    *,
    optimism: float = 0.0,
    epsilon: float = 0.0,
    no_repeat_window: int = 0,
) -> Bandit:
    """Returns a bandit, which is greedy with the default options.

    Args:
        data: The events from which each item's impressions are counted.
        head: The response model.
        seed: The seed of the random scores.
        optimism: The weight of the UCB1 bonus.
        epsilon: The probability that a slot is filled at random.
        no_repeat_window: The number of the visit's latest items whose tags are avoided.
    """
    impression_counts = np.bincount(data.events.item, minlength=data.catalogue.n_items)
    return Bandit(
        head=head,
        exploration_bonus=to_device_float32(optimism * compute_ucb1_bonus(impression_counts)),
        epsilon=to_device_float32(epsilon),
        seed=jax.device_put(np.int32(seed % 2**31)),
        no_repeat_window=no_repeat_window,
    )
