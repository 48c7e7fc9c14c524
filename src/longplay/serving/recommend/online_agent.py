"""The interface of an agent that learns while it serves, and the weights that it publishes to the API workers."""

from typing import Any, NamedTuple, Protocol

import equinox as eqx
import numpy as np

from longplay.agents.rankers.ranker import LongTermValue, Ranker, RankerNetwork
from longplay.arrays import Array
from longplay.scorers.ensemble import ScorerEnsemble
from longplay.state.item_states import ItemCounterSnapshot
from longplay.state.reindex import reindex_axis


class OnlineAgent(Protocol):
    """An agent that `OnlineLearningLoop` updates between refits, and that explores with its own strategy."""

    @property
    def head(self) -> ScorerEnsemble:
        """The response model, whose ensemble weights and bias change online."""

    @property
    def ranker(self) -> Ranker:
        """The member of `head` whose network changes online."""

    @property
    def long_term_value(self) -> LongTermValue | None:
        """The value beyond the next response, or None if the agent has no such network."""

    @property
    def conservatism(self) -> Array:
        """The weight of the penalty for items with little support in the log. It decays online."""


def get_online_parameters(agent: OnlineAgent) -> tuple:
    """Returns the parts of `agent` that online learning changes. Their order is part of the stored format."""
    return (
        agent.ranker.network,
        agent.ranker.counter_snapshot,
        agent.long_term_value,
        agent.head.weights,
        agent.head.bias,
        agent.conservatism,
    )


class OnlineWeights(NamedTuple):
    """The result of online learning for one model version. It is stored as a tuple in this order."""

    revision: int  # counts the updates, from 1
    parameters: tuple  # from `get_online_parameters`
    explorer: tuple[RankerNetwork, RankerNetwork | None] | None  # the perturbed networks of DBGD, if it is used

    def apply_to_agent(self, agent: Any, item_count: int) -> Any:
        """Returns a copy of the `OnlineAgent` `agent` with these parameters, resized to `item_count` catalogue rows.

        An item that is newer than these weights gets no counters and no item advantages.
        """
        item_indices = np.arange(item_count)
        resized_parameters = []
        for parameter in self.parameters:
            if isinstance(parameter, ItemCounterSnapshot | LongTermValue):
                parameter = reindex_axis(parameter, "items", item_indices)
            resized_parameters.append(parameter)
        return eqx.tree_at(get_online_parameters, agent, tuple(resized_parameters), is_leaf=lambda node: node is None)
