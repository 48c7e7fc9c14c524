"""One of implicit's models, with the id mappings and interactions that the library leaves to its caller."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from implicit.cpu.als import AlternatingLeastSquares
from scipy import sparse


class ImplicitModel(NamedTuple):
    """A fitted `recommender` that takes and returns external ids."""

    recommender: Any
    user_ids: np.ndarray  # sorted
    item_ids: np.ndarray
    interactions: sparse.csr_matrix  # users by items

    def save(self, directory: Path) -> None:
        """Writes an ALS model to `directory`."""
        directory.mkdir(exist_ok=True)
        self.recommender.save(directory / "als.npz")
        np.savez(directory / "ids.npz", users=self.user_ids, items=self.item_ids)
        sparse.save_npz(directory / "interactions.npz", self.interactions, compressed=False)

    @classmethod
    def load(cls, directory: Path) -> "ImplicitModel":
        """Reads the ALS model that `save` wrote to `directory`."""
        recommender = AlternatingLeastSquares.load(directory / "als.npz")
        ids = np.load(directory / "ids.npz")
        return cls(recommender, ids["users"], ids["items"], sparse.load_npz(directory / "interactions.npz"))

    def recommend_for_user(self, user_id: int, k: int = 10) -> tuple[np.ndarray, np.ndarray]:
        """Returns the ids and scores of the top `k` unseen items for `user_id`."""
        user_index = int(np.searchsorted(self.user_ids, user_id))
        item_indices, scores = self.recommender.recommend(user_index, self.interactions[user_index], N=k)
        return self.item_ids[item_indices], scores

    def recommend_for_users(self, user_ids: np.ndarray, k: int = 10) -> dict[str, np.ndarray]:
        """Returns the columns of a table of the top `k` unseen items for each of `user_ids`."""
        user_indices = np.searchsorted(self.user_ids, user_ids)
        item_indices, scores = self.recommender.recommend(user_indices, self.interactions[user_indices], N=k)
        # The neighbour models pad a short list with -1, or with seen items scored 0.
        rows, positions = np.nonzero((item_indices >= 0) & (scores != 0))
        return {
            "user_id": user_ids[rows],
            "item_id": self.item_ids[item_indices[rows, positions]],
            "rank": positions + 1,
            "score": scores[rows, positions],
        }
