"""A custom agent: `myopic`, minus a penalty for each of the visit's last three items that shares a tag.

longplay simulate examples/my_world.py --agent examples/my_agent.py --agent myopic
"""

import dataclasses

import jax.numpy as jnp

import longplay
from longplay.research import SlotBySlot, likeness

LOOKBACK = 3


class DiversifyingAgent(SlotBySlot):
    """Fills each slot with the item whose expected reward, minus `penalty` per repeated tag, is highest."""

    penalty: float

    def scorer(self, catalogue, state, context):
        """Returns a function from the state before a slot to the score of each item in `catalogue`."""
        expected_rewards = self.head.reward(self.head.link(catalogue, state, context))
        all_items = jnp.arange(catalogue.n_items)

        def score_items(slot_state):
            recent_items = slot_state.items[:LOOKBACK]
            is_in_visit = jnp.arange(LOOKBACK) < slot_state.depth
            shares_tag = likeness(catalogue, all_items, recent_items)[0]  # shape: (LOOKBACK, items)
            penalties = (self.penalty * is_in_visit) @ shares_tag
            return expected_rewards - penalties

        return score_items


def train(log, seed):
    """Trains `myopic` on `log` with `seed`, and returns that model with the custom agent."""
    model = longplay.train(log, "myopic", seed)
    agent = DiversifyingAgent(model.agent.head, penalty=0.5)
    return dataclasses.replace(model, agent=agent)
