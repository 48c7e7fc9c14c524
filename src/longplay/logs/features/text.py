"""Content features from items' titles, descriptions and vectors. They need no events, so they cover new items too."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import polars as pl

from longplay.arrays import FeatureField, ItemText, get_positions_in_group, mark_group_starts
from longplay.logs.features.vectors import read_vector_column
from longplay.logs.io.table import SourceTable
from longplay.logs.schema.column_names import get_name_keys, get_standard_names

WORD_HASH_BUCKETS = 2**14
MAX_WORDS_PER_ITEM = 24
MAX_VECTOR_DIMENSIONS = 64  # longer vectors are projected on their principal components
TEXT_CLUSTER_DIMENSIONS = 512  # of the hashed word vectors that are clustered
MAX_TEXT_CLUSTERS = 128
TOPIC_SAMPLE_ROWS = 20_000  # the maximum number of rows for fitting clusters, and the batch size for encoding
_MAX_CLUSTERED_TEXT_COLUMNS = 2
_MIN_CLUSTERED_POINTS = 8
_KMEANS_ITERATIONS = 16
_KMEANS_SEED = 0
# One Chinese or Japanese character, or at least two other word characters.
_WORD_PATTERN = r"[\p{Han}\p{Hiragana}\p{Katakana}]|[\w&&[^\p{Han}\p{Hiragana}\p{Katakana}]]{2,}"


@dataclass(frozen=True)
class TopicEncoder:
    """Encodes an item's text or vector as the index of its nearest cluster centroid."""

    name: str
    centroids: np.ndarray
    mean_vector: np.ndarray | None = None  # set for a vector column
    idf_weights: np.ndarray | None = None  # set for a text column: inverse document frequency by hash bucket

    @property
    def field(self) -> FeatureField:
        """The cardinality and ordering of the codes."""
        return FeatureField(len(self.centroids) + 1, is_ordered=False)

    def encode(self, table: SourceTable, column: str) -> np.ndarray:
        """Returns the one-based cluster of each cell of `column` in `table`, or 0 if the cell has no content."""
        code_batches = []
        for start in range(0, table.row_count, TOPIC_SAMPLE_ROWS):
            rows = slice(start, start + TOPIC_SAMPLE_ROWS)
            batch = SourceTable(table.frame[rows], table.name, table.row_numbers[rows], table.row_unit)
            if self.idf_weights is not None:
                points = _vectorize_text(batch.read_labels(column), self.idf_weights)
            else:
                vectors = read_vector_column(batch, column, self.centroids.shape[1])
                points = _center_and_normalize(vectors, self.mean_vector)
            nearest_clusters = (points @ self.centroids.T).argmax(axis=1)
            code_batches.append((nearest_clusters + 1) * points.any(axis=1))
        return np.concatenate(code_batches).astype(np.int32)


class _HashedWords(NamedTuple):
    """One entry for each distinct word of each text."""

    rows: np.ndarray
    buckets: np.ndarray


def _normalize_rows(points: np.ndarray) -> np.ndarray:
    norms = np.linalg.norm(points, axis=1, keepdims=True).clip(1e-9)
    return (points / norms).astype(np.float32)


def _center_and_normalize(vectors: np.ndarray, mean_vector: np.ndarray | None) -> np.ndarray:
    return _normalize_rows(np.nan_to_num(vectors - mean_vector))


def _hash_words(texts: pl.Series, *, shared_only: bool = False) -> _HashedWords:
    """Tokenizes and hashes `texts`. If `shared_only`, it omits the words that occur in only one text."""
    lowercase_texts = texts.str.head(2000).str.to_lowercase()
    word_lists = lowercase_texts.str.extract_all(_WORD_PATTERN).list.unique(maintain_order=True)
    occurrences = word_lists.alias("word").to_frame().with_row_index("row").explode("word").drop_nulls()
    if shared_only:
        occurrences = occurrences.filter(pl.col("word").is_duplicated())
    distinct_words = occurrences["word"].unique()
    if distinct_words.is_empty():
        return _HashedWords(np.zeros(0, int), np.zeros(0, int))
    # CRC-32 is stable, whereas Polars' hash may change between releases.
    word_buckets = [zlib.crc32(word.encode()) % (WORD_HASH_BUCKETS - 1) + 1 for word in distinct_words]
    buckets = occurrences["word"].replace_strict(
        distinct_words, pl.Series(word_buckets, dtype=pl.Int32), return_dtype=pl.Int32
    )
    return _HashedWords(occurrences["row"].to_numpy(), buckets.to_numpy())


def _vectorize_text(texts: pl.Series, idf_weights: np.ndarray) -> np.ndarray:
    """Returns a unit vector for each of `texts`, by signed feature hashing of its words weighted by `idf_weights`."""
    rows, buckets = _hash_words(texts)
    dimensions = buckets % TEXT_CLUSTER_DIMENSIONS
    signs = buckets // TEXT_CLUSTER_DIMENSIONS % 2 * 2 - 1
    points = np.zeros((len(texts), TEXT_CLUSTER_DIMENSIONS), np.float32)
    np.add.at(points, (rows, dimensions), idf_weights[buckets] * signs)
    return _normalize_rows(points)


def _fit_spherical_kmeans(points: np.ndarray) -> np.ndarray | None:
    """Returns unit centroids for the nonzero unit `points`, or None if they form fewer than two clusters."""
    points = points[points.any(axis=1)]
    if len(points) < _MIN_CLUSTERED_POINTS:
        return None

    # Imported lazily, because only items with text or vectors need them.
    import faiss
    from threadpoolctl import threadpool_limits

    cluster_count = min(int(len(points) ** 0.5), MAX_TEXT_CLUSTERS)
    kmeans = faiss.Kmeans(
        points.shape[1],
        cluster_count,
        niter=_KMEANS_ITERATIONS,
        spherical=True,
        seed=_KMEANS_SEED,
        init_method=faiss.ClusteringInitMethod_AFK_MC2,  # a fast approximation of k-means++
        min_points_per_centroid=1,  # with the default, FAISS prints a warning for a small catalogue
    )
    # One thread makes the result independent of the number of cores. `limit_blas_threads` would also import SciPy.
    with threadpool_limits(1):
        kmeans.train(points)
        centroids = np.asarray(kmeans.centroids)
        assignments = (points @ centroids.T).argmax(axis=1)
    # FAISS fills an empty cluster by splitting another, so repeated points leave centroids that no point uses.
    centroids = centroids[np.unique(assignments)]
    return centroids if len(centroids) > 1 else None


def is_free_text_column(table: SourceTable, name: str) -> bool:
    """Returns whether column `name` of `table` is named as a title or description, or has mostly unique phrases."""
    sample = table.frame[name].drop_nulls().head(2000)
    if sample.dtype != pl.String or not len(sample):
        return False
    if get_name_keys(name) & get_standard_names("title", "description"):
        return True
    mean_word_count = sample.str.count_matches(r"\p{L}{2,}(\s|$)").to_numpy().mean()
    return bool(mean_word_count >= 3 and sample.n_unique() > 0.9 * len(sample))


def _compute_idf_weights(buckets: np.ndarray, row_count: int) -> np.ndarray:
    """Returns the inverse document frequency of each hash bucket, or 0 if it is not in `buckets`."""
    document_counts = np.bincount(buckets, minlength=WORD_HASH_BUCKETS)
    idf_weights = np.log(row_count / document_counts.clip(1)).clip(0)
    return (idf_weights * (document_counts > 0)).astype(np.float16)


def _build_word_codes(words_by_column: Sequence[_HashedWords], row_count: int) -> np.ndarray:
    """Returns up to `MAX_WORDS_PER_ITEM` word codes per row, zero-padded: the first column's first, rarest first."""
    word_counts = [len(words.rows) for words in words_by_column]
    if not any(word_counts):
        return np.zeros((row_count, 0), np.int32)
    rows = np.concatenate([words.rows for words in words_by_column])
    buckets = np.concatenate([words.buckets for words in words_by_column])
    column_indices = np.repeat(np.arange(len(words_by_column)), word_counts)
    _, entries = np.unique(rows.astype(np.int64) * WORD_HASH_BUCKETS + buckets, return_index=True)
    frequencies = np.bincount(buckets)[buckets[entries]]
    entries = entries[np.lexsort((frequencies, column_indices[entries] > 0, rows[entries]))]
    rows = rows[entries]
    _, dense_buckets = np.unique(buckets[entries], return_inverse=True)
    ranks = get_positions_in_group(mark_group_starts(rows))
    is_kept = ranks < MAX_WORDS_PER_ITEM
    word_codes = np.zeros((row_count, min(ranks.max() + 1, MAX_WORDS_PER_ITEM)), np.int32)
    word_codes[rows[is_kept], ranks[is_kept]] = dense_buckets[is_kept] + 1
    return word_codes


def _reduce_dimensions(embeddings: np.ndarray, sample_step: int) -> np.ndarray:
    """Projects `embeddings` on the leading principal components of every `sample_step`-th row."""
    if embeddings.shape[1] <= MAX_VECTOR_DIMENSIONS:
        return embeddings
    sample = embeddings[::sample_step]
    _, eigenvectors = np.linalg.eigh(sample.T @ sample)
    return _normalize_rows(embeddings @ eigenvectors[:, -MAX_VECTOR_DIMENSIONS:])


def extract_text_features(
    table: SourceTable, text_columns: Sequence[str], vector_columns: Sequence[str]
) -> tuple[ItemText | None, list[TopicEncoder]]:
    """Computes word codes, embeddings and topic clusters for the items in `table`.

    Args:
        table: One row per item, sorted by item id.
        text_columns: The free-text columns, with titles first. Only the first two are clustered.
        vector_columns: The vector columns. Only the first is used.

    Returns:
        The word codes and embeddings by row, or None if both are empty, and an encoder for each clustered column.
    """
    sample_step = table.row_count // TOPIC_SAMPLE_ROWS + 1
    encoders = []
    words_by_column = [_hash_words(table.read_labels(name), shared_only=True) for name in text_columns]
    for name, words in zip(text_columns[:_MAX_CLUSTERED_TEXT_COLUMNS], words_by_column, strict=False):
        idf_weights = _compute_idf_weights(words.buckets, table.row_count)
        sample_texts = table.read_labels(name).gather_every(sample_step)
        centroids = _fit_spherical_kmeans(_vectorize_text(sample_texts, idf_weights))
        if centroids is not None:
            encoders.append(TopicEncoder(name, centroids, idf_weights=idf_weights))
    word_codes = _build_word_codes(words_by_column, table.row_count)

    embeddings = np.zeros((table.row_count, 0), np.float32)
    if vector_columns:
        name = vector_columns[0]
        embeddings = read_vector_column(table, name)
        mean_vector = np.nanmean(embeddings, axis=0)
        embeddings = _center_and_normalize(embeddings, mean_vector)
        centroids = _fit_spherical_kmeans(embeddings[::sample_step])
        if centroids is not None:
            encoders.append(TopicEncoder(name, centroids, mean_vector=mean_vector))
        embeddings = _reduce_dimensions(embeddings, sample_step)
    if not word_codes.size and not embeddings.size:
        return None, encoders
    return ItemText(word_codes, embeddings), encoders
