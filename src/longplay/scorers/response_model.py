"""The interface of a scorer in which what a user was shown changes later responses, so that users can be simulated.

Some of its members are trained on the users with an even index, and some on the others. So each half is a model of
users whom the other has not seen.
"""

from abc import abstractmethod
from typing import ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from longplay.arrays import Array
from longplay.learning.likelihoods import LikelihoodFamily
from longplay.scorers.base import ItemSelection, Scorer, TrainingData
from longplay.scorers.fitters import is_collaborative_candidate
from longplay.scorers.history_features import HistoryFeatures
from longplay.state.types import Catalogue, State

RESPONSE_SHORTLIST_SIZE = 64
MIN_RESPONSE_MODEL_EVENTS = 20_000
MIN_RESPONSE_MODEL_USERS = 40
MIN_EVENTS_PER_USER = 5


class ResponseModel(Scorer):
    """Scores items with the mean of its members, and a whole catalogue with `approximate_scores`.

    Attributes:
        features: Assigns items to groups, and summarises a history for the planner's lookahead.
        family: The likelihood of a reward.
    """

    is_contextual: ClassVar[bool] = True
    scores_all_items: ClassVar[bool] = False

    features: HistoryFeatures
    family: LikelihoodFamily = eqx.field(static=True)

    @property
    def shortlist_size(self) -> int:
        return RESPONSE_SHORTLIST_SIZE

    @abstractmethod
    def select_half(self, half: int) -> Self:
        """Returns the model of the members that were trained on the users whose index modulo 2 is `half`."""

    @abstractmethod
    def predict_members(
        self, catalogue: Catalogue, state: State, context: Array, items: Int[Array, " n"]
    ) -> Float[Array, "members n"]:
        """Returns each scoring member's linear predictors for `items`, if the user examines them."""

    def compute_examination(self, slot_count: int) -> Float[Array, " slot_count"]:
        """Returns the probability that a user examines each of the first `slot_count` slots of a step."""
        return jnp.ones(slot_count)

    def score_page(self, catalogue: Catalogue, state: State, contexts: Array, items: Array) -> Array:
        return self.predict_members(catalogue, state, contexts[0], items).mean(0)

    def __call__(self, catalogue: Catalogue, state: State, context: Array, items: ItemSelection) -> Array:
        if items is None:
            return self.approximate_scores(catalogue, state, context, None)
        return self.score_page(catalogue, state, jnp.asarray(context)[None], items)


def is_response_model_candidate(data: TrainingData) -> bool:
    """Returns whether `data` has explicit feedback, enough events in long histories, and items that last."""
    event_count = data.events.row_count
    if data.feedback_type == "choice" or event_count < MIN_RESPONSE_MODEL_EVENTS:
        return False
    user_count = data.events.get_first_event_mask().sum()
    has_long_histories = MIN_RESPONSE_MODEL_USERS <= user_count <= event_count / MIN_EVENTS_PER_USER
    return bool(has_long_histories) and is_collaborative_candidate(data)


def take_half[T](tree: T, half: int) -> T:
    """Returns `tree` with only index `half` on the leading axis of each array. NumPy slices, so nothing compiles."""
    return jax.device_put(jax.tree.map(lambda leaf: np.asarray(leaf)[half : half + 1], tree))


def pair_halves(users: Int[np.ndarray, " n"]) -> Int[np.ndarray, "pairs 2"]:
    """Returns a column of indices into `users` for each half. The smaller half's repeat, and an empty half gets all."""
    all_indices = np.arange(len(users))
    indices_by_half = [all_indices[users % 2 == half] for half in range(2)]
    pair_count = max(map(len, indices_by_half))
    return np.column_stack([np.resize(half if len(half) else all_indices, pair_count) for half in indices_by_half])
