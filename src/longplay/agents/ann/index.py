"""An approximate nearest-neighbour index of any response head, on FAISS's inverted lists.

The matrix of a head's dense scores, users by items, is approximately of low rank. A request's scores on a few hundred
anchor items therefore determine its query vector, whichever scorers the head blends (Yadav et al., 2022).
"""

from dataclasses import dataclass, fields
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from longplay.arrays import Array

RESULTS_PER_QUERY = 128  # items that each of a request's two queries retrieves from the whole catalogue
RESULTS_PER_TOPIC = 8
TOPIC_PROBE_DIVISOR = 8  # a search within one topic probes this many times fewer cells
CELL_RADIUS_WEIGHT = 1.0  # a cell's best item is assumed to exceed its centroid's score by this many radii
QUANTISATION_OFFSET = 128.5  # makes a scaled key an unsigned byte; the 0.5 turns truncation into rounding


def get_topic_indices(tags: Int[Array, "n tags"], topic_count: int) -> Int[Array, " n"]:
    """Maps each row of `tags` to one of `topic_count` topics by its highest tag, the rarest and most distinctive."""
    return tags.max(-1) % topic_count


def _select_top_indices(values: np.ndarray, k: int) -> np.ndarray:
    """Returns the indices of the `k` largest `values` along the last axis, in no particular order."""
    return np.argpartition(-values, min(k, values.shape[-1]) - 1)[..., :k]


@dataclass(frozen=True, eq=False)
class ANNIndex:
    """An inverted-file index for maximum inner product search, with one 8-bit key vector for each item.

    The first `rank` columns of a key factorise the head's scores, and its last columns are the retrieval features.
    """

    anchor_items: Int[np.ndarray, " anchors"]
    query_projection: Float[np.ndarray, "anchors rank"]  # maps centred anchor scores to a query
    retrieval_weight_scales: Float[np.ndarray, " features"]  # the root mean square of each feature's weight
    quantisation_scales: Float[np.ndarray, " width"]  # of each column of the keys
    quantised_keys: Int[np.ndarray, "keys width"]  # unsigned bytes with an offset of 128, sorted by cell
    key_items: Int[np.ndarray, " keys"]  # the item of each key
    cell_offsets: Int[np.ndarray, " cells+1"]
    centroids: Float[np.ndarray, "cells width"]
    cell_radii: Float[np.ndarray, " cells"]
    topic_cells: Int[np.ndarray, "topics max_cells"]  # padded with -1. Each cell belongs to one topic
    item_count: int  # of the catalogue when the index was built
    expiry_cutoff_time: float  # in seconds. Items that had expired by then are not indexed
    probe_count: int  # the number of cells that a query scans

    def __reduce__(self) -> tuple:
        # Omits the cached FAISS index, which is rebuilt on first use.
        return ANNIndex, tuple(getattr(self, field.name) for field in fields(self))

    @cached_property
    def _faiss_index(self) -> Any:
        import faiss  # imported lazily, because a small catalogue does not need it

        width = self.quantised_keys.shape[1]
        cell_count = len(self.cell_radii)
        key_items = self.key_items.astype(np.int64)
        encodes_residuals = False
        faiss_index: Any = faiss.IndexIVFScalarQuantizer(
            faiss.IndexFlatIP(width),
            width,
            cell_count,
            faiss.ScalarQuantizer.QT_8bit_uniform,
            faiss.METRIC_INNER_PRODUCT,
            encodes_residuals,
        )
        minimum_and_range = np.array([-QUANTISATION_OFFSET, 255], np.float32)
        faiss.copy_array_to_vector(minimum_and_range, faiss_index.sq.trained)
        faiss_index.is_trained = True
        faiss_index.ntotal = len(key_items)
        for cell, (start, stop) in enumerate(pairwise(self.cell_offsets)):
            cell_items = key_items[start:stop]
            cell_keys = np.ascontiguousarray(self.quantised_keys[start:stop])
            faiss_index.invlists.add_entries(
                cell, len(cell_items), faiss.swig_ptr(cell_items), faiss.swig_ptr(cell_keys)
            )
        return faiss_index

    def _search_cells(
        self, queries: Float[np.ndarray, "queries width"], cells: Int[np.ndarray, "queries probes"], k: int
    ) -> Int[np.ndarray, "queries k"]:
        """Returns the top `k` items for each of `queries` within its row of `cells`, padded with -1."""
        import faiss

        query_count, probe_count = cells.shape
        scaled_queries = np.ascontiguousarray(queries * self.quantisation_scales, np.float32)
        cells = np.ascontiguousarray(cells, np.int64)
        centroid_scores = np.zeros(cells.shape, np.float32)  # the keys are not residuals
        result_scores = np.empty((query_count, k), np.float32)
        result_items = np.empty((query_count, k), np.int64)
        stores_pairs = False
        parameters = faiss.SearchParametersIVF()
        parameters.nprobe = probe_count
        self._faiss_index.search_preassigned_c(
            query_count,
            faiss.swig_ptr(scaled_queries),
            k,
            faiss.swig_ptr(cells),
            faiss.swig_ptr(centroid_scores),
            faiss.swig_ptr(result_scores),
            faiss.swig_ptr(result_items),
            stores_pairs,
            parameters,
        )
        return result_items

    def _search_topics(
        self,
        queries: Float[np.ndarray, "requests width"],
        cell_scores: Float[np.ndarray, "requests cells"],
        latest_topics: Int[np.ndarray, " requests"],
    ) -> list[np.ndarray]:
        """Returns the results of a shallow search of every topic, and of a deeper search of `latest_topics`."""
        topic_count = len(self.topic_cells)
        cell_scores_by_topic = np.where(self.topic_cells >= 0, cell_scores[:, self.topic_cells], -np.inf)

        top_columns = _select_top_indices(cell_scores_by_topic, self.probe_count // TOPIC_PROBE_DIVISOR)
        top_cells = self.topic_cells[np.arange(topic_count)[:, None], top_columns]
        top_cells = top_cells.reshape(-1, top_cells.shape[-1])
        every_topic_items = self._search_cells(queries.repeat(topic_count, 0), top_cells, RESULTS_PER_TOPIC)

        latest_topic_scores = cell_scores_by_topic[np.arange(len(queries)), latest_topics]
        latest_topic_columns = _select_top_indices(latest_topic_scores, self.probe_count // 2)
        latest_topic_cells = self.topic_cells[latest_topics[:, None], latest_topic_columns]
        latest_topic_items = self._search_cells(queries, latest_topic_cells, RESULTS_PER_QUERY // 2)
        return [every_topic_items, latest_topic_items]

    def search_items(
        self,
        anchor_scores: Float[np.ndarray, "requests anchors"],
        retrieval_weights: Float[np.ndarray, "requests features"],
        latest_topics: Int[np.ndarray, " requests"],
        k: int,
    ) -> Int[np.ndarray, "requests results"]:
        """Retrieves the top items by the head's score, and by that score plus the weighted retrieval features.

        The second query runs only if there are retrieval weights. It also searches each topic separately.

        Args:
            anchor_scores: The head's dense scores on `anchor_items`.
            retrieval_weights: From `IndexableAgent.compute_retrieval_weights`.
            latest_topics: The topic of each user's latest item, which is searched more deeply.
            k: The length of the list that each request needs.

        Returns:
            Item indices, which may repeat within a row, padded with -1.
        """
        request_count = len(anchor_scores)
        rank = self.query_projection.shape[1]
        feature_count = len(self.retrieval_weight_scales)
        has_weights = retrieval_weights.size > 0

        head_queries = np.zeros((request_count, len(self.quantisation_scales)), np.float32)
        centred_scores = anchor_scores - anchor_scores.mean(1, keepdims=True)
        head_queries[:, :rank] = centred_scores @ self.query_projection
        weighted_queries = head_queries.copy()
        if has_weights and feature_count:
            weighted_queries[:, -feature_count:] = retrieval_weights / self.retrieval_weight_scales
        queries = np.concatenate([head_queries, weighted_queries]) if has_weights else head_queries

        cell_scores = queries @ self.centroids.T + CELL_RADIUS_WEIGHT * self.cell_radii
        top_cells = _select_top_indices(cell_scores, self.probe_count)
        top_items = self._search_cells(queries, top_cells, max(RESULTS_PER_QUERY, 2 * k))
        results = list(top_items.reshape(len(queries) // request_count, request_count, -1))
        if has_weights and len(self.topic_cells) > 1:
            results += self._search_topics(weighted_queries, cell_scores[request_count:], latest_topics)
        return np.concatenate([items.reshape(request_count, -1) for items in results], 1)
