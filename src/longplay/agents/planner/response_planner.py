"""The planner for a log in which items change later responses, but not whether users leave or return."""

from functools import partial

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Float

from longplay.agents.base import Agent, IndexableAgent, Slate
from longplay.agents.planner.lookahead import Lookahead
from longplay.agents.planner.myopic import (
    FilledSlots,
    SlotFiller,
    complete_slate,
    create_myopic_agent,
    select_planned_values,
)
from longplay.agents.planner.retrieval import count_candidate_topics
from longplay.arrays import Array
from longplay.scorers.ensemble import ScorerEnsemble
from longplay.state.types import Catalogue, State


class ResponsePlanner(IndexableAgent):
    """Fills each slot with the item of the highest immediate reward plus value of the next state.

    Attributes:
        lookahead: The value of the next state.
        step_seconds: The typical time between two steps.
        candidate_count: The number of items that are retrieved for a list.
        ranks_by_response_model: Whether the immediate reward is that of the lookahead's member, not the whole head's.
        assumes_skips: As for `SequentialMyopic`.
    """

    lookahead: Lookahead
    step_seconds: Float[Array, ""]
    candidate_count: int = eqx.field(static=True)
    ranks_by_response_model: bool = eqx.field(static=True)
    assumes_skips: bool = eqx.field(static=True, default=False)

    @property
    def can_replace_head(self) -> bool:
        return True

    @property
    def index_topic_count(self) -> int:
        return count_candidate_topics(self.candidate_count)

    def build_myopic_agent(self) -> Agent:
        """Returns the agent that ranks by the same head, with the future switched off."""
        is_page = self.lookahead.get_features(self.head).is_page
        return create_myopic_agent(self.head, self.step_seconds, self.candidate_count, is_page=is_page)

    def _get_ranking_head(self) -> ScorerEnsemble:
        head = self.head
        if not self.ranks_by_response_model:
            return head
        name = self.lookahead.member_name
        members = {name: head.members[name]}
        weights = {name: jnp.ones(())}
        return ScorerEnsemble(members, weights, jnp.zeros(()), head.mean_reward_by_outcome, head.feedback_type)

    def compute_attribution_scores(self, catalogue: Catalogue, state: State, context: Array, items: Array) -> Array:
        return self._get_ranking_head()(catalogue, state, context, items)

    def _plan_slots(self, catalogue: Catalogue, state: State, context: Array, allowed: Array, k: int) -> FilledSlots:
        head = self._get_ranking_head()
        features = self.lookahead.get_features(head)
        filler = SlotFiller(
            head, self.step_seconds, self.candidate_count, features.is_page, features.clusters, self.assumes_skips
        )
        compute_advantages = partial(self.lookahead.compute_advantages, head, catalogue)
        return filler.fill_slots(catalogue, state, context, allowed, k, compute_advantages)

    def decompose_scores(
        self, catalogue: Catalogue, state: State, context: Array, allowed: Array, slate: Slate
    ) -> tuple[Array, Array]:
        planned = self._plan_slots(catalogue, state, context, allowed, len(slate.items))
        return select_planned_values(slate, planned.items, planned.rewards, slate.scores), jnp.zeros_like(slate.scores)

    def recommend(self, catalogue: Catalogue, state: State, context: Array, allowed: Array, k: int) -> Slate:
        planned = self._plan_slots(catalogue, state, context, allowed, k)
        prefix = Slate(planned.items, planned.scores)
        return complete_slate(self._get_ranking_head(), catalogue, state, context, allowed, prefix, k)
