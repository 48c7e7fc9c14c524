"""Counts of the item pairs that a user liked close together, from which item kNN and EASE are fitted."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy
from jaxtyping import Float

from longplay.arrays import SparseMatrix, split_sparse_rows
from longplay.runtime.resources import map_in_threads
from longplay.scorers.base import TrainingData

MAX_COOCCURRENCE_LAG = 24  # likes that are further apart in a user's history do not count as a pair
MAX_COOCCURRENCE_PAIRS = 2**25  # the maximum lag is reduced for a log that would have more pairs
COOCCURRENCE_DECAY = 0.88  # a pair's weight is this to the power of its lag


class ItemCooccurrences(NamedTuple):
    """The co-occurrences of likes.

    Attributes:
        ordered_pair_weights: At `[a, b]`, the total weight of the pairs in which a like of item `b` followed a like of
            item `a`.
        like_counts: The number of likes of each item.
    """

    ordered_pair_weights: SparseMatrix
    like_counts: Float[np.ndarray, " items"]

    def map_row_batches(self, function: Callable[[slice, SparseMatrix], tuple]) -> tuple[np.ndarray, ...]:
        """Calls `function` on batches of rows in threads, and concatenates each of its outputs over the batches.

        Args:
            function: Receives a slice of items and their rows of the symmetric matrix, which sums the pairs in both
                orders. It returns a tuple of arrays.
        """
        reversed_pair_weights = self.ordered_pair_weights.T.tocsr()

        def process_batch(rows: slice) -> tuple:
            return function(rows, self.ordered_pair_weights[rows] + reversed_pair_weights[rows])

        row_slices = split_sparse_rows(self.ordered_pair_weights.indptr + reversed_pair_weights.indptr)
        batch_outputs = map_in_threads(process_batch, row_slices)
        return tuple(np.concatenate(arrays) for arrays in zip(*batch_outputs, strict=True))


def count_cooccurrences(data: TrainingData) -> ItemCooccurrences:
    """Counts the ordered pairs of different items that one user liked in `data`, weighted by their lag."""
    users = data.events.user[data.is_liked]
    items = data.events.item[data.is_liked]
    item_count = data.catalogue.n_items
    shape = (item_count, item_count)
    max_lag = int(np.clip(MAX_COOCCURRENCE_PAIRS // max(len(items), 1), 2, MAX_COOCCURRENCE_LAG))

    pair_weights = scipy.sparse.csr_array(shape, dtype=np.float32)
    for lag in range(1, max_lag + 1):
        earlier_items = items[:-lag]
        later_items = items[lag:]
        is_pair = (users[lag:] == users[:-lag]) & (later_items != earlier_items)
        weights = np.full(is_pair.sum(), COOCCURRENCE_DECAY**lag, np.float32)
        pair_weights += scipy.sparse.csr_array((weights, (earlier_items[is_pair], later_items[is_pair])), shape)
    like_counts = np.bincount(items, minlength=item_count).astype(np.float32)
    return ItemCooccurrences(pair_weights, like_counts)
